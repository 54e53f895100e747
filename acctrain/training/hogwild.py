"""The asynchronous engine: forked workers update one model in shared memory, each on its own clock.

The workers run in stretches. Between two, all stand still between updates, and the trainer logs, evaluates and saves.
"""

import faulthandler
import mmap
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch import optim

from acctrain.core.data import is_stream
from acctrain.core.state import RunState
from acctrain.core.stopping import Decision, Plan
from acctrain.errors import RunFailed, UsageError
from acctrain.runtime.cpu import die_with_parent
from acctrain.runtime.interrupts import deaf_children
from acctrain.runtime.team import Team
from acctrain.settings.units import format_duration, parse_duration
from acctrain.training.feeds import Feed
from acctrain.training.gradients import Gradients
from acctrain.training.learner import Learner
from acctrain.training.shared_memory import GuardedWeights, share_learner, unshare
from acctrain.training.update import Pace, Update, Updater

_OPTIMIZERS = (optim.SGD, optim.RMSprop, optim.Adam, optim.AdamW)
_STRETCH_SECONDS = 0.2
_STRETCH_UPDATES = 10  # for each worker, at the least; pausing more often would make slow workers march in step
_NEXT, _UNTIL, _APPLIED = range(3)  # shared counters: the next step to take, the first not to take, updates made


def check_hogwild(learner: Learner, team: Team) -> None:
    config, train, optimizer = learner.config, learner.data.train, type(learner.optimizer)
    obstacles = {
        "several launched processes. Launch one; it starts the workers itself": team.size > 1,
        f"the device {team.device}. Launch with --cpu": team.device.type != "cpu",
        "an iterable dataset. Use a map-style one": train is not None and is_stream(train),
        "loader_workers. Set it to 0; each worker loads its own batches": config.loader_workers > 0,
        "fp16. Use bf16 or fp32": learner.precision == "fp16",
        "a recipe that has state to checkpoint: each worker would change its own copy": bool(
            learner.recipe.state_dict()
        ),
        f"the optimizer {optimizer.__name__}. Use SGD, RMSprop, Adam or AdamW": optimizer not in _OPTIMIZERS,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise UsageError(f"hogwild.workers cannot be used with {obstacle}.")


class HogwildEngine:
    def __init__(self, learner: Learner, feed: Feed, plan: Plan, team: Team, wants_pause: Callable[[], Any]) -> None:
        self._learner, self._feed, self._plan, self._team, self._wants_pause = learner, feed, plan, team, wants_pause
        self._shared = share_learner(learner)
        self._counters = memoryview(mmap.mmap(-1, 24)).cast("q")
        # A fork needs no pickling, so it serves notebooks and scripts without a main guard alike.
        context = multiprocessing.get_context("fork")
        self._counting = context.Lock()
        self._lock = context.Lock() if learner.config.hogwild.lock else None
        self._workers: dict[Connection, Any] = {}
        for number in range(learner.config.hogwild.workers):
            ours, theirs = context.Pipe()
            self._workers[ours] = context.Process(
                target=self._serve, args=(theirs,), name=f"Hogwild worker {number}", daemon=True
            )
            with deaf_children(), theirs:
                self._workers[ours].start()

    def advance(self, state: RunState, decision: Decision, pace: Pace) -> list[Update]:
        """Run one stretch, and return its updates in the order of their steps."""
        counters, workers = self._counters, len(self._workers)
        least = _STRETCH_UPDATES * workers
        # Early stretches are short, so that callbacks see a short run before it is over.
        most = max(workers, (state.step - self._plan.first_step) // 4)
        counters[_NEXT] = counters[_APPLIED] = applied = state.step
        counters[_UNTIL] = int(min(decision.until_step, state.step + most))
        for connection in self._workers:
            self._talk(
                connection,
                lambda connection: connection.send((state.step, pace._replace(per_step=pace.per_step / workers))),
            )

        updates: dict[int, Update] = {}
        running, start = set(self._workers), time.monotonic()
        heard = start
        while running:
            for ready in wait(running, timeout=0.05):
                updates |= self._talk(ready, Connection.recv)
                running.remove(ready)  # type: ignore[arg-type]
            now = time.monotonic()
            long_enough = now - start > _STRETCH_SECONDS and counters[_NEXT] - state.step >= least
            if counters[_NEXT] > state.step and (
                long_enough or now - start > decision.spare_seconds or self._wants_pause()
            ):
                counters[_UNTIL] = 0
            if counters[_APPLIED] != applied:
                applied, heard = counters[_APPLIED], now
            elif running and now - heard > parse_duration(self._learner.config.hang_timeout):
                raise self._hang(running, now - heard)
            self._team.pulse += 1
        return [updates[step] for step in sorted(updates)]

    def close(self) -> None:
        for connection, worker in self._workers.items():
            worker.kill()  # it holds nothing of its own
            worker.join()
            connection.close()
        unshare(self._shared)

    def _talk(self, connection: Any, exchange: Callable[[Connection], Any]) -> Any:
        worker = self._workers[connection]
        try:
            answer = exchange(connection)
        except (EOFError, OSError):
            worker.join(5)
            code = worker.exitcode or 0
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with the code {code}"
            raise RunFailed(f"{worker.name} {cause}. The same command resumes from the last checkpoint.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _hang(self, running: set[Connection], seconds: float) -> RunFailed:
        stuck = [self._workers[connection] for connection in running]
        for worker in stuck:
            os.kill(worker.pid, signal.SIGUSR2)
            time.sleep(0.1)  # for it to print its stack
        names = " and ".join(sorted(worker.name for worker in stuck))
        return RunFailed(
            f"{names} made no update for {format_duration(seconds)}. If that is normal, raise hang_timeout.", "hang"
        )

    # What follows runs in the workers.

    def _serve(self, connection: Connection) -> None:
        die_with_parent()
        torch.set_num_threads(1)  # more would hang in a fork, and the other workers need the cores
        faulthandler.register(signal.SIGUSR2, sys.__stderr__ or 2, all_threads=False)
        updater = Updater(self._learner, self._plan, Gradients(self._learner))
        guarded = GuardedWeights(self._learner, self._lock) if self._lock else None
        try:
            while True:
                first, pace = connection.recv()
                updates = {}
                while (step := self._take_step()) is not None:
                    used = min(pace.used + (step - first) * pace.per_step, 1.0)
                    updates[step] = self._update(step, Pace(used, pace.per_step), updater, guarded)
                connection.send(updates)
        except (UsageError, RunFailed) as error:
            connection.send(error)
        except Exception:
            connection.send(
                RunFailed(f"{multiprocessing.current_process().name} failed:\n{traceback.format_exc().strip()}")
            )

    def _take_step(self) -> int | None:
        with self._counting:
            if (step := self._counters[_NEXT]) >= self._counters[_UNTIL]:
                return None
            self._counters[_NEXT] += 1
        return step

    def _update(self, step: int, pace: Pace, updater: Updater, guarded: GuardedWeights | None) -> Update:
        with guarded.private_copy() if guarded else nullcontext():
            read_at = self._counters[_APPLIED]
            updater.begin()
            share = self._feed.share(step)
            totals = updater.accumulate(share)
        squared_norm = updater.gradients.reduce()
        with self._lock or nullcontext():
            update = updater.apply(step, pace, totals, share.examples, squared_norm)
            with self._counting:
                totals["staleness"] = self._counters[_APPLIED] - read_at, 1
                self._counters[_APPLIED] += 1
        return update
