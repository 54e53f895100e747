"""Undo a labelling tool's way of counting. Browsers count a CRLF as one character, and JavaScript an emoji as two."""

import re
from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate, product
from typing import NamedTuple

MAY_DIFFER = re.compile("\r\n|[\U00010000-\U0010ffff]")


class Counting(NamedTuple):
    """A counting says how a tool has counted line endings and emoji in its offsets."""

    crlf_as_one: bool = False
    emoji_as_two: bool = False

    def places(self, text: str) -> Callable[[int], int]:
        """Return the function from an offset that was counted this way to its place in the text."""
        if not any(self) or not MAY_DIFFER.search(text):
            return lambda offset: offset
        widths = [1 + (self.emoji_as_two and ord(character) > 0xFFFF) for character in text]
        for ending in re.finditer("\r\n", text) if self.crlf_as_one else ():
            widths[ending.start()] = 0
        offsets = [0, *accumulate(widths)]
        return lambda offset: bisect_left(offsets, offset) if offset > 0 else offset

    def __str__(self) -> str:
        ways = []
        if self.crlf_as_one:
            ways.append("a CRLF line ending as one character")
        if self.emoji_as_two:
            ways.append("an emoji as two characters")
        return " and ".join(ways) or "every character as one, and so a CRLF line ending as two"


COUNTINGS = [Counting(*ways) for ways in product((False, True), repeat=2)]
"""These are all the ways of counting. The plain one comes first."""
