"""Define the loss of direct preference optimization (Rafailov et al., 2023)."""

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from acctrain import Gather, Mean
from acctrain.hf import TokenLosses

_RATES = ("dropout", "pdrop", "layerdrop", "jitter")
_NO_RATE = "router_jitter_noise"  # Phi-3.5-MoE's router weighs its experts by it, in evaluation too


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
    pairs = len(ratios)
    total = -F.logsigmoid(margins).sum()
    scores: dict[str, Any] = {
        "loss": Mean(total, pairs),
        "accuracy": Mean((margins > 0).sum(), pairs),
        "margin": Mean(margins.detach().sum(), pairs),
        "chosen_log_prob": Mean(chosen.detach().sum(), pairs),
    }
    if not model.training:
        return scores | {"margins": Gather(margins)}
    return scores | tokens.balanced_scores(total, pairs)


def train_as_evaluated(model: nn.Module) -> None:
    """Turn off what only one of the two modes does, as it would be noise in every margin. The export keeps it all.

    The adapters' dropout stays, since they have it only when it is asked for.
    """
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and ".lora_dropout." not in name:
            module.p = 0.0
        vars(module).update(_zeros(module))
        config = vars(module).get("config")  # some families read it in each pass
        if module is not model and isinstance(config, PreTrainedConfig) and (zeros := _zeros(config)):
            vars(module)["config"] = own = copy.copy(config)
            vars(own).update(zeros)


def _zeros(owner: Any) -> dict[str, Any]:
    """Return a zero for each of the owner's dropout rates, and for RWKV's `rescale_every`.

    That changes its weights in place for evaluation, which a swap of weights would not undo.
    """
    return {
        name: type(value)(0)
        for name, value in vars(owner).items()
        if (isinstance(value, float) and name != _NO_RATE and any(word in name for word in _RATES) and value)
        or (name == "rescale_every" and value)
    }
