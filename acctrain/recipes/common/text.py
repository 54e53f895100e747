"""These steps serve the text recipes: choose a model, check that it can read the files, and tokenise them."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from acctrain import UsageError
from acctrain.files import Encoder, Records, Request, Table
from acctrain.hf import TextModel
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.sources import Sources

logger = logging.getLogger(__name__)

_READING = 2
"""This is the version of how files become examples. It is part of the cache's keys and of a run's fingerprint."""


class DefaultModels(NamedTuple):
    """These are the models that `auto` chooses between."""

    english: str
    multilingual: str

    def choose(self, sources: Sources) -> str:
        """Return the recipe's model. A run that starts from another takes its choice, whatever today's data is like."""
        recipe = sources.recipe
        if recipe.model != "auto":
            return recipe.model
        if origin := recipe.origin:
            if origin.fields:
                was_multilingual = origin.fields.get("model") == self.multilingual
            else:
                was_multilingual = Request.read_facts(origin.export_folder()).get("multilingual", False)
            return self.multilingual if was_multilingual else self.english
        if reason := TextModel.why_not_english(self.english, sources.files):
            logger.info("The model is the multilingual %s, because %s.", self.multilingual, reason)
            return self.multilingual
        return self.english


SENTENCE_ENCODERS = DefaultModels(
    "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
)
LARGER_SENTENCE_ENCODERS = {
    SENTENCE_ENCODERS.english: {
        "sentence-transformers/all-MiniLM-L12-v2": 2,
        "sentence-transformers/all-mpnet-base-v2": 12,
    }
}


def check_unused_columns(sources: Sources, left_out: Collection[str] = ()) -> None:
    """Name the columns that look like input and that the model will not see, or refuse to do without them.

    `left_out` lists the roles whose usual columns the user has turned off.
    """
    recipe = sources.recipe
    files = sources.files[1:] if recipe.eval_reader else sources.files
    if recipe.began_with is None and not recipe.scored:
        files[0].refuse_deciding_column(left_out=left_out)
    named = set() if recipe.group_column is None else {str(recipe.group_column)}
    for file in files:
        named |= file.warn_of_unused_columns(left_out=left_out, named=named)


def open_text_model(
    sources: Sources,
    purpose: Literal["classification", "embedding", "generation"],
    max_length: int | None,
    usual_length: int = 512,
) -> TextModel:
    """Return the recipe's model with its tokenizer, and refuse a `max_length` that it cannot take."""
    text = TextModel.open(sources.recipe.model, max_length or usual_length, purpose)
    if max_length is not None and max_length > text.max_length and sources.recipe.began_with is None:
        raise UsageError(f"--recipe.max_length is {max_length}, but {text.name} takes at most {text.max_length}.")
    return text


class Tokenized(NamedTuple):
    """These are each file's records, and what the run's fingerprint has to know of how they were made."""

    records: list[Records]
    preprocessing: list[Any]


def tokenize(
    sources: Sources,
    text: TextModel,
    make_encoder: Callable[[Table, Columns], Encoder],
    defaults: DefaultModels,
    *,
    options: Collection[Any] = (),
    cache_key: Collection[Any] = (),
    has_classes: Callable[[Records], bool] = lambda records: True,
) -> Tokenized:
    """Encode the files, unless the model cannot spell them.

    `options` are further values that the tokens depend on, and that a resumed run must keep. Those in `cache_key` may
    change between jobs.
    """
    other = "one with a byte-level tokenizer" if text.name == defaults.multilingual else defaults.multilingual
    advice = f"Train a model for this language, such as {other}."
    for table, columns in sources.unchecked:
        text.refuse_unspelt(table, columns, sources.eval_reader.max_lost, advice)
    tokenizer = text.tokenizer
    kept = [sources.recipe.command_name, text.max_length, tokenizer.chat_template, tokenizer.eos_token]
    kept += [_READING, *options]
    records = sources.encode(make_encoder, [kept, text.tokenizer_digest(), *cache_key], has_classes)
    return Tokenized(records, [kept, sorted(tokenizer.get_vocab().items())])


def describe_lengths(lengths: np.ndarray, limit: int) -> dict[str, Any]:
    spread = {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())}
    return {"lengths": {**spread, "limit": limit}}


def export_facts(text: TextModel, long_texts: str, defaults: DefaultModels) -> dict[str, Any]:
    """Return what `predict` and `init_from` need to know of how the texts were read."""
    is_multilingual = text.name == defaults.multilingual
    return {"max_length": text.max_length, "long_texts": long_texts, "multilingual": is_multilingual}


def plain_facts(model_dir: Path) -> dict[str, Any]:
    """Return the facts of a text model that was trained elsewhere."""
    return {"columns": {}, "max_length": TextModel.open(model_dir).max_length, "long_texts": "cut"}
