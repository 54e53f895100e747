"""Define the loss of group relative policy optimization (Shao et al., 2024), averaged over tokens as in DAPO."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from acctrain import Gather, Mean, hf
from acctrain.recipes.grpo.groups import Sample, examples_of


@dataclass(frozen=True)
class Batching:
    """This makes a batch of samples. It has the keys of a `Collator`'s only if some answer has a gradient."""

    collator: hf.Collator

    def length(self, sample: Sample) -> int:
        """Return the tokens that a sample puts through the model. Where it packs, its prompt counts once."""
        lengths = [len(answer) for answer in sample["answers"]]
        if not lengths:
            return 0
        prompt = len(sample["prompt"])
        return prompt + sum(lengths) if self.collator.packed else len(lengths) * (prompt + max(lengths))

    def __call__(self, samples: list[Sample]) -> dict[str, Any]:
        batch: dict[str, Any] = {
            "tokens": sum(sample["tokens"] for sample in samples),
            "metrics": [sample["metrics"] for sample in samples],
        }
        if "shown" in samples[0]:
            return batch | {"shown": [sample["shown"] for sample in samples]}
        trained = [sample for sample in samples if sample["answers"]]
        if not trained:
            return batch
        examples = [example for sample in trained for example in examples_of(sample["prompt"], sample["answers"])]
        lengths = [len(answer) for sample in trained for answer in sample["answers"]]
        advantages = [advantage for sample in trained for advantage in sample["advantages"]]
        batch["advantages"] = torch.from_numpy(np.repeat(np.array(advantages, np.float32), lengths))
        for key in ("old_log_probs", "reference_log_probs"):
            if key in trained[0]:
                batch[key] = torch.from_numpy(np.concatenate([sample[key] for sample in trained]))
        return batch | self.collator(examples)


@dataclass(frozen=True)
class Objective:
    """The objective is the clipped policy gradient, with a penalty for leaving the starting weights."""

    batching: Batching
    temperature: float
    epsilon_low: float
    epsilon_high: float
    beta: float
    clips: bool
    """Only a round's later updates can be clipped."""

    def scores(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        """Return a training batch's loss and metrics. Without a gradient in it, the model is not run."""
        scores: dict[str, Any] = {name: Mean(*terms.sum(0).tolist()) for name, terms in _terms(batch).items()}
        tokens = batch["tokens"]
        if "inputs" not in batch:
            nothing = {"clipped": Mean(0.0, tokens)} if self.clips else {}
            return {"loss": Mean(torch.zeros((), requires_grad=True), tokens)} | scores | nothing
        log_probs = hf.token_log_probs(model, batch, self.temperature)
        ratios = (log_probs - batch.get("old_log_probs", log_probs.detach())).exp()
        unclipped = ratios * batch["advantages"]
        clipped = ratios.clamp(1 - self.epsilon_low, 1 + self.epsilon_high) * batch["advantages"]
        losses = -torch.minimum(unclipped, clipped)
        if self.clips:
            scores["clipped"] = Mean((clipped < unclipped).sum(), tokens)
        if self.beta:
            # Schulman's estimate of the divergence. The ratio makes its gradient unbiased.
            gaps = batch["reference_log_probs"] - log_probs
            divergences = (gaps.exp() - gaps - 1) * ratios
            losses = losses + self.beta * divergences
            scores["kl"] = Mean(divergences.detach().sum(), tokens)
        return {"loss": Mean(losses.sum(), tokens)} | scores

    def with_log_probs(
        self, key: Literal["old_log_probs", "reference_log_probs"], model: Any, samples: list[Sample]
    ) -> list[Sample]:
        """Give each sample the model's log-probabilities of its answers. Each has a pass of its own, on any process."""
        for sample in samples:
            if sample["answers"]:
                batch = self.batching.collator(examples_of(sample["prompt"], sample["answers"]))
                log_probs = hf.token_log_probs(model, send_to_device(batch, model.device), self.temperature)
                sample[key] = log_probs.cpu().numpy()
        return samples


def evaluation_scores(batch: dict[str, Any]) -> dict[str, Any]:
    """Return an evaluation batch's metrics, and its answers for the report. It has no loss."""
    # Whole numbers are passed as such, so that a reward of 0 or 1 gets the confidence interval of a share.
    terms = {name: own.long() if own.equal(own.round()) else own for name, own in _terms(batch).items()}
    means = {name: Mean.of(*own.unbind(1)) for name, own in terms.items()}
    return {"loss": Mean(0.0, 0), **means, "answers": Gather(batch["shown"])}


def _terms(batch: dict[str, Any]) -> dict[str, Tensor]:
    """Return each metric as a row for each sample, with its total and its count."""
    names = dict.fromkeys(name for metrics in batch["metrics"] for name in metrics)
    rows = {name: [metrics.get(name, (0, 0)) for metrics in batch["metrics"]] for name in names}
    return {name: torch.tensor(own, dtype=torch.float64) for name, own in rows.items()}
