"""This is the recipe `token-classification`. Start at `recipe.py`."""
