"""Values that are not finite: fp16's loss scale, the count of skipped updates, and keeping them out of checkpoints."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from acctrain.errors import RunFailed

logger = logging.getLogger(__name__)

_LOWEST_SCALE = 2.0**-10
_GROWTH_STEPS = 1000
_MOST_SKIPS_IN_A_ROW = 10
_FEWEST_SKIPS = 5
_MOST_FP32_RETRIES_IN_A_ROW = 3


class LossScaler:
    """Scales the loss in fp16. torch's `GradScaler` is not used, because it loses each update that overflows."""

    def __init__(self, precision: str) -> None:
        self._enabled = precision == "fp16"
        self._settled = 1024.0  # This is the last scale that did not overflow.
        self.scale = self._settled if self._enabled else 1.0
        self._fp32_in_a_row = 0

    @property
    def has_left_fp16(self) -> bool:
        """Whether the loss has overflowed so often that trying fp16 first would only double each update's passes."""
        return self._fp32_in_a_row >= _MOST_FP32_RETRIES_IN_A_ROW

    def count_update(self, *, needed_fp32: bool) -> None:
        """Take in a finite update, and whether its passes had to be made in fp32."""
        if self.has_left_fp16:
            return
        self._fp32_in_a_row = self._fp32_in_a_row + 1 if needed_fp32 else 0
        if self.has_left_fp16:
            logger.info("This model overflows in fp16, so the run goes on in fp32.")

    def backs_off(self, step: int, loss: float, squared_norm: float) -> bool:
        """Return whether the gradient has overflowed, and is worth computing again at the new `scale`."""
        if not self._enabled:
            return False
        if math.isfinite(squared_norm):
            self._settled = self.scale * (2 if (step + 1) % _GROWTH_STEPS == 0 else 1)
        elif math.isfinite(loss) and self.scale > _LOWEST_SCALE:
            self.scale /= 2
            return True
        self.scale = self._settled
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"run/loss_scale": self._settled, "run/fp32_in_a_row": self._fp32_in_a_row}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._settled = saved["run/loss_scale"]
        self._fp32_in_a_row = saved["run/fp32_in_a_row"]
        self.scale = self._settled if self._enabled else 1.0


class Skips:
    """Counts the updates that were skipped, and fails the run once they are more than a rare accident."""

    def __init__(self, share: float) -> None:
        self._share = share
        self.total = self._in_a_row = 0

    def count(self, step: int, grad_norm: float, steps_in_run: float, blame: Callable[[], str]) -> None:
        """Take in an update. `blame` returns a sentence that names the examples at fault, if it finds any."""
        if not math.isnan(grad_norm):
            self._in_a_row = 0
            return
        self.total += 1
        self._in_a_row += 1
        logger.warning("Skipped the update of step %d: its loss or gradient is non-finite.", step)
        if self._in_a_row >= min(_MOST_SKIPS_IN_A_ROW, steps_in_run):
            raise RunFailed(
                f"The loss or its gradient has been non-finite for {self._in_a_row} updates in a row. None of "
                f"them was applied. {blame()}Check the data and the loss, or lower lr, then run the command again.",
                "non_finite",
            )
        # A few skips are always accepted, and a run that has diverged gets the message above.
        accepted = max(min(_MOST_SKIPS_IN_A_ROW, steps_in_run / 4), _FEWEST_SKIPS, self._share * step)
        if self.total > accepted and self._in_a_row < self.total:
            raise RunFailed(
                f"{self.total} of the {step} updates so far had a non-finite loss or gradient, so their whole batches "
                f"were skipped. {blame()}Mend the data or the loss, or accept that with --max-skipped-updates 1.",
                "non_finite",
            )

    def state_dict(self) -> dict[str, Any]:
        return {"run/skipped": self.total, "run/skipped_in_a_row": self._in_a_row}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.total = saved["run/skipped"]
        self._in_a_row = saved["run/skipped_in_a_row"]


def check_finite(name: str, tensor: Tensor, is_learned: bool) -> None:
    """Fail the run if a tensor is not finite. A buffer may hold infinities on purpose, as a mask does."""
    if tensor.is_floating_point() and tensor.numel() and not tensor.is_sparse:
        extremes = torch.stack(tensor.aminmax())
        flawed = ~extremes.isfinite() if is_learned else extremes.isnan()
        if flawed.any():
            raise RunFailed(
                f"There are non-finite values in {name}, so no checkpoint was written. Try a lower lr.", "non_finite"
            )
