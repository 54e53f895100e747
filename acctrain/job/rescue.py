"""What a failed job leaves behind: a checkpoint of the last whole update, and a record of the failure.

The other ranks may be dead or stuck, so nothing here is a collective.
"""

import logging
import time
from contextlib import ExitStack, suppress

import torch.distributed as dist

from acctrain.checkpoint.catalog import Catalog
from acctrain.config.units import parse_duration
from acctrain.errors import RunFailed, UsageError
from acctrain.folder.layout import Limits, RunFolder
from acctrain.folder.result import Result
from acctrain.job.job import Job
from acctrain.launching.failure import Failure
from acctrain.monitor.console import say
from acctrain.parallel.group import ProcessGroup

logger = logging.getLogger(__name__)

_MEETING_SECONDS = 10.0


def wind_up(
    failure: Failure, reports: bool, store: dist.Store, job: Job | None, folder: RunFolder, group: ProcessGroup
) -> None:
    """Save the last whole update if that can be done, and record the failure. Each rank that lives calls it.

    `failure` is the job's first, and `reports` says that this rank tells of it.
    """
    with ExitStack() as stack:
        holds_folder = group.is_main
        if job and reports and failure.is_loss and not holds_folder:
            limits = Limits(job.scheduler.clock.left, hang_timeout=parse_duration(job.state.config.hang_timeout))
            with suppress(UsageError, RunFailed):  # Rank 0 may be alive, and hold the folder.
                stack.enter_context(folder.claimed(limits))
                holds_folder = True
        if job and failure.stop_reason not in ("non_finite", "drift"):
            try:
                _rescue(job, failure, store, holds_folder=holds_folder)
            except Exception as error:
                logger.warning("The last update could not be saved: %s", error, extra={"any_rank": True})
        if reports or holds_folder:
            try:
                _record(failure, job, folder, group.size)
            except RunFailed as error:
                say(f"warning: {error}")
            except OSError:  # A full disk must not hide the failure itself.
                pass


def _rescue(job: Job, failure: Failure, store: dist.Store, *, holds_folder: bool) -> None:
    step = job.progress.step
    is_sharded = job.state.strategy.checkpoint_writers > 1
    is_intact = job.group.collectives.abort()  # Reading the state would queue behind a collective that never ends.
    can_save = not failure.is_loss if is_sharded else holds_folder  # A lost rank takes its shard with it.
    if not can_save or not job.scheduler.progressed:
        return
    entries = job.last_whole_entries() if is_intact else None
    if is_sharded and not all_hold(step if entries else -1, store, job.group):
        return
    if entries and job.save_alone(entries) and holds_folder:
        say(f"Saved the last whole update, step {step}.")


def all_hold(step: int, store: dist.Store, group: ProcessGroup) -> bool:
    """Return whether every rank comes here in time, with the same update. A rank that has none gives the step -1."""
    keys = [f"rescue {rank}" for rank in range(group.size)]
    end = time.monotonic() + _MEETING_SECONDS
    store.set(keys[group.rank], str(step))
    while step >= 0 and time.monotonic() < end:
        if store.check(keys):
            return all(int(store.get(key)) == step for key in keys)
        time.sleep(0.05)
    return False


def _record(failure: Failure, job: Job | None, folder: RunFolder, processes: int) -> None:
    """Write the failure into `result.json`. A job that never got to train leaves a finished run as it is."""
    earlier = folder.read_result() if job is None else None
    if earlier and earlier.status == "finished":
        return
    result = Result(
        status="failed",
        stop_reason=failure.stop_reason,
        step=job.progress.step if job else max(Catalog(folder).names(), default=0),
        num_processes=processes,
        elapsed=folder.read_journal().get("elapsed", 0.0),
        message=failure.message,
        rank=failure.rank,
    )
    folder.record_failure(result)
