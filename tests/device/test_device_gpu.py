"""`prefetch_to_device` on a real GPU."""

import threading
import time

import pytest
import torch
from gpu import require_gpu, stall
from helpers import numbered

import tfbridge as tb
from tfbridge.device.transfer import copy_stream

pytestmark = pytest.mark.gpu

ELEMENTS = 4 << 20  # large enough for the allocator to reserve each batch separately
BATCH_BYTES = 4 * ELEMENTS


@pytest.fixture(autouse=True)
def gpu():
    return require_gpu()


def filled(count, value=1):
    for number in range(value, value + count):
        yield torch.full((ELEMENTS,), number, dtype=torch.int32)


def refilled(count, pinned):
    buffer = torch.empty(ELEMENTS, dtype=torch.int32, pin_memory=pinned)
    for number in range(1, count + 1):
        yield buffer.fill_(number)


def extremes(batch):
    """Queue a read of the whole batch, without making the host wait for it."""
    return torch.stack([batch.min(), batch.max()])


def assert_counts_up(results, count):
    assert [result.tolist() for result in results] == [[n, n] for n in range(1, count + 1)]


def warm_up(gpu):
    """First allocations and kernel loads can wait for the whole device, and so hide a race."""
    stall(copy_stream(gpu))
    for batch in list(tb.prefetch_to_device(filled(8, value=-100), gpu)):
        extremes(batch)
    torch.cuda.synchronize()


def test_reserved_memory_stays_flat_over_many_short_epochs(gpu):
    batches = tb.prefetch_to_device(list(filled(3)), gpu)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(32):
        assert_counts_up([extremes(batch) for batch in batches], 3)
        torch.cuda.synchronize()
    # One epoch needs three batches at most. A stream for each epoch would strand 32 or more.
    assert torch.cuda.memory_reserved() - before <= 6 * BATCH_BYTES


def test_closing_early_frees_the_staged_batches(gpu):
    before = torch.cuda.memory_allocated()
    batches = iter(tb.prefetch_to_device(filled(8), gpu, prefetch=4))
    next(batches)
    batches.close()
    torch.cuda.synchronize()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("own_stream", [False, True])
def test_batches_stay_intact_under_a_slow_consumer(gpu, own_stream):
    consumer = torch.cuda.Stream() if own_stream else torch.cuda.current_stream()
    results = []
    with torch.cuda.stream(consumer):
        warm_up(gpu)
        # Each batch is dropped long before its read runs, which invites reuse of its memory.
        for batch in tb.prefetch_to_device(filled(12), gpu):
            stall(consumer)
            results.append(extremes(batch))
        assert_counts_up(results, 12)


def test_an_empty_loader_yields_nothing(gpu):
    assert list(tb.prefetch_to_device([], gpu)) == []


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(lambda: filled(4), id="fresh pageable"),
        pytest.param(lambda: (batch.pin_memory() for batch in filled(4)), id="fresh pinned"),
        pytest.param(lambda: refilled(4, pinned=False), id="refilled pageable"),
        pytest.param(lambda: refilled(4, pinned=True), id="refilled pinned"),
    ],
)
def test_batches_arrive_unchanged_when_the_copy_stream_stalls(gpu, source):
    def stalling():
        for batch in source():
            stall(copy_stream(gpu))
            yield batch

    warm_up(gpu)
    assert_counts_up([extremes(batch) for batch in tb.prefetch_to_device(stalling(), gpu)], 4)


def test_an_error_follows_the_batch_before_it(gpu):
    def failing():
        yield from filled(1)
        raise OSError("the second batch is unreadable")

    batches = iter(tb.prefetch_to_device(failing(), gpu))
    assert_counts_up([extremes(next(batches))], 1)
    with pytest.raises(OSError, match="second batch"):
        next(batches)


def test_batches_made_on_the_gpu_are_finished_before_they_are_read(gpu):
    def on_gpu():
        for number in range(1, 4):
            stall(torch.cuda.current_stream())
            yield torch.full((ELEMENTS,), number, dtype=torch.int32, device=gpu)

    warm_up(gpu)
    batches = iter(tb.prefetch_to_device(on_gpu(), gpu))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_counts_up([extremes(batch) for batch in batches], 3)


def test_every_kind_of_tensor_arrives(gpu):
    pinned = torch.arange(24.0).pin_memory()
    dense = {
        "pinned view": pinned[4:8],
        "pinned with gaps": pinned[::3],
        "expanded": torch.arange(3).expand(2, 3),
        "channels last": torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last),
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 3),
    }
    rows = tb.Ragged(torch.arange(5.0), torch.tensor([0, 2, 2, 5]))
    others = {"ragged": rows, "jagged": rows.nested(), "sparse": torch.eye(3).to_sparse()}
    (batch,) = tb.prefetch_to_device([{**dense, **others, "names": [b"a", b"b"]}], gpu)

    assert {batch[name].device for name in [*dense, *others]} == {gpu}
    for name, expected in dense.items():
        assert torch.equal(batch[name].cpu(), expected), name
    assert batch["channels last"].is_contiguous(memory_format=torch.channels_last)
    assert batch["ragged"].offsets.device == gpu
    assert batch["ragged"].tolist() == rows.tolist()
    assert batch["jagged"].values().tolist() == rows.values.tolist()
    assert batch["jagged"].offsets().tolist() == rows.offsets.tolist()
    assert torch.equal(batch["sparse"].to_dense().cpu(), torch.eye(3))
    assert batch["names"] == [b"a", b"b"]


def test_a_gpu_other_than_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    other = torch.device("cuda", (gpu.index + 1) % torch.cuda.device_count())
    batches = list(tb.prefetch_to_device(filled(3), other))
    assert {batch.device for batch in batches} == {other}
    assert_counts_up([extremes(batch) for batch in batches], 3)
    assert torch.cuda.current_device() == gpu.index


def test_a_graph_can_be_captured_while_batches_are_loaded_and_pinned(gpu, tmp_path):
    released = threading.Event()

    def growing(batch):  # so that each needs new pinned memory
        assert released.wait(60) if batch["id"][0] else True
        return {"x": torch.ones((1 + int(batch["id"][0])) << 20)}

    data = numbered(tmp_path, [8]).batch(1).map(growing)
    batches = iter(tb.Loader(data, device=gpu, prefetch=4))
    first, graph = next(batches)["x"], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        released.set()
        time.sleep(1)
        doubled = first * 2
    graph.replay()
    assert doubled.mean().item() == 2
    assert [len(batch["x"]) >> 20 for batch in batches] == list(range(2, 9))
