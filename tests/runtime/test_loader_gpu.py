"""Datasets on their way to a real GPU."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from gpu import require_gpu, stall
from torch.utils.data import DataLoader

import tfbridge as tb
from benchmarks import soak
from tfbridge.columns.names import leaves
from tfbridge.columns.tree import replace_tensors
from tfbridge.compat import distributed
from tfbridge.device.transfer import Cuda, copy_stream
from tfbridge.loader.channel import Channel, Ticket
from tfbridge.runtime.peers import Peers

pytestmark = pytest.mark.gpu

RECORDS = 50
FEATURES = {
    "id": tb.Int(),
    "point": tb.Float((2,)),
    "tokens": tb.Int((None,)),
    "name": tb.Bytes(),
    "flags": tb.Raw("bool", (3,)),
    "half": tb.Raw("bfloat16", (2,)),
    "pixels": tb.Raw("uint8", (256, 256, 3)),
}


@pytest.fixture(autouse=True)
def gpu():
    return require_gpu()


@pytest.fixture
def records(tmp_path):
    path = tmp_path / "data.tfrecord"
    with tb.TFRecordWriter(path, features=FEATURES) as writer:
        for number in range(RECORDS):
            writer.write(
                {
                    "id": number,
                    "point": [number / 2, -1.0],
                    "tokens": list(range(number % 5)),
                    "name": b"record %d" % number,
                    "flags": np.arange(3) == number % 3,
                    "half": torch.tensor([number, 0.5], dtype=torch.bfloat16),
                    "pixels": np.full((256, 256, 3), number, np.uint8),
                }
            )
    return tb.TFRecordDataset(path, FEATURES).shuffle(seed=1)


def assert_moved(tensor, expected, device, name):
    assert (tensor.device, tensor.dtype) == (device, expected.dtype), name
    assert torch.equal(tensor.cpu(), expected), name


def assert_same(batches, expected_batches, device):
    assert expected_batches
    for batch, expected in zip(batches, expected_batches, strict=True):
        for (name, value), (_, wanted) in zip(leaves(batch), leaves(expected), strict=True):
            if isinstance(wanted, tb.Ragged):
                assert_moved(value.values, wanted.values, device, name)
                assert_moved(value.offsets, wanted.offsets, device, name)
            elif isinstance(wanted, torch.Tensor):
                assert_moved(value, wanted, device, name)
            else:
                assert value == wanted, name


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 8])
def test_every_kind_of_field_arrives_as_on_the_cpu(gpu, records, batch_size, num_workers):
    data = records.batch(batch_size) if batch_size else records
    on_cpu, on_gpu = tb.Loader(data), tb.Loader(data, device="cuda", num_workers=num_workers)
    for _ in range(2):
        assert_same(list(on_gpu), list(on_cpu), gpu)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("source", soak.SOURCES)
def test_every_source_arrives_as_on_the_cpu(gpu, tmp_path, source, num_workers):
    data = soak.SOURCES[source](tmp_path).shuffle(seed=1).batch(8)
    expected = list(tb.Loader(data, num_workers=num_workers))
    assert_same(list(tb.Loader(data, device=gpu, num_workers=num_workers)), expected, gpu)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_memory_is_not_filled_again_while_its_copy_waits(gpu, records, num_workers):
    data = records.repeat(2).batch(4).options(threads=2)
    batches = []
    for batch in tb.Loader(data, device=gpu, num_workers=num_workers):
        stall(copy_stream(gpu))
        batches.append(batch)
    assert_same(batches, list(tb.Loader(data)), gpu)


def test_large_fields_are_loaded_straight_into_pinned_memory(gpu, records, monkeypatch):
    copied, pinned_copy = [], Cuda.pinned_copy

    def noting(self, tensor):
        copied.append(tensor.nbytes)
        return pinned_copy(self, tensor)

    monkeypatch.setattr(Cuda, "pinned_copy", noting)
    flipped = records.transform({"pixels": [tb.vision.Flip()]})
    for data in (records, flipped):
        assert sum(len(batch["id"]) for batch in tb.Loader(data.batch(8), device=gpu)) == RECORDS
    assert max(copied, default=0) < 1000


def test_state_describes_the_last_batch_received(gpu, records):
    data = records.batch(4)
    with tb.Loader(data, device=gpu, prefetch=4) as first:
        before = list(itertools.islice(first, 3))
        second = tb.Loader(data, device=gpu)
        second.load_state_dict(first.state_dict())
    assert_same(before + list(second), list(tb.Loader(data)), gpu)


def test_pinned_and_device_memory_stay_flat_over_many_epochs(gpu, records):
    loader = tb.Loader(records.batch(10).options(threads=2), device=gpu)

    def reserved_after(epochs):
        for _ in range(epochs):
            assert sum(int(batch["id"].sum()) for batch in loader) == sum(range(RECORDS))
        pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
        return np.array([pinned, torch.cuda.memory_reserved()])

    early, late = reserved_after(4), reserved_after(100)
    # An epoch is 10 MB, and the device's allocator reserves 20 MB at a time.
    assert early.min() > 0
    assert (late - early).max() <= 21 << 20


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_dataloader_can_pin_every_field(gpu, records, num_workers):
    data = records.batch(8)
    expected = list(tb.Loader(data))
    batches = list(DataLoader(data, batch_size=None, num_workers=num_workers, pin_memory=True))
    pinned = []
    replace_tensors(lambda tensor: pinned.append(tensor.is_pinned()), batches)
    assert pinned == [True] * 7 * len(expected)
    assert_same(list(tb.prefetch_to_device(batches, gpu)), expected, gpu)


def test_ranks_can_vote_beside_nccl_without_the_gpu(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        peers = Peers(dist.group.WORLD, distributed.store_of(dist.group.WORLD))
        before = distributed.collectives_entered(dist.group.WORLD)
        channel = Channel(peers, Ticket(peers, "test").wait(bool), tuple)
        assert channel.tell([[3, 4]]) == [[3, 4]]
        assert distributed.collectives_entered(dist.group.WORLD) == before
    finally:
        dist.destroy_process_group()
