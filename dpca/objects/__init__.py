"""What users hold: a `Model` and a `Result`. All that they show is for users, and stays."""
