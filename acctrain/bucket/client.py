"""This module accesses the files under one URL. Unlike fsspec's blocking calls, each can be cancelled or time out."""

import asyncio
import copy
import logging
import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from fsspec.asyn import get_loop
from fsspec.callbacks import Callback

from acctrain.bucket.protocols import FILES_AT_ONCE, protocol_of
from acctrain.config.units import format_duration
from acctrain.config.url import Url
from acctrain.errors import Refusal, RunFailed, UsageError

logger = logging.getLogger(__name__)

TIMEOUT = 10.0  # seconds for a small request, with the client's own retries
_RETRY_SECONDS = 0.5

Watch = Callable[[], None]
"""A watch is called repeatedly while a request is under way, and raises to cancel the request."""

Request = Callable[[], Awaitable[Any]]


class BucketError(RunFailed):
    """A request to the store has failed. `lasting` says that trying again is of no use."""

    def __init__(self, message: str, *, lasting: bool = False) -> None:
        super().__init__(message)
        self.lasting = lasting


class Bucket:
    """A bucket is a blocking client for the files under one URL, which are named relative to that URL."""

    def __init__(self, url: Url) -> None:
        self.url = url
        try:
            self._protocol = protocol_of(url)(url)
        except UsageError:
            raise
        except (ImportError, ValueError, OSError) as error:
            raise UsageError(f"Cannot open {url}: {_reason(error)}. Give a URL such as s3://bucket/run.") from None
        self._fs = self._protocol.fs
        self._root = self._protocol.root
        self._outage = 0.0
        if get_loop().get_exception_handler() is None:
            get_loop().set_exception_handler(_ignore_dropped_connections)

    def with_retries(self, outage: float) -> "Bucket":
        """Return a copy of this client that retries its requests through an outage of that many seconds."""
        client = copy.copy(self)
        client._outage = outage
        return client

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turn a `BucketError` in the block into an error that tells the user what to check."""
        try:
            yield
        except BucketError as error:
            advice = "Check the bucket's name, the credentials and the endpoint."
            kind = Refusal if error.lasting else RunFailed
            raise kind(f"Cannot use {self.url}: {error}. {advice}") from None

    def names(self, watch: Watch | None = None) -> set[str]:
        """Return the names of the files and folders at the top."""
        paths = self._if_there(self._protocol.list_top, watch) or ()
        return {path.rstrip("/").rpartition("/")[2] for path in paths}

    def files(self, folder: str, watch: Watch | None = None) -> list[str]:
        """List all the files below `folder`, by their names from the top. No name leads out of a folder."""
        return list(self.sizes(folder, watch))

    def sizes(self, folder: str, watch: Watch | None = None) -> dict[str, int]:
        """Return the size of each file that `files` lists."""
        return {name: info["size"] for name, info in self._find(folder, watch).items()}

    def size(self, name: str, watch: Watch | None = None) -> int:
        """Return a file's size, which is 0 if it is not there."""
        info = self._if_there(partial(self._fs._info, self._path(name)), watch)
        return info["size"] if info else 0

    def versions(self, folder: str) -> dict[str, str]:
        """Return, for each file that `files` lists, a text that changes with its content."""
        found = self._find(folder, None)
        return {name: f"{info['size']} {info.get('ETag') or info.get('etag')}" for name, info in found.items()}

    def read_part(self, name: str, start: int, stop: int, watch: Watch, timeout: float) -> bytes:
        return self._run([partial(self._fs._cat_file, self._path(name), start=start, end=stop)], watch, timeout)[0]

    def read(self, name: str, watch: Watch | None = None, timeout: float = TIMEOUT) -> bytes | None:
        """Return a file's contents, or None if it is not there."""
        return self._if_there(partial(self._fs._cat_file, self._path(name)), watch, timeout)

    def write(self, name: str, data: bytes, watch: Watch | None = None, timeout: float = TIMEOUT) -> None:
        self._run([partial(self._fs._pipe_file, self._path(name), data)], watch, timeout)

    def create(self, name: str, data: bytes, watch: Watch) -> None:
        """Write a file unless it is there already."""

        async def request() -> None:
            try:
                await self._fs._pipe_file(self._path(name), data, mode="create")
            except OSError as error:
                if not self._protocol.lost_race(error):
                    raise

        self._run([request], watch)

    def splice(self, name: str, keep: int, data: bytes, watch: Watch, timeout: float) -> None:
        """Replace all that follows a file's first `keep` bytes. Where the store can, those stay in it."""
        self._run([partial(self._protocol.splice, self._path(name), keep, data)], watch, timeout)

    def modified(self, name: str, watch: Watch | None = None) -> float:
        """Return when a file was written, by the store's own clock."""
        request = partial(asyncio.to_thread, self._protocol.blocking.modified, self._path(name))
        return self._run([request], watch)[0].timestamp()

    def delete(self, names: Iterable[str], watch: Watch | None = None) -> None:
        async def request(name: str) -> None:
            with suppress(FileNotFoundError):
                await self._fs._rm_file(self._path(name))

        self._run([partial(request, name) for name in names], watch)

    def copy(self, names: Mapping[str, str], watch: Watch, timeout: float) -> None:
        """Copy from each key to its value, inside the store."""
        requests = [partial(self._fs._cp_file, self._path(one), self._path(other)) for one, other in names.items()]
        self._run(requests, watch, timeout)

    def upload(
        self,
        files: Mapping[str, Path],
        watch: Watch,
        timeout: float,
        moved: Callback | None = None,
        arrived: set[str] | None = None,
    ) -> None:
        """Upload files concurrently. `moved` counts the bytes. Names in `arrived` are skipped, and new ones added."""
        moved = moved or Callback()
        arrived = set() if arrived is None else arrived

        async def request(name: str) -> None:
            options = self._protocol.upload_options(os.path.getsize(files[name]))
            await self._fs._put_file(str(files[name]), self._path(name), callback=_FileProgress(moved), **options)
            arrived.add(name)

        self._run([partial(request, name) for name in files if name not in arrived], watch, timeout, moved)

    def download(self, files: Mapping[str, Path], watch: Watch, timeout: float) -> None:
        """Download files concurrently. A file that is not there is skipped."""
        moved = Callback()

        async def request(name: str) -> None:
            files[name].parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                await self._fs._get_file(self._path(name), str(files[name]), callback=_FileProgress(moved))

        self._run([partial(request, name) for name in files], watch, timeout, moved)

    def abort_unfinished(self, names: Collection[str], watch: Watch) -> None:
        """Drop what cancelled or killed uploads to these files and folders have left, if the credentials allow it."""
        try:
            self._run([partial(self._protocol.abort_unfinished, names)], watch)
        except BucketError as error:
            logger.debug("Unfinished uploads were not aborted: %s", error)

    def _find(self, folder: str, watch: Watch | None) -> dict[str, dict[str, Any]]:
        found = self._if_there(partial(self._fs._find, self._path(folder), detail=True), watch) or {}
        named = {path.removeprefix(self._root).removeprefix("/"): info for path, info in found.items()}
        return {name: info for name, info in named.items() if not {"", ".."} & {*name.split("/")}}

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _if_there(self, request: Request, watch: Watch | None, timeout: float = TIMEOUT) -> Any:
        """Return the request's answer, or None where there is no such file or folder."""

        async def tolerant() -> Any:
            with suppress(FileNotFoundError):
                return await request()
            return None

        return self._run([tolerant], watch, timeout)[0]

    def _run(
        self, requests: list[Any], watch: Watch | None, timeout: float = TIMEOUT, moved: Callback | None = None
    ) -> list[Any]:
        """Run the requests concurrently, and retry them all for as long as this client waits out an outage."""
        end = monotonic() + self._outage
        is_first = True
        while True:
            try:
                return self._run_once(requests, watch, timeout, moved)
            except BucketError as error:
                if error.lasting or monotonic() >= end:
                    raise
                if is_first:
                    left = format_duration(end - monotonic())
                    logger.warning("Cannot reach %s: %s. Trying again for %s.", self.url, error, left)
            is_first = False
            time.sleep(_RETRY_SECONDS)
            if watch:
                watch()

    def _run_once(
        self, requests: list[Request], watch: Watch | None, timeout: float, moved: Callback | None
    ) -> list[Any]:
        """Run the requests once. Fail after `timeout` seconds in which none has ended and no byte has moved."""
        answers: list[Any] = []

        async def run_one(request: Request, slots: asyncio.Semaphore) -> None:
            async with slots:
                answers.append(await request())

        async def run_all() -> None:
            slots = asyncio.Semaphore(FILES_AT_ONCE)
            async with asyncio.TaskGroup() as tasks:
                for request in requests:
                    tasks.create_task(run_one(request, slots))

        future = asyncio.run_coroutine_threadsafe(run_all(), get_loop())
        last_progress = None
        since = monotonic()
        try:
            while not wait([future], 0.05).done:
                if watch:
                    watch()
                progress = (len(answers), moved and moved.value)
                if progress != last_progress:
                    last_progress = progress
                    since = monotonic()
                elif monotonic() - since > timeout:
                    raise BucketError(f"the store has not answered for {format_duration(timeout)}")
        finally:
            future.cancel()
        errors = future.exception()
        if isinstance(errors, BaseExceptionGroup):
            error = errors.exceptions[0]
            raise BucketError(_reason(error), lasting=self._protocol.is_lasting(error)) from error
        return answers


class _FileProgress(Callback):
    """This callback adds one file's progress to a total. gcsfs sets a callback's value, where s3fs adds to it."""

    def __init__(self, total: Callback) -> None:
        super().__init__()
        self._total = total
        self._added = 0

    def call(self, *_: Any, **__: Any) -> None:
        self._total.relative_update(self.value - self._added)
        self._added = self.value


def _ignore_dropped_connections(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Keep asyncio from printing the task that aiohttp leaves for a dropped connection. The request reports it."""
    if not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)


def _reason(error: BaseException) -> str:
    """Return an error in one line. gcsfs has the request in its first, and the store's answer in its second."""
    reason = ": ".join(str(error).strip().splitlines()[:2]).rstrip(".") or type(error).__name__
    return f"{reason} does not exist" if isinstance(error, FileNotFoundError) and " " not in reason else reason
