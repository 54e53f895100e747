"""Give a recipe the weights of a model that was loaded lazily."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from acctrain.hf.exporting.saving import in_model_layout
from acctrain.hf.stored import load_weights, stored_weights, to_meta
from acctrain.recipe import Origin


@dataclass(frozen=True)
class StoredWeights:
    """These are the weights of a model, or of one of its layers, that are still in their files."""

    module: nn.Module

    def load(self) -> Any:
        """Read the weights into the module, and return it."""
        return load_weights(self.module)

    def to_meta(self) -> nn.Module:
        """Return the module with these weights on the meta device, for a trainer that takes them from `read`."""
        return to_meta(self.module)

    def read(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight's name and values, only once. The files are closed with the last."""
        return stored_weights(self.module)

    def convert(self, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        """Return the tensors of `init_from` as the model holds them, which may not be as an export's files do."""
        return in_model_layout(self.module, tensors, origin)
