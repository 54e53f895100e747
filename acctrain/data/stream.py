"""Reading an iterable dataset in batches, and finding the same place in it again."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

from acctrain.data.digest import digest
from acctrain.data.order import derive, seed_generators
from acctrain.errors import UsageError


class Stream:
    """Holds the next batch ready, so that an epoch's end is known when its last batch has been trained."""

    def __init__(self, dataset: Any, batch_size: int, seed: int) -> None:
        self._dataset, self._batch_size, self._seed = dataset, batch_size, seed
        self._seekable = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._examples: Iterator[Any] = iter(())
        self._bookmark: Any = None  # the dataset's own state, from before `batch` was read
        self.epoch = self._position = 0
        self.batch: list[Any] = []

    def start(self) -> None:
        self._begin(0)
        if not self.batch:
            raise UsageError("The training dataset is empty. Check the file or the filter that build_data uses.")

    def advance(self) -> None:
        self._position += 1
        self._read()
        if not self.batch:
            self._begin(self.epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "position": self._position, "bookmark": self._bookmark, "next": digest(self.batch)}

    def seek(self, saved: dict[str, Any]) -> bool:
        """Go to a saved place, and tell whether the same batch is there."""
        epoch, position = saved["epoch"], saved["position"]
        if self._seekable and saved["bookmark"] is not None:
            beginning = copy.deepcopy(self._dataset.state_dict())
            self._begin(epoch, position, saved["bookmark"])
            if digest(self.batch) == saved["next"]:
                return True
            self._dataset.load_state_dict(beginning)  # a shuffle buffer is not part of the state, so read up to here
        self._begin(epoch)
        while self.batch and self._position < position:
            self._position += 1
            self._read()
        return digest(self.batch) == saved["next"] or (not position and saved["next"] == digest([]))

    def _begin(self, epoch: int, position: int = 0, bookmark: Any = None) -> None:
        self.epoch, self._position = epoch, position
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        if bookmark is not None:
            self._dataset.load_state_dict(bookmark)
        seed_generators(derive(self._seed, "stream", epoch))
        self._examples = iter(self._dataset)
        self._read()
        self._bookmark = bookmark

    def _read(self) -> None:
        if self._seekable and self._position:
            self._bookmark = copy.deepcopy(self._dataset.state_dict())
        seed_generators(derive(self._seed, "stream", self.epoch, self._position))
        self.batch = list(islice(self._examples, self._batch_size))
