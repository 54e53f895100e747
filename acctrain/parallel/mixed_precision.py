"""Provide FSDP2's mixed precision, in which training gathers fp32 shards in the 16 bits that it computes in.

Autocast then has no matrix to cast, so autograd keeps no copy of a layer once FSDP has freed it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from acctrain.weights import with_parameters

_CAST_WHOLE = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d  # by autocast, with their biases
_NEVER_CAST = nn.Embedding | nn.EmbeddingBag | nn.LayerNorm | nn.RMSNorm


class MixedPrecision:
    """This switches the type that a sharded model's weights are gathered in, and upcasts those needed in fp32."""

    def __init__(self, model: nn.Module) -> None:
        """Wrap the modules' forward methods. Call it before the model is sharded or wrapped for recomputation."""
        self._dtype = torch.float32
        self.keeps_edits = False
        """If set, a pass's edits to an upcast weight are copied to the gathered one, where they can be noticed."""
        for module in model.modules():
            keys = [key for key, weight in module.named_parameters(recurse=False) if weight.dtype == torch.float32]
            if keys:
                vars(module)["forward"] = partial(self._forward, module, keys, module.forward)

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
                group._init_mp_dtypes()
                for parameter in group.fsdp_params:  # Their buffers have the type of the last gather.
                    parameter.all_gather_outputs.clear()
                    if hasattr(parameter, "_unsharded_param"):
                        del parameter._unsharded_param

    def _forward(self, module: Any, keys: list[str], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a module with fp32 copies of the weights that it would use in fp32 if it were not sharded."""
        if self._dtype == torch.float32:
            return forward(*args, **kwargs)
        held = {key: weight for key in keys if (weight := module._parameters.get(key)) is not None}
        wide = {key: weight.float() for key, weight in held.items() if _is_used_in_fp32(module, weight)}
        with with_parameters(module, wide):
            output = forward(*args, **kwargs)
        if self.keeps_edits:
            for key, weight in wide.items():
                held[key].data.copy_(weight.detach())
        return output


def _is_used_in_fp32(module: nn.Module, weight: torch.Tensor) -> bool:
    if not torch.is_autocast_enabled(weight.device.type) or isinstance(module, _NEVER_CAST):
        return True
    return weight.ndim < 2 and not isinstance(module, _CAST_WHOLE)


def _parameter_groups(state: Any) -> list[Any]:
    """Return an FSDP state's parameter groups. Older releases of torch have at most one."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []
