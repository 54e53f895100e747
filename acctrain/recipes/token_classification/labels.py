"""Find the labels that the files hold, and the tags that the model gives for them."""

import json
import logging
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from acctrain import UsageError
from acctrain.files import Records
from acctrain.recipes.common.sources import Sources
from acctrain.recipes.token_classification.examples import labels_in
from acctrain.recipes.token_classification.tags import look_alikes, parse_tag, tag_names

logger = logging.getLogger(__name__)

_MOST_LABELS = 1000


class Labels(NamedTuple):
    """These are the kinds of entity in the training data, and the model's outputs for them."""

    names: list[str]
    tags: list[str]
    only_in_eval: list[str]


def find_labels(sources: Sources, records: list[Records]) -> Labels:
    """Return the training data's labels. Refuse none and too many, and warn of those that will not score."""
    table, columns = sources.train
    column = list(columns.values())[1].name
    names = sorted(set(labels_in(records[0])))
    if not names:
        raise UsageError(f"{table.name} has no entity in {column!r}. Check that column.")
    if len(names) > _MOST_LABELS:
        raise UsageError(
            f"{table.name} has {len(names):,} labels, such as {names[-1]!r:.40}, and the most is "
            f"{_MOST_LABELS:,}. Check that {column!r} is the right column."
        )
    if alike := "; ".join(" and ".join(map(repr, group)) for group in look_alikes(names)[:10]):
        logger.warning("%s has labels that differ only in spelling, and each is learnt apart: %s.", table.name, alike)
    only_in_eval = sorted({*labels_in(records[-1])} - {*names})
    if only_in_eval:
        logger.warning(
            "%s has labels that training lacks, so their entities count as missed: %s.",
            sources.last.table.name,
            ", ".join(only_in_eval[:10]),
        )
    return Labels(names, tag_names(names), only_in_eval)


def labels_of_model(config: Any, sources: Sources, records: Records) -> Labels:
    """Return a trained model's labels, to score it on these records."""
    tags = [config.id2label[number] for number in range(config.num_labels)]
    names = sorted({label for tag in tags if (label := parse_tag(tag).label)})
    used = labels_in(records)
    if used and set(used).isdisjoint(names):
        raise UsageError(
            f"{sources.last.table.name} has none of the model's labels. It has {', '.join(used[:5])}, and the model "
            f"has {', '.join(names[:5])}."
        )
    if unknown := sorted({*used} - {*names}):
        logger.warning("The model lacks some labels, so their entities count as missed: %s.", ", ".join(unknown[:10]))
    return Labels(names, tags, unknown)


def rarest_labels(records: Records) -> np.ndarray:
    """Return a code for each text's rarest label, so that the held-out texts have every label in proportion."""
    numbers = {label: number for number, label in enumerate(labels_in(records))}
    cells, rows = records.labels()
    sets = [sorted(numbers[label] for label in json.loads(cell)) for cell in cells]
    counts = Counter[int]()
    for labels, count in zip(sets, np.bincount(rows).tolist(), strict=True):
        counts.update(dict.fromkeys(labels, count))
    return np.array([min(labels, key=counts.__getitem__, default=-1) + 1 for labels in sets])[rows]
