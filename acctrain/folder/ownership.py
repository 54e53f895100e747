"""This module tells the files that acctrain wrote into a model's folder from the user's own, on disk or in a bucket.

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

RECORD = ".acctrain-files.json"
CARD = "README.md"
WEIGHTS = (".safetensors", ".safetensors.index.json", ".bin", ".pt")

_LARGEST_READ_WHOLE = 64 << 20
_SAMPLE_BYTES = 64 << 10
_SAMPLED = "~"  # marks a fingerprint that was made from samples of the file
_LOADED_AS_THE_MODEL = re.compile(r"adapter_(config\.json|model\.\w+)|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_USUAL_NAMES = re.compile(
    rf"{_LOADED_AS_THE_MODEL.pattern}|\d+_\w+/(config\.json|model\.safetensors)|chat_template\.jinja|(acctrain|config"
    r"|generation_config|preprocessor_config|tokenizer|tokenizer_config|modules|sentence_bert_config"
    r"|config_sentence_transformers)\.json"
)
_CHECKSUM_COMMENT = "\n<!-- Written by acctrain, which leaves this file alone once you edit it. {} -->\n"
_CARD_WITHOUT_CHECKSUM = re.compile(
    r"---\n(base_model: .*\n)?library_name: .*\ntags:\n- acctrain\n---\n\nTrained with acctrain\. These are the "
    r"weights of step \d+\.\n(\n## (Recipe and data|Settings|Metrics)\n\n(\|.*\|\n)+)*"
)


class Files(Protocol):
    """This interface reads the files of one folder, by their relative names."""

    def names(self) -> Iterable[str]:
        """Return at least the names at the top, and those of sentence-transformers' modules."""

    def size(self, name: str) -> int | None:
        """Return a file's size, or None if there is no such file."""

    def read(self, name: str, start: int, stop: int) -> bytes: ...


class LocalFiles:
    """This class gives the `Files` of a local folder. It never walks all of it, since it may be the user's home."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        paths = [*self._folder.glob("*"), *self._folder.glob("[0-9]*_*/*")]
        return [path.relative_to(self._folder).as_posix() for path in paths if path.is_file()]

    def size(self, name: str) -> int | None:
        path = self._folder / name
        return path.stat().st_size if path.is_file() else None

    def read(self, name: str, start: int, stop: int) -> bytes:
        with (self._folder / name).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)


@dataclass(frozen=True)
class Replacement:
    """A replacement is the plan for putting a new export into a folder."""

    new: dict[str, str]
    """These are the fingerprints of the files to write, by name."""
    ours: dict[str, str]
    """These are the fingerprints of the earlier export's files, which may be replaced or deleted."""
    in_the_way: list[str]
    """These files of the user's would be replaced by the new export, or loaded in its place."""
    holds_trained_model: bool

    @property
    def stale(self) -> list[str]:
        """Return the earlier export's files that the new one does not have."""
        return sorted(self.ours.keys() - self.new.keys())

    @property
    def changed(self) -> list[str]:
        """Return the new files that may differ from what is there. Equal samples do not prove equal files."""
        return [name for name, mark in self.new.items() if _SAMPLED in mark or self.ours.get(name) != mark]

    def record(self, *, trained: bool = True) -> str:
        return _record_text({name: [mark] for name, mark in self.new.items()}, trained)

    def interim_record(self) -> str:
        """Return a record that claims the old files and the new, for as long as a kill could leave some of each."""
        names = self.ours | self.new
        marks = {name: [side[name] for side in (self.ours, self.new) if name in side] for name in names}
        return _record_text(marks, trained=True)


def plan_replacement(
    existing: Files, export: Files, names: Iterable[str], *, in_run_folder: bool = False, overwrite: bool = False
) -> Replacement:
    """Compare the files `names` of `export` with the `existing` ones. A user's README stays, unless `overwrite`."""
    new = {name: fingerprint(export, name) for name in names if name != RECORD}
    record = read_record(existing)
    if record:
        marks = {name: fingerprint(existing, name) for name in record["files"] if existing.size(name) is not None}
        ours = {name: mark for name, mark in marks.items() if mark in record["files"][name]}
    else:
        ours = {
            name: fingerprint(existing, name)
            for name in _unrecorded_export(existing, export, new, in_run_folder=in_run_folder)
        }
    if existing.size(CARD) is not None and CARD not in ours:
        if may_replace_card(existing):
            ours[CARD] = fingerprint(existing, CARD)
        elif not overwrite:
            new.pop(CARD, None)
    candidates = {*new, *filter(_LOADED_AS_THE_MODEL.fullmatch, existing.names())} - ours.keys()
    in_the_way = [
        name
        for name in sorted(candidates)
        if existing.size(name) is not None
        and (_SAMPLED in new.get(name, _SAMPLED) or fingerprint(existing, name) != new[name])
    ]
    holds_trained_model = bool(ours.keys() - {CARD}) and bool(record.get("trained", True))
    return Replacement(new, ours, in_the_way, holds_trained_model)


def exported_names(files: Files) -> list[str]:
    """Return the files of the export in a folder, edited or not, and none of the others that it may hold."""
    if record := read_record(files):
        return [name for name in record["files"] if files.size(name) is not None]
    names = [name for name in files.names() if _USUAL_NAMES.fullmatch(name)]
    return names if any(name.endswith(WEIGHTS) for name in names) else []


def may_replace_card(files: Files) -> bool:
    """Return whether the folder has no README, or one that is just as acctrain wrote it."""
    if files.size(CARD) is None:
        return True
    text = _read_whole(files, CARD).decode(errors="replace")
    record = read_record(files)
    if text == with_checksum(text.rpartition("\n<!--")[0]):
        return True
    if record:
        return fingerprint(files, CARD) in record["files"].get(CARD, ())
    return bool(_CARD_WITHOUT_CHECKSUM.fullmatch(text))


def with_checksum(card: str) -> str:
    """Append a checksum to a model card. It is written after the record, and so has to vouch for itself."""
    return card + _CHECKSUM_COMMENT.format(xxhash.xxh32_hexdigest(card.encode(errors="replace")))


def backup_name(name: str, taken: Collection[str]) -> str:
    """Return a free name for a file of the user's that is in the way. No library loads a file of that name."""
    candidates = (f"{name}.kept-{number}" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)


def fingerprint(files: Files, name: str) -> str:
    """Return a file's size and checksum. Weights are only sampled, since a deadline has no room for reading them."""
    size = files.size(name) or 0
    if size <= (3 * _SAMPLE_BYTES if name.endswith(WEIGHTS) else _LARGEST_READ_WHOLE):
        return f"{size}:{xxhash.xxh3_64_hexdigest(_read_whole(files, name))}"
    samples = (files.read(name, start, start + _SAMPLE_BYTES) for start in (0, size // 2, size - _SAMPLE_BYTES))
    return f"{size}{_SAMPLED}{xxhash.xxh3_64_hexdigest(b''.join(samples))}"


def read_record(files: Files) -> dict[str, Any]:
    """Return the folder's record, or an empty dict. Names that lead out of the folder are left out."""
    with suppress(json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError):
        record = json.loads(_read_whole(files, RECORD))
        inside = {name: list(marks) for name, marks in record["files"].items() if not {"", ".."} & {*name.split("/")}}
        return record | {"files": inside}
    return {}


def _record_text(files: Mapping[str, list[str]], trained: bool) -> str:
    return json.dumps({"trained": trained, "files": dict(sorted(files.items()))}, indent=2) + "\n"


def _unrecorded_export(existing: Files, export: Files, new: Collection[str], *, in_run_folder: bool) -> set[str]:
    """Recognize an export that has no record, because release 1.0 or 1.1 wrote it or a copy left the record out."""
    names = set(existing.names())
    same_names = {name for name in new if name != CARD and existing.size(name) is not None}
    has_our_card = CARD in names and b"\nTrained with acctrain. " in _read_whole(existing, CARD)
    if has_our_card or "acctrain.json" in names:
        return same_names | set(filter(_USUAL_NAMES.fullmatch, names))
    if in_run_folder:
        return same_names
    # A recipe's own export bears no mark. With a config.json, the folder may as well be the model that it started from.
    is_alike = "config.json" not in names and same_names == set(new) - {CARD}
    weights = [name for name in same_names if name.endswith(".safetensors")]
    if is_alike and all(_tensor_names(existing, name) == _tensor_names(export, name) for name in weights):
        return same_names
    return set()


def _tensor_names(files: Files, name: str) -> set[str] | None:
    with suppress(json.JSONDecodeError, UnicodeDecodeError, TypeError):
        length = min(int.from_bytes(files.read(name, 0, 8), "little"), _LARGEST_READ_WHOLE)
        return set(json.loads(files.read(name, 8, 8 + length))) - {"__metadata__"}
    return None


def _read_whole(files: Files, name: str) -> bytes:
    size = files.size(name)
    return files.read(name, 0, size) if size else b""
