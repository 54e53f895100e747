"""A task is what a classifier predicts: one label, several, or a number. Nothing here knows what its inputs are."""
