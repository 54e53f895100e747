"""The first updates of a job that has no folder and no deadline, for the trial and the rehearsal."""

from collections.abc import Collection, Iterator
from time import monotonic

from acctrain.data.loaders import Loader
from acctrain.deadline.clock import Clock
from acctrain.deadline.decision import Decision, Plan
from acctrain.job.plan import make_scheduler
from acctrain.metrics import Update
from acctrain.update.non_finite import LossScaler
from acctrain.update.schedule import Schedule
from acctrain.update.state import TrainState
from acctrain.update.step import TrainStep


def plan_without_deadline(state: TrainState, loader: Loader) -> Plan:
    return make_scheduler(state, loader.steps_per_epoch, Clock(None, None, asks_slurm=False, exits=True), {}).plan


def first_updates(
    state: TrainState, loader: Loader, plan: Plan, most: int, chosen: Collection[str] = ()
) -> Iterator[tuple[Update, float]]:
    """Make at most `most` updates, and yield each with its seconds. Every rank must call it.

    `chosen` names the settings that the user gave.
    """
    progress = state.progress
    schedule = Schedule(state, plan.length, chosen)
    schedule.build()
    step = TrainStep(state, loader, plan, schedule, LossScaler(state.precision))
    most = int(min(most, max(plan.length, 1)))  # A scheduler may refuse to step beyond the run's end.
    while not progress.exhausted and progress.step < most:
        start = monotonic()
        update = step.train_step(progress.step, Decision("train"))
        assert update is not None
        loader.advance()  # A stream is read here.
        progress.count_step()
        progress.reach(*loader.position(progress.step))
        yield update, monotonic() - start
