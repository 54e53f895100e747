"""This is the recipe `text-classification`. Start at `recipe.py`."""
