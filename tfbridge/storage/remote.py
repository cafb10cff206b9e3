"""Files behind fsspec URLs, read in large ranges that survive dropped connections."""

from __future__ import annotations

import copy
import errno
import io
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from tfbridge.errors import FileChangedError
from tfbridge.errors import redacted as redacted
from tfbridge.storage.scrubbing import scrub_client_logs, scrubbed

Result = TypeVar("Result")

RETRIES = 6
FIRST_PAUSE_SECONDS = 0.1
_FIRST_REQUEST_BYTES = 1 << 16
_LARGEST_REQUEST_BYTES = 8 << 20
_SMALLEST_REQUEST_BYTES = 1 << 10
_WHOLE_FILES_BYTES = 256 << 20
_CHANGED_STATUSES = (412, 416)  # If-Match failed, or the range is now past the end

_URL = re.compile(r"(?!file://)([a-z0-9]+::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_CHAINED = re.compile(r"::[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# By process, because a forked child cannot use its parent's connections.
_systems: dict[tuple[int, str, str], Any] = {}
# The latest files from servers that ignore ranges, by URL and version.
_whole_files: dict[tuple[str, object], bytes] = {}

_log = logging.getLogger("tfbridge")


class Version(NamedTuple):
    """A file's size, and whatever its store changes when it is rewritten."""

    size: int
    field: str = ""  # the store's name for `mark`
    mark: str = ""

    @property
    def tag(self) -> str | None:
        """What If-Match can carry. A weak ETag never matches."""
        return self.mark if self.field == "ETag" and self.mark.startswith('"') else None


def is_remote(name: str) -> bool:
    return _URL.match(name) is not None


def is_web(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def locate(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """The file system for a URL, and the path within it."""
    if redacted(url) == url:
        return _locate(url, options)
    scrub_client_logs()
    try:
        return _locate(url, options)
    except ImportError:
        raise
    except ValueError as error:
        failure: Exception = ValueError(f"{redacted(url)}: {scrubbed(str(error), url)}")
    except Exception as error:  # archives and some stores connect at once
        failure = _translated(url, error)
    raise failure


def _locate(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    import fsspec

    if _CHAINED.search(url):
        return fsspec.core.url_to_fs(url, **(options or {}))  # type: ignore[no-any-return]
    key = os.getpid(), "/".join(url.split("/")[:3]), repr(options)
    if key not in _systems:
        own = {**(options or {}), "skip_instance_cache": True}
        if is_web(url):  # ranges must count stored bytes
            own["headers"] = {"Accept-Encoding": "identity", **own.get("headers", {})}
        system = fsspec.core.url_to_fs(url, **own)[0]
        if "s3" in system.protocol:
            system.retries = 1  # its own would multiply ours, and never ask for less
        _systems.setdefault(key, system)
    return _systems[key], _systems[key]._strip_protocol(url)


def with_retries(
    url: str, action: Callable[[], Result], failed: Callable[[], None] = lambda: None
) -> Result:
    """Each store's client raises its own classes, so all but the plainly final are tried again."""
    for attempt in range(RETRIES + 1):
        try:
            return action()
        except (ImportError, FileChangedError):
            raise
        except Exception as error:
            failure = _translated(url, error)
        # Raised out here, so that the client's error, which holds the request, is not attached.
        if not isinstance(failure, ConnectionError):
            raise failure
        if attempt < RETRIES:
            _log.info("trying again: %s", failure)
            failed()
            time.sleep(FIRST_PAUSE_SECONDS * 2**attempt)
    raise ConnectionError(f"{failure}; gave up after {RETRIES} retries")


def _translated(url: str, error: BaseException) -> OSError:
    """A ConnectionError if trying again may help."""
    if isinstance(error, FileNotFoundError) and is_web(url):
        error = error.__cause__ or error  # fsspec reports any failure as a missing file
    status = getattr(error, "status", None)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(f"no such file or directory: {redacted(url)!r}")
    message = f"{redacted(url)}: {type(error).__name__}: {scrubbed(str(error), url)}"
    if isinstance(error, PermissionError) or status in (401, 403):
        return PermissionError(f"{message}; check the credentials in storage_options")
    if isinstance(status, int) and 400 <= status < 500 and status not in (408, 429):
        return OSError(errno.EIO, message)  # without a number, it would pass for damage in h5py
    return ConnectionError(message)


def info(url: str, options: Mapping[str, Any] | None) -> dict[str, Any]:
    system, path = locate(url, options)
    system.invalidate_cache()
    return with_retries(url, lambda: dict(system.info(path)))


def describe(url: str, options: Mapping[str, Any] | None) -> Version:
    return _version_of(url, info(url, options))


def _version_of(url: str, found: Mapping[str, Any]) -> Version:
    if found.get("size") is None:
        problem = "the server does not give the file's size, so it cannot be read in ranges"
        raise OSError(errno.EIO, f"{redacted(url)}: {problem}")
    names = ("ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime", "created")
    field = next((name for name in names if name in found), "")
    return Version(int(found["size"]), field, str(found.get(field, "")))


def _read_range(
    url: str, options: Mapping[str, Any] | None, version: Version, start: int, stop: int
) -> bytes | None:
    """None if the file is no longer that version. Only S3 and the web say so in their reply."""
    from fsspec.asyn import sync

    system, path = _locate(url, options)
    span = f"bytes={start}-{stop - 1}"
    block: bytes | None
    if is_web(url) and not _CHAINED.search(url):
        block = sync(system.loop, _web_range, system, path, version, span)
    elif "s3" in system.protocol and version.tag and not _CHAINED.search(url):
        block = _s3_range(system, path, version, span)
    else:
        block = system.cat_file(path, start=start, end=stop)
        system.invalidate_cache()
        block = block if _version_of(url, system.info(path)) == version else None
    return block


async def _web_range(system: Any, url: str, version: Version, span: str) -> bytes | None:
    headers = {**system.kwargs.get("headers", {}), "Range": span}
    headers |= {"If-Match": version.tag} if version.tag else {}
    session = await system.set_session()
    request = {**system.kwargs, "headers": headers}
    async with session.get(system.encode_url(url), **request) as reply:
        if reply.status in _CHANGED_STATUSES:
            return None
        reply.raise_for_status()
        return await reply.read() if _is_of(version, reply.headers) else None


def _s3_range(system: Any, path: str, version: Version, span: str) -> bytes | None:
    from fsspec.asyn import sync

    bucket, key, version_id = system.split_path(path)
    request = {"Bucket": bucket, "Key": key, "Range": span, "IfMatch": version.tag}
    request |= {"VersionId": version_id} if version_id else {}
    try:
        reply = system.call_s3("get_object", **request, **system.req_kw)
    except OSError as error:
        details = getattr(error.__cause__, "response", None) or {}
        if details.get("ResponseMetadata", {}).get("HTTPStatusCode") in _CHANGED_STATUSES:
            return None
        raise

    async def content() -> bytes | None:
        try:
            return await reply["Body"].read() if _is_of(version, reply) else None
        finally:
            reply["Body"].close()

    block: bytes | None = sync(system.loop, content)
    return block


def _is_of(version: Version, headers: Mapping[str, str]) -> bool:
    """For servers that ignore If-Match, or give no ETag that it could carry."""
    size = headers.get("Content-Range", "").rpartition("/")[2]
    marks = {mark.removeprefix("W/") for mark in (headers.get(version.field), version.mark) if mark}
    return len(marks) < 2 and (not size.isdecimal() or int(size) == version.size)


def _keep_whole(url: str, version: object, content: bytes) -> None:
    if not _whole_files:
        _log.warning("%s: the server ignores ranges, so whole files are held", redacted(url))
    room = _WHOLE_FILES_BYTES - len(content)
    for key, kept in reversed(_whole_files.copy().items()):
        room -= len(kept)
        if room < 0:
            _whole_files.pop(key, None)
    _whole_files[url, version] = content


class RemoteStream(io.RawIOBase):
    """Requests grow while reading is sequential, and shrink while connections drop.

    Every byte is of one version of the file.
    """

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any] | None,
        version: Version,
        stop: int | None,
        read_ahead: bool,
    ) -> None:
        self._url, self._options, self._size = url, options, version.size
        self._version, self._read_ahead = version, read_ahead
        self._stop = version.size if stop is None else stop  # nothing after this is fetched ahead
        self._position = self._start = 0
        self._block = b""
        self._failure: OSError | FileChangedError | None = None
        self._ahead, self._most = _FIRST_REQUEST_BYTES, _LARGEST_REQUEST_BYTES

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = int(offset) + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        count = max(min(len(out), self._stop - self._position), 0)
        done = 0
        while done < count:
            if not 0 <= self._position - self._start < len(self._block):
                self._fetch(count - done)
            part = memoryview(self._block)[self._position - self._start :][: count - done]
            out[done : done + len(part)] = part
            done, self._position = done + len(part), self._position + len(part)
        return count

    def _fetch(self, wanted: int) -> None:
        if self._failure:  # FFmpeg reads on after an error, and would wait out the retries anew
            raise copy.copy(self._failure)
        if whole := _whole_files.get((self._url, self._version)):
            self._block, self._start = whole, 0
            return
        sequential = self._block and self._position == self._start + len(self._block)
        self._ahead = (
            min(2 * max(self._ahead, wanted), _LARGEST_REQUEST_BYTES)
            if sequential and self._read_ahead
            else _FIRST_REQUEST_BYTES
        )
        self._block, self._start = b"", self._position
        size = min(max(wanted, self._ahead), self._most, self._stop - self._position)

        def request() -> bytes:
            start = self._start
            block = _read_range(self._url, self._options, self._version, start, start + size)
            if block is None:
                raise FileChangedError.at(self._url, FileChangedError.PROBLEM)
            if size < len(block) == self._size:  # a server that ignores ranges
                _keep_whole(self._url, self._version, block)
                self._start = 0
            elif len(block) != size:
                raise OSError(f"asked for {size} bytes and got {len(block)}")
            return block

        def shrink() -> None:
            nonlocal size
            self._most = max(size // 8, _SMALLEST_REQUEST_BYTES)
            size = min(size, self._most)

        try:
            self._block = with_retries(self._url, request, shrink)
        except (OSError, FileChangedError) as error:
            # A traceback would tie this stream to h5py in a cycle, which crashes at exit.
            self._failure = copy.copy(error)
            raise
        self._most = min(self._most + self._most // 4, _LARGEST_REQUEST_BYTES)
