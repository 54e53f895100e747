"""Resuming a shuffled Hugging Face stream exactly, without reading its epoch again.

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

_MARK, _BLANK = "acctrain mark", -1


def rewindable(dataset: Any) -> Any:
    """A copy whose state covers its shuffle buffers, or the dataset itself if it has none."""
    if dataset._starting_state_dict or (pipeline := _replace_shuffles(dataset._ex_iterable)) is dataset._ex_iterable:
        return dataset
    twin = _as(type(dataset), dataset)
    twin._ex_iterable = pipeline
    twin._prepare_ex_iterable_for_iteration()
    return twin


def _replace_shuffles(stage: Any) -> Any:
    changes: dict[str, Any] = {}
    if hasattr(stage, "ex_iterable") and (inner := _replace_shuffles(stage.ex_iterable)) is not stage.ex_iterable:
        changes["ex_iterable"] = inner
    if (several := [*map(_replace_shuffles, getattr(stage, "ex_iterables", ()))]) and several != stage.ex_iterables:
        changes["ex_iterables"] = several
    shuffles = type(stage) is BufferShuffledExamplesIterable
    if changes or shuffles:
        stage = _as(_Shuffle if shuffles else type(stage), stage)
        vars(stage).update(changes)
    return stage


def _as(kind: type, original: Any) -> Any:
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(original))
    return twin


def _staying_ours(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _as(_Shuffle, getattr(BufferShuffledExamplesIterable, name)(self, *args, **kwargs))

    return method


class _Shuffle(BufferShuffledExamplesIterable):
    shift_rngs = _staying_ours("shift_rngs")
    shuffle_data_sources = _staying_ours("shuffle_data_sources")
    shard_data_sources = _staying_ours("shard_data_sources")
    load_state_dict = _BaseExamplesIterable.load_state_dict
    _state_dict: Any

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        self._state_dict = {"given": 0, "rewind": None}
        return self._state_dict

    def __iter__(self) -> Iterator[Any]:
        inputs = _Inputs(self, lambda: iter(self.ex_iterable), size_of=lambda _: 1)
        marked = ((mark, item) for mark, _, item in inputs)
        return self._unseen(inputs, (({mark: 1}, item) for mark, item in self._original(marked)))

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
        return self._unseen(inputs, outputs)

    def _original(self, source: Any) -> Any:
        return BufferShuffledExamplesIterable(source, self.buffer_size, self.generator)

    def _unseen(self, inputs: "_Inputs", outputs: Iterator[tuple[Any, Any]]) -> Iterator[Any]:
        state = self._state_dict or {"given": 0}
        seen = state["given"]
        for given, (marks, item) in enumerate(outputs, 1):
            inputs.release(marks)
            if given > seen:
                state["given"], state["rewind"] = given, inputs.oldest_mark()
                yield item


class _Inputs:
    """What goes into a shuffle buffer. Now and then it makes a mark: a place to read the source again from."""

    def __init__(self, shuffle: Any, read: Callable[[], Iterator[Any]], size_of: Callable[[Any], int]) -> None:
        self._shuffle, self._read, self._size_of = shuffle, read, size_of
        self._marks: dict[int, Any] = {}
        self._held: Counter[int] = Counter()  # the rows that are in the buffer, by the mark before them

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        """Each item with its mark and its number of rows."""
        source, state = self._shuffle.ex_iterable, self._shuffle._state_dict
        sizes: list[list[int]] = []  # of the items so far, as runs of [size, times]
        if state and state["rewind"]:
            sizes, source_state = copy.deepcopy(state["rewind"])
            source.load_state_dict(source_state)

        def place() -> tuple[Any, Any]:
            """A tuple, since datasets 4 merges a loaded dict or list into the one that is there."""
            return copy.deepcopy(sizes), source.state_dict() if state else None

        mark = rows = 0
        self._marks[mark], items = place(), self._read()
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
            if (rows := rows + size) >= self._shuffle.buffer_size / 2:
                mark, rows = mark + 1, 0
                self._marks[mark] = place()

    def release(self, marks: dict[int, int]) -> None:
        for mark, rows in marks.items():
            self._held[mark] -= rows

    def oldest_mark(self) -> Any:
        """The last one from which every row in the buffer can be read again."""
        while len(self._marks) > 1 and not self._held[oldest := next(iter(self._marks))]:
            del self._marks[oldest], self._held[oldest]
        return next(iter(self._marks.values()))
