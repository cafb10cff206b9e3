"""What is behind an fsspec URL: its file system, its size and its version."""

from __future__ import annotations

import errno
import gzip
import logging
import os
import re
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tfbridge.errors import Error, FileChangedError, UnsupportedError
from tfbridge.errors import redacted as redacted
from tfbridge.storage import web
from tfbridge.storage.failures import translated
from tfbridge.storage.scrubbing import scrub_client_logs, scrubbed

Result = TypeVar("Result")
StorageOptions: TypeAlias = Mapping[str, Any] | None

RETRIES = 6
FIRST_PAUSE_SECONDS = 0.1
_WHOLE_FILES_BYTES = 256 << 20
_GCS_REQUEST_SECONDS = 120

_URL = re.compile(r"(?!file://)([a-z0-9]+::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_LINK = re.compile(r"::(?=(?:[a-z0-9]+::)*[a-z][a-z0-9+.-]+://)", re.IGNORECASE)
_NAMES_A_VERSION = re.compile(r"[?&](versionId|generation)=|#[0-9]+$")
# What stores call the thing that changes with a file's content, the surest first.
_MARKS = (
    *("ETag", "generation", "blob_id", "xet_hash", "etag", "CRC", "md5", "sha"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "created"),
)

# By process, because a forked child cannot use its parent's connections.
_systems: dict[tuple[Any, ...], Any] = {}
_locks: dict[int, threading.RLock] = {}
# The latest files that could not be read in ranges, by URL and version.
whole_files: dict[tuple[str, object], bytes] = {}

_log = logging.getLogger("tfbridge")


class Version(NamedTuple):
    """A file's size, and whatever its store changes when it is rewritten."""

    size: int
    field: str = ""  # the store's name for `mark`
    mark: str = ""
    is_encoded: bool = False  # it is sent compressed, so it is fetched whole

    @property
    def tag(self) -> str | None:
        """What If-Match can carry. A weak ETag never matches."""
        return self.mark if self.field == "ETag" and self.mark.startswith('"') else None


def is_remote(name: str) -> bool:
    return _URL.match(name) is not None


def is_web(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def is_hub(name: str) -> bool:
    return name.startswith("hf://")


def is_chained(url: str) -> bool:
    return _LINK.search(url) is not None


def links_of(url: str) -> tuple[str, str, str]:
    """The caches before a URL, the link that names its file, and the archives that hold that."""
    start = _URL.match(url)
    assert start
    first = start[0].rfind("::") + 2 if "::" in start[0] else 0
    end = later.start() if (later := _LINK.search(url, start.end())) else len(url)
    return url[:first], url[first:end], url[end:]


def locate(url: str, options: StorageOptions) -> tuple[Any, str]:
    """The file system for a URL, and the path within it."""
    has_secrets = redacted(url) != url
    if has_secrets:
        scrub_client_logs()
    try:
        return _locate(url, options)
    except (ImportError, Error):
        raise
    except ValueError as error:
        failure: Exception = ValueError(f"{redacted(url)}: {scrubbed(str(error), url)}")
    except Exception as error:  # archives and some stores connect at once
        failure = translated(url, error)
    raise failure


def _locate(url: str, options: StorageOptions) -> tuple[Any, str]:
    caches, own, outer = links_of(url)
    # A file system is made for the kind of URL that it is first given.
    place = own.partition("://")[0] if outer else "/".join(own.split("/")[:3])
    key = os.getpid(), caches, place, outer, bool(_NAMES_A_VERSION.search(own)), repr(options)
    if key not in _systems:
        _systems.setdefault(key, _new_system(url, dict(options or {})))
    return _systems[key], _systems[key]._strip_protocol(own)


def _new_system(url: str, options: dict[str, Any]) -> Any:
    import fsspec

    if is_web(url):
        return web.file_system(options)
    system = fsspec.core.url_to_fs(url, **options, skip_instance_cache=True)[0]
    if "s3" in system.protocol and not is_chained(url):
        system.retries = 1  # its own would multiply ours, and never ask for less
    if "gcs" in system.protocol and not is_chained(url):
        system.requests_timeout = system.requests_timeout or _GCS_REQUEST_SECONDS
    return system


def one_at_a_time(url: str) -> AbstractContextManager[Any]:
    """Archives and caches are not made for threads, and the Hub would list a folder on each."""
    if not (is_chained(url) or is_hub(url)):
        return nullcontext()
    return _locks.setdefault(os.getpid(), threading.RLock())


def forget_listings() -> None:
    """The Hub tells a file's version only in its folder's listing, and an archive is opened once.
    Both are kept until a dataset is made, or a file is found to have changed."""
    for key, system in _systems.copy().items():
        if key[0] == os.getpid() and key[3]:
            _systems.pop(key, None)
        elif key[0] == os.getpid():
            system.invalidate_cache()


def with_retries(
    url: str, action: Callable[[], Result], failed: Callable[[], None] = lambda: None
) -> Result:
    for attempt in range(RETRIES + 1):
        try:
            return action()
        except (ImportError, Error):
            raise
        except Exception as error:
            failure = translated(url, error)
        # Raised out here, so that the client's error, which holds the request, is not attached.
        if not isinstance(failure, ConnectionError):
            raise failure
        if attempt < RETRIES:
            _log.info("trying again: %s", failure)
            failed()
            time.sleep(FIRST_PAUSE_SECONDS * 2**attempt)
    raise ConnectionError(f"{failure}; gave up after {RETRIES} retries")


def info(url: str, options: StorageOptions) -> dict[str, Any]:
    caches, own, outer = links_of(url)
    if caches and not outer:  # which would answer in their own ways, or from an old copy
        return info(own, (options or {}).get(own.partition(":")[0]))
    system, path = locate(url, options)
    if is_web(url):
        return with_retries(url, lambda: web.info(system, path))
    if not is_hub(url):
        system.invalidate_cache()
    with one_at_a_time(url):
        return with_retries(url, lambda: dict(system.info(path)))


def entries(folder: str, options: StorageOptions) -> list[dict[str, Any]]:
    """fsspec's own `glob` and `find` leave out a folder whose listing fails."""
    system, path = locate(folder, options)
    with one_at_a_time(folder):
        listed: list[dict[str, Any]] = with_retries(folder, lambda: system.ls(path, detail=True))
    return [entry for entry in listed if entry["name"].strip("/") != path.strip("/")]


def describe(url: str, options: StorageOptions) -> Version:
    found = info(url, options)
    version = version_in(found)
    encoding = str(found.get("Content-Encoding") or found.get("contentEncoding") or "identity")
    if encoding.lower() not in ("identity", "gzip"):
        problem = f"the server sends it with Content-Encoding {encoding}; store it plain or as gzip"
        raise UnsupportedError.at(url, problem)
    # Records are read from gzip as a stream, so those need not be held.
    name = redacted(url).rpartition("/")[2].lower()
    is_stream = is_web(url) and version.size >= 0 and ("tfr" in name or name.endswith(".gz"))
    if encoding.lower() == "gzip" and not is_stream:
        version = version._replace(is_encoded=True)
        content = whole_files.get((url, version._replace(size=0)))
        return version._replace(size=len(content or fetch_encoded(url, options, version)))
    if version.size < 0:
        problem = "the server does not give the file's size, so it cannot be read in ranges"
        raise OSError(errno.EIO, f"{redacted(url)}: {problem}")
    return version


def version_in(found: Mapping[str, Any]) -> Version:
    field = next((name for name in _MARKS if found.get(name)), "")
    size = -1 if found.get("size") is None else int(found["size"])
    return Version(size, field, str(found.get(field, "")))


def fetch_encoded(url: str, options: StorageOptions, version: Version) -> bytes:
    system, path = locate(url, options)

    def fetch() -> bytes:
        if not is_web(url):
            return bytes(system.cat_file(path))  # whose client inflates it
        try:
            return gzip.decompress(web.request(system, "GET", path, {}).body)
        except (EOFError, zlib.error) as error:
            raise OSError(str(error)) from None

    content = with_retries(url, fetch)
    if version.mark:
        system.invalidate_cache()
        if version_in(info(url, options)).mark != version.mark:
            raise FileChangedError.at(url, FileChangedError.PROBLEM)
        keep_whole(url, version._replace(size=0), content, "sends it compressed")
    return content


def keep_whole(url: str, version: object, content: bytes, reason: str) -> None:
    if not whole_files:
        _log.warning("%s: the server %s, so whole files are held", redacted(url), reason)
    room = _WHOLE_FILES_BYTES - len(content)
    for key, kept in reversed(whole_files.copy().items()):
        room -= len(kept)
        if room < 0:
            whole_files.pop(key, None)
    whole_files[url, version] = content
