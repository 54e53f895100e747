"""Name the types that the built-in recipes pass around."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from acctrain.files import Field, Row

Columns = dict[str, Field]
"""This maps a role, such as "text" or "label", to where it is."""
Given = Mapping[str, str | int | None]
"""This maps a role to the name, position, path or template that the user gave for it."""
Answerer = Callable[[list[Row]], list[list[Any]]]
"""This maps some rows to the values that `acctrain predict` adds to each."""
Merge = bool | Literal["auto", "numbers"]
"""These are the values of `merge_labels`."""
Weights = bool | Literal["balanced"] | dict[str, float]
"""These are the values of `class_weights`."""
