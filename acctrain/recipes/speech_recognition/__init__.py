"""This is the recipe `speech-recognition`. Start at `recipe.py`."""
