"""Define the kinds of table that several recipes read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain

from acctrain.files.roles.columns import CLASSIFYING, GENERATING, Columns, Given, for_classifying, for_generating
from acctrain.files.roles.preferences import ANSWERS, for_preferences
from acctrain.files.roles.verdicts import find_verdicts
from acctrain.files.table import Table


@dataclass(frozen=True)
class Schema:
    """A schema lists the roles of a kind of table, and finds each role's column."""

    usual: Mapping[str, tuple[str, ...]]
    """These are the usual names of each role's column."""
    find: Callable[..., Columns]
    """This takes a table, and what the user gave for each wanted role or None. It returns the roles' fields."""

    @property
    def names(self) -> tuple[str, ...]:
        """Return the usual names of all roles, as `open_table` takes them for `known`."""
        return tuple(chain(*self.usual.values()))


def _find_chats(table: Table, given: Given) -> Columns:
    """Find a conversation's columns, and those of its verdicts if the role `label` is wanted."""
    columns = for_generating(table, given)
    return columns | find_verdicts(table, columns, given["label"]) if "label" in given else columns


CLASSIFICATION_SCHEMA = Schema(CLASSIFYING, for_classifying)
CHAT_SCHEMA = Schema(GENERATING, _find_chats)
PREFERENCE_SCHEMA = Schema(ANSWERS, for_preferences)
