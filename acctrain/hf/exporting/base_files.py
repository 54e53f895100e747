"""This module copies the files of a base model that its export needs too, and that transformers does not write."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, list_repo_files, try_to_load_from_cache

from acctrain.errors import first_line

log = logging.getLogger(__name__)

# Only files of known kinds are taken, since a user's folder may also hold data, logs and secrets.
LEGAL = ("*licen[cs]e*", "*notice*", "copying*", "copyright*", "*use_policy*", "*use-policy*", "terms*", "authors*")
PREPROCESSING = (
    "*processor_config.json",
    "chat_template.json",
    "tokenizer.model*",
    "spiece.model",
    "sentencepiece*.model",
    "spm*.model",
    "*.spm",
    "*.tiktoken",
    "tekken.json",
    "*vocab.json",
    "vocab.txt",
    "merges.txt",
    "bpe.codes",
    "normalizer.json",
)
_DOCUMENT_SUFFIXES = ("", ".txt", ".md", ".rst", ".html", ".pdf")


@dataclass(frozen=True)
class BaseFiles:
    """Base files are a base model's licence and vocabulary files. They are read before training, so no export waits."""

    contents: Mapping[str, bytes]

    @staticmethod
    def of(model: str, *, preprocessors: bool = True) -> "BaseFiles":
        """Read a model's base files from its folder or the Hub. Without `preprocessors`, only legal files are taken."""
        patterns = (*LEGAL, *PREPROCESSING) if preprocessors else LEGAL
        folder: Path | None = Path(model).expanduser()
        if folder and not folder.is_dir():
            folder = _download(model, patterns)
        files = [file for file in sorted(folder.iterdir()) if _matches(file.name, patterns)] if folder else []
        return BaseFiles({file.name: file.read_bytes() for file in files if file.is_file()})

    def write(self, path: Path) -> None:
        """Add the files to an export, except those of which it has a newer version."""
        for name, content in self.contents.items():
            newer = "chat_template.jinja" if name == "chat_template.json" else name
            if not (path / newer).exists():
                (path / name).write_bytes(content)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    if "/" in name:
        return False
    name = name.lower()
    suffix = Path(name).suffix
    # A legal file has to be a document, as LICENSE-2.0 is and license_plates.csv is not.
    is_document = suffix in _DOCUMENT_SUFFIXES or suffix[1].isdigit()
    return any(fnmatchcase(name, pattern) and (is_document or pattern not in LEGAL) for pattern in patterns)


def _download(model: str, patterns: Sequence[str]) -> Path | None:
    """Return the model's folder in the Hub's cache, with whichever of the files could be fetched."""
    config = try_to_load_from_cache(model, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if constants.HF_HUB_OFFLINE:
        return folder
    try:
        for name in list_repo_files(model, revision=folder.name):
            if _matches(name, patterns) and not (folder / name).exists():
                hf_hub_download(model, name, revision=folder.name)
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        log.warning(
            "The export gets only the cached ones of the licence and vocabulary files of %s: %s",
            model,
            first_line(error),
        )
    return folder
