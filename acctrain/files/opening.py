"""Find the files behind what the user typed, and choose each file's reader."""

import difflib
import glob
import logging
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path

from acctrain.errors import UsageError, silenced
from acctrain.files.arrow import read_hub_dataset, read_parquet, read_saved_dataset
from acctrain.files.brat import read_brat
from acctrain.files.conll import CONLL_SUFFIXES, is_conll, read_conll
from acctrain.files.delimited import read_delimited, read_text_or_delimited
from acctrain.files.fields import names_in
from acctrain.files.json_records import read_json
from acctrain.files.labelled import is_document, is_fasttext, read_documents, read_fasttext
from acctrain.files.retrieval import is_beir, read_beir
from acctrain.files.rows import UNLABELLED, Options, Part, normalize_name
from acctrain.files.splits import Chosen, choose
from acctrain.files.table import Table
from acctrain.files.text import read_plain
from acctrain.files.token_rows import by_sentence
from acctrain.files.workbook import read_workbook

log = logging.getLogger(__name__)

TEXT_READERS: dict[str, Callable[[Path, Options], Part]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".tab": read_delimited,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".txt": read_text_or_delimited,
    ".md": read_plain,
}
WORKBOOKS = (".xlsx", ".xlsm")
READERS = {
    **TEXT_READERS,
    **{f"{suffix}.gz": reader for suffix, reader in TEXT_READERS.items()},
    ".parquet": read_parquet,
}
SUFFIXES = (*READERS, *WORKBOOKS)
_NOTES = ("readme", "license")
_FASTTEXT = ("", ".txt", ".train", ".valid", ".dev", ".test", ".ft")
HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(?::(?P<config>[\w.-]+))?(?:@(?P<split>\w+))?")


def open_table(
    source: str | Path,
    *,
    encoding: str | None = None,
    header: bool = True,
    split: str = "train",
    known: Collection[str] = (),
    flag_prefix: str = "--recipe.",
    labelled: bool = False,
    documents: bool | None = False,
    tagged: bool = False,
    all_parts: bool = True,
    keep_totals: bool = False,
) -> Table:
    """Open a file, a glob, a folder, a `save_to_disk` folder, an s3:// or gs:// URL, or a Hugging Face dataset.

    `known` lists the columns that the caller will look for, which helps to find a header under a title.
    `flag_prefix` is how messages spell the flags `encoding` and `header`. With `labelled`, fastText's prefixes are
    labels. With `documents`, each text file in a folder is one row; None means so if it has a subfolder for each class.
    With `tagged`, CoNLL files and tables with a row for each token give a row of lists for each sentence.
    Of a source that holds several splits, `split` is read: "train", "eval" for its validation data, or "test".
    """
    known = frozenset(map(normalize_name, names_in(known)))
    options = Options(encoding, header, split, known, flag_prefix, labelled, all_parts, keep_totals)
    name = str(source)
    if "://" in name:
        from acctrain.files.prepared.remote import local_source  # A local file needs neither the cache nor a bucket.

        name = local_source(name)
    path = Path(os.path.expanduser(name))
    try:
        if not name.strip():
            raise UsageError("The name of the data file is empty.")
        if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
            part, files = read_saved_dataset(path, split)
        elif (hub := HUB_NAME.fullmatch(name)) and not _looks_local(path):
            part, files = read_hub_dataset(hub["name"], hub["config"], hub["split"] or split)
            part = replace(part, has_validation=part.has_validation and not hub["split"])
        elif is_beir(path):
            part, files = read_beir(path, options, _read_file)
        else:
            return Table(name, *_read_files(path, options, documents=documents, tagged=tagged), options)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or name}: {error.strerror or error}.") from None
    return Table(name, [by_sentence(part) if tagged else part], files, options)


def check_source(source: str) -> None:
    """Refuse a local path or pattern that leads nowhere, without reading anything."""
    path = Path(os.path.expanduser(source))
    is_remote = "://" in source or (HUB_NAME.fullmatch(source) and not _looks_local(path))
    with suppress(OSError):  # Reading will say what is wrong.
        if not (is_remote or path.exists()):
            _find_files(path)


def _read_files(path: Path, options: Options, *, documents: bool | None, tagged: bool) -> tuple[list[Part], list[Path]]:
    """Return the parts of a file, a pattern or a folder, and the files behind them."""
    path, has_validation = _folder_of_split(path, options.split)
    if tagged and (texts := _brat_files(path)):
        part, files = read_brat(path if path.is_dir() else path.parent, texts, options)
        parts = [part]
    elif documents is not False and (found := _documents(path, options, by_class=not documents)):
        files, unreadable = found
        parts = [read_documents(path, files, unreadable, options)]
    else:
        if path.is_dir():
            names = _list_folder(path, CONLL_SUFFIXES if tagged else ())
            chosen = choose(str(path), names, options.split, partial(_are_like_files, path, options, tagged))
            names, has_validation = chosen or Chosen(names, has_validation)
            files = [path / name for name in names]
        else:
            files = _find_files(path)
        parts = [part for file in files for part in _parts_of(file, options, tagged=tagged)]
    return [replace(part, has_validation=has_validation or part.has_validation) for part in parts], files


def _folder_of_split(path: Path, split: str) -> tuple[Path, bool]:
    """Return the subfolder that holds a split, or else the path itself, and whether there is a validation split."""
    folders = sorted(entry.name for entry in path.glob("[!.]*") if entry.is_dir()) if path.is_dir() else []
    if not (chosen := choose(str(path), folders, split, partial(_are_like_folders, path))):
        return path, False
    if len(chosen.names) > 1:
        raise UsageError(f"{path} has several folders for one split ({', '.join(chosen.names)}). Name one of them.")
    return path / chosen.names[0], chosen.has_validation


def _are_like_files(folder: Path, options: Options, tagged: bool, *names: str) -> bool:
    one, other = (folder / name for name in names)
    with suppress(UsageError), silenced(__package__):
        columns = ({*map(normalize_name, _parts_of(file, options, tagged=tagged)[0].columns)} for file in (one, other))
        return _suffix(one) == _suffix(other) and next(columns) == next(columns)
    return False


def _are_like_folders(parent: Path, *names: str) -> bool:
    one, other = ({*map(_suffix, _files_under(parent / name))} for name in names)
    return names[0].lower() not in UNLABELLED and not one.isdisjoint(other)


def _brat_files(path: Path) -> list[Path]:
    """Return the text files of a folder that has brat's annotations, or the one whose annotations a path names."""
    if not path.is_dir():
        is_annotated = path.suffix in (".ann", ".txt") and path.with_suffix(".ann").is_file()
        return [path.with_suffix(".txt")] if is_annotated else []
    names = [name for name in _files_under(path) if name.suffix in (".ann", ".txt") and name.stem.lower() not in _NOTES]
    has_annotations = any(name.suffix == ".ann" for name in names)
    return sorted({path / name.with_suffix(".txt") for name in names}) if has_annotations else []


def _parts_of(path: Path, options: Options, *, tagged: bool) -> list[Part]:
    if _suffix(path) in WORKBOOKS:
        parts = read_workbook(path, options)
    elif tagged and READERS.get(_suffix(path)) not in (read_json, read_parquet) and is_conll(path, options):
        return [read_conll(path, options)]  # CoNLL files go by any suffix, such as .annotated or .testa.
    else:
        parts = [_read_file(path, options)]
    return [*map(by_sentence, parts)] if tagged else parts


def _suffix(path: Path) -> str:
    return "".join(path.suffixes[-2:] if path.suffix.lower() == ".gz" else path.suffixes[-1:]).lower()


def _looks_local(path: Path) -> bool:
    """Return whether a name is meant as a path. A mistyped `data/train.csv` must not wait for the network."""
    return path.parent.exists() or _suffix(path) in (*SUFFIXES, *CONLL_SUFFIXES)


def _read_file(path: Path, options: Options) -> Part:
    suffix = _suffix(path)
    if options.labelled and suffix.removesuffix(".gz") in _FASTTEXT and is_fasttext(path, options):
        return read_fasttext(path, options)
    if suffix in ("", ".gz"):
        return read_text_or_delimited(path, options)
    if suffix not in READERS:
        kinds = ", ".join(kind for kind in SUFFIXES if not kind.endswith(".gz"))
        raise UsageError(f"{path}: {suffix} files cannot be read. Save it as one of {kinds}; text may be gzipped.")
    return READERS[suffix](path, options)


def _documents(folder: Path, options: Options, *, by_class: bool) -> tuple[list[Path], list[Path]] | None:
    """Return a folder's text files, and the other files in its classes' folders. Return None if it holds tables."""
    everything = [
        folder / name
        for name in _files_under(folder)
        if name.stem.lower() not in _NOTES and name.parts[0] != "__MACOSX"
    ]
    files = [*filter(is_document, everything)]
    others = [*filterfalse(is_document, everything)]
    nested = [file for file in files if file.parent != folder]
    if any(_suffix(file) in SUFFIXES for file in others if file.parent != folder or not nested):
        return None
    if by_class and len({file.relative_to(folder).parts[0] for file in nested}) < 2:
        return None
    first = next((file for file in nested or files if file.stat().st_size), None)
    with silenced(__package__):
        if first is None:
            return None
        if _suffix(first) in ("", ".txt") and options.count_known(_read_file(first, options).columns) > 1:
            return None
    texts = {file.with_suffix("") for file in files}
    unreadable = [file for file in others if file.parent != folder and file.with_suffix("") not in texts]
    if passed := sorted({*others} - {*unreadable}):
        log.warning("%s: left out %d files that are no text files, such as %s.", folder, len(passed), passed[0].name)
    return files, unreadable


def _find_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.exists():
        raise UsageError(f"{path} is a pipe or a device, and the data is read more than once. Save it to a file.")
    if files := sorted(file for file in map(Path, glob.glob(str(path), recursive=True)) if file.is_file()):
        return files
    close = difflib.get_close_matches(path.name, os.listdir(path.parent), 1) if path.parent.is_dir() else []
    hint = f"Did you mean {path.parent / close[0]}?" if close else f"Relative paths start from {Path.cwd()}."
    raise UsageError(f"No such file or folder: {path}. {hint}")


def _list_folder(folder: Path, more_suffixes: Collection[str]) -> list[str]:
    """Return the data files in and under a folder, without hidden files, Excel's lock files, readmes and licences."""
    names = [
        str(name)
        for name in _files_under(folder)
        if (_suffix(name) in SUFFIXES or _suffix(name).removesuffix(".gz") in more_suffixes)
        and not name.name.lower().startswith(("~$", "readme", "license"))
    ]
    if not names:
        raise UsageError(f"{folder} holds no CSV, TSV, JSON, Parquet, xlsx or text file.")
    return names


def _files_under(folder: Path) -> list[Path]:
    """Return the sorted relative paths of a folder's files, without hidden ones. A path that is no folder has none."""
    names = glob.glob("**/*", root_dir=folder, recursive=True) if folder.is_dir() else []
    return [name for name in sorted(map(Path, names)) if (folder / name).is_file()]
