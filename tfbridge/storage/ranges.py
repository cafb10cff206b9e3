"""Fetches a range of one version of a remote file, in the way that its store allows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfbridge.errors import FileChangedError
from tfbridge.storage import remote, web
from tfbridge.storage.failures import reply_of
from tfbridge.storage.remote import StorageOptions, Version

_CHANGED_STATUSES = (412, 416)  # If-Match failed, or the range is now past the end


class Ranges:
    """Any thread may fetch. A server that ignores ranges gives the whole file."""

    def __init__(self, url: str, options: StorageOptions, version: Version) -> None:
        self._url, self._options, self._version = url, options, version
        self._chained: Any = (
            None  # kept open, or a deflated member would be inflated anew each time
        )

    def fetch(self, start: int, stop: int) -> bytes:
        url, version = self._url, self._version
        system, path = remote.locate(url, self._options)
        span = f"bytes={start}-{stop - 1}"
        block: bytes | None
        if version.is_encoded:
            block = remote.fetch_encoded(url, self._options, version)
            block = block if len(block) == version.size else None
        elif remote.is_chained(url):
            block = self._through_chain(system, path, start, stop)
        elif remote.is_web(url):
            condition = {"If-Match": version.tag} if version.tag else {}
            reply = web.request(system, "GET", path, {"Range": span, **condition})
            is_same = reply.status not in _CHANGED_STATUSES and _is_of(version, reply.headers)
            block = reply.body if is_same else None
        elif remote.is_hub(url):
            block = self._from_hub(system, path, span)
        elif "s3" in system.protocol and version.tag:
            block = _from_s3(system, path, version, span)
        else:
            block = system.cat_file(path, start=start, end=stop)
            system.invalidate_cache()
            block = block if remote.version_in(system.info(path)) == version else None
        if block is None:
            remote.forget_listings()
            raise FileChangedError.at(url, FileChangedError.PROBLEM)
        return block

    def close(self) -> None:
        chained, self._chained = self._chained, None
        if chained:
            chained.close()

    def _through_chain(self, system: Any, path: str, start: int, stop: int) -> bytes | None:
        with remote.one_at_a_time(self._url):
            file, self._chained = self._chained or system.open(path, "rb"), None
            file.seek(start)
            block: bytes = file.read(stop - start)
            self._chained = file
        return block if len(block) == stop - start else None

    def _from_hub(self, system: Any, path: str, span: str) -> bytes | None:
        """Its reply names the file's hash, so that its folder need not be listed again."""
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        with remote.one_at_a_time(self._url):
            found, address = system.info(path), system.url(path)
        headers = {"Range": span, **build_hf_headers(token=system.token)}
        reply = web.request(remote.locate(address, None)[0], "GET", address, headers)
        named = reply.first_headers.get("X-Linked-Etag") or reply.first_headers.get("ETag")
        known = [
            found.get("blob_id"),
            found.get("xet_hash"),
            getattr(found.get("lfs"), "sha256", 0),
        ]
        is_same = not named or named.removeprefix("W/").strip('"') in known
        is_same &= (
            remote.version_in(found) == self._version and reply.status not in _CHANGED_STATUSES
        )
        return reply.body if is_same and _is_of(self._version, reply.headers) else None


def _from_s3(system: Any, path: str, version: Version, span: str) -> bytes | None:
    from fsspec.asyn import sync

    bucket, key, version_id = system.split_path(path)
    request = {"Bucket": bucket, "Key": key, "Range": span, "IfMatch": version.tag}
    request |= {"VersionId": version_id} if version_id else {}
    try:
        reply = system.call_s3("get_object", **request, **system.req_kw)
    except OSError as error:
        if reply_of(error)[0] in _CHANGED_STATUSES:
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
