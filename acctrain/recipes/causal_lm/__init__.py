"""The recipe `causal-lm`. Start at `recipe.py`."""
