"""Which rank gets which batch where counts are unknown. Every rank works this out alike.

The answers depend only on the batches that are left, so a resumed pass finds them again.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from tfbridge.errors import Error
from tfbridge.order.buckets import split_into
from tfbridge.order.shares import even_part


class Piece(NamedTuple):
    """The `place`-th batch that `rank` has left: whole, or some of its rows."""

    rank: int
    place: int
    rows: range | None = None


Step = list[list[Piece]]  # what each rank's batch is made of


def depth_needed(counts: Sequence[int], depth: int) -> int:
    """How far ranks must look ahead to see two more steps, or the end of them all.

    Each has looked `depth` batches ahead, and found `counts`.
    """
    ended = [own for own in counts if own < depth]
    if len(ended) == len(counts):
        return depth
    return max(depth, -(-(2 * len(counts) - sum(ended)) // (len(counts) - len(ended))))


def whole_step(counts: Sequence[int]) -> Step:
    """Each rank keeps its next batch. Those with none get the others' second, then third..."""
    spare = (
        Piece(rank, place) for place in count(1) for rank, own in enumerate(counts) if place < own
    )
    return [[Piece(rank, 0) if own else next(spare)] for rank, own in enumerate(counts)]


def last_steps(left: Sequence[Sequence[int | None]], batch_size: int) -> list[Step]:
    """Regroup fewer than two steps' batches into one or two full steps.

    `left` has the rows in each batch of each rank, or None for a batch that must stay whole.
    """
    ranks = len(left)
    batches = [(Piece(r, p), size) for r, own in enumerate(left) for p, size in enumerate(own)]
    whole = [piece for piece, size in batches if size is None]
    rows = [(piece, row) for piece, size in batches for row in range(size or 0)]
    for steps in range(-(-len(batches) // ranks), 0, -1):
        parts = steps * ranks - len(whole)
        if parts <= len(rows) <= parts * batch_size:
            break
    else:
        raise Error(
            f"the last {len(rows)} records cannot give each of {ranks} ranks a step; use more "
            "data, or .shard(even=False) if ranks need not stay in step"
        )
    cuts = (even_part(len(rows), parts, part) for part in range(parts))
    return _dealt(
        whole, [_joined(rows[start : start + size]) for start, size in cuts], ranks, steps
    )


def split_steps(left: Sequence[Sequence[int | None]]) -> list[Step]:
    """As `last_steps`, for batches that may be split but not joined. Nothing if they cannot be."""
    sizes = {Piece(r, p): size for r, own in enumerate(left) for p, size in enumerate(own)}
    whole = [piece for piece, size in sizes.items() if size is None]
    pieces, steps = [piece for piece in sizes if sizes[piece]], -(-len(sizes) // len(left))
    cuts = split_into([*filter(None, sizes.values())], steps * len(left) - len(whole))
    parts = [[pieces[at]._replace(rows=rows)] for at, rows in cuts or ()]
    return _dealt(whole, parts, len(left), steps) if cuts else []


def _dealt(whole: list[Piece], parts: list[list[Piece]], ranks: int, steps: int) -> list[Step]:
    others = iter([[piece] for piece in whole if piece.place] + parts)
    # A rank may have given out its first batch already, if that stays whole.
    kept = {piece.rank: [piece] for piece in whole if not piece.place}
    return [[kept.pop(rank, []) or next(others) for rank in range(ranks)] for _ in range(steps)]


def _joined(rows: Sequence[tuple[Piece, int]]) -> list[Piece]:
    spans: dict[Piece, range] = {}
    for piece, row in rows:
        spans[piece] = range(spans[piece].start if piece in spans else row, row + 1)
    return [piece._replace(rows=span) for piece, span in spans.items()]
