"""A model for other runtimes. Each module has a `to_bytes`, and is named for its suffix."""
