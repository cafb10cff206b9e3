"""Requests to a web server, through the session of fsspec's file system for it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

SILENT_SECONDS = 30
_REQUEST_SECONDS = 300
_ORIGIN = re.compile(r"[^/]*//[^/?#]*")


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    first_headers: Mapping[str, str]  # before any redirect
    body: bytes


def file_system(options: Mapping[str, Any]) -> Any:
    import aiohttp
    from fsspec.implementations.http import HTTPFileSystem

    client = {
        "auto_decompress": False,  # ranges count stored bytes
        "requote_redirect_url": False,
        "timeout": aiohttp.ClientTimeout(_REQUEST_SECONDS, None, SILENT_SECONDS, SILENT_SECONDS),
        "trust_env": True,
        **options.get("client_kwargs", {}),
    }
    headers = {"Accept-Encoding": "identity", **options.get("headers", {})}
    own = {"client_kwargs": client, "headers": headers, "skip_instance_cache": True}
    system = HTTPFileSystem(**{**options, **own})
    system.encode_url = _as_given
    return system


def _as_given(url: str) -> Any:
    """A signature covers a URL's very letters, so only what no request may hold is escaped."""
    from yarl import URL

    origin = _ORIGIN.match(url)
    assert origin
    rest = quote(re.sub("%(?![0-9a-fA-F]{2})", "%25", url[origin.end() :]), "%/:?#[]@!$&'()*+,;=")
    return URL(str(URL(origin[0])).rstrip("/") + rest, encoded=True)


def request(
    system: Any, method: str, url: str, headers: Mapping[str, str], *, with_body: bool = True
) -> Reply:
    """Raises for any failure but those about a range or a condition."""
    from fsspec.asyn import sync

    async def send() -> Reply:
        options = {**system.kwargs, "headers": {**system.kwargs["headers"], **headers}}
        session = await system.set_session()
        async with session.request(method, system.encode_url(url), **options) as reply:
            if reply.status not in (412, 416):
                reply.raise_for_status()
            body = await reply.read() if with_body or reply.status == 206 else b""
            return Reply(reply.status, reply.headers, (*reply.history, reply)[0].headers, body)

    reply: Reply = sync(system.loop, send)
    return reply


def info(system: Any, url: str) -> dict[str, Any]:
    """A signed URL may allow only GET, and some servers give HEAD a length of 0."""
    import aiohttp

    try:
        reply = request(system, "HEAD", url, {})
        size = int(reply.headers.get("Content-Length", 0)) or None
    except aiohttp.ClientResponseError as error:
        if error.status not in (400, 401, 403, 405, 501):
            raise
        size = None
    if size is None:
        reply = request(system, "GET", url, {"Range": "bytes=0-0"}, with_body=False)
        if reply.status == 206 and "Content-Range" not in reply.headers:
            reply = request(system, "GET", url, {}, with_body=False)
        header = "Content-Range" if reply.status == 206 else "Content-Length"
        stated = "0" if reply.status == 416 else reply.headers.get(header, "").rpartition("/")[2]
        size = int(stated) if stated.isdecimal() else None
    found = {
        name: reply.headers.get(name) for name in ("ETag", "Last-Modified", "Content-Encoding")
    }
    return {"type": "file", "size": size, **found}
