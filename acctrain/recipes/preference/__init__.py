"""The recipe `preference`."""

from acctrain.recipes.preference.recipe import Preference

__all__ = ["Preference"]
