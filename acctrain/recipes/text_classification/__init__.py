"""The recipe `text-classification`."""

from acctrain.recipes.text_classification.recipe import TextClassification

__all__ = ["TextClassification"]
