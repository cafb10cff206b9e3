import itertools
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ID, chained, drain, flat, items, loader, run_queues, write_ids
from hypothesis import given, settings
from hypothesis import strategies as st

import tfbridge as tb
from tfbridge.queues import CancelledError, FIFOQueue, OutOfRangeError, RandomShuffleQueue

BATCHERS = ["batch", "shuffle_batch", "batch_join", "shuffle_batch_join"]


def until(condition):
    """Wait for another thread. The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def waiting(queue):
    with queue._exchange._lock:
        return len(queue._exchange._puts) + len(queue._exchange._takes)


def producer_threads():
    return [thread for thread in threading.enumerate() if "producer" in thread.name]


@contextmanager
def calls(*queues):
    with ThreadPoolExecutor(8) as pool:
        try:
            yield pool
        finally:
            for queue in queues:
                queue.close(True)


def blocked(pool, queue, method, *arguments):
    before = waiting(queue)
    future = pool.submit(method, *arguments)
    until(lambda: waiting(queue) > before)
    return future


def outcome(queue, method, *arguments):
    try:
        result = getattr(queue, method)(*arguments)
    except Exception as error:
        assert type(error).__name__ in ("OutOfRangeError", "CancelledError"), error
        return type(error).__name__
    return None if result is None else result.numpy().tolist()


OPERATIONS = st.one_of(
    st.tuples(st.sampled_from(["enqueue", "dequeue"]), st.just(1)),
    st.tuples(st.just("enqueue_many"), st.integers(0, 12)),
    st.tuples(st.sampled_from(["dequeue_many", "dequeue_up_to"]), st.integers(0, 9)),
)


@settings(max_examples=150)
@given(
    room=st.integers(1, 8),
    floor=st.none() | st.integers(0, 4),
    seed=st.integers(-3, 2**40),
    before=st.lists(OPERATIONS, min_size=4, max_size=20),
    after=st.lists(OPERATIONS | st.tuples(st.just("close"), st.booleans()), max_size=6),
)
def test_random_calls_end_as_tensorflows_do(tf, room, floor, seed, before, after):
    capacity = room + (floor or 0)
    if floor is None:
        both = [kind(capacity, tf.int64, [()]) for kind in (FIFOQueue, tf.queue.FIFOQueue)]
    else:
        kinds = (RandomShuffleQueue, tf.queue.RandomShuffleQueue)
        both = [kind(capacity, floor, tf.int64, [()], seed=seed) for kind in kinds]
    ours, theirs = both
    numbers, pending = itertools.count(), []

    def settle():
        until(lambda: sum(not mine.done() for mine, _ in pending) == waiting(ours))
        for pair in [pair for pair in pending if pair[0].done()]:
            assert pair[0].result() == pair[1].result(60)
            pending.remove(pair)
        until(lambda: int(theirs.size()) == ours.size())
        assert not any(other.done() for _, other in pending)
        assert bool(theirs.is_closed()) == ours.is_closed()

    with calls(*both) as pool:
        for method, n in [*before, ("close", True), *after, ("dequeue_up_to", 99)]:
            size, putting = ours.size(), method.startswith("enqueue")
            ready = capacity - size if putting else max(size - (floor or 0), 0)
            # A blocked call of TensorFlow's is only known to have arrived by its effect on size.
            blocks = method != "close" and not ours.is_closed() and n > ready
            if blocks and (pending or not ready):
                continue
            values = np.fromiter(numbers, np.int64, n if putting else 0)
            special = {"enqueue_many": [values], "enqueue": list(values), "dequeue": []}
            arguments = special.get(method, [n])
            pending.append([pool.submit(outcome, queue, method, *arguments) for queue in both])
            settle()
    assert not pending


def test_the_seeded_order_is_tensorflows_beyond_one_block_of_words(tf):
    ours = RandomShuffleQueue(3000, 0, seed=7)
    theirs = tf.queue.RandomShuffleQueue(3000, 0, tf.int64, [()], seed=7)
    for queue in (ours, theirs):
        queue.enqueue_many(np.arange(3000))
    assert ours.dequeue_many(3000).tolist() == theirs.dequeue_many(3000).numpy().tolist()


def test_unseeded_queues_differ():
    queues = [RandomShuffleQueue(99, 0) for _ in range(2)]
    for queue in queues:
        queue.enqueue_many(range(99))
    assert queues[0].dequeue_many(99).tolist() != queues[1].dequeue_many(99).tolist()


def test_blocked_dequeues_are_served_in_arrival_order_and_beyond_capacity():
    queue = FIFOQueue(2)
    with calls(queue) as pool:
        queue.enqueue(0)
        first = blocked(pool, queue, queue.dequeue_up_to, 5)
        second = blocked(pool, queue, queue.dequeue)
        assert queue.size() == 0
        queue.enqueue_many(range(1, 7))
        assert (first.result().tolist(), second.result()) == ([0, 1, 2, 3, 4], 5)
        assert (queue.size(), queue.fullness()) == (1, 0.5)


def test_close_waits_for_a_blocked_enqueue_and_later_ones_fail():
    queue = FIFOQueue(2)
    with calls(queue) as pool:
        early = blocked(pool, queue, queue.enqueue_many, [0, 1, 2])
        closing = blocked(pool, queue, queue.close)
        late = blocked(pool, queue, queue.enqueue, 3)
        assert not queue.is_closed()
        assert list(queue) == [0, 1, 2]
        assert early.result() is closing.result() is None
        assert isinstance(late.exception(), CancelledError)


def test_cancelling_fails_a_blocked_enqueue_and_keeps_what_it_inserted():
    queue = FIFOQueue(2)
    with calls(queue) as pool:
        putting = blocked(pool, queue, queue.enqueue_many, [0, 1, 2])
        queue.close(cancel_pending_enqueues=True)
        assert isinstance(putting.exception(), CancelledError)
    assert list(queue) == [0, 1]


def test_closing_returns_a_partly_gathered_batch():
    queue = FIFOQueue(9, "int32", ())
    with calls(queue) as pool:
        queue.enqueue_many([0, 1, 2])
        taking = blocked(pool, queue, queue.dequeue_many, 4)
        queue.close()
        assert isinstance(taking.exception(), OutOfRangeError)
    assert queue.dequeue_up_to(4).tolist() == [0, 1, 2]
    with pytest.raises(OutOfRangeError, match="closed with 0 elements"):
        queue.dequeue_up_to(4)
    for refused in (queue.close, partial(queue.enqueue, 1)):
        with pytest.raises(CancelledError):
            refused()
    queue.enqueue_many([])
    assert queue.dequeue_many(0).dtype == torch.int32


def test_a_timeout_loses_nothing_and_closing_lifts_the_floor():
    queue = RandomShuffleQueue(4, 2)
    with pytest.raises(TimeoutError, match="4 of 4"):
        queue.enqueue_many(range(5), timeout=0)
    with pytest.raises(TimeoutError):
        queue.dequeue_many(3, timeout=0)
    queue.close()
    assert sorted(queue) == [0, 1, 2, 3]


def test_declared_elements_are_converted_copied_and_batched():
    queue = FIFOQueue(4, [np.float32, "string", torch.uint8], [(2,), (), (None,)], ["x", "s", "v"])
    buffer = np.zeros(2, np.float32)
    queue.enqueue({"x": buffer, "s": b"a\0", "v": [1]})
    buffer += 1
    queue.enqueue_many({"x": buffer[None], "s": ["b"], "v": [[2, 3]]})
    batch = queue.dequeue_many(2)
    assert (batch["x"].tolist(), batch["x"].dtype) == ([[0, 0], [1, 1]], torch.float32)
    assert (batch["s"], batch["v"].tolist()) == ([b"a\0", "b"], [[1], [2, 3]])
    assert queue.dequeue_many(0)["x"].shape == (0, 2)


def test_undeclared_batches_split_as_they_collate():
    queue = FIFOQueue(4)
    queue.enqueue_many({"pair": ([1, 2], ["a", "b"])})
    assert queue.dequeue() == {"pair": (1, "a")}
    assert queue.dequeue_many(1)["pair"][1] == ["b"]


@pytest.mark.parametrize(
    ("method", "value", "message"),
    [
        ("enqueue", ([1, 2, 3], "a"), r"component 0 must have shape \[2\], not \[3\]"),
        ("enqueue", ([1.5, 2], "a"), "must be torch.uint8, not float64"),
        ("enqueue", (torch.tensor([1, 2]), "a"), "must be torch.uint8, not torch.int64"),
        ("enqueue", ([1, 256], "a"), "must fit in torch.uint8"),
        ("enqueue", ("ab", "a"), "must be an array"),
        ("enqueue", ([1, 2], 3), "component 1 must hold str or bytes"),
        ("enqueue", ([1, 2],), "tuples of 2"),
        ("enqueue", {"a": 1}, "needs names="),
        ("enqueue_many", ([[1, 2]], ["a", "b"]), r"one length, not \[1, 2\]"),
        ("enqueue_many", ([[1, 2]], "a"), "first axis"),
        ("enqueue_many", ([[1, 2], [3]], ["a", "b"]), "must have shape"),
    ],
)
def test_a_wrong_element_is_refused_whole(method, value, message):
    queue = FIFOQueue(4, ["uint8", str], [(2,), ()])
    with pytest.raises(tb.SchemaError, match=message):
        getattr(queue, method)(value)
    assert queue.size() == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FIFOQueue(0), "capacity must be at least 1"),
        (lambda: RandomShuffleQueue(3, 3), "below capacity=3"),
        (lambda: FIFOQueue(1, shapes=[()]), "need dtypes"),
        (lambda: FIFOQueue(1, "real"), "a dtype is numeric"),
        (lambda: FIFOQueue(1, [int, int], [()]), "2 dtypes need as many"),
        (lambda: FIFOQueue(1, [int, int], names=["a", "a"]), "different names"),
        (lambda: FIFOQueue(1).start(), "at least one"),
        (lambda: FIFOQueue(1).start([1]), "expected a function"),
        (lambda: FIFOQueue(1).start(list).start(list), "has been started"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_queue_closes_when_all_its_producers_end():
    names, queue = FIFOQueue(2), RandomShuffleQueue(8, 4)

    def reader():
        while True:
            queue.enqueue(names.dequeue())

    with names.start(partial(range, 300), partial(range, 300, 500)), queue.start(*[reader] * 4):
        assert sorted(queue) == list(range(500))
    assert not producer_threads()


def test_leaving_early_frees_producers_blocked_on_this_queue_or_another():
    idle, queue, cleaned = FIFOQueue(1), FIFOQueue(2), []

    def endless():
        try:
            yield from itertools.count()
        finally:
            cleaned.append(True)

    with queue.start(endless, lambda: idle):
        until(lambda: waiting(queue) and waiting(idle))
        assert queue.dequeue() == 0
    assert cleaned
    assert not producer_threads()
    assert not idle.is_closed()


def test_a_producers_error_reaches_the_consumer_through_two_queues():
    first, second = FIFOQueue(2), FIFOQueue(2)

    def broken():
        yield 1
        raise OSError("the disk has gone")

    with first.start(broken, itertools.count), second.start(lambda: first):
        with pytest.raises(OSError, match="the disk has gone"):
            list(second)
        with pytest.raises(OSError, match="the disk has gone"):
            second.dequeue_up_to(2)
    assert not producer_threads()


def test_an_error_that_no_dequeue_met_is_raised_on_leaving():
    with pytest.raises(ZeroDivisionError), FIFOQueue(1).start(lambda: 1 / 0):
        pass


def numbers(count):
    return FIFOQueue(3, "int64", (), ["id"]).start(lambda: ({"id": n} for n in range(count)))


def test_a_queue_is_a_dataset():
    with numbers(5) as queue:
        assert items(tb.Loader(queue.dataset().batch(2))) == [[0, 1], [2, 3], [4]]
    with numbers(5) as queue:
        assert items(torch.utils.data.DataLoader(queue, batch_size=3)) == [[0, 1, 2], [3, 4]]
    with numbers(10**9) as queue:
        assert flat(tb.Loader(queue.dataset().batch(2).take(2))) == [0, 1, 2, 3]
    assert not producer_threads()


def test_workers_are_refused():
    with numbers(5) as queue:
        for data in (queue, queue.dataset()):
            with pytest.raises(tb.Error, match="num_workers=0"):
                drain(loader(data, 1, multiprocessing_context="fork"))
            with pytest.raises(tb.Error, match="num_workers=0"):
                pickle.dumps(data)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [50, 0, 31, 42])


def from_runners(tf, files, batcher, threads, epochs, smaller=True):
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        names = v1.train.string_input_producer(files, epochs, shuffle="shuffle" in batcher)

        def read():
            record = v1.TFRecordReader().read(names)[1]
            return v1.parse_single_example(record, {"id": v1.FixedLenFeature((), tf.int64)})

        options = {"capacity": 13 * 4, "allow_smaller_final_batch": smaller}
        if "shuffle" in batcher:
            options["min_after_dequeue"] = 10 * 4
        if "join" in batcher:
            batch = getattr(v1.train, batcher)([read() for _ in range(threads)], 4, **options)
        else:
            batch = getattr(v1.train, batcher)(read(), 4, num_threads=threads, **options)
        return items(run_queues(tf, batch))


@pytest.mark.parametrize(("threads", "epochs"), [(1, 1), (1, 3), (2, 2), (5, 1), (5, 3)])
@pytest.mark.parametrize("batcher", BATCHERS)
def test_batchers_against_queue_runners(tf, files, batcher, threads, epochs):
    ours = items(getattr(tb.queues, batcher)(files, 4, threads, epochs, features=ID))
    theirs = from_runners(tf, files, batcher, threads, epochs)
    assert list(map(len, ours)) == list(map(len, theirs))
    assert sorted(chained(ours)) == sorted(chained(theirs))
    if threads == 1:
        assert (ours == theirs) == ("shuffle" not in batcher)


@pytest.mark.parametrize("batcher", BATCHERS)
def test_the_remainder_can_be_dropped(tf, files, batcher):
    ours = items(getattr(tb.queues, batcher)(files, 4, 2, 2, allow_smaller_final_batch=False))
    assert list(map(len, ours)) == list(map(len, from_runners(tf, files, batcher, 2, 2, False)))


@pytest.mark.parametrize(("floor", "capacity"), [(None, 52), (0, 12), (7, 19)])
def test_the_buffer_is_three_batches_above_the_floor(files, floor, capacity):
    expected = tb.TFRecordDataset(files).repeat().shuffle(capacity, seed=3).batch(4)
    ours = tb.queues.shuffle_batch(files, 4, 2, None, floor, seed=3)
    assert items(ours.take(70)) == items(expected.take(70))


def test_joining_interleaves_but_keeps_a_datasets_own_choice_of_records(files):
    data = tb.TFRecordDataset([files[0], files[2]])
    assert flat(tb.queues.batch_join(data, 4, 2, 1))[:4] == [0, 50, 1, 51]
    assert flat(tb.queues.batch_join(data.take(4), 4, 2, 1)) == [0, 1, 2, 3]
    odd = data.filter(lambda example: example["id"] % 2)
    assert sorted(flat(tb.queues.shuffle_batch_join(odd, 4, 2, 1))) == list(range(1, 81, 2))


def test_batchers_refuse_bad_arguments(files):
    data = tb.TFRecordDataset(files)
    for arguments, options, message in [
        ((data, 4, 1, 1), {"features": ID}, "its own features"),
        ((data.batch(2), 4, 1, 1), {}, "already batched"),
        ((files, 4, 0, 1), {}, "num_threads must be at least 1"),
        ((files, 4, 1, 0), {}, "num_epochs must be at least 1"),
        ((files, 4, 1, 1, -1), {}, "min_after_dequeue must be at least 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            tb.queues.shuffle_batch(*arguments, **options)


def test_an_open_queue_delivers_what_it_has_and_its_dataset_is_read_once():
    queue, threads = tb.queues.FIFOQueue(50, ["int64"], [()], ["id"]), threading.active_count()
    queue.enqueue_many({"id": list(range(20))})
    with tb.Loader(queue.dataset().batch(2)) as batches:
        opened = iter(batches)
        assert flat(next(opened) for _ in range(10)) == list(range(20))
    assert threading.active_count() <= threads
    with pytest.raises(tb.Error, match="read once"):
        next(iter(batches))
