"""The loader for the training process."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist

from tfbridge.compat import lightning
from tfbridge.dataset import MAX_READ_AHEAD, MAX_THREADS, Dataset
from tfbridge.errors import Error, whole_number
from tfbridge.forks import Owner
from tfbridge.loader.bookmark import Bookmark, Trail
from tfbridge.loader.closable import Closable
from tfbridge.loader.passes import OpenPass, Settings
from tfbridge.loader.stats import Stats
from tfbridge.order.deal import Reader
from tfbridge.runtime import device as devices
from tfbridge.runtime.delivery import Delivery, Note
from tfbridge.runtime.lineage import Start
from tfbridge.runtime.passes import length
from tfbridge.runtime.peers import peers_for
from tfbridge.runtime.placement import Rank, plan_rank
from tfbridge.runtime.state import Position, States


class Loader:
    """Iterates a dataset: prefetched to a device, resumable, and in step with the other ranks.

    Args:
        dataset: usually ends in `.batch(n)`.
        device: where batches should arrive. For CUDA they are assembled in pinned memory and
            copied on a side stream.
        num_workers: loading processes. With 0, threads load in this process, which is fastest
            unless `map` functions spend long in Python.
        prefetch: batches kept ready on the device, and in each worker's queue (32 at most).
        group: the process group whose ranks share the data, if not the default one.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        device: torch.device | str | int | None = None,
        num_workers: int = 0,
        prefetch: int = 2,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"Loader takes a tfbridge dataset, not {type(dataset).__name__}; for any other "
                "iterable use tb.prefetch_to_device"
            )
        self.dataset = dataset
        self._plan = dataset._plan
        self._settings = Settings(
            None if device is None else devices.resolve_device(device),
            whole_number("num_workers", num_workers, 0, MAX_THREADS),
            whole_number("prefetch", prefetch, 1, MAX_READ_AHEAD),
            group,
        )
        lineage = dataset._epochs.lineage
        nested = lineage.nested_epoch()
        self._start = lineage.start() if nested is None else Start(nested, {})
        self._made_bookmark: Bookmark | None = None
        self._choices_seen = dataset._epochs.times_chosen
        self._trainer: lightning.Trainer | None = None
        self._length: int | None = None
        self._states, self._stats = States(self._plan), Stats()
        self._open: weakref.WeakSet[Closable] = weakref.WeakSet()
        peers_for(self._plan, group)  # so that this rank can be seen not to read what another does

    def __iter__(self) -> Iterator[Any]:
        if outlook := lightning.outlook():
            self._trainer = self._trainer or lightning.Trainer()
            self._trainer.expect(outlook)
        return self._new_pass(self._settings)

    def __len__(self) -> int:
        self._length = length(self._plan, self._rank())
        return self._length

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, as the dataset's `set_epoch` also does.

        Choosing the epoch of a state that was just loaded keeps its position.
        """
        self._choices_seen = self.dataset._epochs.times_chosen
        self._bookmark.choose(whole_number("epoch", epoch))

    @property
    def sampler(self) -> SimpleNamespace:
        """Frameworks such as Lightning call `loader.sampler.set_epoch`."""
        return SimpleNamespace(set_epoch=self._announce_epoch)

    def _announce_epoch(self, named: int) -> None:
        if self._trainer:
            self._start_afresh(self._trainer.announce(named))
        else:
            self.set_epoch(named)

    def _start_afresh(self, epoch: int | None) -> None:
        if epoch is not None:
            self._choices_seen = self.dataset._epochs.times_chosen
            self._bookmark.choose(epoch, afresh=True)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that you received, or after a pass the next's start."""
        self._follow_dataset()
        if self._bookmark.latest and self._bookmark.latest.is_read_ahead:
            raise Error(
                "prefetch_to_device has read this loader ahead of your loop, so its state would "
                "skip batches. Give prefetch_to_device the loader itself, or use tb.Loader(device=)"
            )
        one_behind = self._trainer is not None and self._trainer.is_read_ahead
        position = self._bookmark.position(one_behind=one_behind)
        state = self._states.save(position, self._reader())
        return state | {"trainer": self._trainer.saved()} if self._trainer else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved position.

        A global order resumes at any world size, worker count and batch size. State from other
        files or another chain raises `tb.Error`.
        """
        self._states = States(self._plan)
        position = self._states.load(state)
        self._states.check_sharing(state, self._reader(), elastic=True)
        for batches in self._started():  # the others will start from the new position
            batches.close()
        if self._trainer:
            self._trainer = lightning.Trainer.loaded(state.get("trainer"), position.epoch)
        self._choices_seen = self.dataset._epochs.times_chosen
        self._bookmark.load(position)
        self.dataset._epochs.lineage.record(self._rank(), position.epoch - 1, resumed=True)

    def stats(self) -> dict[str, Any]:
        """This rank's throughput, waiting time, buffer levels and skipped records, so far."""
        return self._stats.summary()

    def close(self) -> None:
        """End the passes in progress, with their threads and workers.

        This affects no other rank. From a signal handler or another thread, a pass that is waiting
        for a batch ends when that arrives, and does not give it.
        """
        if trail := self._made_bookmark and self._made_bookmark.latest:
            self._confirm(trail)
        for batches in list(self._open):
            batches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_open": None,
            "_made_bookmark": copy(self._made_bookmark),
            "_trainer": copy(self._trainer),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _open=weakref.WeakSet())

    def _started(self) -> list[Closable]:
        return [batches for batches in self._open if batches.is_started]

    @property
    def _bookmark(self) -> Bookmark:
        """Made late, since the process group may be younger than the Loader."""
        if self._made_bookmark is None:
            self._made_bookmark = Bookmark(Position(self._start.of(self._rank())))
        return self._made_bookmark

    def _rank(self) -> Rank:
        group = self._settings.group
        if group is None or self._plan.rank is not None:
            return plan_rank(self._plan)
        return Rank(dist.get_rank(group), dist.get_world_size(group))

    def _reader(self) -> Reader:
        return Reader(*self._rank(), 0, self._settings.workers or 1)

    def _follow_dataset(self) -> None:
        if self._choices_seen != self.dataset._epochs.times_chosen:
            self.set_epoch(self.dataset._epochs.lineage.chosen)

    def _new_pass(self, settings: Settings) -> Closable:
        if self._made_bookmark:  # a peek that is still open must not use up a loaded position
            self._bookmark.give_back(self._bookmark.kept_peek())
        batches = Closable(partial(self._batches, settings))
        self._open.add(batches)
        return batches

    def _confirm(self, trail: Trail) -> None:
        """Count a pass that has turned out to be no peek."""
        self._bookmark.confirm(trail)
        if not trail.is_counted:
            trail.is_counted, lineage = True, self.dataset._epochs.lineage
            lineage.record(self._rank(), trail.start.epoch, resumed=trail.is_resumed)

    def _batches(self, settings: Settings, closed: threading.Event) -> Generator[Any, None, None]:
        self._follow_dataset()
        trainer, owner = self._trainer, Owner()
        if trainer:
            self._start_afresh(trainer.before_reading())
            if trainer.ends_at_once():
                return
        reader, bookmark = self._reader(), self._bookmark
        alone = self._plan.is_alone(reader)
        self._stats.begin_pass()
        if not bookmark.upcoming.marks:  # files may change between passes
            self._states = States(self._plan)
        trail = bookmark.begin(reader.workers if alone else 1, alone=alone)
        trail.is_read_ahead = threading.current_thread().name == devices.THREAD_NAME
        if not trail.may_be_peek:
            self._confirm(trail)
        random = self.dataset._epochs.lineage.is_random
        opened = OpenPass(self._plan, reader, trail.start, settings, random=random)
        try:
            with closing(opened):
                yield from self._steps(opened, trail, closed)
        finally:
            was_peek = trail.may_be_peek and trail.given == 1 and owner.is_here()
            if opened.handshake:
                opened.handshake.leave(trail.given, was_peek=was_peek)
            if was_peek:
                bookmark.give_back(trail)

    def _steps(
        self, opened: OpenPass, trail: Trail, closed: threading.Event
    ) -> Generator[Any, None, None]:
        handshake, vote, trainer, stats = opened.handshake, opened.vote, self._trainer, self._stats
        while True:
            delivery, notes = self._arrival(opened.arrivals)
            if closed.is_set():
                return
            if not delivery:
                break
            if handshake and trail.given and self._is_last(delivery.note, trail):
                handshake.end(trail.given)
            self._follow_dataset()
            trail.advance(notes)
            self._bookmark.latest = trail
            if vote and trail.given == 1:
                trail.settle = vote.settle
            stats.count(delivery.note)
            stats.tick(waited=True)
            yield delivery.value
            delivery = None
            stats.tick(waited=False)
            if trail.given == 1:
                self._confirm(trail)
                if vote:
                    vote.confirm()
                if trainer:
                    trainer.note_reading()
            if handshake and not trail.given & (trail.given - 1):
                handshake.check(trail.given)
        self._confirm(trail)
        if handshake:
            handshake.end(trail.given)
        stats.stopped_early += bool(vote and vote.leaves_out)
        self._bookmark.end()
        if trainer:
            trainer.has_ended = True

    def _is_last(self, note: Note, trail: Trail) -> bool:
        """A loop that knows the length may never ask for the end."""
        return not trail.alone and note.mark[0][-1] == self._length

    def _arrival(self, arrivals: Iterator[Delivery]) -> tuple[Delivery | None, list[Note]]:
        """The next item, with its note after those of the empty ones before it."""
        notes = []
        for delivery in arrivals:
            self._stats.take_report(delivery.note)
            notes.append(delivery.note)
            if delivery.value is not None:
                return delivery, notes
        return None, notes
