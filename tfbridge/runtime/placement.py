"""Finds out which reader this is, and how much of the machine is its own."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tfbridge.order.shares import Reader
from tfbridge.runtime import nesting
from tfbridge.runtime.plan import Plan

MAX_THREADS = 1024
_MOST_DEFAULT_THREADS = 16
_QUOTA_FILES = {
    "/sys/fs/cgroup": ["cpu.max"],
    "/sys/fs/cgroup/cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"],
}


class Rank(NamedTuple):
    rank: int
    world_size: int


def process_rank(inherited: Rank | None = None) -> Rank:
    """From the process group, else as the parent of a spawned worker saw it, else torchrun's."""
    if nesting.current():
        return Rank(0, 1)
    if dist.is_available() and dist.is_initialized():
        return Rank(dist.get_rank(), dist.get_world_size())
    if inherited and get_worker_info():
        return inherited
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not (rank and world_size):
        return Rank(0, 1)
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise ValueError(f"the environment's RANK={rank!r} does not fit WORLD_SIZE={world_size!r}")
    return Rank(int(rank), int(world_size))


def plan_rank(plan: Plan, inherited: Rank | None = None) -> Rank:
    if plan.rank is not None and plan.world_size is not None:
        return Rank(plan.rank, plan.world_size)
    return process_rank(inherited)


def this_reader(rank: Rank) -> Reader:
    worker = nesting.own_worker()
    return Reader(*rank, worker.id, worker.num_workers) if worker else Reader(*rank)


def usable_cores() -> int:
    """The cores that this process may run on, within the quotas of its control groups."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min([len(affinity(0)) if affinity else os.cpu_count() or 1, *_quotas()])


def _quotas() -> Iterator[int]:
    """A group above this process's own may have one too."""
    groups = {Path("/")}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups |= {Path(path), *Path(path).parents}
    for group in groups:
        for root, names in _QUOTA_FILES.items():
            with suppress(OSError, ValueError):  # no such controller, or no limit
                text = " ".join(Path(f"{root}{group}", name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _setting(*names: str) -> int:
    """The number that starts the first of these variables to be set, as in `8(x2)`; or 0."""
    found = (re.match(r"[0-9]+", os.environ.get(name, "")) for name in names)
    return next((int(match[0]) for match in found if match), 0)


def rank_cores(world_size: int) -> int:
    """This rank's part of the cores."""
    cores = usable_cores()
    local = _setting("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    tasks = _setting("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    if tasks:  # each may be bound to cores of its own, and may start several ranks
        own = _setting("SLURM_CPUS_PER_TASK") or (_setting("SLURM_CPUS_ON_NODE") or cores) // tasks
        in_task = (
            local // tasks if local else world_size // (_setting("SLURM_NTASKS") or world_size)
        )
        return min(cores, own) // max(in_task, 1)
    is_own_pod = "KUBERNETES_SERVICE_HOST" in os.environ and "LOCAL_RANK" not in os.environ
    return cores // (local or (1 if is_own_pod else min(world_size, 8)))


def thread_count(plan: Plan, reader: Reader) -> int:
    """The plan's, or else this reader's part of the cores."""
    if plan.threads:
        return plan.threads
    return max(1, min(rank_cores(reader.world_size) // reader.workers, _MOST_DEFAULT_THREADS))
