"""Takes a URL's secrets out of what other libraries say about it."""

from __future__ import annotations

import logging
import re
from urllib.parse import quote, unquote

from tfbridge.errors import redacted, split_secrets

_URL_IN_TEXT = re.compile(r"[a-z][a-z0-9+.-]+://[^\s'\"]+|https?:/[^\s'\"]+", re.IGNORECASE)
_SHORTEST_SECRET = 4  # shorter pieces, as in `?v=1`, also occur by chance
_CLIENT_LOGS = ("fsspec", "fsspec.http", "fsspec.cached", "s3fs", "gcsfs")


def scrubbed(text: str, url: str = "") -> str:
    """Clients quote parts of `url` on their own, and other URLs that they were sent on to."""
    parts = split_secrets(url)[1]
    for part in parts:
        text = text.replace(part, "")
    text = _URL_IN_TEXT.sub(lambda found: redacted(found[0]), text)
    pieces = {
        spelling
        for part in parts
        for piece in re.split(r"[?&][^=&]*=|[?&:@/]", part)
        for spelling in (piece, unquote(piece), quote(piece))
        if len(spelling) >= _SHORTEST_SECRET
    }
    for piece in sorted(pieces, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])", "***", text)
    return text


def scrub_client_logs() -> None:
    """At the DEBUG level, fsspec logs each URL that it is given."""
    for name in _CLIENT_LOGS:
        logging.getLogger(name).addFilter(_scrub_record)


def _scrub_record(record: logging.LogRecord) -> bool:
    text = record.getMessage()
    if record.exc_info and record.exc_info[1]:
        text += f" {type(record.exc_info[1]).__name__}: {record.exc_info[1]}"
    # s3fs logs a URL without its scheme.
    text = re.sub(r"[^\s'\"/]+:[^\s'\"]+@", "", scrubbed(redacted(text)))
    record.msg, record.args, record.exc_info = text, None, None
    return True
