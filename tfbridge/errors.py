"""The errors that data can cause, and the checks shared by every constructor."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Self

# pathlib turns https:// into https:/.
_SCHEME = re.compile(r"(?!file://)(?:[a-z0-9]+::)*(?:[a-z][a-z0-9+.-]+://|https?:/)", re.I)
_NEXT_IN_CHAIN = re.compile(r"(?<=::)(?=[a-z][a-z0-9+.-]+://)", re.I)
# After a colon that starts no port comes a password, which may hold any character unescaped.
_USER = re.compile(r"[^/:@?\[]*:(?![0-9]*(?:[/?]|$))[^@]*@(?:[^/?]*@)?|[^/?]*@")
_BUCKET_USER = re.compile(r"[^/:@]*:[^@]*@|[^/]*@")  # with no port to tell from a password
_BUCKETS = ("gcs", "gs", "s3", "s3a")
# Here an @ with no password belongs to the place, as in container@account.
_NAMES_A_PLACE = ("abfs", "abfss", "az", "hf", "memory", "oci", "tar", "wasb", "wasbs", "zip")
_WEB_QUERY = re.compile(r"\?.*?(?=(?:::)?$)", re.DOTALL)
_OTHER_QUERY = re.compile(r"\?[\w.%-]+=.*?(?=(?:::)?$)", re.DOTALL)  # a bare ? is a wildcard
_SKIP_ADVICE = re.compile(r'(, or pass|;) on_error="skip"[a-z ]*$')


class Error(Exception):
    """The base of every error about data.

    `path`, `record` (counted from 0), `offset` and `field` locate the fault, and are None where
    they do not apply. A DataLoader rebuilds a worker's error from its message alone, so the
    message repeats them.
    """

    path: str | None = None
    record: int | None = None
    offset: int | None = None
    field: str | None = None
    fault: object = None  # the same for all records that one fault spoils, if there are several
    row = 0  # among the records that were loaded together
    skippable = True  # whether on_error="skip" may pass over it

    @classmethod
    def at(
        cls,
        path: str,
        problem: str,
        *,
        record: int | None = None,
        offset: int | None = None,
        field: str | None = None,
    ) -> Self:
        """Make an error whose message starts with the place of the fault."""
        path = redacted(path)
        place = [printable(path)]
        if record is not None:
            place.append(f"record {record}")
        if offset is not None:
            place.append(f"offset {offset}")
        if field is not None:
            place.append(f"field {field!r}")
        error = cls(f"{', '.join(place)}: {problem}")
        error.path, error.record, error.offset, error.field = path, record, offset, field
        return error

    def drop_skip_advice(self) -> None:
        """For where skipping is on already, or would not help."""
        self.args = (_SKIP_ADVICE.sub("", str(self)),)

    def _as_last_of(self, summary: str) -> Self:
        """An error about many faults, which is placed where this one is."""
        error = type(self)(f"{summary}; the last: {self}")
        vars(error).update(vars(self))
        return error


class CorruptDataError(Error):
    """A file is damaged, cut short, or not of the format that it was given as."""


class FileChangedError(CorruptDataError):
    """A file changed while it was being read."""

    skippable = False
    PROBLEM = "the file was cut short or replaced while being read; start the pass again"


class SchemaError(Error):
    """A record is intact, but does not hold what was declared."""


class ArgumentError(SchemaError):
    """An argument, or the lack of one, does not fit the data. Skipping would lose sound records."""

    skippable = False


class UnsupportedError(Error):
    """A file, or a part of one, is intact, but uses a codec or feature that cannot be read."""


class RowError(Exception):
    """A fault in one row of a batch, from code that does not know the row's file.

    The runtime adds the place and raises it again as `kind`.
    """

    def __init__(self, kind: type[Error], row: int, problem: str, field: str | None = None):
        super().__init__(problem)
        self.kind, self.row, self.problem, self.field = kind, row, problem, field
        self.fault: object = None


@contextmanager
def extra(module: str, name: str) -> Iterator[None]:
    """Give the install command when an optional dependency is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module:
            raise
        raise ImportError(
            f"this needs {module}, from tfbridge's {name!r} extra: run `pip install {module}`, or "
            f"`pip install '.[{name}]'` in a clone of tfbridge"
        ) from error


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive a terminal."""
    return text if text.isprintable() else repr(text)


def redacted(name: str) -> str:
    """A file's name for showing: a URL loses its user, password and query."""
    return split_secrets(name)[0] if ":/" in name else name


def split_secrets(name: str) -> tuple[str, list[str]]:
    """What of a name may be shown, and the parts that may not."""
    if not _SCHEME.match(name):
        return name, []
    shown, secrets = "", []
    for link in _NEXT_IN_CHAIN.split(name):
        if start := _SCHEME.match(link):
            scheme, rest = start[0].lower().rstrip(":/"), link[start.end() :]
            user = (_BUCKET_USER if scheme in _BUCKETS else _USER).match(rest)
            if user and (":" in user[0] or scheme not in _NAMES_A_PLACE):
                secrets.append(user[0])
                rest = rest[user.end() :]
            if query := (_WEB_QUERY if scheme in ("http", "https") else _OTHER_QUERY).search(rest):
                secrets.append(query[0])
                rest = rest[: query.start()] + rest[query.end() :]
            link = start[0] + rest
        shown += link
    return shown, secrets


def whole_number(name: str, value: Any, minimum: int | None = 0, limit: int | None = None) -> int:
    """Return an integer argument as an int, or say what is wrong with it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    if limit is not None and number > limit:
        raise ValueError(f"{name} must be at most {limit:,}, not {number:,}")
    return number


def flag(name: str, value: Any) -> bool:
    """Return a yes-or-no argument. A function or a string would otherwise pass for True."""
    if isinstance(value, str) or value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def one_of(name: str, value: Any, allowed: Collection[Any]) -> None:
    """Refuse an argument that is not among its choices."""
    if value not in tuple(allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
