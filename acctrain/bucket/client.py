"""The files under one URL. Unlike fsspec's blocking calls, each can be given up, and none waits for ever."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import fsspec
from fsspec.asyn import get_loop
from fsspec.callbacks import Callback
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from acctrain.config.units import format_duration
from acctrain.config.url import Url
from acctrain.errors import Refusal, RunFailed, UsageError, first_line, require

PATIENCE = 10.0  # seconds for a small request, with the client's own retries

_PACKAGES = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
_FILES_AT_ONCE, _PARTS_AT_ONCE = 4, 4
_PART_BYTES, _MOST_PARTS = 8 << 20, 10_000  # S3 wants parts of 5 MiB or more, and s3fs holds each in memory

Watch = Callable[[], None]
"""Called while a request is under way. It raises to give the request up."""


class BucketError(RunFailed):
    def __init__(self, message: str, *, lasting: bool = False) -> None:
        super().__init__(message)
        self.lasting = lasting


class Bucket:
    def __init__(self, url: Url) -> None:
        self.url, self._package = url, _PACKAGES.get(url.protocol, ("", ""))[0]
        if self._package:
            require(*_PACKAGES[url.protocol])
        try:
            self._plain, self._root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        except (ImportError, ValueError, OSError) as error:
            raise UsageError(f"Cannot open {url}: {_reason(error)}. Give a URL such as s3://bucket/run.") from None
        if get_loop().get_exception_handler() is None:
            get_loop().set_exception_handler(_ignore_dropped_connections)
        self._fs = self._plain if self._plain.async_impl else AsyncFileSystemWrapper(self._plain, asynchronous=True)
        if self._package == "s3fs":  # its retries come on top of botocore's, and a slow link outlasts its 15 s
            self._fs.retries, self._fs.read_timeout = 2, 600

    @property
    def replaces_in_one_step(self) -> bool:
        """Whether an upload that is cut short leaves the earlier file, as it does in an object store."""
        return bool(self._package)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """For requests that are not tried again: their error is the user's to act on."""
        try:
            yield
        except BucketError as error:
            advice = "Check the bucket's name, the credentials and the endpoint."
            raise (Refusal if error.lasting else RunFailed)(f"Cannot use {self.url}: {error}. {advice}") from None

    def names(self, watch: Watch | None = None) -> set[str]:
        """Of the files and folders at the top."""
        paths = self._if_there(partial(self._fs._ls, self._root, detail=False), watch) or ()
        return {path.rstrip("/").rpartition("/")[2] for path in paths}

    def files(self, folder: str, watch: Watch | None = None) -> list[str]:
        """List all the files below `folder`, by their names from the top. No name leads out of a folder."""
        return list(self.sizes(folder, watch))

    def sizes(self, folder: str, watch: Watch | None = None) -> dict[str, int]:
        """Return the size of each file that `files` lists."""
        return {name: facts["size"] for name, facts in self._find(folder, watch).items()}

    def versions(self, folder: str) -> dict[str, str]:
        """Return, for each file that `files` lists, a text that changes with its content."""
        found = self._find(folder, None)
        return {name: f"{facts['size']} {facts.get('ETag') or facts.get('etag')}" for name, facts in found.items()}

    def read_part(self, name: str, start: int, stop: int, watch: Watch, patience: float) -> bytes:
        return self._run([partial(self._fs._cat_file, self._path(name), start=start, end=stop)], watch, patience)[0]

    def read(self, name: str, watch: Watch | None = None) -> bytes | None:
        return self._if_there(partial(self._fs._cat_file, self._path(name)), watch)

    def write(self, name: str, data: bytes, watch: Watch | None = None, *, exclusive: bool = False) -> bool:
        """False if it was to be `exclusive`, and somebody else was first."""

        async def request() -> bool:
            await self._make_room(name)
            try:
                await self._fs._pipe_file(self._path(name), data, mode="create" if exclusive else "overwrite")
            except OSError as error:  # S3 answers 412, or 409 while the other's write is under way
                if exclusive and (isinstance(error, FileExistsError) or "Conflict" in str(error.__cause__)):
                    return False
                raise
            return True

        return self._run([request], watch)[0]

    def modified(self, name: str, watch: Watch | None = None) -> float:
        """By the store's own clock."""
        return self._run([lambda: asyncio.to_thread(self._plain.modified, self._path(name))], watch)[0].timestamp()

    def delete(self, names: Iterable[str], watch: Watch | None = None) -> None:
        async def request(name: str) -> None:
            with suppress(FileNotFoundError):
                await self._fs._rm_file(self._path(name))

        self._run([partial(request, name) for name in names], watch)

    def copy(self, names: Mapping[str, str], watch: Watch, patience: float) -> None:
        """From each key to its value, inside the store."""

        async def request(source: str) -> None:
            await self._make_room(names[source])
            await self._fs._cp_file(self._path(source), self._path(names[source]))

        self._run([partial(request, name) for name in names], watch, patience)

    def upload(self, files: Mapping[str, Path], watch: Watch, patience: float, moved: Callback | None = None) -> None:
        """Side by side. `moved` counts the bytes."""
        moved = moved or Callback()

        async def request(name: str) -> None:
            part = _PART_BYTES * (os.path.getsize(files[name]) // (_PART_BYTES * _MOST_PARTS) + 1)
            options = {"s3fs": {"chunksize": part, "max_concurrency": _PARTS_AT_ONCE}, "gcsfs": {"chunksize": part}}
            await self._make_room(name)
            await self._fs._put_file(
                str(files[name]), self._path(name), callback=moved, **options.get(self._package, {})
            )

        self._run([partial(request, name) for name in files], watch, patience, moved)

    def download(self, files: Mapping[str, Path], watch: Watch, patience: float) -> None:
        """Side by side. A file that is not there is passed over."""
        moved = Callback()

        async def request(name: str) -> None:
            files[name].parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                await self._fs._get_file(self._path(name), str(files[name]), callback=moved)

        self._run([partial(request, name) for name in files], watch, patience, moved)

    def _find(self, folder: str, watch: Watch | None) -> dict[str, dict[str, Any]]:
        found = self._if_there(partial(self._fs._find, self._path(folder), detail=True), watch) or {}
        named = {path.removeprefix(self._root).removeprefix("/"): facts for path, facts in found.items()}
        return {name: facts for name, facts in named.items() if not {"", ".."} & {*name.split("/")}}

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    async def _make_room(self, name: str) -> None:
        """Only where folders are real. s3fs would make the bucket."""
        if self._fs is not self._plain:
            await self._fs._makedirs(self._path(name).rpartition("/")[0], exist_ok=True)

    def _if_there(self, request: Callable[[], Awaitable[Any]], watch: Watch | None) -> Any:
        """None where there is no such file or folder."""

        async def tolerant() -> Any:
            with suppress(FileNotFoundError):
                return await request()
            return None

        return self._run([tolerant], watch)[0]

    def _run(
        self,
        requests: list[Callable[[], Awaitable[Any]]],
        watch: Watch | None,
        patience: float = PATIENCE,
        moved: Callback | None = None,
    ) -> list[Any]:
        """Fails after `patience` seconds in which no request has ended and no byte has moved."""
        answers: list[Any] = []

        async def in_turn(request: Callable[[], Awaitable[Any]], turns: asyncio.Semaphore) -> None:
            async with turns:
                answers.append(await request())

        async def all_of_them() -> None:
            turns = asyncio.Semaphore(_FILES_AT_ONCE)
            async with asyncio.TaskGroup() as tasks:
                for request in requests:
                    tasks.create_task(in_turn(request, turns))

        future = asyncio.run_coroutine_threadsafe(all_of_them(), get_loop())
        seen, since = None, monotonic()
        try:
            while not wait([future], 0.05).done:
                if watch:
                    watch()
                if (progress := (len(answers), moved and moved.value)) != seen:
                    seen, since = progress, monotonic()
                elif monotonic() - since > patience:
                    raise BucketError(f"the store has not answered for {format_duration(patience)}")
        finally:
            future.cancel()
        if isinstance(errors := future.exception(), BaseExceptionGroup):
            error = errors.exceptions[0]
            lasting = isinstance(error, PermissionError | FileNotFoundError) or "Credential" in type(error).__name__
            raise BucketError(_reason(error), lasting=lasting) from error
        return answers


def _ignore_dropped_connections(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """aiohttp leaves a task behind for each, whose traceback asyncio would print. The request reports it too."""
    if not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)


def _reason(error: BaseException) -> str:
    return first_line(error).rstrip(".") or type(error).__name__
