"""Format 1: which file holds which entry of the named state.

Entries named `run/...`, `identity` and `settings` are JSON, in `state.json`. The others are in a file for each rank.
`torch.distributed.checkpoint` is not used, because its index is a pickle of torch's own classes.
"""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from acctrain.checkpoint import manifest
from acctrain.checkpoint.tensors import join_ranks
from acctrain.folder.atomic import sync

_SUMMARY, _RUN = "state.json", "run/"


def split(entries: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The text of `state.json`, and the entries for this rank's file."""
    tree = dict(entries)
    summary = {"run": {name.removeprefix(_RUN): tree.pop(name) for name in entries if name.startswith(_RUN)}}
    summary |= {name: tree.pop(name, None) for name in ("identity", "settings")}
    return json.dumps(summary, default=str), tree


def write_rank(folder: Path, rank: int, tree: dict[str, Any]) -> dict[str, Any]:
    """Returns the file's line in the manifest."""
    with (path := folder / f"rank-{rank:05d}.pt").open("wb") as file:
        torch.save(tree, file)
    sync(path)
    return {path.name: manifest.describe(path)}


def write_summary(folder: Path, summary: str, files: dict[str, Any]) -> None:
    """Last of all, once the ranks' `files` are written."""
    (folder / _SUMMARY).write_text(summary, encoding="utf-8")
    manifest.write_manifest(folder, files | {_SUMMARY: manifest.describe(folder / _SUMMARY)})


class Checkpoint(Mapping[str, Any]):
    """Every entry. Tensors are memory-mapped, so an owner copies what it keeps.

    The ranks' files are read on first use: they may hold objects whose classes exist only once the recipe is built.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._summary = folder, json.loads((folder / _SUMMARY).read_bytes())
        self._summary |= {_RUN + name: value for name, value in self._summary.pop("run").items()}

    @cached_property
    def _ranks(self) -> dict[str, Any]:
        files = sorted(self._folder.glob("rank-*.pt"))
        return join_ranks([torch.load(file, "cpu", mmap=True, weights_only=False) for file in files])

    def __getitem__(self, name: str) -> Any:
        return self._summary[name] if name in self._summary else self._ranks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._summary | self._ranks)

    def __len__(self) -> int:
        return len(self._summary | self._ranks)

    def __bool__(self) -> bool:
        return True
