"""One of the recipe's optimizers: its step, and its state by the names of its parameters."""

import copy
import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor

from acctrain.errors import UsageError, first_line
from acctrain.shards import Blocks, fill, is_distributed, local
from acctrain.update.fused_adamw import step_directly, suits_the_kernel
from acctrain.update.sparse import step_with_sparse
from acctrain.update.whole_tensors import needs_whole_tensors, step_on_whole_tensors
from acctrain.weights import Weights, optimized


class Optimizer:
    """Wraps an optimizer that the recipe has built, which is `inner`."""

    def __init__(self, built: Any, weights: Weights, device: torch.device) -> None:
        self.inner: Any = built.optimizer if isinstance(built, AcceleratedOptimizer) else built
        _check(self.inner)
        self._parameters = weights.parameters
        groups = self.inner.param_groups
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in self._parameters.items()}
        self._initial_groups = [self._describe(group) for group in groups]
        self.peak_rates = [float(group["lr"]) for group in groups]
        # A torch scheduler leaves both marks on its optimizer.
        self.came_with_a_scheduler = "step" in vars(self.inner) and "initial_lr" in groups[0]
        # A schedule-free optimizer trains on one set of weights, and `eval()` gives those that are to be used.
        self.has_modes = all(callable(getattr(self.inner, mode, None)) for mode in ("train", "eval"))
        if self.has_modes:
            self.inner.train()
        self._is_sharded = any(map(is_distributed, self._names))
        # A fused optimizer divides as it goes, which saves a pass over the gradients.
        fused = all(group.get("fused") for group in groups) and not self._is_sharded
        # Before torch 2.13, Apple's kernel ignores the divisor.
        divides = fused and device.type != "mps" and getattr(self.inner, "_step_supports_amp_scaling", False)
        self._divisor = torch.ones((), dtype=torch.float32, device=device) if divides else None
        self._suits_the_kernel = suits_the_kernel(self.inner, self._names)

    @property
    def names(self) -> list[str]:
        """The names of the parameters that it holds."""
        return [self._names[parameter] for parameter in optimized(self.inner)]

    def adopt_groups(self) -> None:
        """Take in the parameter groups that a callback has added, as for layers that it has unfrozen."""
        for group in self.inner.param_groups[len(self.peak_rates) :]:
            self.peak_rates.append(float(group["lr"]))
            self._initial_groups.append(self._describe(group) | {"added at the rate": self.peak_rates[-1]})

    def step(self, divisor: float) -> None:
        """Step on the gradients divided by `divisor`."""
        optimizer = self.inner
        gradients = [p.grad for p in optimized(optimizer) if p.grad is not None]
        if any(gradient.is_sparse for gradient in gradients):
            for gradient in gradients:
                (gradient.values() if gradient.is_sparse else gradient).div_(divisor)
            step_with_sparse(optimizer)
        elif self._divisor is not None:
            self._divisor.fill_(divisor)
            if self._suits_the_kernel and step_directly(optimizer, self._divisor):
                return
            optimizer.grad_scale = self._divisor
            try:
                optimizer.step()
            finally:
                del optimizer.grad_scale
        elif gradients:
            torch._foreach_div_([local(gradient) for gradient in gradients], divisor)
            (self._step_on_shards if self._is_sharded else optimizer.step)()

    def _step_on_shards(self) -> None:
        if needs_whole_tensors(self.inner):
            step_on_whole_tensors(self.inner)
            return
        try:
            self.inner.step()
        except (RuntimeError, NotImplementedError) as error:
            if not re.search("DTensor|sharding|placement", str(error), re.IGNORECASE):
                raise
            raise UsageError(
                f"{type(self.inner).__name__} cannot step a sharded model. Train without sharding, or use one of "
                f"torch's optimizers. ({first_line(error)})"
            ) from error

    def state_dict(self) -> dict[str, Any]:
        self.adopt_groups()
        saved = self.inner.state_dict()
        state = {key: copy.copy(values) for key, values in saved["state"].items()}
        return {"optimizer": saved | {"state": state}, "initial groups": self._initial_groups}

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Restore the state by each parameter's name, since a changed setting may have changed its group."""
        saved = checkpoint["optimizer"]
        groups_then = checkpoint["initial groups"]
        for then, old in zip(groups_then, saved["param_groups"], strict=True):
            if "added at the rate" in then and set(then["params"]).isdisjoint(self.names):
                self.inner.add_param_group(old | {"params": [self._parameters[name] for name in then["params"]]})
                self._initial_groups.append(then)
                self.peak_rates.append(then["added at the rate"])

        def load(parameter: Tensor, value: Any) -> Any:
            # State of the parameter's shape is sharded like it, and laid out like it, as a fused optimizer assumes.
            is_dense = isinstance(value, Tensor) and value.ndim and value.layout == torch.strided
            if isinstance(value, Blocks) or (is_dense and value.shape == parameter.shape):
                dtype = value[0].dtype if isinstance(value, Blocks) else value.dtype
                return fill(torch.empty_like(parameter, dtype=dtype, requires_grad=False), value)
            return copy.deepcopy(value)

        numbers = {name: number for number, name in enumerate(_names(groups_then))}
        state = {key: copy.deepcopy(values) for key, values in saved["state"].items() if not isinstance(key, int)}
        for number, name in enumerate(_names(self._initial_groups)):
            if values := saved["state"].get(numbers.get(name)):
                state[number] = {key: load(self._parameters[name], value) for key, value in values.items()}

        # Some optimizers keep state in their groups, so that comes back too, but not over an option that has changed.
        groups = self.inner.state_dict()["param_groups"]
        for group, now, old, then in zip(
            groups, self._initial_groups, saved["param_groups"], groups_then, strict=False
        ):
            if now["params"] == then["params"]:
                group |= {key: value for key, value in old.items() if key != "params" and now.get(key) == then.get(key)}
        self.inner.load_state_dict({**saved, "state": state, "param_groups": groups})
        if self.has_modes:
            self.inner.train()

    def _describe(self, group: dict[str, Any]) -> dict[str, Any]:
        """Return a group's options and the names of its parameters, in a form that can be compared."""
        if not self._names.keys() >= set(group["params"]):
            raise UsageError("The optimizer holds parameters from outside the model. Make them part of the model.")
        options = {key: repr(value) for key, value in group.items() if key != "params"}
        return options | {"params": [self._names[parameter] for parameter in group["params"]]}


def _check(optimizer: Any) -> None:
    """Refuse what the trainer could not step or checkpoint."""
    name = type(optimizer).__name__
    if isinstance(optimizer, torch.optim.lr_scheduler.LRScheduler):
        raise UsageError(f"build_optimizer returned the scheduler {name}. Return that from build_schedule.")
    if not all(hasattr(optimizer, part) for part in ("param_groups", "step", "state_dict", "load_state_dict")):
        raise UsageError(
            f"build_optimizer returned a {name}. It must return an optimizer, a list of optimizers, or a dict of Turns."
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(
            f"{name} needs a closure, to compute the loss as often as it likes in one step, and no deadline could be "
            "kept with that. Use an optimizer that steps on one gradient, such as AdamW, or keep a loop of your own "
            "with acctrain.Deadline."
        )
    if not optimizer.state_dict().keys() >= {"state", "param_groups"}:
        raise UsageError(
            f"The state_dict of {name} lacks the keys state and param_groups, so it cannot be checkpointed by the "
            "names of its parameters. Give it the layout that torch's optimizers have."
        )


def _names(groups: list[dict[str, Any]]) -> list[str]:
    return [name for group in groups for name in group["params"]]
