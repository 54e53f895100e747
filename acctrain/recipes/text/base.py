"""What the text recipes have in common: the tokenizer, and the examples as tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from acctrain import UsageError
from acctrain.files import Table
from acctrain.recipes.common.base import FileRecipe
from acctrain.recipes.common.base_files import LEGAL, PREPROCESSING
from acctrain.recipes.common.cache import digest_of
from acctrain.recipes.common.models import load
from acctrain.recipes.common.portable import save_tokenizer
from acctrain.recipes.text.batches import Collator, token_count
from acctrain.recipes.text.columns import Columns
from acctrain.recipes.text.models import context_length
from acctrain.recipes.text.unused import warn_of_unused

_READING = 2
"""The version of how files become examples. It is part of the cache's keys and of a run's fingerprint."""


@dataclass(kw_only=True)
class TextRecipe(FileRecipe):
    """The base of the built-in text recipes."""

    max_length: int | None = None
    """The most tokens in an example."""
    _USUAL_LENGTH: ClassVar[int]
    _CARRIED_FILES = (*LEGAL, *PREPROCESSING)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length is not None and self.max_length < 8:
            raise UsageError(f"--recipe.max_length is {self.max_length}. Give at least 8 tokens.")

    def _export_tokenizer(self, path: Path, facts: Mapping[str, Any]) -> None:
        save_tokenizer(self._tokenizer, path)
        self._export_task(path, {"max_length": self._max_length, **facts})

    def _warn_of_unused(self, files: list[tuple[Table, Columns]]) -> None:
        named: set[str] = set()
        for table, found in files:
            named |= warn_of_unused(table, found, left_out=self._left_out(), named=named)

    def _load_preprocessor(self) -> tuple[list[Any], list[Any]]:
        self._load_tokenizer()
        options = [self._TASK, self._max_length, self._tokenizer.chat_template, self._tokenizer.eos_token]
        options += [_READING, *self._reading_options()]
        # Taken before any call, as calls change the tokenizer's own record of its truncation.
        return options, [self._tokenizer.truncation_side, digest_of(self._tokenizer.backend_tokenizer.to_str())]

    def _fingerprint(self, reading: list[Any], sizes: list[int]) -> str:
        return super()._fingerprint([*reading, sorted(self._tokenizer.get_vocab().items())], sizes)

    def _batching(self) -> dict[str, Any]:
        collator = self._collator()
        return {"collate": collator, "length": token_count, "packed": collator.packed, "max_tokens": self._max_tokens()}

    def _word_table(self, model: nn.Module) -> nn.Embedding | None:
        """Of a model that is packed, since what the others do with theirs is not known."""
        inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
        table = inner.get_input_embeddings() if inner and self._collator().packed else None
        return table if type(table) is nn.Embedding else None

    def _sizes(self) -> dict[str, Any]:
        lengths = self._lengths()
        spread = {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())}
        return {"lengths": {**spread, "limit": self._max_length}}

    def _lengths(self) -> np.ndarray:
        """Of the training texts, in tokens."""
        return self._train.records.lengths[self._train.rows]

    def _load_tokenizer(self) -> None:
        self._config = load(AutoConfig, self.model)
        self._tokenizer = load(AutoTokenizer, self.model)
        if not self._tokenizer.is_fast or len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise UsageError(f"{self.model} has no tokenizer.json. Save its tokenizer there, or choose another model.")
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token or self._tokenizer.convert_ids_to_tokens(0)
        limit = context_length(self._config, self._tokenizer)
        if self.max_length is not None and self.max_length > limit:
            raise UsageError(f"--recipe.max_length is {self.max_length}, but {self.model} takes at most {limit}.")
        self._max_length = self.max_length or min(limit, self._USUAL_LENGTH)

    def _left_out(self) -> list[str]:
        """The roles whose usual columns the user has turned off."""
        return []

    def _reading_options(self) -> list[Any]:
        """Further fields that the tokens depend on."""
        return []

    def _collator(self) -> Collator:
        raise NotImplementedError

    def _max_tokens(self) -> int:
        raise NotImplementedError
