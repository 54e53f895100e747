"""The recipe `embedding`."""

from acctrain.recipes.embedding.recipe import Embedding

__all__ = ["Embedding"]
