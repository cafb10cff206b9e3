"""Schedulers, control groups and shared disks."""

import multiprocessing
import os
import stat
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import flat, numbered, write_hdf5

import tfbridge as tb
from tfbridge.runtime import placement
from tfbridge.storage import cache as index_cache
from tfbridge.storage import record_index


@pytest.mark.parametrize(
    ("cores", "world", "settings", "expected"),
    [
        (12, 16, "SLURM_NTASKS_PER_NODE=8 SLURM_CPUS_PER_TASK=12 SLURM_NTASKS=16", 12),
        (12, 16, "SLURM_STEP_TASKS_PER_NODE=8(x2) SLURM_CPUS_ON_NODE=96 LOCAL_WORLD_SIZE=8", 12),
        (96, 16, "SLURM_TASKS_PER_NODE=8(x2) SLURM_CPUS_ON_NODE=96", 12),
        (96, 16, "SLURM_NTASKS_PER_NODE=1 SLURM_CPUS_PER_TASK=96 LOCAL_WORLD_SIZE=8", 12),
        (96, 8, "SLURM_NTASKS_PER_NODE=1 SLURM_CPUS_PER_TASK=96 SLURM_NTASKS=1", 12),
        (8, 8, "SLURM_NTASKS_PER_NODE=1 SLURM_CPUS_PER_TASK=8", 8),
        (8, 64, "KUBERNETES_SERVICE_HOST=x", 8),
        (64, 64, "KUBERNETES_SERVICE_HOST=x LOCAL_WORLD_SIZE=4", 16),
        (64, 64, "OMPI_COMM_WORLD_LOCAL_SIZE=4", 16),
    ],
)
def test_a_ranks_cores(monkeypatch, cores, world, settings, expected):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in settings.split()))
    monkeypatch.setattr(placement, "usable_cores", lambda: cores)
    assert placement.rank_cores(world) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/jobs/one/task", "jobs/one/cpu.max": "350000 100000", "cpu.max": "max 100000"},
        {
            "own": "5:memory:/\n4:cpu,cpuacct:/pods/one",
            "cpu/pods/cpu.cfs_quota_us": "400000",
            "cpu/pods/cpu.cfs_period_us": "100000",
            "cpu/pods/one/cpu.cfs_quota_us": "-1",
            "cpu/pods/one/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_a_quota_above_the_processs_own_group(monkeypatch, tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def moved(*parts):
        path = os.path.join(*parts).replace("/proc/self/cgroup", f"{tmp_path}/own")
        return Path(path.replace("/sys/fs/cgroup", str(tmp_path)))

    monkeypatch.setattr(placement, "Path", moved)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert placement.usable_cores() == 4


@pytest.mark.parametrize(("mode", "expected"), [(0o2775, 0o644), (0o770, 0o640), (0o700, 0o600)])
def test_the_cache_is_as_open_as_its_directory(cache, tmp_path, mode, expected):
    cache.chmod(mode)
    len(numbered(tmp_path, [3]))
    (entry,) = index_cache.entries()
    assert [stat.S_IMODE(one.stat().st_mode) for one in (entry.parent, entry)] == [mode, expected]


def test_an_entry_on_a_network_disk_is_not_mapped(cache, monkeypatch):
    monkeypatch.setattr(index_cache, "_LOCAL_KINDS", ())
    index_cache._is_local.cache_clear()
    try:
        entry = index_cache.Entry("kind", "file", 1)
        entry.save(np.arange(100_000))
        values = entry.load()
        os.truncate(index_cache.entries()[0], 0)  # a mapping would now be fatal, as a stale one is
        assert values[-1] == 99_999
    finally:
        index_cache._is_local.cache_clear()


def test_ranks_count_each_file_once_between_them(cache, tmp_path, monkeypatch):
    data, context = numbered(tmp_path, [2000] * 6, "gzip"), multiprocessing.get_context("fork")
    scans, together, scan = context.Value("i"), context.Barrier(3), record_index._scan

    def counting(*arguments):
        with scans.get_lock():
            scans.value += 1
        return scan(*arguments)

    def run(rank):
        together.wait()
        assert len(data.shard(rank=rank, world_size=3)) == 4000

    monkeypatch.setattr(record_index, "_scan", counting)
    monkeypatch.setattr(record_index, "_CLAIMED_FROM_BYTES", 0)
    ranks = [context.Process(target=run, args=(rank,)) for rank in range(3)]
    for one in ranks:
        one.start()
    assert [one.join() or one.exitcode for one in ranks] == [0, 0, 0]
    assert scans.value == 6


def test_an_hdf5_library_that_cannot_walk_chunks(cache, tmp_path, monkeypatch):
    path = write_hdf5(tmp_path / "a.h5", {"compression": "gzip", "chunks": (4,)}, id=range(10))
    asked = []
    monkeypatch.setattr(
        "tfbridge.sources.hdf5.values.hasattr",
        lambda one, name: asked.append(type(one)),
        raising=False,
    )
    assert flat(tb.HDF5Dataset(path)) == [*range(10)]
    assert h5py.h5d.DatasetID in asked
