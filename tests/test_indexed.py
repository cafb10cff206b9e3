import numpy as np
import pytest
import torch
from formats import FORMATS, IDS
from helpers import ID, Arrays, chained, example, flat, floats, ints, numbered, write_payloads
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

import tfbridge as tb


@pytest.mark.parametrize("name", [name for name in FORMATS if not name.endswith(("gzip", "lzf"))])
def test_every_source_that_seeks_can_be_looked_up(tmp_path, name):
    rows = FORMATS[name](tmp_path).shard(rank=1, world_size=2).indexed()
    assert (len(rows), flat([rows[7], rows[-1], rows[torch.tensor(2)]])) == (12, [7, 11, 2])
    assert flat([rows[[5, 0, 5]], rows[9:], rows[np.arange(12) == 4]]) == [5, 0, 5, 9, 10, 11, 4]
    assert flat(rows.__getitems__(IDS[::-1])) == IDS[::-1]
    assert flat(iter(rows)) == IDS  # which ends at an IndexError


def test_a_large_fetch_is_loaded_on_several_threads_in_order(tmp_path):
    data = numbered(tmp_path, [900, 1100]).shuffle().options(threads=3)
    rows, wanted = data.indexed(), np.random.default_rng(0).integers(2000, size=1500)
    assert rows[wanted]["id"].tolist() == np.array(flat(data))[wanted].tolist()


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_torchs_samplers_and_subsets_work(tmp_path, context):
    rows = numbered(tmp_path, [20, 10]).indexed()
    assert int(rows[3]["id"]) == 3  # so that a worker inherits open files and threads
    options = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    parts = torch_data.random_split(rows, [20, 10])
    samplers = [
        torch_data.RandomSampler(rows),
        torch_data.WeightedRandomSampler([1] * 30, 30, replacement=False),
        chained(torch_data.DistributedSampler(rows, 2, rank) for rank in (0, 1)),
    ]
    batches = [one for sampler in samplers for one in torch_data.BatchSampler(sampler, 4, False)]
    whole = DataLoader(rows, sampler=batches, batch_size=None, **options)
    assert flat(whole) == chained(batches)
    assert sorted(chained(batches)) == sorted([*range(30)] * 3)
    assert flat(DataLoader(parts[1], batch_size=4, **options)) == parts[1].indices
    assert parts[0][[1, 0]]["id"].tolist() == parts[0].indices[1::-1]


def test_random_stages_follow_torchs_generator():
    data = tb.Dataset(Arrays(id=np.arange(3))).random_map(
        lambda _, rng: {"id": rng.integers(2**60)}
    )
    rows, runs = data.indexed(), []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(flat([rows[1], rows[1], rows[[1, 1]]]))
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 4


def test_a_skipped_record_leaves_a_batch_short_and_is_an_error_alone(tmp_path):
    payloads = [example(id=floats(0) if n == 1 else ints(n)) for n in range(3)]
    rows = tb.TFRecordDataset(
        write_payloads(tmp_path / "a", payloads), ID, on_error="skip"
    ).indexed()
    assert flat([rows[:]]) == flat(rows.__getitems__([0, 1, 2])) == [0, 2]
    with pytest.raises(tb.SchemaError, match="record 1"):
        rows[1]


def test_mistakes_are_explained(tmp_path):
    data = numbered(tmp_path, [3])
    for mistake, error, words in (
        (lambda: data.indexed()[3], IndexError, "row 3 is out of range for 3"),
        (lambda: data.indexed()["id"], TypeError, r"column\('id'\)"),
        (lambda: data.batch(2).indexed(), ValueError, "cannot follow batch"),
        (lambda: data.filter(bool).indexed(), ValueError, r"rows of filter.*cache\(\)"),
    ):
        with pytest.raises(error, match=words):
            mistake()
