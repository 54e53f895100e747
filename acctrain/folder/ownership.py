"""Tells the files that acctrain wrote into a model's folder from the user's own, on a disk or in a bucket.

Each export lists its files in a record, with their fingerprints. A file that has been edited since is the user's.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import xxhash

RECORD, CARD = ".acctrain-files.json", "README.md"
WEIGHTS = (".safetensors", ".safetensors.index.json", ".bin", ".pt")

_LARGEST_READ_WHOLE, _SAMPLE_BYTES, _SAMPLED = 64 << 20, 64 << 10, "~"
_LOADED_AS_THE_MODEL = re.compile(r"adapter_(config\.json|model\.\w+)|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_USUAL_NAMES = re.compile(
    rf"{_LOADED_AS_THE_MODEL.pattern}|\d+_\w+/(config\.json|model\.safetensors)|chat_template\.jinja|(acctrain|config"
    r"|generation_config|preprocessor_config|tokenizer|tokenizer_config|modules|sentence_bert_config"
    r"|config_sentence_transformers)\.json"
)
_SEAL = "\n<!-- Written by acctrain, which leaves this file alone once you edit it. {} -->\n"
_UNSEALED_CARD = re.compile(
    r"---\n(base_model: .*\n)?library_name: .*\ntags:\n- acctrain\n---\n\nTrained with acctrain\. These are the "
    r"weights of step \d+\.\n(\n## (Recipe and data|Settings|Metrics)\n\n(\|.*\|\n)+)*"
)


class Files(Protocol):
    """The files of one folder, by their relative names."""

    def names(self) -> Iterable[str]:
        """Return at least those at the top, and those of sentence-transformers' modules."""

    def size(self, name: str) -> int | None:
        """Return None if there is no such file."""

    def read(self, name: str, start: int, stop: int) -> bytes: ...


class LocalFiles:
    """A folder on a disk. It is never walked whole, since it may be the user's home."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        paths = [*self._folder.glob("*"), *self._folder.glob("[0-9]*_*/*")]
        return [path.relative_to(self._folder).as_posix() for path in paths if path.is_file()]

    def size(self, name: str) -> int | None:
        return path.stat().st_size if (path := self._folder / name).is_file() else None

    def read(self, name: str, start: int, stop: int) -> bytes:
        with (self._folder / name).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)


@dataclass(frozen=True)
class Replacement:
    """What it takes to put a new export into a folder."""

    new: dict[str, str]
    """The fingerprints of the files to write, by name."""
    ours: dict[str, str]
    """Those of the earlier export's files, which may be replaced or deleted."""
    in_the_way: list[str]
    """The user's files that the new export would replace, or that would be loaded in its place."""
    holds_trained_model: bool

    @property
    def stale(self) -> list[str]:
        return sorted(self.ours.keys() - self.new.keys())

    @property
    def changed(self) -> list[str]:
        """The new files that may differ from what is there. Equal samples do not prove equal files."""
        return [name for name, mark in self.new.items() if _SAMPLED in mark or self.ours.get(name) != mark]

    def record(self, *, trained: bool = True) -> str:
        return _record_text({name: [mark] for name, mark in self.new.items()}, trained)

    def interim_record(self) -> str:
        """Return a record that claims the old files and the new, for as long as a kill could leave some of each."""
        names = self.ours | self.new
        return _record_text(
            {name: [side[name] for side in (self.ours, self.new) if name in side] for name in names}, True
        )


def plan_replacement(
    there: Files, export: Files, names: Iterable[str], *, is_a_runs: bool = False, overwrite: bool = False
) -> Replacement:
    """Compare the files `names` of `export` with what is `there`. A README of the user's stays, unless `overwrite`."""
    new = {name: fingerprint(export, name) for name in names if name != RECORD}
    record = read_record(there)
    if record:
        marks = {name: fingerprint(there, name) for name in record["files"] if there.size(name) is not None}
        ours = {name: mark for name, mark in marks.items() if mark in record["files"][name]}
    else:
        ours = {name: fingerprint(there, name) for name in _unrecorded_export(there, export, new, is_a_runs=is_a_runs)}
    if there.size(CARD) is not None and CARD not in ours:
        if may_replace_card(there):
            ours[CARD] = fingerprint(there, CARD)
        elif not overwrite:
            new.pop(CARD, None)
    candidates = {*new, *filter(_LOADED_AS_THE_MODEL.fullmatch, there.names())} - ours.keys()
    in_the_way = [
        name
        for name in sorted(candidates)
        if there.size(name) is not None
        and (_SAMPLED in new.get(name, _SAMPLED) or fingerprint(there, name) != new[name])
    ]
    return Replacement(new, ours, in_the_way, bool(ours.keys() - {CARD}) and bool(record.get("trained", True)))


def may_replace_card(files: Files) -> bool:
    """Return whether the folder has no README, or one that is just as acctrain wrote it."""
    if files.size(CARD) is None:
        return True
    text, record = _read_whole(files, CARD).decode(errors="replace"), read_record(files)
    if text == sealed(text.rpartition("\n<!--")[0]):
        return True
    return fingerprint(files, CARD) in record["files"].get(CARD, ()) if record else bool(_UNSEALED_CARD.fullmatch(text))


def sealed(card: str) -> str:
    """Append a checksum to a model card. It is written after the record, and so has to vouch for itself."""
    return card + _SEAL.format(xxhash.xxh32_hexdigest(card.encode(errors="replace")))


def name_aside(name: str, taken: Collection[str]) -> str:
    """Return a free name for a file of the user's that is in the way. No library loads a file of that name."""
    return next(aside for number in count(1) if (aside := f"{name}.kept-{number}") not in taken)


def fingerprint(files: Files, name: str) -> str:
    """Return a file's size and checksum. Weights are only sampled, since a deadline has no room for reading them."""
    size = files.size(name) or 0
    if size <= (3 * _SAMPLE_BYTES if name.endswith(WEIGHTS) else _LARGEST_READ_WHOLE):
        return f"{size}:{xxhash.xxh3_64_hexdigest(_read_whole(files, name))}"
    samples = (files.read(name, start, start + _SAMPLE_BYTES) for start in (0, size // 2, size - _SAMPLE_BYTES))
    return f"{size}{_SAMPLED}{xxhash.xxh3_64_hexdigest(b''.join(samples))}"


def read_record(files: Files) -> dict[str, Any]:
    """Return the folder's record, or nothing. No name in it leads out of the folder."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        record = json.loads(_read_whole(files, RECORD))
        inside = {name: list(marks) for name, marks in record["files"].items() if not {"", ".."} & {*name.split("/")}}
        return record | {"files": inside}
    return {}


def _record_text(files: Mapping[str, list[str]], trained: bool) -> str:
    return json.dumps({"trained": trained, "files": dict(sorted(files.items()))}, indent=2) + "\n"


def _unrecorded_export(there: Files, export: Files, new: Collection[str], *, is_a_runs: bool) -> set[str]:
    """Recognize an export that has no record, because release 1.0 or 1.1 wrote it or a copy left the record out."""
    names = set(there.names())
    same_names = {name for name in new if name != CARD and there.size(name) is not None}
    has_our_card = CARD in names and b"\nTrained with acctrain. " in _read_whole(there, CARD)
    if has_our_card or "acctrain.json" in names:
        return same_names | set(filter(_USUAL_NAMES.fullmatch, names))
    if is_a_runs:
        return same_names
    # A recipe's own export bears no mark. With a config.json, the folder may as well be the model that it started from.
    is_alike = "config.json" not in names and same_names == set(new) - {CARD}
    weights = [name for name in same_names if name.endswith(".safetensors")]
    if is_alike and all(_tensor_names(there, name) == _tensor_names(export, name) for name in weights):
        return same_names
    return set()


def _tensor_names(files: Files, name: str) -> set[str] | None:
    with suppress(ValueError, TypeError):
        length = min(int.from_bytes(files.read(name, 0, 8), "little"), _LARGEST_READ_WHOLE)
        return set(json.loads(files.read(name, 8, 8 + length))) - {"__metadata__"}
    return None


def _read_whole(files: Files, name: str) -> bytes:
    return files.read(name, 0, size) if (size := files.size(name)) else b""
