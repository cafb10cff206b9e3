"""One pass of a Loader: its readers, the other ranks and the device."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import torch

from tfbridge.device.pinned import PinnedMemory
from tfbridge.device.transfer import DeviceIterator
from tfbridge.errors import Error
from tfbridge.loader.vote import Vote
from tfbridge.loader.workers import Workers
from tfbridge.order.shares import Reader
from tfbridge.runtime.costs import Meter
from tfbridge.runtime.cursor import Position
from tfbridge.runtime.handshake import Handshake
from tfbridge.runtime.iterator import cannot_vote
from tfbridge.runtime.passes import Item, reported
from tfbridge.runtime.peers import peers_of, peers_of_pass
from tfbridge.runtime.placement import Rank
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.state import digest
from tfbridge.runtime.takes import Outcome


class Settings(NamedTuple):
    device: torch.device | None
    workers: Workers
    prefetch: int
    group: Any
    loads_pinned: bool = True


class OpenPass:
    """Its `arrivals` are in step with the other ranks, and on the device."""

    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        start: Position,
        settings: Settings,
        moving: Meter,
        *,
        random: bool,
    ) -> None:
        self.handshake: Handshake | None = None
        self.vote: Vote | None = None
        if peers := peers_of_pass(plan, settings.group):
            independent = plan.is_independent(reader)
            self.handshake = Handshake(peers, plan, start, independent=independent, random=random)
        voters = peers_of(settings.group) if plan.needs_vote(reader) else None
        if plan.needs_vote(reader) and not (voters or plan.traits.endless):
            raise cannot_vote("they can only share their batches out through a process group")
        own = _own_items(plan, reader, start, settings, moving)
        next(own)  # so that workers are forked by this thread
        self.arrivals: Iterator[Item]
        if voters:
            # Ranks with explicit shards may differ in their files, seeds and epochs.
            stages = digest(plan.stage_names)
            handshake = self.handshake
            key, waiting = (
                (handshake.key, handshake.while_waiting) if handshake else (stages, tuple)
            )
            self.arrivals = self.vote = Vote(own, plan, reader, start, voters, key, waiting)
        else:
            self.arrivals = _checked_takes(own, reader) if plan.is_independent(reader) else own
        if settings.device:
            self.arrivals = DeviceIterator(
                self.arrivals, settings.device, settings.prefetch, moving.add_moving
            )

    def close(self) -> None:
        if self.vote:
            self.vote.close()  # first, since the device's thread may be waiting for it
        self.arrivals.close()  # type: ignore[attr-defined]


def _own_items(
    plan: Plan, reader: Reader, start: Position, settings: Settings, moving: Meter
) -> Generator[Item, None, None]:
    """The first `next` starts any workers. A failure to is raised by the second, to be voted on."""
    device, failure = settings.device, None
    if settings.workers.count:
        rank = Rank(reader.rank, reader.world_size)
        own = settings.workers.items(plan, rank, start, settings.prefetch, moving)
        try:
            next(own)
        except Exception as error:
            failure = error
    else:
        pins = device and device.type == "cuda" and settings.loads_pinned
        own = reported(plan, reader, start, PinnedMemory(device) if device and pins else None)
    with closing(own):
        yield None  # type: ignore[misc]
        if failure:
            raise failure
        yield from _after(own, start.replay)
        yield from own


def _after(items: Iterator[Item], batches: int) -> Iterable[Item]:
    """Passes over batches, and gives the last note of each worker among them."""
    notes: dict[int, Item] = {}
    while batches:
        if (item := next(items, None)) is None:
            raise Error(
                "this rank has fewer batches than when the state was saved; its functions must "
                "choose the same rows each time, or save the state with state_dict(gather=True)"
            )
        batches -= item.value is not None
        if item.cursor:
            notes.pop(item.worker, None)
            notes[item.worker] = item.without_value()
    return notes.values()


def _checked_takes(
    arrivals: Generator[Item, None, None], reader: Reader
) -> Generator[Item, None, None]:
    outcome = Outcome()
    with closing(arrivals):
        for item in arrivals:
            if item.report and any(item.report.takes):
                outcome = outcome.merged(item.report.takes)
                if reader.world_size > 1:
                    outcome.check_unshared()
            yield item
            del item
