"""A transformers `ModelOutput` as a loss. It holds a mean, and the count behind that is found by watching the model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from acctrain.errors import UsageError
from acctrain.metrics import Mean
from acctrain.weights import is_compiled

Counted = tuple[Tensor, Tensor]
"""A mean, and the count that it was taken over."""


class ModelOutputs:
    """Calls a recipe's losses, and turns each `ModelOutput` that they return into a `Mean` or a scalar."""

    def __init__(self, model: nn.Module) -> None:
        self._has_transformers = any(map(_is_from_transformers, model.modules()))
        self._returns_none: set[tuple[str, bool]] = set()  # Each is a loss's name and the model's mode.

    def call(self, loss: Callable[[Any, Any], Any], model: nn.Module, batch: Any) -> Any:
        """Return what `loss` does. Watching slows every operation, so a loss that does not need it is watched once."""
        case = getattr(loss, "__qualname__", ""), model.training
        if not self._has_transformers or case in self._returns_none:
            return _with_means(loss(model, batch), ())
        with _CountingTargets() as watcher:
            output = loss(model, batch)
        scores = _with_means(output, watcher.means)
        if scores is output:
            self._returns_none.add(case)
        elif not watcher.means:
            _refuse_a_hidden_count(model, output)
        return scores


class _CountingTargets(TorchFunctionMode):
    """Notes what each cross-entropy was a mean over. Models differ in how they shift and mask their labels."""

    def __init__(self) -> None:
        super().__init__()
        self.means: list[Counted] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in (F.cross_entropy, F.nll_loss) and kwargs["reduction"] == "mean":
            targets = args[1]
            weights = kwargs["weight"]
            if not targets.is_floating_point():
                scored = targets != kwargs["ignore_index"]
                count = scored.sum() if weights is None else (weights[targets * scored] * scored).sum()
                self.means.append((result, count))
        return result


def _refuse_a_hidden_count(model: nn.Module, output: Mapping[str, Any]) -> None:
    """Refuse a loss over tokens that a `CrossEntropyLoss` made in compiled code, where the watcher can miss it."""
    outputs = [one for one in (output, *output.values()) if _is_from_transformers(one)]
    if not any(getattr(getattr(one, "logits", None), "ndim", 0) > 2 for one in outputs):
        return
    compiled = (inner for module in filter(is_compiled, model.modules()) for inner in module.modules())
    if any("CrossEntropyLoss" in inspect.unwrap(type(module).forward).__code__.co_names for module in compiled):
        raise UsageError(
            "loss() returned the output of a model that is compiled whole, which hides how many tokens it scored. "
            "Return Mean(output.loss * tokens, tokens), or compile only its layers: with the setting `compile` alone, "
            "or with use_regional_compilation in Accelerate's dynamo_config."
        )


def _with_means(output: Any, means: Sequence[Counted]) -> Any:
    """Return `output` itself if it neither is nor holds a `ModelOutput`."""
    if not isinstance(output, Mapping):
        return output
    if _is_from_transformers(output):
        return _mean_of(output, means)
    whole = {name: one for name, one in output.items() if isinstance(one, Mapping) and _is_from_transformers(one)}
    return {**output, **{name: _mean_of(one, means) for name, one in whole.items()}} if whole else output


def _mean_of(output: Mapping[str, Any], means: Sequence[Counted]) -> Any:
    loss = output.get("loss")
    if loss is None:
        raise UsageError(f"loss() returned a {type(output).__name__} that has no loss. Give the model its labels.")
    if not means:
        return loss
    # A model that has added a term to its cross-entropy made that before any of the recipe's own.
    count = next((count for mean, count in means if mean is loss), means[0][1])
    return Mean(loss.float() * count, count)


def _is_from_transformers(value: object) -> bool:
    return any(base.__module__.startswith("transformers.") for base in type(value).__mro__)
