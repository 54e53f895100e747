"""Texts become tokens, tokens are grouped into words, and a long text is laid out in overlapping windows."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from acctrain.files import Encoder, Example
from acctrain.recipes.token_classification.reading import Text
from acctrain.recipes.token_classification.spans import is_letter, trim

_OVERLAP = 1 / 4
_PIECE = 100_000  # characters; a tokenizer needs about 100 bytes for each, and no signal can interrupt it
_GAP = re.compile(r"(?<=\w) (?=\w)")


class TokenizedText(NamedTuple):
    """This is a whole text. Positions count its own tokens, without those that the tokenizer puts around them."""

    ids: np.ndarray
    types: np.ndarray
    before: int
    """So many of `ids` come before the text's own."""
    starts: list[int]
    """This has each own token's first character."""
    words: np.ndarray
    """This has a row for each word that has tokens: the position of its first, then its start and end in the text."""


class Window(NamedTuple):
    """A window is as much of a text as the model sees at once."""

    example: Example
    scored: slice
    """It answers for these tokens of the text. Each is scored in one window, the one that gives it most context."""
    shift: int
    """Add this to a token's position in the text, for its place in the example."""
    words: np.ndarray
    """It answers for these words, which have their first tokens' places in the example."""


def tokenize(tokenizer: Any, texts: Sequence[Text]) -> Iterator[TokenizedText]:
    """Tokenise texts as transformers' pipeline does, which is given a list of tokens with spaces between them."""
    pieces = [[*_pieces(text.text)] for text in texts]
    all_pieces = (piece for own in pieces for _, piece in own)
    encodings = (
        one for chunk in Encoder.in_chunks(all_pieces, len) for one in tokenizer(chunk, verbose=False).encodings
    )
    for (text, given), own in zip(texts, pieces, strict=True):
        ids, types, before, offsets = _joined((start, next(encodings)) for start, _ in own)
        offsets = [trim(text, *offset) for offset in offsets]
        words = _find_words(text, offsets) if given is None else _given_words(given, offsets)
        starts = list(accumulate((start for start, _ in offsets), max))
        arrays = np.array(ids, np.int32), np.array(types, np.uint8)
        yield TokenizedText(*arrays, before, starts, np.array(words, np.int32).reshape(-1, 3))


def _pieces(text: str) -> Iterator[tuple[int, str]]:
    """Yield a long text in pieces that part between two words, each with its start. The tokens stay the same."""
    start = 0
    while gap := _GAP.search(text, start + _PIECE):
        yield start, text[start : gap.start()]
        start = gap.start()
    yield start, text[start:]


def _joined(pieces: Iterable[tuple[int, Any]]) -> tuple[list[int], list[int], int, list[tuple[int, int]]]:
    """Return a text's ids and types, how many come before its own, and its own tokens' offsets."""
    ids = list[int]()
    types = list[int]()
    before = 0
    offsets = list[tuple[int, int]]()
    for start, encoding in pieces:
        own = np.flatnonzero(np.logical_not(encoding.special_tokens_mask))
        first = int(own[0]) if len(own) else 0
        if not offsets:
            ids = encoding.ids
            types = encoding.type_ids
            before = first
        else:  # They go before the tokens that close the text.
            at = before + len(offsets)
            ids[at:at], types[at:at] = (one[first : first + len(own)] for one in (encoding.ids, encoding.type_ids))
        offsets += [(start + begin, start + end) for begin, end in encoding.offsets[first : first + len(own)]]
    return ids, types, before, offsets


def windows_of(text: TokenizedText, max_length: int) -> Iterator[Window]:
    size = len(text.starts)
    firsts = text.words[:, 0].tolist()
    room = max_length - (len(text.ids) - size)
    start = scored_from = 0
    while scored_from < size:
        end = following = scored_to = min(start + room, size)
        if end < size:
            following = end - int(room * _OVERLAP)
            # A window begins with a whole word, unless that word fills much of the one before.
            earlier = bisect_right(firsts, following)
            word = firsts[earlier - 1] if earlier else following
            following = word if start + room // 2 <= word < following else following
            scored_to = (following + end) // 2
        kept = np.r_[: text.before, text.before + start : text.before + end, text.before + size : len(text.ids)]
        words = text.words[bisect_left(firsts, scored_from) : bisect_left(firsts, scored_to)].copy()
        shift = text.before - start
        words[:, 0] += shift
        yield Window(Example(text.ids[kept], text.types[kept]), slice(scored_from, scored_to), shift, words)
        start = following
        scored_from = scored_to


def _given_words(given: list[tuple[int, int]], offsets: list[tuple[int, int]]) -> list[list[int]]:
    words: list[list[int]] = []
    index = 0
    for position, (start, end) in enumerate(offsets):
        while index < len(given) - 1 and given[index][1] <= start:
            index += 1
        if start < end and not (words and words[-1][1] == given[index][0]):
            words.append([position, *given[index]])
    return words


def _find_words(text: str, offsets: list[tuple[int, int]]) -> list[list[int]]:
    """Return the words of a text, which are its runs of letters and digits.

    Any other token is one too, so an entity can end before a comma.
    """
    words: list[list[int]] = []
    for position, (start, end) in enumerate(offsets):
        if start == end:
            continue
        while end < len(text) and unicodedata.combining(text[end]):  # an uncased tokenizer drops accents
            end += 1
        last = words[-1][2] if words else -1
        if start < last or (start == last and is_letter(text[start - 1]) and is_letter(text[start])):
            words[-1][2] = max(last, end)
        else:
            words.append([position, start, end])
    return words
