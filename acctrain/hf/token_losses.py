"""Give each token's loss to a recipe that combines them in a way of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from acctrain import WholeBatch
from acctrain.hf.lora.adapters import base_of
from acctrain.hf.losses.balancing import balancing_coefficient, with_balancing
from acctrain.hf.losses.passes import token_loss


@dataclass(frozen=True)
class TokenLosses:
    """These are the losses of a batch's marked tokens, with what a mixture of experts needs to stay balanced."""

    values: Tensor
    """This is each marked token's negative log-probability."""
    batch: dict[str, Any]
    model: Any
    router_logits: Sequence[Tensor] | None

    @staticmethod
    def of(model: Any, batch: dict[str, Any], *, balancing: bool = False) -> "TokenLosses":
        """Run the model on a batch. With `balancing`, a mixture of experts also notes how it routed the tokens."""
        model = base_of(model)
        if balancing and balancing_coefficient(model):
            values, output = token_loss(model, batch, summed=False, output_router_logits=True)
            return TokenLosses(values, batch, model, output.router_logits)
        values, _ = token_loss(model, batch, summed=False)
        return TokenLosses(values, batch, model, None)

    def balanced_scores(self, total: Tensor, count: int) -> dict[str, WholeBatch]:
        """Return `loss`, the mean of `total` over `count` with the balancing loss added, and `balancing_loss`.

        Return nothing if no routing was noted, so that the recipe's own `loss` stands.
        """
        if not self.router_logits:
            return {}
        return with_balancing(self.model, total, self.router_logits, self.batch, count)
