"""The recipe `embedding`. Start at `recipe.py`."""
