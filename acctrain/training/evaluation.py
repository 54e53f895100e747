"""Evaluation: every example once, on unpadded shares, with totals and counts combined at the end."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count, islice
from numbers import Real
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from acctrain.core.data import size_of
from acctrain.core.metrics import Gather, Totals
from acctrain.core.order import derive, seed_generators
from acctrain.core.state import Evaluation
from acctrain.core.weights import evaluating
from acctrain.errors import UsageError
from acctrain.runtime.team import Team
from acctrain.training.batches import MicroBatch, Share
from acctrain.training.learner import Learner
from acctrain.training.prefetch import shares
from acctrain.training.update import MemoryGuard

_SAMPLE_SECONDS = 1.0


@dataclass
class _Part:
    """What one process found in one evaluation set."""

    totals: Totals = field(default_factory=Totals)
    rows: dict[str, list[tuple[Tensor, Tensor]]] = field(default_factory=lambda: defaultdict(list))  # with their places
    covered: float = 1.0  # the share of the set, which is less than all of it in a sample


class Evaluator:
    def __init__(self, learner: Learner, team: Team) -> None:
        self._learner, self._team = learner, team
        self._guard = MemoryGuard(learner)
        self._batch_size = max(
            learner.config.batch_size, team.size * min(learner.config.micro_batch_size or 1, learner.config.batch_size)
        )
        self._covered = 0.0
        self.estimate = 0.0  # of a whole evaluation's seconds, from the last one, however far it got

    def run(
        self, step: int, *, seconds: float = math.inf, grace: float = 0.0, best: bool = False, sample: bool = False
    ) -> Evaluation | None:
        """Evaluate, or return None if a signal or `seconds` cuts it short. Every process must call it.

        A `sample` only serves to set `estimate`, and ends early when the whole would take long.
        """
        learner, team, sets = self._learner, self._team, self._learner.data._eval_sets
        team.broadcast(learner.buffers().values())
        start, self._covered = monotonic(), 0.0

        def work() -> list[_Part] | None:
            parts = [
                self._score(name, dataset, _SAMPLE_SECONDS if sample else math.inf) for name, dataset in sets.items()
            ]
            return None if any(part is None for part in parts) else parts  # type: ignore[return-value]

        with learner.holding(best=best), evaluating(learner.model):
            own = team.interrupts.attempt(work, seconds=seconds, grace=grace, interruptible=not learner.sharded)
        everyone = team.gather((own, self._covered))
        covered = min(covered for _, covered in everyone) / max(len(sets), 1)
        evaluation = None
        if all(parts is not None and all(part.covered == 1 for part in parts) for parts, _ in everyone):
            evaluation = Evaluation(step, {}, {})
            for name, *parts in zip(sets, *(parts or () for parts, _ in everyone), strict=True):
                self._summarize(name, parts, evaluation)
            evaluation = team.share(evaluation)
        self.estimate = (monotonic() - start) / (covered or 0.5)
        return evaluation

    def _score(self, name: str, dataset: Any, seconds: float) -> _Part | None:
        part, start, size, before = _Part(), monotonic(), size_of(dataset), self._covered
        with closing(self._shares(name, dataset)) as batches:
            for number, share in enumerate(batches):
                # A stream's batch is a dataset of its own, whose places count from 0.
                self._add(part, share, 0 if size else number * self._batch_size)
                self._team.pulse += 1
                covered = min((number + 1) * self._batch_size / size, 1.0) if size else 0.0
                self._covered = before + covered
                overdue, enough = self._team.interrupts.overdue, 0 < covered < 1 and monotonic() - start > seconds
                if self._learner.sharded:
                    overdue, enough = map(any, zip(*self._team.gather((overdue, enough)), strict=True))
                if overdue and covered < 1:
                    return None
                if enough:
                    part.covered = covered
                    return part
        self._covered = before + 1
        return part

    def _shares(self, name: str, dataset: Any) -> Generator[Share, None, None]:
        batcher, config, size = self._learner.batcher, self._learner.config, self._batch_size
        seed = derive(config.seed, "evaluation", name)
        if total := size_of(dataset):

            def make(start: int) -> Share:
                return batcher.share(dataset, range(start, min(start + size, total)), derive(seed, start))

            yield from shares(batcher, dataset, make, range(0, total, size), config.loader_workers)
            return
        seed_generators(seed)
        examples = iter(dataset)
        for start in count(0, size):
            seed_generators(derive(seed, start))
            if not (batch := list(islice(examples, size))):
                if not start:
                    raise UsageError(
                        "The evaluation dataset is empty. Check the file or the filter that build_data uses."
                    )
                return
            yield batcher.share(batch, range(len(batch)), derive(seed, start))

    def _add(self, part: _Part, share: Share, offset: int) -> None:
        found: list[tuple[MicroBatch, Any]] = []

        def passes(micro_batches: Iterable[MicroBatch]) -> None:
            found.extend((micro, self._learner.score(share.dataset, micro)) for micro in micro_batches)

        self._guard.run(passes, share.micro_batches, found.clear)
        for micro, scores in found:
            if not micro.counts:
                continue
            part.totals.add_scores(scores)
            for name, score in scores.items():
                if isinstance(score, Gather):
                    rows = score.tensor.detach().to("cpu", copy=True)
                    places = micro.indices if len(rows) == len(micro.indices) else [micro.indices[0]] * len(rows)
                    part.rows[name].append((torch.tensor(places, dtype=torch.int64) + offset, rows))

    def _summarize(self, name: str, parts: list[_Part], evaluation: Evaluation) -> None:
        totals, pieces = Totals(), defaultdict[str, list[tuple[Tensor, Tensor]]](list)
        for part in parts:
            totals.add(part.totals)
            for key, rows in part.rows.items():
                pieces[key] += rows
        means = totals.means()
        given = means | {key: _in_order(key, rows) for key, rows in pieces.items()}
        summary = self._learner.recipe.summarize(given)
        if not isinstance(summary, Mapping):
            raise UsageError(f"summarize returned a {type(summary).__name__}. It must return a dict of metrics.")
        for key, value in (means | dict(summary)).items():
            if isinstance(value, Real) or getattr(value, "ndim", None) == 0:
                evaluation.metrics[f"eval/{name}/{key}" if name else f"eval/{key}"] = float(value)
            elif isinstance(value, list) and all(isinstance(row, dict) for row in value):
                evaluation.tables[f"{key} ({name})" if name else key] = value


def _in_order(name: str, pieces: list[tuple[Tensor, Tensor]]) -> Tensor:
    if len(shapes := {tuple(rows.shape[1:]) for _, rows in pieces}) > 1:
        raise UsageError(
            f"The rows of Gather {name!r} differ in shape between batches: {sorted(shapes)[:3]}. Pad them."
        )
    places, rows = (torch.cat(column) for column in zip(*pieces, strict=True))
    rows = rows.float() if rows.dtype in (torch.bfloat16, torch.float16) else rows
    return rows[places.argsort(stable=True)]
