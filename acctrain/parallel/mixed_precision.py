"""Provide FSDP2's mixed precision, in which training gathers fp32 shards in the 16 bits that it computes in.

Autocast then has no matrix to cast, so autograd keeps no copy of a layer once FSDP has freed it. That holds for
the layers that are known to use their weights only under autocast. Any other module runs on fp32 copies.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from acctrain.readers import children_read
from acctrain.weights import with_parameters

_AUTOCAST_FORWARDS = {layer.forward for layer in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}

Slot = tuple[nn.Module, str]


class MixedPrecision:
    """This switches the type that a sharded model's weights are gathered in, and upcasts those needed in fp32."""

    def __init__(self, model: nn.Module) -> None:
        """Wrap the modules' forward methods. Call it before the model is sharded or wrapped for recomputation."""
        self._dtype = torch.float32
        self.keeps_edits = False
        """If set, a pass's edits to an upcast weight are copied to the gathered one, where they can be noticed."""
        for module in model.modules():
            owners = [module, *children_read(module)]
            if slots := [(owner, key) for owner in owners for key in _fp32_parameters(owner)]:
                vars(module)["forward"] = partial(self._run_widened, module, slots, module.forward)
                for number, hook in module._forward_pre_hooks.items():  # as spectral_norm has
                    module._forward_pre_hooks[number] = partial(self._run_widened, module, slots, hook)

    def gather_in(self, dtype: torch.dtype, units: Sequence[Any]) -> None:
        """Change the type between two passes. FSDP has no call for that, and evaluation has to see exact weights."""
        if dtype == self._dtype:
            return
        self._dtype = dtype
        narrow = None if dtype == torch.float32 else dtype
        reduce_dtype = None if narrow is None else torch.float32
        policy = MixedPrecisionPolicy(narrow, reduce_dtype, cast_forward_inputs=False)
        for unit in units:
            unit.reshard()
            for group in _parameter_groups(unit._get_fsdp_state()):
                group.mp_policy = policy
                for parameter in group.fsdp_params:
                    parameter.mp_policy = policy  # torch 2.16 reads it here, and 2.13 from the group.
                    parameter.all_gather_outputs.clear()  # These buffers have the type of the last gather.
                    if hasattr(parameter, "_unsharded_param"):
                        del parameter._unsharded_param
                group._init_mp_dtypes()

    def _run_widened(
        self, module: nn.Module, slots: list[Slot], function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a module's code with fp32 copies of the weights that it may use in fp32."""
        if self._dtype == torch.float32:
            return function(*args, **kwargs)
        copies = []
        with ExitStack() as stack:
            for owner, key in slots:
                weight = owner._parameters.get(key)
                if weight is not None and not (owner is module and _is_left_to_autocast(module, key, weight)):
                    copies.append((weight, wide := weight.float()))
                    stack.enter_context(with_parameters(owner, {key: wide}))
            output = function(*args, **kwargs)
        if self.keeps_edits:
            for weight, wide in copies:
                weight.data.copy_(wide.detach())
        return output


def _fp32_parameters(module: nn.Module) -> list[str]:
    return [key for key, parameter in module.named_parameters(recurse=False) if parameter.dtype == torch.float32]


def _is_left_to_autocast(module: nn.Module, key: str, weight: torch.Tensor) -> bool:
    """Return whether the module only multiplies by the weight. transformers' Conv1D and stacks of experts do too."""
    if not torch.is_autocast_enabled(weight.device.type):
        return False
    kind = type(module)
    if inspect.unwrap(kind.forward) in _AUTOCAST_FORWARDS or kind.__name__ == "Conv1D":
        return key in ("weight", "bias")
    return kind.__name__.endswith("Experts") and weight.ndim > 1


def _parameter_groups(state: Any) -> list[Any]:
    """Return an FSDP state's parameter groups. Older releases of torch have at most one."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []
