"""A gloo group for one pass. It uses no GPU, and cannot cross the model's collectives."""

from __future__ import annotations

import io
import pickle
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tfbridge.columns.copying import copied
from tfbridge.errors import Error
from tfbridge.runtime.peers import Peers
from tfbridge.runtime.store import Store, pauses

_TICK = timedelta(seconds=0.05)

# Closing a group resets its connections, and a slower rank may still be reading from them.
_finished: deque[Channel] = deque(maxlen=2)


def disagreement() -> Error:
    return Error(
        "the ranks could not agree on whether to take another step: one has died, or is not "
        "reading this loader. If ranks need not stay in step, use .shard(even=False)"
    )


class Ticket:
    """A place in the next meeting of all ranks, which can be given up until they have all come."""

    def __init__(self, peers: Peers, key: str) -> None:
        store = peers.address.store()
        assert store is not None
        self._peers, self._store, self._key = peers, store, f"meetings/{key}"
        self._meeting = (store.add(self._key, 1) - 1) // peers.size
        self._full = (self._meeting + 1) * peers.size

    def wait(self, should_leave: Callable[[], bool]) -> Store | None:
        """The meeting's own part of the store, or None if this rank has left."""
        for waited in pauses():
            if (count := self._store.add(self._key)) >= self._full:
                break
            is_late = waited > self._peers.timeout.total_seconds()
            if (is_late or should_leave()) and self._give_up(count):
                if is_late:
                    raise disagreement()
                return None
        return self._store.under(f"{self._key}/{self._meeting}")

    def _give_up(self, count: int) -> bool:
        """The store says only what the number is now, so a lock keeps two from leaving as one."""
        if self._store.add(f"{self._key}/leaving", 1) > 1:
            self._store.add(f"{self._key}/leaving", -1)
            return False
        try:
            return self._store.add(self._key) == count and self._store.decrease(self._key, count)
        finally:
            self._store.add(f"{self._key}/leaving", -1)


class Channel:
    """All ranks make the same calls. `tick` is called often while one waits."""

    def __init__(self, peers: Peers, store: Store, tick: Callable[[], object]) -> None:
        self._size, self._tick = peers.size, tick
        gloo: Any = dist.ProcessGroupGloo
        self._store = store.for_gloo(peers.timeout)  # gloo does not keep its Python side alive
        self._group = gloo(self._store, peers.rank, peers.size, peers.timeout)

    def tell(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Send each rank its row of numbers, and return the row that each sent here."""
        sent = torch.tensor(rows, dtype=torch.int64, device="cpu")
        received = torch.empty_like(sent)
        self._wait(self._group.alltoall_base(received, sent, [], []))
        return received.tolist()

    def swap(self, parcels: Mapping[int, bytes], sizes: Sequence[int]) -> dict[int, Any]:
        """Send `packed` values to some ranks, and return those that arrive, of the `sizes` told."""
        outgoing = [parcels.get(rank, b"") for rank in range(self._size)]
        sent = torch.frombuffer(bytearray().join([*outgoing, b"\0"]), dtype=torch.uint8)[:-1]
        received = sent.new_empty(sum(sizes))
        self._wait(self._group.alltoall_base(received, sent, sizes, [*map(len, outgoing)]))
        parts = enumerate(torch.split(received, [*sizes]))
        return {rank: pickle.loads(part.numpy().data) for rank, part in parts if len(part)}

    def close(self) -> None:
        self._tick = tuple
        _finished.append(self)

    def _wait(self, work: Any) -> None:
        while not work.is_completed():
            self._tick()
            with suppress(RuntimeError):
                work.wait(_TICK)
        try:
            work.wait()
        except RuntimeError as error:
            raise disagreement() from error


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A view would take its whole storage along."""
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
            return copied(value).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def packed(value: Any) -> bytes:
    stream = io.BytesIO()
    try:
        _Packer(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception as error:
        error.add_note(
            "a batch that is handed to another rank is pickled; give values that allow it, or use "
            ".shard(even=False) if ranks need not stay in step"
        )
        raise
    return stream.getvalue()
