"""Where a run is: a folder's path, or the URL of a folder in an object store."""

import re
from pathlib import Path

from acctrain.errors import UsageError

_KEEP_NOTHING = ("memory", "data", "dask", "blockcache", "cached", "filecache", "simplecache")


class Url(str):
    """The URL of a folder in an object store. It joins with `/`, as a path does."""

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}")

    @property
    def protocol(self) -> str:
        return self.partition(":")[0]

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]


def locate(place: Path | str) -> Path | Url:
    """Return a place as a path or a URL. `Path("s3://bucket/run")` has lost a slash, and is a URL all the same."""
    found = re.fullmatch(r"(?P<protocol>[a-zA-Z][\w+.:-]+):(?P<slashes>/+)(?P<rest>.*?)/*", str(place), re.DOTALL)
    if not found:
        return Path(place)
    protocol = found["protocol"].lower()
    rest = found["rest"]
    if protocol in ("file", "local"):
        lost_a_slash = isinstance(place, Path) and rest.startswith("localhost/")
        return _file_url(rest, has_host=len(found["slashes"]) == 2 or lost_a_slash)
    if protocol in _KEEP_NOTHING:
        raise UsageError(
            f"{protocol}:// keeps nothing once the process has ended. Give a folder, or a URL such as s3://bucket/run."
        )
    if re.search(r":.*@|\?", rest):  # It would be printed and written down, so this message leaves it out.
        raise UsageError(
            f"The {protocol} URL holds a password or a query. Give only the bucket and the folder. Credentials and the "
            "endpoint come from the store's own variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    if not rest or ":" in protocol or ".." in rest.split("/"):
        raise UsageError(f"{place} does not name a folder in a bucket. Give a URL such as s3://bucket/run.")
    return Url(f"{protocol}://{re.sub('/+', '/', rest)}")


def _file_url(rest: str, *, has_host: bool) -> Path:
    host, _, path = rest.partition("/")
    if not has_host or host.lower() == "localhost":
        return Path("/", path if has_host else rest)
    if host in (".", "..", "~"):
        return Path(rest)
    raise UsageError(
        f"file://{rest} names the host {host}. For a folder on this machine, give its path, or file:/// and its "
        "absolute path."
    )


def local_path(place: Path | str, what: str) -> Path:
    """Return the path of something that has to be on a disk, and refuse a URL. `what` names it in the message."""
    if isinstance(path := locate(place), Url):
        raise UsageError(f"{what} cannot be a URL, and {path} is one. Give a path on this machine.")
    return path
