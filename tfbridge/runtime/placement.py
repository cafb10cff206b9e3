"""Finds out which reader this is, and how much of the machine is its own."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tfbridge.order.shares import Reader
from tfbridge.runtime import nesting
from tfbridge.runtime.plan import Plan

MAX_THREADS = 1024
_MOST_DEFAULT_THREADS = 16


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
    """The cores that this process may run on, within its container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names)
            quota, period = map(int, text.split())
        except (OSError, ValueError):  # no such controller, or no limit
            continue
        if quota > 0:
            cores = min(cores, math.ceil(quota / period))
    return cores


def thread_count(plan: Plan, reader: Reader) -> int:
    """The plan's, or else this reader's part of the cores."""
    if plan.threads:
        return plan.threads
    named = os.environ.get("LOCAL_WORLD_SIZE", "")
    local_ranks = max(int(named), 1) if named.isdecimal() else min(reader.world_size, 8)
    return max(1, min(usable_cores() // (local_ranks * reader.workers), _MOST_DEFAULT_THREADS))
