"""Evaluation: every example once, without padding, with totals and counts combined at the end."""

import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from acctrain.data.batches import Batch, MicroBatch
from acctrain.data.datasets import size_of
from acctrain.data.order import derive, seed_generators
from acctrain.data.prefetch import prefetched
from acctrain.errors import Abandoned, UsageError
from acctrain.launching.fork import ForkFailed, in_a_fork, without_a_mark
from acctrain.metrics import SAMPLES, Evaluation, Mean, Scores, Totals, WholeBatch
from acctrain.recipe import Recipe, has_trusted_loss
from acctrain.update.memory import MemoryGuard
from acctrain.update.state import TrainState
from acctrain.update.tally import Tally, values_of
from acctrain.update.whole_batch import Rows, compare, joined, rows_of
from acctrain.weights import evaluating

_SAMPLE_SECONDS = 1.0
_SAMPLE_BATCHES = 3


@dataclass
class _Part(Tally):
    """A rank's tally of one evaluation set, with what is not added up."""

    rows: dict[str, list[Rows]] = field(default_factory=lambda: defaultdict(list))  # These are each WholeBatch's.
    samples: list[dict[str, Any]] = field(default_factory=list)


def evaluation_batch_size(state: TrainState) -> int:
    """Return the examples of an evaluation batch: `batch_size`, or enough to give every rank a micro-batch."""
    config = state.config
    if state.data.eval_batch_size:
        return state.group.size * state.data.eval_batch_size
    return max(config.batch_size, state.group.size * min(config.micro_batch_size or 1, config.batch_size))


class Evaluator:
    """Scores the evaluation sets, and estimates how long that takes."""

    def __init__(self, state: TrainState, *, samples_answers: bool = True) -> None:
        has_samples = type(state.recipe).sample_answers is not Recipe.sample_answers
        # A sharded model would be gathered again for each token, which can take longer than the scores do.
        self._samples_answers = samples_answers and has_samples and state.group.is_main and not state.strategy.lockstep
        self._state = state
        self._group = state.group
        self._batch_size = evaluation_batch_size(state)
        self._memory = MemoryGuard()
        self._wholes: dict[tuple[str, str], WholeBatch] = {}  # Their functions are needed, by set and name.
        # The seconds that the batches not yet scored would take, in memory that a fork shares.
        self._skipped = memoryview(mmap.mmap(-1, 8)).cast("d")
        self.estimate = 0.0  # It is the seconds of a whole evaluation, judged by the last one, however far that got.
        self.spent_once = 0.0  # So many seconds of the last one went into reference scores, which are kept.

    def run(
        self,
        step: int,
        *,
        seconds: float = math.inf,
        grace: float = 0.0,
        weights: Mapping[str, Tensor] | None = None,
        sample: bool = False,
    ) -> Evaluation | None:
        """Evaluate, or return None if a signal or `seconds` cuts it short. Every rank must call it.

        Without `weights`, the current or the averaged ones are scored. A `sample` ends early, and with None, when the
        whole would take long.
        """
        reference = self._state.reference
        start = monotonic()
        self.spent_once = 0.0
        if reference and not sample:
            if not reference.score_evaluation_data(seconds=seconds, grace=grace):
                self.estimate = 2 * (monotonic() - start)
                return None
            self.spent_once = monotonic() - start
            seconds -= self.spent_once
        return self._run(step, seconds, grace, weights, lambda: self._score_all(sample), self._summarize_all)

    def time(self, seconds: float) -> None:
        """Set `estimate` from a sample. Every rank must call it.

        It runs in a fork where it can, so that a recipe that counts or collects in its evaluations never sees it. A
        fork has one thread, and so overestimates. A recipe that vouches for its loss is spared that.
        """
        state = self._state
        leaves_no_mark = has_trusted_loss(state.recipe) and not state.rounds  # Rounds may call the user's rewards.
        if leaves_no_mark or state.strategy.lockstep or self._group.device.type != "cpu":
            self.run(0, seconds=seconds, sample=True)
            return

        def score_all() -> list[_Part]:
            with self._group.heartbeat.untimed():
                return without_a_mark(lambda: self._score_all(sample=True))

        def summarize_all(step: int, everyone: Sequence[list[_Part]]) -> Evaluation:
            with suppress(ForkFailed):  # It may miss what the other fork collected.
                in_a_fork(lambda: bool(self._summarize_all(step, everyone)))
            return Evaluation(step, {}, {}, {})

        self._run(0, seconds, 0.0, None, score_all, summarize_all)

    def _run(
        self,
        step: int,
        seconds: float,
        grace: float,
        weights: Mapping[str, Tensor] | None,
        score_all: Callable[[], list[_Part]],
        summarize_all: Callable[[int, Sequence[list[_Part]]], Evaluation],
    ) -> Evaluation | None:
        """Swap the weights in, call `score_all` on each rank, and then `summarize_all` on the ranks' parts."""
        state = self._state
        group = self._group
        state.strategy.share_buffers()
        start = monotonic()
        self._skipped[0] = 0.0
        with state.holding(weights), evaluating(state.model):
            own = group.interrupts.attempt(
                score_all, seconds=seconds, grace=grace, interruptible=not state.strategy.lockstep
            )
            everyone, skipped = zip(*group.all_gather((own, self._skipped[0])), strict=True)
            is_whole = None not in everyone and not any(skipped)
            if is_whole:
                self._compare_rows(everyone)
        evaluation = None
        self._wholes = {}
        if is_whole:
            seconds -= monotonic() - start
            evaluation = group.interrupts.attempt(lambda: summarize_all(step, everyone), seconds=seconds, grace=grace)
            if not all(group.all_gather(evaluation is not None)):
                evaluation = None
        self.estimate = spent = monotonic() - start
        if not evaluation:  # Of work that was cut short with nothing to go by, we know only that it takes longer.
            self.estimate += max(skipped) or spent
        if state.reference:  # A sample has done without the scores that a whole evaluation has yet to make.
            self.estimate *= 1 + state.reference.unscored_evaluation
        return group.broadcast(evaluation)

    def _score_all(self, sample: bool) -> list[_Part]:
        try:
            with torch.no_grad():  # A fork's thread does not inherit it.
                parts = [self._score(name, dataset, sample) for name, dataset in self._state.eval_sets.items()]
                parts[0].samples = self._sample_answers()
                return parts
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
            raise UsageError(
                "The loss takes a gradient, and evaluation runs without them. Put that part under torch.enable_grad()."
            ) from error

    def _summarize_all(self, step: int, everyone: Sequence[list[_Part]]) -> Evaluation:
        evaluation = Evaluation(step, {}, {}, {})
        for name, *parts in zip(self._state.eval_sets, *everyone, strict=True):
            evaluation.add(name, self._summarize(parts))
        if samples := everyone[0][0].samples:
            evaluation.tables[SAMPLES] = samples
        return evaluation

    def _sample_answers(self) -> list[dict[str, Any]]:
        """Return the recipe's samples, if this rank is to make them."""
        state = self._state
        if not self._samples_answers:
            return []
        seed_generators(derive(state.config.seed, "samples"), self._group.device)
        return list(state.call(state.recipe.sample_answers, as_evaluated=True))

    def _score(self, name: str, dataset: Any, sample: bool) -> _Part:
        """Score this rank's share of one evaluation set, and note how long the batches that are left would take."""
        part = _Part()
        start = monotonic()
        size = size_of(dataset)
        before = self._skipped[0]
        batches = math.ceil((size or 0) / self._batch_size)
        lockstep = self._state.strategy.lockstep
        with closing(self._batches(name, dataset)) as stream:
            for number, batch in enumerate(self._in_lockstep(stream) if lockstep else stream):
                # A stream's batch is a dataset of its own, whose places count from 0.
                add = partial(self._add, name, part, batch, 0 if size else number * self._batch_size)
                if lockstep:
                    self._group.all_or_cut_short(add)
                else:
                    add()
                self._group.heartbeat.beat()
                left = max(batches - number - 1, 0)
                if number == 0:
                    warm = monotonic()  # The first batch may have paid for compiling, or for starting workers.
                else:
                    self._skipped[0] = before + left * (monotonic() - warm) / number
                enough = sample and left and number >= _SAMPLE_BATCHES - 1 and monotonic() - start > _SAMPLE_SECONDS
                if sample and lockstep:
                    enough = any(self._group.all_gather(enough))
                if enough:
                    break
        return part

    def _in_lockstep(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield each batch once all ranks have read it, since passes with collectives cannot be given up."""

        def read() -> Batch | None:
            batch = next(batches, None)
            if batch and self._group.interrupts.overdue:
                raise Abandoned
            return batch and self._state.batcher.collated(batch)

        while batch := self._group.all_or_none(read):
            yield batch

    def _batches(self, name: str, dataset: Any) -> Generator[Batch, None, None]:
        """Yield this rank's part of each batch of an evaluation set."""
        batcher = self._state.batcher
        if batcher.data.eval_batch_size:
            batcher = batcher.uncut()
        config = self._state.config
        size = self._batch_size
        seed = derive(config.seed, "evaluation", name)
        if rounds := self._state.rounds:
            for start in range(0, len(dataset), size):
                yield rounds.evaluation_batch(dataset, range(start, min(start + size, len(dataset))), seed)
            return
        if total := size_of(dataset):

            def make(start: int) -> Batch:
                return batcher.cut(dataset, range(start, min(start + size, total)), derive(seed, start))

            yield from prefetched(batcher, dataset, make, range(0, total, size), config.loader_workers)
            return
        seed_generators(seed)
        examples = iter(dataset)
        for start in count(0, size):
            seed_generators(derive(seed, start))
            chunk = list(islice(examples, size))
            if not chunk:
                if not start:
                    raise UsageError(
                        "The evaluation dataset is empty. Check the file or the filter that build_data uses."
                    )
                return
            yield batcher.cut(chunk, range(len(chunk)), derive(seed, start))

    def _add(self, name: str, part: _Part, batch: Batch, offset: int) -> None:
        """Score one batch, and add its values to `part`. `offset` is the place of its first example in a stream."""
        state = self._state

        def passes(micro_batches: Iterable[MicroBatch]) -> list[tuple[MicroBatch, Scores]]:
            return [(micro, state.forward(batch.dataset, micro, state.recipe.loss)) for micro in micro_batches]

        for micro, scores in self._memory.run(passes, batch.micro_batches, lambda: not state.strategy.lockstep):
            self._wholes |= {(name, key): score for key, score in scores.items() if isinstance(score, WholeBatch)}
            if not micro.counts:
                continue
            places = [index + offset for index in micro.indices]
            part.add(scores, places)
            for key, score in scores.items():
                if isinstance(score, WholeBatch):
                    part.rows[key].append(rows_of(key, score, places).on_cpu())
        part.totals.read()  # The clock and the deadline must see the device's time too.

    def _compare_rows(self, everyone: Sequence[list[_Part]]) -> None:
        """Add each `WholeBatch` to the totals, over `batch_size` examples at a time. Every rank must call it."""
        state = self._state
        device = self._group.device

        def score(key: str, whole: WholeBatch, tensors: list[Any], _model: Any) -> Scores:
            return {
                "loss": Mean(0.0, 0),
                key: compare(key, whole, [one.to(device) for one in tensors], len(tensors[0])),
            }

        for name, *parts in zip(state.eval_sets, *everyone, strict=True):
            for key in dict.fromkeys(key for part in parts for key in part.rows):
                totals = Totals()
                whole = self._wholes.get((name, key))
                if whole and (self._group.is_main or state.strategy.lockstep):
                    tensors = joined(key, [rows for part in parts for rows in part.rows[key]], torch.device("cpu"))
                    batches = zip(*(one.split(state.config.batch_size) for one in tensors), strict=True)
                    for number, batch in enumerate(batches):
                        seed_generators(derive(state.config.seed, key, number), device)
                        with state.autocast():
                            scores = state.strategy.forward(partial(score, key, whole, list(batch)))
                        totals.add_scores(scores)
                        self._group.heartbeat.beat()
                parts[0].totals.add(self._group.broadcast(totals))

    def _summarize(self, parts: list[_Part]) -> dict[str, Any]:
        """Return one set's means, with the metrics and tables of the recipe's `summarize`."""
        values = values_of(parts)
        means = {key: value for key, value in values.items() if isinstance(value, float)}
        summary = self._state.recipe.summarize(values)
        if not isinstance(summary, Mapping):
            raise UsageError(f"summarize returned a {type(summary).__name__}. It must return a dict of metrics.")
        return means | dict(summary)
