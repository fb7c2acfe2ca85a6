"""What a run leaves: versions, scores, and the results that the next run builds on."""
