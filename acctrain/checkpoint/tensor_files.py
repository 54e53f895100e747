"""Write and read a rank's tensors, in safetensors files of bounded size."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from acctrain.checkpoint import manifest
from acctrain.folder.atomic import sync
from acctrain.weights import for_safetensors

MOST_BYTES = 256 << 20  # of tensors in one file
_MOST_TENSORS = 10_000  # in one file, since safetensors bounds its header
_WRITERS = 4  # so that one file is copied or checksummed while another waits for the disk


class TensorWriter:
    """This assigns tensors to safetensors files of bounded size, and then writes the files in parallel."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder = folder
        self._prefix = prefix
        self._files: dict[str, dict[str, Tensor]] = {}
        self._bytes_left = -1

    def store(self, tensor: Tensor) -> dict[str, Any]:
        """Assign a tensor to a file, and return where it is. One that is too large for a file is flattened and cut."""
        most = MOST_BYTES // tensor.itemsize
        pieces = tensor.reshape(-1).split(most) if tensor.numel() > most else [tensor]
        return {"shape": list(tensor.shape), "pieces": [self._place(piece) for piece in pieces]}

    def write(self) -> dict[str, Any]:
        """Write the files, and return their entries for the manifest."""
        with ThreadPoolExecutor(_WRITERS) as pool:
            return dict(zip(self._files, pool.map(self._write, self._files), strict=True))

    def _place(self, piece: Tensor) -> list[str]:
        if piece.nbytes > self._bytes_left or len(next(reversed(self._files.values()))) == _MOST_TENSORS:
            self._files[f"{self._prefix}-{len(self._files):04d}.safetensors"] = {}
            self._bytes_left = MOST_BYTES
        name = next(reversed(self._files))
        key = str(len(self._files[name]))
        self._files[name][key] = piece
        self._bytes_left -= piece.nbytes
        return [name, key]

    def _write(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        save_file(for_safetensors(self._files[name]), path)
        sync(path)
        return manifest.describe(path)


class TensorReader:
    """This maps tensor files into memory, so a rank reads only the rows that it copies. Only a cut tensor is copied."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, dict[str, Tensor]] = {}

    def fetch(self, place: dict[str, Any]) -> Tensor:
        pieces = [self._file(name)[key] for name, key in place["pieces"]]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces).view(place["shape"])

    def _file(self, name: str) -> dict[str, Tensor]:
        if name not in self._files:
            self._files[name] = load_file(self._folder / Path(name).name)
        return self._files[name]
