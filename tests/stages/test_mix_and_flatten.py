"""filter, flat_map, generators and mixes."""

import threading
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from helpers import Arrays, chained, drain, flat, items, loader, numbered, read_as

import tfbridge as tb


def span(start, stop):
    return tb.Dataset(Arrays(id=np.arange(start, stop)))


def generated(start, stop):
    return tb.from_generator(
        lambda shard: ({"id": np.int64(n)} for n in range(start + shard.index, stop, shard.count))
    )


KINDS = pytest.mark.parametrize("make", [span, generated], ids=["global", "own"])


def test_filter_and_flat_map_keep_order_and_lose_the_length(tmp_path):
    data = numbered(tmp_path, [4, 3]).map(lambda one: {"id": one["id"] + 1})
    data = data.filter(lambda one: one["id"] % 2).flat_map(lambda one: [one] * int(one["id"] // 3))
    assert items(data.batch(3)) == [[3, 5, 7], [7]]
    assert sorted(flat(loader(data.shuffle().batch(2), 2))) == [3, 5, 7, 7]
    assert len(data.files) == 2
    with pytest.raises(TypeError, match="not known"):
        len(data)
    with pytest.raises(ValueError, match="filter cannot follow batch"):
        data.batch(2).filter(bool)
    with pytest.raises(TypeError, match="not one dict"):
        list(data.flat_map(dict))


def test_each_child_of_a_flat_map_has_its_own_draws():
    data = (
        span(0, 3).flat_map(lambda one: [one] * 4).random_map(lambda _, rng: {"id": rng.random()})
    )
    assert len(set(flat(data.repeat(2).batch(5)))) == 24


def test_a_generator_learns_its_shard_and_epoch():
    data = tb.from_generator(lambda shard: [{"id": np.array(shard)}])
    shards = [items(read_as(data, rank, 2, 2, epoch=3)) for rank in (0, 1)]
    assert [shard[:3] for shard in chained(shards)] == [[index, 4, 3] for index in range(4)]
    assert len({shard[3] for shard in chained(shards)}) == 1
    assert len({shard[3] for shard in items(data.repeat(5))}) == 5


def test_a_generators_error_follows_its_values_and_leaving_early_closes_it():
    closed = []

    def failing(shard):
        try:
            yield from ({"id": number} for number in range(100_000 if closed else 70))
            raise KeyError("late")
        finally:
            closed.append(True)

    seen, threads = [], threading.active_count()
    with pytest.raises(KeyError, match="late"):
        seen.extend(iter(tb.from_generator(failing)))
    assert len(seen) == 70
    next(iter(tb.from_generator(failing).filter(bool).filter(bool).batch(2)))
    assert len(closed) == 2
    assert threading.active_count() <= threads


def test_take_after_a_filter_counts_over_all_readers():
    data = span(0, 200).filter(bool)
    assert [len(read_as(data.take(22), rank, 2, 3)) for rank in (0, 1)] == [11, 11]
    assert [len(read_as(data.repeat().batch(4).take(7), rank, 2, 3)) for rank in (0, 1)] == [7, 7]


def test_unknown_counts_on_several_ranks_are_refused_without_a_vote():
    data = span(0, 9).filter(bool).shard(rank=0, world_size=2)
    for batches in (data, loader(data, 1), tb.Loader(data)):
        with pytest.raises(tb.Error, match=r"different numbers of steps.*even=False"):
            drain(batches)
    assert flat(data.shard(even=False)) == flat(islice(data.repeat(), 5)) == [0, 2, 4, 6, 8]


def test_an_endless_rank_with_nothing_is_an_error_and_no_hang():
    data = span(0, 4).filter(lambda one: one["id"] % 2).repeat().shard(rank=0, world_size=2)
    with pytest.raises(tb.Error, match="share is empty"):
        flat(data)


@KINDS
@pytest.mark.parametrize("workers", [0, 2])
def test_a_mix_of_none_two_and_one_gives_three(make, workers):
    assert sorted(flat(loader(tb.mix([make(0, 0), make(0, 2), make(2, 3)]).batch(2), workers))) == [
        0,
        1,
        2,
    ]


@KINDS
def test_a_mix_follows_its_weights_and_keeps_each_inputs_order(make):
    inputs = [make(0, 9000), make(10_000, 19_000), make(-5, 0)]
    ids = np.array(flat(tb.mix(inputs, [3, 1, 0], seed=1, stop="first").batch(500)))
    assert ids[ids < 10_000].tolist() == list(range(9000))
    assert ids[ids >= 10_000].tolist() == list(range(10_000, 10_000 + len(ids) - 9000))
    assert 0.73 < 9000 / len(ids) < 0.77
    small = [make(0, 20), make(20, 30)]
    assert flat(tb.mix(small, seed=1).batch(9)) != flat(tb.mix(small, seed=2).batch(9))


@pytest.mark.parametrize("stop", ["all", "first"])
def test_a_mix_of_seekable_inputs_is_global(tmp_path, stop):
    doubled = numbered(tmp_path, [20, 10]).map(lambda one: {"id": -1 - one["id"]}).shuffle()
    data = tb.mix([doubled, span(0, 5).repeat(None if stop == "first" else 3)], stop=stop)
    for epoch in (0, 1):
        order = flat(read_as(data.batch(6), epoch=epoch))
        assert len(order) == len(data)
        assert Counter(value for value in order if value < 0) == Counter(range(-30, 0))
        steps = zip(*(read_as(data.batch(2), rank, 3, 2, epoch) for rank in range(3)), strict=True)
        assert flat(chained(steps)) == order


def drawing(data, seed=0):
    return data.random_map(lambda example, rng: {"id": rng.integers(2**60)}, seed=seed)


@KINDS
def test_the_inputs_of_a_mix_draw_differently(make):
    one = drawing(make(0, 20))
    inner = tb.mix([one, drawing(make(0, 20)).filter(bool)])
    assert len(set(flat(tb.mix([one, inner, inner, drawing(inner)])))) == 140


@KINDS
def test_an_input_with_a_seed_of_its_own_draws_as_it_does_alone(make):
    mixed = tb.mix([drawing(make(0, 20), seed) for seed in (1, 2)])
    alone = chained(flat(drawing(make(0, 20), seed)) for seed in (1, 2))
    assert sorted(flat(mixed)) == sorted(alone)


@pytest.mark.parametrize("stop", ["all", "first"])
def test_a_small_endless_input_reaches_every_rank_and_resumes(stop):
    for rank in range(6):
        inputs = [generated(0, 2).repeat(), generated(100, 160).repeat()]
        data = tb.mix(inputs, stop=stop).shard(rank=rank, world_size=6).take(1200).batch(10)
        loaders = [tb.Loader(data.shard(even=False)) for _ in range(2)]
        batches = iter(loaders[0])
        ids = flat(islice(batches, 7))
        loaders[1].load_state_dict(loaders[0].state_dict())
        rest = flat(batches)
        assert flat(loaders[1]) == rest
        assert 70 < sum(value < 100 for value in ids + rest) < 130


@pytest.mark.parametrize("world_size", [1, 3])
def test_an_error_after_a_mix_names_its_own_file(tmp_path, world_size):
    def check(example):
        assert example["id"] != 6
        return example

    inner = tb.mix([generated(100, 110), numbered(tmp_path, [4, 4, 4])])
    data = tb.mix([generated(200, 210), inner]).map(check)
    with pytest.raises(AssertionError) as caught:
        drain(data.shard(rank=0, world_size=world_size, even=False))
    assert caught.value.__notes__ == [
        f"in a map function, from record 2 of {str(tmp_path / 'part-001.tfrecord')!r}"
    ]


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_cuts_among_repeats_choose_the_same_records_on_any_ranks(tmp_path, compression, world_size):
    data, ids = numbered(tmp_path, [10] * 4, compression), [*range(40)]
    for chain, expected in (
        (data.repeat(2).repeat(2).take(10), ids[:10]),
        (data.repeat().repeat(2).skip(35).take(10), (ids * 2)[35:45]),
        (data.repeat(2).take(47).repeat(3).skip(42).take(30), ((ids * 2)[:47] * 3)[42:72]),
    ):
        shares = [flat(chain.shard(rank=rank, world_size=world_size)) for rank in range(world_size)]
        assert sorted(chained(shares)) == sorted(expected)


def test_each_epoch_of_two_endless_repeats_has_its_own_order():
    data, orders = span(0, 40).shuffle().repeat().take(10).repeat(), set()
    for epoch in range(4):
        data.set_epoch(epoch)
        orders.add(tuple(flat(islice(data, 10))))
    assert len(orders) == 4


def test_a_wrong_mix_is_explained():
    for arguments, words in (
        (([span(0, 1)], [1, 2]), "one weight for each"),
        (([span(0, 1)], [-1]), "none negative"),
        (([span(0, 1).batch(1)],), "unbatched"),
    ):
        with pytest.raises(ValueError, match=words):
            tb.mix(*arguments)


def test_a_source_that_loses_a_row_is_caught():
    class Lossy(Arrays):
        def load(self, refs, memory):
            return {"id": refs.record[1:]}

    with pytest.raises(ValueError, match=r"Lossy\.load gave 3 rows of 'id' for 4 records"):
        list(tb.Dataset(Lossy(id=np.arange(8))).batch(4))
