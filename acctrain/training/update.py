"""The two halves of an update, which both engines use: accumulating its gradient, and applying it."""

import logging
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from acctrain.core.metrics import Mean, Totals
from acctrain.core.schedule import rate_factor
from acctrain.core.stopping import Plan
from acctrain.core.weights import local
from acctrain.errors import RunFailed, UsageError
from acctrain.training.batches import MicroBatch, Share
from acctrain.training.gradients import Gradients
from acctrain.training.learner import Learner
from acctrain.training.sparse import step_with_sparse

logger = logging.getLogger(__name__)


class Update(NamedTuple):
    totals: Totals
    examples: int
    lr: float
    grad_norm: float  # before clipping; not finite for an update that was skipped


class Pace(NamedTuple):
    """The time budget's schedule: how much of it lies behind, and how much more each update takes."""

    used: float = 0.0
    per_step: float = 0.0


class MemoryGuard:
    """Halves micro-batches until they fit, and remembers the size that did."""

    def __init__(self, learner: Learner) -> None:
        self._can_retry = not learner.sharded  # the others are inside FSDP's collectives
        self._most = math.inf
        self._running = 0

    def run(
        self, work: Callable[[Iterable[MicroBatch]], None], micro_batches: list[MicroBatch], undo: Callable[[], None]
    ) -> None:
        while True:
            try:
                return work(self._fitting(micro_batches))
            except (MemoryError, RuntimeError) as error:
                if not _is_out_of_memory(error):
                    raise
                if self._running <= 1 or not self._can_retry:
                    advice = (
                        "Lower micro_batch_size" if self._running > 1 else "Use shorter examples or a smaller model"
                    )
                    raise RunFailed(
                        f"Out of memory with {self._running} example(s) in a pass. {advice}. ({error})"
                    ) from error
            # Only here, outside the handler, has the traceback let go of the failed pass's tensors.
            self._most = (self._running + 1) // 2
            logger.warning(
                "Out of memory: going on with micro-batches of at most %d.", self._most, extra={"any_rank": True}
            )
            undo()

    def _fitting(self, micro_batches: list[MicroBatch]) -> Iterable[MicroBatch]:
        for micro in micro_batches:
            if len(micro.indices) > self._most:
                yield from self._fitting(micro.halves())
            else:
                self._running = len(micro.indices)
                yield micro


class Updater:
    def __init__(self, learner: Learner, plan: Plan, gradients: Gradients) -> None:
        self._learner, self._plan, self.gradients = learner, plan, gradients
        self._guard = MemoryGuard(learner)
        self._buffers: dict[str, torch.Tensor] = {}
        # A fused optimizer divides as it goes, which saves a pass over the gradients.
        fused = all(group.get("fused") for group in learner.optimizer.param_groups)
        divides = fused and getattr(learner.optimizer, "_step_supports_amp_scaling", False) and not learner.sharded
        self._divisor = torch.ones((), dtype=torch.float32, device=learner.device) if divides else None

    def accumulate(self, share: Share, loss_scale: float = 1.0) -> Totals:
        """Leave the gradient of this process's summed loss in the parameters."""
        learner = self._learner
        scores: list[dict[str, Mean]] = []

        def passes(micro_batches: Iterable[MicroBatch]) -> None:
            scores.clear()
            for micro in micro_batches:
                score = learner.score(share.dataset, micro)
                self._backward(score["loss"], loss_scale if micro.counts else 0.0)  # type: ignore[arg-type]
                if micro.counts:  # a Gather may hold logits, which would pile up over the passes
                    scores.append({name: value for name, value in score.items() if isinstance(value, Mean)})

        try:
            self._guard.run(passes, share.micro_batches, self._start_over)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UsageError(
                "BatchNorm cannot train on a lone example, and this batch leaves one. Choose a batch_size and a "
                "micro_batch_size that leave no remainder of 1, or drop an example."
            ) from error
        totals = Totals()
        for score in scores:
            totals.add_scores(score)
        return totals

    def begin(self) -> None:
        """Start an update. Forward passes change buffers, such as BatchNorm's, so keep a copy to go back to."""
        self._buffers = {name: buffer.clone() for name, buffer in self._learner.buffers().items()}
        self.gradients.reset()

    def undo(self) -> None:
        for name, buffer in self._learner.buffers().items():
            buffer.copy_(self._buffers[name])

    def apply(
        self, step: int, pace: Pace, totals: Totals, examples: int, squared_norm: float, scale: float = 1.0
    ) -> Update:
        """Step the optimizer on the mean gradient, of which the parameters hold `scale` times the sum."""
        learner, config = self._learner, self._learner.config
        start, end = self._plan.progress(step, pace.used), self._plan.progress(step + 1, pace.used + pace.per_step)
        factor = rate_factor(config.schedule, config.warmup, start, end) if end else 1.0
        for group, peak in zip(learner.optimizer.param_groups, learner.peak_rates, strict=True):
            group["lr"] = peak * factor

        loss, count = totals.get("loss", (0.0, 0.0))
        norm = math.sqrt(squared_norm) / (count * scale) if count else 0.0
        if not math.isfinite(loss + count + norm):
            self.undo()
            norm = math.nan
        elif count:
            clipping = max((norm + 1e-6) / config.max_grad_norm, 1.0) if config.max_grad_norm else 1.0
            self._step(count * scale * clipping)
            if learner.ema:
                learner.ema.update()
        return Update(totals, examples, learner.peak_rates[0] * factor, norm)

    def _backward(self, loss: Mean, weight: float) -> None:
        count, total = loss.count, loss.total
        if not self._learner.sharded and getattr(count, "is_cpu", True) and count == 0:
            return
        if not isinstance(total, torch.Tensor) or not total.requires_grad:
            if count == 0 and not self._learner.sharded:  # the others' backward passes would wait for this one
                return
            raise UsageError(
                "The loss does not depend on the model's parameters. Look for .item(), .detach() or no_grad."
            )
        (total if weight == 1 else total * weight).backward()

    def _start_over(self) -> None:
        self.undo()
        self.gradients.reset()

    def _step(self, divisor: float) -> None:
        optimizer = self._learner.optimizer
        gradients = [p.grad for p in self._learner.parameters.values() if p.grad is not None]
        if any(gradient.is_sparse for gradient in gradients):
            for gradient in gradients:
                (gradient.values() if gradient.is_sparse else gradient).div_(divisor)
            step_with_sparse(optimizer)
        elif self._divisor is not None:
            optimizer.grad_scale = self._divisor.fill_(divisor)  # type: ignore[attr-defined]
            try:
                optimizer.step()
            finally:
                del optimizer.grad_scale  # type: ignore[attr-defined]
        elif gradients:
            torch._foreach_div_([local(gradient) for gradient in gradients], divisor)
            optimizer.step()


def _is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError) or "out of memory" in text or "allocate memory" in text
    )
