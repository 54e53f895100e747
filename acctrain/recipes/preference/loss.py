"""Define the loss of direct preference optimization (Rafailov et al., 2023)."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acctrain import Gather, Mean
from acctrain.hf import TokenLosses


class LogProbabilities(NamedTuple):
    """These say how likely a model finds the answers of a batch's pairs."""

    chosen: Tensor
    """This is the log-probability of each pair's chosen answer."""
    ratios: Tensor
    """This is the chosen answer's, less the rejected answer's."""


def log_probabilities(tokens: TokenLosses) -> LogProbabilities:
    """Sum the losses of a batch's tokens into the log-probabilities of its pairs."""
    batch = tokens.batch
    losses = tokens.values
    # On a GPU, `index_add` sums in any order, and a resumed run would differ.
    is_own = batch["parts"] == torch.arange(3 * len(batch["starts"]), device=losses.device)[:, None]
    shared, chosen, rejected = torch.where(is_own, losses, 0).sum(1).view(-1, 3).unbind(1)
    return LogProbabilities(-(shared + chosen), rejected - chosen)


def preference_loss(model: Any, batch: dict[str, Any], beta: float) -> dict[str, Any]:
    """Return a batch's DPO loss and its metrics.

    In training, a mixture of experts adds its balancing loss over both whole texts, as in TRL.
    """
    tokens = TokenLosses.of(model, batch, balancing=model.training)
    chosen, ratios = log_probabilities(tokens)
    margins = beta * (ratios - batch["reference"])
    losses = -F.logsigmoid(margins)
    values = {"loss": losses, "accuracy": margins > 0, "margin": margins.detach(), "chosen_log_prob": chosen.detach()}
    if not model.training:
        return {name: Mean.of(own) for name, own in values.items()} | {"margins": Gather(margins)}
    scores = {name: Mean(own.sum(), len(own)) for name, own in values.items()}
    return scores | tokens.balanced_scores(losses.sum(), len(losses))


def scores_without_reference(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """Return the scores that need no starting model: how likely the chosen answers are, and how often likelier."""
    chosen, ratios = log_probabilities(TokenLosses.of(model, batch))
    return {"loss": Mean(0.0, 0), "chosen_log_prob": Mean.of(chosen), "chosen_is_likelier": Mean.of(ratios > 0)}
