"""What the text recipes have in common: the tokenizer, and the examples as tokens."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from acctrain import UsageError
from acctrain.files import Table
from acctrain.recipe import Origin
from acctrain.recipes.common.base import FileRecipe
from acctrain.hf.exporting.base_files import LEGAL, PREPROCESSING
from acctrain.hf.loading import load
from acctrain.hf.exporting.portable import save_tokenizer
from acctrain.files.predicting import read_task_file
from acctrain.files.prepared.records import digest_of
from acctrain.hf.packing.batches import Collator, token_count
from acctrain.files.roles.columns import Columns
from acctrain.hf.labelled import plain_backend
from acctrain.hf.text_model import context_length
from acctrain.hf.spelling import refuse_unspelt, why_not_english
from acctrain.hf.packing.token_cap import longest_example
from acctrain.files.roles.unused import refuse_deciding_column, warn_of_unused

log = logging.getLogger(__name__)

_READING = 2
"""The version of how files become examples. It is part of the cache's keys and of a run's fingerprint."""


@dataclass(kw_only=True)
class TextRecipe(FileRecipe):
    """The base of the built-in text recipes."""

    max_length: int | None = None
    """The most tokens in an example. Unset, as many as the model and the memory take."""
    long_texts: Literal["fit", "cut"] = "fit"
    """fit keeps as much of a long text as it can, and each answer whole. cut keeps the first 512 or 1,024 tokens."""

    _USUAL_LENGTH: ClassVar[int]
    _DEFAULT_MODELS: ClassVar[tuple[str, str]]  # for English, and for other languages
    _KEPT_FIELDS: ClassVar[tuple[str, ...]] = (*FileRecipe._KEPT_FIELDS, "model", "max_length", "long_texts")
    _CARRIED_FILES = (*LEGAL, *PREPROCESSING)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length is not None and self.max_length < 8:
            raise UsageError(f"--recipe.max_length is {self.max_length}. Give at least 8 tokens.")
        if self.long_texts not in ("fit", "cut"):
            raise UsageError(f"--recipe.long_texts is {self.long_texts!r}. Give fit or cut.")

    def before_init_from(self, origin: Origin) -> None:
        """Take the default model that the earlier run took, whatever today's data is like."""
        super().before_init_from(origin)
        if self.model == "auto":
            english, multilingual = self._DEFAULT_MODELS
            if origin.fields:
                was_multilingual = origin.fields.get("model") == multilingual
            else:
                was_multilingual = read_task_file(origin.export_folder()).get("multilingual", False)
            self.model = multilingual if was_multilingual else english

    def _export_tokenizer(self, path: Path, facts: Mapping[str, Any]) -> None:
        save_tokenizer(self._tokenizer, path)
        reading = {"max_length": self._max_length, "long_texts": self.long_texts}
        self._export_task(path, {**reading, "multilingual": self.model == self._DEFAULT_MODELS[1], **facts})

    def _check_unused(self, files: list[tuple[Table, Columns]]) -> None:
        if not self._is_resumed:
            refuse_deciding_column(*files[0], left_out=self._left_out())
        named = set() if self.group_column is None else {str(self.group_column)}
        for table, found in files:
            named |= warn_of_unused(table, found, left_out=self._left_out(), named=named)

    def _load_preprocessor(self, files: list[tuple[Table, Columns]]) -> tuple[list[Any], list[Any]]:
        if self.model == "auto":
            self.model = self._default_model(files)
        self._load_tokenizer()
        if self.max_length is None and self.long_texts == "fit":
            self._fit_length(files)
        for table, found in self._new_files(files):
            max_lost = (self._other_eval or self).max_lost
            other = (
                "one with a byte-level tokenizer" if self.model == self._DEFAULT_MODELS[1] else self._DEFAULT_MODELS[1]
            )
            advice = f"Train a model for this language, such as {other}."
            refuse_unspelt(self._tokenizer, self.model, table, found, max_lost, advice, "--recipe.max_lost")
        options = [self._TASK, self._max_length, self._tokenizer.chat_template, self._tokenizer.eos_token]
        options += [_READING, *self._reading_options()]
        return options, [
            self._tokenizer.truncation_side,
            digest_of(plain_backend(self._tokenizer).to_str()),
            self.long_texts,
        ]

    def _default_model(self, files: list[tuple[Table, Columns]]) -> str:
        english, multilingual = self._DEFAULT_MODELS
        if reason := why_not_english(load(AutoTokenizer, english), files):
            log.info("The model is the multilingual %s, because %s.", multilingual, reason)
        return multilingual if reason else english

    def _fingerprint(self, reading: list[Any], sizes: list[int]) -> str:
        return super()._fingerprint([*reading, sorted(self._tokenizer.get_vocab().items())], sizes)

    def _batching(self) -> dict[str, Any]:
        collator = self._collator()
        return {"collate": collator, "length": token_count, "packed": collator.packed, "max_tokens": self._max_tokens()}

    def sparse_embedding(self, model: nn.Module) -> nn.Embedding | None:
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
        if self.max_length is not None and self.max_length > limit and not self._is_resumed:
            raise UsageError(f"--recipe.max_length is {self.max_length}, but {self.model} takes at most {limit}.")
        self._max_length = min(limit, self.max_length or self._USUAL_LENGTH)

    def _fit_length(self, files: list[tuple[Table, Columns]]) -> None:
        """Raise the length as far as the model and the memory allow. Setting the field makes the run keep it."""
        room = longest_example(self._config, checkpointed=self._may_recompute())
        limit = context_length(self._config, self._tokenizer)
        self.max_length = self._max_length = min(limit, max(room, self._max_length))

    def _may_recompute(self) -> bool:
        return False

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
