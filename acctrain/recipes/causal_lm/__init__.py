"""This is the recipe `causal-lm`. Start at `recipe.py`."""
