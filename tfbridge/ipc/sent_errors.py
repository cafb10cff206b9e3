"""Copies of errors that read the same in another process."""

from __future__ import annotations

import pickle
import traceback
from contextlib import suppress
from typing import Any


class _Uninitialised:
    """Unpickles as the error without its class's `__init__`, which may not take its own `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self._error)
        base: Any = next(one for one in kind.__mro__ if _is_built_in(one))
        attributes = object.__getstate__(self._error)
        if isinstance(attributes, tuple):  # it has slots too
            attributes = {**attributes[0], **attributes[1]}
        return _made, (kind, base, base.__reduce__(self._error)[1]), attributes


def _is_built_in(kind: type) -> bool:
    return kind.__module__ == "builtins" and issubclass(kind, BaseException)


def _made(kind: type[BaseException], base: Any, args: tuple[Any, ...]) -> Any:
    error = base.__new__(kind, *args)
    with suppress(TypeError):  # the class may have given it other arguments
        base.__init__(error, *args)  # which sets `errno` and the like
    return error


def sendable(error: BaseException, place: str) -> Any:
    """What unpickles as `error`, or failing that as a `RuntimeError` with its text.

    Pickling drops tracebacks and causes, so they become a note.
    """
    told = traceback.TracebackException.from_exception(error)
    told.__notes__ = None
    error.add_note(f"In {place}:\n{''.join(told.format()).rstrip()}")
    with suppress(Exception):
        copy = pickle.loads(pickle.dumps(error))
        if (type(copy), str(copy), copy.__notes__) == (type(error), str(error), error.__notes__):
            return error
    with suppress(Exception):
        str(pickle.loads(pickle.dumps(_Uninitialised(error))))  # which may need what __init__ set
        return _Uninitialised(error)
    stand_in = RuntimeError(f"{type(error).__name__}: {told}")
    stand_in.__notes__ = error.__notes__
    return stand_in
