"""The start of a job: take the folder, build the recipe, find where the run stands, and set everything up."""

import os
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from acctrain.core.recipe import Recipe, Script
from acctrain.core.state import RunState
from acctrain.errors import Refusal, UsageError
from acctrain.folder.atomic import write_text
from acctrain.folder.result import Result, write_result
from acctrain.folder.run import START_AFRESH, RunFolder, checkpoint_step
from acctrain.lifecycle.run import Run
from acctrain.monitoring.console import say
from acctrain.monitoring.monitor import Monitor, Silent
from acctrain.monitoring.trackers import check_trackers
from acctrain.runtime.team import Team
from acctrain.saving.checkpoint import Checkpointer
from acctrain.saving.identity import changed, mention_changes
from acctrain.saving.restore import load_checkpoint, read_settings
from acctrain.settings.config import TrainConfig, resolve
from acctrain.settings.recipes import run_settings
from acctrain.training.building import build
from acctrain.training.evaluation import Evaluator
from acctrain.training.feeds import Feed, make_feed
from acctrain.training.hogwild import HogwildEngine, check_hogwild
from acctrain.training.learner import Learner
from acctrain.training.pacer import JobClock, Pacer
from acctrain.training.synchronous import SynchronousEngine


class Built(NamedTuple):
    """A learner that the trainer already has. One that has trained serves only if a checkpoint is loaded into it."""

    learner: Learner
    trained: bool


class NothingToDo(NamedTuple):
    """A job that ends without training: its run has finished, or a signal came during start-up."""

    result: Result
    learner: Learner | None
    state: RunState


def open_run(
    recipe: Recipe,
    given: TrainConfig,
    team: Team,
    folder: RunFolder,
    start: float | None,
    built: Built | None,
    resources: ExitStack,
) -> Run | NothingToDo:
    """Every process must call it."""
    config = resolve(given, recipe.defaults)
    clock = JobClock(start, config, is_main=team.is_main)
    _take_folder(folder, config, team, resources)
    last = team.on_main(folder.read_result)
    finished = last if last and last.status == "finished" else None
    if finished and isinstance(recipe, Script) and not given.output_dir:  # it may well be another script's
        raise Refusal(
            f"{folder.shown} holds a run that has already finished. To use it, name it as output_dir. {START_AFRESH}"
        )
    if finished and not team.on_main(folder.list_checkpoints):
        return NothingToDo(_already_finished(finished, folder, team), None, RunState(finished.step))
    checkpoint = find_checkpoint(folder, team)
    check_trackers(config.log_with or ())

    learner = built.learner if built and (checkpoint or not built.trained) else None
    learner = learner or build(recipe, given, team, deadline=time.monotonic() + clock.left())
    if learner is None:
        return _cut_short(last, checkpoint, clock, folder, team)
    if learner.config.hogwild.workers:
        check_hogwild(learner, team)
    settings = run_settings(recipe, learner.config, folder.path)
    state, place, earlier = RunState(), None, {}
    if checkpoint:
        (state, place), earlier = load_checkpoint(checkpoint, learner, training=True), folder.read_journal()
        mention_changes(read_settings(checkpoint), settings)
    feed = resources.enter_context(closing(make_feed(learner, team)))
    if not _open_feed(feed, place, clock, team):
        return _cut_short(last, checkpoint, clock, folder, team)
    pacer = Pacer(learner, feed.steps_per_epoch, state, clock, earlier)
    if finished and finished.step == state.step and team.on_main(lambda: pacer.is_finished() and folder.model.exists()):
        return NothingToDo(_already_finished(finished, folder, team), learner, state)

    monitor = Silent()
    if team.is_main:
        monitor = resources.enter_context(closing(Monitor(learner, state, pacer, team, folder, earlier, settings)))
        folder.result.unlink(missing_ok=True)  # should this job be killed, it would tell of the one before
        folder.discard_after(state.step)
        write_text(folder.config, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    engine: SynchronousEngine | HogwildEngine
    if learner.config.hogwild.workers:
        engine = HogwildEngine(learner, feed, pacer.plan, team, lambda: team.interrupts.request or folder.stop.exists())
    else:
        engine = SynchronousEngine(learner, feed, pacer.plan, team)
    resources.callback(engine.close)
    checkpointer = resources.enter_context(closing(Checkpointer(learner, feed, settings, folder, team)))
    return Run(
        team, folder, settings, learner, state, feed, pacer, engine, Evaluator(learner, team), checkpointer, monitor
    )


def find_checkpoint(folder: RunFolder, team: Team) -> Path | None:
    """The newest whole checkpoint, as the main process sees it. Every process must call it."""
    found = team.on_main(folder.newest_whole_checkpoint)
    return found and folder.checkpoints / found.name


def _take_folder(folder: RunFolder, config: TrainConfig, team: Team, resources: ExitStack) -> None:
    def claim() -> str:
        resources.enter_context(folder.claimed())
        return folder.lock.read_text()

    holder = team.on_main(claim)
    team.accelerator.wait_for_everyone()
    if strangers := [rank for rank, sees in enumerate(team.gather(_can_read(folder.lock, holder))) if not sees]:
        raise UsageError(
            f"The run folder {folder.shown} is not shared: the ranks {strangers} cannot see what rank 0 wrote "
            "there. Put output_dir on a file system that all the machines share."
        )
    # A job that its launcher or Slurm has restarted is meant to carry on.
    restarted = any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("TORCHELASTIC", "SLURM"))
    if team.share(not config.resume and not restarted):
        team.on_main(folder.set_aside)


def _can_read(path: Path, text: str) -> bool:
    for _ in range(30):  # a network file system may take a moment
        with suppress(OSError):
            if path.name in os.listdir(path.parent) and path.read_text() == text:
                return True
        time.sleep(0.1)
    return False


def _open_feed(feed: Feed, place: dict[str, Any] | None, clock: JobClock, team: Team) -> bool:
    """False if it was cut short. Finding its place in a stream can take as long as reading up to there did."""
    outcomes = team.gather(
        team.interrupts.attempt(lambda: not team.is_main or feed.open(place), seconds=clock.left(), grace=0.0)
    )
    if outcomes[0] is False:
        raise changed("training data")
    return all(outcomes)


def _already_finished(result: Result, folder: RunFolder, team: Team) -> Result:
    if team.is_main:
        say(
            f"This run has already finished, at step {result.step}, and nothing was changed. The model is in "
            f"{folder.shown / 'model'}. To train on, make the run longer. {START_AFRESH}"
        )
    return result


def _cut_short(
    last: Result | None, checkpoint: Path | None, clock: JobClock, folder: RunFolder, team: Team
) -> NothingToDo:
    """Start-up met a signal or the deadline. Nothing has changed, so there is nothing to save."""
    request = team.share(team.interrupts.request)
    if not request or request.stop_reason != "signal":
        raise clock.too_short()
    step = checkpoint_step(checkpoint) if checkpoint else 0
    result = Result(status="paused", stop_reason="signal", step=step, num_processes=team.size, message=request.message)
    if team.is_main:
        if not last or last.status == "failed":
            write_result(folder.result, result)
        say(f"Paused at step {step} on a signal ({request.message}), during start-up. Run the same command to resume.")
    return NothingToDo(result, None, RunState(step))
