"""The weights that have scored best by `best_metric`, the scores that the run began with, and the patience left."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from acctrain.config.settings import TrainConfig
from acctrain.errors import UsageError
from acctrain.metrics import SAMPLES, Evaluation
from acctrain.parallel.spill import Spill
from acctrain.shards import local, refilled, with_local
from acctrain.update.ema import Ema
from acctrain.weights import Weights

logger = logging.getLogger(__name__)

_SPILLED_FROM = 2**24  # Weights of fewer bytes are not worth a file.


class Best:
    """Keeps the best weights so far with their evaluation, and counts the evaluations since."""

    def __init__(self, config: TrainConfig, weights: Weights, ema: Ema) -> None:
        self._config = config
        self._current = weights
        self._ema = ema
        self.direction, _, self.metric = (config.best_metric or "").partition(":")  # The metric is "" for none.
        self.sign = 1 if self.direction == "max" else -1
        self.evaluation: Evaluation | None = None
        self.weights: dict[str, Tensor] | None = None
        self.baseline: dict[str, float] | None = None  # Step 0's metrics are emptied if they are of other data.
        self.baseline_intervals: dict[str, list[float]] = {}
        self.baseline_samples: list[dict[str, Any]] = []
        self.in_doubt = False  # `evaluation` may be of other data than the job has.
        self.is_stale = False  # It is known to be.
        self.spill_folder: Path | None = None  # A CPU keeps its copy of the weights there, to leave memory to training.
        self._evaluations_since = 0

    @property
    def out_of_patience(self) -> bool:
        return self._evaluations_since >= (self._config.patience or math.inf)

    @property
    def chosen(self) -> Evaluation | None:
        """The evaluation of the weights to export, or None if those are the current ones."""
        return self.evaluation if is_chosen(self.state_dict()) else None

    @property
    def chosen_weights(self) -> dict[str, Tensor] | None:
        """The weights to export, or None if those are the current ones."""
        return self.weights if self.chosen else None

    def check(self, evaluation: Evaluation) -> None:
        """Refuse a `best_metric` that the evaluation does not give."""
        if self.metric and self.metric not in evaluation.metrics:
            raise UsageError(
                f"best_metric names {self.metric}, but the evaluation gives: {', '.join(evaluation.metrics)}."
            )

    def offer(self, evaluation: Evaluation) -> None:
        """Keep the current (averaged) weights if `evaluation`, which is theirs, is the best so far.

        Where the untrained weights compete, the lower loss breaks a tie. Only a better metric renews the patience.
        """
        rank = self._rank(evaluation)
        to_beat = self._rank(self.evaluation) if self.evaluation else (-math.inf, math.inf)
        self._evaluations_since = 0 if rank[0] > to_beat[0] else self._evaluations_since + 1
        if rank > to_beat and rank[0] > -math.inf:
            self.weights = None  # Two copies must never be held.
            self.weights = self._copy()
            self.evaluation = evaluation

    def set_baseline(self, evaluation: Evaluation) -> None:
        """Keep what the run's results will be compared with."""
        self.baseline = evaluation.metrics
        self.baseline_intervals = evaluation.intervals
        self.baseline_samples = evaluation.tables.get(SAMPLES, [])

    def extend(self) -> None:
        """Take in the parameters that have just been unfrozen, while they are still those that scored best."""
        if self.weights:
            self.weights = self._copy() | self.weights

    def doubt(self, *, changed: bool) -> None:
        """Note that the evaluation data has `changed`, or may have. Patience with other data does not count."""
        self.in_doubt = self.evaluation is not None
        if changed and self.baseline:
            self.set_baseline(Evaluation(0, {}, {}, {}))
        if changed and self.in_doubt:
            self.is_stale = True
            self._evaluations_since = 0
            logger.warning("The evaluation data has changed, so the best weights so far will be scored again.")

    def outdate(self) -> None:
        """Have the best weights scored again, since a changed field of the recipe may change their score."""
        self.in_doubt = self.is_stale = self.evaluation is not None

    def rescore(self, evaluation: Evaluation) -> None:
        """Replace the best weights' evaluation by one on this job's data."""
        self.evaluation = evaluation
        self.in_doubt = False
        self.is_stale = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.weights,
            "run/best": self.evaluation and self.evaluation[:3],
            "run/best_intervals": self.evaluation and self.evaluation.intervals,
            "run/baseline": self.baseline,
            "run/baseline_intervals": self.baseline_intervals,
            "run/baseline_samples": self.baseline_samples,
            "run/evaluations_since_best": self._evaluations_since,
            "run/best_is_stale": self.is_stale,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.evaluation = None
        self.weights = None
        self._evaluations_since = 0
        self.in_doubt = self.is_stale = False
        self.baseline = saved["run/baseline"]
        self.baseline_intervals = saved["run/baseline_intervals"]
        self.baseline_samples = saved["run/baseline_samples"]
        if saved["best"] and saved["settings"]["best_metric"] == self._config.best_metric:
            room = self._copy()
            self.weights = {name: refilled(room.get(name), value) for name, value in saved["best"].items()}
            self.in_doubt = self.is_stale = saved["run/best_is_stale"]
            step, metrics, tables = saved["run/best"]
            self.evaluation = Evaluation(step, metrics, tables, saved["run/best_intervals"])
            self._evaluations_since = saved["run/evaluations_since_best"]

    def _rank(self, evaluation: Evaluation) -> tuple[float, float]:
        """Return a pair that is greater for better weights."""
        score = self.sign * evaluation.metrics[self.metric]
        loss = evaluation.metrics.get("eval/loss", 0.0) if self._config.eval_at_start else 0.0
        return -math.inf if math.isnan(score) else score, -math.inf if math.isnan(loss) else -loss

    def _copy(self) -> dict[str, Tensor]:
        """Return a copy of the current (averaged) weights, on the CPU or, for a large model there, in a file."""
        tensors = self._current.saved()
        sources = {name: self._ema.averages.get(name, tensor).detach() for name, tensor in tensors.items()}
        is_large = sum(tensor.nbytes for tensor in self._current.parameters.values()) >= _SPILLED_FROM
        if not (self.spill_folder and is_large and all(tensor.is_cpu for tensor in tensors.values())):
            return {name: source.to("cpu", tensors[name].dtype, copy=True) for name, source in sources.items()}
        spill = Spill(self.spill_folder)
        for name, source in sources.items():
            spill.add(name, local(source).to(tensors[name].dtype))
        return {name: with_local(tensors[name], part) for name, part in spill.tensors().items()}


def is_chosen(entries: Mapping[str, Any]) -> bool:
    """Return whether a run's best weights are the ones to use, given its checkpoint's entries.

    Those of step 0 are chosen only once trained weights have been scored, and have lost.
    """
    best = entries["run/best"]
    return best is not None and (best[0] > 0 or entries["run/evaluations_since_best"] > 0)
