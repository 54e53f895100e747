"""Carry checkpoint files between machines that share no folder.

Only rank 0 talks to a bucket; the others talk to rank 0.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from acctrain.folder.atomic import sync
from acctrain.folder.layout import RunFolder
from acctrain.folder.store import Store
from acctrain.parallel.connect import FOREVER
from acctrain.parallel.group import ProcessGroup

_BLOCK = 16 << 20


class Relay:
    """A relay sends checkpoint files between rank 0 and the ranks that cannot see its folder."""

    def __init__(self, folder: RunFolder, group: ProcessGroup, purpose: str) -> None:
        """Find out which ranks cannot see rank 0's files. Every rank must call it."""
        self._group = group
        self.store = folder.store
        self.far: dict[int, bool] = {}  # for each such rank, whether it is the one that receives for its machine
        self._own_folder: Path | None = None
        if not folder.is_remote or group.size == 1:
            return
        mark = folder.path / f".{purpose}-{os.urandom(8).hex()}"
        if group.is_main:
            mark.touch()
        mark, checkpoints = group.broadcast((mark, folder.checkpoints))
        is_far = not mark.exists()
        is_first = False
        if is_far:
            checkpoints = folder.path / f"{mark.name}.far"
            with suppress(FileExistsError):
                checkpoints.mkdir(parents=True)
                is_first = True
                self._own_folder = checkpoints
                for earlier in set(folder.path.glob(f".{purpose}-*.far")) - {checkpoints}:
                    shutil.rmtree(earlier, ignore_errors=True)
        self.far = {rank: first for rank, (far, first) in enumerate(group.all_gather((is_far, is_first))) if far}
        if group.is_main:
            mark.unlink()
        else:
            self.store = Store(checkpoints)
        if self.far:  # The relay has a group of its own, since a thread uses it while the ranks train.
            self._channel = dist.new_group(backend="gloo", timeout=FOREVER)

    def share(self, name: str) -> Path:
        """Return a folder in which this rank can read rank 0's checkpoint. Every rank must call it."""
        folder = self.store.get(name)
        group = self._group
        if self.far:
            sizes = group.broadcast({path.name: path.stat().st_size for path in folder.glob("*")})
            with group.heartbeat.waiting():
                for rank in [rank for rank, is_first in self.far.items() if is_first]:
                    if group.is_main:
                        self.send(folder, sizes, rank)
                    elif group.rank == rank:
                        self.receive(folder, sizes, 0)
            group.all_gather(None)
        return folder

    def send(self, folder: Path, names: Iterable[str], rank: int) -> None:
        for name in names:
            with (folder / name).open("rb") as file:
                while block := file.read(_BLOCK):
                    self._channel.send([torch.frombuffer(bytearray(block), dtype=torch.uint8)], rank, 0).wait()

    def receive(self, folder: Path, sizes: dict[str, int], rank: int) -> None:
        folder.mkdir(exist_ok=True)
        for name, size in sizes.items():
            with (folder / name).open("wb") as file:
                for block in _blocks(size):
                    self._channel.recv([block], rank, 0).wait()
                    file.write(block.numpy().data)
            sync(folder / name)

    def close(self) -> None:
        """Delete this machine's relayed files, including those that were received to resume from."""
        if self._own_folder:
            for folder in self._own_folder.parent.glob(".*.far"):
                shutil.rmtree(folder, ignore_errors=True)


def _blocks(size: int) -> Iterator[torch.Tensor]:
    for start in range(0, size, _BLOCK):
        yield torch.empty(min(_BLOCK, size - start), dtype=torch.uint8)
