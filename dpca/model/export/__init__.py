"""A model for other runtimes. Each export walks the steps of the model's preprocessor."""
