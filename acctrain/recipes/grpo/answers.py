"""Define the built-in rewards, which compare an answer with the row's reference."""

import math
import re
from collections.abc import Callable

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A hyphen after a word, a digit or a bracket is a dash or a subtraction, and no sign.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)\]])[-\u2212])?\\?[$€£]?(?P<value>{_DIGITS})(?P<exponent>e[-+]?\d+)?"
    r"(?:/(?P<divisor>[1-9]\d*))?"
)
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MARKER = re.compile(r"####(?=\W*\d)|\\boxed\{|<answer>")
_THOUGHT_END = "</think>"


def final_number(text: str) -> float | None:
    """Return the number after the last ####, \\boxed{ or <answer>, or else the text's last number."""
    text = _FRACTION.sub(r"\1/\2", _after_thoughts(text)).replace("{,}", ",")
    *before, marked = _MARKER.split(text)
    numbers = list(_NUMBER.finditer(marked))
    if not numbers:
        return None
    found = numbers[0] if before else numbers[-1]
    value = float(found["value"].replace(",", "") + (found["exponent"] or "")) / float(found["divisor"] or 1)
    return -value if found["sign"] else value


def is_numeric(reference: str) -> bool:
    """Return whether a reference answer is a number, or marks one as its result."""
    is_marked = _MARKER.search(reference) and final_number(reference) is not None
    return bool(is_marked or _NUMBER.fullmatch(reference.strip().removesuffix("%")))


def has_the_number(answer: str, reference: str) -> bool:
    own = final_number(answer)
    right = final_number(reference)
    return own is not None and right is not None and math.isclose(own, right, rel_tol=1e-9, abs_tol=1e-9)


def is_exact(answer: str, reference: str) -> bool:
    return _after_thoughts(answer).strip() == _after_thoughts(reference).strip()


def _after_thoughts(text: str) -> str:
    return text.rpartition(_THOUGHT_END)[2]


CHECKS: dict[str, Callable[[str, str], bool]] = {"exact": is_exact, "number": has_the_number}
