"""The recipe `preference`. Start at `recipe.py`."""
