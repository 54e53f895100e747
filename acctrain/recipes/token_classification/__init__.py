"""The recipe `token-classification`. Start at `recipe.py`."""
