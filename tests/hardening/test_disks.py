"""Disks that are full or read-only, a small /dev/shm, and a cache that many write at once."""

import errno
import logging
import multiprocessing
import os
import resource
import signal
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
from formats import FORMATS, IDS
from hardening.confinement import confined, fill, mount_small_disk
from helpers import flat, framed, loader, numbered, write_payloads

import tfbridge as tb
from tfbridge.cli.converting import convert
from tfbridge.cli.verifying import verify
from tfbridge.ipc import segments
from tfbridge.runtime.ledger import Ledger

NOISE = np.random.default_rng(0).bytes(50_000)


@pytest.fixture(params=["full disk", "file size limit"])
def cramped(request, tmp_path):
    """Runs work with a folder in which 200 kB cannot be written."""
    (folder := tmp_path / "out").mkdir()

    def run(work):
        def within_limit():
            Ledger._own = None  # as in a new process: the earlier tests have filled this one
            if request.param == "full disk":
                mount_small_disk(folder, 160)
            else:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (160_000, 160_000))
            work(folder)

        confined(within_limit)

    return run


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("records", [4, 40], ids=["on closing", "on writing"])
def test_a_writer_names_its_file_and_keeps_the_old_one(cramped, compression, records):
    def work(folder):
        (path := folder / "data").write_bytes(b"old")
        with (
            pytest.raises(OSError, match=r"make room.*out/data'") as caught,
            tb.TFRecordWriter(path, compression=compression) as writer,
        ):
            for _ in range(records):
                writer.write(NOISE)
        assert caught.value.errno in (errno.ENOSPC, errno.EFBIG)
        assert (os.listdir(folder), path.read_bytes()) == (["data"], b"old")

    cramped(work)


@pytest.mark.parametrize("command", ["convert", "salvage"])
def test_a_command_leaves_no_part_of_its_output(cramped, tmp_path, command):
    files = [
        write_payloads(tmp_path / "small.tfrecord", [b"a"] * 4),
        write_payloads(tmp_path / "large.tfrecord", [NOISE] * 4),
    ]

    def work(folder):
        with pytest.raises(OSError, match=r"make room.*out/"):
            if command == "convert":
                convert(files, f"{folder}/data@2", None, None, None)
            else:
                verify(files, folder)
        assert not os.listdir(folder)

    cramped(work)


def test_an_index_that_does_not_fit_is_not_cached(cramped, tmp_path):
    (tmp_path / "data").write_bytes(framed([b"a"]) * 40_000)

    def work(folder):
        os.environ["TFBRIDGE_CACHE"] = str(folder)
        data = tb.TFRecordDataset(tmp_path / "data", parse=False).shuffle().batch(40_000)
        assert [batch["record"] for batch in data] == [[b"a"] * 40_000]
        assert not os.listdir(folder / "index")

    cramped(work)


@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_every_format_is_read_without_a_cache(tmp_path_factory, cache, trouble):
    def work():
        mount_small_disk(cache, 16, read_only=trouble == "read-only")
        if trouble == "full":
            fill(cache)
        for make in FORMATS.values():
            data = make(tmp_path_factory.mktemp("data"))
            assert (len(data), sorted(flat(data.shuffle().batch(5)))) == (len(IDS), IDS)
        assert not list(cache.glob("index/*"))

    confined(work)


class Made(NamedTuple):
    loaded: torch.Tensor
    computed: torch.Tensor
    descriptors: int


@pytest.mark.parametrize(
    "wrap", [loader, lambda data, n: tb.Loader(data, num_workers=n)], ids=["DataLoader", "Loader"]
)
@pytest.mark.parametrize("kilobytes", [512, 4096], ids=["no batch fits", "a few fit"])
def test_workers_without_segments_copy_when_shared_memory_is_small(
    tmp_path, monkeypatch, wrap, kilobytes
):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as on macOS
    rows = np.arange(40, dtype=np.uint8).repeat(600_000)
    (tmp_path / "data").write_bytes(rows.tobytes())
    data = tb.FixedLengthDataset(tmp_path / "data", {"x": tb.Raw("uint8", (600_000,))})
    data = data.batch(1).options(threads=1)
    data = data.map(lambda one: Made(one["x"], one["x"].bfloat16(), psutil.Process().num_fds()))

    def work():
        mount_small_disk("/dev/shm", kilobytes)
        logging.getLogger("tfbridge").addHandler(logging.FileHandler(tmp_path / "log"))
        kept = [*iter(wrap(data, 2))]
        assert (tmp_path / "log").read_text().count("make /dev/shm larger") == 2  # one each
        assert np.array_equal(torch.cat([one.loaded for one in kept]).ravel(), rows)
        assert all(torch.equal(one.computed, one.loaded.bfloat16()) for one in kept)
        assert not kept[-1].loaded.is_shared()
        assert kept[-1].descriptors - kept[0].descriptors < 16

    confined(work)


@pytest.mark.skipif(not segments.own_segments(), reason="needs Linux's /proc")
def test_segments_need_no_room_in_shared_memory(tmp_path):
    (tmp_path / "data").write_bytes(np.arange(8, dtype=np.uint8).repeat(600_000).tobytes())
    data = tb.FixedLengthDataset(tmp_path / "data", {"x": tb.Raw("uint8", (600_000,))}).batch(1)

    def work():
        mount_small_disk("/dev/shm", 512)
        logging.getLogger("tfbridge").addHandler(logging.FileHandler(tmp_path / "log"))
        assert [int(batch["x"].max()) for batch in loader(data, 2)] == list(range(8))
        assert not (tmp_path / "log").read_text()

    confined(work)


def test_a_loaders_workers_need_no_shared_memory_to_start(tmp_path):
    def work():
        mount_small_disk("/dev/shm", 16)
        fill("/dev/shm")
        assert flat(tb.Loader(numbered(tmp_path, [4]), num_workers=1)) == [0, 1, 2, 3]

    confined(work)


def test_many_processes_build_one_index(tmp_path, cache):
    sizes = np.random.default_rng(0).integers(9, size=40_000).tolist()
    data = tb.TFRecordDataset(write_payloads(tmp_path / "data", map(bytes, sizes)), parse=False)
    context = multiprocessing.get_context("fork")
    together = context.Barrier(8)

    def build():
        for _ in range(5):
            together.wait(200)
            (last,) = data.skip(39_900).batch(100).options(threads=1)
            assert [*map(len, last["record"])] == sizes[-100:]
            if together.wait(200) == 0:
                (entry,) = (cache / "index").iterdir()  # and no temporary file
                entry.write_bytes(b"")

    processes = [context.Process(target=build) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8


def test_a_cache_that_does_not_fit_says_so_and_never_passes_for_whole(tmp_path, cramped):
    data = tb.TFRecordDataset(write_payloads(tmp_path / "in", [NOISE * 4] * 2), parse=False)

    def work(folder):
        for _ in range(2):
            with pytest.raises(OSError, match=r"make room.*another directory.*out/"):
                len(data.cache(folder))

    cramped(work)
    assert [one["record"] for one in data.cache(tmp_path / "out")] == [NOISE * 4] * 2
