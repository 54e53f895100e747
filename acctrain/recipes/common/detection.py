"""Which recipe a file is for, so that one given to another gets a message that names it."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from acctrain import UsageError
from acctrain.files import (
    CLASSIFYING,
    GENERATING,
    SUFFIXES,
    Table,
    are_tags,
    as_text,
    holds_pictures,
    known_names,
    looks_like_conll,
    open_table,
    quiet_reading,
    structured,
)
from acctrain.recipes.embedding.columns import USUAL as PAIRS
from acctrain.recipes.preference.columns import ANSWERS
from acctrain.recipes.token_classification.columns import USUAL as ENTITIES
from acctrain.recipes.token_classification.spans import holds_spans

if TYPE_CHECKING:
    from acctrain.recipes.base import FileRecipe

logger = logging.getLogger(__name__)


class Kind(NamedTuple):
    holds: str
    advised: tuple[str, ...]
    also: tuple[str, ...] = ()

    @property
    def recipes(self) -> tuple[str, ...]:
        """All that can make sense of it."""
        return self.advised + self.also

    def advice(self, source: str) -> str:
        return f"{source} seems to hold {self.holds}, which are for the recipe {' or '.join(self.advised)}."


_PICTURES = Kind("pictures", ("image-classification",))
_TAGGED = Kind("tagged tokens", ("token-classification",))
_WIDEST_CONLL = 4  # Lines that are all this short may be a CoNLL file with faults.
_KNOWN = [name for usual in (ENTITIES, ANSWERS, CLASSIFYING, GENERATING) for name in known_names(usual)]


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
            if kind and recipe.command_name not in kind.recipes:
                raise UsageError(f"{kind.advice(source)} For {recipe.command_name}: {error}") from None
        raise


def warn_of_other_recipe(recipe: "FileRecipe[Any]", table: Table, used: Iterable[str]) -> None:
    """Warn of a table that seems to be for another recipe, although this one has found columns to use."""
    kind = kind_of(table, recipe.encoding)
    if kind and recipe.command_name not in kind.recipes:
        names = " and ".join(map(repr, used))
        logger.warning("%s %s reads only its %s.", kind.advice(table.name), recipe.command_name, names)


def kind_of(table: Table, encoding: str | None) -> Kind | None:
    """The most particular kind. A table may be of others too, as when texts have both an intent and spans."""
    kinds = list(_kinds_of(table, encoding))
    return kinds[0]._replace(also=tuple(chain(*(kind.recipes for kind in kinds[1:])))) if kinds else None


def _kinds_of(table: Table, encoding: str | None) -> Iterator[Kind]:
    """By the usual names of its columns and its first rows."""

    def has(*roles: Iterable[str]) -> bool:
        return all(table.matching([*names]) for names in roles)

    def columns(names: Iterable[str]) -> dict[int, list[Any]]:
        return {column: [row.values[column] for row in table.sample] for column in table.matching([*names])}

    def cells(names: Iterable[str]) -> Iterator[Any]:
        return chain(*columns(names).values())

    def are_lists(names: Iterable[str]) -> bool:
        return any(isinstance(structured(cell), list) for cell in cells(names))

    if table.plain_text and not table.has_documents:
        if looks_like_conll(table.files[0], encoding):
            yield _TAGGED
        elif any(len(row.text(0).split()) > _WIDEST_CONLL for row in table.sample):
            yield Kind("plain texts", ("causal-lm",))
        return
    words = columns([*ENTITIES["tokens"], *ENTITIES["text"]]).values()
    tags = {key for key, own in columns(ENTITIES["tags"]).items() if any(_are_tags(own, one) for one in words)}
    spans = {key for key, own in columns(ENTITIES["spans"]).items() if any(map(holds_spans, own))}
    # Empty lists may be a text's labels or its spans.
    labelled = any(
        key not in tags | spans and any(structured(cell) not in (None, "", []) for cell in own)
        for key, own in columns(CLASSIFYING["label"]).items()
    )
    are_pairs = has(chain(*PAIRS["anchor"]), chain(*PAIRS["positive"][:-1]))
    if has(*ANSWERS.values()):
        yield Kind("chosen and rejected answers", ("preference",))
    if are_lists(GENERATING["messages"]):
        yield Kind("conversations", ("causal-lm",))
    if tags or (are_lists(ENTITIES["tokens"]) and are_lists(ENTITIES["tags"])):
        yield _TAGGED
    if spans and has([*ENTITIES["text"], "data"]):
        yield Kind("texts with spans", _TAGGED.recipes)
    if labelled and has(CLASSIFYING["text"]):
        yield Kind("labelled texts", ("text-classification", "embedding"))
    if labelled and any(map(_is_picture, cells(table.columns))):
        yield _PICTURES
    if has(GENERATING["prompt"], GENERATING["response"]):
        yield Kind("prompts and responses", ("causal-lm", "embedding")[: 1 + are_pairs])
    if are_pairs:
        yield Kind("pairs of texts", ("embedding", "text-classification")[: 1 + has(chain(*PAIRS["label"]))])


def _are_tags(tags: list[Any], words: list[Any]) -> bool:
    """By their names, or else by there being one for each word."""
    if are_tags([str(tag) for cell in tags for tag in _items(cell)]):
        return True
    counts = [(len(_items(own)), len(_items(text))) for own, text in zip(tags, words, strict=True)]
    fitting = sum(own == text > 2 for own, text in counts)
    return fitting > 4 * sum(own != text for own, text in counts) and not any(map(holds_spans, tags))


def _items(cell: Any) -> list[Any]:
    return value if isinstance(value := structured(cell), list) else as_text(cell).split()


def _kind_of_source(source: str, encoding: str | None, header: bool) -> Kind | None:
    path = Path(os.path.expanduser(source))
    if not source.strip() or not os.path.exists(path):  # A pattern or a name on the Hub is not worth a second wait.
        return None
    if holds_pictures(path):
        return _PICTURES
    with suppress(UsageError), quiet_reading():
        options: dict[str, Any] = {"encoding": encoding, "header": header, "labelled": header, "documents": None}
        if kind := kind_of(open_table(source, known=_KNOWN, **options), encoding):
            return kind
    return _TAGGED if path.is_file() and looks_like_conll(path, encoding) else None


def _is_picture(cell: Any) -> bool:
    if isinstance(cell, dict):
        return cell.keys() == {"bytes", "path"} and _is_picture(cell["path"] or ".png")
    return isinstance(cell, str) and cell.strip().lower().endswith((*SUFFIXES,))
