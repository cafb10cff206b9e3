"""Forking while passes are open."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from fake_cuda import FakeCuda
from formats import FORMATS
from helpers import Arrays, drain, numbered
from torch.utils.data import DataLoader

import tfbridge as tb
from tfbridge import forks


def in_child(function):
    """Whether it returns true there. A hang is a failure."""
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            os._exit(0 if function() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: data,
        tb.Loader,
        lambda data: tb.Loader(data, num_workers=2),
        lambda data: tb.prefetch_to_device(list(data), "cuda"),
    ],
)
def test_a_child_cannot_read_its_parents_pass_but_can_begin_its_own(tmp_path, monkeypatch, wrap):
    FakeCuda().install(monkeypatch)
    batches = wrap(numbered(tmp_path, [200]).map(lambda one: int(one["id"])))
    open_pass = iter(batches)
    seen = [next(open_pass)]

    def read():
        with pytest.raises(tb.Error, match=r"call iter\(\) in the child"):
            next(open_pass)
        open_pass.close()
        return list(batches) == list(range(200))

    assert in_child(read)
    assert seen + list(open_pass) == list(range(200))


def holding(lock, has_lock):
    with lock:
        has_lock.set()
        time.sleep(0.05)


class Locking(Arrays):
    def __init__(self, hold, method):
        super().__init__(id=np.arange(2))
        self.hold = lambda name: name == method and hold()

    def count(self, file):
        self.hold("count")
        return super().count(file)

    def load(self, refs, memory):
        self.hold("load")
        return super().load(refs, memory)


@pytest.mark.parametrize(
    "make",
    [
        lambda hold: tb.Dataset(Locking(hold, "count")),
        lambda hold: tb.Dataset(Locking(hold, "load")),
        lambda hold: tb.Dataset(Locking(hold, None)).map(lambda one: hold() or one),
        lambda hold: tb.from_generator(lambda shard: (hold() or {"id": n} for n in range(2))),
    ],
)
def test_a_fork_copies_no_lock_that_loading_holds(make):
    lock, has_lock = threading.Lock(), threading.Event()
    reader = threading.Thread(target=drain, args=[make(lambda: holding(lock, has_lock))])
    reader.start()
    assert has_lock.wait(60)
    assert in_child(lambda: not lock.locked())
    reader.join()


def test_a_fork_waits_for_one_call_and_not_for_all_that_is_read_ahead():
    calls, has_begun, is_done = [], threading.Event(), threading.Event()

    def slow(one):
        has_begun.set()
        calls.append(is_done.wait(0.02))
        return one

    data = tb.Dataset(Arrays(id=np.arange(400))).map(slow).batch(100).options(threads=4)
    (reader := threading.Thread(target=drain, args=[data])).start()
    assert has_begun.wait(60)
    assert in_child(lambda: len(calls) < 100)
    is_done.set()
    reader.join()


def test_a_fork_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(forks, "_PATIENCE_SECONDS", 0.05)
    is_stuck, may_go_on = threading.Event(), threading.Event()
    data = tb.from_generator(lambda shard: [{"id": is_stuck.set() or may_go_on.wait(60)}])
    reader = threading.Thread(target=drain, args=[data])
    reader.start()
    assert is_stuck.wait(60)
    assert in_child(lambda: not may_go_on.is_set())
    assert reader.is_alive()
    may_go_on.set()
    reader.join()


def test_a_cached_property_holds_no_lock():
    class Table:
        def __init__(self, compute):
            self.compute = compute

        @forks.cached_property
        def rows(self):
            return self.compute()

    has_begun, may_end = threading.Event(), threading.Event()
    slow = Table(lambda: has_begun.set() or may_end.wait(60))
    thread = threading.Thread(target=lambda: slow.rows)
    thread.start()
    assert has_begun.wait(60)
    assert in_child(lambda: Table(lambda: True).rows)
    may_end.set()
    thread.join()
    slow.compute = None
    assert slow.rows is True


@pytest.mark.parametrize("name", ["video clips", "hdf5 lzf", "images"])
def test_workers_that_are_forked_beside_a_training_pass_end(tmp_path, name):
    data = FORMATS[name](tmp_path)
    training = iter(tb.Loader(data.repeat().options(threads=4, read_ahead=16)))
    validation = DataLoader(data, None, num_workers=2, timeout=60, multiprocessing_context="fork")
    for _ in range(5):
        for _ in range(16):
            next(training)
        assert len(list(validation)) == 12
