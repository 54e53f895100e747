"""This is the recipe `image-classification`. Start at `recipe.py`."""
