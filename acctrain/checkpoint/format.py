"""Write the entries of the named state to a checkpoint's files, and read them back.

Formats 2 and 3 have the same files, and format 1 is read too.

Entries named `run/...`, `identity`, `settings` and `recipe defaults` are in `state.json`. The others are in a JSON file
for each rank, which points into that rank's safetensors files. A user's object that fits neither is pickled, in a file
of its own. `torch.distributed.checkpoint` is not used, because its index is a pickle of torch's own classes.
"""

import json
import pickle
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from acctrain.checkpoint import manifest
from acctrain.checkpoint.encoding import Decoder, Encoder
from acctrain.checkpoint.tensor_files import TensorReader, TensorWriter
from acctrain.checkpoint.tensors import join_ranks
from acctrain.checkpoint.upgrade import upgrade
from acctrain.errors import Refusal
from acctrain.folder.atomic import follow_umask, read_json, sync

_SUMMARY = "state.json"
_RUN = "run/"
_IN_SUMMARY = ("identity", "settings", "recipe defaults")


def split(entries: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the text of `state.json`, and the entries for this rank's file."""
    tree = dict(entries)
    summary = {"run": {name.removeprefix(_RUN): tree.pop(name) for name in entries if name.startswith(_RUN)}}
    summary |= {name: tree.pop(name, None) for name in _IN_SUMMARY}
    return json.dumps(summary, default=str), tree


def write_rank(folder: Path, rank: int, tree: dict[str, Any]) -> dict[str, Any]:
    """Write one rank's files, and return their entries for the manifest."""
    prefix = f"rank-{rank:05d}"
    tensors = TensorWriter(folder, prefix)
    objects: list[Any] = []

    def set_aside(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    text = json.dumps({name: Encoder(tensors.store, set_aside).encode(value) for name, value in tree.items()})
    paths = [folder / f"{prefix}.json"]
    paths[0].write_text(text, encoding="utf-8")
    if objects:
        paths.append(folder / f"{prefix}.pickle")
        with paths[-1].open("wb") as file:
            torch.save(objects, file)
    files = tensors.write()
    for path in paths:
        sync(path)
        files[path.name] = manifest.describe(path)
    return files


def write_summary(folder: Path, summary: str, files: dict[str, Any]) -> None:
    """Write `state.json` and then the manifest. Call it last, once the ranks' `files` are written."""
    (folder / _SUMMARY).write_text(summary, encoding="utf-8")
    follow_umask(folder)
    manifest.write_manifest(folder, files | {_SUMMARY: manifest.describe(folder / _SUMMARY)})


class Checkpoint(Mapping[str, Any]):
    """A checkpoint maps names to entries, upgraded to the current format.

    Most tensors are memory-mapped, so an owner copies what it keeps. An entry is read on first use: it may hold objects
    whose classes exist only once the recipe is built.
    """

    def __init__(self, folder: Path, *, trusted: bool) -> None:
        """Open a checkpoint's folder. Unless it is `trusted`, nothing is loaded that could run code."""
        self._folder = folder
        self._trusted = trusted
        self._manifest = read_json(folder / manifest.MANIFEST)
        self._summary = json.loads((folder / _SUMMARY).read_bytes())
        self._summary |= {_RUN + name: value for name, value in self._summary.pop("run").items()}
        self.release()

    def release(self) -> None:
        """Let go of all that has been read, once the owners have their copies."""
        # Only the manifest's files are read: a killed job's other ranks may have left more.
        files = [self._folder / name for name in sorted(self._manifest["files"])]
        kinds: dict[str, Any] = {".json": _Rank, ".pt": _RankOfFormat1}
        own = [path for path in files if path.match("rank-*") and path.suffix in kinds]
        stored = _Stored(self._summary, [kinds[path.suffix](path, self._trusted) for path in own])
        self._entries = upgrade(stored, self._manifest["format_version"])

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __bool__(self) -> bool:
        return True


class _Stored(Mapping[str, Any]):
    """This mapping gives the entries as they were written, with the ranks' parts joined."""

    def __init__(self, summary: Mapping[str, Any], ranks: list[Any]) -> None:
        self._entries = dict(summary)
        self._ranks = ranks

    def __getitem__(self, name: str) -> Any:
        if name not in self._entries:
            if name.startswith(_RUN) or name in _IN_SUMMARY or name not in self._ranks[0].tree:
                raise KeyError(name)
            self._entries[name] = join_ranks([rank.entry(name) for rank in self._ranks if name in rank.tree])
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries | self._ranks[0].tree)

    def __len__(self) -> int:
        return len(self._entries | self._ranks[0].tree)


class _Rank:
    """This reads one rank's entries from its JSON, safetensors and pickle files."""

    def __init__(self, path: Path, trusted: bool) -> None:
        self._path = path
        self._trusted = trusted
        self._tensors = TensorReader(path.parent)

    @cached_property
    def tree(self) -> dict[str, Any]:
        return json.loads(self._path.read_bytes())

    def entry(self, name: str) -> Any:
        return Decoder(self._tensors.fetch, lambda number: self._objects[number]).decode(self.tree[name])

    @cached_property
    def _objects(self) -> list[Any]:
        if not self._trusted:
            raise _untrusted(self._path.with_suffix(".pickle"))
        return torch.load(self._path.with_suffix(".pickle"), "cpu", mmap=True, weights_only=False)


class _RankOfFormat1:
    """This reads one rank's entries in format 1, where one pickle holds them all."""

    def __init__(self, path: Path, trusted: bool) -> None:
        self._path = path
        self._trusted = trusted

    @cached_property
    def tree(self) -> dict[str, Any]:
        try:
            return torch.load(self._path, "cpu", mmap=True, weights_only=not self._trusted)
        except pickle.UnpicklingError:
            if self._trusted:
                raise
            raise _untrusted(self._path) from None

    def entry(self, name: str) -> Any:
        return self.tree[name]


def _untrusted(path: Path) -> Refusal:
    return Refusal(
        f"The checkpoint {path.parent.name} comes from a URL or from a run that you did not train here, and its "
        f"{path.name} holds pickled objects, which can run code when they are loaded. If you trust it, pass "
        "--trust-checkpoint (trust_checkpoint=True in Python)."
    )
