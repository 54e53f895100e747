"""This module holds what differs from one kind of store to the next. The coroutines run on fsspec's event loop."""

import logging
from collections.abc import Collection
from typing import Any

import fsspec
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from acctrain.config.url import Url
from acctrain.errors import require

FILES_AT_ONCE = 4
_PARTS_AT_ONCE = 4
_PART_BYTES = 8 << 20  # s3fs holds each part in memory
_MAX_PARTS = 10_000
_MIN_PART_BYTES = 5 << 20  # S3 accepts a smaller part only as an upload's last


class Protocol:
    """A protocol adapts one of fsspec's file systems. This base class serves any of them, but only for reading."""

    holds_runs = False
    """This says whether the store has atomic replacement and conditional creation, both of which a lease needs."""

    def __init__(self, url: Url) -> None:
        self.blocking, self.root = self._open(url, skip_instance_cache=True, use_listings_cache=False)
        is_async = self.blocking.async_impl
        self.fs = self.blocking if is_async else AsyncFileSystemWrapper(self.blocking, asynchronous=True)

    def _open(self, url: Url, **options: Any) -> tuple[Any, str]:
        return fsspec.url_to_fs(url, **options)

    def upload_options(self, size: int) -> dict[str, Any]:
        return {}

    def is_lasting(self, error: BaseException) -> bool:
        """Return whether trying again is of no use."""
        return isinstance(error, PermissionError | FileNotFoundError) or "Credential" in type(error).__name__

    def lost_race(self, error: OSError) -> bool:
        """Return whether a conditional write has failed because another writer was first."""
        return isinstance(error, FileExistsError)

    async def list_top(self) -> list[str]:
        return await self.fs._ls(self.root, detail=False)

    async def splice(self, path: str, keep: int, data: bytes) -> None:
        """Replace all that follows a file's first `keep` bytes, in one step."""
        kept = await self.fs._cat_file(path, start=0, end=keep) if keep else b""
        await self.fs._pipe_file(path, kept + data)

    async def abort_unfinished(self, names: Collection[str]) -> None:
        """Drop the parts of unfinished uploads to these files and folders. Most stores let them expire."""


class S3(Protocol):
    """This protocol serves Amazon S3 and compatible stores, through s3fs."""

    holds_runs = True

    def _open(self, url: Url, **options: Any) -> tuple[Any, str]:
        require("s3fs", "s3")
        fs, root = super()._open(url, **options)
        fs.retries = 2  # These come on top of botocore's.
        fs.read_timeout = 600  # A slow link outlasts the default of 15 s.
        # With botocore's ten connections, the lease would queue behind the parts of a checkpoint.
        fs.config_kwargs = fs.config_kwargs | {"max_pool_connections": 2 * FILES_AT_ONCE * _PARTS_AT_ONCE}
        return fs, root

    def upload_options(self, size: int) -> dict[str, Any]:
        parts_in_one = size // (_PART_BYTES * _MAX_PARTS) + 1
        return {"chunksize": _PART_BYTES * parts_in_one, "max_concurrency": _PARTS_AT_ONCE}

    def lost_race(self, error: OSError) -> bool:
        """Recognize status 412, or 409 while the other write is under way. s3fs knows only Amazon's kind of 412."""
        response = getattr(error.__cause__, "response", None) or {}
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode") in (409, 412)

    async def list_top(self) -> list[str]:
        """List the top without `_ls`, which for a new prefix goes on to list all that its parent holds."""
        if found := await self.fs._lsdir(self.root):
            return [entry["name"] for entry in found]
        return [self.root] if await self.fs._isfile(self.root) else []

    async def splice(self, path: str, keep: int, data: bytes) -> None:
        if keep < _MIN_PART_BYTES:
            return await super().splice(path, keep, data)
        bucket, key, _ = self.fs.split_path(path)
        call = self.fs._call_s3
        location = {"Bucket": bucket, "Key": key}
        created = await call("create_multipart_upload", **location)
        upload = location | {"UploadId": created["UploadId"]}
        source = {"CopySource": location, "CopySourceRange": f"bytes=0-{keep - 1}"}
        copied = await call("upload_part_copy", PartNumber=1, **source, **upload)
        parts = [{"PartNumber": 1, "ETag": copied["CopyPartResult"]["ETag"]}]
        if data:
            appended = await call("upload_part", PartNumber=2, Body=data, **upload)
            parts.append({"PartNumber": 2, "ETag": appended["ETag"]})
        await call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)

    async def abort_unfinished(self, names: Collection[str]) -> None:
        """Abort the multipart uploads that s3fs leaves behind when it is cancelled. S3 bills them for ever."""
        bucket, key, _ = self.fs.split_path(self.root)
        prefix = f"{key}/" if key else ""
        listing = await self.fs._call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in listing.get("Uploads", ()):
            if upload["Key"].removeprefix(prefix).partition("/")[0] in names:
                location = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                await self.fs._call_s3("abort_multipart_upload", **location)


class Gcs(Protocol):
    """This protocol serves Google Cloud Storage, through gcsfs."""

    holds_runs = True

    def _open(self, url: Url, **options: Any) -> tuple[Any, str]:
        """Open gcsfs's plain class. The registered one asks over gRPC for the kind of bucket, which can take 30 s."""
        fs = require("gcsfs", "gcs").core.GCSFileSystem(**options)
        logger = logging.getLogger("gcsfs")  # It logs a traceback for each error that it then raises.
        logger.setLevel(logger.level or logging.CRITICAL)
        return fs, url.partition("://")[2]

    def upload_options(self, size: int) -> dict[str, Any]:
        return {"chunksize": _PART_BYTES}

    def is_lasting(self, error: BaseException) -> bool:
        is_denied = str(error).startswith("Forbidden") or getattr(error, "code", None) in (401, 403)
        return is_denied or super().is_lasting(error)

    async def splice(self, path: str, keep: int, data: bytes) -> None:
        """Append inside the store if nothing has to be cut off, since it can join objects but cannot cut one."""
        size = (await self.fs._info(path))["size"] if keep else 0
        tail = await self.fs._cat_file(path, start=keep, end=size) if keep < size else b""
        if not keep or not data.startswith(tail):
            return await super().splice(path, keep, data)
        appendix = f"{self.root}/.appendix"
        await self.fs._pipe_file(appendix, data.removeprefix(tail))
        await self.fs._merge(path, [path, appendix])
        await self.fs._rm_file(appendix)


class Azure(Protocol):
    """This protocol serves Azure Blob Storage."""

    holds_runs = True


_BY_NAME = {"s3": S3, "s3a": S3, "gs": Gcs, "gcs": Gcs, "az": Azure, "abfs": Azure, "abfss": Azure}


def protocol_of(url: Url) -> type[Protocol]:
    return _BY_NAME.get(url.protocol, Protocol)
