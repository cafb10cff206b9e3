import copy
import multiprocessing
import pickle

import pytest
import torch
from helpers import flat, loader, numbered, read_as, read_two_passes

import tfbridge as tb
from tfbridge.runtime import epochs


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
def test_a_pass_left_early_counts(data, orders, persistent):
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


def test_copies_loaders_and_derived_datasets_count_alone(data, orders):
    assert flat(data) == orders[0]
    twins = [copy.copy(data), copy.deepcopy(data), pickle.loads(pickle.dumps(data))]
    for twin in twins:
        assert [flat(loader(twin, 2)), flat(twin)] == orders[1:3]
    for fresh in (data.options(threads=1), tb.Loader(data), tb.Loader(data, num_workers=2)):
        assert [flat(fresh), flat(fresh)] == orders[:2]
    assert flat(data) == orders[1]


def test_set_epoch_reaches_loaders_and_later_derived_datasets(data, orders):
    batches = tb.Loader(data)
    data.set_epoch(3)
    assert [flat(batches), flat(batches), flat(data.options(1))] == [
        orders[3],
        orders[4],
        orders[3],
    ]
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


def test_dropped_datasets_leave_nothing_behind():
    ledger = epochs._Ledger.get()
    with ledger.edit() as entries:
        before = set(entries)
    for _ in range(3):
        epochs.Epochs().begin()
    for _ in range(3 * epochs._MOST_RETIRED):  # as under a Loader, these never read the ledger
        epochs.Epochs()
    assert len(ledger._retired) <= epochs._MOST_RETIRED + 2
    with ledger.edit() as entries:
        assert set(entries) <= before
