"""What choosing and combining cost, beside `shuffle()` on the tabular workload's records."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import tfbridge as tb
from benchmarks import data, page_cache, scale
from benchmarks.contenders import bridge
from benchmarks.spec import Job
from benchmarks.workloads import tabular

BATCH = tabular.WORKLOAD.batch


def recipes(files: list[str], folder: str) -> dict[str, tuple[Callable[[], Iterable[Any]], int]]:
    """Each gives endless batches, whose rows hold this many records."""

    def source(own: list[str] = files) -> tb.Dataset:
        return bridge.numeric_dataset(tabular.LAYOUT, Job(own, BATCH, 0, 0))

    def looked_up() -> Iterable[Any]:
        rows = source().indexed()
        sampler = BatchSampler(RandomSampler(rows), BATCH, drop_last=True)
        while True:
            yield from DataLoader(rows, sampler=sampler, batch_size=None)

    rng, count = np.random.default_rng(0), source().count()
    chains = {
        "shuffle()": source().shuffle(),
        "split, shuffle()": source().split([0.9, 0.1])[0].shuffle(),
        "select": source().select(rng.permutation(count)),
        "sample": source().sample(rng.random(count)),
        "concatenate, shuffle()": (source(files[:5]) + source(files[5:])).shuffle(),
        "zip, shuffle()": tb.zip({"a": source(files[:4]), "b": source(files[4:])}).shuffle(),
        "cache, shuffle()": source().cache(folder).shuffle(),
    }
    return {
        name: (
            partial(DataLoader, chain.repeat().batch(BATCH), batch_size=None),
            1 + ("zip" in name),
        )
        for name, chain in chains.items()
    } | {"indexed": (looked_up, 1)}


def rate(make: Callable[[], Iterable[Any]], seconds: float) -> float:
    batches, rates = iter(make()), []
    for span in (seconds / 2, seconds):  # the first is a warm-up
        start, steps = time.perf_counter(), 0
        while time.perf_counter() - start < span:
            next(batches)
            steps += 1
        rates.append(steps * BATCH / (time.perf_counter() - start))
    return rates[1]


def seconds_for(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.choosing", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5)
    options = parser.parse_args()
    files = data.prepare(tabular.WORKLOAD, data.DEFAULT_ROOT).files()
    page_cache.warm(files)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TFBRIDGE_CACHE"] = folder
        each = recipes(files, folder)
        rounds = [
            {name: rate(make, options.seconds) * records for name, (make, records) in each.items()}
            for _ in range(options.rounds)
        ]
        print("| Recipe | Records a second | Of shuffle() |\n|---|--:|--:|")
        for name in each:
            own = statistics.median(one[name] for one in rounds)
            ratio = statistics.median(one[name] / one["shuffle()"] for one in rounds)
            print(f"| {name} | {own:,.0f} | {ratio:.2f} |")

        source = bridge.numeric_dataset(tabular.LAYOUT, Job(files, BATCH, 0, 0))
        one_pass = seconds_for(lambda: sum(1 for _ in source.batch(BATCH)))
        column = seconds_for(lambda: source.column("label"))
        print(f'\nOne pass {one_pass:.2f} s; the first column("label") {column:.2f} s')
        scale.write_records(large := Path(folder), 10_000_000)
        many = tb.TFRecordDataset(large / "*.tfrecord", {"id": tb.Int()})
        first, second = (seconds_for(lambda: many.column("id")) for _ in range(2))
        print(f"column() of 10 million records: {first:.2f} s, and then {second:.2f} s")


if __name__ == "__main__":
    main()
