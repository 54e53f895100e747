"""The recipe `token-classification`."""

from acctrain.recipes.token_classification.recipe import TokenClassification

__all__ = ["TokenClassification"]
