"""The recipe `text-classification`. Start at `recipe.py`."""
