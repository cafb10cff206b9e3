"""What a generator must do, and what it may."""

from collections import OrderedDict, UserDict, deque, namedtuple
from dataclasses import make_dataclass
from itertools import islice
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import chained, drain, flat, loader, numbered, read_as

import tfbridge as tb
from tfbridge.columns.copying import copied


def examples(start=0, step=1):
    return ({"id": np.int64(number)} for number in range(start, 12, step))


@pytest.mark.parametrize(
    "function",
    [
        lambda shard: examples(),
        lambda shard: examples(shard.epoch, shard.count),
        lambda shard: (str(shard), shard.seed, examples())[-1],
    ],
)
def test_a_generator_that_ignores_its_shard_is_refused_on_several_readers(function):
    data = tb.from_generator(function)
    assert flat(tb.Loader(data, num_workers=1)) == list(range(12))
    for read in (lambda: drain(loader(data, 2)), lambda: read_as(data, 0, 2)):
        with pytest.raises(tb.Error, match=r"islice\(examples, shard.index, None, shard.count\)"):
            read()


@pytest.mark.parametrize(
    "function",
    [
        lambda shard: islice(examples(), shard.index, None, shard.count),
        lambda shard: examples(*shard[:2]),
        lambda shard: examples(shard[0], shard[1]),
        lambda shard: (lambda index, count, epoch, seed: examples(index, count))(*shard),
        lambda shard: examples(shard._asdict()["index"], shard.count),
    ],
)
def test_the_shard_may_be_read_in_any_way(function):
    assert sorted(flat(read_as(tb.from_generator(function), workers=3))) == list(range(12))


@pytest.mark.parametrize("wrap", [iter, tb.Loader, lambda inner: loader(inner.options(1))])
def test_a_dataset_inside_a_generator_is_read_whole(tmp_path, monkeypatch, wrap):
    inner = numbered(tmp_path, [20]).shuffle()
    outer = tb.from_generator(lambda shard: islice(wrap(inner), shard.index, None, shard.count))
    monkeypatch.setenv("WORLD_SIZE", "2")
    epochs = [[], []]
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        batches = tb.Loader(outer.shard(even=False), num_workers=2)
        if rank == "0":
            next(iter(batches))
        for seen in epochs:
            seen.append(flat(batches))
    assert [sorted(chained(seen)) for seen in epochs] == [list(range(20))] * 2
    assert epochs[0] != epochs[1]


def test_a_generator_over_a_shuffled_dataset_resumes(tmp_path):
    def make():
        inner = numbered(tmp_path, [20]).shuffle()
        return tb.Loader(tb.from_generator(lambda shard: inner))

    first, second = make(), make()
    flat(first)
    seen = flat(islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert sorted(seen + flat(second)) == list(range(20))


def test_a_generator_that_ends_before_its_saved_place_is_an_error():
    first, shorter = (
        tb.Loader(tb.from_generator(lambda shard, step=step: examples(0, step))) for step in (1, 3)
    )
    flat(islice(first, 8))
    shorter.load_state_dict(first.state_dict())
    with pytest.raises(tb.Error, match="ended after 4 examples"):
        flat(shorter)


def test_a_queue_cannot_be_resumed_by_dropping_its_elements():
    first, second = (tb.queues.FIFOQueue(20).start(examples) for _ in range(2))
    saver, loader = tb.Loader(first.dataset()), tb.Loader(second.dataset())
    flat(islice(saver, 8))
    loader.load_state_dict(saver.state_dict())
    with pytest.raises(tb.Error, match="queue cannot be resumed"):
        flat(loader)
    assert flat(second) == list(range(12))


def test_a_dataset_inside_a_function_is_read_whole(tmp_path):
    inner = numbered(tmp_path, [5])
    outer = inner.take(2).flat_map(lambda _: inner)
    assert sorted(flat(tb.Loader(outer, num_workers=2))) == sorted([*range(5)] * 2)


Pair = namedtuple("Pair", ["id", "other"])
Record = make_dataclass("Record", ["id"])
CONTAINERS = {
    "dict": (lambda array: {"id": array}, lambda one: one["id"]),
    "OrderedDict": (lambda array: OrderedDict(id=array), lambda one: one["id"]),
    "UserDict": (lambda array: UserDict(id=array), lambda one: one["id"]),
    "proxy": (lambda array: MappingProxyType({"id": array}), lambda one: one["id"]),
    "namedtuple": (lambda array: Pair(array, 0), lambda one: one.id),
    "dataclass": (lambda array: [Record(array)], lambda one: one[0].id),
    "object": (lambda array: SimpleNamespace(id={0: array}), lambda one: one.id[0]),
    "deque": (lambda array: deque([array]), lambda one: one[0]),
    "Ragged": (lambda array: tb.Ragged(array, torch.tensor([0, 2])), lambda one: one.values),
    "memoryview": (lambda array: np.asarray(array).data, np.array),
}


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_generator_may_reuse_its_arrays(name, zeros):
    put, get = CONTAINERS[name]

    def reusing(shard):
        array = zeros(2)
        container = put(array)
        for number in range(4):
            array[:] = number
            yield container

    assert [get(one).tolist() for one in list(tb.from_generator(reusing))] == [
        [number] * 2 for number in range(4)
    ]


def test_copying_takes_a_view_without_its_storage_and_leaves_handles_alone(tmp_path):
    assert copied(Pair(torch.zeros(1000, 2)[3], 0)).id.untyped_storage().size() == 8
    with open(tmp_path / "log", "w") as file:
        assert copied({"log": file})["log"] is file
