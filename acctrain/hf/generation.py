"""Generate one answer from a model in memory, as a callback may want to show."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from acctrain.files.roles.conversation import conversation_of
from acctrain.hf.chat.sequences import escaped
from acctrain.hf.chat.template import Chat, stop_ids
from acctrain.hf.loading import quietly
from acctrain.hf.lora.adapters import base_of
from acctrain.patching import replaced
from acctrain.weights import evaluating, unwrap


def generate(
    model: Any, tokenizer: Any, prompt: str | Sequence[Mapping[str, Any] | str], max_new_tokens: int = 64
) -> str:
    """Return the model's greedy answer to a question, or to a conversation so far. It leaves training undisturbed.

    Without a chat template, the model continues the text.
    """
    model = base_of(unwrap(model))
    chat = Chat(tokenizer) if tokenizer.chat_template else None
    if chat:
        conversation = chat.adapted(conversation_of([prompt] if isinstance(prompt, str) else prompt))
        ((ids, _),) = chat.control.encode([chat.render(escaped(conversation, chat.control), prompt=True)])
    else:
        ids = tokenizer(prompt).input_ids
    inputs = torch.tensor([ids], device=model.device)
    # transformers takes whatever a call leaves unset from the model's own settings, such as a repetition penalty.
    greedy = GenerationConfig(eos_token_id=stop_ids(model, tokenizer, chat), pad_token_id=tokenizer.pad_token_id)
    with evaluating(model), replaced(model, "generation_config", greedy), quietly():
        output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_new_tokens)
    return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True).strip()
