"""This is the recipe `digits`."""

from acctrain.recipes.digits.recipe import Digits

__all__ = ["Digits"]
