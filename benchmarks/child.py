"""The inside of a contender's process: reads batches and times them on request."""

import importlib
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from benchmarks.check import find_mismatch
from benchmarks.spec import Batch, Columns, Contender, Job, rows_in

# Enough passes over the check set that a record missing from them all is lost, not just late.
CHECK_PASSES = 16


class Reader:
    """Its public methods are the requests that a `Process` can make."""

    _contender: Contender
    _job: Job
    _batches: Iterator[Batch]

    def load(self, contender: Contender) -> int:
        """Imports the contender's libraries and returns the memory then in use."""
        self._contender = contender
        for module in contender.imports:
            importlib.import_module(module)
        return psutil.Process().memory_info().rss

    def open(self, job: Job) -> float:
        """Builds the pipeline and returns the seconds until its first batch."""
        self._job = job
        start = time.perf_counter()
        self._batches = iter(self._contender.batches(job))
        next(self._batches)
        return time.perf_counter() - start

    def rate(self, warm_up: float, seconds: float) -> float:
        """Examples a second, after a warm-up."""
        # A loop that does nothing empties any prefetch queue long before `warm_up` is over. The
        # floor is for slow workers, which each hold two finished batches.
        floor = 3 * self._job.cores
        self._read_for(warm_up, floor)
        return self._read_for(seconds, floor)

    def read(self, examples: int) -> float:
        """Seconds to take this many more examples."""
        start = time.perf_counter()
        while examples > 0:
            examples -= self._job.size(next(self._batches))
        return time.perf_counter() - start

    def peak_memory(self) -> int:
        """This process's peak resident bytes, plus what its workers now hold of their own."""
        # Not ru_maxrss, which starts from the parent's peak.
        status = Path("/proc/self/status").read_text()
        peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
        workers = psutil.Process().children(recursive=True)
        return peak + sum(worker.memory_full_info().uss for worker in workers)

    def disk_bytes(self) -> int:
        """Bytes fetched from storage rather than from the page cache."""
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(process.io_counters().read_bytes for process in processes)

    def check(self, job: Job, expected: Columns, tolerance: float) -> str | None:
        """Runs the timed pipeline on files whose values are known."""
        wanted = max(CHECK_PASSES * rows_in(expected), 2 * job.cores * job.batch)
        batches = iter(self._contender.batches(job))
        parts: list[Columns] = []
        while wanted > 0:
            batch = next(batches)
            # Copied, because a peer may reuse its buffers.
            parts.append({name: self._contender.to_numpy(batch[name]).copy() for name in batch})
            wanted -= rows_in(batch)
        return find_mismatch(job.as_examples(parts, expected), expected, tolerance)

    def _read_for(self, seconds: float, at_least: int) -> float:
        examples = batches = 0
        start = time.perf_counter()
        while batches < at_least or time.perf_counter() - start < seconds:
            # Workers deliver in bursts of one batch each, so only whole bursts are timed.
            for _ in range(self._job.cores):
                examples += self._job.size(next(self._batches))
            batches += self._job.cores
        return examples / (time.perf_counter() - start)


def serve(connection: Connection) -> None:
    reader = Reader()
    while True:
        request, arguments = connection.recv()
        try:
            connection.send((True, getattr(reader, request)(*arguments)))
        except Exception:
            connection.send((False, traceback.format_exc()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
