"""Names what limits a Loader, and the setting that would help."""

from __future__ import annotations

from typing import NamedTuple

from tfbridge.features import Image
from tfbridge.order.shares import Reader
from tfbridge.runtime.costs import Costs
from tfbridge.runtime.placement import rank_cores, thread_count
from tfbridge.runtime.plan import Plan
from tfbridge.storage.remote import is_remote

_LITTLE_WAITING = 0.1
_MOSTLY = 0.6


class Setup(NamedTuple):
    threads: int  # of each reader
    workers: int
    read_ahead: int | None  # if the user set it
    cores: int  # that are this rank's
    is_remote: bool
    is_sequential: bool
    is_batched: bool
    is_generated: bool
    has_images: bool
    has_lanes: bool  # which rule out workers
    calls_on_examples: bool

    @staticmethod
    def of(plan: Plan, reader: Reader, workers: int) -> Setup:
        nodes = [*plan.root.walk()]
        features = [one for source in plan.sources for one in source.features.values()]
        return Setup(
            threads=thread_count(plan, reader),
            workers=workers,
            read_ahead=plan.read_ahead,
            cores=max(rank_cores(reader.world_size), 1),
            is_remote=any(is_remote(source.files[0]) for source in plan.sources),
            is_sequential=plan.traits.by_files,
            is_batched=plan.traits.batch is not None,
            is_generated=plan.root.has_generator(),
            has_images=any(isinstance(one, Image) for one in features),
            has_lanes=bool(plan.lanes),
            calls_on_examples=any(one.runs_users_code and one.level == "examples" for one in nodes),
        )

    @property
    def more_processes(self) -> str:
        if self.has_lanes:
            return "more ranks, each with fewer lanes"
        return f"tb.Loader(data, num_workers={max(self.cores, 2 * self.workers, 2)})"


def verdict(costs: Costs, seconds: float, waiting: float, setup: Setup) -> tuple[str, str]:
    """`costs` are summed over the rank's readers. `waiting` is a share of the loop's time."""
    readers = setup.workers or 1
    at_hand, loading = readers * seconds, costs.computing + costs.blocked
    holds_gil = costs.gil_held > costs.gil_samples / 2 + 1  # a few samples prove nothing
    is_working = costs.computing > _MOSTLY * at_hand
    # Threads that run Python all the time slow the loop itself, which then seems not to wait.
    slows_loop = holds_gil and is_working and costs.computing < 2 * at_hand and not setup.workers
    if waiting < _LITTLE_WAITING and not slows_loop:
        return "consumer", "your loop hardly waits for data, so faster loading would not help"
    if costs.moving > seconds / 2:
        if setup.workers:
            return "copy", "return tensors rather than many Python objects, or use num_workers=0"
        return "copy", "send fewer bytes: keep images uint8, and convert them on the device"
    is_concurrent = costs.concurrent > _MOSTLY * loading
    if costs.in_order > _MOSTLY * at_hand or (is_concurrent and not holds_gil):
        return "function", _for_function(setup)
    if setup.calls_on_examples and costs.in_order + costs.on_examples > loading / 3:
        return "function", _for_function(setup)  # freeing its examples costs about as much again
    is_idle = costs.computing < _MOSTLY * at_hand * min(setup.threads, setup.cores / readers)
    is_asleep = costs.blocked - costs.in_order - costs.concurrent > max(
        costs.computing, at_hand / 2
    )
    if is_idle and is_asleep and (setup.is_remote or not holds_gil):
        advice = f"data.options(threads={4 * setup.threads}) keeps more reads waiting"
        on_disk = ", and disk_cache= spares later epochs the network" * setup.is_remote
        return "storage", advice + on_disk
    is_python = holds_gil or (not setup.is_batched and costs.on_examples > loading / 6)
    if not is_python and setup.read_ahead and setup.read_ahead <= setup.threads and is_idle:
        return (
            "decoding",
            f"read_ahead={setup.read_ahead} leaves threads idle; raise it, or leave it out",
        )
    if not is_python and is_working and (setup.is_sequential or not is_idle):
        return "decoding", _for_decoding(setup, is_idle=is_idle)
    if not setup.is_batched:
        return "GIL", "end the dataset in .batch(n)"
    if setup.threads > 2 * (each := max(setup.cores // readers, 1)):
        return "GIL", f"there are more threads than cores; use data.options(threads={each})"
    if holds_gil:
        return "GIL", setup.more_processes
    if setup.workers:
        return "copy", "workers cost more than this loading does; use num_workers=0"
    remedy = "leave out read_ahead=, or " * bool(setup.read_ahead) + "use larger batches"
    return "GIL", f"Python's work for each batch and pass outweighs loading; {remedy}"


def _for_function(setup: Setup) -> str:
    if setup.is_generated:
        return f"have a generator keep to its shard, and use {setup.more_processes}; or cache() it"
    return (
        "if it waits or calls NumPy or torch, give map or filter more threads=; if it is plain "
        f"Python, apply it after batch, or use {setup.more_processes}"
    )


def _for_decoding(setup: Setup, *, is_idle: bool) -> str:
    if is_idle:
        return "few threads have work, as when one compressed file is read; use more files"
    if setup.threads < (each := setup.cores // (setup.workers or 1)):
        return f"data.options(threads={each}) uses the idle cores"
    images = ", give tb.Image(reduce=True), or cache() what is not random" * setup.has_images
    return f"every core is at work: use more cores, or read fewer fields{images}"
