"""The recipe `image-classification`."""

from acctrain.recipes.image_classification.recipe import ImageClassification

__all__ = ["ImageClassification"]
