"""Detect which recipe a file is for, so that one given to another gets a message that names it."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from acctrain import UsageError
from acctrain.files import (
    CHAT_SCHEMA,
    CLASSIFICATION_SCHEMA,
    PREFERENCE_SCHEMA,
    AudioTable,
    ImageTable,
    Table,
    looks_like_conll,
    open_table,
    parse_literal,
)
from acctrain.recipes.common.pairs import USUAL as PAIRS
from acctrain.recipes.seq2seq.columns import USUAL as SEQ2SEQ
from acctrain.recipes.seq2seq.columns import languages_in
from acctrain.recipes.token_classification.columns import SCHEMA as ENTITY_SCHEMA
from acctrain.recipes.token_classification.spans import holds_spans

if TYPE_CHECKING:
    from acctrain.recipes.base import FileRecipe

logger = logging.getLogger(__name__)


class Kind(NamedTuple):
    """A kind of data says what a file holds, and which recipes are for it."""

    holds: str
    advised: tuple[str, ...]
    also: tuple[str, ...] = ()

    @property
    def recipes(self) -> tuple[str, ...]:
        """Return all the recipes that can make sense of this data."""
        return self.advised + self.also

    def is_foreign_to(self, recipe: "FileRecipe[Any]") -> bool:
        """Return whether a recipe cannot be meant for this data. Of one that is not listed here, that is unknown."""
        return recipe.command_name in _LISTED and recipe.command_name not in self.recipes

    def advice(self, source: str) -> str:
        return f"{source} seems to hold {self.holds}, which are for the recipe {' or '.join(self.advised)}."


_LISTED = (
    "causal-lm",
    "embedding",
    "grpo",
    "image-classification",
    "preference",
    "reranker",
    "seq2seq",
    "speech-recognition",
    "text-classification",
    "token-classification",
)
_PICTURES = Kind("pictures", ("image-classification",))
_TAGGED = Kind("tagged tokens", ("token-classification",))
_WIDEST_CONLL = 4  # Lines that are all this short may be a CoNLL file with faults.
_KNOWN = [*ENTITY_SCHEMA.names, *PREFERENCE_SCHEMA.names, *CLASSIFICATION_SCHEMA.names, *CHAT_SCHEMA.names]


@contextmanager
def advising_on_errors(recipe: "FileRecipe[Any]") -> Iterator[None]:
    """Let the refusal of a file that is for another recipe start by saying so. That of a model or setting does not."""
    try:
        yield
    except UsageError as error:
        reader = recipe.eval_reader or recipe
        for source in filter(None, [reader.eval] if recipe.eval_reader else [recipe.train, recipe.eval]):
            is_named = Path(source).name in str(error)
            kind = _kind_of_source(str(source), reader.encoding, reader.header) if is_named else None
            if kind and kind.is_foreign_to(recipe):
                raise UsageError(f"{kind.advice(source)} For {recipe.command_name}: {error}") from None
        raise


def warn_of_other_recipe(recipe: "FileRecipe[Any]", table: Table, used: Iterable[str]) -> None:
    """Warn of a table that seems to be for another recipe, although this one has found columns to use."""
    kind = kind_of(table, recipe.encoding)
    if kind and not recipe.reads_all_columns and kind.is_foreign_to(recipe):
        names = " and ".join(map(repr, used))
        logger.warning("%s %s reads only its %s.", kind.advice(table.name), recipe.command_name, names)


def kind_of(table: Table, encoding: str | None) -> Kind | None:
    """Return a table's most particular kind. It may be of others too, as when texts have both an intent and spans."""
    kinds = list(_kinds_of(table, encoding))
    return kinds[0]._replace(also=tuple(chain(*(kind.recipes for kind in kinds)))) if kinds else None


def _kinds_of(table: Table, encoding: str | None) -> Iterator[Kind]:
    """Yield a table's kinds, by the usual names of its columns and by its first rows."""

    def has(*roles: Iterable[str]) -> bool:
        return all(table.matching([*names]) for names in roles)

    def columns(names: Iterable[str]) -> dict[int, list[Any]]:
        return {column: [row.values[column] for row in table.sample] for column in table.matching([*names])}

    def cells(names: Iterable[str]) -> Iterator[Any]:
        return chain(*columns(names).values())

    def are_lists(names: Iterable[str]) -> bool:
        return any(isinstance(parse_literal(cell), list) for cell in cells(names))

    if table.plain_text and not table.has_documents:
        if looks_like_conll(table.files[0], encoding):
            yield _TAGGED
        elif any(len(row.text(0).split()) > _WIDEST_CONLL for row in table.sample):
            yield Kind("plain texts", ("causal-lm",), ("grpo",))
        return
    words = columns([*ENTITY_SCHEMA.usual["tokens"], *ENTITY_SCHEMA.usual["text"]])
    tags = {key for key in columns(ENTITY_SCHEMA.usual["tags"]) if any(_are_tags(table, key, one) for one in words)}
    spans = {key for key, own in columns(ENTITY_SCHEMA.usual["spans"]).items() if any(map(holds_spans, own))}
    # Empty lists may be a text's labels or its spans.
    labelled = any(
        key not in tags | spans and any(parse_literal(cell) not in (None, "", []) for cell in own)
        for key, own in columns(CLASSIFICATION_SCHEMA.usual["label"]).items()
    )
    are_pairs = has(chain(*PAIRS["anchor"]), chain(*PAIRS["positive"][:-1]))
    if any(map(AudioTable.is_audio, cells(AudioTable.KNOWN))):
        yield Kind("recordings", ("speech-recognition",))
    if has(*PREFERENCE_SCHEMA.usual.values()):
        yield Kind("chosen and rejected answers", ("preference",))
    if are_lists(CHAT_SCHEMA.usual["messages"]):
        yield Kind("conversations", ("causal-lm",), ("grpo",))
    if tags or (are_lists(ENTITY_SCHEMA.usual["tokens"]) and are_lists(ENTITY_SCHEMA.usual["tags"])):
        yield _TAGGED
    if spans and has([*ENTITY_SCHEMA.usual["text"], "data"]):
        yield Kind("texts with spans", _TAGGED.recipes)
    if labelled and has(CLASSIFICATION_SCHEMA.usual["text"]):
        yield Kind("labelled texts", ("text-classification", "embedding"))
    if labelled and any(map(ImageTable.is_image, cells(table.columns))):
        yield _PICTURES
    if has(CHAT_SCHEMA.usual["prompt"], CHAT_SCHEMA.usual["response"]):
        yield Kind(
            "prompts and responses", ("causal-lm", "embedding") if are_pairs else ("causal-lm",), ("grpo", "seq2seq")
        )
    if are_pairs:
        has_labels = has(chain(*PAIRS["label"]))
        yield Kind("pairs of texts", ("embedding", "reranker", *["text-classification"] * has_labels))
    if languages_in(table) or has(chain(*SEQ2SEQ["source"]), chain(*SEQ2SEQ["target"][:-1])):
        yield Kind("sources and targets", ("seq2seq",))


def _are_tags(table: Table, tags: int, words: int) -> bool:
    """Return whether a column holds tags, by their names or else by there being one for each word of another."""
    if table.holds_iob_tags(tags):
        return True
    counts = [(len(row.items(tags)), len(row.items(words))) for row in table.sample]
    fitting = sum(own == text > 2 for own, text in counts)
    differing = sum(own != text for own, text in counts)
    return fitting > 4 * differing and not any(holds_spans(row.values[tags]) for row in table.sample)


def _kind_of_source(source: str, encoding: str | None, header: bool) -> Kind | None:
    path = Path(os.path.expanduser(source))
    if not source.strip() or not os.path.exists(path):  # A pattern or a name on the Hub is not worth a second wait.
        return None
    if ImageTable.holds_images(path):
        return _PICTURES
    with suppress(UsageError), Table.quietly():
        options: dict[str, Any] = {"encoding": encoding, "header": header, "labelled": header, "documents": None}
        if kind := kind_of(open_table(source, known=_KNOWN, **options), encoding):
            return kind
    return _TAGGED if path.is_file() and looks_like_conll(path, encoding) else None
