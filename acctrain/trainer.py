"""The trainer. Rank 0 decides what comes next, and every rank does it."""

import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from accelerate import Accelerator
from accelerate.state import is_initialized
from torch import Tensor, nn
from torch.distributed import Store

from acctrain.bucket.folder import job_folder, view_folder
from acctrain.callback import Callback
from acctrain.checkpoint.catalog import Catalog
from acctrain.config.recipes import output_dir, recipe_name, recipe_reference
from acctrain.config.settings import TrainConfig, resolve
from acctrain.config.units import parse_duration
from acctrain.config.url import local_path
from acctrain.deadline.clock import Clock
from acctrain.deadline.decision import Decision
from acctrain.deadline.interrupts import Request, pass_on_sigusr2
from acctrain.errors import PeerLost, UsageError
from acctrain.export.model import export_model
from acctrain.folder.provenance import note_own_run
from acctrain.folder.replacing import merged_into
from acctrain.folder.result import Result
from acctrain.job.building import build
from acctrain.job.callbacks import Callbacks
from acctrain.job.closing import close_job
from acctrain.job.job import Job
from acctrain.job.opening import NothingToDo, Opening
from acctrain.job.plan import make_clock
from acctrain.job.rescue import wind_up
from acctrain.job.state import load_for_use, read_newest
from acctrain.launching.cluster import LAUNCHER, adopt_cluster_ranks, refuse_different_runs
from acctrain.launching.elastic import run_on_processes
from acctrain.launching.failure import Failure
from acctrain.launching.launcher import follow_launcher, job_start
from acctrain.launching.rounds import can_go_on_without_a_machine
from acctrain.launching.supervision import supervised
from acctrain.metrics import Evaluation
from acctrain.monitor.console import say_table, showing_warnings
from acctrain.monitor.summary import summarize_job
from acctrain.parallel.connect import connect
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import Recipe, Script
from acctrain.redaction import remember_secrets
from acctrain.update.evaluation import Evaluator
from acctrain.update.state import TrainState
from acctrain.weights import own_tensors, set_own_tensors

logger = logging.getLogger(__name__)

TRAINED: WeakSet[nn.Module] = WeakSet()  # A script may hand one model to several trainers.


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
        remember_secrets(recipe)
        self._start = job_start()  # None in a notebook, where the job starts with `fit`
        self._recipe = recipe
        self._given = config or TrainConfig()
        self._callbacks = list(callbacks)
        self._config = resolve(self._given, recipe.defaults)
        if not is_initialized():
            adopt_cluster_ranks()
        self._group = ProcessGroup(connect(accelerator))
        self._folder = job_folder(output_dir(recipe, self._config), trusted=bool(self._config.trust_checkpoint))
        if LAUNCHER in os.environ:
            refuse_different_runs(self._group.all_gather(str(self._folder.shown)))
        self._last_step = 0  # It is the step of a job that ended before it had built anything.
        self._state: TrainState | None = None
        self._job: Job | None = None  # It exists while `fit` trains.

    @property
    def model(self) -> nn.Module:
        """The unwrapped model, with its latest weights. Before `fit`, asking builds it, so all must ask."""
        return self._built().model

    @property
    def step(self) -> int:
        """The number of updates so far, over all the run's jobs."""
        return self._state.progress.step if self._state else self._last_step

    @property
    def accelerator(self) -> Accelerator:
        """The Accelerator that this trainer uses."""
        return self._group.accelerator

    def fit(self) -> Result:
        """Train until the run finishes or pauses. A failure is written to `result.json`, then raised."""
        with self._supervised() as resources:
            job = self._open(resources)
            if isinstance(job, NothingToDo):
                return job.result
            while True:
                decision = self._decide(job)
                match decision.action:
                    case "train":
                        if not job.train(decision):
                            return self._close(job, job.interruption(decision.stop_reason))
                    case "save":
                        job.save(background=True)
                    case "evaluate":
                        job.evaluate(decision.seconds, scheduled=True)
                    case "drop evaluation":
                        job.drop_evaluation()
                    case "time evaluation":
                        job.time_evaluation(decision.seconds)
                    case "stop":
                        return self._close(job, decision.stop_reason)

    def evaluate(self) -> dict[str, float]:
        """Score the weights that `save_model` would write or, from a callback, the current (averaged) ones."""
        return self._evaluation().metrics

    def save_model(self, path: Path | str, *, overwrite: bool = False) -> None:
        """Export the best weights, else the averaged, else the current. Every process can read them on return.

        It replaces an earlier export in `path`. Replacing your own files, another run's `model/`, or a trained model by
        weights that have had no training, takes `overwrite`.
        """
        self._group.barrier()
        staging = partial(merged_into, run=self._folder, overwrite=overwrite, trained=self._is_trained())
        export_model(self._built(), local_path(path, "The path of save_model").expanduser(), staging)
        self._warn_if_untrained("exported")

    def request_stop(self, reason: str = "") -> None:
        """Pause the run within a step. Any one process may call it, from any thread."""
        self._group.interrupts.ask(Request("requested", str(reason) or None))

    def log(self, values: Mapping[str, Any]) -> None:
        """Add the main process's numbers to this step's line in `metrics.jsonl`, and to the trackers."""
        if self._job is None:
            raise UsageError("log() adds to the metrics of a run that is training. Call it from a callback.")
        numbers = {name: float(value) for name, value in values.items() if name not in ("step", "elapsed")}
        if self._group.is_main:
            self._job.monitor.log(numbers)

    @contextmanager
    def _supervised(self) -> Iterator[ExitStack]:
        """Watch over a job, rescue it if it fails, and yield the stack that closes its resources."""

        def failed(failure: Failure, reports: bool, store: Store) -> None:
            wind_up(failure, reports, store, self._job, self._folder, self._group)

        hang_timeout = parse_duration(self._config.hang_timeout)
        interrupts = self._group.interrupts
        try:
            with showing_warnings(self._group.rank), supervised(self._group, hang_timeout, failed) as resources:
                yield resources
            if interrupts.signalled and not interrupts.was_signalled_itself and can_go_on_without_a_machine():
                raise PeerLost("Another process has been told to stop. The launcher will now start the others again.")
        except Exception as error:
            error._acctrain_step = self.step  # type: ignore[attr-defined]
            raise
        finally:
            if self._state and self.step:
                TRAINED.add(self._state.model)
            if self._state:
                self._state.rollback.reset()
            self._job = self._start = None
            self._group.reset()

    def _open(self, resources: ExitStack) -> Job | NothingToDo:
        clock = self._make_clock()
        with self._group.heartbeat.untimed():
            opening = Opening(
                recipe=self._recipe,
                given=self._given,
                callbacks=Callbacks(self._callbacks, self),
                group=self._group,
                folder=self._folder,
                clock=clock,
                resources=resources,
            )
            job = opening.open_job(self._state)
        self._state = job.state
        if self._group.is_main and job.state:
            reference = recipe_reference(type(self._recipe), self._folder.path)
            note_own_run(self._folder, reference, self._recipe.named_code())
        if isinstance(job, NothingToDo):
            self._last_step = job.result.step
        else:
            self._job = job
            self._introduce(job)
        return job

    # A sweep's trainers override the next four methods.

    def _make_clock(self) -> Clock:
        return make_clock(self._start, self._config, self._group, self._folder.closing_seconds)

    def _introduce(self, job: Job) -> None:
        if self._group.is_main:
            title = f"Training {recipe_name(self._recipe)} in {self._folder.shown}"
            say_table(title, summarize_job(job.state, job.scheduler))

    def _decide(self, job: Job) -> Decision:
        return job.decide()

    def _close(self, job: Job, stop_reason: str) -> Result:
        return close_job(job, stop_reason)

    def _built(self) -> TrainState:
        """Return the built recipe. Without a `fit`, it holds the folder's newest checkpoint, if there is one."""
        if self._state is None:
            with showing_warnings(self._group.rank):
                # A script's own model is not to be overwritten from a folder that the script never named.
                named = self._given.output_dir or not isinstance(self._recipe, Script)
                saved = None
                folder = self._folder
                if named and self._config.resume:
                    if folder.is_remote and self._group.is_main:  # The working copy is only for who holds the lease.
                        folder = view_folder(folder.shown, trusted=folder.trusted)
                    saved = read_newest(Catalog(folder), self._group)
                state = build(self._recipe, self._given, self._group, saved)
                assert state is not None
                load_for_use(saved, state)
            self._state = state
        return self._state

    def _evaluation(self) -> Evaluation:
        self._group.barrier()
        state = self._built()
        if not state.eval_sets:
            raise UsageError("There is no evaluation data. Return Data(train, eval=...) from build_data.")
        self._warn_if_untrained("scored")
        evaluator = Evaluator(state, samples_answers=False)
        weights = None if self._job else state.best.chosen_weights
        evaluation = evaluator.run(self.step, weights=weights, grace=math.inf)
        assert evaluation is not None
        return evaluation

    def _is_trained(self) -> bool:
        return bool(self._built().progress.step or self._job or self.model in TRAINED)

    def _warn_if_untrained(self, use: str) -> None:
        if self._is_trained() or self._config.init_from:
            return
        with showing_warnings(self._group.rank):
            logger.warning(
                "The weights that are %s are as the model was built: this trainer has not trained them, and has "
                "loaded no checkpoint from %s. Unless a baseline is meant, check output_dir.",
                use,
                self._folder.shown,
            )


def train(recipe: Recipe, config: TrainConfig | None = None, callbacks: Iterable[Callback] = ()) -> Result:
    """Train in this process, which may be one of a launcher's. Hand this function to `notebook_launcher`."""
    return Trainer(recipe, config, callbacks=callbacks).fit()


def launch(
    recipe: Recipe, config: TrainConfig | None = None, *, processes: int, callbacks: Iterable[Callback] = ()
) -> Result:
    """Train on new processes of this machine. An interrupt pauses the run, and its result is returned as usual.

    A model that the recipe brought along from this process then holds the latest weights, as it would after `fit`.
    """
    sent: list[nn.Module] = []
    start = job_start() or time.monotonic()
    restarts = resolve(config or TrainConfig(), recipe.defaults).max_restarts if isinstance(recipe, Recipe) else 0
    arguments = recipe, config, list(callbacks), sent
    result, trained = run_on_processes(_train_copies, arguments, processes, start, restarts, sent)
    for number, tensors in trained.items():
        set_own_tensors(sent[number], tensors)
        TRAINED.add(sent[number])
    if (result.stop_reason, result.message) == ("signal", "SIGUSR2"):
        pass_on_sigusr2()
    return result


def _train_copies(
    recipe: Recipe, config: TrainConfig | None, callbacks: list[Callback], copies: list[nn.Module]
) -> tuple[Result, dict[int, dict[str, Tensor | None]]]:
    """Train in a launched process. Return the result, and the tensors of each module that it trained.

    `copies` are the modules that were sent here with the recipe.
    """
    trainer = Trainer(recipe, config, callbacks=callbacks)
    result = trainer.fit()
    trained = set(trainer.model.modules()) if trainer._state and trainer.step else ()
    return result, {number: own_tensors(module) for number, module in enumerate(copies) if module in trained}
