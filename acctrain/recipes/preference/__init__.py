"""This is the recipe `preference`. Start at `recipe.py`."""
