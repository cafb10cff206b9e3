"""What `compare` found."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

# Runs of one pipeline differ far less than this, and a buffer of a tenth the size far more.
_MIXING_RATIO = 3
_LEAST_MIXING = 10  # threads alone move neighbours this far apart


class Difference(NamedTuple):
    """`position` counts our records. `largest_error` is over all records, for this field."""

    field: str
    position: int
    largest_error: float
    detail: str


@dataclass(frozen=True)
class Report:
    """True if the two sides agree; print it to see how they do not. Pairs are (ours, reference).

    Attributes:
        records: how many each side gave.
        missing: the reference's positions of records that we did not give.
        repeated: our positions of records that we gave too often.
        unexpected: our positions of other records that the reference lacks.
        differing: how many records have a counterpart with other values.
        first_difference: the first of those.
        out_of_order: our first position that breaks the reference's order, if order was asked for.
        batch_sizes: each side's; None for one that gave single examples.
        mixing: how far apart stored neighbours are delivered, as a median: 1 with no shuffle, and
            about 0.7 times a buffer's size. None if the stored order is not known.
    """

    records: tuple[int, int]
    missing: list[int]
    repeated: list[int]
    unexpected: list[int]
    differing: int
    first_difference: Difference | None
    out_of_order: int | None
    batch_sizes: tuple[list[int] | None, list[int] | None]
    mixing: tuple[float, float] | None

    @property
    def problems(self) -> list[str]:
        """Each disagreement, in words."""
        found = [
            f"{len(positions)} {kind} records, the first at position {positions[0]} of {side}"
            for kind, positions, side in (
                ("missing", self.missing, "the reference"),
                ("repeated", self.repeated, "ours"),
                ("unexpected", self.unexpected, "ours"),
            )
            if positions
        ]
        if first := self.first_difference:
            found.append(
                f"{self.differing} records differ, the first at position {first.position} in field "
                f"{first.field!r} ({first.detail}); its largest error is {first.largest_error:g}"
            )
        if self.out_of_order is not None:
            found.append(f"the order differs from position {self.out_of_order}")
        ours, theirs = self.batch_sizes
        if ours is not None and theirs is not None and Counter(ours) != Counter(theirs):
            found.append("the batch sizes differ")
        if self.mixing and self.mixing[1] > max(_MIXING_RATIO * self.mixing[0], _LEAST_MIXING):
            found.append("ours is mixed much less than the reference")
        return found

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = ["The two sides agree." if self.ok else "The two sides differ:"]
        lines += [f"- {problem}" for problem in self.problems]
        for side, name in enumerate(("Ours", "Reference")):
            sizes = Counter(self.batch_sizes[side] or ())
            parts = [f"{self.records[side]} records"]
            parts += [f"{count} batches of {size}" for size, count in sizes.most_common(4)]
            parts += [f"stored neighbours {self.mixing[side]:g} apart"] if self.mixing else []
            lines.append(f"{name}: {', '.join(parts)}")
        return "\n".join(lines)
