"""Each pipeline is built to have one bottleneck, by a wide margin."""

import itertools
import pickle
import time

import numpy as np
import pytest
import torch
from fake_cuda import FakeCuda
from helpers import Arrays, encoded, image_records, numbered, photo
from servers import Web

import tfbridge as tb
from tfbridge.device.pinned import PinnedMemory
from tfbridge.loader import bottleneck
from tfbridge.loader.bottleneck import Setup
from tfbridge.order.shares import Reader
from tfbridge.runtime.costs import Costs

NAP = 0.03


class Slow(Arrays):
    def __init__(self, work):
        super().__init__(id=np.arange(64))
        self.work = work

    def load(self, refs, memory):
        self.work(len(refs))
        return super().load(refs, memory)


def in_python(rows):
    for _ in range(100_000 * rows):
        pass


class SlowToReceive:
    def __reduce__(self):
        return time.sleep, (NAP,)


def verdict(data, steps=16, step_seconds=0, **options):
    with tb.Loader(data, **options) as loader:
        for _ in itertools.islice(loader, steps):
            if step_seconds:
                time.sleep(step_seconds)
        stats = loader.stats()
    return stats["bottleneck"], stats["advice"]


@pytest.fixture
def ids(tmp_path):
    return numbered(tmp_path, [64]).repeat()


@pytest.mark.parametrize("steps", [0, 1])
def test_nothing_is_named_before_the_second_batch(ids, steps):
    assert verdict(ids, steps) == (None, None)


def test_a_slow_loop(ids):
    assert verdict(ids.batch(4), step_seconds=2 * NAP)[0] == "consumer"


def test_a_slow_start_does_not_hide_a_slow_loop(ids):
    naps = [0.5]
    data = ids.batch(4).map(lambda batch: time.sleep(naps.pop() if naps else 0) or batch)
    assert verdict(data, step_seconds=NAP)[0] == "consumer"


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_slow_function(ids, workers, threads):
    data = ids.batch(4).map(lambda batch: time.sleep(NAP) or batch, threads=threads)
    name, advice = verdict(data, num_workers=workers)
    assert (name, "threads=" in advice) == ("function", True)


def test_a_slow_generator():
    def examples(shard):
        while True:
            yield {"id": time.sleep(NAP) or 1}

    name, advice = verdict(tb.from_generator(examples).batch(1))
    assert (name, "shard" in advice) == ("function", True)


def test_a_quick_function_of_many_small_examples(ids):
    name, advice = verdict(ids.map(lambda example: example).batch(1024), steps=40)
    assert (name, "after batch" in advice) == ("function", True)


def test_single_small_examples(ids):
    assert verdict(ids, steps=30_000) == ("GIL", "end the dataset in .batch(n)")


def test_workers_that_are_started_for_little(ids):
    loader = tb.Loader(ids.take(8).batch(2), num_workers=2)
    assert sum(len(list(loader)) for _ in range(6)) == 24
    assert "num_workers=0" in loader.stats()["advice"]


@pytest.mark.parametrize("step_seconds", [0, 1e-6])
def test_python_on_several_threads(step_seconds):
    data = tb.Dataset(Slow(in_python)).repeat().batch(8).options(threads=2)
    name, advice = verdict(data, 150, step_seconds)
    assert name == "GIL"
    assert isinstance(eval(advice, {"tb": tb, "data": data}), tb.Loader)


def test_a_slow_disk():
    data = tb.Dataset(Slow(lambda rows: time.sleep(NAP * rows))).repeat().batch(1)
    assert verdict(data.options(threads=2)) == (
        "storage",
        "data.options(threads=8) keeps more reads waiting",
    )


def test_a_slow_server(tmp_path):
    numbered(tmp_path, [4] * 8)
    with Web() as web:
        data = tb.TFRecordDataset(web.publish(tmp_path), storage_options=web.options)
        web.latency = 0.1
        name, advice = verdict(data.repeat().batch(4), steps=40)
    assert (name, "disk_cache" in advice) == ("storage", True)


def test_large_pictures(tmp_path):
    data = image_records(tmp_path, [encoded(photo(900, 900), "JPEG")] * 4, tb.Image(3))
    data = data.transform({"image": [tb.vision.Resize(8)]}).repeat().batch(4)
    assert verdict(data, steps=40)[0] == "decoding"


@pytest.mark.parametrize(
    ("options", "costs", "advice"),
    [
        ({"threads": 4, "read_ahead": 1}, Costs(computing=1), "read_ahead=1 leaves threads idle"),
        ({"threads": 4, "read_ahead": 8}, Costs(computing=0.2), "leave out read_ahead="),
        ({"threads": 16}, Costs(computing=4, gil_samples=9, gil_held=9), "options(threads=4)"),
    ],
)
def test_a_setting_that_is_the_cause_is_named(ids, options, costs, advice):
    setup = Setup.of(ids.batch(4).options(**options)._plan, Reader(), 0)._replace(cores=4)
    assert advice in bottleneck.verdict(costs, 1, 1, setup)[1]


def test_batches_that_are_slow_to_cross_from_a_worker(ids):
    data = ids.batch(4).map(lambda batch: {**batch, "extra": SlowToReceive()})
    name, advice = verdict(data, steps=24, num_workers=1)
    assert (name, "num_workers=0" in advice) == ("copy", True)


def test_a_slow_copy_to_the_device(ids, monkeypatch):
    cuda = FakeCuda().install(monkeypatch)
    monkeypatch.setattr(PinnedMemory, "_allocate", lambda _, size: torch.empty(size).byte())
    start_copy = cuda.start_copy
    cuda.start_copy = lambda tensor: time.sleep(NAP) or start_copy(tensor)
    name, advice = verdict(ids.batch(4), device="cuda")
    assert (name, "uint8" in advice) == ("copy", True)


def test_a_pickled_loader_keeps_its_figures(ids):
    loader = tb.Loader(ids.take(8).batch(4))
    list(loader)
    assert pickle.loads(pickle.dumps(loader)).stats() == loader.stats()
