"""The trainer. Its main process decides what comes next, and every process does it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn

from acctrain.core.callback import Callback
from acctrain.core.recipe import Recipe, Script
from acctrain.core.state import RunState
from acctrain.errors import UsageError
from acctrain.folder.result import Result
from acctrain.folder.run import RunFolder
from acctrain.lifecycle.closing import close_run, record_failure
from acctrain.lifecycle.opening import Built, NothingToDo, find_checkpoint, open_run
from acctrain.lifecycle.run import Run
from acctrain.monitoring.console import showing_warnings
from acctrain.runtime.connect import connect
from acctrain.runtime.failure import Failure
from acctrain.runtime.interrupts import Interrupts, Request
from acctrain.runtime.job import supervised
from acctrain.runtime.launcher import follow_launcher, job_start
from acctrain.runtime.team import Team
from acctrain.saving.export import export_model, merged_into
from acctrain.saving.restore import load_checkpoint
from acctrain.settings.config import TrainConfig, resolve
from acctrain.settings.recipes import output_dir
from acctrain.settings.units import parse_duration
from acctrain.training.building import build
from acctrain.training.evaluation import Evaluator
from acctrain.training.learner import Learner


class Trainer:
    """Trains a recipe. Every process makes one, and calls `fit`, `evaluate` and `save_model` alike."""

    def __init__(
        self,
        recipe: Recipe,
        config: TrainConfig | None = None,
        *,
        callbacks: Iterable[Callback] = (),
        accelerator: Accelerator | None = None,
    ) -> None:
        if not isinstance(recipe, Recipe):
            raise UsageError(f"Trainer takes an instance of a Recipe, not {recipe!r:.60}. See also Recipe.from_parts.")
        if not isinstance(config, TrainConfig | None):
            raise UsageError(f"Trainer takes its settings as a TrainConfig, not as a {type(config).__name__}.")
        follow_launcher()
        self._start = job_start()  # None in a notebook, where the job starts with `fit`
        self._recipe, self._given, self._callbacks = recipe, config or TrainConfig(), list(callbacks)
        self._config = resolve(self._given, recipe.defaults)
        self._team = Team(connect(accelerator))
        self._folder = RunFolder(output_dir(recipe, self._config))
        self._state = RunState()
        self._learner: Learner | None = None
        self._run: Run | None = None  # while `fit` trains

    @property
    def model(self) -> nn.Module:
        """The unwrapped model, with its latest weights. Before `fit`, asking builds it, so all must ask."""
        return self._built().model

    @property
    def step(self) -> int:
        """The number of updates so far, over all the run's jobs."""
        return self._state.step

    @property
    def accelerator(self) -> Accelerator:
        return self._team.accelerator

    def fit(self) -> Result:
        """Train until the run finishes or pauses. A failure is written to `result.json`, then raised."""
        with self._supervised() as resources:
            run = self._open(resources)
            if isinstance(run, NothingToDo):
                return run.result
            while True:
                decision, pace = run.decide()
                match decision.action:
                    case "train":
                        if not run.train(decision, pace):
                            return close_run(run, run.interruption())
                    case "save":
                        run.save(background=True)
                    case "evaluate":
                        run.evaluate(decision.seconds, scheduled=True)
                    case "drop evaluation":
                        run.drop_evaluation()
                    case "time evaluation":
                        run.time_evaluation(decision.seconds)
                    case "stop":
                        return close_run(run, decision.stop_reason)

    def evaluate(self) -> dict[str, float]:
        """Score the weights that `save_model` would write or, from a callback, the current (averaged) ones."""
        self.accelerator.wait_for_everyone()  # a process that calls this alone stops here, and is named as stuck
        learner = self._built()
        if not learner.eval_sets:
            raise UsageError("There is no evaluation data. Return Data(train, eval=...) from build_data.")
        evaluation = Evaluator(learner, self._team).run(self.step, best=self._run is None, grace=math.inf)
        assert evaluation is not None
        return evaluation.metrics

    def save_model(self, path: Path | str) -> None:
        """Export the best weights, else the averaged, else the current. Every process can read them on return."""
        self.accelerator.wait_for_everyone()
        export_model(self._built(), self._team, Path(path), merged_into)

    def request_stop(self, reason: str = "") -> None:
        """Pause the run within a step. Any one process may call it, from any thread."""
        self._team.interrupts.ask(Request("requested", str(reason) or None))

    def log(self, values: Mapping[str, Any]) -> None:
        """Add the main process's numbers to this step's line in `metrics.jsonl`, and to the trackers."""
        if self._run is None:
            raise UsageError("log() adds to the metrics of a run that is training. Call it from a callback.")
        self._run.monitor.log({name: float(value) for name, value in values.items() if name not in ("step", "elapsed")})

    @contextmanager
    def _supervised(self) -> Iterator[ExitStack]:
        def record(failure: Failure) -> None:
            record_failure(failure, self._run, self._folder, self._team.size)

        hang_timeout = parse_duration(self._config.hang_timeout)
        try:
            with showing_warnings(self._team.rank), supervised(self._team, hang_timeout, record) as resources:
                yield resources
        finally:
            self._run, self._start, self._team.interrupts = None, None, Interrupts()

    def _open(self, resources: ExitStack) -> Run | NothingToDo:
        built = Built(self._learner, trained=self.step > 0) if self._learner else None
        with self._team.patient():
            run = open_run(self._recipe, self._given, self._team, self._folder, self._start, built, resources)
        self._learner, self._state = run.learner, run.state
        if isinstance(run, Run):
            self._run, run.notify = run, self._notify if self._callbacks else None
        return run

    def _built(self) -> Learner:
        """The learner. Without a `fit`, it holds the folder's newest checkpoint, if there is one."""
        if self._learner is None:
            with showing_warnings(self._team.rank):
                learner = build(self._recipe, self._given, self._team)
                assert learner is not None
                # A script's own model is not to be overwritten from a folder that the script never named.
                named = self._given.output_dir or not isinstance(self._recipe, Script)
                if named and self._config.resume and (checkpoint := find_checkpoint(self._folder, self._team)):
                    self._state, _ = load_checkpoint(checkpoint, learner, training=False)
            self._learner = learner
        return self._learner

    def _notify(self, event: str, value: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(self, dict(value) if isinstance(value, dict) else value)
