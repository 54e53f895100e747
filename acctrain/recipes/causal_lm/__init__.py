"""The recipe `causal-lm`."""

from acctrain.recipes.causal_lm.recipe import CausalLM

__all__ = ["CausalLM"]
