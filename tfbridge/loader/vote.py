"""Keeps ranks in step where counts are unknown, on a thread that runs ahead of the training step.

One rank may peek at a pass that the others are really reading, or not reading at all. So a rank
that has a first batch gives it at once, and the first step is worked out again, with the same
result, until no rank has left after it.
"""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, count
from queue import Empty, SimpleQueue

from tfbridge.errors import Error
from tfbridge.forks import Owner
from tfbridge.loader.channel import Channel, Ticket, disagreement
from tfbridge.loader.rounds import Ballot, Hand, OtherRankError, Rounds, Step, bare
from tfbridge.order.shares import Reader
from tfbridge.runtime.cursor import Position
from tfbridge.runtime.passes import Item, reported
from tfbridge.runtime.peers import Peers
from tfbridge.runtime.plan import Plan

_STEPS_AHEAD = 2
_TICK_SECONDS = 0.25
_ASKING_SECONDS = 0.05
# A rank that has no batch of its own needs one to peek at, from a rank that has done peeking.
_LINGER_SECONDS = 30.0
_KEPT_PEEK_SECONDS = 3.0
_CLOSE_SECONDS = 10.0
_EXIT_SECONDS = 1.0

_running: dict[Vote, None] = {}
_exiting = threading.Event()


class Vote(Iterator[Item]):
    """This rank's item for each step, after empty ones with the notes of its batches that are past.

    `arrivals` become the thread's to read and close. `while_waiting` may raise, while the consumer
    waits for other ranks to begin.
    """

    def __init__(
        self,
        arrivals: Generator[Item, None, None],
        plan: Plan,
        reader: Reader,
        start: Position,
        peers: Peers,
        key: str,
        while_waiting: Callable[[], object],
    ) -> None:
        self._arrivals, self._peers, self._while_waiting = arrivals, peers, while_waiting
        self._plan, self._epoch, self._hand = plan, start.epoch, Hand(arrivals)
        self._rounds = Rounds(plan, reader, start, self._hand)
        # An older state does not say whether a whole step is left.
        sure_of_a_step = plan.can_regroup or bool(start.steps) or not any(start.cursors)
        self._may_hurry = sure_of_a_step and not start.in_tail
        self._ready: SimpleQueue[Item | BaseException] = SimpleQueue()
        self._slots: SimpleQueue[None] = SimpleQueue()
        self._owner = Owner()
        self._channel: Channel | None = None
        self._given = 0
        self._has_given_first = self._is_confirmed = self._is_meeting = False
        self._closed_at: float | None = None
        self._is_replaced = self._others_stay = False
        self._refusal: Error | None = None
        self._handed: Sequence[Item] = ()
        self._settled, self._opened, self._released, self._stopped = (
            threading.Event() for _ in range(4)
        )
        self._name, self._began = key, time.monotonic()
        self._key, self._earlier = self._claim(key)
        _running[self] = None
        threading.Thread(target=self._run, name="tfbridge-vote", daemon=True).start()

    @property
    def leaves_out(self) -> bool:
        """Whether some of this rank's batches made no whole step."""
        return self._rounds.leaves_out

    def __next__(self) -> Item:
        if self._refusal:
            raise self._refusal
        while (item := self._next_ready()) is None:
            if self._is_meeting and (self._is_confirmed or not self._given):
                try:
                    self._while_waiting()
                except Error as error:
                    if self._given or not (sample := self._sample()):
                        raise
                    self._refusal = error
                    return sample
        if isinstance(item, BaseException):
            self._ready.put(StopIteration())
            try:
                raise item
            finally:
                del item  # or the traceback and this frame keep each other alive
        if item.value is not None:
            self._given += 1
            if self._given > 1:
                self._slots.put(None)
        return item

    def confirm(self) -> None:
        """The consumer has asked for a second item."""
        self._is_confirmed = True
        for _ in range(_STEPS_AHEAD + 1):
            self._slots.put(None)

    def settle(self) -> Sequence[Item]:
        """All the notes of the first step, if its batch was given early."""
        while not self._settled.wait(_TICK_SECONDS):
            if self._is_meeting:
                self._while_waiting()
        return self._handed

    def refuse_more(self) -> None:
        self._refusal = Error(
            "this pass was taken for a peek, since another began after its first item; call iter() "
            "again"
        )
        self.close()

    def close(self) -> None:
        if self._closed_at is None and self._owner.is_here():
            self._closed_at = time.monotonic()
            self._slots.put(None)
            self._ready.put(StopIteration())
            if self._settled.is_set() and not _exiting.is_set():
                self._released.wait(_CLOSE_SECONDS)

    def _next_ready(self) -> Item | BaseException | None:
        try:
            return self._ready.get(timeout=_TICK_SECONDS)
        except Empty:
            return None

    def _sample(self) -> Item | None:
        """Any batch, when the others are doing something else. That will do for a peek, and a pass
        that asks for more is refused."""
        own = self._hand.batches[:1]
        self.close()
        with closing(reported(self._plan, Reader(), Position(self._epoch))) as whole:
            return next((bare(one) for one in chain(own, whole) if one.value is not None), None)

    def _claim(self, key: str) -> tuple[str, list[Vote]]:
        """Passes that look alike and are open together are told apart by their order."""
        others = [one for one in _running.copy() if one._owner.is_here()]
        taken = {one._key for one in others if one._closed_at is None}
        own = next(name for place in count() if (name := f"{key}-{place}") not in taken)
        earlier = [one for one in others if one._key == own]
        for one in earlier:
            one._is_replaced = True
        return own, earlier

    def _run(self) -> None:
        try:
            if steps := self._opening():
                self._later_steps(steps)
            self._ready.put(StopIteration())
        except BaseException as error:
            self._ready.put(error)
            self._settled.set()
            if not isinstance(error, OtherRankError):
                self._say_last(Ballot.FAILED)
        finally:
            self._release()
            self._leave_channel()
            for event in (self._settled, self._opened, self._stopped):
                event.set()
            del _running[self]

    def _opening(self) -> list[Step]:
        """The first steps, once every rank has asked for a second item."""
        while self._earlier:
            self._earlier.pop()._opened.wait()
        while self._meet():
            try:
                steps = self._rounds.steps()
                if not steps:
                    self._give(self._hand.notes())
                    return []
                self._give_first(steps[0])
                if not self._all_stay():
                    self._opened.set()
                    self._say_last(Ballot.LEFT)
                    return []
            except OtherRankError as error:
                if error.ballot != Ballot.LEFT:
                    raise
                self._leave_channel()
            else:
                self._opened.set()
                return steps
        return []

    def _all_stay(self) -> bool:
        """False if this rank has left. It asks again and again, since a rank that has peeked may
        need a new first step before this one's training step can end."""
        while True:
            if not self._is_confirmed and self._closed_at is None:
                with suppress(Empty):
                    self._slots.get(timeout=_ASKING_SECONDS)
            if self._closed_at is not None and not self._is_confirmed:
                return False
            staying = self._rounds.say(int(self._is_confirmed))
            self._others_stay = any(staying)
            if all(staying):
                return True

    def _meet(self) -> bool:
        """Wait for all ranks, unless the pass is closed. Its first batch loads meanwhile."""
        peers, failure = self._peers, None
        peers.expecting.add(id(self))
        try:
            ticket = Ticket(peers, self._key)
            try:
                self._hurry()
            except Exception as error:  # the others must still hear of it
                failure = error
            self._is_meeting = True
            store = ticket.wait(lambda: self._should_leave() or bool(self._kept_peeks()))
            while not store and (peeks := self._kept_peeks()):
                self._take_over(peeks[0])
                store = Ticket(peers, self._key).wait(self._should_leave)
            if store:
                self._channel = Channel(peers, store, self._tick)
                self._rounds.join(self._channel, peers.rank, peers.size)
        except RuntimeError as error:
            failure = failure or disagreement().with_traceback(error.__traceback__)
        finally:
            self._is_meeting = False
            peers.expecting.discard(id(self))
        if failure:
            raise failure
        return self._channel is not None

    def _kept_peeks(self) -> list[Vote]:
        """Passes like this one that are still open after one item, and that other ranks have
        taken for it."""
        has_waited = self._is_confirmed or time.monotonic() > self._began + _KEPT_PEEK_SECONDS
        alike = (one for one in _running.copy() if one._name == self._name and one is not self)
        return [
            one
            for one in alike
            if has_waited and one._others_stay and one._closed_at is None and not one._is_confirmed
        ]

    def _take_over(self, peek: Vote) -> None:
        peek.refuse_more()
        peek._opened.wait()
        self._key = peek._key

    def _hurry(self) -> None:
        hand = self._hand
        if self._has_given_first or not self._may_hurry:
            return
        if hand.fill(1) and not hand.batches[0].unfinished:
            self._has_given_first = True
            self._give(hand.notes(1), bare(hand.batches[0]))

    def _give_first(self, step: Step) -> None:
        if self._settled.is_set():
            return
        if self._has_given_first:
            self._handed = [*self._hand.notes(step.used), step.item.without_value()]
        else:
            self._has_given_first = True
            self._give(self._hand.notes(step.used), step.item)
        self._settled.set()

    def _later_steps(self, steps: list[Step]) -> None:
        hand = self._hand
        hand.discard(steps.pop(0).used)
        self._rounds.note_step()
        while True:
            for step in steps:
                self._give(hand.notes(step.used), step.item)
                hand.discard(step.used)
            step = steps = None  # type: ignore[assignment]  # release them while waiting
            self._slots.get()
            if self._closed_at is not None:
                self._say_last(Ballot.LEFT)
                return
            if not (steps := self._rounds.steps()):
                self._give(hand.notes())
                return

    def _give(self, notes: Sequence[Item], item: Item | None = None) -> None:
        for note in notes:
            self._ready.put(note)
        if item:
            self._ready.put(item)

    def _say_last(self, ballot: Ballot) -> None:
        self._release()
        if self._channel:
            with suppress(Error):
                self._rounds.say(ballot)

    def _should_leave(self) -> bool:
        closed_at = self._closed_at
        if closed_at is None:
            return False
        is_wanted = self._has_given_first and not (self._settled.is_set() or self._is_replaced)
        return _exiting.is_set() or not is_wanted or time.monotonic() > closed_at + _LINGER_SECONDS

    def _tick(self) -> None:
        if self._closed_at is not None and self._settled.is_set():
            self._release()
        if _exiting.is_set():
            # A thread that returns from torch while Python shuts down aborts the process.
            self._stopped.set()
            threading.Event().wait()

    def _release(self) -> None:
        self._arrivals.close()
        self._released.set()

    def _leave_channel(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()


@atexit.register
def _stop_all() -> None:
    votes = [vote for vote in _running.copy() if vote._owner.is_here()]
    _exiting.set()
    for vote in votes:
        vote.close()
    deadline = time.monotonic() + _EXIT_SECONDS
    for vote in votes:
        vote._stopped.wait(max(deadline - time.monotonic(), 0))
