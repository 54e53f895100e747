"""Turn a model's logits into entities, and those into scores and tables."""

from collections.abc import Iterable, Sequence
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from acctrain.recipes.common.tasks.classifying import Hits
from acctrain.recipes.common.tasks.task import ROWS_SHOWN
from acctrain.recipes.token_classification.tags import Entity, Tag, chunks, parse_tag

_CONTEXT = 60
_LONGEST_SHOWN = 200


class Answer(NamedTuple):
    """This is a model's answer for one window."""

    words: np.ndarray
    outputs: np.ndarray
    """This is each token's likeliest output."""
    confidence: np.ndarray


def token_logits(model: Any, batch: dict[str, Any]) -> Tensor:
    """Return the logits, with a row for each token of the flattened inputs."""
    return model(**batch["inputs"]).logits.flatten(0, 1).float()


def likeliest(logits: Tensor, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return each token's highest probability and its output, in a row for each example."""
    confidence, outputs = logits.softmax(1).max(1)
    return confidence[batch["places"]], outputs[batch["places"]]


def read_entities(answers: Sequence[Answer], names: Sequence[str], *, per_word: bool) -> dict[Entity, float]:
    """Return a text's entities, in order and with their scores.

    A word has its first token's tag, and an entity its words' mean.
    """
    tags = [parse_tag(names[output]) for words, outputs, _ in answers for output in outputs[words[:, 0]].tolist()]
    tags = [Tag("S", tag.label) if per_word and tag.label else tag for tag in tags]
    scores = [score for words, _, confidence in answers for score in confidence[words[:, 0]].tolist()]
    bounds = [bound for words, _, _ in answers for bound in words[:, 1:].tolist()]
    return {
        Entity(bounds[first][0], bounds[last - 1][1], label): sum(scores[first:last]) / (last - first)
        for first, last, label in chunks(tags)
    }


def score_entities(texts: Iterable[tuple[str, list[Entity], dict[Entity, float]]]) -> dict[str, Any]:
    """Return the scores of texts, each with its entities and the predicted ones.

    Only the same start, end and label make a hit.
    """
    numbers: dict[str, int] = {}
    listed: tuple[list[list[int]], ...] = [], [], []  # Each text's true labels, predicted ones, and hits.
    missed: list[dict[str, Any]] = []
    wrong: list[dict[str, Any]] = []
    for text, entities, predicted in texts:
        gold = set(entities)
        for rows, some in zip(listed, (gold, predicted, gold & predicted.keys()), strict=True):
            rows.append([numbers.setdefault(entity.label, len(numbers)) for entity in sorted(some)])
        # One from each text, so that a single long one does not fill the table.
        if len(missed) < ROWS_SHOWN and (miss := min(gold - predicted.keys(), default=None)):
            missed.append(_shown(text, miss) | {"predicted": _overlapping(text, miss, predicted)})
        if error := max(sorted(predicted.keys() - gold), key=predicted.__getitem__, default=None):
            row = _shown(text, error) | {"annotated": _overlapping(text, error, entities), "score": predicted[error]}
            wrong = nlargest(ROWS_SHOWN, [*wrong, row], key=lambda row: row["score"])
    hits = Hits.of(len(numbers), *listed)
    scores = hits.scores("micro_f1", "precision", "recall")
    by_label = sorted(hits.by_label(list(numbers), "entities"), key=lambda row: (row["f1"], row["label"]))
    return {
        "f1": scores.pop("micro_f1"),
        **scores,
        "Scores by entity type": by_label,
        "Missed entities": missed,
        "Most confident wrong entities": wrong,
    }


def _shown(text: str, entity: Entity) -> dict[str, Any]:
    start, end, label = entity
    before = text[max(start - _CONTEXT, 0) : start]
    after = text[end : end + _CONTEXT]
    if start > _CONTEXT:
        before = "…" + before
    if end + _CONTEXT < len(text):
        after += "…"
    return {"text": f"{before}[[{text[start:end][:_LONGEST_SHOWN]}]]{after}", "label": label}


def _overlapping(text: str, entity: Entity, others: Iterable[Entity]) -> str:
    near = [other for other in others if other.start < entity.end and entity.start < other.end]
    return "; ".join(f"{text[start:end][:_CONTEXT]} ({label})" for start, end, label in near[:3])
