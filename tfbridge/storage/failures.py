"""Tells a store's passing failures from its final ones. Each client raises its own classes."""

from __future__ import annotations

import errno
import json
from collections.abc import Iterator
from typing import Any

from tfbridge.errors import redacted
from tfbridge.storage.scrubbing import scrubbed

_NO_CREDENTIALS = {
    *("NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError"),
    *("ProfileNotFound", "SSOError", "TokenRetrievalError", "DefaultCredentialsError"),
    *("RefreshError", "GatedRepoError"),
}
_BAD_TOKENS = "ExpiredToken", "InvalidToken", "TokenRefreshRequired"
_MISTAKES = {"ValueError", "TypeError", "NotImplementedError", "ParamValidationError", "BadZipFile"}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def reply_of(error: BaseException) -> tuple[int | None, str]:
    """The HTTP status behind an error, and S3's code for it."""
    for cause in _causes(error):
        response: Any = getattr(cause, "response", None)
        if isinstance(response, dict) and "ResponseMetadata" in response:
            code = response.get("Error", {}).get("Code", "")
            return response["ResponseMetadata"].get("HTTPStatusCode"), code
        code = "code" if type(cause).__name__ == "HttpError" else "status"  # gcsfs's, or aiohttp's
        for owner, name in ((cause, code), (response, "status_code")):
            if isinstance(status := getattr(owner, name, None), int) and 400 <= status < 600:
                return status, ""
    return 403 if str(error).startswith("Forbidden") else None, ""  # which is all that gcsfs says


def translated(url: str, error: BaseException) -> OSError:
    """A ConnectionError if trying again may help."""
    status, code = reply_of(error)
    if isinstance(error, FileNotFoundError) and error.__cause__ and "http" in url.lower()[:20]:
        error = error.__cause__  # fsspec reports any failure on the web as a missing file
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    message = f"{redacted(url)}: {type(error).__name__}: {scrubbed(str(error), url)}"
    if code == "InvalidObjectState":
        return OSError(errno.EIO, f"{message}; the object is archived, so restore it first")
    is_denied = isinstance(error, PermissionError) or status in (401, 403, 407)
    if is_denied or code in _BAD_TOKENS or kinds & _NO_CREDENTIALS:
        return PermissionError(f"{message}; check the credentials in storage_options")
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(f"no such file or directory: {redacted(url)!r}")
    if isinstance(error, FileExistsError) or status == 412:
        return FileExistsError(message)
    if status == 400 and code == "400":  # the reply to HEAD has no body to say more
        message += "; the credentials may have expired, or be for another region"
    is_refused = status and status < 500 and status not in (408, 429) and code != "RequestTimeout"
    is_mistake = not status and kinds & _MISTAKES and not isinstance(error, json.JSONDecodeError)
    if is_refused or is_mistake:
        return OSError(errno.EIO, message)  # without a number, it would pass for damage in h5py
    return ConnectionError(message)
