"""These steps serve the text recipes: open a model, check that it can read the files, and tokenise them."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from acctrain import UsageError
from acctrain.files import Encoder, Records, Table
from acctrain.hf import TextModel
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.default_models import Candidate, DefaultModels
from acctrain.recipes.common.sources import Sources

_READING = 2
"""This is the version of how files become examples. It is part of the cache's keys and of a run's fingerprint."""


SENTENCE_ENCODERS = DefaultModels(
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    (
        Candidate("sentence-transformers/all-MiniLM-L6-v2", 23e6, cost=80e6),
        Candidate("sentence-transformers/all-MiniLM-L12-v2", 33e6, cost=155e6),
        Candidate("sentence-transformers/all-mpnet-base-v2", 109e6, cost=1000e6),
    ),
)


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
    *,
    options: Collection[Any] = (),
    cache_key: Collection[Any] = (),
    has_classes: Callable[[Records], bool] = lambda records: True,
) -> Tokenized:
    """Encode the files, unless the model cannot spell them.

    `options` are further values that the tokens depend on, and that a resumed run must keep. Those in `cache_key` may
    change between jobs.
    """
    multilingual = sources.recipe.default_models.multilingual
    other = "one with a byte-level tokenizer" if text.name == multilingual else multilingual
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


def export_facts(text: TextModel, long_texts: str) -> dict[str, Any]:
    """Return what `predict` needs to know of how the texts were read."""
    return {"max_length": text.max_length, "long_texts": long_texts}


def plain_facts(model_dir: Path) -> dict[str, Any]:
    """Return the facts of a text model that was trained elsewhere."""
    return {"columns": {}, "max_length": TextModel.open(model_dir).max_length, "long_texts": "cut"}
