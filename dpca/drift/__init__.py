"""How new rows compare with those that a model was fitted on."""
