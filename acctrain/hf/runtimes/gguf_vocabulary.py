"""Describe a tokenizer to llama.cpp, which has tokenizers of its own and needs only their tables."""

import json
import re
from functools import cached_property
from typing import Any

from acctrain.errors import UsageError, require
from acctrain.files.roles.conversation import conversation_of
from acctrain.hf.generation.responder import Responder

ADVICE = "Export it with --format transformers, and give that folder to llama.cpp's convert_hf_to_gguf.py."

_SPACE = "\u2581"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
)
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# These are llama.cpp's names for the ways to split a text into words, by the steps that take part.
_SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (rf"{_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",): "qwen2",
    (rf"{_WORDS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",): "llama-bpe",
    (rf"{_CASED_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",): "tekken",
}


class Vocabulary:
    """A vocabulary has a token for each of a model's `size` rows, and says how texts become those."""

    def __init__(self, responder: Responder, size: int) -> None:
        """Read the tokenizer, and refuse one that llama.cpp would not follow."""
        self._responder = responder
        self._tokenizer = responder.tokenizer
        self._size = size
        description = json.loads(self._tokenizer.backend_tokenizer.to_str())
        self._model = description["model"]
        if self._model["type"] != "BPE":
            raise UsageError(f"GGUF is written for BPE tokenizers, and this is a {self._model['type']}. {ADVICE}")
        self._is_sentencepiece = bool(self._model.get("byte_fallback"))
        self._splitter = "default" if self._is_sentencepiece else _splitter_of(description)

    @cached_property
    def adds_bos(self) -> bool:
        """Whether llama.cpp is to put the first token before a prompt, as the tokenizer does before a plain text."""
        responder = self._responder
        first = [self._tokenizer.bos_token_id]
        is_added = responder.encode_text("a")[:1] == first
        return is_added and (not responder.chat or responder.encode_chat(conversation_of(["a"]))[:1] == first)

    def add_to(self, writer: Any) -> None:
        tokenizer = self._tokenizer
        tokens = {number: token for token, number in tokenizer.get_vocab().items()}
        types = [self._type_of(number, tokens.get(number)) for number in range(self._size)]
        writer.add_tokenizer_model("llama" if self._is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self._splitter)
        writer.add_token_list([tokens.get(number, f"[PAD{number}]") for number in range(self._size)])
        writer.add_token_types(types)
        merges = self._model["merges"]
        if self._is_sentencepiece:
            # llama.cpp joins the pair whose result scores highest, so a token's score is its place among the merges.
            ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
            writer.add_token_scores(
                [-float(ranks.get(tokens.get(number), len(merges))) for number in range(self._size)]
            )
            after_special = tokenizer.tokenize(f"{tokenizer.eos_token}a")[1]
            writer.add_add_space_prefix(after_special.startswith(_SPACE))
        else:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        self._add_special_tokens(writer)
        if self._responder.chat:
            templates = tokenizer.chat_template
            named = templates if isinstance(templates, dict) else {"default": templates}
            writer.add_chat_template([{"name": name, "template": self._bound(text)} for name, text in named.items()])

    def _bound(self, template: str) -> str:
        """Return a template that renders alike in llama.cpp, which has a first token even if the tokenizer has none."""
        lacks_bos = self._tokenizer.bos_token is None and "bos_token" in template
        return "{% set bos_token = '' %}" + template if lacks_bos else template

    def _add_special_tokens(self, writer: Any) -> None:
        """Name the special tokens. Those that end an answer take the three places at which llama.cpp stops."""
        tokenizer = self._tokenizer
        chat = self._responder.chat
        taught = tokenizer.convert_tokens_to_ids(chat.stop_tokens()) if chat else []
        # A template may spell eos_token, so that stays the tokenizer's own.
        ends = dict.fromkeys([tokenizer.eos_token_id, *taught, *self._responder.ends])
        adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, token in zip(adders, ends, strict=False):
            add(token)
        writer.add_bos_token_id(tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
        if tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(tokenizer.unk_token_id)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)

    def _type_of(self, number: int, token: str | None) -> int:
        types = require("gguf", "gguf").TokenType
        if token is None:
            return types.UNUSED
        if self._is_sentencepiece and _BYTE.fullmatch(token):
            return types.BYTE
        added = self._added.get(number)
        if added is None or (self._is_sentencepiece and not token.strip(_SPACE)):  # Runs of spaces come from merges.
            return types.NORMAL
        return types.CONTROL if added.special or number in self._responder.ends else types.USER_DEFINED

    @cached_property
    def _added(self) -> dict[int, Any]:
        return self._tokenizer.added_tokens_decoder


def _splitter_of(description: dict[str, Any]) -> str:
    """Return llama.cpp's name for a byte-level tokenizer's way of splitting texts."""
    whole = description["pre_tokenizer"] or {}
    steps = []
    for step in whole.get("pretokenizers", [whole]):
        match step:
            case {"type": "Split", "pattern": {"Regex": pattern}}:
                steps.append(pattern)
            case {"type": "Digits", "individual_digits": True}:
                steps.append("digits")
            case {"type": "ByteLevel", "add_prefix_space": False}:
                steps += ["words"] if step["use_regex"] else []
            case _:
                steps.append("unknown")
    name = _SPLITTERS.get(tuple(steps))
    if name is None:
        raise UsageError(f"This tokenizer splits texts in a way for which no GGUF is written. {ADVICE}")
    # llama-bpe takes a word that is in the vocabulary whole, without merging. smaug-bpe is the same without that.
    return "smaug-bpe" if name == "llama-bpe" and not description["model"].get("ignore_merges") else name
