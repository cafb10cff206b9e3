"""Times contenders in interleaved rounds, each in its own process."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmarks import machine, page_cache
from benchmarks.data import Data
from benchmarks.process import ContenderError, Process
from benchmarks.results import Result
from benchmarks.spec import Contender, Job

# The first warm-up also lets tf.data's autotuner and the allocators settle.
FIRST_WARM_UP_SECONDS = 1.5
WARM_UP_SECONDS = 0.4


@dataclass(frozen=True)
class Trial:
    """A contender that reads `examples` from `files` in a new process."""

    label: str
    contender: Contender
    files: list[str]
    examples: int


def steady_state(
    data: Data, contenders: Sequence[Contender], rounds: int, seconds: float
) -> list[Result]:
    """Rates from a warm page cache, followed by the value check."""
    job = _job(data, data.files())
    results = [Result(each.name, each.label, absent=not each.installed) for each in contenders]
    with contextlib.ExitStack() as stack:
        entries = []
        tolerances = {each.label: data.workload.tolerance_for(each) for each in contenders}
        for contender, result in zip(contenders, results, strict=True):
            if not result.absent:
                process = stack.enter_context(Process(data.cache))
                # Imports are not timed, so they can overlap.
                process.send("load", contender)
                entries.append((process, result))

        def working() -> list[tuple[Process, Result]]:
            return [(process, result) for process, result in entries if result.error is None]

        for process, result in working():
            with _recording_failure(result):
                result.import_memory = process.receive()

        for number in range(rounds):
            _progress(data, f"round {number + 1} of {rounds}")
            page_cache.warm(job.files)
            for process, result in working():
                with _recording_failure(result):
                    if number == 0:
                        result.first_batches.append(process.call("open", job))
                    warm_up = WARM_UP_SECONDS if number else FIRST_WARM_UP_SECONDS
                    result.rates.append(process.call("rate", warm_up, seconds, takes=seconds))

        # Last, so that the check is no part of the first batch or of the peak.
        buffer = data.workload.check_records // 4
        small = replace(job, files=data.files("check"), buffer=buffer, checking=True)
        for process, result in working():
            with _recording_failure(result):
                result.peaks.append(process.call("peak_memory"))
                mismatch = process.call("check", small, data.expected(), tolerances[result.label])
                if mismatch:
                    raise ContenderError(f"wrong values: {mismatch}")
    return results


def from_start(data: Data, trials: Sequence[Trial], rounds: int, *, cold: bool) -> list[Result]:
    """Rates that include building the pipeline, from a cold or a warm page cache."""
    results = [
        Result(trial.contender.name, trial.label, absent=not trial.contender.installed)
        for trial in trials
    ]
    for number in range(rounds):
        _progress(data, f"{'cold' if cold else 'warm'} start {number + 1} of {rounds}")
        for trial, result in zip(trials, results, strict=True):
            if result.absent or result.error:
                continue
            job = _job(data, trial.files)
            with _recording_failure(result), Process(data.cache) as process:
                result.import_memory = process.call("load", trial.contender)
                (page_cache.evict if cold else page_cache.warm)(job.files)
                disk_bytes = process.call("disk_bytes")
                first = process.call("open", job)
                rest = process.call("read", trial.examples - job.batch)
                result.first_batches.append(first)
                result.rates.append(trial.examples / (first + rest))
                result.peaks.append(process.call("peak_memory"))
                result.disk_bytes.append(process.call("disk_bytes") - disk_bytes)
    return results


def _job(data: Data, files: list[str]) -> Job:
    return data.workload.job(files, machine.cores())


def _progress(data: Data, message: str) -> None:
    print(f"{data.workload.name}: {message}", file=sys.stderr)


@contextlib.contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    """One broken contender should not cost the others' measurements."""
    try:
        yield
    except ContenderError as error:
        result.error = str(error).strip()
        print(f"{result.label} failed:\n{result.error}", file=sys.stderr)
