"""Read two files of parallel lines, such as train.en and train.de, as a table with a row for each line."""

import logging
import os
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from acctrain.errors import UsageError, first_few
from acctrain.files.opening import SUFFIXES, check_source, open_table
from acctrain.files.prepared.remote import local_source
from acctrain.files.rows import Blank, Options, Part
from acctrain.files.table import Table
from acctrain.files.text import read_head, read_lines

log = logging.getLogger(__name__)

_PARTNERS = {".source": ".target", ".src": ".tgt", ".input": ".output"}
_LANGUAGE = re.compile(r"\.([a-z]{2}|[a-z]{2,3}[_-][a-z]{2,4})")


def open_parallel(source: str, *, targets: str | bool = True, language: str | None = None, **options: Any) -> Table:
    """Open a file of sources beside its file of `targets`, or else any source as `open_table` does.

    A file with a suffix of its own, such as .en, holds lines. With True, its targets are in the file of the same name
    with another language's suffix, or with .tgt for .src; `language` chooses among several. With False, it has none.
    """
    path = Path(os.path.expanduser(local_source(source)))
    if isinstance(targets, bool) and not _holds_lines(path):
        return open_table(source, **options)
    files = [path]
    if targets:
        files.append(_partner(path, language) if targets is True else Path(os.path.expanduser(local_source(targets))))
    reading = Options(options.get("encoding"), False, "train", frozenset(), options.get("flag_prefix", "--recipe."))
    for file in files:
        check_source(str(file))
        if not file.is_file():
            raise UsageError(f"{file} is not one file. Parallel lines come as a file of sources and one of targets.")
        read_head(file, reading)
    if targets:
        _refuse_unequal(files, reading)

    def records() -> Iterator[tuple[int, list[Any]]]:
        for number, lines in enumerate(zip_longest(*(_lines(file, reading) for file in files), fillvalue=""), 1):
            yield number, list(lines) if any(map(str.strip, lines)) else Blank()

    return Table(source, [Part(str(path), "line", ["source", "target"][: len(files)], records)], files, reading)


def _holds_lines(path: Path) -> bool:
    suffix = _unzipped(path).suffix.lower()
    return path.is_file() and bool(suffix) and suffix not in SUFFIXES


def _unzipped(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _partner(path: Path, language: str | None) -> Path:
    own = _unzipped(path)
    others = {
        _unzipped(file).suffix.lower(): file
        for file in sorted(path.parent.iterdir())
        if _unzipped(file).stem == own.stem and _unzipped(file) != own and _holds_lines(file)
    }
    code = (language or "").lower()
    usual = (_PARTNERS.get(own.suffix.lower()), f".{code}", f".{code.partition('_')[0]}")
    if own.suffix.lower() in usual:
        raise UsageError(f"{path} seems to hold the targets, in {language}. Give the file of the sources.")
    found = [others[suffix] for suffix in usual if suffix in others][:1]
    if not found and _LANGUAGE.fullmatch(own.suffix.lower()):
        found = [file for suffix, file in others.items() if _LANGUAGE.fullmatch(suffix)]
    if len(found) != 1:
        beside = f"{first_few((file.name for file in found), 5)} lie" if found else "none lies"
        raise UsageError(
            f"{path} is no table, and as lines it needs one file of targets, but {beside} beside it. Call the two "
            "NAME.src and NAME.tgt or, to train, give --recipe.train_targets and --recipe.eval_targets."
        )
    log.info("%s: the targets are the lines of %s.", path, found[0].name)
    return found[0]


def _lines(path: Path, options: Options) -> Iterator[str]:
    """Yield the lines as `wc` counts them, since a stray carriage return would shift all that follow it."""
    return (line.rstrip("\r\n") for line in read_lines(path, options, newline="\n"))


def _refuse_unequal(files: list[Path], options: Options) -> None:
    """Refuse files of unequal lengths. Blank lines at the end of the longer one do not count."""
    counts = []
    filled = []
    for file in files:
        number = last = 0
        for number, line in enumerate(_lines(file, options), 1):
            last = number if line.strip() else last
        counts.append(number)
        filled.append(last)
    if max(filled) > min(counts):
        raise UsageError(
            f"{files[0]} has {counts[0]:,} lines and {files[1]} has {counts[1]:,}. Each line needs its partner at the "
            "same place, so find where the two part, and mend that."
        )
