"""The outside of a contender's process, which is stopped whenever it has no request."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Self

PATIENCE_SECONDS = 300.0


class ContenderError(Exception):
    """The contender raised, died or hung."""


class Process:
    """Runs a `child.Reader`. Its index cache starts empty, so the first batch owes it nothing."""

    def __init__(self, cache: Path) -> None:
        cache.mkdir(exist_ok=True)
        self._cache = tempfile.TemporaryDirectory(dir=cache)
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        self._connection, theirs = multiprocessing.Pipe()
        environment = {"TFBRIDGE_CACHE": self._cache.name, "TMPDIR": self._scratch.name}
        with theirs, self._log.open("wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.child", str(theirs.fileno())],
                cwd=Path(__file__).parent.parent,
                env=os.environ | environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Its own group, so that signals reach its workers too.
                process_group=0,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._signal(signal.SIGKILL)
        self._child.wait()
        self._connection.close()
        self._cache.cleanup()
        self._scratch.cleanup()

    @property
    def pid(self) -> int:
        return self._child.pid

    def call(self, request: str, *arguments: Any, takes: float = 0.0) -> Any:
        self.send(request, *arguments)
        return self.receive(takes)

    def send(self, request: str, *arguments: Any) -> None:
        self._signal(signal.SIGCONT)
        # A dead process is reported by `receive`.
        with contextlib.suppress(ConnectionError):
            self._connection.send((request, arguments))

    def receive(self, takes: float = 0.0) -> Any:
        try:
            if not self._connection.poll(takes + PATIENCE_SECONDS):
                raise ContenderError("no answer; it seems to hang")
            succeeded, answer = self._connection.recv()
        except (EOFError, ConnectionError):
            log = self._log.read_text(errors="replace")[-2000:]
            raise ContenderError(f"{log}\nthe process died") from None
        finally:
            # Left running, its prefetch threads would take time from the next contender.
            self._signal(signal.SIGSTOP)
        if not succeeded:
            raise ContenderError(answer)
        return answer

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, number)
