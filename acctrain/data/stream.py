"""Read an iterable dataset in batches, and find the same position in it again."""

import copy
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from time import monotonic
from typing import Any, NamedTuple

from acctrain.config.units import format_duration
from acctrain.data.datasets import is_seekable
from acctrain.data.digest import digest
from acctrain.data.order import derive, seed_generators
from acctrain.data.sample import differences, find_random_fields, sample_of
from acctrain.errors import Abandoned, UsageError
from acctrain.launching.fork import ForkFailed, in_a_fork

logger = logging.getLogger(__name__)

_MAX_AUGMENTED_SHARE = 0.25  # the share of a batch that augmentation may change; at another position, most would differ
_RESUME_ADVICE = (
    "Give the stream a state_dict and a load_state_dict that restore its place, or pass --exact-resume false "
    "(exact_resume=False in Python) to go on without the exact order."
)


class Place(NamedTuple):
    """A place is a position in a stream, with the batch that is there."""

    epoch: int
    position: int
    bookmark: Any  # the dataset's own state, from before `batch` was read
    batch: list[Any]
    trained: bool = False  # true only until the next batch has been read


class Stream:
    """A stream holds its next batch ready, so that an epoch's end is known once its last batch has been trained.

    A read may be cut short at any point, so `place` changes only once one has ended. `confirm_whole` is called
    then, and raises if the dataset has swallowed what was to cut it short.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        seed: int,
        *,
        drop_last: bool = False,
        confirm_whole: Callable[[], None] = lambda: None,
    ) -> None:
        self._confirm_whole = confirm_whole
        self._min_batch_size = batch_size if drop_last else 1
        self._dataset = _rewindable(dataset)
        self._batch_size = batch_size
        self._seed = seed
        self._seekable = is_seekable(dataset)
        self._rewinds = self._dataset is not dataset
        self._examples: Iterator[Any] = iter(())
        self.place = Place(0, 0, None, [])
        self._ahead: Place | BaseException | None = None

    def start(self) -> None:
        self.place = self._begin(0)
        if not self.place.batch:
            if self._min_batch_size > 1:
                raise no_full_batch(self._batch_size)
            raise UsageError("The training dataset is empty. Check the file or the filter that build_data uses.")

    def mark_trained(self) -> None:
        self.place = self.place._replace(trained=True)

    def read_ahead(self) -> None:
        """Read the batch of the next `advance` now.

        A stream cannot go on after an error, so `advance` raises it again.
        """
        if self._ahead is None:
            try:
                self._ahead = Abandoned()  # for as long as the read has not ended
                self._ahead = self._next_place()
            except Exception as error:
                self._ahead = error
                raise

    def advance(self) -> None:
        if isinstance(self._ahead, BaseException):
            raise self._ahead
        self.place = self._ahead or self._next_place()
        self._ahead = None

    def state_dict(self) -> dict[str, Any]:
        state = self.place._asdict()
        batch = state.pop("batch")
        return state | {"next": digest(batch), "sample": sample_of(batch), "rewinds": self._rewinds}

    def seek(self, saved: dict[str, Any], *, exact: bool, seconds: float) -> bool:
        """Go to a saved place within `seconds`, and return whether the same batch is there."""
        epoch = saved["epoch"]
        position = saved["position"]
        if not (exact or self._seekable) and (position or saved["trained"]):
            logger.info("The stream starts again from its beginning, as a new epoch, since exact_resume is off.")
            self.place = self._begin(epoch + 1)
            return True
        found = False
        if self._seekable and saved["bookmark"] is not None and saved["rewinds"] == self._rewinds:
            beginning = copy.deepcopy(self._dataset.state_dict())
            try:
                self.place = self._begin(epoch, position, saved["bookmark"])
            except LookupError as error:  # as when another release of `datasets` wrote it
                self._dataset.load_state_dict(beginning)
                self._seek_without_state(saved, error, exact=exact, seconds=seconds)
                return True
            found = not exact or self._is_at(saved)
            if not found:
                self._dataset.load_state_dict(beginning)  # its state leaves something out
        if not found:
            self._replay(epoch, position, seconds)
            found = saved["trained"] or self._is_at(saved)  # training may have edited that batch before its digest
        if saved["trained"]:
            self.advance()
        return found

    def _seek_without_state(self, saved: dict[str, Any], error: Exception, *, exact: bool, seconds: float) -> None:
        """Find a saved place by reading the stream again, after it has refused its saved state.

        A fingerprint does not vouch for the order, so only the batch at the place counts here.
        """
        failure = f"The stream raised {error!r} when it was put back in its saved state"
        if not exact:
            logger.warning("%s, so it starts a new epoch.", failure)
            self.place = self._begin(saved["epoch"] + 1)
            return
        logger.warning("%s, so it is read again to its place.", failure)
        self._replay(saved["epoch"], saved["position"], seconds)
        if not self._is_at(saved):
            raise UsageError(
                "The stream has another batch at its place. Install the release of its library, such as datasets, that "
                "the run began with, or pass --exact-resume false to start a new epoch. Nothing was lost."
            )
        if saved["trained"]:
            self.advance()

    def _next_place(self) -> Place:
        place = self._read(self.place.epoch, self.place.position + 1)
        return place if place.batch else self._begin(place.epoch + 1)

    def _replay(self, epoch: int, position: int, seconds: float) -> None:
        start = monotonic()
        self.place = self._begin(epoch)
        warm = monotonic()
        work = f"Reading the stream again up to its place, batch {position:,} of this epoch,"
        while self.place.batch and self.place.position < position:
            self.place = self._read(epoch, self.place.position + 1)
            spent = monotonic() - warm
            needed = warm - start + spent * position / self.place.position
            if spent > seconds / 4 and needed > seconds:
                raise UsageError(
                    f"{work} would take {format_duration(needed)}, and this job has {format_duration(seconds)}. "
                    f"{_RESUME_ADVICE} Nothing was lost."
                )
        spent = monotonic() - warm
        if spent > min(seconds / 4, 300):
            logger.warning(
                "%s took %s, and will take longer in each job. %s", work, format_duration(spent), _RESUME_ADVICE
            )

    def _is_at(self, saved: dict[str, Any]) -> bool:
        batch = self.place.batch
        if saved["next"] == digest(batch) or (not saved["position"] and saved["next"] == digest([])):
            return True
        if not batch:
            return False
        sample = sample_of(batch)
        shares = differences(sample, saved["sample"]) if saved["sample"] else None
        if shares and max(shares.values()) <= _MAX_AUGMENTED_SHARE:
            return True
        random = self._random_fields
        if random >= sample.keys():
            logger.warning(
                "The stream gives other examples each time that it is read, so the resume cannot find its exact place. "
                "For that, let it draw from Python's, NumPy's or torch's global generator, which the trainer seeds."
            )
        return bool(random) and (shares or {}).keys() <= random

    @cached_property
    def _random_fields(self) -> set[str]:
        if not isinstance(self._dataset, Iterator):
            with suppress(ForkFailed):
                return in_a_fork(lambda: find_random_fields(self._dataset, 1.0), seconds=10.0)
        return set()

    def _begin(self, epoch: int, position: int = 0, bookmark: Any = None) -> Place:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        if bookmark is not None:
            self._dataset.load_state_dict(copy.deepcopy(bookmark))
        seed_generators(derive(self._seed, "stream", epoch))
        self._examples = iter(self._dataset)
        return self._read(epoch, position)._replace(bookmark=bookmark)

    def _read(self, epoch: int, position: int) -> Place:
        bookmark = copy.deepcopy(self._dataset.state_dict()) if self._seekable and position else None
        seed_generators(derive(self._seed, "stream", epoch, position))
        batch = list(islice(self._examples, self._batch_size))
        self._confirm_whole()
        return Place(epoch, position, bookmark, batch if len(batch) >= self._min_batch_size else [])


def no_full_batch(batch_size: int) -> UsageError:
    return UsageError(
        f"The training data has fewer than {batch_size} examples, so drop_last leaves no batch. Lower batch_size."
    )


def _rewindable(dataset: Any) -> Any:
    if not isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
        return dataset
    try:
        from acctrain.data.shuffle_buffer import rewindable

        return rewindable(dataset)
    except (ImportError, AttributeError):  # The library's internals have changed, so a resume reads its epoch again.
        return dataset
