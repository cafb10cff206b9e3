"""What every source must do."""

import pickle
import threading

import psutil
import pytest
import torch
from formats import FORMATS, IDS
from helpers import chained, flat, items, loader, plain, read_as
from torch.utils.data import ChainDataset

import tfbridge as tb


@pytest.fixture(params=FORMATS)
def data(request, tmp_path):
    return FORMATS[request.param](tmp_path, with_key=True)


def test_stored_order_length_and_keys(data):
    assert (items(data), len(data), len(data.batch(5))) == (IDS, 12, 3)
    assert len({item["key"] for item in data}) == 12


@pytest.mark.parametrize("buffer", [None, 4])
@pytest.mark.parametrize("by", ["auto", "files", "records"])
def test_each_record_once_in_equal_steps(data, by, buffer):
    chain = data.shard(by=by).shuffle(buffer).batch(2)
    shares = [read_as(chain, rank, 5, workers=2) for rank in range(5)]
    assert sorted(chained(map(flat, shares))) == IDS
    assert set(map(len, shares)) == {len(chain.shard(rank=0, world_size=5))}


def test_epochs_differ_and_repeat_themselves(data):
    chain = data.shuffle().batch(4)
    first, second = flat(chain), flat(chain)
    assert first != second
    chain.set_epoch(1)
    assert flat(chain) == second


def values(batches):
    rows = [
        {name: plain(column)[row] for name, column in batch.items()}
        for batch in batches
        for row in range(len(batch["id"]))
    ]
    return sorted(rows, key=lambda row: (row["key"], row["id"]))


def test_forked_workers_after_use_in_the_parent(data):
    in_progress = iter(data.repeat().batch(2))
    next(in_progress)
    alone, in_workers = data.batch(2), data.batch(2)  # both start at epoch 0
    assert values(alone) == values(loader(in_workers, 4, multiprocessing_context="fork"))


def test_spawned_workers_after_use_in_the_parent(tmp_path_factory):
    chains = [
        make(tmp_path_factory.mktemp("data"), with_key=True).batch(2) for make in FORMATS.values()
    ]
    expected = values(batch for chain in chains for batch in tb.Loader(chain))
    assert values(loader(ChainDataset(chains), 4, multiprocessing_context="spawn")) == expected


def test_pickling_in_the_middle_of_a_pass(data):
    in_progress = iter(data)
    assert torch.equal(next(in_progress)["id"], torch.tensor(0))
    assert items(pickle.loads(pickle.dumps(data))) == IDS


def test_leaving_early_leaves_nothing(data):
    chain = data.shuffle().repeat().batch(2)
    before = threading.active_count(), psutil.Process().num_fds()
    for _ in range(20):
        next(iter(chain))
    assert threading.active_count() <= before[0]
    assert psutil.Process().num_fds() <= before[1]
