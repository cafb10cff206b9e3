"""Files behind fsspec URLs, read in large ranges that survive dropped connections."""

from __future__ import annotations

import io
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Result = TypeVar("Result")

RETRIES = 6
FIRST_PAUSE_SECONDS = 0.1
_FIRST_REQUEST_BYTES = 1 << 16
_LARGEST_REQUEST_BYTES = 8 << 20
_SMALLEST_REQUEST_BYTES = 1 << 10

_URL = re.compile(r"(?!file://)([a-z0-9]+::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# By process, because a forked child cannot use its parent's connections.
_systems: dict[tuple[int, str, str], Any] = {}


def is_remote(name: str) -> bool:
    return _URL.match(name) is not None


def is_web(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def locate(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """The file system for a URL, and the path within it."""
    import fsspec

    if "::" in url.partition("://")[0]:
        return fsspec.core.url_to_fs(url, **(options or {}))  # type: ignore[no-any-return]
    key = os.getpid(), "/".join(url.split("/")[:3]), repr(options)
    if key not in _systems:
        _systems[key] = fsspec.core.url_to_fs(url, **(options or {}))[0]
    return _systems[key], _systems[key]._strip_protocol(url)


def with_retries(
    url: str, action: Callable[[], Result], failed: Callable[[], None] = lambda: None
) -> Result:
    """Each store's client raises its own classes, so all but the plainly final are tried again."""
    for attempt in range(RETRIES + 1):
        try:
            return action()
        except Exception as error:
            # fsspec reports a web server that it could not reach as a missing file.
            cause = (
                error.__cause__ if isinstance(error, FileNotFoundError) and is_web(url) else None
            )
            status = getattr(cause or error, "status", None)
            refused = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
            if refused or (
                isinstance(error, FileNotFoundError | PermissionError | ImportError) and not cause
            ):
                raise (
                    error
                    if isinstance(error, OSError | ImportError)
                    else OSError(f"{url}: {error}")
                ) from None
            if attempt == RETRIES:
                raise ConnectionError(
                    f"{url}: giving up after {RETRIES} retries: {cause or error!r}"
                ) from error
        failed()
        time.sleep(FIRST_PAUSE_SECONDS * 2**attempt)
    raise AssertionError


def describe(url: str, options: Mapping[str, Any] | None) -> tuple[int, str]:
    """A file's size, and whatever its store changes when it is rewritten."""
    system, path = locate(url, options)
    system.invalidate_cache()
    info = with_retries(url, lambda: system.info(path))
    if info.get("size") is None:
        raise OSError(
            f"{url}: the server does not give the file's size, so it cannot be read in ranges"
        )
    names = ("ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime", "created")
    return int(info["size"]), repr([str(info[name]) for name in names if name in info][:1])


class RemoteStream(io.RawIOBase):
    """Requests grow while reading is sequential, and shrink while connections drop."""

    def __init__(self, url: str, options: Mapping[str, Any] | None, size: int, stop: int | None):
        self._url, self._options, self._size = url, options, size
        self._stop = size if stop is None else stop  # nothing after this is fetched ahead
        self._position = self._start = 0
        self._block = b""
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
        sequential = self._block and self._position == self._start + len(self._block)
        self._ahead = (
            min(4 * max(self._ahead, wanted), _LARGEST_REQUEST_BYTES)
            if sequential
            else _FIRST_REQUEST_BYTES
        )
        self._block, self._start = b"", self._position
        size = min(max(wanted, self._ahead), self._most, self._stop - self._position)

        def request() -> bytes:
            system, path = locate(self._url, self._options)
            block: bytes = system.cat_file(path, start=self._start, end=self._start + size)
            if len(block) == self._size:  # a server that ignores ranges sends everything
                self._start = 0
            elif len(block) != size:
                raise OSError(f"asked for {size} bytes and got {len(block)}")
            return block

        def shrink() -> None:
            nonlocal size
            self._most = size = min(size, max(size // 8, _SMALLEST_REQUEST_BYTES))

        self._block = with_retries(self._url, request, shrink)
        self._most = min(self._most + self._most // 8, _LARGEST_REQUEST_BYTES)
