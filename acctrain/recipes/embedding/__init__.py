"""This is the recipe `embedding`. Start at `recipe.py`."""
