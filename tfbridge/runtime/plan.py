"""A dataset as plain data: its tree of nodes, and its settings."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from tfbridge.order.shares import Reader
from tfbridge.runtime.node import Node, Traits
from tfbridge.source import Source


class Sharing(Enum):
    """How readers divide an order."""

    GLOBAL = auto()  # each computes all of it, and keeps its part of every step
    RUNS = auto()  # each takes the run of the files that holds what its batches need
    INDEPENDENT = auto()  # none knows the others' counts, so each has its own buffers and tail

    @staticmethod
    def of(traits: Traits, reader: Reader) -> Sharing:
        if traits.held:
            return Sharing.INDEPENDENT
        # A lone reader's run is the whole order, and it need not count any file to know that.
        if not traits.by_files or reader.count == 1:
            return Sharing.GLOBAL
        return Sharing.RUNS if traits.counted else Sharing.INDEPENDENT


@dataclass(frozen=True)
class Plan:
    root: Node
    by: str = "auto"
    rank: int | None = None
    world_size: int | None = None
    even: bool = True
    threads: int | None = None
    read_ahead: int | None = None
    given_lanes: int = 0

    @property
    def lanes(self) -> int:
        """0 for a global order, which is the same at any world size already."""
        return self.given_lanes * self.traits.by_files

    def check_lanes(self) -> None:
        if self.lanes and (cause := self.root.cause_of("counted", False)):
            raise ValueError(f"shard(lanes=) needs known counts, but {cause.why_uncounted()}")

    @property
    def traits(self) -> Traits:
        return self.root.traits

    @property
    def sources(self) -> list[Source]:
        return [node.source for node in self.root.walk() if node.source is not None]

    @property
    def files(self) -> list[str]:
        return [file for source in self.sources for file in source.files]

    @property
    def stage_names(self) -> list[str]:
        return [node.name for node in self.root.walk()]

    @property
    def length_varies(self) -> bool:
        """Whether it has a length, which may differ between epochs."""
        return self.traits.count_varies and not self.traits.endless

    def is_independent(self, reader: Reader) -> bool:
        return Sharing.of(self.traits, reader) is Sharing.INDEPENDENT

    def needs_vote(self, reader: Reader) -> bool:
        """Whether ranks can only stay in step by telling each other what they have."""
        return self.even and reader.world_size > 1 and self.is_independent(reader)

    @property
    def can_regroup(self) -> bool:
        """Whether ranks can make their last steps smaller."""
        batch = self.traits.batch
        return batch is not None and batch.size > 1 and not batch.drop_last
