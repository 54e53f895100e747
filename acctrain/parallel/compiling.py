"""Compile a model as the setting `compile` and an Accelerate config's `dynamo_config` ask."""

from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import nn

from acctrain.parallel.blocks import repeated_layers


def compile_as_configured(model: nn.Module, setting: bool | None, accelerator: Accelerator, *, whole: bool) -> None:
    """Compile the model in place, so that its names stay.

    Its layers are compiled too, since a loss need not call the model itself.
    """
    plugin = accelerator.state.dynamo_plugin
    is_configured = plugin.backend != DynamoBackend.NO and not plugin.disable
    if not (is_configured if setting is None else setting):
        return
    options: dict[str, Any] = {}
    if is_configured:
        options = {"backend": plugin.backend.value.lower(), "fullgraph": plugin.fullgraph, "dynamic": plugin.dynamic}
        options |= {"options": plugin.options} if plugin.options else {"mode": plugin.mode}
    layers = repeated_layers(model)
    whole = whole and is_configured and not plugin.use_regional_compilation
    modules = [*layers, model] if whole or not layers else layers
    for module in modules:
        if module._compiled_call_impl is None:
            _compile(module, options)


def _compile(module: nn.Module, options: dict[str, Any]) -> None:
    """Compile one module. `Module.compile` silently passes over torch's own, such as a `TransformerEncoderLayer`."""
    is_torchs_own = type(module).forward.__module__.startswith("torch.nn.")
    if is_torchs_own and any(True for _ in module.children()):
        module._compiled_call_impl = torch.compile(partial(module._call_impl), **options)
    else:
        module.compile(**options)
