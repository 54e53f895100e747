"""Define the built-in rewards, which compare an answer with the row's reference."""

import math
import re
from collections.abc import Callable

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A hyphen after a word, a digit or a bracket is a dash or a subtraction, and no sign.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)\]])[-\u2212])?[$€£]?(?P<value>{_DIGITS})(?P<exponent>e[-+]?\d+)?(?:/(?P<divisor>[1-9]\d*))?"
)
_MARKS = (
    r"####(?!\W*\d+[.):] +\w)(\W*\d.*)",  # Markdown's headings begin so too, as in "#### 1. Find the cost".
    r"\\boxed\{([^}]*)",
    r"<answer>([^<]*)",
)
_MARKED = re.compile(f"(?={'|'.join(_MARKS)})")  # One may lie within another.
_FRACTION = re.compile(r"(\d*)\\[dt]?frac\{(\d+)\}\{([1-9]\d*)\}")
_LATEX = [
    (re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}"), r" \1"),
    (re.compile(r"\{,\}|,?\\[!,](?=\d{3})"), ","),
    (re.compile(r"\\([$%])"), r"\1"),
    (re.compile(r"\\[()\[\] ,;!]|\^\{?\\circ\}?"), " "),
    (re.compile(r"\b([ckm]?m|ft|in|units?)\^(?:\d|\{\d\})"), r"\1"),
]
_WORD = re.compile(r"(?<![\\\w])[^\W\d]{2}")
_OPERATOR = re.compile(r"[\\^+\u221a\u03c0<>]|(?<![a-z])-|-(?![a-z])")
_THOUGHT_END = "</think>"


def final_number(text: str) -> float | None:
    """Return the number that a text marks as its result, or else its last one. An expression such as 2^x is none."""
    text = _without_latex(_after_thoughts(text))
    marked = _marked_result(text)
    if marked is None and _WORD.search(text):
        return next(map(_value, reversed([*_NUMBER.finditer(text)])), None)
    result = (text if marked is None else marked).rpartition("=")[2]
    values = set(map(_value, _NUMBER.finditer(result)))
    return values.pop() if len(values) == 1 and not _OPERATOR.search(_NUMBER.sub("", result)) else None


def is_numeric(reference: str) -> bool:
    """Return whether a reference answer is a number, or marks one as its result."""
    text = _without_latex(reference)
    if _marked_result(text) is not None:
        return final_number(reference) is not None
    return bool(_NUMBER.fullmatch(text.strip().removesuffix("%")))


def has_the_number(answer: str, reference: str) -> bool:
    own = final_number(answer)
    right = final_number(reference)
    return own is not None and right is not None and math.isclose(own, right, rel_tol=1e-9, abs_tol=1e-9)


def is_exact(answer: str, reference: str) -> bool:
    return _after_thoughts(answer).strip() == _after_thoughts(reference).strip()


def _after_thoughts(text: str) -> str:
    return text.rpartition(_THOUGHT_END)[2]


def _marked_result(text: str) -> str | None:
    """Return what the last ####, \\boxed{} or <answer> holds."""
    spans = ["".join(groups) for groups in _MARKED.findall(text)]
    return spans[-1] if spans else None


def _without_latex(text: str) -> str:
    """Return the text with its numbers and units spelt plainly."""
    for pattern, plain in _LATEX:
        text = pattern.sub(plain, text)
    return _FRACTION.sub(lambda found: repr(float(found[1] or 0) + float(found[2]) / float(found[3])), text)


def _value(number: re.Match[str]) -> float:
    value = float(number["value"].replace(",", "") + (number["exponent"] or "")) / float(number["divisor"] or 1)
    return -value if number["sign"] else value


CHECKS: dict[str, Callable[[str, str], bool]] = {"exact": is_exact, "number": has_the_number}
