"""One run, from its source to a published version. `pipeline.py` tells the story."""
