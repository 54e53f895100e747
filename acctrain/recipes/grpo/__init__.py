"""This is the recipe `grpo`. Start at `recipe.py`."""
