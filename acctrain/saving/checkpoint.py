"""Writing checkpoints: a snapshot in the training thread, then everything slow in the background."""

import copy
import json
import threading
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from acctrain.core.state import RunState
from acctrain.core.weights import checksum
from acctrain.errors import RunFailed
from acctrain.folder import atomic, manifest
from acctrain.folder.run import RunFolder
from acctrain.runtime.team import Team
from acctrain.saving.identity import identity
from acctrain.saving.tensors import Snapshots, map_tensors
from acctrain.training.feeds import Feed
from acctrain.training.learner import Learner

STATE = "state.json"


class Checkpointer:
    def __init__(self, learner: Learner, feed: Feed, settings: dict[str, Any], folder: RunFolder, team: Team) -> None:
        self._learner, self._feed, self._settings, self._folder, self._team = learner, feed, settings, folder, team
        self._writers = team.size if learner.sharded else 1
        self._store = team.new_store()
        self._snapshots = Snapshots()
        self._saves = 0
        self._thread: threading.Thread | None = None
        self._closed = False
        self._error: Exception | None = None
        self._committed: list[int] = []
        self.seconds = 0.0  # that the last checkpoint took

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def save(self, state: RunState, *, background: bool) -> None:
        """Every process must call it."""
        self.wait()
        start = time.monotonic()
        self._check_replicas()
        self._saves += 1
        if self._team.rank >= self._writers:
            return
        tree = self._snapshots.take(self._collect(), copied=background)
        summary = {"run": vars(state), "identity": identity(self._learner), "settings": self._settings}
        self._thread = threading.Thread(
            target=self._write, args=(state.step, tree, json.dumps(summary, default=str), start)
        )
        self._thread.start()
        if not background:
            self.wait()

    def warm_up(self) -> None:
        """Fault the snapshot's memory in while training goes on, so that the first save is as quick as later ones."""
        if self._team.rank < self._writers and self._thread is None:
            self._thread = threading.Thread(
                target=self._snapshots.take, args=[self._tensors()], kwargs={"copied": True}
            )
            self._thread.start()

    def wait(self) -> None:
        with self._team.patient():
            if self._thread:
                self._thread.join()
        self._raise_error()

    def take_committed(self) -> list[int]:
        """On the main process: the steps whose checkpoints have been committed since the last call."""
        self._raise_error()
        return [self._committed.pop(0) for _ in range(len(self._committed))]

    def close(self) -> None:
        """Let a checkpoint that is under way land, even when the run has failed, unless it lacks others' parts."""
        self._closed = True
        if self._thread:
            self._thread.join()

    def _raise_error(self) -> None:
        if self._error:
            raise self._error

    def _tensors(self) -> dict[str, Any]:
        learner = self._learner
        optimizer = learner.optimizer.state_dict()
        return {
            "model": learner.weights(),
            "optimizer": optimizer | {"state": {key: copy.copy(values) for key, values in optimizer["state"].items()}},
            "ema": learner.ema.averages if learner.ema else None,
            "best": learner.best,
        }

    def _collect(self) -> dict[str, Any]:
        learner, tree = self._learner, self._tensors()
        if self._team.is_main:
            extras = {key: value for key, value in learner.model.state_dict().items() if key.endswith("_extra_state")}
            tree |= {"model extras": extras, "initial groups": learner.initial_groups}
            tree |= {"recipe": learner.recipe.state_dict(), "feed": self._feed.state_dict()}
        return tree

    def _check_replicas(self) -> None:
        """Only gradients are ever exchanged, so an edit to one process's weights would last unnoticed."""
        weights = self._learner.weights() if self._team.size > self._writers else {}
        names = [name for name in weights if name in self._learner.parameters]
        main, *others = self._team.gather([checksum(weights[name]) for name in names])
        for rank, sums in enumerate(others, 1):
            for name, ours, theirs in zip(names, main, sums, strict=True):
                if ours != theirs:
                    raise RunFailed(
                        f"The parameter {name} differs between ranks 0 and {rank}, so no checkpoint was written. "
                        "Code that edits weights must make the same edit on every process.",
                        "drift",
                    )

    def _write(self, step: int, tree: dict[str, Any], summary: str, start: float) -> None:
        path = self._folder.checkpoint(step)
        try:
            if self._team.is_main:
                with atomic.new_folder(path) as staging:
                    files = self._write_part(staging, tree)
                    for rank in range(1, self._writers):
                        files |= self._await_part(rank)
                    (staging / STATE).write_text(summary, encoding="utf-8")
                    manifest.write_manifest(staging, files | {STATE: manifest.describe(staging / STATE)})
                self._folder.prune(self._learner.config.keep_checkpoints)
                self.seconds = time.monotonic() - start
                self._committed.append(step)
            else:
                atomic.staging(path).mkdir(parents=True, exist_ok=True)
                self._store.set(
                    f"{self._saves}/{self._team.rank}", json.dumps(self._write_part(atomic.staging(path), tree))
                )
        except Exception as error:
            self._error = _explained(error, path)
            if not self._team.is_main:
                self._store.set(f"{self._saves}/{self._team.rank}", json.dumps(str(self._error)))

    def _write_part(self, staging: Path, tree: dict[str, Any]) -> dict[str, Any]:
        for name, value in tree["model"].items():
            map_tensors(lambda tensor, name=name: _check_finite(name, tensor, name in self._learner.parameters), value)  # type: ignore[misc]
        map_tensors(lambda tensor: _check_finite("the optimizer's state", tensor, True), tree["optimizer"]["state"])
        path = staging / f"rank-{self._team.rank:05d}.pt"
        with path.open("wb") as file:
            torch.save(tree, file)
        atomic.sync(path)
        return {path.name: manifest.describe(path)}

    def _await_part(self, rank: int) -> dict[str, Any]:
        while not self._store.check([key := f"{self._saves}/{rank}"]):
            if self._closed:
                raise RunFailed(f"Rank {rank} did not write its part of the checkpoint.")
            time.sleep(0.02)
        if isinstance(part := json.loads(self._store.get(key)), str):
            raise RunFailed(part)
        return part


def _check_finite(name: str, tensor: Tensor, is_learned: bool) -> None:
    """A buffer may hold infinities on purpose, as a mask does."""
    if tensor.is_floating_point() and tensor.numel() and not tensor.is_sparse:
        extremes = torch.stack(tensor.aminmax())
        flawed = ~extremes.isfinite() if is_learned else extremes.isnan()
        if flawed.any():
            raise RunFailed(
                f"There are non-finite values in {name}, so no checkpoint was written. Try a lower lr.", "non_finite"
            )


def _explained(error: Exception, path: Path) -> Exception:
    # torch.save reports a failed write as an error of its own, with the real one behind it.
    cause = next((cause for cause in (error, error.__context__) if isinstance(cause, OSError)), None)
    if cause is None:
        return error
    failure = RunFailed(
        f"Could not write the checkpoint {path}: {cause.strerror}. Earlier checkpoints are intact. "
        "Free some disk space or fix the folder's permissions, then run the same command."
    )
    failure.__cause__ = cause
    return failure
