"""Copy data from a bucket into the cache, because it is read more than once."""

import logging
import os
import re
from pathlib import Path, PurePosixPath

from filelock import FileLock

from acctrain import UsageError
from acctrain.bucket.client import Bucket
from acctrain.config.recipes import same_value
from acctrain.config.url import Url, locate
from acctrain.deadline.kept_work import note_kept_work
from acctrain.files.prepared.cache import cache_entry
from acctrain.files.prepared.cache_limit import hold, prune, size_limit

log = logging.getLogger(__name__)

_STORES = ("s3", "s3a", "gs", "gcs")
_PATIENCE = 60.0  # seconds without a byte
_FILES_AT_ONCE = 16


def is_url(source: str) -> bool:
    return bool(re.match(r"\w{2,}://", str(source)))


def local_source(source: str) -> str:
    """Return what to open for a source: itself, or a copy of the file, folder or pattern that its URL names."""
    if not is_url(source):
        return source
    url = locate(source)
    if not isinstance(url, Url):
        return str(url)
    if url.protocol not in _STORES:
        raise UsageError(f"Data is read from s3:// and gs:// URLs, but not from {url.protocol}://. Download it first.")
    root, _, name = url.partition("://")[2].partition("/")
    folder = re.sub(r"/?[^/]*[*\[].*", "", name)  # All that is below it may match a pattern.
    bucket = Bucket(Url(f"{url.protocol}://{root}"))
    with bucket.reaching():
        versions = {
            file: version
            for file, version in bucket.versions(folder).items()
            if name in (folder, file) or "**" in name or PurePosixPath("/", file).match(f"/{name}")
        }
        if not versions:
            raise UsageError(f"There is no file or folder {url}. Check the URL, and the credentials' right to list it.")
        with cache_entry([url, sorted(versions.items())]) as entry:
            copy = entry.with_suffix(".data") / root
            _download(bucket, {file: copy / file for file in versions}, entry, url)
    return str(copy / name)


def _download(bucket: Bucket, files: dict[str, Path], entry: Path, url: Url) -> None:
    """Fetch the files that no earlier job has. They stay in the cache for as long as this process lives."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        entry.with_suffix(".used").touch()
        hold(entry.with_suffix(".used"))
        if missing := [name for name, path in files.items() if not path.exists()]:
            log.info("Copying %s to %s.", url, entry.with_suffix(".data"))
            prune(entry.parent, size_limit())
        for start in range(0, len(missing), _FILES_AT_ONCE):
            names = missing[start : start + _FILES_AT_ONCE]
            drafts = {name: entry.with_suffix(f".{os.urandom(4).hex()}.tmp") for name in names}
            try:
                bucket.download(drafts, lambda: None, _PATIENCE)
                for name, draft in drafts.items():
                    if not draft.exists():
                        raise UsageError(f"{bucket.url / name} was deleted while it was read. Run the command again.")
                    files[name].parent.mkdir(parents=True, exist_ok=True)
                    draft.replace(files[name])
            finally:
                for draft in drafts.values():
                    draft.unlink(missing_ok=True)
            note_kept_work(f"{len(files) - len(missing) + start + len(names):,} files of {url} are copied")


def same_source(recorded: str | None, source: str) -> bool:
    """Return whether a source is the one that a run has recorded, perhaps on another machine."""
    return same_value(recorded, source)
