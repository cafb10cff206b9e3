"""Names what limits a Loader, and the setting that would help."""

from __future__ import annotations

from typing import NamedTuple

from tfbridge.runtime.costs import Costs

_LITTLE_WAITING = 0.1
_MOSTLY = 0.6


class Setup(NamedTuple):
    threads: int  # of each reader
    workers: int
    cores: int  # that are this rank's
    is_remote: bool
    is_batched: bool


def verdict(costs: Costs, seconds: float, waiting: float, setup: Setup) -> tuple[str, str]:
    """`costs` are summed over the rank's readers. `waiting` is a share of the loop's time."""
    if waiting < _LITTLE_WAITING:
        return "consumer", "your loop hardly waits for data, so faster loading would not help"
    readers = setup.workers or 1
    at_hand, loading = readers * seconds, costs.computing + costs.blocked
    holds_gil = costs.gil_held > _MOSTLY * costs.gil_samples
    in_processes = f"tb.Loader(data, num_workers={max(setup.cores, 2 * setup.workers, 2)})"
    if costs.moving > seconds / 2:
        if setup.workers:
            return "copy", "return tensors rather than many Python objects, or use num_workers=0"
        return "copy", "send fewer bytes: keep images uint8, and convert them on the device"
    if costs.in_order > _MOSTLY * at_hand or (
        costs.concurrent > _MOSTLY * loading and not holds_gil
    ):
        threads = max(setup.cores, 2 * setup.threads)
        return "function", (
            f"if it waits or calls NumPy or torch, give map or filter threads={threads}; if it is "
            f"plain Python, apply it after batch, or use {in_processes}"
        )
    if holds_gil:
        return "GIL", in_processes if setup.is_batched else "end the dataset in .batch(n)"
    is_idle = costs.computing < _MOSTLY * at_hand * min(setup.threads, setup.cores / readers)
    if is_idle and costs.blocked - costs.in_order - costs.concurrent > costs.computing:
        if setup.is_remote:
            return "storage", "data.options(disk_cache=folder) spares later epochs the network"
        return "storage", f"data.options(threads={4 * setup.threads}) keeps more reads waiting"
    if readers * setup.threads < setup.cores:
        return "decoding", f"data.options(threads={setup.cores // readers}) uses the idle cores"
    return "decoding", (
        "every core is at work: read fewer fields, give tb.Image(reduce=True), or store the "
        "results with cache()"
    )
