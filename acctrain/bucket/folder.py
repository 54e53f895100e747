"""This module opens the run folder at a path or a URL, for a job or for reading."""

import hashlib
import os
import re
from pathlib import Path

from acctrain.bucket.working_copy import BucketFolder
from acctrain.config.url import Url, locate
from acctrain.errors import UsageError
from acctrain.folder.layout import RunFolder
from acctrain.folder.provenance import is_own_run


def job_folder(place: Path | str, *, trusted: bool) -> RunFolder:
    """Open a folder for a job. A URL's working copy stays in the cache, so what was not uploaded is not lost."""
    url = locate(place)
    if not isinstance(url, Url):
        return RunFolder(url)
    endpoints = [os.environ.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST")]
    slug = re.sub(r"[^A-Za-z0-9]+", "-", url)[-60:]
    digest = hashlib.sha256(repr([url, endpoints]).encode()).hexdigest()[:12]
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return BucketFolder(url, Path(cache, "acctrain", "runs", f"{slug}-{digest}"), trusted)


def view_folder(place: Path | str, *, trusted: bool = False) -> RunFolder:
    """Open a folder to read it, which for a URL makes a temporary copy.

    Unless `trusted` is given, only the user's own run on a disk is trusted.
    """
    url = locate(place)
    if not isinstance(url, Url):
        local = RunFolder(url)
        local.trusted = trusted or is_own_run(local)
        return local
    return BucketFolder.temporary_copy(url, trusted=trusted)


def existing_folder(place: Path | str, *, trusted: bool = False) -> RunFolder:
    """Open a folder as `view_folder` does, and raise unless it holds a run."""
    folder = view_folder(place, trusted=trusted)
    if not folder.holds_a_run():
        advice = (
            "Check the bucket's name and the path"
            if folder.is_remote
            else "Give the output_dir of a run, such as runs/digits"
        )
        raise UsageError(f"{folder.shown} is not a run folder. {advice}.")
    return folder
