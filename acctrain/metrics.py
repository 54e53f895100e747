"""Define what a loss returns, and add those values up exactly across batches and processes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acctrain.errors import UsageError
from acctrain.estimates import Estimate


@dataclass(slots=True)
class Mean:
    """A `Mean` is a total with its denominator, such as `Mean(summed_loss, tokens)`. A count of 0 is legal."""

    total: Tensor | float
    count: Tensor | float

    @staticmethod
    def of(values: Tensor, counts: Tensor | None = None) -> "Mean":
        """Return the mean of a value for each example, or of a total and a count for each.

        An evaluation then gives the metric a confidence interval.
        """
        if values.dtype != torch.float64:
            values = values.float() if values.is_floating_point() else values.long()
        counts = torch.ones_like(values) if counts is None else counts.to(values.device)
        if values.ndim != 1 or counts.shape != values.shape:
            raise UsageError(f"Mean.of takes one value for each example, not the shape {tuple(values.shape)}.")
        return MeanOfExamples(values.sum(), counts.sum(), torch.stack([values.detach(), counts.detach()], 1))

    def detached(self) -> "Mean":
        return Mean(*(value.detach() if isinstance(value, Tensor) else value for value in (self.total, self.count)))


@dataclass(slots=True)
class MeanOfExamples(Mean):
    """This mean keeps its `terms`: a row for each example, with its total and its count."""

    terms: Tensor


@dataclass(slots=True)
class Gather:
    """A `Gather` holds a tensor with a row for each example, or a list with an item for each, such as a text.

    Evaluation collects them in dataset order for `Recipe.summarize`.
    """

    tensor: Any


class WholeBatch:
    """A `WholeBatch` is a value that compares examples, as a contrastive loss does.

    Each tensor has a row for each example. `function` gets the rows of the whole batch, in its order, and returns a
    scalar or a `Mean`. The gradient is that of one pass over the whole batch, however the batch is split among passes
    and processes.
    """

    def __init__(self, function: Callable[..., Any], *tensors: Tensor) -> None:
        if not callable(function) or not tensors:
            raise UsageError("WholeBatch takes a function, then its tensors, as in WholeBatch(info_nce, left, right).")
        for number, tensor in enumerate(tensors, 1):
            if not isinstance(tensor, Tensor) or not tensor.ndim:
                kind = "scalar" if isinstance(tensor, Tensor) else type(tensor).__name__
                raise UsageError(
                    f"WholeBatch takes tensors with a row for each example, but number {number} is a {kind}. "
                    "Bind what belongs to no example, such as a temperature, to the function with functools.partial."
                )
        self.function = function
        self.tensors = tensors


Scores = dict[str, Mean | Gather | WholeBatch]


def read_scores(output: Any, examples: int) -> Scores:
    """Check what `Recipe.loss` returned, and spell every bare scalar out as a `Mean` over `examples`."""
    if isinstance(output, Tensor) and output.ndim == 0:
        return {"loss": Mean(output.float() * examples if output.itemsize < 4 else output * examples, examples)}
    named = output if isinstance(output, Mapping) else {"loss": output}
    if "loss" not in named or isinstance(named["loss"], Gather):
        raise UsageError(f'loss() returned the keys {list(named)}. One must be "loss", holding a scalar or a Mean.')
    return {
        name: value if isinstance(value, Gather | WholeBatch) else read_mean(name, value, examples)
        for name, value in named.items()
    }


def read_mean(name: str, value: Any, examples: int) -> Mean:
    if isinstance(value, MeanOfExamples):
        return MeanOfExamples(_scalar(name, value.total), _scalar(name, value.count), value.terms)
    if isinstance(value, Mean):
        return Mean(_scalar(name, value.total), _scalar(name, value.count))
    return Mean(_scalar(name, value) * examples, examples)


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.reshape(()) if value.ndim else value
        return value.float() if value.itemsize < 4 else value
    if isinstance(value, Real):
        return float(value)
    found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise UsageError(
        f"loss() returned {found} for {name!r}, where a scalar is needed. Return a mean over the examples, "
        "Mean(values.sum(), count), or, for per-example values beside the loss, Gather(tensor)."
    )


class Totals(dict[str, tuple[float, float]]):
    """This dict holds a total and a count for each name, in double precision.

    Adding a device's values does not wait for it: they are copied to the host in the background, and join the sums when
    those are next read. After any other wait for the device, such as for the gradient's norm, they have arrived.
    """

    _unread: Sequence[tuple[str, Mean]] = ()
    _arrival: Any = None  # the device's event after the last of those copies

    @staticmethod
    def of(parts: Iterable[Mapping[str, Any]]) -> "Totals":
        totals = Totals()
        for part in parts:
            totals.add(part)
        return totals

    def add(self, others: Mapping[str, Any]) -> None:
        for name, (total, count) in others.items():
            so_far = dict.get(self, name)
            self[name] = (so_far[0] + total, so_far[1] + count) if so_far else (total, count)

    def add_scores(self, scores: Mapping[str, Any]) -> None:
        """Add one batch's means."""
        for name, score in scores.items():
            if not isinstance(score, Mean):
                continue
            if device := _busy_device(score.total) or _busy_device(score.count):
                self._fetch(name, score, device)
            else:
                self._add_mean(name, score)

    def read(self) -> None:
        """Add the values that are being copied from the device, and wait for them if need be."""
        if self._unread:
            unread = self._unread
            self._unread = ()
            if not self._arrival.query():
                self._arrival.synchronize()
            for name, mean in unread:
                self._add_mean(name, mean)

    def __getitem__(self, name: str) -> tuple[float, float]:
        self.read()
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read()
        return super().get(name, default)

    def items(self) -> Any:
        self.read()
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return Totals, (list(self.items()),)

    def means(self, prefix: str = "") -> dict[str, float]:
        """Return each mean by name. One with a count of 0 has no value and is left out."""
        return {prefix + name: total / count for name, (total, count) in self.items() if count}

    def _fetch(self, name: str, mean: Mean, device: torch.device) -> None:
        total, count = (
            value.detach().to("cpu", non_blocking=True) if isinstance(value, Tensor) else value
            for value in (mean.total, mean.count)
        )
        self.setdefault(name, (0.0, 0.0))
        self._unread = [*self._unread, (name, Mean(total, count))]
        self._arrival = torch.get_device_module(device).current_stream(device).record_event()

    def _add_mean(self, name: str, mean: Mean) -> None:
        count = _number(mean.count)
        if count < 0:
            raise UsageError(f"loss() returned a Mean with the count {count} for {name!r}. It must be 0 or more.")
        self.add({name: (_number(mean.total) if count else 0.0, count)})


class Update(NamedTuple):
    """An update holds what one optimizer step measured."""

    totals: Totals
    examples: int
    lr: float
    grad_norm: float  # before clipping; NaN for an update that was skipped
    stoppable: float  # the seconds of it in which it could have been given up


SAMPLES = "Samples"
"""This is the title of the table that `Recipe.sample_answers` fills."""


class Evaluation(NamedTuple):
    """An evaluation holds the metrics and tables that were computed at one step."""

    step: int
    metrics: dict[str, float]
    tables: dict[str, list[dict[str, Any]]]
    intervals: dict[str, list[float]]
    """These are the 95% confidence intervals of the metrics that have one."""

    def add(self, name: str, summary: Mapping[str, Any]) -> None:
        """Add the numbers and the tables of one evaluation set. A lone set has the name ""."""
        for key, value in summary.items():
            if isinstance(value, Real) or getattr(value, "ndim", None) == 0:
                metric = f"eval/{name}/{key}" if name else f"eval/{key}"
                self.metrics[metric] = float(value)
                if isinstance(value, Estimate):
                    self.intervals[metric] = [value.low, value.high]
            elif isinstance(value, list) and all(isinstance(row, dict) for row in value):
                self.tables[f"{key} ({name})" if name else key] = value


def _busy_device(value: Tensor | float) -> torch.device | None:
    """Return the device that reading `value` would wait for, if that device can copy in the background."""
    return value.device if isinstance(value, Tensor) and not (value.is_cpu or value.is_mps) else None


def _number(value: Tensor | float) -> float:
    return value.item() if isinstance(value, Tensor) else value
