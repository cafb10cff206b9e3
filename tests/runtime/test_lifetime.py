"""What a pass leaves behind, and what it costs to keep its batches."""

import gc
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from helpers import flat, framed, loader, numbered, run_python

import tfbridge as tb
from tfbridge.columns import memory
from tfbridge.runtime import passes, reading, scans
from tfbridge.stages import shuffle

FEATURES = {"id": tb.Int(), "pixels": tb.Raw("uint8", (256, 256))}


def resources():
    process = psutil.Process()
    return threading.active_count(), process.num_fds(), len(process.children())


def settled_resources(expected):
    """torch's queue threads end a moment after their loader."""
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join(5)
    return tuple(max(pair) for pair in zip(resources(), expected, strict=True))


@pytest.fixture
def images(tmp_path):
    with tb.TFRecordWriter(tmp_path / "images@2", features=FEATURES) as writer:
        for number in range(1200):
            writer.write({"id": number, "pixels": np.full((256, 256), number % 256, np.uint8)})
    return tb.TFRecordDataset(writer.files, FEATURES)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("wrap", [loader, tb.Loader, lambda data: tb.Loader(data, device="meta")])
def test_leaving_early_200_times_leaves_nothing(tmp_path, compression, wrap):
    batches = wrap(numbered(tmp_path, [400] * 5, compression).shuffle(50).repeat().batch(8))
    gc.collect()
    before = resources()
    gc.disable()
    try:
        for _ in range(200):
            for _ in batches:
                break
        assert settled_resources(before) == before
    finally:
        gc.enable()


def test_leaving_early_ends_the_workers(tmp_path):
    batches = tb.Loader(numbered(tmp_path, [400]).repeat().batch(8), num_workers=2)
    before = resources()
    for _ in range(10):
        next(iter(batches))
    kept = iter(batches)
    next(kept)
    batches.close()
    assert settled_resources(before) == before


def test_an_error_ends_the_threads_while_its_traceback_is_kept(tmp_path):
    data = numbered(tmp_path, [100], "gzip").map(lambda example: 1 // 0)
    before = resources()
    with pytest.raises(ZeroDivisionError) as caught:
        flat(data)
    assert settled_resources(before) == before
    assert "part-000.tfrecord" in caught.value.__notes__[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_ends_the_program_and_its_workers(tmp_path, workers):
    script = """if True:
        import signal, sys, tfbridge as tb
        signal.signal(signal.SIGINT, signal.default_int_handler)
        data = tb.TFRecordDataset(sys.argv[1]).shuffle(9).repeat().batch(4)
        for step, _ in enumerate(tb.Loader(data, num_workers=int(sys.argv[2]))):
            if step == 5:
                print("running", flush=True)
    """
    command = [
        sys.executable,
        "-c",
        script,
        numbered(tmp_path, [99], "gzip").files[0],
        str(workers),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as program:
        assert program.stdout.readline() == "running\n"
        children = psutil.Process(program.pid).children()
        os.killpg(program.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in program.communicate(timeout=25)[1]
    assert program.returncode == -signal.SIGINT
    assert not psutil.wait_procs(children, timeout=20)[1]


def test_a_program_may_end_in_the_middle_of_a_pass(tmp_path):
    script = """
        import sys, tfbridge as tb
        batches = iter(tb.TFRecordDataset(sys.argv[1]).repeat().batch(500))
        print(len(next(batches)["id"]))
    """
    assert run_python(script, numbered(tmp_path, [999], "gzip").files[0]) == "500\n"


@pytest.mark.parametrize("workers", [0, 2])
def test_keeping_every_label_keeps_no_image_and_no_descriptor(images, workers):
    process, labels, samples = psutil.Process(), [], []
    for batch in loader(images.repeat(10).batch(4), workers):
        labels.append(batch["id"])
        samples.append((process.memory_info().rss, process.num_fds()))
    (early_bytes, early_fds), (late_bytes, late_fds) = samples[1900], samples[-600]
    assert late_bytes - early_bytes < 15e6  # the images in between take 131 MB
    assert late_fds - early_fds < 8
    assert sorted(torch.cat(labels).tolist()) == sorted([*range(1200)] * 10)


@pytest.mark.parametrize("workers", [0, 2])
def test_delivered_memory_is_never_overwritten(images, workers):
    kept = []
    for step, batch in enumerate(loader(images.shuffle().batch(4), workers)):
        if step % 7 == 0:
            kept.append((int(batch["id"][2]), batch["pixels"][2, 5:9].numpy()))
    assert all((corner == number % 256).all() for number, corner in kept)


def test_dropped_datasets_leave_nothing_that_grows(images):
    tracemalloc.start()
    try:
        for _ in range(10_000):
            images.batch(4)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 400_000
    finally:
        tracemalloc.stop()


def test_released_memory_is_used_again():
    heap = memory.Memory()
    first = heap.empty([1 << 20], np.uint8)
    address, view = first.ctypes.data, torch.from_numpy(first[5:])
    del first
    second = heap.empty([1 << 20], np.uint8)
    assert second.ctypes.data != address
    del view
    assert heap.empty([1 << 20], np.uint8).ctypes.data == address


def test_released_memory_of_many_sizes_does_not_pile_up():
    heap = memory.Memory()
    tracemalloc.start()
    try:
        for kilobytes in range(1000, 4000, 50):
            heap.empty([kilobytes << 10], np.uint8)
        assert tracemalloc.get_traced_memory()[0] < 2.2 * (4 << 20)
    finally:
        tracemalloc.stop()


def test_loading_ahead_is_bounded(tmp_path):
    started = threading.Semaphore(0)
    data = numbered(tmp_path, [100]).batch(1).map(lambda batch: started.release() or batch)
    batches = iter(data.options(threads=2, read_ahead=3))
    next(batches)
    assert all(started.acquire(timeout=20) for _ in range(4))
    assert not started.acquire(timeout=0.2)


def peak_bytes(data):
    tracemalloc.start()
    try:
        for _ in data:
            pass
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("buffer", [None, 1000])
def test_memory_grows_by_no_more_than_the_index(tmp_path, buffer):
    peaks = []
    for count in (100_000, 1_000_000):
        (tmp_path / str(count)).write_bytes(framed([bytes(20)]) * count)
        data = tb.TFRecordDataset(tmp_path / str(count), parse=False)
        peaks.append(peak_bytes(data.shuffle(buffer).batch(4096)))
    assert peaks[1] - peaks[0] <= 16 * 900_000


@pytest.mark.parametrize(
    "change", [dict, lambda one: {"corner": one["pixels"][:2]}, lambda one: iter([one])]
)
def test_single_examples_are_loaded_a_few_megabytes_at_a_time(images, monkeypatch, change):
    monkeypatch.setattr(reading, "_TASK_SECONDS", 1e6)
    data = images.repeat(3).map(change).options(threads=1, read_ahead=1)
    assert peak_bytes(iter(data)) < 32e6


def test_the_default_shuffle_of_a_stream_is_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "SHUFFLE_BYTES", 4 << 20)
    monkeypatch.setattr(reading, "_TASK_BYTES", 1 << 20)
    monkeypatch.setattr(scans, "READ_AHEAD_BYTES", 4 << 20)
    with tb.TFRecordWriter(tmp_path / "data.gz") as writer:
        for size in [10] * 2000 + [100_000] * 1500:
            writer.write(bytes(size))
    data = tb.TFRecordDataset(writer.files, parse=False).shuffle().batch(4)
    assert peak_bytes(iter(data)) < 30e6  # of 150 MB


def is_not_empty(batch):
    return batch["x"].lengths > 0


@pytest.fixture(scope="module")
def small_then_large(tmp_path_factory):
    """6,000 records of 8 bytes, and then 60 MB in 3,000."""
    folder = tmp_path_factory.mktemp("sizes")
    for name in ("data", "data.gz"):
        with tb.TFRecordWriter(folder / name) as writer:
            for number in range(9000):
                writer.write({"id": number, "x": bytes(8 if number < 6000 else 20_000)})
    features = {"id": tb.Int(), "x": tb.Raw("uint8", (None,))}
    return lambda name: tb.TFRecordDataset(folder / name, features)


@pytest.mark.parametrize(
    ("name", "chain", "most"),
    [
        ("data", lambda data: data, 15e6),
        ("data", lambda data: data.take(5000) + data.skip(5000), 15e6),
        ("data", lambda data: data.filter(is_not_empty, batched=True), 50e6),
        ("data.gz", lambda data: data.filter(is_not_empty, batched=True), 50e6),
    ],
)
def test_large_records_after_small_ones_make_no_large_task(
    small_then_large, monkeypatch, name, chain, most
):
    monkeypatch.setattr(reading, "_TASK_BYTES", 1 << 20)
    monkeypatch.setattr(passes, "LEAST_VIEW_BYTES", 0)
    monkeypatch.setattr(scans, "READ_AHEAD_BYTES", 4 << 20)
    data, ids = chain(small_then_large(name)).batch(4).options(threads=1), []
    assert peak_bytes(ids.extend(batch["id"].tolist()) for batch in data) < most
    assert ids == [*range(9000)]


def test_large_records_after_small_ones_resume_and_are_measured(small_then_large, monkeypatch):
    monkeypatch.setattr(reading, "_TASK_BYTES", 1 << 20)
    data = small_then_large("data").options(threads=1)
    assert peak_bytes(map(data.lengths, ["x"])) < 15e6
    for own in (data.batch(16), data.filter(is_not_empty, batched=True).batch(16)):
        first, second = tb.Loader(own), tb.Loader(own)
        assert sum(1 for _ in islice(first, 401)) == 401
        second.load_state_dict(first.state_dict())
        assert flat(second) == [*range(401 * 16, 9000)]


def test_read_ahead_also_holds_back_a_filter(images):
    data = images.repeat(4).filter(lambda batch: batch["id"] % 2 == 0, batched=True).batch(4)
    assert peak_bytes(iter(data.options(threads=4, read_ahead=2))) < 60e6


@pytest.mark.parametrize(("shape", "most"), [((128,), 1), ((256,), 32), ((None,), 32)])
def test_an_occasional_batch_keeps_few_others(tmp_path, shape, most):
    with tb.TFRecordWriter(tmp_path / "data") as writer:
        writer.write_batch({"x": np.ones((640, shape[0] or 4), np.int64)})
    data = tb.TFRecordDataset(tmp_path / "data", {"x": tb.Int(shape)}).repeat(200).batch(64)
    tracemalloc.start()
    try:
        kept = [batch["x"] for number, batch in enumerate(data) if number % 200 == 150]
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        count = len(kept)
        del kept
        freed = before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert count == 10 and freed < count * (most * 64 * 8 * (shape[0] or 4) + 20_000)
