"""Lanes: an order that a fixed number of virtual readers make, however many real ones there are.

Position p of the order is lane p % lanes's, and so rank p % world_size's.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfbridge.errors import Error
from tfbridge.order.refs import BlockReader, Blocks, concatenate
from tfbridge.order.shares import Reader, even_part


def owned_before(position: int, owners: int, owner: int) -> int:
    """How many of the first positions are one lane's, or one rank's."""
    return even_part(position, owners, owner)[1]


def own_lanes(lanes: int, reader: Reader, position: int) -> list[int]:
    """A rank's, starting with the one whose turn comes first from a position on."""
    return sorted(
        range(reader.rank, lanes, reader.world_size), key=lambda n: (n - position) % lanes
    )


def check(lanes: int, reader: Reader, batch_size: int | None) -> None:
    if reader.workers > 1:
        raise Error(
            f"a rank reads its lanes on threads, so shard(lanes={lanes}) cannot have "
            f"{reader.workers} workers; use num_workers=0"
        )
    if lanes % reader.world_size:
        raise Error(
            f"{reader.world_size} ranks cannot share {lanes} lanes equally; choose lanes that "
            "every world size you will use divides"
        )
    if batch_size and batch_size * reader.world_size % lanes:
        raise Error(
            f"a step of {reader.world_size} x {batch_size} records cannot take equally from "
            f"{lanes} lanes; make the batch size a multiple of {lanes // reader.world_size}"
        )


def in_turn(lanes: Sequence[BlockReader], rounds: int) -> Blocks:
    """A row of each lane in turn, so many rounds at a time. The first lanes may have one more."""
    while True:
        parts = [lane.read(rounds) for lane in lanes]
        if not (blocks := [block for part in parts for block in part]):
            return
        turns = np.concatenate([np.arange(sum(map(len, part))) for part in parts])
        ready = [concatenate(blocks).gather(np.argsort(turns, kind="stable"))]
        del parts, blocks
        yield ready.pop()
