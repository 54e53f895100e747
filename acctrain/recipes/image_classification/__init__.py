"""The recipe `image-classification`. Start at `recipe.py`."""
