"""This is the recipe `reranker`. Start at `recipe.py`."""
