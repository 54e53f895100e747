"""Load each update's batch from a map-style dataset or a stream."""

import logging
import math
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from acctrain.config.settings import TrainConfig
from acctrain.data.batches import Batch, Batcher, MicroBatch
from acctrain.data.order import derive
from acctrain.data.prefetch import prefetched
from acctrain.data.sampling import Sampler
from acctrain.data.stream import Stream, no_full_batch
from acctrain.data.transfer import pinned
from acctrain.data.unreadable import name_examples, unreadable
from acctrain.data.watching import snapshot
from acctrain.deadline.costs import SIGNAL_GRACE
from acctrain.errors import RunFailed
from acctrain.parallel.group import ProcessGroup
from acctrain.position import Position, move_to, progress

logger = logging.getLogger(__name__)


class Loader:
    """A loader gives this rank its part of each step's batch. Subclasses implement `_load`."""

    steps_per_epoch: float = math.inf
    is_rank_zeros = False  # whether only rank 0 knows the position in the data
    skipped: Collection[int] = ()  # examples that cannot be read

    def __init__(self, batcher: Batcher, config: TrainConfig, group: ProcessGroup) -> None:
        self._batcher = batcher
        self._config = config
        self._group = group
        self._dataset = batcher.data.train
        self._last: tuple[int, Batch] | None = None

    def open(self, saved: Mapping[str, Any] | None, seconds: float = math.inf) -> bool:
        """Start, or resume from a checkpoint, within `seconds`. Return False if the data has changed.

        Only rank 0 calls it.
        """
        return True

    def examples(self) -> Any:
        """Return training examples that can be read by index. Every rank must call it."""
        return self._dataset

    def state_dict(self) -> dict[str, Any]:
        return {"feed": {}}  # the name that format 1 has for the loader's entry

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore, on every rank, the state that `open` does not."""

    def prepare(self, step: int, seconds: float) -> bool:
        """Get ready for `batch`, or return False if a signal or `seconds` cut that short. Every rank must call it."""
        return True

    def batch(self, step: int) -> Batch:
        """Return this rank's part of a step's batch. A step that is tried again gets the same."""
        if self._last is None or self._last[0] != step:
            self._last = None  # so that two batches are never held
            self._last = step, self._load(step)
        return self._last[1]

    def read(self, step: int) -> Batch:
        """Return this rank's part, read and collated, or raise `Abandoned` on every rank. Every rank must call it."""
        return self._group.all_or_none(lambda: self._batcher.collated(self.batch(step)))

    def prefetch(self, position: Position, *, whole: bool, steady: bool) -> None:
        """Start loading the next step's batch, which is at `position`: its first micro-batch, or the `whole` of it.

        `steady` data is the same before and after the update that is under way. A failure here is met again later.
        """

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        """Watch code that may change the data, so that a batch which was read before the change is read again."""
        yield

    def blame(self, step: int, micro: MicroBatch | None, *, reads: bool) -> str:
        """Name the examples that may have caused an error: those of `micro`, or else those of the step.

        With `reads`, it reads them again to narrow them down.
        """
        return ""

    def advance(self, seconds: float = math.inf) -> bool:
        """Move past a trained batch. Return False if a signal or `seconds` cut that short. Every rank must call it."""
        return True

    def position(self, step: int) -> tuple[float, bool]:
        """Return the epochs done after `step` updates, and whether the data has run out. Only rank 0 knows both."""
        return step / self.steps_per_epoch, False

    def close(self) -> None:
        pass

    def _load(self, step: int) -> Batch:
        raise NotImplementedError

    def _count_batches(self, examples: int) -> int:
        full, rest = divmod(examples, self._config.batch_size)
        if self._batcher.data.drop_last and not full:
            raise no_full_batch(self._config.batch_size)
        has_short_batch = rest > 0 and not self._batcher.data.drop_last
        return full + 1 if has_short_batch else full


class IndexedLoader(Loader):
    """This loader reads a map-style dataset. A batch follows from its step, so there is no position to save."""

    def __init__(self, batcher: Batcher, config: TrainConfig, group: ProcessGroup, sampler: Sampler) -> None:
        super().__init__(batcher, config, group)
        self._sampler = sampler
        self.steps_per_epoch = self._steps = self._count_batches(sampler.size)
        self._ahead: Generator[Batch, None, None] | None = None
        self._next: tuple[int, Batch] | None = None
        self._upcoming: int | None = None  # the last step that `prefetch` was asked for
        self._has_changed = False  # whether the data has changed since that call
        self.skipped: set[int] = set()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"run/skipped_examples": sorted(self.skipped)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if self._config.max_skipped_examples:
            self.skipped = set(saved["run/skipped_examples"])

    def read(self, step: int) -> Batch:
        """Read a batch, and skip unreadable examples up to `max_skipped_examples`.

        They are left out before the batch is cut, so it does not matter which rank has met them.
        """
        if not self._config.max_skipped_examples:
            return super().read(step)

        def try_to_read() -> tuple[Batch | None, dict[int, str]]:
            try:
                return self._batcher.collated(self.batch(step)), {}
            except Exception as error:
                if isinstance(error, RunFailed):
                    raise
                found = unreadable(self._batcher, self.indices(step))
                if not found:
                    raise
                return None, found

        while True:
            batch, own = self._group.all_or_none(try_to_read)
            found = {index: error for rank in self._group.all_gather(own) for index, error in rank.items()}
            if batch is not None and not found:
                return batch
            self._skip(found, step)

    def prefetch(self, position: Position, *, whole: bool, steady: bool) -> None:
        if not self._config.loader_workers:  # Workers have copies of the data, and read ahead anyway.
            will_change = self._has_changed  # as far as the last step can tell
            self._upcoming = position.step if steady else None
            self._has_changed = False
            if will_change or not steady:
                return
        now = progress()
        try:
            move_to(position)
            batch = self._load(position.step)
            batch = self._batcher.collated(batch) if whole else batch
            for micro in batch.micro_batches[:1]:  # the others are made while the device is busy with this one
                micro.collated = pinned(self._batcher.collate(batch.dataset, micro), self._group.device)
            self._next = position.step, batch
        except BaseException:
            self._stop_workers()  # they are past this step
            raise
        finally:
            move_to(now)

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        if self._upcoming is None:
            yield
            return
        data = self._batcher.data
        look = partial(snapshot, [data.train, data.collate, data.length], self.indices(self._upcoming), model)
        before = look()
        yield
        if before is None or before != look():
            self._next = None
            self._has_changed = True

    def blame(self, step: int, micro: MicroBatch | None, *, reads: bool) -> str:
        indices = micro.indices if micro else self.indices(step)
        if reads and (found := unreadable(self._batcher, indices)):
            return f"the training {name_examples(sorted(found))}, which cannot be read"
        return f"the training {name_examples(sorted(indices))}"

    def close(self) -> None:
        self._stop_workers()
        self._last = self._next = None

    def _stop_workers(self) -> None:
        if self._ahead is not None:
            self._ahead.close()
        self._ahead = None

    def _skip(self, errors: dict[int, str], step: int) -> None:
        most = self._config.max_skipped_examples
        if len(self.skipped) + len(errors) > most:
            raise RunFailed(
                f"The training {name_examples(sorted(errors))} cannot be read ({errors[min(errors)]}), and with the "
                f"{len(self.skipped)} skipped so far, that is more than max_skipped_examples ({most}). Mend the data, "
                "or raise the limit."
            )
        for index, error in sorted(errors.items()):
            logger.warning("Skipping the training example %d, from step %d on: %s", index, step + 1, error)
        self.skipped |= errors.keys()
        self.close()  # loader workers have read ahead without knowing

    def _load(self, step: int) -> Batch:
        ready = self._next
        self._next = None
        if ready and ready[0] == step:
            return ready[1]
        if not (workers := self._config.loader_workers):
            return self.make(step)
        if self._ahead is None:
            self._ahead = prefetched(self._batcher, self._dataset, self.make, count(step), workers)
        return next(self._ahead)

    def make(self, step: int) -> Batch:
        return self._batcher.cut(self._dataset, self.indices(step), derive(self._config.seed, "step", step))

    def indices(self, step: int) -> Sequence[int]:
        seed = self._config.seed
        batch_size = self._config.batch_size
        epoch, number = divmod(step, self._steps)
        stop = min((number + 1) * batch_size, self._sampler.size)
        indices = self._sampler.indices(seed, epoch, number * batch_size, stop)
        return [index for index in indices if index not in self.skipped] if self.skipped else indices


class StreamLoader(Loader):
    """This loader reads a stream on rank 0 and broadcasts each batch, so no rank can run out before another."""

    is_rank_zeros = True

    def __init__(self, batcher: Batcher, config: TrainConfig, group: ProcessGroup) -> None:
        super().__init__(batcher, config, group)
        self._stream = Stream(
            self._dataset,
            config.batch_size,
            config.seed,
            drop_last=batcher.data.drop_last,
            confirm_whole=group.interrupts.confirm_whole,
        )
        self._examples: list[Any] = []
        if isinstance(self._dataset, Sized) and len(self._dataset):
            self.steps_per_epoch = self._count_batches(len(self._dataset))

    def prepare(self, step: int, seconds: float) -> bool:
        self.examples()
        return True

    def examples(self) -> Any:
        place = self._stream.place
        self._examples, self._first = self._group.broadcast((place.batch, place.position * self._config.batch_size))
        return self._examples

    def prefetch(self, position: Position, *, whole: bool, steady: bool) -> None:
        if self._group.is_main:
            self._stream.read_ahead()

    def advance(self, seconds: float = math.inf) -> bool:
        def read() -> None:
            if self._group.is_main:
                self._stream.advance()

        self._stream.mark_trained()
        self._group.interrupts.attempt(read, seconds=seconds, grace=SIGNAL_GRACE)
        return not (self._group.is_main and self._stream.place.trained)

    def blame(self, step: int, micro: MicroBatch | None, *, reads: bool) -> str:
        places = micro.indices if micro else range(len(self._examples))
        return f"the {name_examples(sorted(self._first + place for place in places))} of this pass over the stream"

    def position(self, step: int) -> tuple[float, bool]:
        return (self._stream.place.epoch, not self._stream.place.batch) if self._group.is_main else (0.0, False)

    def open(self, saved: Mapping[str, Any] | None, seconds: float = math.inf) -> bool:
        if not (saved and "position" in saved["feed"]):
            self._stream.start()
            return saved is None
        found = self._stream.seek(saved["feed"], exact=self._config.exact_resume is not False, seconds=seconds)
        return found or self._config.check_data is False

    def state_dict(self) -> dict[str, Any]:
        return {"feed": self._stream.state_dict()}

    def _load(self, step: int) -> Batch:
        return self._batcher.cut(self._examples, range(len(self._examples)), derive(self._config.seed, "step", step))
