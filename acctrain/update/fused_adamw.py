"""torch's fused AdamW on a CPU, without the Python around its kernel, which for a small network takes longer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def suits_the_kernel(optimizer: Any, parameters: Iterable[Tensor]) -> bool:
    return type(optimizer) is torch.optim.AdamW and all(p.is_cpu and p.dtype == torch.float32 for p in parameters)


def step_directly(optimizer: Any, divisor: Tensor) -> bool:
    """As `optimizer.step()` does. False, with nothing done, if that has more to do: hooks to call, or state to make."""
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if any((*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks, "step" in vars(optimizer))):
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
            steps, (beta1, beta2) = [state["step"] for state in states], group["betas"]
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
