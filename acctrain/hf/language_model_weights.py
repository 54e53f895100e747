"""Load a language model's weights as its fields say: the base, the adapters and the token rows."""

import logging
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from acctrain.errors import UsageError, first_few
from acctrain.files.prepared.splits import Split
from acctrain.hf.chat.markers import added_tokens_in
from acctrain.hf.chat.template import Chat, stop_ids
from acctrain.hf.language_model_fields import LanguageModelFields
from acctrain.hf.loading import is_quantized, quantization_of
from acctrain.hf.lora import adapters
from acctrain.hf.lora.frozen import hold_frozen
from acctrain.hf.lora.starting_adapter import StartingAdapter
from acctrain.hf.lora.token_rows import add_token_rows, untrained
from acctrain.hf.stored import store_narrow
from acctrain.hf.text_model import TextModel
from acctrain.recipe import Origin

logger = logging.getLogger(__name__)


def load_base(text: TextModel, fields: LanguageModelFields, *, is_chat: bool, recomputes: bool) -> Any:
    """Return the pretrained model with its stop tokens, and with its weights still in their files."""
    came_quantized = is_quantized(text.config)
    if came_quantized and fields.frozen_dtype not in ("auto", "fp32"):
        raise UsageError(f"{text.name} is quantized already. Leave out --recipe.frozen_dtype.")
    if came_quantized and fields.export_dtype != "auto" and not fields.lora_rank:
        raise UsageError(f"{text.name} is quantized already. Leave out --recipe.export_dtype.")
    model = text.load_lazily(AutoModelForCausalLM)
    if came_quantized and quantization_of(model) in (None, "bitsandbytes"):
        store_narrow(model)  # transformers leaves a quantized model's other weights in the files' types.
    ends = stop_ids(model, text.tokenizer, Chat(text.tokenizer) if is_chat else None)
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # transformers loads such settings, but would refuse to save them after the training.
        logger.warning("The generation settings of %s contradict each other, so the export gets plain ones.", text.name)
        model.generation_config = GenerationConfig.from_model_config(model.config)
    model.generation_config.eos_token_id = ends
    if fields.activation_checkpointing or (recomputes and model.supports_gradient_checkpointing):
        # Newer releases of transformers have renamed it, and warn about the old name.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    return model


def follow_adapter(origin: Origin, text: TextModel, fields: LanguageModelFields) -> frozenset[int]:
    """Give this run's adapters the shape of those that it starts from, and return the tokens that those train."""
    adapter = StartingAdapter.find(origin, text.config, text.tokenizer)
    if not adapter:
        return frozenset()
    if adapter.rank != fields.lora_rank:
        raise UsageError(
            f"{origin.shown} holds LoRA adapters of rank {adapter.rank}. Give --recipe.lora_rank {adapter.rank}, "
            "or give a model that has them merged in as --recipe.model."
        )
    if max(adapter.token_ids, default=0) >= len(text.tokenizer):
        raise UsageError(
            f"{origin.shown} has trained tokens that this run lacks. Give it the same --recipe.model and "
            "--recipe.chat_template."
        )
    if fields.lora_alpha is None and adapter.alpha != 2 * adapter.rank:
        fields.lora_alpha = adapter.alpha
    fields.lora_targets = fields.lora_targets or adapter.targets
    return frozenset(adapter.token_ids)


def with_adapters(
    model: Any,
    text: TextModel,
    fields: LanguageModelFields,
    train: Split | None,
    new_ids: frozenset[int],
    inherited: frozenset[int],
) -> Any:
    """Return the model with its adapters and token rows, and with its frozen weights in their types.

    A borrowed template has added the tokens `new_ids`, and the run's starting adapter has trained `inherited`.
    """
    if fields.frozen_dtype == "nf4" and text.config.model_type == "rwkv":
        raise UsageError("RWKV rescales its weights in place, so they cannot be nf4. Leave --recipe.frozen_dtype out.")
    adapted = adapters.add_lora(
        model, fields.lora_rank, alpha=fields.lora_alpha, dropout=fields.lora_dropout or 0, targets=fields.lora_targets
    )
    if ids := _rows_to_train(model, text, fields, train, new_ids, inherited):
        add_token_rows(model, ids, torch.bfloat16 if fields.frozen_dtype == "bf16" else None)
    hold_frozen(model, fields.frozen_dtype)
    return adapted


def _rows_to_train(
    model: Any,
    text: TextModel,
    fields: LanguageModelFields,
    train: Split | None,
    new_ids: frozenset[int],
    inherited: frozenset[int],
) -> list[int]:
    """Return the ids of `lora_tokens`, which are chosen here if that field is unset."""
    tokenizer = text.tokenizer
    if fields.lora_tokens is not None:
        vocabulary = tokenizer.get_vocab()
        if unknown := [token for token in fields.lora_tokens if token not in vocabulary]:
            raise UsageError(f"--recipe.lora_tokens names {unknown[0]!r}, which is not a token of {text.name}.")
        return sorted({vocabulary[token] for token in fields.lora_tokens})
    used = [] if train is None else added_tokens_in(train, tokenizer)
    ids = sorted({*untrained(model, used), *new_ids.intersection(used), *inherited})
    if ids:
        fields.lora_tokens = tokenizer.convert_ids_to_tokens(ids)
        logger.info("LoRA also trains the token rows of %s.", first_few(fields.lora_tokens, 5))
    return ids


def state_bytes(config: Any, fields: LanguageModelFields) -> float:
    """Return about what the weights take, with the gradients and the optimizer's state of those that train."""
    kind = fields.frozen_dtype
    if not fields.lora_rank:
        each = 20.0
    elif kind == "nf4":
        each = 1.5
    elif kind == "bf16" or (kind == "auto" and getattr(config.dtype, "itemsize", 4) == 2):
        each = 2.5
    else:
        each = 4.5
    return each * adapters.skeleton(config).num_parameters()
