import gc
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import subprocess
import sys
import threading
import time
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from helpers import Tagging, flat, numbered
from torch.utils.data import get_worker_info

import tfbridge as tb


def bulky(shard):
    """Each example is sent by value and overfills a socket, so workers wait in mid-message."""
    while True:
        yield {"process": os.getpid(), "reader": shard.index, "bulk": bytes(1 << 20)}


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("number", "advice"),
    [
        (signal.SIGKILL, "SIGKILL; memory may have run out"),
        (signal.SIGTERM, "SIGTERM; see what it printed"),
    ],
)
def test_a_death_is_raised_by_the_loader_and_never_inside_the_training_step(
    workers, number, advice
):
    before = set(multiprocessing.active_children())
    batches = iter(tb.Loader(tb.from_generator(bulky), num_workers=workers))
    process = int(next(batches)["process"])
    (worker,) = [child for child in multiprocessing.active_children() if child.pid == process]
    time.sleep(0.1)
    os.kill(process, number)
    multiprocessing.connection.wait([worker.sentinel])
    time.sleep(0.1)  # the step, in which a signal handler would raise
    with pytest.raises(RuntimeError, match=rf"worker 0 \(pid {process}\) was killed by {advice}"):
        for _ in range(100):
            next(batches)
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("status", [0, 3])
def test_an_exit_gives_its_status(tmp_path, status):
    data = numbered(tmp_path, [4]).map(lambda example: os._exit(status))
    with pytest.raises(RuntimeError, match=f"exited with status {status}"):
        flat(tb.Loader(data, num_workers=2))


def test_an_item_that_cannot_be_sent_is_an_error(tmp_path):
    data = numbered(tmp_path, [4]).map(lambda example: {"id": threading.Lock()})
    with pytest.raises(TypeError, match=r"(?s)cannot pickle.*use num_workers=0"):
        flat(tb.Loader(data, num_workers=1))


class Exhausted:
    def __reduce__(self):
        return next(iter(()))


def test_a_stop_iteration_from_pickling_is_not_the_end_of_the_data(tmp_path):
    data = numbered(tmp_path, [4]).map(lambda example: Exhausted())
    with pytest.raises(RuntimeError, match="pickling raised StopIteration"):
        list(tb.Loader(data, num_workers=1))


def test_an_error_that_cannot_be_sent_keeps_its_text(tmp_path):
    def fail(example):
        raise ValueError("the cause", threading.Lock())

    with pytest.raises(RuntimeError, match=r"(?s)ValueError.*the cause.*from record 0 of"):
        flat(tb.Loader(numbered(tmp_path, [4]).map(fail), num_workers=1))


class Formatted(Exception):
    def __init__(self, record):
        super().__init__(f"bad record {record}")
        self.record = record


class Keyworded(Exception):
    def __init__(self, *, record):
        super().__init__(f"bad record {record}")
        self.record = record


@pytest.mark.parametrize("kind", [Formatted, Keyworded])
def test_an_error_keeps_its_class_text_attributes_and_cause(tmp_path, kind):
    def fail(example):
        raise kind(record=12) from KeyError("the first cause")

    data, before = numbered(tmp_path, [4]).map(fail), psutil.Process().num_fds()
    with pytest.raises(kind, match="KeyError: 'the first cause'") as caught:
        flat(tb.Loader(data, num_workers=2))
    assert (str(caught.value), caught.value.record) == ("bad record 12", 12)
    assert psutil.Process().num_fds() <= before


class BadDisk(OSError):
    def __init__(self, *, path):
        super().__init__(5, "bad disk", path)


class BadText(UnicodeDecodeError):
    def __init__(self, *, path):
        super().__init__("utf-8", b"\xff", 0, 1, path)


class Undecoded(UnicodeDecodeError):
    def __init__(self, *, path):
        self.path = path

    def __str__(self):
        return self.path


class Slotted(Exception):
    __slots__ = ("path",)

    def __init__(self, *, path):
        super().__init__("slotted")
        self.path = path


@pytest.mark.parametrize(
    ("kind", "attribute"),
    [(BadDisk, "filename"), (BadText, "reason"), (Undecoded, "path"), (Slotted, "path")],
)
def test_an_error_keeps_what_is_not_in_its_dict(tmp_path, kind, attribute):
    def fail(example):
        raise kind(path="a/b")

    with pytest.raises(kind) as caught:
        flat(tb.Loader(numbered(tmp_path, [4]).map(fail), num_workers=1))
    assert (str(caught.value), getattr(caught.value, attribute)) == (str(kind(path="a/b")), "a/b")


class Empty(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("chain", [lambda data: data, lambda data: tb.mix([data]).batch(2)])
def test_an_error_that_is_false_is_still_raised(tmp_path, chain, workers):
    def fail(example):
        if example["id"] == 5:
            raise Empty
        return example

    with pytest.raises(Empty):
        flat(tb.Loader(chain(numbered(tmp_path, [12]).map(fail)), num_workers=workers))


def test_a_very_large_prefetch_does_not_fill_the_socket(tmp_path):
    loader = tb.Loader(numbered(tmp_path, [2000]), num_workers=1, prefetch=10_000)
    assert flat(loader) == list(range(2000))


def test_a_resumed_pass_draws_new_random_numbers(tmp_path):
    data = numbered(tmp_path, [4]).batch(1).map(lambda batch: random.random())
    first, second = (tb.Loader(data.options(threads=1), num_workers=1) for _ in range(2))
    early = list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert len({*early, *second}) == 4


def test_each_worker_and_epoch_has_its_own_repeatable_random_numbers(tmp_path):
    def drawn(batch):
        info = get_worker_info()
        numbers = random.random(), np.random.rand(), float(torch.rand(()))
        return (info.id, info.num_workers), numbers

    def two_epochs():
        loader = tb.Loader(numbered(tmp_path, [2]).batch(1).map(drawn), num_workers=2)
        return [*loader, *loader]

    state, first = torch.get_rng_state(), two_epochs()
    assert [place for place, _ in first] == [(0, 2), (1, 2)] * 2
    assert len({number for _, numbers in first for number in numbers}) == 12
    assert two_epochs() == first
    assert torch.equal(torch.get_rng_state(), state)


def test_workers_send_no_more_than_prefetch(tmp_path):
    loaded = multiprocessing.Semaphore(0)
    data = numbered(tmp_path, [100]).batch(1).map(lambda batch: loaded.release() or batch)
    batches = iter(tb.Loader(data.options(threads=1, read_ahead=1), num_workers=1, prefetch=3))
    next(batches)
    assert all(loaded.acquire(timeout=60) for _ in range(1 + 3 + 1))
    assert not loaded.acquire(timeout=0.2)


def test_a_later_loaders_workers_neither_hold_up_nor_end_an_earlier_ones(tmp_path):
    data = numbered(tmp_path, [50]).batch(1)
    before = set(multiprocessing.active_children())
    first, second = (iter(tb.Loader(data, num_workers=1)) for _ in range(2))
    next(first)
    (worker,) = set(multiprocessing.active_children()) - before
    assert flat(tb.Loader(data, num_workers=1)) == list(range(50))
    next(second)
    assert flat(first) == list(range(1, 50))
    assert worker.exitcode == 0


def is_running(process):
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


TRAINER = """
import multiprocessing, os, sys, time, tfbridge as tb

def stuck(shard):
    yield {"process": os.getpid(), "reader": shard.index}
    time.sleep(600)

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    multiprocessing.set_forkserver_preload(["tfbridge.loader"])
    batches = iter(tb.Loader(tb.from_generator(stuck), num_workers=2))
    print(next(batches)["process"], next(batches)["process"], flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_busy_workers_end_when_the_training_process_is_killed(tmp_path, method):
    (tmp_path / "train.py").write_text(TRAINER)
    command = [sys.executable, tmp_path / "train.py", method]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:
        first, second = map(int, trainer.stdout.readline().split())
    deadline = time.monotonic() + 60
    while is_running(first) or is_running(second):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_forked_worker_leaves_the_trainers_garbage_alone(tmp_path):
    trainer, witness = os.getpid(), tmp_path / "finalised"

    class Garbage:
        def __del__(self):
            if os.getpid() != trainer:
                witness.touch()

    class Collecting(multiprocessing.get_context("fork").Process):
        def start(self):
            cycle = [Garbage()]
            cycle.append(cycle)
            del cycle
            super().start()

        def run(self):
            gc.set_threshold(1)
            super().run()

    data = numbered(tmp_path, [2]).map(lambda example: gc.isenabled())
    gc.collect()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiprocessing.get_context("fork"), "Process", Collecting)
        assert list(tb.Loader(data, num_workers=1)) == [True, True]
    assert gc.isenabled()
    assert not witness.exists()


def test_a_function_that_cannot_reach_a_spawned_worker_earns_advice(tmp_path):
    data = numbered(tmp_path, [2]).map(lambda example: example)
    with pytest.raises(Exception, match="define its functions at the top of a module"):
        flat(tb.Loader(data, num_workers=1, multiprocessing_context="spawn"))


def test_workers_that_are_not_forked_serve_every_pass_with_the_dataset_as_it_is(tmp_path):
    context = multiprocessing.get_context("forkserver")
    function = Tagging(context.Value("i"))
    rows = numbered(tmp_path, [20_000]).select(np.arange(20_000)).take(12)  # which are shared
    loader = tb.Loader(rows.map(function).batch(3), num_workers=2, multiprocessing_context=context)
    first = {*flat(iter(loader), "process")}
    assert len(first) == 2
    assert flat(islice(loader, 2)) == [*range(6)]
    function.tag = function.shared.value = 7
    batches = [*iter(loader)]
    assert flat(batches) == [*range(12)]
    assert ({*flat(batches, "tag")}, {*flat(batches, "process")}) == ({14}, first)
    os.kill(dead := first.pop(), signal.SIGKILL)
    while is_running(dead):
        time.sleep(0.01)
    later = {*flat(iter(loader), "process")}
    assert len(later) == 2 and first < later
    loader.close()
    assert not any(map(is_running, later))


def test_items_that_were_loaded_together_share_nothing(tmp_path):
    data = numbered(tmp_path, [200]).flat_map(lambda one: [{"x": torch.zeros(2)}] * 3)
    changed = [item["x"].add_(1).tolist() for item in tb.Loader(data, num_workers=1)]
    assert changed == [[1, 1]] * 600
