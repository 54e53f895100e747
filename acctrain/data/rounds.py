"""Describe training data that the model makes for itself from examples, such as its answers to prompts."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from acctrain.errors import UsageError


@dataclass(frozen=True)
class Rounds:
    """Rounds turn each batch of examples into samples, with the current weights. The loss then gets those.

    The processes share the sampling, and then the passes over all of the samples.
    """

    sample: Callable[..., Sequence[Any]]
    """This is called as `sample(model, examples, seeds, training=...)`, in evaluation mode and without gradients.

    Each example's random numbers must come from its seed. It returns any number of samples, in the examples' order, and
    in evaluation one for each example. `Data`'s `collate` and `length` then get samples in the place of examples.
    """
    _: KW_ONLY
    updates: int = 1
    """Each round's samples serve this many updates."""
    with_reference: Callable[[Any, list[Any]], Sequence[Any]] | None = None
    """This gets a model with the run's starting weights and some samples, and returns those with its scores added."""
    why_useless: Callable[[list[Any]], str | None] | None = None
    """This gets a round's samples, and returns a sentence if there is nothing to learn from them."""
    patience: int = 20
    """After this many useless rounds in a row, the run finishes with that sentence. With 0 it never does."""

    def __post_init__(self) -> None:
        if self.updates < 1 or self.patience < 0:
            raise UsageError("In Rounds, updates must be 1 or more, and patience 0 or more.")
