"""torch's fused AdamW on a CPU, without the Python around its kernel, which for a small network takes longer."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_OPTIMIZERS = import_module("torch.optim.optimizer")


def suits_the_kernel(optimizer: Any, parameters: Iterable[Tensor]) -> bool:
    """Return whether `step_directly` can stand in for this optimizer's step."""
    is_plain = type(optimizer) is torch.optim.AdamW and all(p.is_cpu and p.dtype == torch.float32 for p in parameters)
    return is_plain and _agrees_with_torch()


def _agrees_with_torch() -> bool:
    """Return whether this release of torch still has the private names, and steps to the same bits with them."""
    weights = [torch.ones(3, device="cpu", dtype=torch.float32, requires_grad=True) for _ in range(2)]
    usual, direct = (torch.optim.AdamW([weight], fused=True) for weight in weights)
    for weight in weights:
        weight.grad = torch.tensor([1.0, -2.0, 3.0]).to(weight)
    try:
        if _has_hooks(direct):  # They are not to see this trial.
            return False
        for optimizer in (usual, usual, direct):
            optimizer.step()
        return step_directly(direct, weights[0].new_ones(())) and torch.equal(*weights)
    except (AttributeError, KeyError, TypeError, RuntimeError):
        return False


def _has_hooks(optimizer: Any) -> bool:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks, "step" in vars(optimizer)
    return any((*own, _OPTIMIZERS._global_optimizer_pre_hooks, _OPTIMIZERS._global_optimizer_post_hooks))


def step_directly(optimizer: Any, divisor: Tensor) -> bool:
    """Do what `optimizer.step()` does, on the gradients divided by `divisor`.

    Return False, with nothing done, if that has more to do: hooks to call, or state to make.
    """
    if _has_hooks(optimizer):
        return False
    work = []
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [optimizer.state.get(parameter) for parameter in parameters]
        if group["amsgrad"] or not group["fused"] or not all(states):
            return False
        work += [(group, parameters, states)] if parameters else []
    with torch.no_grad():
        for group, parameters, states in work:
            steps = [state["step"] for state in states]
            beta1, beta2 = group["betas"]
            torch._foreach_add_(steps, 1)
            torch._fused_adamw_(
                parameters,
                [parameter.grad for parameter in parameters],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
                lr=group["lr"],
                beta1=float(beta1),
                beta2=float(beta2),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
                grad_scale=divisor,
            )
    return True
