"""Device prefetch without a GPU: traversal on `meta`, and the CUDA path against a fake."""

import gc
import itertools
import signal
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict, UserDict, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import fake_cuda
import helpers
import pytest
import torch
from fake_cuda import FakeCuda, Race, Stream
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tfbridge as tb
from tfbridge import prefetch_to_device
from tfbridge.device import transfer as device_module
from tfbridge.device.transfer import Cuda, DeviceIterator, resolve_device
from tfbridge.ragged import Ragged

PATIENCE = 60  # seconds; only a failing test waits this long


class Pair(NamedTuple):
    batch: Any
    note: Any


@dataclass(frozen=True, slots=True)
class Sample:
    image: torch.Tensor
    name: str
    doubled: torch.Tensor = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "doubled", self.image * 2)


class Source:
    """Counts up for ever, and says when it is asked for each batch."""

    def __init__(self, stall_at=None):
        self.reads = self.closes = 0
        self.asked_for = [threading.Event() for _ in range(20)]
        self.stall_at, self.resume = stall_at, threading.Event()

    def __iter__(self):
        return self

    def __next__(self):
        number, self.reads = self.reads, self.reads + 1
        self.asked_for[number].set()
        if number == self.stall_at:
            assert self.resume.wait(PATIENCE)
        return torch.tensor([number])

    def close(self):
        self.closes += 1


def numbered(count):
    return [torch.tensor([number]) for number in range(count)]


def jagged(offsets):
    return torch.nested.nested_tensor_from_jagged(torch.arange(6.0).reshape(3, 2), offsets)


def staging_threads():
    return [thread for thread in threading.enumerate() if thread.name == "tfbridge-device"]


def moved(batch, device="meta"):
    (result,) = prefetch_to_device([batch], device)
    return result


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not staging_threads()


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda().install(monkeypatch)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, cuda):
    return request.param


class TestArguments:
    def test_cuda_without_a_gpu_says_what_to_do(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        with pytest.raises(RuntimeError, match=r"'cuda' is not available.*device='cpu'"):
            prefetch_to_device([], "cuda")

    @pytest.mark.parametrize(("given", "index"), [("cuda", 1), ("cuda:0", 0), (0, 0)])
    def test_cuda_gets_an_index(self, cuda, given, index):
        assert resolve_device(given) == torch.device("cuda", index)

    def test_a_missing_gpu_is_refused(self, cuda):
        with pytest.raises(ValueError, match="the last GPU is 'cuda:1'"):
            resolve_device("cuda:2")

    def test_a_missing_backend_is_refused(self):
        with pytest.raises(RuntimeError, match="'ipu' is not available"):
            resolve_device("ipu")

    @pytest.mark.parametrize(
        ("given", "error"),
        [("gpu", ValueError), (-1, ValueError), (None, TypeError), (True, TypeError)],
    )
    def test_a_bad_device_is_shown(self, given, error):
        with pytest.raises(error, match=f"device must be .* not {given!r}"):
            prefetch_to_device([], given)

    @pytest.mark.parametrize(("given", "error"), [(0, ValueError), (1.5, TypeError)])
    def test_a_bad_prefetch_is_shown(self, given, error):
        with pytest.raises(error, match=f"prefetch must be .* not {given}"):
            prefetch_to_device([], "cpu", given)


class TestNestedBatches:
    def test_containers_keep_their_types(self):
        one = torch.ones(2)
        batch = moved(Pair({"list": ["a", one], "tuple": (one, 3), "data": Sample(one, "b")}, 7))
        assert type(batch) is Pair and batch.note == 7
        as_list, as_tuple, sample = batch.batch.values()
        assert type(as_list) is list and as_list[0] == "a" and as_list[1].is_meta
        assert type(as_tuple) is tuple and as_tuple[0].is_meta and as_tuple[1] == 3
        assert sample.image.is_meta and sample.doubled.is_meta and sample.name == "b"

    @pytest.mark.parametrize(
        "make", [dict, OrderedDict, UserDict, MappingProxyType, lambda x: defaultdict(list, x)]
    )
    def test_a_mapping_is_copied_and_not_modified(self, make):
        original = make({"x": torch.ones(2)})
        batch = moved(original)
        assert type(batch) is type(original)
        assert batch["x"].is_meta and original["x"].is_cpu

    @pytest.mark.parametrize(
        "plain", [b"a", "a", [b"a"] * 1000, [["a"], ["b"]], {"at": (1, 2)}, torch.Size([2]), Sample]
    )
    def test_what_holds_no_tensor_is_not_copied(self, plain):
        assert moved([torch.ones(1), plain])[1] is plain

    def test_ragged_moves_at_every_level(self):
        batch = moved(Ragged(Ragged(torch.ones(3), torch.tensor([0, 1, 3])), torch.tensor([0, 2])))
        assert batch.offsets.is_meta and batch.values.offsets.is_meta
        assert batch.values.values.is_meta

    def test_jagged_tensors_that_shared_offsets_can_still_be_added(self):
        offsets = torch.tensor([0, 1, 3])
        one, other = moved([jagged(offsets), jagged(offsets)])
        assert (one + other).is_meta and one.offsets().is_meta

    def test_a_jagged_tensor_keeps_its_ragged_axis_and_known_lengths(self):
        rows = [torch.ones(1, 4, 8), torch.ones(3, 4, 8)]
        batch = moved(torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2))
        assert batch.shape[1] == 4 and isinstance(batch.shape[2], torch.SymInt)
        if torch.__version__ >= "2.5":  # which first lets the lengths be passed on
            assert (batch._maybe_min_seqlen, batch._maybe_max_seqlen) == (1, 3)

    def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(self):
        batch = moved(pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False))
        assert batch.data.is_meta and batch.sorted_indices.is_meta and batch.batch_sizes.is_cpu

    def test_the_cpu_copies_nothing(self):
        batch = {"x": torch.ones(2), "jagged": jagged(torch.tensor([0, 3]))}
        assert moved(batch, "cpu") is batch


class TestPasses:
    def test_a_list_can_be_read_twice_and_has_its_length(self, device):
        batches = prefetch_to_device(range(7), device)
        assert list(batches) == list(batches) == list(range(7))
        assert len(batches) == 7

    def test_a_generator_has_no_length(self, device):
        batches = prefetch_to_device((number for number in range(3)), device)
        with pytest.raises(TypeError):
            len(batches)
        assert batches and list(batches) == [0, 1, 2]

    def test_an_empty_source_yields_nothing(self, device):
        assert list(prefetch_to_device([], device)) == []

    @pytest.mark.parametrize("error", [OSError("unreadable"), SystemExit(3)])
    def test_an_error_follows_the_batches_before_it(self, device, error):
        def source():
            yield 1
            raise error

        batches = DeviceIterator(source(), device, prefetch=4)
        assert next(batches) == 1
        with pytest.raises(type(error)) as raised:
            next(batches)
        assert raised.value is error
        assert list(batches) == []

    def test_nothing_is_read_before_the_first_batch_is_asked_for(self, device):
        source = Source()
        DeviceIterator(source, device).close()
        assert (source.reads, source.closes) == (0, 1)

    def test_closing_twice_closes_the_source_once_and_ends_the_pass(self, device):
        source = Source()
        batches = DeviceIterator(source, device)
        next(batches)
        batches.close()
        batches.close()
        assert source.closes == 1 and list(batches) == []

    def test_leaving_a_loop_closes_the_source(self, device):
        source = Source()
        for _ in prefetch_to_device(source, device):
            break
        assert source.closes == 1

    def test_collecting_a_cycle_closes_the_source(self, device):
        source = Source()
        cycle = [DeviceIterator(source, device)]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        gc.collect()
        assert source.closes == 1

    def test_closing_lets_go_of_the_source(self, device):
        source = Source()
        batches, alive = DeviceIterator(source, device), weakref.ref(source)
        del source
        next(batches)
        batches.close()
        assert alive() is None

    def test_a_new_pass_over_persistent_workers_ends_the_earlier_one(self, cuda):
        loader = DataLoader(range(6), batch_size=None, num_workers=1, persistent_workers=True)
        batches = prefetch_to_device(loader, "cuda")
        earlier = iter(batches)
        next(earlier)
        assert list(batches) == list(range(6))
        assert list(earlier) == []


class Counting:
    """A loader whose state is a list that it changes in place."""

    def __init__(self):
        self.place, self.read_all = [0], threading.Event()

    def __iter__(self):
        while self.place[0] < 4:
            self.place[0] += 1
            yield self.place[0]
        self.place[0] = 0
        self.read_all.set()

    def state_dict(self):
        return {"place": self.place, "generator": torch.zeros(1)}

    def load_state_dict(self, state):
        self.place = state["place"]


def as_ids(batch):
    return batch["id"].tolist()


class TestWhatWasReadAhead:
    def test_a_second_loop_over_an_iterator_goes_on_from_the_first(self, device):
        batches = prefetch_to_device((number for number in range(9)), device, prefetch=3)
        assert [list(itertools.islice(batches, 4)), list(batches)] == [
            [0, 1, 2, 3],
            [4, 5, 6, 7, 8],
        ]

    @pytest.mark.parametrize("wrap", [lambda items: DataLoader(items, None), list, itertools.cycle])
    def test_wrapping_an_iterator_again_is_refused_if_batches_were_dropped(self, cuda, wrap):
        source = iter(wrap(range(9)))
        next(iter(prefetch_to_device(source, "cuda")))
        with pytest.raises(tb.Error, match="loop over its result again"):
            prefetch_to_device(source, "cuda")

    def test_the_state_is_that_of_the_last_batch_delivered(self, cuda):
        loader = Counting()
        batches = prefetch_to_device(loader, "cuda", prefetch=5)
        assert list(itertools.islice(kept := iter(batches), 2)) == [1, 2]
        assert loader.read_all.wait(PATIENCE)
        state = batches.state_dict()
        assert (state["place"], cuda.called("start_copy")) == ([2], [])
        with pytest.raises(tb.Error, match="on what prefetch_to_device returned"):
            loader.state_dict()
        batches.load_state_dict(state)
        assert (list(kept), list(batches)) == ([], [3, 4])
        assert loader.state_dict()["place"] == batches.state_dict()["place"] == [0]

    @pytest.mark.parametrize(
        "wrap",
        [
            tb.Loader,
            iter,
            lambda data: data,
            lambda data: StatefulDataLoader(data, None),
            lambda data: StatefulDataLoader(data, None, num_workers=2),
        ],
    )
    def test_a_checkpoint_resumes_with_the_next_batch(self, device, tmp_path, wrap):
        data = helpers.numbered(tmp_path, [20]).batch(2).map(as_ids)
        first, second = (prefetch_to_device(wrap(data), device, prefetch=4) for _ in range(2))
        seen = list(itertools.islice(first, 3))
        second.load_state_dict(first.state_dict())
        assert seen + list(second) == list(data)

    def test_a_wrapped_loaders_own_state_is_right_or_refused(self, cuda, tmp_path):
        loader = tb.Loader(helpers.numbered(tmp_path, [20]).batch(2).map(as_ids))
        list(itertools.islice(prefetch_to_device(loader, "cuda", prefetch=4), 3))
        loader.load_state_dict(loader.state_dict())
        assert next(iter(loader)) == [6, 7]
        list(itertools.islice(prefetch_to_device((batch for batch in loader), "cuda"), 3))
        with pytest.raises(tb.Error, match="the loader itself"):
            loader.state_dict()


class TestStagingThread:
    @pytest.mark.parametrize("prefetch", [1, 3])
    def test_it_reads_ahead_by_prefetch_and_no_further(self, cuda, prefetch):
        source = Source()
        batches = DeviceIterator(source, "cuda", prefetch)
        next(batches)
        assert source.asked_for[prefetch].wait(PATIENCE)
        batches.close()
        assert source.reads == 1 + prefetch

    def test_a_stalled_source_does_not_hold_back_staged_batches(self, cuda):
        source = Source(stall_at=2)
        batches = DeviceIterator(source, "cuda")
        first = next(batches)
        assert source.asked_for[2].wait(PATIENCE)
        assert [cuda.read(first), cuda.read(next(batches))] == [[0], [1]]
        source.resume.set()
        assert cuda.read(next(batches)) == [2]

    def test_a_failure_to_pin_reaches_the_consumer(self, cuda):
        def exhausted(tensor):
            raise MemoryError("no pinned memory")

        cuda.pinned_copy = exhausted
        with pytest.raises(MemoryError, match="no pinned memory"):
            moved(torch.ones(1), "cuda")

    def test_closing_releases_the_staged_batches(self, cuda):
        staged = weakref.WeakSet()

        def watched():
            while True:
                staged.add(batch := Stream("any object"))
                yield batch

        batches = DeviceIterator(watched(), "cuda", prefetch=3)
        next(batches)
        batches.close()
        assert not staged

    def test_ctrl_c_while_waiting_closes_the_source(self, cuda):
        interrupted, closed = threading.Event(), threading.Event()

        def interrupt(*_):
            if not interrupted.is_set():
                interrupted.set()
                raise KeyboardInterrupt

        def source():
            try:
                yield 0
                # A signal that lands just before the consumer blocks does not wake it.
                while not interrupted.wait(0.01):
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                yield 1
            finally:
                closed.set()

        batches = DeviceIterator(source(), "cuda", prefetch=1)
        previous = signal.signal(signal.SIGINT, interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                list(batches)
        finally:
            signal.signal(signal.SIGINT, previous)
        assert closed.is_set()

    def test_a_hung_source_is_reported_and_closed_when_it_returns(self, cuda, monkeypatch):
        monkeypatch.setattr(device_module, "_SHUTDOWN_SECONDS", 0)
        source = Source(stall_at=1)
        batches = DeviceIterator(source, "cuda")
        next(batches)
        assert source.asked_for[1].wait(PATIENCE)
        (thread,) = staging_threads()
        with pytest.warns(RuntimeWarning, match="did not return"):
            batches.close()
        source.resume.set()
        thread.join(PATIENCE)
        assert source.closes == 1

    def test_the_staging_thread_may_drop_the_last_reference(self, cuda):
        holder, may_drop, closed = [], threading.Event(), threading.Event()

        def source():
            try:
                yield 0
                assert may_drop.wait(PATIENCE)
                holder.clear()
                yield from itertools.count(1)
            finally:
                closed.set()

        holder.append(DeviceIterator(source(), "cuda"))
        next(holder[0])
        (thread,) = staging_threads()
        may_drop.set()
        thread.join(PATIENCE)
        assert closed.is_set()

    def test_exiting_in_the_middle_of_a_pass_closes_the_source(self):
        script = """
import itertools, pytest
from fake_cuda import FakeCuda
from tfbridge.device.transfer import DeviceIterator

def source():
    try:
        yield from itertools.count()
    finally:
        print("closed")

FakeCuda().install(pytest.MonkeyPatch())
batches = DeviceIterator(source(), "cuda")
next(batches)
"""
        tests = str(Path(fake_cuda.__file__).parent)
        command = [sys.executable, "-c", f"import sys; sys.path.append({tests!r})\n{script}"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (result.returncode, result.stdout) == (0, "closed\n"), result.stderr


class TestCallOrder:
    def test_copies_are_staged_on_a_thread_and_awaited_by_the_consumer(self, cuda):
        moved({"a": torch.ones(2), "b": torch.ones(3)}, "cuda")
        here = threading.current_thread()
        assert [(call.name, call.stream.name, call.thread is here) for call in cuda.calls] == [
            ("select_device", "default", False),
            ("ignore_other_captures", "default", False),
            ("pinned_copy", "copy", False),
            ("start_copy", "copy", False),
            ("pinned_copy", "copy", False),
            ("start_copy", "copy", False),
            ("record_event", "copy", False),
            ("stream_wait", "default", True),
            ("record_stream", "default", True),
            ("record_stream", "default", True),
        ]

    def test_each_batch_waits_for_its_own_copies_and_no_later_ones(self, cuda):
        for number, batch in enumerate(prefetch_to_device(numbered(5), "cuda", prefetch=3)):
            assert cuda.read(batch) == [number]
            assert len(cuda.default_stream.copies) == number + 1
        assert len(cuda.called("record_event")) == 5

    def test_the_stream_that_is_current_at_hand_over_waits(self, cuda):
        batches = iter(prefetch_to_device(numbered(2), "cuda"))
        for number in range(2):
            with cuda.on(Stream(f"consumer {number}")):
                assert cuda.read(next(batches)) == [number]
        assert not cuda.default_stream.copies

    def test_every_part_of_a_nested_batch_is_safe_to_read(self, cuda):
        ragged = Ragged(torch.tensor([4, 5, 6]), torch.tensor([0, 1, 3]))
        batch = Pair([ragged, jagged(torch.tensor([0, 2, 3]))], Sample(torch.ones(1), "a"))
        (ragged, nested), sample = moved(batch, "cuda")
        assert [cuda.read(ragged.values), cuda.read(ragged.offsets)] == [[4, 5, 6], [0, 1, 3]]
        assert cuda.read(nested.values()) == [[0, 1], [2, 3], [4, 5]]
        assert cuda.read(nested.offsets()) == [0, 2, 3]
        assert cuda.read(sample.doubled) == [2]

    def test_only_pageable_or_strided_tensors_are_pinned(self, cuda):
        pinned = cuda.pin(torch.arange(6))
        batch = moved([pinned[2:4], pinned[::2], torch.tensor([9])], "cuda")
        assert [cuda.read(tensor) for tensor in batch] == [[2, 3], [0, 2, 4], [9]]
        assert [call.subject.tolist() for call in cuda.called("pinned_copy")] == [[0, 2, 4], [9]]

    def test_a_tensor_that_appears_twice_is_copied_once(self, cuda):
        one, other = moved([torch.ones(2)] * 2, "cuda")
        assert one is other and len(cuda.called("start_copy")) == 1

    def test_gpu_work_of_the_source_is_awaited_too(self, cuda):
        def source():
            yield cuda.start_copy(cuda.pin(torch.tensor([7])))

        with cuda.on(producer := Stream("producer")):
            batches = DeviceIterator(source(), "cuda")
        assert [cuda.read(batch) for batch in batches] == [[7]]
        assert [call.stream for call in cuda.called("start_copy")] == [producer]

    def test_a_sparse_tensor_takes_a_blocking_copy_off_the_copy_stream(self, cuda):
        batch = moved(torch.eye(2).to_sparse(), "cuda")
        assert torch.equal(batch.to_dense(), torch.eye(2))
        assert [call.stream for call in cuda.called("blocking_copy")] == [cuda.default_stream]

    def test_all_passes_share_one_copy_stream_for_each_device(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: Stream(priority))
        device_module.copy_stream.cache_clear()
        try:
            streams = [Cuda(torch.device("cuda", index)).copy_stream for index in (0, 0, 1)]
        finally:
            device_module.copy_stream.cache_clear()
        assert streams[0] is streams[1] is not streams[2]
        assert streams[0].name < 0  # so it is never the stream on which torch captures a graph

    def test_the_fake_has_every_call_of_the_real_thing(self):
        assert set(dir(Cuda)) - set(dir(FakeCuda)) == set()


def refilling(buffer, count=4):
    for number in range(count):
        yield buffer.fill_(number)


def read_after_staging_all(cuda, source):
    return [cuda.read(batch) for batch in list(prefetch_to_device(source, "cuda"))]


@pytest.mark.parametrize("pinned", [False, True])
def test_a_source_may_refill_its_buffer(cuda, pinned):
    buffer = cuda.pin(torch.zeros(1)) if pinned else torch.zeros(1)
    assert read_after_staging_all(cuda, refilling(buffer)) == [[0], [1], [2], [3]]


class TestTheFakeCatchesBrokenPrefetchers:
    """Each test runs the real prefetcher with one safeguard taken out."""

    def test_a_missing_wait(self, cuda):
        cuda.stream_wait = lambda stream, event: None
        with pytest.raises(Race, match="without waiting"):
            read_after_staging_all(cuda, numbered(4))

    def test_an_event_recorded_on_the_wrong_stream(self, cuda):
        cuda.record_event = lambda stream: FakeCuda.record_event(cuda, cuda.default_stream)
        with pytest.raises(Race, match="without waiting"):
            read_after_staging_all(cuda, numbered(4))

    def test_a_missing_record_stream(self, cuda):
        cuda.record_stream = lambda tensor, stream: None
        with pytest.raises(Race, match="allocator was not told"):
            read_after_staging_all(cuda, numbered(4))

    def test_one_staging_buffer_for_all_batches(self, cuda):
        cuda.pinned_copy = cuda.pin(torch.zeros(1, dtype=torch.int64)).copy_
        with pytest.raises(Race, match="overwritten"):
            read_after_staging_all(cuda, numbered(4))

    def test_reading_the_source_while_its_buffer_is_being_copied(self, cuda):
        cuda.host_wait = lambda event: None
        with pytest.raises(Race, match="overwritten"):
            read_after_staging_all(cuda, refilling(cuda.pin(torch.zeros(1))))
