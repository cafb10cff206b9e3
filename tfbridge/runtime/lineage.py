"""Where a new Loader or derived dataset starts: after its random stages' last epoch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tfbridge.ipc.shared import is_spawning
from tfbridge.order.random import EPOCH_LIMIT
from tfbridge.runtime import nesting
from tfbridge.runtime.ledger import Ledger
from tfbridge.runtime.node import Node
from tfbridge.runtime.placement import Rank

_NESTED_PASS_STRIDE = 2**47


class _Counter:
    """Names the ledger's count of one random stage's epochs. A pickled copy counts alone."""

    def __init__(self) -> None:
        self.ledger = Ledger.get()
        self.name = self.ledger.name_for(self)
        self.is_nested = nesting.current() is not None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if is_spawning() else (_Counter, ())


class _Use(NamedTuple):
    """A random stage, as one dataset uses it."""

    followed: _Counter  # the stage's own, until `set_epoch` makes a fresh start
    shared: _Counter
    epochs_in_pass: int = 1


class Start(NamedTuple):
    otherwise: int
    by_rank: dict[str, int]

    def of(self, rank: Rank) -> int:
        return self.by_rank.get(_place(rank), self.otherwise)


def _place(rank: Rank) -> str:
    return f"{rank.rank}/{rank.world_size}"


@dataclass(frozen=True)
class Lineage:
    """A dataset's random stages, and the last `set_epoch` on the way to it."""

    uses: tuple[_Use, ...] = ()
    chosen: int = 0

    @staticmethod
    def of(inputs: Sequence[Lineage]) -> Lineage:
        return Lineage(tuple(use for one in inputs for use in one.uses))

    @property
    def is_random(self) -> bool:
        return bool(self.uses)

    def then(self, stage: Node) -> Lineage:
        times = stage.epochs_in_pass
        uses = tuple(use._replace(epochs_in_pass=use.epochs_in_pass * times) for use in self.uses)
        if stage.is_random:
            counter = _Counter()
            uses += (_Use(counter, counter),)
        return replace(self, uses=uses)

    def restarted(self, epoch: int) -> Lineage:
        """Others that share these stages are not moved, or choosing the same epoch for each
        validation would give training the same order each time."""
        return Lineage(tuple(use._replace(followed=_Counter()) for use in self.uses), epoch)

    def start(self) -> Start:
        by_rank: dict[str, int] = {}
        for use in self.uses:
            with use.followed.ledger.edit(use.followed.name) as entry:
                for place, used in entry.items():
                    by_rank[place] = max(by_rank.get(place, 0), -(-used // use.epochs_in_pass))
        return Start(self.chosen, by_rank)

    def record(self, rank: Rank, epoch: int, *, resumed: bool) -> None:
        """Note that a pass has begun. Only a loaded state turns the count back."""
        place = _place(rank)
        for use in self.uses:
            for counter in {use.followed, use.shared}:
                with counter.ledger.edit(counter.name) as entry:
                    before = 0 if resumed else entry.get(place, 0)
                    entry[place] = max(before, (epoch + 1) * use.epochs_in_pass)

    def nested_epoch(self) -> int | None:
        """Inside a generator, stages that were made outside follow the generator's epoch. So all
        readers see one order, whatever each has peeked at, and resuming finds it again."""
        enclosing = nesting.current()
        outer = next((use.followed for use in self.uses if not use.followed.is_nested), None)
        if enclosing is None or enclosing.epoch is None or outer is None:
            return None
        earlier = enclosing.passes.get(outer, 0)
        enclosing.passes[outer] = earlier + 1
        return (self.chosen + enclosing.epoch + earlier * _NESTED_PASS_STRIDE) % EPOCH_LIMIT
