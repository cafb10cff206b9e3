import copy
import gc
import json
import multiprocessing
import os
import pickle
import weakref
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import Arrays, flat, loader, moving, numbered, read_as, read_two_passes, write_video

import tfbridge as tb
from tfbridge.runtime import ledger


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, [25, 15]).shuffle(seed=1).batch(4)


@pytest.fixture
def orders(data):
    found = [flat(read_as(data, epoch=epoch)) for epoch in range(8)]
    assert len(set(map(tuple, found))) == 8
    return found


@pytest.mark.parametrize(
    ("workers", "persistent", "start"),
    [
        (0, False, None),
        (2, False, "fork"),
        (2, True, "fork"),
        (2, False, "spawn"),
        (2, True, "forkserver"),
    ],
)
def test_each_pass_is_the_next_epoch(data, orders, workers, persistent, start):
    batches = loader(data, workers, persistent_workers=persistent, multiprocessing_context=start)
    assert [flat(batches), flat(batches)] == orders[:2]
    data.set_epoch(5)
    assert flat(batches) == orders[5]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_pass_that_workers_have_read_ahead_counts(data, orders, persistent):
    batches = loader(data, 3, persistent_workers=persistent)
    for epoch in range(3):
        assert flat([next(iter(batches))]) == orders[epoch][:4]
    assert flat(batches) == orders[3]


def test_one_seed_and_changing_workers_do_not_confuse_the_count(data, orders):
    for epoch, workers in enumerate([2, 2, 3, 0, 1, 3]):
        torch.manual_seed(0)
        assert flat(loader(data, workers)) == orders[epoch]


def test_an_iterator_that_is_never_read_does_not_count(data, orders):
    iter(data)
    assert flat(data) == orders[0]


def test_copies_count_alone(data, orders):
    assert flat(data) == orders[0]
    twins = [copy.copy(data), copy.deepcopy(data), pickle.loads(pickle.dumps(data))]
    for twin in twins:
        assert [flat(loader(twin, 2)), flat(twin)] == orders[1:3]
    assert flat(data) == orders[1]


ANEW = {
    "Loader": tb.Loader,
    "Loader with workers": lambda data: tb.Loader(data, num_workers=2),
    "derived": lambda data: data.map(dict),
    "derived, with workers": lambda data: loader(data.options(1), 2),
    "derived, spawned": lambda data: loader(data.options(1), 1, multiprocessing_context="spawn"),
    "prefetched": lambda data: tb.prefetch_to_device(data, "cpu"),
}


@pytest.mark.parametrize("name", ANEW)
def test_whatever_is_made_anew_for_each_epoch_gets_the_next(data, orders, name):
    early = tb.Loader(data)
    assert [flat(ANEW[name](data)) for _ in range(2)] == orders[:2]
    assert [flat(early), flat(data), flat(tb.Loader(data))] == [orders[0], orders[0], orders[2]]


def numbers(shard):
    return ({"id": shard.seed + number} for number in range(shard.index, 2, shard.count))


def noise():
    return tb.Dataset(Arrays(id=np.random.default_rng(0).random((2, 9, 9, 1), np.float32)))


RANDOM = {
    "random_map": lambda folder: noise().random_map(lambda one, rng: {"id": rng.random()}),
    "transform": lambda folder: noise().transform({"id": [tb.vision.RandomCrop((2, 2))]}),
    "filter": lambda folder: numbered(folder, [30]).shuffle().filter(bool),
    "mix": lambda folder: tb.mix([numbered(folder, [30]), numbered(folder, [30])]),
    "generator": lambda folder: tb.from_generator(numbers),
    "video": lambda folder: tb.VideoDataset(
        [write_video(folder / "a.mp4", moving(40, 16, 16))] * 4, frames=1
    ).map(lambda clip: {"id": clip["frame_indices"]}),
}


@pytest.mark.parametrize("name", RANDOM)
def test_every_random_stage_has_new_draws_under_a_new_loader(tmp_path, name):
    data = RANDOM[name](tmp_path)
    found = [flat(tb.Loader(data.batch(2))) for _ in range(3)]
    assert found == [flat(read_as(data.batch(2), epoch=epoch)) for epoch in range(3)]
    assert len({*map(tuple, found)}) == 3


def test_a_new_mix_has_its_inputs_next_epoch(data, orders):
    inner = tb.TFRecordDataset(data.files).shuffle(seed=1)
    assert [flat(tb.mix([inner])) for _ in range(3)] == orders[:3]


def test_stages_that_are_built_again_keep_their_seeded_order(data, orders):
    stored = tb.TFRecordDataset(data.files)
    assert [flat(tb.Loader(stored.shuffle(seed=1))) for _ in range(2)] == [orders[0]] * 2


def test_each_rank_and_world_size_has_its_own_count(data):
    for epoch in range(2):
        for rank, size in [(0, 2), (1, 2), (0, 1)]:
            found = flat(tb.Loader(data.shard(rank=rank, world_size=size)))
            assert found == flat(read_as(data, rank, size, epoch=epoch))


def test_a_new_loader_starts_after_every_epoch_of_a_repeat(data, orders):
    found = [flat(tb.Loader(one)) for one in (data.repeat(2), data, data.repeat(2), data)]
    assert found == [orders[0] + orders[1], orders[2], orders[4] + orders[5], orders[6]]


def test_choosing_one_epoch_for_validation_does_not_hold_training_back(data, orders):
    probe, loaded = data.options(1), tb.Loader(data)
    for epoch in range(3):
        assert flat(tb.Loader(data)) == orders[epoch]
        for fixed in (probe, loaded):
            fixed.set_epoch(0)
            assert flat(fixed) == orders[0]


def test_a_new_loader_follows_a_run_that_was_resumed(data, orders):
    first = tb.Loader(data)
    flat(first)
    state = first.state_dict()
    assert [flat(first) for _ in range(3)] == orders[1:4]
    second = tb.Loader(data)
    second.load_state_dict(state)
    assert [flat(second), flat(tb.Loader(data))] == orders[1:3]
    second.load_state_dict(state)
    assert flat(tb.Loader(data)) == orders[1]


@pytest.mark.parametrize("wrap", [lambda data: data, loader, *list(ANEW.values())[:2]])
def test_only_a_first_pass_that_is_dropped_after_one_item_is_a_peek(data, orders, wrap):
    batches = wrap(data)
    assert flat([next(iter(batches))]) == orders[0][:4]
    assert flat(batches) == orders[0]
    assert [flat([next(iter(batches))]) for _ in range(2)] == [orders[1][:4], orders[2][:4]]
    batches = wrap(data.options(1))
    assert flat(islice(batches, 2)) == orders[3][:8]
    assert flat(batches) == orders[4]


def test_a_peek_leaves_the_epoch_to_new_loaders_and_to_workers(data, orders):
    next(iter(tb.Loader(data)))
    next(iter(data))
    new = tb.Loader(data)
    assert [flat(loader(data, 2)), flat(loader(data, 2)), flat(new)] == [*orders[:2], orders[0]]


def test_passes_that_are_open_together_are_different_epochs(data, orders):
    batches = tb.Loader(data)
    assert [*map(flat, zip(*zip(batches, batches, strict=True), strict=True))] == orders[:2]


def test_set_epoch_reaches_loaders_and_later_derived_datasets(data, orders):
    batches = tb.Loader(data)
    flat(data.repeat(7))
    data.set_epoch(3)
    derived = data.options(1)
    assert [flat(batches), flat(batches), flat(derived)] == [orders[3], orders[4], orders[3]]
    assert flat(tb.Loader(data)) == orders[5]
    batches.set_epoch(1)
    assert flat(batches) == orders[1]


def test_each_pass_of_repeat_takes_the_next_epochs(data, orders):
    twice = data.repeat(2)
    assert [flat(twice), flat(twice)] == [orders[0] + orders[1], orders[2] + orders[3]]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_ranks_that_inherit_a_dataset_count_alone(data, orders, start):
    context = multiprocessing.get_context(start)
    results = context.Queue()
    ranks = [context.Process(target=read_two_passes, args=(data, results)) for _ in range(2)]
    for rank in ranks:
        rank.start()
    assert [results.get(timeout=100) for _ in ranks] == [orders[:2]] * 2
    for rank in ranks:
        rank.join()


def ledger_entries(shared):
    with shared.edit("any"):
        content = os.pread(shared._descriptor, os.fstat(shared._descriptor).st_size, 0)
    places = ledger._PLACE.iter_unpack(content[: ledger._BUCKETS * ledger._PLACE.size])
    return [json.loads(content[start : start + room] or "{}") for start, room in places]


def test_an_edit_reads_few_of_the_other_datasets_entries():
    others = [noise() for _ in range(2000)]
    for other in others:
        other.set_epoch(3)
    sizes = [*map(len, ledger_entries(ledger.Ledger.get()))]
    assert sum(sizes) >= 2000
    assert max(sizes) < 30


def test_dropped_datasets_leave_nothing_behind():
    shared = ledger.Ledger.get()
    before = set().union(*ledger_entries(shared))
    for _ in range(3):
        flat(noise().shuffle())
    for _ in range(3 * ledger._MOST_RETIRED):  # these never read the ledger
        noise()
    assert len(shared._retired) <= ledger._MOST_RETIRED + 2
    gc.collect()
    assert set().union(*ledger_entries(shared)) <= before


def test_set_epoch_keeps_none_of_its_callers_values_alive():
    batch = torch.zeros(1)
    watched = weakref.ref(batch)
    noise().set_epoch(1)
    del batch
    assert watched() is None
