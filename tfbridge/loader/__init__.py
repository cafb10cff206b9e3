"""The loader for the training process."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from copy import copy
from functools import partial
from multiprocessing.context import BaseContext
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist

from tfbridge.compat import accelerate, lightning, trainers
from tfbridge.dataset import MAX_READ_AHEAD, Dataset, epochs_of, plan_of
from tfbridge.device import transfer as devices
from tfbridge.errors import Error, whole_number
from tfbridge.forks import Owner
from tfbridge.loader.bottleneck import Setup
from tfbridge.loader.closable import Closable
from tfbridge.loader.passes import OpenPass, Settings
from tfbridge.loader.progress import Positions, Progress
from tfbridge.loader.stats import Stats
from tfbridge.loader.workers import Workers
from tfbridge.order.shares import Reader
from tfbridge.runtime.cursor import Position
from tfbridge.runtime.lineage import Start
from tfbridge.runtime.passes import Item
from tfbridge.runtime.peers import peers_for, peers_of
from tfbridge.runtime.placement import MAX_THREADS, Rank, plan_rank
from tfbridge.runtime.queries import Length, length
from tfbridge.runtime.state import States, gathered, of_rank


class Loader:
    """Iterates a dataset: prefetched to a device, resumable, and in step with the other ranks.

    ```python
    loader = tb.Loader(tb.TFRecordDataset("train-*.tfrecord").shuffle().batch(8))
    for batch in loader:
        state = loader.state_dict()
    ```

    Args:
        dataset: usually ends in `.batch(n)`.
        device: where batches should arrive. For CUDA they are assembled in pinned memory and
            copied on a side stream.
        num_workers: loading processes. With 0, threads load in this process, which is fastest
            unless `map` functions spend long in Python.
        prefetch: batches kept ready on the device. Each worker queues as many groups of the
            batches that it loads together (32 at most).
        group: the process group whose ranks share the data, if not the default one.
        multiprocessing_context: how workers start, such as `"spawn"`. Unless they are forked, they
            are kept between passes.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        device: torch.device | str | int | None = None,
        num_workers: int = 0,
        prefetch: int = 2,
        group: dist.ProcessGroup | None = None,
        multiprocessing_context: BaseContext | str | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"Loader takes a tfbridge dataset, not {type(dataset).__name__}; for any other "
                "iterable use tb.prefetch_to_device"
            )
        self.dataset = dataset
        self._plan = plan_of(dataset)
        self._settings = Settings(
            None if device is None else devices.resolve_device(device),
            Workers(
                whole_number("num_workers", num_workers, 0, MAX_THREADS), multiprocessing_context
            ),
            whole_number("prefetch", prefetch, 1, MAX_READ_AHEAD),
            group,
        )
        lineage = epochs_of(dataset).lineage
        nested = lineage.nested_epoch()
        self._start = lineage.start() if nested is None else Start(nested, {})
        self._made_positions: Positions | None = None
        self._choices_seen = epochs_of(dataset).times_chosen
        self._trainer: lightning.Trainer | None = None
        self._length: Length | None = None
        self._told: tuple[Progress, Length | None] | None = None  # as the last pass began
        self._states, self._stats = States(self._plan), Stats()
        self._open: weakref.WeakSet[Closable] = weakref.WeakSet()
        peers_for(self._plan, group)  # so that this rank can be seen not to read what another does

    def __iter__(self) -> Iterator[Any]:
        if outlook := lightning.outlook():
            self._trainer = self._trainer or lightning.Trainer()
            self._trainer.expect(outlook)
        return self._new_pass(self._settings)

    def __len__(self) -> int:
        """This rank's items in the pass in progress, or else the next."""
        if self._plan.length_varies:
            trainers.refuse_one_length()
        return self._measured()

    def _measured(self) -> int:
        epoch = 0
        if self._plan.length_varies:
            self._follow_dataset()
            latest = self._positions.latest if self._started() else None
            epoch = (latest.start if latest else self._positions.upcoming).epoch
        self._length = length(self._plan, self._rank(), epoch)
        return self._length.items

    @property
    def drop_last(self) -> NoReturn:
        """Only Accelerate's `skip_first_batches` asks, to make a DataLoader in this one's place."""
        if accelerate.skips_batches(sys._getframe(1).f_code):
            raise Error(trainers.CANNOT_SKIP)
        raise AttributeError("a Loader has no drop_last; give that to the dataset's batch")

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, as the dataset's `set_epoch` also does.

        Choosing the epoch of a state that was just loaded keeps its position.
        """
        self._choices_seen = epochs_of(self.dataset).times_chosen
        self._positions.choose(whole_number("epoch", epoch))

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
            self._choices_seen = epochs_of(self.dataset).times_chosen
            self._positions.choose(epoch, afresh=True)

    def state_dict(self, *, gather: bool = False) -> dict[str, Any]:
        """The position after the last batch that you received, or after a pass the next's start.

        With `gather`, all ranks must call this together. Each then gets one state that holds every
        rank's place, which matters where counts are unknown.
        """
        self._follow_dataset()
        if self._positions.latest and self._positions.latest.is_read_ahead:
            raise Error(
                "prefetch_to_device has read this loader ahead of your loop, so its state would "
                "skip batches. Give prefetch_to_device the loader itself, or use tb.Loader(device=)"
            )
        one_behind = self._trainer is not None and self._trainer.is_read_ahead
        position = self._positions.position(one_behind=one_behind)
        state = self._states.save(position, self._reader())
        if gather and peers_of(group := self._settings.group):
            states: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(states, state, group)
            state = gathered(states)
        return state | {"trainer": self._trainer.saved()} if self._trainer else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from a saved position.

        A global order resumes at any world size, worker count and batch size. State from other
        files or another chain raises `tb.Error`.
        """
        self._states = States(self._plan)
        self._states.load(state)
        position = Position.of(state := of_rank(state, self._reader()))
        self._states.check_sharing(state, self._reader(), elastic=True)
        for batches in self._started():  # the others will start from the new position
            batches.close()
        if self._trainer:
            self._trainer = lightning.Trainer.loaded(state.get("trainer"), position.epoch)
        self._choices_seen = epochs_of(self.dataset).times_chosen
        self._positions.load(position)
        epochs_of(self.dataset).lineage.record(self._rank(), position.epoch - 1, resumed=True)

    def stats(self) -> dict[str, Any]:
        """This rank's throughput, waiting time, buffer levels and skipped records, so far.

        `bottleneck` names what limits it, and `advice` the setting that would help.
        """
        return self._stats.summary()

    def close(self) -> None:
        """End the passes in progress, with their threads and workers.

        This affects no other rank. From a signal handler or another thread, a pass that is waiting
        for a batch ends when that arrives, and does not give it.
        """
        if progress := self._made_positions and self._made_positions.latest:
            self._confirm(progress)
        for batches in list(self._open):
            batches.close()
        self._settings.workers.end_idle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_open": None,
            "_told": None,
            "_made_positions": copy(self._made_positions),
            "_trainer": copy(self._trainer),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _open=weakref.WeakSet())

    def _started(self) -> list[Closable]:
        return [batches for batches in self._open if batches.is_started]

    @property
    def _positions(self) -> Positions:
        """Made late, since the process group may be younger than the Loader."""
        if self._made_positions is None:
            self._made_positions = Positions(Position(self._start.of(self._rank())))
        return self._made_positions

    def _rank(self) -> Rank:
        group = self._settings.group
        if group is None or self._plan.rank is not None:
            return plan_rank(self._plan)
        return Rank(dist.get_rank(group), dist.get_world_size(group))

    def _reader(self) -> Reader:
        return Reader(*self._rank(), 0, self._settings.workers.count or 1)

    def _follow_dataset(self) -> None:
        if self._choices_seen != epochs_of(self.dataset).times_chosen:
            self.set_epoch(epochs_of(self.dataset).lineage.chosen)

    def _new_pass(self, settings: Settings) -> Closable:
        if self._made_positions:  # a peek that is still open must not use up a loaded position
            self._positions.give_back(self._positions.kept_peek())
        batches = Closable(partial(self._batches, settings))
        self._open.add(batches)
        return batches

    def _confirm(self, progress: Progress) -> None:
        """Count a pass that has turned out to be no peek."""
        self._positions.confirm(progress)
        if not progress.is_counted:
            progress.is_counted, lineage = True, epochs_of(self.dataset).lineage
            lineage.record(self._rank(), progress.start.epoch, resumed=progress.is_resumed)

    def _batches(self, settings: Settings, closed: threading.Event) -> Generator[Any, None, None]:
        self._follow_dataset()
        trainer, owner = self._trainer, Owner()
        if trainer:
            self._start_afresh(trainer.before_reading())
            if trainer.ends_at_once():
                return
        reader, positions = self._reader(), self._positions
        self._check_not_cut_short()
        independent = self._plan.is_independent(reader)
        self._stats.begin_pass(Setup.of(self._plan, reader, self._settings.workers.count))
        if not positions.upcoming.cursors:  # files may change between passes
            self._states = States(self._plan)
        progress = positions.begin(reader.workers if independent else 1, independent=independent)
        self._told = progress, self._length
        progress.is_read_ahead = threading.current_thread().name == devices.THREAD_NAME
        if not progress.may_be_peek:
            self._confirm(progress)
        random = epochs_of(self.dataset).lineage.is_random
        opened = OpenPass(
            self._plan, reader, progress.start, settings, self._stats.moving, random=random
        )
        try:
            with closing(opened):
                yield from self._steps(opened, progress, closed)
        finally:
            was_peek = progress.may_be_peek and progress.given == 1 and owner.is_here()
            if opened.handshake:
                opened.handshake.leave(progress.given, was_peek=was_peek)
            if was_peek:
                positions.give_back(progress)

    def _check_not_cut_short(self) -> None:
        """A loop that counts up to another epoch's length loses steps without asking for them."""
        (last, told), self._told = self._told or (None, None), None
        if not (last and told and told.at(last.start.epoch) is None and last.given == told.items):
            return
        if (true := length(self._plan, self._rank(), last.start.epoch).items) > last.reached.steps:
            raise Error(
                f"the last pass was left after {told.items} steps, which was the length of epoch "
                f"{told.epoch}, but it had {true}. The length differs between epochs: read each to "
                "its end, or ask for len() after iter() or set_epoch()"
            )

    def _steps(
        self, opened: OpenPass, progress: Progress, closed: threading.Event
    ) -> Generator[Any, None, None]:
        handshake, vote, trainer, stats = opened.handshake, opened.vote, self._trainer, self._stats
        while True:
            item, notes = self._arrival(opened.arrivals)
            if closed.is_set():
                return
            if not item:
                break
            if handshake and progress.given and self._is_last(item, progress):
                handshake.end(progress.given)
            self._follow_dataset()
            progress.advance(notes)
            self._positions.latest = progress
            if vote and progress.given == 1:
                progress.settle = vote.settle
            stats.count(item)
            stats.tick(waited=True)
            yield item.value
            item = None
            stats.tick(waited=False)
            if progress.given == 1:
                self._confirm(progress)
                if vote:
                    vote.confirm()
                if trainer:
                    trainer.note_reading()
            if handshake and not progress.given & (progress.given - 1):
                handshake.check(progress.given)
        self._confirm(progress)
        if handshake:
            handshake.end(progress.given)
        stats.stopped_early += bool(vote and vote.leaves_out)
        self._positions.end()
        if trainer:
            trainer.has_ended = True

    def _is_last(self, item: Item, progress: Progress) -> bool:
        """A loop that knows the length may never ask for the end."""
        length = self._length and self._length.at(progress.start.epoch)
        return not progress.independent and bool(item.cursor and item.cursor.step == length)

    def _arrival(self, arrivals: Iterator[Item]) -> tuple[Item | None, list[Item]]:
        """The next item, and all that came up to it, without their values."""
        notes = []
        for item in arrivals:
            self._stats.take_report(item)
            notes.append(item.without_value())
            if item.value is not None:
                return item, notes
        return None, notes
