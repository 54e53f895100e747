"""Prepare rows for training: encode them once, cache them, and split them."""
