"""The recipe's optimizer: its rate, its step, and its state by the names of its parameters."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from acctrain.errors import UsageError
from acctrain.shards import Blocks, fill, is_distributed, local
from acctrain.update.sparse import step_with_sparse
from acctrain.weights import Weights, optimized

logger = logging.getLogger(__name__)


class Optimizer:
    def __init__(self, built: Any, weights: Weights, device: torch.device) -> None:
        if not isinstance(built, torch.optim.Optimizer):
            raise UsageError(f"build_optimizer returned a {type(built).__name__}. It must return one optimizer.")
        self.inner: torch.optim.Optimizer = getattr(built, "optimizer", built)  # out of Accelerate's wrapper
        self._parameters, groups = weights.parameters, self.inner.param_groups
        names: dict[Tensor, str] = {parameter: name for name, parameter in self._parameters.items()}
        if not names.keys() >= set(optimized(self.inner)):
            raise UsageError("The optimizer holds parameters from outside the model. Make them part of the model.")
        self._initial_groups: list[dict[str, Any]] = [
            {key: repr(value) for key, value in group.items() if key != "params"}
            | {"params": [names[p] for p in group["params"]]}
            for group in groups
        ]
        self._peak_rates = [float(group["lr"]) for group in groups]
        self._rates: list[float] = []  # as last set
        self._warned = False
        # A fused optimizer divides as it goes, which saves a pass over the gradients.
        fused = all(group.get("fused") for group in groups) and not any(map(is_distributed, names))
        divides = fused and getattr(self.inner, "_step_supports_amp_scaling", False)
        self._divisor = torch.ones((), dtype=torch.float32, device=device) if divides else None

    def set_rate(self, factor: float) -> float:
        """Returns the first group's."""
        if self._rates and self._rates != [group["lr"] for group in self.inner.param_groups] and not self._warned:
            self._warned = True
            logger.warning(
                "Other code, such as a torch scheduler, changes the learning rate, and that has no effect: the trainer "
                "sets it for each update. Use the settings schedule and warmup."
            )
        self._rates = [peak * factor for peak in self._peak_rates]
        for group, rate in zip(self.inner.param_groups, self._rates, strict=True):
            group["lr"] = rate
        return self._rates[0]

    def step(self, divisor: float) -> None:
        """Step on the gradients divided by `divisor`."""
        optimizer = self.inner
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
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

    def state_dict(self) -> dict[str, Any]:
        saved = self.inner.state_dict()
        state = {key: copy.copy(values) for key, values in saved["state"].items()}
        return {"optimizer": saved | {"state": state}, "initial groups": self._initial_groups}

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """State follows each parameter's name, since a changed setting may have put it in another group."""
        self._rates = []
        saved, groups_then = checkpoint["optimizer"], checkpoint["initial groups"]

        def load(parameter: Tensor, value: Any) -> Any:
            if isinstance(value, Blocks) or (
                is_distributed(parameter) and getattr(value, "shape", 0) == parameter.shape
            ):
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


def _names(groups: list[dict[str, Any]]) -> list[str]:
    return [name for group in groups for name in group["params"]]
