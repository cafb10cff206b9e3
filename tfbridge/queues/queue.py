"""The queues that users hold."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, NoReturn, Self

from torch.utils.data import IterableDataset

from tfbridge.dataset import Dataset, dataset_of
from tfbridge.errors import Error, whole_number
from tfbridge.queues.elements import Declared, Undeclared
from tfbridge.queues.exchange import ONE_PROCESS, Exchange, OutOfRangeError
from tfbridge.queues.producers import Producer, Producers
from tfbridge.queues.stores import AtRandom, InOrder
from tfbridge.stages.generate import WAITING, Generate, Shard
from tfbridge.stages.map import checked_function

_WAIT_SECONDS = 0.05  # between looks at whether the pass was closed


class Queue(IterableDataset[Any]):
    """What both queues do. Blocked calls are served in the order of their arrival.

    A `timeout`, in seconds, raises `TimeoutError`. Elements that the call had inserted stay, and
    those that it had gathered go back.
    """

    def __init__(
        self, exchange: Exchange, dtypes: Any, shapes: Any, names: Sequence[str] | None
    ) -> None:
        if dtypes is None and not (shapes is None and names is None):
            raise ValueError("shapes and names need dtypes")
        self._exchange = exchange
        self._elements = Undeclared() if dtypes is None else Declared(dtypes, shapes, names)
        self._producers: Producers | None = None

    def enqueue(self, vals: Any, *, timeout: float | None = None) -> None:
        """Add one element, waiting for room. Raises `CancelledError` if the queue is closed."""
        self._exchange.put([self._elements.checked(vals)], timeout)

    def enqueue_many(self, vals: Any, *, timeout: float | None = None) -> None:
        """Split each component along its first axis, and add the elements as room appears."""
        self._exchange.put(self._elements.split(vals), timeout)

    def dequeue(self, *, timeout: float | None = None) -> Any:
        """Wait for one element. Raises `OutOfRangeError` if the queue is closed and empty."""
        return self._exchange.take(1, False, timeout)[0]

    def dequeue_many(self, n: int, *, timeout: float | None = None) -> Any:
        """Wait for a batch of `n`. If the queue closes with fewer, raises `OutOfRangeError`."""
        return self._elements.batch(self._exchange.take(whole_number("n", n), False, timeout))

    def dequeue_up_to(self, n: int, *, timeout: float | None = None) -> Any:
        """As `dequeue_many`, but a closed queue gives its remainder as a smaller batch."""
        return self._elements.batch(self._exchange.take(whole_number("n", n), True, timeout))

    def close(self, cancel_pending_enqueues: bool = False) -> None:
        """Take no more elements; those inside can still be dequeued.

        This waits for blocked enqueues, and raises `CancelledError` if already closed. With
        `cancel_pending_enqueues` it does neither, and the blocked enqueues raise instead.
        """
        if not cancel_pending_enqueues:
            self._exchange.close()
        elif self._producers:
            self._producers.stop()
        else:
            self._exchange.cancel()

    def is_closed(self) -> bool:
        """Whether a `close` has taken effect."""
        return self._exchange.closed

    def size(self) -> int:
        """How many elements are inside, not counting those that a blocked dequeue has gathered."""
        return self._exchange.size()

    def fullness(self) -> float:
        """`size()` as a fraction of the capacity. Near 0, the producers are too slow."""
        return self.size() / self._exchange.capacity

    def start(self, *producers: Producer) -> Self:
        """Call each function in a thread of its own, and enqueue whatever it yields.

        A function may also enqueue by itself and return None. The queue closes when all have
        ended. If one raises, the others are cancelled and every dequeue raises its error. Use
        `with queue.start(...):`, so that leaving early cancels the threads and waits for them.
        """
        if not producers:
            raise ValueError("start needs at least one function")
        if self._producers:
            raise ValueError("this queue has been started; give all its producers in one call")
        functions = [checked_function(producer) for producer in producers]
        self._producers = Producers(functions, self._exchange, self.enqueue)
        self._producers.start()
        return self

    def dataset(self) -> Dataset:
        """The elements as a `tb.Dataset`, for `batch`, `map` and `tb.Loader`, to be read once."""
        return dataset_of(Generate(partial(self._for_reader, count()), is_shared=False))

    def __iter__(self) -> Iterator[Any]:
        """Dequeue until the queue is closed and empty."""
        while True:
            try:
                element = self.dequeue()
            except OutOfRangeError:
                return
            yield element

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close(cancel_pending_enqueues=True)
        if self._producers:
            self._producers.join()
        exchange = self._exchange
        if kind is None and exchange.failure is not None and not exchange.failure_raised:
            exchange.failure_raised = True
            raise exchange.failure

    def __reduce__(self) -> NoReturn:
        raise Error(ONE_PROCESS)

    def __repr__(self) -> str:
        state = "closed" if self.is_closed() else "open"
        return f"<{type(self).__name__}, {state}, holding {self.size()}/{self._exchange.capacity}>"

    def _for_reader(self, passes: Iterator[int], shard: Shard) -> Iterator[Any]:
        """Each rank has its own queue, so takes all of it."""
        if next(passes):
            raise Error("a queue's dataset can be read once: the last pass took elements ahead")
        while True:
            try:
                yield self.dequeue(timeout=_WAIT_SECONDS)
            except TimeoutError:
                if self._exchange.failure is not None:
                    raise
                yield WAITING
            except OutOfRangeError:
                return


class FIFOQueue(Queue):
    """A bounded first-in, first-out queue between threads, as `tf.queue.FIFOQueue`.

    Args:
        capacity: the most elements that it holds.
        dtypes: one for each component of an element, such as `"float32"` or `"string"`. Values are
            checked, and numbers copied into tensors. With None, it holds anything as it is.
        shapes: one for each component. A dimension of None may vary.
        names: one for each component, which makes elements dicts and not tuples.
    """

    def __init__(
        self,
        capacity: int,
        dtypes: Any = None,
        shapes: Any = None,
        names: Sequence[str] | None = None,
    ) -> None:
        exchange = Exchange(InOrder(), whole_number("capacity", capacity, 1), 0)
        super().__init__(exchange, dtypes, shapes, names)


class RandomShuffleQueue(Queue):
    """A queue that gives its elements at random, as `tf.queue.RandomShuffleQueue`.

    Args:
        min_after_dequeue: how many elements stay behind, to mix with, until it is closed.
        seed: with one, the same calls give TensorFlow's order. With None, the order is unseeded.

    The other arguments are `FIFOQueue`'s.
    """

    def __init__(
        self,
        capacity: int,
        min_after_dequeue: int,
        dtypes: Any = None,
        shapes: Any = None,
        names: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> None:
        capacity = whole_number("capacity", capacity, 1)
        floor = whole_number("min_after_dequeue", min_after_dequeue)
        if floor >= capacity:
            raise ValueError(f"min_after_dequeue must be below capacity={capacity}, not {floor}")
        seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, None)
        super().__init__(Exchange(AtRandom(seed), capacity, floor), dtypes, shapes, names)
