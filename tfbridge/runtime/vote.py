"""Lets ranks with unknown counts stop together."""

from __future__ import annotations

from enum import IntEnum

import torch
import torch.distributed as dist

from tfbridge.errors import Error


class Ballot(IntEnum):
    """The least decides."""

    FAILED = 0
    ENDED = 1
    READY = 2


def can_vote() -> bool:
    return dist.is_available() and dist.is_initialized()


def vote(own: Ballot, group: dist.ProcessGroup | None) -> Ballot:
    on_cpu = any(name in str(dist.get_backend(group)) for name in ("gloo", "mpi", "cpu"))
    ballot = torch.tensor(
        int(own), device="cpu" if on_cpu or not torch.cuda.is_available() else "cuda"
    )
    try:
        dist.all_reduce(ballot, dist.ReduceOp.MIN, group)
    except RuntimeError as error:
        raise Error(
            "the ranks could not agree on whether to take another step: one has died, or is not "
            "reading this loader. If ranks need not stay in step, use .shard(even=False)"
        ) from error
    return Ballot(int(ballot))
