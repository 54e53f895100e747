"""Resume a shuffled Hugging Face stream exactly, without reading its epoch again.

Its `state_dict` leaves out what the shuffle buffer holds. But the shuffle depends on counts alone, so a resume feeds
it blanks in place of the rows that have long left the buffer, and reads only from the oldest row that is still in it.
The library's own code does the shuffling, so the order is the one that iterating the dataset gives.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import BufferShuffledExamplesIterable, _BaseExamplesIterable

_MARK = "acctrain mark"
_BLANK = -1


def rewindable(dataset: Any) -> Any:
    """Return a copy of the dataset whose state covers its shuffle buffers, or the dataset itself if it has none."""
    if dataset._starting_state_dict:
        return dataset
    pipeline = _replace_shuffles(dataset._ex_iterable)
    if pipeline is dataset._ex_iterable:
        return dataset
    twin = _copy_as(type(dataset), dataset)
    twin._ex_iterable = pipeline
    twin._prepare_ex_iterable_for_iteration()
    return twin


def _replace_shuffles(stage: Any) -> Any:
    changes: dict[str, Any] = {}
    if hasattr(stage, "ex_iterable"):
        inner = _replace_shuffles(stage.ex_iterable)
        if inner is not stage.ex_iterable:
            changes["ex_iterable"] = inner
    several = [_replace_shuffles(source) for source in getattr(stage, "ex_iterables", ())]
    if several and several != stage.ex_iterables:
        changes["ex_iterables"] = several
    shuffles = type(stage) is BufferShuffledExamplesIterable
    if changes or shuffles:
        stage = _copy_as(_ResumableShuffle if shuffles else type(stage), stage)
        vars(stage).update(changes)
    return stage


def _copy_as(kind: type, original: Any) -> Any:
    """Return a shallow copy of `original` that has the class `kind`."""
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(original))
    return twin


def _returning_shuffle(name: str) -> Callable[..., Any]:
    """Wrap a method of the library's shuffle, so that the new shuffle that it returns is a `_ResumableShuffle` too."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _copy_as(_ResumableShuffle, getattr(BufferShuffledExamplesIterable, name)(self, *args, **kwargs))

    return method


class _ResumableShuffle(BufferShuffledExamplesIterable):
    """This shuffle stage's state says how many items it has given, and where to read its source again from."""

    shift_rngs = _returning_shuffle("shift_rngs")
    shuffle_data_sources = _returning_shuffle("shuffle_data_sources")
    shard_data_sources = _returning_shuffle("shard_data_sources")
    load_state_dict = _BaseExamplesIterable.load_state_dict
    _state_dict: Any

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        self._state_dict = {"given": 0, "rewind": None}
        return self._state_dict

    def __iter__(self) -> Iterator[Any]:
        inputs = _Inputs(self, lambda: iter(self.ex_iterable), size_of=lambda _: 1)
        marked = ((mark, item) for mark, _, item in inputs)
        return self._skip_given(inputs, (({mark: 1}, item) for mark, item in self._original(marked)))

    def _iter_arrow(self) -> Iterator[Any]:
        inputs = _Inputs(self, self.ex_iterable.iter_arrow, size_of=lambda item: len(item[1]))

        def marked() -> Iterator[Any]:
            for mark, size, (key, table) in inputs:
                if mark == _BLANK:
                    table = pa.table([pa.nulls(size, field.type) for field in table.schema], schema=table.schema)
                yield key, table.append_column(_MARK, pa.array(np.full(size, mark)))

        outputs = (
            (Counter(table[_MARK].to_numpy().tolist()), (key, table.drop_columns(_MARK)))
            for key, table in self._original(SimpleNamespace(iter_arrow=marked))._iter_arrow()
        )
        return self._skip_given(inputs, outputs)

    def _original(self, source: Any) -> Any:
        return BufferShuffledExamplesIterable(source, self.buffer_size, self.generator)

    def _skip_given(self, inputs: "_Inputs", outputs: Iterator[tuple[Any, Any]]) -> Iterator[Any]:
        state = self._state_dict or {"given": 0}
        seen = state["given"]
        for given, (marks, item) in enumerate(outputs, 1):
            inputs.release(marks)
            if given > seen:
                state["given"] = given
                state["rewind"] = inputs.oldest_mark()
                yield item


class _Inputs:
    """This feeds a shuffle buffer, and now and then makes a mark: a position to read the source again from."""

    def __init__(self, shuffle: Any, read: Callable[[], Iterator[Any]], size_of: Callable[[Any], int]) -> None:
        self._shuffle = shuffle
        self._read = read
        self._size_of = size_of
        self._marks: dict[int, Any] = {}
        self._held: Counter[int] = Counter()  # the rows that are in the buffer, by the mark before them

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        """Yield the mark, the number of rows and the item, for each item of the source."""
        source = self._shuffle.ex_iterable
        state = self._shuffle._state_dict
        sizes: list[list[int]] = []  # the sizes of the items so far, as runs of [size, times]
        if state and state["rewind"]:
            sizes, source_state = copy.deepcopy(state["rewind"])
            source.load_state_dict(source_state)

        def place() -> tuple[Any, Any]:
            """Return the position as a tuple, since datasets 4 merges a loaded dict or list into the existing one."""
            return copy.deepcopy(sizes), source.state_dict() if state else None

        mark = rows = 0
        self._marks[mark] = place()
        items = self._read()
        if (first := next(items, None)) is None:
            return
        for size, times in sizes:
            yield from repeat((_BLANK, size, first), times)
        for item in chain([first], items):
            size = self._size_of(item)
            if not sizes or sizes[-1][0] != size:
                sizes.append([size, 0])
            sizes[-1][1] += 1
            self._held[mark] += size
            yield mark, size, item
            rows += size
            if rows >= self._shuffle.buffer_size / 2:
                mark += 1
                rows = 0
                self._marks[mark] = place()

    def release(self, marks: dict[int, int]) -> None:
        for mark, rows in marks.items():
            self._held[mark] -= rows

    def oldest_mark(self) -> Any:
        """Return the latest mark from which every row in the buffer can be read again."""
        while len(self._marks) > 1:
            oldest = next(iter(self._marks))
            if self._held[oldest]:
                break
            del self._marks[oldest], self._held[oldest]
        return next(iter(self._marks.values()))
