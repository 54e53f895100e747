"""Find which examples have to stay on one side of a split, since one gives the other away."""

import re
import unicodedata
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from acctrain.files.fields import Field
from acctrain.files.rows import Row, as_text

if TYPE_CHECKING:
    from acctrain.files.prepared.records import Records

_NO_LETTERS = re.compile(r"[\W_]+")
_MOST_RELATED = 0.1  # of a file's examples


def group_key(field: Field, row: Row) -> int:
    """Return a number for the value in the column of groups, or 0 where it is blank."""
    value = field.value(row)
    if isinstance(value, list):  # A table with a row for each token has the sentence's group in each.
        value = next(filter(as_text, value), None)
    name = row.spell(value, field.name).strip().casefold().removesuffix(".0")
    return hash_text(name) if name else 0


def find_groups(records: "Records", related: np.ndarray, *, are_copies: bool = False) -> np.ndarray:
    """Return each record's group, as `Records.groups` describes it."""
    followers = np.flatnonzero(records.follows)
    named = records.keys("group")
    most_related = len(records) if are_copies else max(_MOST_RELATED * (len(records) - len(followers)), 2)
    links = [np.stack([followers, followers - 1]), _links(named, len(records))]
    # Named groups stand alone, or one "Thanks!" in each would join them all.
    links.append(_links(np.where(named == 0, records.keys("copy"), 0), len(records)))
    links.append(_links(np.where(named == 0, related, 0), most_related))
    return components(np.concatenate(links, axis=1), len(records))


def components(links: np.ndarray, count: int) -> np.ndarray:
    """Return a number for each item, equal for those that a chain of `links` joins. Each column is one link."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def _links(keys: np.ndarray, most: float) -> np.ndarray:
    """Return two rows: each record that has a key which at most `most` share, and the first record with that key."""
    keyed = np.flatnonzero(keys)
    _, firsts, numbers, counts = np.unique(keys[keyed], return_index=True, return_inverse=True, return_counts=True)
    return np.stack([keyed, keyed[firsts[numbers]]])[:, counts[numbers] <= most]


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))


def letters_of(text: str) -> str:
    """Return a text's letters and digits, in one case. A text without any, such as an emoji, stays as it is."""
    return _NO_LETTERS.sub("", unicodedata.normalize("NFKD", text).casefold()) or text.strip()
