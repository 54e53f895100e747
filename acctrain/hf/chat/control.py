"""Text that spells a control token, such as <|im_end|>, stays text.

Before rendering, each such spelling is escaped: its first character moves into a private plane of Unicode. A second
tokenizer knows the control tokens by their escaped spellings alone, so with the two kinds swapped it reads both right.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

Encoding = tuple[list[int], list[tuple[int, int]]]
"""An encoding is a text's token ids, and their places in the text."""

STAYS_TEXT = "whose text spells a control token, which stays text (--recipe.control_tokens true makes it the token)"
_PLANE = 0xF0000
_MEANT_FOR_CONTENT = re.compile(r"[<\[]/?(think|thinking|tool_call|tool_response|tools)[>\]]", re.IGNORECASE)
_SOUGHT_IN_CONTENT = re.compile(r"""\.r?split\(['"](.+?)['"]|['"]([^'"]+)['"] in [\w.\[\]'"]*content""")


def alternatives(texts: Iterable[str]) -> str:
    """Return a pattern for any of the texts, the longest first."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class ControlTokens:
    """These are a tokenizer's control tokens, with the means to encode their spellings as text."""

    def __init__(self, tokenizer: Any, *, frame: str = "") -> None:
        """Take the special tokens and those of `frame`, but for markers that the chat template expects in content."""
        self._tokenizer = tokenizer
        sought = {name for found in _SOUGHT_IN_CONTENT.findall(str(tokenizer.chat_template)) for name in found}
        self._added = {
            number: token
            for number, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1
            and (token.special or token.content in frame)
            and ord(token.content[0]) < 0xFFFE
        }
        names = {token.content for token in self._added.values()}
        self.names = {name for name in names - sought if not _MEANT_FOR_CONTENT.fullmatch(name)}
        self.pattern = re.compile(alternatives(self.names))
        self._escaped = re.compile(alternatives(map(_escape, self.names)))
        self._either = re.compile(alternatives([*names, *map(_escape, self.names)]))

    def escape(self, value: Any) -> Any:
        """Escape the control tokens in a text, or in every text of nested lists and dicts."""
        if isinstance(value, str):
            return self.pattern.sub(lambda found: _escape(found[0]), value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list) else value

    def is_escaped(self, text: str) -> bool:
        return not text.isascii() and bool(self._escaped.search(text))

    def encode(self, texts: list[str], *, add_special_tokens: bool = False) -> list[Encoding]:
        if not texts:
            return []
        plain = self._tokenizer(
            texts, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        return [
            self._encode_escaped(text, add_special_tokens) if self.is_escaped(text) else (ids, offsets)
            for text, ids, offsets in zip(texts, plain["input_ids"], plain["offset_mapping"], strict=True)
        ]

    def _encode_escaped(self, text: str, add_special_tokens: bool) -> Encoding:
        tokenizer, real = self._second
        swapped = self._either.sub(lambda found: _swap(found[0]), text)
        encoded = tokenizer.encode(swapped, add_special_tokens=add_special_tokens)
        return [real.get(number, number) for number in encoded.ids], encoded.offsets

    @cached_property
    def _second(self) -> tuple[Tokenizer, dict[int, int]]:
        """Return the tokenizer that knows the escaped spellings, and the real id for each of those."""
        tokenizer = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.add_special_tokens([AddedToken(token.content, special=True) for token in self._added.values()])
        tokenizer.encode_special_tokens = True  # that is, as text
        tokenizer.add_tokens(
            [
                AddedToken(_escape(token.content), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for token in self._added.values()
            ]
        )
        return tokenizer, {
            tokenizer.token_to_id(_escape(token.content)) or 0: number for number, token in self._added.items()
        }


def _escape(name: str) -> str:
    return chr(_PLANE + ord(name[0])) + name[1:]


def _swap(name: str) -> str:
    return chr(ord(name[0]) - _PLANE) + name[1:] if ord(name[0]) >= _PLANE else _escape(name)
