import copy
import gc
import multiprocessing
import os
import pickle
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from helpers import loader
from torch.utils.data import DataLoader, IterableDataset, default_collate

import tfbridge as tb
from tfbridge.ipc import segments

pytestmark = pytest.mark.skipif(not segments.own_segments(), reason="needs Linux's /proc")

ROW = 1 << 17


@pytest.fixture
def rows(tmp_path):
    """Row i is full of i."""
    (tmp_path / "data").write_bytes(np.arange(200, dtype=np.uint8).repeat(ROW).tobytes())
    return tb.FixedLengthDataset(tmp_path / "data", {"x": tb.Raw("uint8", (ROW,))})


def segment_of(address):
    """Its inode, as the kernel lists it; None for other memory."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= address < stop and "memfd:tfbridge" in line:
                return int(line.split()[4])
    return None


def test_a_segment_is_lent_again_only_when_nobody_can_see_it():
    pool = segments.Segments()
    lent = pool.bytes(ROW)
    address, view = lent.ctypes.data, torch.from_numpy(lent[5:])
    del lent
    assert pool.bytes(ROW).ctypes.data != address, "the worker holds a view"
    ticket = pool.ticket(address, ROW)
    del view
    assert pool.bytes(ROW).ctypes.data != address, "it is on its way"
    received = ticket.redeem()[7:9]
    assert pool.bytes(ROW).ctypes.data != address, "the receiver holds a view"
    del received
    again = [pool.bytes(ROW), pool.bytes(ROW)]
    assert address in [one.ctypes.data for one in again]
    received = pool.ticket(address, ROW).redeem()
    del again
    fork = multiprocessing.get_context("fork")
    done = fork.Event()
    child = fork.Process(target=done.wait, daemon=True)
    child.start()
    inode = segment_of(address)
    del received
    later = [pool.bytes(ROW) for _ in range(3)]
    assert inode not in [segment_of(one.ctypes.data) for one in later], "a child holds a view"
    done.set()
    child.join()


def test_nothing_stays_mapped_after_the_workers_have_ended(rows):
    addresses = {batch["x"].data_ptr() for batch in loader(rows.batch(2), 2)}
    deadline = time.monotonic() + 60
    while any(map(segment_of, addresses)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_ticket_outlives_any_number_of_later_segments():
    pool = segments.Segments()
    first = pool.bytes(ROW)
    first[:] = 7
    ticket = pool.ticket(first.ctypes.data + 3, 4)
    del first
    for later in [pool.bytes(ROW) for _ in range(200)]:
        later[:8] = 0
    assert ticket.redeem().tolist() == [7] * 4


def test_threads_that_start_together_get_the_same_segments(monkeypatch):
    together, probe = threading.Barrier(2), segments._can_be_opened
    monkeypatch.setattr(segments, "_by_process", {})
    monkeypatch.setattr(segments, "_can_be_opened", lambda: [together.wait(), probe()][1])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: segments.own_segments(), range(2))
    assert first is second is segments.own_segments() is not None


def test_spares_of_many_sizes_do_not_pile_up():
    pool, before = segments.Segments(), psutil.Process().num_fds()
    for kilobytes in range(1000, 4000, 50):
        pool.bytes(kilobytes << 10)
    assert psutil.Process().num_fds() - before <= 4


def test_batches_are_loaded_straight_into_a_few_segments(rows):
    data = rows.batch(2).options(threads=1)
    data = data.map(lambda batch: {**batch, "loaded": segment_of(batch["x"].data_ptr())})
    seen = [(batch["loaded"], segment_of(batch["x"].data_ptr())) for batch in loader(data, 1)]
    assert all(loaded == received is not None for loaded, received in seen)
    assert len(set(seen)) < 12


def test_views_and_computed_tensors_arrive_whole_and_stay_so(rows):
    def derived(batch):
        x = batch["x"]
        made = {"tail": x[1:], "turned": x.T, "half": x.bfloat16(), "column": x.float()[:, ::2]}
        made |= {"planes": x.T.float(), "negated": torch.complex(x * 1.0, x * 2.0).conj().imag}
        return {**batch, **made}

    kept = [*islice(loader(rows.batch(2).map(derived), 2), 0, None, 9)]
    for step, batch in enumerate(kept):
        x = torch.arange(18 * step, 18 * step + 2, dtype=torch.uint8)[:, None].expand(2, ROW)
        torch.testing.assert_close(batch, derived({"x": x}), rtol=0, atol=0)
        assert all(segment_of(batch[name].data_ptr()) for name in ("half", "planes"))


def test_a_numpy_view_survives_its_tensor_being_passed_on(rows):
    batches = iter(loader(rows.skip(3).batch(1), 1))
    x = next(batches)["x"]
    view = x.numpy()
    x.share_memory_()
    del x
    assert len([None for _ in batches]) == 196
    assert (view == 3).all()


def test_every_batch_can_be_kept_under_few_descriptors(rows):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 60, limits[1]))
    try:
        kept = [batch["x"] for batch in loader(rows.batch(1), 1)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [(int(x.min()), int(x.max())) for x in kept] == [(row, row) for row in range(200)]
    assert all(segment_of(x.data_ptr()) for x in kept[-5:])


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("size", [3, ROW])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda x: x.bfloat16(), id="bfloat16"),
        pytest.param(lambda x: x.clone().as_subclass(Subclass), id="subclass"),
        pytest.param(lambda x: x.to_sparse(), id="sparse"),
        pytest.param(lambda x: (x * 1j).conj().requires_grad_(), id="conjugate"),
        pytest.param(lambda x: x.clone().expand(2, -1), id="expanded"),
    ],
)
def test_no_kind_of_tensor_holds_a_descriptor(rows, make, size):
    data, before = rows.take(30), psutil.Process().num_fds()
    data = data.map(lambda example: make(example["x"][:size]))
    kept = list(tb.Loader(data, num_workers=1))
    assert psutil.Process().num_fds() - before < 10
    torch.testing.assert_close(kept, list(data), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [3, ROW])
def test_changing_a_batch_does_not_reach_the_workers_constant(rows, dtype, size):
    constant = torch.ones(size, dtype=dtype)
    data = rows.take(20).map(lambda example: constant)
    assert [float(one.mul_(2)[0]) for one in tb.Loader(data, num_workers=1)] == [2] * 20


class Pickled(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return map(pickle.dumps, self.data)


def test_a_plain_pickle_made_in_a_worker_holds_its_values(rows):
    saved = list(loader(Pickled(rows.take(40).batch(1)), 1))
    assert [int(pickle.loads(one)["x"].max()) for one in saved] == list(range(40))


@pytest.mark.parametrize("collate", [default_collate, tb.collate])
def test_collating_in_a_worker_gives_what_it_gives_here(rows, collate):
    def varied(example):
        first = example["x"][0]
        inner = {"half": example["x"].bfloat16(), "pair": [first, first > 3]}
        return {**example, "inner": inner, "array": first.numpy(), "name": "a", "count": 1.5}

    data = rows.take(7).map(varied)
    examples = list(data)
    for step, batch in enumerate(DataLoader(data, batch_size=4, num_workers=1, collate_fn=collate)):
        expected = collate(examples[4 * step : 4 * step + 4])
        assert type(batch) is dict
        assert batch.pop("name") == expected.pop("name")
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
        assert segment_of(batch["x"].data_ptr())
    assert step == 1


class Beside(IterableDataset):
    """Reads a dataset, and sends tensors of its own."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        for example in self.data:
            own = torch.zeros(3)
            first = next(iter(self.data.map(lambda one: one["x"][0])))
            assert (f"{first:03d}", str(first)) == ("000", "tensor(0, dtype=torch.uint8)")
            facts = gc.get_freeze_count(), default_collate([own, own]).is_shared()
            yield example["x"][:3].clone(), example["x"], copy.deepcopy(example["x"]), facts


def test_other_tensors_in_a_dataloaders_worker_are_left_to_torch(rows):
    frozen = gc.get_freeze_count()
    ((own, ours, copied, facts),) = loader(Beside(rows.take(1)), 1)
    assert {type(own), type(ours), type(copied)} == {torch.Tensor}
    assert (own.is_shared(), ours.is_shared(), copied.is_shared()) == (True, False, True)
    assert facts == [frozen, True]
