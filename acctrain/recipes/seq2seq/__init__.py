"""This is the recipe `seq2seq`. Start at `recipe.py`."""
