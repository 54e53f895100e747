"""Find and name the examples that cause a batch's error."""

from collections.abc import Sequence
from traceback import format_exception_only

from acctrain.data.batches import Batcher, MicroBatch, read
from acctrain.errors import first_few

_MOST_NAMED = 64


def unreadable(batcher: Batcher, indices: Sequence[int]) -> dict[int, str]:
    """Return the training examples that raise on their own, each with its error."""
    data = batcher.data
    unread: dict[int, str] = {}
    uncollated: dict[int, str] = {}
    distinct = set(map(int, indices))
    for index in distinct:
        errors = unread
        try:
            examples = read(data.train, [index])
            if data.length:
                data.length(examples[0])
            errors = uncollated
            batcher.collate(data.train, MicroBatch([index], 0, examples))
        except Exception as error:
            errors[index] = " ".join(format_exception_only(error)[0].split())
    # A collate function that takes no example at all is itself at fault, or needs more than one.
    return unread | uncollated if len(unread) + len(uncollated) < len(distinct) else unread


def name_examples(indices: Sequence[int]) -> str:
    noun = "example" if len(indices) == 1 else "examples"
    return f"{noun} {first_few(indices, _MOST_NAMED)}"
