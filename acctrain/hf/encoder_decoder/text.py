"""Define a model that writes a text for a text, such as T5, BART or Marian."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
)

from acctrain.errors import UsageError, require
from acctrain.files.prepared.records import Record
from acctrain.files.prepared.splits import Example
from acctrain.hf.encoder_decoder.languages import set_languages
from acctrain.hf.encoder_decoder.model import EncoderDecoder, generate_from, padded
from acctrain.hf.generation.decoding import USUAL_NEW_TOKENS, is_sharded
from acctrain.hf.labelled import plain_backend
from acctrain.hf.lengths import CHARACTERS_A_TOKEN
from acctrain.hf.loading import load
from acctrain.hf.packing.token_cap import longest_example, token_cap
from acctrain.hf.sources import architecture_of

_USUAL_LENGTH = 512
_MOST_RELATIVE = 4096  # T5 has no last position, but its attention holds a number for each two tokens.
_TOKENS_A_PASS = 2048
# A step of generation costs much the same for one text as for many, and keeps far less of each than training does.
_MOST_GENERATED = 64
_TOKENS_GENERATED_FOR = 12 * _TOKENS_A_PASS
_MOST_LOGITS = 2**28
_FIRST_STAGE = 32
_KEPT_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "bad_words_ids")


@dataclass(frozen=True, kw_only=True)
class TextToTextModel(EncoderDecoder):
    """A text-to-text model's `Example` has a source's tokens, and then its target's, which are marked."""

    prefix: str
    """This goes before each source."""
    max_length: int
    """A source keeps at most this many tokens."""
    beams: int = 1
    max_new_tokens: int = USUAL_NEW_TOKENS

    kind = AutoModelForSeq2SeqLM

    @staticmethod
    def open(
        name: str,
        *,
        source_language: str | None = None,
        target_language: str | None = None,
        prefix: str | None = None,
        max_length: int | None = None,
    ) -> "TextToTextModel":
        """Read a model's config and tokenizer. Unset, `max_length` is as many as the model and the memory take."""
        require("sentencepiece", "seq2seq")
        config = load(AutoConfig, name)
        if not _writes_for_text(config):
            raise UsageError(
                f"{name} is no encoder-decoder model for text. Choose one such as google/flan-t5-small. A model that "
                "only continues texts is trained with causal-lm."
            )
        tokenizer = load(AutoTokenizer, name)
        own_prefix = set_languages(name, config, tokenizer, source_language, target_language)
        positions = getattr(config, "max_position_embeddings", None)
        limit = getattr(config, "max_encoder_position_embeddings", positions)
        if max_length and limit and max_length > limit:
            raise UsageError(f"--recipe.max_length is {max_length}, but {name} takes at most {limit}.")
        room = max(longest_example(config, checkpointed=False), _USUAL_LENGTH)
        return TextToTextModel(
            name=name,
            config=config,
            tokenizer=tokenizer,
            prompt=_prompt(name, config, tokenizer),
            max_target_length=getattr(config, "max_decoder_position_embeddings", positions) or _MOST_RELATIVE,
            prefix=own_prefix if prefix is None else prefix,
            max_length=max_length or min(limit or _MOST_RELATIVE, room),
        )

    @staticmethod
    def is_in(folder: Path) -> bool:
        """Return whether a folder holds such a model, with the layer that gives tokens."""
        generates = architecture_of(folder).endswith(("ForConditionalGeneration", "MTModel"))
        return generates and _writes_for_text(load(AutoConfig, str(folder)))

    def generating(self, *, beams: int, max_new_tokens: int) -> "TextToTextModel":
        """Return this model with the settings that its run and its export generate with."""
        return replace(self, beams=beams, max_new_tokens=max_new_tokens)

    # From texts to batches

    def tokenize_sources(self, texts: Sequence[str]) -> list[tuple[list[int], bool]]:
        """Return each source's tokens, with the prefix, and whether it has lost its end."""
        most = CHARACTERS_A_TOKEN * self.max_length

        def tokenize(some: Sequence[str], max_length: int) -> list[list[int]]:
            whole = [self.prefix + text[:most] for text in some]
            return self.tokenizer(whole, truncation=True, max_length=max_length)["input_ids"] if some else []

        return [
            (tokenize([text], self.max_length)[0], True) if len(ids) > self.max_length else (ids, len(text) > most)
            for text, ids in zip(texts, tokenize(texts, self.max_length + 1), strict=True)
        ]

    def tokenize_targets(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the tokens that the decoder is to write after its prompt, with the one that ends a text."""
        if not texts:
            return []
        rows = self.tokenizer(text_target=list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        return [[*ids, self.tokenizer.eos_token_id] for ids in rows]

    def tokenizer_digest(self) -> int:
        """Return a number that changes whenever the texts would become other tokens."""
        tokenizer = self.tokenizer
        whole = plain_backend(tokenizer).to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        return Record.digest_of(whole, tokenizer.truncation_side, *self.framing())

    def framing(self) -> list[Any]:
        """Return all that is put around a source and a target, with the limits of their lengths."""
        return [self.tokenize_sources([""]), self.prompt, self.max_length, self.max_target_length]

    def collate_sources(self, sources: Sequence[Any]) -> dict[str, Any]:
        ids, mask = padded(sources, self.tokenizer.pad_token_id, self.max_length)
        return {"inputs": {"input_ids": ids, "attention_mask": mask.long()}}

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        sources = [example.ids[example.marks == 0] for example in examples]
        targets = [example.ids[example.marks == 1] for example in examples]
        return self.collate_sources(sources) | self.collate_targets(targets)

    def token_cap(self) -> int:
        """Return the most tokens for one forward pass, as `Data(max_tokens=...)` takes it."""
        return token_cap(self.config, usual=_TOKENS_A_PASS)

    def show(self, example: Example) -> str:
        """Return an example's text, with its target between double brackets."""
        source, target = (self.tokenizer.decode(example.ids[example.marks == side].tolist()) for side in (0, 1))
        return f"{source} -> {self.tokenizer.decode(list(self.prompt))}[[{target}]]"

    # Generation

    def generation_config(self, model: Any) -> GenerationConfig:
        """Keep only the model's special tokens. Its other settings suit its old task, as a `min_length` of 56 does."""
        kept = {name: getattr(model.generation_config, name, None) for name in _KEPT_SETTINGS}
        max_length = min(len(self.prompt) + self.max_new_tokens, self.max_target_length)
        return GenerationConfig(**kept, **self._prompting(), num_beams=self.beams, max_length=max_length)

    def write(self, model: Any, states: Tensor, batch: dict[str, Any], limit: int) -> list[list[int]]:
        """Write in stages, since `generate` goes on computing the texts that have ended for as long as one has not."""
        mask = batch["inputs"]["attention_mask"]
        settings = model.generation_config
        if (settings.num_beams or 1) > 1 or is_sharded(model):
            length = {"max_length": len(self.prompt) + limit, "max_new_tokens": None}
            return generate_from(model, states, mask, **length, **self._prompting()).tolist()
        sequences: list[list[int]] = [[] for _ in states]
        rows = torch.arange(len(states), device=states.device)
        ids = torch.tensor([self.prompt] * len(states), device=states.device)
        while len(rows) and (written := ids.shape[1] - len(self.prompt)) < limit:
            stage = {"max_new_tokens": min(max(written, _FIRST_STAGE), limit - written), "forced_eos_token_id": None}
            ids = generate_from(model, states[rows], mask[rows], decoder_input_ids=ids, **stage, **self._prompting())
            for row, own in zip(rows.tolist(), ids.tolist(), strict=True):
                sequences[row] = own
            goes_on = ~torch.isin(ids[:, len(self.prompt) :], ids.new_tensor(settings.eos_token_id)).any(1)
            rows = rows[goes_on]
            ids = ids[goes_on]
        return sequences

    def generated_at_once(self, source_length: int, target_length: int = 1) -> int:
        """Return how many examples of these lengths to generate for at once. Scoring their targets takes logits too."""
        logits = target_length * self.config.get_text_config(decoder=True).vocab_size
        rows = min(_MOST_GENERATED, _TOKENS_GENERATED_FOR // source_length, _MOST_LOGITS // logits)
        return max(rows // self.beams, 1)

    def _prompting(self) -> dict[str, Any]:
        start, *rest = self.prompt
        return {"decoder_start_token_id": start, "forced_bos_token_id": next(iter(rest), None)}

    def save(self, model: Any, path: Path) -> None:
        self.tokenizer.model_max_length = self.max_length
        super().save(model, path)


def _writes_for_text(config: Any) -> bool:
    return type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and config.is_encoder_decoder


def _prompt(name: str, config: Any, tokenizer: Any) -> tuple[int, ...]:
    """Return the decoder's first token, and any that the tokenizer puts before each target."""
    frame = np.array(tokenizer(text_target="")["input_ids"], np.int64)
    ends = np.flatnonzero(frame == tokenizer.eos_token_id)
    before, after = (frame[: ends[-1]], frame[ends[-1] + 1 :]) if len(ends) else (frame, frame[:0])
    if len(after):  # The first mBART ends a target with its language, and starts the decoder with that.
        return (int(after[0]),)
    start = getattr(config, "decoder_start_token_id", None)
    if start is None or tokenizer.eos_token_id is None or tokenizer.pad_token_id is None or len(before) > 1:
        raise UsageError(f"{name} does not say which tokens start, end and pad a target. Choose another model.")
    return start, *before.tolist()
