"""Train with Hogwild: forked workers update one model in shared memory, without waiting for each other.

The workers run in rounds. Between two, all stand still between updates, and the trainer logs, evaluates and saves.
"""

import faulthandler
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch import Tensor, optim

from acctrain.config.settings import TrainConfig
from acctrain.config.units import counted, format_duration, parse_duration
from acctrain.deadline.costs import SIGNAL_GRACE
from acctrain.deadline.decision import Decision
from acctrain.deadline.interrupts import NUDGE, deaf_children
from acctrain.errors import RunFailed, UsageError
from acctrain.launching.cpu import die_with_parent
from acctrain.launching.fork import own_read_positions
from acctrain.metrics import Totals, Update
from acctrain.parallel.attributes import Changes
from acctrain.parallel.group import ProcessGroup
from acctrain.parallel.shared_weights import GuardedWeights, SharedTensors, share_memory, unshare
from acctrain.parallel.single import Single
from acctrain.parallel.strategy import Step, Workload

_OPTIMIZERS = (optim.SGD, optim.RMSprop, optim.Adam, optim.AdamW)
_ROUND_SECONDS = 0.2
_ROUND_UPDATES = 10  # the fewest for each worker; pausing more often would make slow workers march in step
_NEXT, _UNTIL, _APPLIED = range(3)  # shared counters: the next step to take, the first not to take, updates made


class Hogwild(Single):
    """This strategy forks workers that update shared weights, while this process directs their rounds."""

    def __init__(self, config: TrainConfig, group: ProcessGroup) -> None:
        super().__init__(config, group)
        self.concurrent_updates = config.hogwild.workers
        self.steps_here = False
        self.weights_stand_still = config.hogwild.workers == 1
        self._counters = memoryview(mmap.mmap(-1, 24)).cast("q")
        self._counter_lock: Any = nullcontext()
        self._lock: Any = nullcontext()
        self._guarded: GuardedWeights | None = None
        self._workers: dict[Connection, Any] = {}
        self._shared: list[Tensor] = []

    def check(self, workload: Workload) -> None:
        device = self.group.device
        unknown = [type(optimizer).__name__ for optimizer in workload.optimizers if type(optimizer) not in _OPTIMIZERS]
        obstacles = {
            "several launched processes. Launch one; it starts the workers itself": self.group.size > 1,
            f"the device {device}. Set ACCELERATE_USE_CPU=true": device.type != "cpu",
            "an iterable dataset. Use a map-style one": workload.streams,
            "loader_workers. Set it to 0; each worker loads its own batches": self.config.loader_workers > 0,
            "fp16. Use bf16 or fp32": workload.precision == "fp16",
            "a recipe that has state to checkpoint: each worker would change its own copy": workload.recipe_state(),
            f"the optimizer {' or '.join(unknown)}. Use SGD, RMSprop, Adam or AdamW": unknown,
            "optimizers that take turns: the workers' turns would come in any order": workload.takes_turns,
            "a torch scheduler. Let build_schedule return a function of progress": workload.has_lr_scheduler,
        }
        for obstacle, present in obstacles.items():
            if present:
                raise UsageError(f"hogwild.workers cannot be used with {obstacle}.")

    def start(self, workload: Workload, step: Step, wants_pause: Callable[[], Any]) -> None:
        self._workload = workload
        self._train_step = step
        self._wants_pause = wants_pause
        self._updates_made = 0
        self._fork_workers()

    def _fork_workers(self) -> None:
        workload = self._workload
        self._forked_with = self._inherited_settings()
        self._shared = share_memory([*self._weights.saved().values(), *workload.averages()], workload.optimizers)
        self._tensors = SharedTensors(self._weights)
        self._attributes = workload.attributes
        # A fork needs no pickling, so it serves notebooks and scripts without a main guard alike.
        context = multiprocessing.get_context("fork")
        self._counter_lock = context.Lock()
        self._lock = context.Lock() if self.config.hogwild.lock else nullcontext()
        for number in range(self.concurrent_updates):
            ours, theirs = context.Pipe()
            worker = context.Process(target=self._serve, args=(theirs,), name=f"Hogwild worker {number}", daemon=True)
            with deaf_children(), theirs:
                worker.start()
            self._workers[ours] = worker

    def train(self, first: int, decision: Decision) -> list[Update]:
        """Run one round, and return its updates in the order of their steps."""
        if self._inherited_settings() != self._forked_with:
            self.close()
            self._fork_workers()
        counters = self._counters
        workers = len(self._workers)
        # Early rounds are short, so that callbacks see a short run before its end.
        most = max(workers, self._updates_made // 4)
        self._tensors.publish_parameters()  # an evaluation or a callback may have replaced some
        self._tensors.publish_buffers()
        counters[_NEXT] = counters[_APPLIED] = applied = first
        counters[_UNTIL] = int(min(decision.until_step, first + most))
        orders = first, decision._replace(budget_per_step=decision.budget_per_step / workers)
        for connection in self._workers:
            self._communicate(connection, lambda connection: connection.send(orders))

        updates: dict[int, Update] = {}
        running = set(self._workers)
        start = time.monotonic()
        heard = start
        while running:
            for ready in wait(running, timeout=0.05):
                made, own_state = self._communicate(ready, Connection.recv)
                if made and max(made) > max(updates, default=-1):
                    self._adopt(*pickle.loads(own_state))
                updates |= made
                running.remove(ready)  # type: ignore[arg-type]
            now = time.monotonic()
            long_enough = now - start > _ROUND_SECONDS and counters[_NEXT] - first >= _ROUND_UPDATES * workers
            out_of_time = now - start > decision.spare_seconds
            if counters[_NEXT] > first and (long_enough or out_of_time or self._wants_pause()):
                counters[_UNTIL] = 0
            if now - start > decision.seconds or self.group.interrupts.past_grace(SIGNAL_GRACE):
                counters[_UNTIL] = 0
                for connection in running:
                    os.kill(self._workers[connection].pid, NUDGE)
            if counters[_APPLIED] != applied:
                applied = counters[_APPLIED]
                heard = now
            elif running and now - heard > parse_duration(self.config.hang_timeout):
                raise self._hang(running, now - heard)
            self.group.heartbeat.beat()
        self._updates_made += len(updates)
        return [updates[step] for step in sorted(updates)]

    def close(self) -> None:
        for connection, worker in self._workers.items():
            worker.kill()  # It holds no state of its own.
            worker.join()
            connection.close()
        unshare(self._shared)
        self._workers = {}
        self._shared = []

    def describe(self) -> str:
        lock = "with" if self.config.hogwild.lock else "without"
        return f"{counted(self.concurrent_updates, 'Hogwild worker')}, {lock} the lock"

    def _inherited_settings(self) -> list[Any]:
        """Return the settings that a callback may change, and that only a newly forked worker would see."""
        groups = [group for optimizer in self._workload.optimizers for group in optimizer.param_groups]
        return [
            [parameter.requires_grad for parameter in self._weights.parameters.values()],
            [module.training for module in self._weights.modules.values()],
            [repr(group | {"params": len(group["params"])}) for group in groups],
        ]

    def _adopt(self, buffers: dict[str, Tensor], attributes: Changes) -> None:
        """Take over, from the worker with the latest update, the state that shared memory cannot hold."""
        for name, buffer in buffers.items():
            self._weights.set_buffer(name, buffer)
        self._attributes.apply(attributes)

    def _communicate(self, connection: Any, exchange: Callable[[Connection], Any]) -> Any:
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
            os.kill(worker.pid, signal.SIGQUIT)
            time.sleep(0.1)  # for it to print its stack
        names = " and ".join(sorted(worker.name for worker in stuck))
        return RunFailed(
            f"{names} made no update for {format_duration(seconds)}. If that is normal, raise hang_timeout.", "hang"
        )

    # What follows runs in the workers.

    def _serve(self, connection: Connection) -> None:
        die_with_parent()
        own_read_positions()
        self.group.interrupts.give_up_on_nudge()
        torch.set_num_threads(1)  # more would hang in a fork, and the other workers need the cores
        faulthandler.register(signal.SIGQUIT, sys.__stderr__ or 2, all_threads=False)
        self._guarded = GuardedWeights(self._weights, self._lock) if self.config.hogwild.lock else None
        try:
            while True:
                first, decision = connection.recv()
                updates = {}
                while (step := self._take_step()) is not None:
                    used = min(decision.budget_used + (step - first) * decision.budget_per_step, 1.0)
                    self._updates += 1
                    if update := self._train_step(step, decision._replace(budget_used=used)):
                        updates[step] = update
                # Pickled by value: a connection would move each tensor into shared memory of its own.
                own_state = pickle.dumps((self._tensors.unshared_buffers(), self._attributes.changes()))
                connection.send((updates, own_state))
        except (UsageError, RunFailed) as error:
            connection.send(error)
        except Exception:
            connection.send(
                RunFailed(f"{multiprocessing.current_process().name} failed:\n{traceback.format_exc().strip()}")
            )

    def _take_step(self) -> int | None:
        with self._counter_lock:
            step = self._counters[_NEXT]
            if step >= self._counters[_UNTIL]:
                return None
            self._counters[_NEXT] += 1
        return step

    @contextmanager
    def reading_weights(self) -> Iterator[None]:
        with self._guarded.private_copy(check=self._is_checking) if self._guarded else nullcontext():
            self._read_at = self._counters[_APPLIED]
            yield
        self._tensors.publish_parameters()

    @contextmanager
    def writing_weights(self, totals: Totals) -> Iterator[None]:
        with self._lock:
            yield
            self._tensors.publish_buffers()  # not earlier, since a non-finite update rolls them back
            with self._counter_lock:
                totals["staleness"] = self._counters[_APPLIED] - self._read_at, 1
                self._counters[_APPLIED] += 1
