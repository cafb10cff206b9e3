"""Far places in an order are reached by arithmetic, and are what walking there gives."""

import json
from itertools import islice

import numpy as np
import pytest
from helpers import Arrays, flat, items, numbered

import tfbridge as tb
from tfbridge import native


class Numbers(tb.Source):
    def __init__(self, count, first=0):
        self.files, self.features = ("numbers",), {"id": tb.Int()}
        self._count, self._first = count, first

    def count(self, file):
        return self._count

    def load(self, refs, memory):
        return {"id": refs.record + self._first, "epoch": refs.epoch.copy()}


def numbers(count, first=0):
    return tb.Dataset(Numbers(count, first))


@pytest.mark.parametrize("inputs", [1, 3, 40])
@pytest.mark.parametrize("start", [0, 1001, 2**40 + 3])
def test_draws_that_are_counted_in_bulk_are_those_made_one_by_one(inputs, start):
    rng = np.random.default_rng(inputs)
    weights = rng.random(inputs) * (rng.random(inputs) < 0.7)
    weights[inputs // 2] = 0.5
    ends = np.cumsum(weights)
    words = native.philox_words(7, 9, start, 5000)
    chosen = np.searchsorted(ends, words / 2**32 * ends[-1], side="right")
    limits = [5000] * inputs
    limits[inputs // 2] = 30 + 2000 // inputs
    size = np.flatnonzero(chosen == inputs // 2)[limits[inputs // 2]]
    draws = native.Draws(7, 9, ends.tolist(), start, 5000, limits)
    assert (len(draws), draws.short_input) == (size, inputs // 2)
    assert draws.counts == np.bincount(chosen[:size], minlength=inputs).tolist()
    positions = np.concatenate([np.arange(20), rng.integers(size, size=200)])
    found, ranks = draws.find(positions)
    assert found.tolist() == chosen[positions].tolist()
    assert ranks.tolist() == [(chosen[:at] == chosen[at]).sum() for at in positions]


def test_a_mix_resumes_from_the_draws_in_its_state(monkeypatch):
    def loader(ranks):
        inputs = [numbers(3 * 10**8).shuffle(), numbers(10**5, -(10**5)).shuffle().repeat()]
        return tb.Loader(tb.mix(inputs, [3, 1]).shard(rank=0, world_size=ranks).batch(8))

    first, second = loader(100_000), loader(1)
    batches = iter(first)
    flat(islice(batches, 30))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    expected, starts, draws = flat(islice(batches, 1)), [], native.Draws
    first.close()
    monkeypatch.setattr(native, "Draws", lambda *a: starts.append(a[3]) or draws(*a))
    assert flat(islice(second, 1)) == expected
    assert min(starts) > 20_000_000  # of the 24 million that were made


def test_a_huge_mix_is_not_shuffled_whole():
    inputs = [numbers(10**8), numbers(9)]
    with pytest.raises(tb.Error, match=r"100,000,009 records.*Shuffle the inputs"):
        next(iter(tb.mix(inputs).shuffle()))
    assert len(flat(islice(tb.mix([one.shuffle() for one in inputs]), 5))) == 5


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_skipping_many_steps_gives_what_walking_gives(tmp_path, compression, ranks):
    data = numbered(tmp_path, [20, 11], compression).shard(rank=ranks - 1, world_size=ranks)
    data = data.shuffle(5)
    for make in (lambda: data.repeat().batch(2), lambda: data.batch(2).skip(1).repeat()):
        walked, skipped = tb.Loader(make()), tb.Loader(make().skip(300))
        for loader in (walked, skipped):
            loader.set_epoch(0)
        assert items(islice(skipped, 25)) == items(islice(walked, 300, 325))


def test_a_trillion_steps_are_skipped_at_once():
    for data in (numbers(1000).repeat().batch(8), numbers(1000).batch(8).repeat()):
        batch = next(iter(data.skip(10**12 + 3)))
        assert (batch["id"][0], batch["epoch"][0]) == (24, 8 * 10**9)


@pytest.mark.parametrize("before", [lambda data: data, tb.Dataset.shuffle, lambda d: d.repeat(2)])
def test_many_repeats_are_shuffled_without_being_listed(before):
    def pairs(data):
        return [
            pair
            for batch in data.batch(50)
            for pair in zip(*map(list, batch.values()), strict=True)
        ]

    listed = before(numbers(7)).repeat(40).take(10**6).shuffle()  # the take makes it list them
    assert pairs(before(numbers(7)).repeat(40).shuffle()) == pairs(listed)
    assert len(flat(islice(before(numbers(7)).repeat(10**12).shuffle(), 20))) == 20


def test_a_chain_has_a_greatest_length():
    data = tb.Dataset(Arrays(id=np.arange(3)))
    for _ in range(148):
        data = data.map(dict)
    assert flat(tb.Loader(data.batch(2), num_workers=1)) == [0, 1, 2]
    with pytest.raises(ValueError, match="at most 150 stages"):
        data.batch(2).map(dict)
