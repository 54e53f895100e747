"""Keep tensors on disk, and read them through the file cache."""

import mmap
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from acctrain.shards import raw_bytes

_ALIGNMENT = 64


class Spill:
    """A spill keeps tensors in a file without a name, which is gone with the last of them, or with the process."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._places: dict[str, tuple[int, Tensor]] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        self._places[name] = self._file.tell(), torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        self._file.write(raw_bytes(tensor))
        self._file.write(bytes(_ALIGNMENT - self._file.tell() % _ALIGNMENT))

    def tensors(self) -> dict[str, Tensor]:
        with self._file as file:
            file.flush()
            memory = mmap.mmap(file.fileno(), 0)
        tensors = {}
        for name, (start, like) in self._places.items():
            if like.numel():
                flat = torch.frombuffer(memory, dtype=like.dtype, count=like.numel(), offset=start)
                tensors[name] = flat.view(like.shape)
            else:
                tensors[name] = torch.empty_like(like, device="cpu")
        return tensors
