"""What resuming and ordering cost on very large data sets."""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import tfbridge as tb
from benchmarks import machine
from tfbridge.source import Integers, Memory, Refs

BATCH_SIZE, FILES, SIMULATED_FILES = 256, 100, 4096
ALLOWED_RATIO = 2


class Numbers(tb.Source):
    """Records that cost nothing to load, so that what remains is the ordering."""

    def __init__(self, records: int) -> None:
        self.files = tuple(f"simulated-{number}" for number in range(SIMULATED_FILES))
        self.features = {"record": tb.Int()}
        self._counts = np.diff(np.arange(SIMULATED_FILES + 1) * records // SIMULATED_FILES)

    def count(self, file: int) -> int:
        return int(self._counts[file])

    def known_counts(self) -> Integers:
        return self._counts

    def load(self, refs: Refs, memory: Memory) -> dict[str, Any]:
        return {"record": refs.record.copy()}


def write_records(folder: Path, records: int) -> None:
    """Files that repeat a thousand records, since writing each afresh would take minutes."""
    with tb.TFRecordWriter(folder / "sample") as writer:
        for value in range(1000):
            writer.write({"id": 1000 + value})
    sample = (folder / "sample").read_bytes()
    for number in range(FILES):
        (folder / f"{number:03}.tfrecord").write_bytes(sample * (records // FILES // 1000))


def shuffled(folder: Path, batch_size: int) -> tb.Loader:
    data = tb.TFRecordDataset(folder / "*.tfrecord", {"id": tb.Int()})
    return tb.Loader(data.shuffle().batch(batch_size))


def first_batch_seconds(folder: Path, state: dict[str, Any] | None) -> float:
    start = time.perf_counter()
    with shuffled(folder, BATCH_SIZE) as loader:
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        next(batches)
        return time.perf_counter() - start


def state_near_the_end(folder: Path, records: int) -> dict[str, Any]:
    """One rank of many gets to 90% in few reads, and its state resumes at any world size."""
    data = tb.TFRecordDataset(folder / "*.tfrecord", {"id": tb.Int()}).shuffle()
    with tb.Loader(data.shard(rank=0, world_size=records // 1000).batch(10)) as loader:
        batches = iter(loader)
        for _ in range(round(0.9 * len(loader))):
            next(batches)
        return loader.state_dict()


def measure_resuming(records: int, rounds: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["TFBRIDGE_CACHE"] = str(folder / "cache")
        write_records(folder, records)
        state = state_near_the_end(folder, records)  # which also fills the index cache
        # The two take turns, so that drift affects them alike. The first round warms up.
        times = [[first_batch_seconds(folder, s) for s in (None, state)] for _ in range(1 + rounds)]
    fresh, resumed = map(statistics.median, zip(*times[1:], strict=True))
    print(f"\nFirst batch of {records:,} shuffled records (median of {rounds}, indexes cached)")
    print(f"{'fresh':18}{1000 * fresh:10.1f} ms")
    print(f"{'resumed at 90%':18}{1000 * resumed:10.1f} ms   {resumed / fresh:.2f}x")
    return resumed / fresh


def measure_ordering(records: int, readers: int, steps: int) -> None:
    print(f"\nOne of {readers} readers of {records:,} records, in batches of {BATCH_SIZE}")
    print(f"{'':18}{'by':10}{'first batch, ms':>16}{'CPU ms/step':>14}")
    for size, by in itertools.product((None, 10_000), ("records", "files")):
        data = tb.Dataset(Numbers(records)).shard(by=by, rank=readers // 2, world_size=readers)
        with tb.Loader(data.shuffle(size).batch(BATCH_SIZE).options(threads=1)) as loader:
            batches, start = iter(loader), time.perf_counter()
            next(batches)
            first, start = time.perf_counter() - start, time.process_time()
            taken = sum(1 for _ in itertools.islice(batches, steps))
            each = (time.process_time() - start) / max(taken, 1)
        name = f"shuffle({size})" if size else "shuffle()"
        print(f"{name:18}{by:10}{1000 * first:16.1f}{1000 * each:14.3f}")


def measure_mixing(records: int, readers: int) -> None:
    def loader() -> tb.Loader:
        parts = [tb.Dataset(Numbers(records * tenths // 10)).shuffle() for tenths in (6, 3, 1)]
        data = tb.mix(parts, [6, 3, 1]).shard(rank=readers // 2, world_size=readers)
        return tb.Loader(data.batch(BATCH_SIZE).options(threads=1))

    print(f"\nOne of {readers:,} ranks of a 6:3:1 mix of {records:,} records")
    with loader() as whole:
        steps, start = round(0.9 * len(whole)), time.process_time()
        batches = iter(whole)
        sum(1 for _ in itertools.islice(batches, steps))
        each, state = (time.process_time() - start) / steps, whole.state_dict()
    print(f"{'CPU for a step':18}{1000 * each:10.2f} ms")
    for name, saved in (("fresh", None), ("resumed at 90%", state)):
        with loader() as resumed:
            start = time.perf_counter()
            if saved:
                resumed.load_state_dict(saved)
            next(batches := iter(resumed))
            print(f"{name:18}{1000 * (time.perf_counter() - start):10.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000_000, help="on disk, for resuming")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--simulated-records", type=int, default=1_000_000_000)
    parser.add_argument("--readers", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    if min(vars(options).values()) <= 0 or options.records % (FILES * 1000):
        parser.error(f"every option must be positive, and --records a multiple of {FILES * 1000}")

    for name, fact in machine.describe(["torch"]).items():
        print(f"{name}: {fact}")
    ratio = measure_resuming(options.records, options.rounds)
    measure_ordering(options.simulated_records, options.readers, options.steps)
    measure_mixing(options.simulated_records, options.readers)
    if ratio > ALLOWED_RATIO:
        raise SystemExit(f"Resuming took more than {ALLOWED_RATIO} times a fresh start.")


if __name__ == "__main__":
    main()
