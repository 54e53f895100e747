"""This module adds LoRA adapters to a model, through peft."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from acctrain import UsageError
from acctrain.errors import require
from acctrain.hf.packing.dropout import Dropout
from acctrain.weights import plain_name

ALL_LINEAR = "all-linear"
ADAPTER = "default"  # This is peft's name for a model's only adapter.
PREFIX = "base_model.model."  # Names in peft's wrapper and in its files start with this.

_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
# In these families the router is a linear layer that returns a tuple, to which peft cannot add.
_WITH_TUPLE_ROUTER = {"llama4", "llama4_text", "phimoe"}


def add_lora(
    model: Any, rank: int, *, alpha: float | None = None, dropout: float = 0.0, targets: Sequence[str] | None = None
) -> Any:
    """Freeze the model, put LoRA adapters into it, and return it in peft's wrapper.

    `alpha` defaults to twice the rank. Without `targets`, the blocks' linear layers and the experts get an adapter. A
    classifier's own layers stay trainable.
    """
    peft = require("peft", "lora")
    head = [] if model.can_generate() else list(set(model.parameters()) - set(model.base_model.parameters()))
    if pooler := _pooler_of(model):
        head += pooler.parameters()
    modules, parameters = _targets(model, targets)
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    known = sorted({name.rpartition(".")[2] for name in [*linear[:-1], *_expert_weights(model)]})
    advice = f"Choose from {', '.join(known)}, or leave out --recipe.lora_targets."
    alpha = alpha or 2 * rank
    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() and not model.config.is_encoder_decoder else None,
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=modules,
        target_parameters=parameters or None,
        exclude_modules=["router"] if model.config.model_type in _WITH_TUPLE_ROUTER else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        adapted = peft.get_peft_model(model, config)
    except ValueError:
        if targets is None:
            raise
        raise UsageError(f"peft cannot adapt --recipe.lora_targets {','.join(targets)}. {advice}") from None
    if targets is not None:
        _check_targets(adapted, targets, advice)
    # peft would cast each input up to the adapter's fp32, only for autocast to cast it down again.
    if model.dtype == torch.float32:
        for layer in adapters_of(model).values():
            layer.cast_input_dtype_enabled = False
    if dropout:
        _add_dropout(adapted, dropout)
    for parameter in head:
        parameter.requires_grad_()
    return adapted


def base_of(model: Any) -> Any:
    """Return a model as transformers has it, without peft's wrapper. Any adapters are still in its layers."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def adapters_of(model: nn.Module) -> dict[str, Any]:
    """Return peft's layers, each under the name that its adapted weight has in the plain model."""
    layers = ((path, module) for path, module in model.named_modules() if "lora_A" in module._modules)
    return {unwrapped_name(f"{path}.{getattr(layer, 'parameter_name', 'weight')}"): layer for path, layer in layers}


def unwrapped_name(name: str) -> str:
    """Return the name that a tensor or a module had before peft wrapped the model's layers."""
    return plain_name(name).replace(".base_layer", "").removeprefix(PREFIX)


def skeleton(config: Any) -> Any:
    """Build an unquantized model on the meta device."""
    config = deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def _targets(model: Any, names: Sequence[str] | None) -> tuple[str | list[str], list[str]]:
    """Return the modules and the bare parameters to adapt, as peft takes them."""
    if names is None:
        return _linear_layers(model), sorted({".".join(name.split(".")[-2:]) for name in _expert_weights(model)})
    modules = [name for name, _ in model.named_modules()]
    matrices = [name for name, weight in model.named_parameters() if weight.ndim > 1]
    parameters = [name for name in names if _matches_any(name, matrices)]
    if ALL_LINEAR in names and set(names) <= {ALL_LINEAR, *parameters}:
        return _linear_layers(model), parameters
    return [name for name in names if name not in parameters or _matches_any(name, modules)], parameters


def _linear_layers(model: Any) -> str | list[str]:
    """Return the linear layers to adapt, as peft takes them.

    A Mamba layer's output projection is left out: its weight goes straight to a kernel, so peft refuses it.
    """
    if not model.can_generate():  # peft would adapt a classifier's own layers too.
        prefix = "" if model.base_model is model else model.base_model_prefix
        layers = model.base_model.named_modules(prefix=prefix)
        pooling = set(pooler.modules()) if (pooler := _pooler_of(model)) else set()
        return [name for name, module in layers if isinstance(module, nn.Linear | Conv1D) and module not in pooling]
    if model.config.model_type not in _MAMBAS:
        return ALL_LINEAR
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    head = model.get_output_embeddings()
    return sorted({name.rpartition(".")[2] for name, module in linear.items() if module is not head} - {"out_proj"})


def _pooler_of(model: Any) -> nn.Module | None:
    """Return a classifier's pooler. It is trained whole, since the base model's files may not have one."""
    pooler = None if model.can_generate() else getattr(model.base_model, "pooler", None)
    return pooler if isinstance(pooler, nn.Module) else None


def _expert_weights(model: nn.Module) -> list[str]:
    """Return the names of the tensors that stack one matrix for each expert. They are in no linear layer."""
    return [
        f"{path}.{key}"
        for path, module in model.named_modules()
        if "Experts" in type(module).__name__
        for key, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and weight.itemsize > 1
    ]


def _matches_any(target: str, names: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for name in names)


def _check_targets(adapted: Any, targets: Sequence[str], advice: str) -> None:
    model = adapted.get_base_model()
    layers = adapters_of(model)
    head = model.get_output_embeddings()
    for name, layer in layers.items():
        if layer is head or isinstance(layer.get_base_layer(), nn.Embedding):
            raise UsageError(
                f"LoRA cannot adapt the token table {name.removesuffix('.weight')}. {advice} "
                "--recipe.lora_tokens trains the rows of single tokens."
            )
    names = [*layers, *(name.removesuffix(".weight") for name in layers)]
    # peft takes a name out of its config when it translates it to that of fused experts.
    for target in set(targets) & set(adapted.active_peft_config.target_modules or ()):
        if not _matches_any(target, names):
            raise UsageError(f"--recipe.lora_targets names {target}, and the model has no such layer. {advice}")


def _add_dropout(adapted: Any, rate: float) -> None:
    """Drop out each adapter's input. An adapter of fused experts is added to their weights, and has no input."""
    layers = adapters_of(adapted).values()
    linear = [layer for layer in layers if not hasattr(layer, "parameter_name")]
    if not linear:
        raise UsageError("The adapters of fused experts cannot have dropout. Leave out --recipe.lora_dropout.")
    for layer in linear:
        layer.lora_dropout[ADAPTER] = Dropout(rate)
    if len(linear) == len(layers):  # Otherwise peft would refuse to load the adapter.
        adapted.active_peft_config.lora_dropout = rate
