"""LoRA, through peft."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from acctrain.errors import require
from acctrain.recipes.text.models import load

_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def add_adapters(model: Any, rank: int) -> Any:
    """Adapters on every linear layer of the blocks, with everything else frozen."""
    peft = require("peft", "lora")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=_targets(model),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    adapted = peft.get_peft_model(model, config)
    for module in adapted.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            # peft would cast each input up to the adapter's fp32, only for autocast to cast it down again.
            module.cast_input_dtype_enabled = False
    return adapted


def _targets(model: Any) -> str | list[str]:
    """A Mamba layer hands its output projection's weight straight to a kernel, so peft refuses an adapter there."""
    if model.config.model_type not in _MAMBAS:
        return "all-linear"
    linear = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    head = model.get_output_embeddings()
    return sorted({name.rpartition(".")[2] for name, module in linear.items() if module is not head} - {"out_proj"})


def merged(adapted: Any, base: str) -> Any:
    """A second model, on the CPU, with the adapters added in. Merging and unmerging in place would not be exact."""
    peft = require("peft", "lora")
    with torch.random.fork_rng(devices=[]):
        copy = add_adapters(load(AutoModelForCausalLM, base, dtype=torch.float32), adapted.active_peft_config.r)
    peft.set_peft_model_state_dict(copy, peft.get_peft_model_state_dict(adapted, save_embedding_layers=False))
    model = copy.merge_and_unload()
    model.generation_config = adapted.get_base_model().generation_config
    return model
