"""When a job makes reference scores: in stretches, each just ahead of the updates that need them.

One pass over all the data could outlast a job or a time budget, and score examples that the run never gets to.
"""

import logging
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from acctrain.data.loaders import IndexedLoader, Loader
from acctrain.deadline.decision import Decision, Plan
from acctrain.errors import UsageError
from acctrain.reference.component import Reference
from acctrain.reference.passes import ReferencePasses, Work

logger = logging.getLogger(__name__)

# A stretch lasts this many seconds, or as long as this many swaps if that is more, so that swapping costs little.
_STRETCH_SECONDS = 60.0
_STRETCH_SWAPS = 20
_STRETCH_SHARE = 1 / 8  # Of the time left. Training on a stretch's examples takes about three times as long.
_EVALUATION_SHARE = 1 / 4  # Of a job. The rest is left to the evaluation itself, which may be dropped.
_STEP_IN_PASSES = 4  # An update takes about as long as scoring this many batches.


class Scoring:
    """Decides when one job scores examples, and which. Every rank must make one."""

    def __init__(self, reference: Reference, loader: Loader, plan: Plan) -> None:
        self._reference = reference
        self._state = reference.state
        self._loader = _indexed(reference, loader)
        self._plan = plan
        self._passes = ReferencePasses(self._state, reference.starting_weights)
        self._end = min(plan.limit, plan.budget_end)
        # The ranks' clocks differ, so rank 0's counts.
        self._seconds_for_evaluation = self._state.group.broadcast(_EVALUATION_SHARE * (self._end - plan.ready))
        reference.is_required = True

    @property
    def has_scored(self) -> bool:
        """Whether this job has scored any batch."""
        return self._passes.batches_scored > 0

    def is_due(self) -> bool:
        """Return whether a stretch has to come before the next update."""
        if self._evaluation_is_due():
            return True
        step = self._state.progress.step
        steps = self._next_epoch() if self._scores_all_first() else range(step, step + 1)
        return any(self._reference.training.lacks(self._loader.indices(step)) for step in steps)

    def leaves_no_time(self, decision: Decision) -> bool:
        """Return whether a job's first update would not fit, which is otherwise tried whatever time is left."""
        return decision.seconds < _STEP_IN_PASSES * self._passes.batch_seconds

    def stretch(self, decision: Decision, now: float, wants_pause: Callable[[], Any]) -> bool:
        """Score for a while, and return False if a signal or the deadline cut that short. Every rank must call it."""
        group = self._state.group
        reference = self._reference
        start = monotonic()
        for_evaluation = self._evaluation_is_due()
        if self._scores_all_first():
            allowed = math.inf
        elif for_evaluation:
            allowed = self._seconds_for_evaluation
        else:
            allowed = _STRETCH_SHARE * (self._end - now)

        def is_enough() -> bool:
            most = min(max(_STRETCH_SECONDS, _STRETCH_SWAPS * self._passes.swap_seconds), allowed)
            return group.is_main and (monotonic() - start > most or bool(wants_pause()))

        if for_evaluation:
            role = "evaluation"
            sets = reference.evaluation
            work = reference.evaluation_batches()
        else:
            role = "training"
            sets = [reference.training]
            work = _training_batches(reference, self._loader, self._next_epoch())
        known = sum(int(scores.known.sum()) for scores in sets)
        size = sum(len(scores.known) for scores in sets)
        logger.info(f"Making reference scores for the {role} data; {known:,} of {size:,} examples have them.")

        in_time = self._passes.run(work, seconds=decision.seconds, enough=is_enough)
        took = group.broadcast(monotonic() - start)
        if for_evaluation:
            self._seconds_for_evaluation -= took
        return in_time

    def _evaluation_is_due(self) -> bool:
        has_time = self._seconds_for_evaluation > 0 or self._scores_all_first()
        return has_time and bool(self._reference.unscored_evaluation)

    def _scores_all_first(self) -> bool:
        """Return whether all is scored before the first update, so that the run can resume without its `init_from`."""
        state = self._state
        must_read_again = self._reference.starting_weights.source and state.recipe.checkpoints_frozen_weights()
        return bool(must_read_again) and not (state.progress.step or state.progress.budget)

    def _next_epoch(self) -> range:
        """Return an epoch's worth of steps from the next one on, or as many as the run has left."""
        step = self._state.progress.step
        return range(step, int(min(self._plan.steps, step + self._plan.steps_per_epoch)))


def score_first_batch(reference: Reference, loader: Loader) -> float:
    """Score the first batch of a trial, and return the seconds that this took. Every rank must call it."""
    passes = ReferencePasses(reference.state, reference.starting_weights)
    passes.run(_training_batches(reference, _indexed(reference, loader), range(1)))
    return passes.batch_seconds


def _training_batches(reference: Reference, loader: IndexedLoader, steps: range) -> Work:
    """Yield the steps' batches that lack a score, cut as training will, so that it does not matter when they come."""
    for step in steps:
        if reference.training.lacks(loader.indices(step)):
            yield reference.training, loader.make(step)


def _indexed(reference: Reference, loader: Loader) -> IndexedLoader:
    """Return the loader, unless the job cannot know its batches ahead of its updates."""
    if not (reference.state.strategy.steps_here and isinstance(loader, IndexedLoader)):
        raise UsageError("A recipe with a reference needs data with an index, and does not go with Hogwild.")
    return loader
