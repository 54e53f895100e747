"""Write and check the manifest that makes a checkpoint whole: its format version, and each file's size and checksum."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import xxhash

from acctrain.errors import Refusal
from acctrain.folder.atomic import read_json, write_json

FORMAT_VERSION = 3
MANIFEST = "manifest.json"


def describe(path: Path, version: int = FORMAT_VERSION) -> dict[str, Any]:
    """Return a file's size and checksum.

    It only finds accidents, and is quick enough for the seconds after a SIGTERM.
    """
    with path.open("rb", buffering=0) as file:
        if version > 1:
            return {"size": path.stat().st_size, "xxh3": hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()}
        crc = 0
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return {"size": path.stat().st_size, "crc32": crc}


def write_manifest(checkpoint: Path, files: dict[str, Any]) -> None:
    write_json(checkpoint / MANIFEST, {"format_version": FORMAT_VERSION, "files": files, "crc32": _digest(files)})


def check_format(checkpoint: Path | str, manifest: Any) -> None:
    """Refuse a checkpoint that a later release wrote: skipping it would throw its training away."""
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise Refusal(
            f"{checkpoint} has the newer format version {version}; this acctrain reads up to {FORMAT_VERSION}. "
            "Upgrade acctrain to resume the run."
        )


def find_damage(checkpoint: Path) -> str | None:
    """Return what is wrong with a checkpoint, or None if it is whole."""
    match read_json(checkpoint / MANIFEST):
        case {"format_version": 1 | 2 | 3 as version, "files": dict(files), "crc32": crc} if crc == _digest(files):
            pass
        case _:
            return f"{MANIFEST} is missing or damaged"
    for name, expected in files.items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if (size := (checkpoint / name).stat().st_size) != expected["size"]:
            return f"{name} has {size} bytes, not {expected['size']}"
        if describe(checkpoint / name, version) != expected:
            return f"{name} fails its checksum"
    return None


def _digest(files: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(files, sort_keys=True).encode())
