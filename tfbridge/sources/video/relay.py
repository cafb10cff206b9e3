"""Hands an open decoder from one clip to the next, so that consecutive clips decode once."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from tfbridge.sources.video.decoder import Decoder

_MOST_WAITING = 8


class Relay:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # For each file: the last frame that its decoder has given or will give, and that decoder.
        self._batons: OrderedDict[int, tuple[int, Future[Decoder | None]]] = OrderedDict()

    @contextmanager
    def decoder(
        self,
        file: int,
        key_frame: int,
        first: int,
        last: int,
        make: Callable[[], Decoder],
        keep: bool,
    ) -> Iterator[Decoder]:
        """A decoder for frames `first` to `last`, left open for the next clip if `keep`."""
        own: Future[Decoder | None] = Future()
        with self._lock:
            reached, before = self._batons.pop(file, (-1, None))
            self._batons[file] = last, own
            if len(self._batons) > _MOST_WAITING:
                self._batons.popitem(last=False)[1][1].add_done_callback(_close)
        # Waiting for another thread only pays if starting again would cost much of the work.
        worth_waiting = 2 * (first - key_frame) > last - first
        decoder = None
        if before and key_frame <= reached < first and (before.done() or worth_waiting):
            decoder = before.result()
        elif before:
            before.add_done_callback(_close)
        passed_on = None
        try:
            decoder = decoder or make()
            yield decoder
            passed_on = decoder if keep else None
        finally:
            if decoder and not passed_on:
                decoder.close()
            own.set_result(passed_on)

    def close(self) -> None:
        while self._batons:
            self._batons.popitem()[1][1].add_done_callback(_close)


def _close(baton: Future[Decoder | None]) -> None:
    if decoder := baton.result():
        decoder.close()
