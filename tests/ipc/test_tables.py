"""Batches that travel together from a Loader's worker, as their columns."""

import os
import pickle
import sys

import numpy as np
import pytest
import torch
from helpers import Arrays, same_bits

import tfbridge as tb
from tfbridge.columns.memory import BFLOAT16
from tfbridge.ipc import tables
from tfbridge.ipc.sending import dumps


def test_each_batch_arrives_with_memory_of_its_own():
    rng, sizes = np.random.default_rng(0), [5, 1, 4]
    columns = {
        "flag": rng.random(10) < 0.5,
        "half": rng.integers(2**14, size=(10, 3), dtype=np.uint16).view(BFLOAT16),
        "none": np.empty((10, 0)),
        "strided": rng.random((10, 6))[:, ::2],
        "large": rng.integers(256, size=(10, 1 << 16), dtype=np.uint8),
    }
    sent = tables.TableMemory().batches(columns, sizes)
    assert [one.nbytes for one in sent] == [size * (31 + (1 << 16)) for size in sizes]
    for batch, start, size in zip(pickle.loads(dumps(sent)), [0, 5, 6], sizes, strict=True):
        assert [*batch] == [*columns] and batch["half"].dtype == torch.bfloat16
        for name, tensor in batch.items():
            expected = columns[name][start : start + size]
            assert (
                tensor.shape == expected.shape and tensor.nbytes == tensor.untyped_storage().size()
            )
            assert tensor.flatten().view(torch.uint8).numpy().tobytes() == expected.tobytes()


def test_a_numpy_view_keeps_its_values_after_its_tensor_is_passed_on():
    memory = tables.TableMemory()

    def received(value):
        column = memory.empty((4, 1 << 17), np.uint8)
        column[:] = value
        return pickle.loads(dumps(memory.batches({"x": column}, [2, 2])))[0]["x"]

    tensor = received(1)
    view = tensor.numpy()
    tensor.share_memory_()
    assert all((received(2) == 2).all() for _ in range(5))
    assert (view == 1).all()


@pytest.mark.parametrize("filtered", [False, True])
def test_kept_batches_of_many_columns_stay_right(tmp_path, monkeypatch, filtered):
    count = 60_000
    columns = {f"c{n}": np.arange(count) * (n + 1) for n in range(12)}
    with tb.TFRecordWriter(tmp_path / "data") as writer:
        writer.write_batch(columns)
    data = tb.TFRecordDataset(tmp_path / "data", dict.fromkeys(columns, tb.Int())).shuffle(999)
    data = data.filter(lambda batch: batch["c0"] % 3 > 0, batched=True) if filtered else data
    cut, batches = [], tables._Received.batches
    monkeypatch.setattr(tables._Received, "batches", lambda *a: cut.append(a[2]) or batches(*a))
    before = len(os.listdir("/dev/fd"))
    kept = [*tb.Loader(data.batch(100), num_workers=2)]
    assert max(map(len, cut)) > 1 and len(os.listdir("/dev/fd")) < before + 10
    ids = torch.cat([batch["c0"] for batch in kept])
    assert sorted(ids.tolist()) == [n for n in range(count) if n % 3 or not filtered]
    for name, column in columns.items():
        assert same_bits(torch.cat([batch[name] for batch in kept]), column[ids])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("rows", [4096, 32768])
def test_keeping_a_column_keeps_no_other_nor_many_batches(rows):
    class Wide(Arrays):
        rowwise = True

        def count(self, file):
            return 40 * rows

        def load(self, refs, memory):
            columns = memory.empties(20, [len(refs)], np.int64)
            for column in columns:
                column[:] = refs.record
            return {f"c{number}": column for number, column in enumerate(columns)}

    data = tb.Dataset(Wide(**{f"c{number}": np.arange(1) for number in range(20)})).batch(rows)
    for batch in tb.Loader(data, num_workers=2):
        assert bytes_behind(batch["c0"]) <= (1 if rows < 16384 else 8) * batch["c0"].nbytes


def bytes_behind(tensor):
    """The size of its segment, if it lies in one."""
    with open("/proc/self/maps") as maps:
        for line in (line for line in maps if "memfd:tfbridge" in line):
            start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < stop:
                return stop - start
    return tensor.nbytes
