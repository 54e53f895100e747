"""This module tells a candidate's own failure, for which it is dropped, from one that ends the job."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from acctrain.checkpoint.catalog import NoWholeCheckpoint
from acctrain.errors import PeerLost, Refusal, RunFailed, UsageError, first_line
from acctrain.folder.result import Result
from acctrain.folder.sweep import Sweep, Trial
from acctrain.job.rescue import all_hold
from acctrain.launching.heartbeat import PEER_LOST
from acctrain.launching.reporting import in_place_of
from acctrain.monitor.sweep import label_of
from acctrain.parallel.group import ProcessGroup
from acctrain.update.memory import is_out_of_memory

T = TypeVar("T")

DIVERGED = "diverged"
OUT_OF_MEMORY = "ran out of memory"
OUT_OF_TIME = "could not be scored in time"
NO_CHECKPOINT = "has lost its checkpoint"


def surviving(fit: Callable[[], T], sweep: Sweep, trial: Trial, group: ProcessGroup) -> T | str:
    """Return what `fit` does, or why the trial is to be dropped. Every rank must call it."""
    store = group.new_store()
    try:
        return fit()
    except Exception as error:
        why = _fault_of(error, sweep, trial)
        if not why:
            raise
        # Memory runs out in the middle of collectives, so only new processes can go on after that.
        if group.size > 1 and (why == OUT_OF_MEMORY or not all_hold(0, store, group)):
            lost = PeerLost(f"The sweep has to start its processes again, since {label_of(trial)} {why}.")
            lost.add_note("The same command goes on without that trial.")
            raise in_place_of(error, lost) from None
        return why
    finally:
        gc.collect()  # A job's parts refer to each other, and the next trial needs their memory.
        if group.device.type == "cuda":
            torch.cuda.empty_cache()


def _fault_of(error: Exception, sweep: Sweep, trial: Trial) -> str | None:
    if sweep.winner and len(sweep.ranking()) == 1:
        return None
    if isinstance(error, RunFailed) and error.reason == "non_finite":
        return DIVERGED
    if sweep.winner:  # It has fitted the memory of some machine, and has hours of training to lose.
        return None
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    if isinstance(error, NoWholeCheckpoint):
        return NO_CHECKPOINT
    # What has worked for another candidate, and is refused for this one, lies in this one's settings.
    is_refused = isinstance(error, UsageError) and not isinstance(error, Refusal)
    if is_refused and not trial.scores and any(other.scores for other in sweep.trials):
        return f"could not be trained ({first_line(error)})"
    return None


def failure_in(result: Result | None) -> str | None:
    """Return what an earlier job's result says against its candidate, or None if any would have failed alike."""
    if not result or result.status != "failed":
        return None
    if result.stop_reason == "non_finite":
        return DIVERGED
    message = result.message or ""
    return OUT_OF_MEMORY if message.startswith("MemoryError") or is_out_of_memory(RuntimeError(message)) else None


def has_lost_a_process(result: Result | None) -> bool:
    return not result or (result.message or "").startswith(PEER_LOST)
