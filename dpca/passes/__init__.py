"""What each pass over a source does with a block, and how two results merge."""
