"""What becomes of a writer that is never closed.

Its records are set aside, and the process fails. They are not published, because a forgotten
`close()` cannot be told from one that a caught exception or `sys.exit(1)` passed over.
"""

from __future__ import annotations

import atexit
import ctypes
import multiprocessing.util
import os
import sys
import threading
from contextlib import suppress
from typing import Protocol

from tfbridge.errors import printable
from tfbridge.storage.file_set import FileSet
from tfbridge.storage.staging import finish_command

_LAST = -(2**31)


class Output(Protocol):
    files: FileSet

    def discard(self) -> None: ...
    def set_aside(self, *, refuse_readers: bool) -> None: ...


# Each with the uncaught exception that the interpreter had already outlived.
_open: dict[Output, object] = {}
_unpublished: set[str] = set()
_watched_child: int | None = None


def watch(output: Output) -> None:
    global _watched_child
    _open[output] = getattr(sys, "last_value", None)
    if _is_child() and _watched_child != os.getpid():  # where atexit does not run
        _watched_child = os.getpid()
        multiprocessing.util.Finalize(None, _at_child_exit, exitpriority=_LAST)


def forget(output: Output, *, published: bool) -> None:
    _open.pop(output, None)
    if published:  # a later attempt makes up for an earlier one
        _unpublished.discard(output.files.destinations[0])


def dropped(output: Output) -> None:
    """Nothing can close this writer any more. A forked child's copy is not among the open."""
    if output not in _open:
        return
    path = output.files.destinations[0]
    try:
        # Pools and DataLoaders never look at a child's exit status.
        output.set_aside(refuse_readers=_is_child())
        remedy = f"If its records are complete, run `{finish_command(path)}`"
    except Exception as error:
        remedy = f"Its records could not be kept: {error}"
    _unpublished.add(path)
    print(
        f"tfbridge: the writer of {printable(path)} was never closed, so this process will exit "
        f"with status 1: use a with block, or call close(). {remedy}",
        file=sys.stderr,
    )


def _is_child() -> bool:
    return multiprocessing.parent_process() is not None


def _at_exit() -> None:
    for output, seen in list(_open.items()):
        if getattr(sys, "last_value", None) is not seen and not hasattr(sys, "ps1"):
            output.discard()  # as a with block would
        else:
            dropped(output)
    if _unpublished:
        # Python's handlers cannot set the status, and leaving now would skip the remaining ones
        # and lose what other files have buffered. C's run after all of that.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


def _at_child_exit() -> None:
    error = sys.exception()
    if error.code if isinstance(error, SystemExit) else error:
        for output in list(_open):
            output.discard()
        return
    if _open or _unpublished:
        # multiprocessing waits for the child's threads only after this, and they may be writing.
        threading._shutdown()  # type: ignore[attr-defined]
    for output in list(_open):
        dropped(output)
    if _unpublished:
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)


def _after_fork() -> None:
    _open.clear()
    _unpublished.clear()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
