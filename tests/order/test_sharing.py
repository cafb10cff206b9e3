"""Every record once, and equal steps, over any ranks and workers."""

from collections import Counter

import numpy as np
import pytest
from helpers import chained, flat, items, loader, numbered, read_as
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import tfbridge as tb
from tfbridge.order.refs import Computed, Refs
from tfbridge.order.shuffle import permuted

BOTH = pytest.mark.parametrize("compression", [None, "gzip"])


@settings(max_examples=150)
@given(
    sizes=st.lists(st.integers(0, 20), min_size=1, max_size=4),
    compression=st.sampled_from([None, "gzip"]),
    by=st.sampled_from(["auto", "files", "records"]),
    shuffle=st.sampled_from([False, None, 5]),
    repeats=st.integers(1, 3),
    batch=st.sampled_from([None, 1, 2, 5]),
    drop_last=st.booleans(),
    even=st.booleans(),
    ranks=st.integers(1, 4),
    workers=st.integers(1, 3),
)
def test_coverage_steps_and_length(
    tmp_path, sizes, compression, by, shuffle, repeats, batch, drop_last, even, ranks, workers
):
    total = sum(sizes) * repeats
    assume(total >= ranks)
    data = numbered(tmp_path, sizes, compression).shard(by=by, even=even)
    data = (data if shuffle is False else data.shuffle(shuffle)).repeat(repeats)
    data = data.batch(batch, drop_last=drop_last) if batch else data
    unit = batch if batch and (drop_last or batch == 1) else 0 if batch else 1
    left_out = total % (unit * (ranks if even else 1)) if unit else 0
    if left_out and shuffle is False and not (batch and drop_last):
        with pytest.raises(tb.Error, match=f"the last {left_out} of these records"):
            next(iter(data.shard(rank=ranks - 1, world_size=ranks)))
        return
    shares = [read_as(data, rank, ranks, workers) for rank in range(ranks)]
    seen = Counter(flat(item for share in shares for item in share))
    assert seen.total() == total - left_out
    assert not seen - Counter(list(range(sum(sizes))) * repeats)
    assert [len(data.shard(rank=rank, world_size=ranks)) for rank in range(ranks)] == [
        len(share) for share in shares
    ]
    if even:
        assert len(set(map(len, shares))) == 1
    if batch:
        assert all(len(item["id"]) == batch for share in shares for item in share[:-2])


@BOTH
def test_one_file_over_four_workers_gives_each_record_once(tmp_path, cache, compression):
    data = numbered(tmp_path, [103], compression)
    assert sorted(flat(loader(data, 4))) == list(range(103))
    assert sorted(flat(DataLoader(data.shuffle(), 10, num_workers=4))) == list(range(103))


@BOTH
@pytest.mark.parametrize(
    ("records", "workers", "size", "steps"), [(1000, 10, 128, 7), (46, 3, 8, 5)]
)
def test_drop_last_drops_one_tail_not_one_per_worker(
    tmp_path, compression, records, workers, size, steps
):
    batches = loader(
        numbered(tmp_path, [records], compression).batch(size, drop_last=True), workers
    )
    assert [len(batch) for batch in items(batches)] == [size] * steps
    assert len(batches) == steps


def test_the_last_two_steps_shrink_evenly(tmp_path):
    data = numbered(tmp_path, [5]).batch(2)
    assert [items(read_as(data, rank, 2)) for rank in (0, 1)] == [[[0, 1], [3]], [[2], [4]]]


@BOTH
@pytest.mark.parametrize("finish", [lambda data: data, lambda data: data.batch(1)])
def test_evaluating_one_record_at_a_time_loses_none(tmp_path, compression, finish):
    def delivered(data, epoch=0):
        return sorted(chained(flat(read_as(data, rank, 8, epoch=epoch)) for rank in range(8)))

    data = numbered(tmp_path, [103], compression)
    with pytest.raises(tb.Error, match=r"even=False.*drop_last=True"):
        next(iter(finish(data).shard(rank=0, world_size=8)))
    assert delivered(finish(data).shard(even=False)) == delivered(data.batch(2)) == [*range(103)]
    assert len(delivered(data.batch(1, drop_last=True))) == 96
    assert len(delivered(data.batch(1).take(12))) == len(delivered(finish(data.take(96)))) == 96
    assert len(delivered(finish(data.repeat().take(208)))) == 208
    shuffled = [delivered(finish(data.shuffle()), epoch) for epoch in range(8)]
    assert ({*map(len, shuffled)}, len({*chained(shuffled)})) == ({96}, 103)


def test_a_step_holds_the_same_records_at_any_world_size(tmp_path):
    data = numbered(tmp_path, [40, 56]).shuffle(seed=2)
    for ranks in (2, 3, 4):
        shares = [read_as(data.batch(12 // ranks), rank, ranks, 2) for rank in range(ranks)]
        assert [flat(step) for step in zip(*shares, strict=True)] == items(read_as(data.batch(12)))


@BOTH
def test_threads_and_read_ahead_change_nothing(tmp_path, compression):
    data = numbered(tmp_path, [300, 200, 100], compression).shuffle().batch(7)
    few, many = data.options(1, 1), data.options(5, 9)
    assert items(few) == items(many) == items(data)


@BOTH
def test_fewer_records_than_ranks_is_an_error(tmp_path, compression):
    data = numbered(tmp_path, [2], compression)
    for chain in (data, data.batch(4)):
        with pytest.raises(tb.Error, match="2 records cannot give each of 3 ranks"):
            next(iter(chain.shard(rank=0, world_size=3)))
    assert items(data.shard(rank=2, world_size=3, even=False)) == []


@BOTH
@pytest.mark.parametrize("buffer", [None, 4])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (2, 3)])
def test_shuffling_keeps_what_take_and_skip_chose(tmp_path, compression, buffer, ranks, workers):
    data = numbered(tmp_path, [10, 25, 15], compression, cycle_length=2, block_length=3)
    order = items(data)
    for chosen, expected in ((data.take(14), order[:14]), (data.skip(14).take(30), order[14:44])):
        for epoch in range(3):
            shuffled = chosen.shuffle(buffer).batch(4)
            seen = [flat(read_as(shuffled, r, ranks, workers, epoch)) for r in range(ranks)]
            assert sorted(chained(seen)) == sorted(expected)


@BOTH
def test_take_and_skip_count_records_then_steps(tmp_path, compression):
    stored = numbered(tmp_path, [30, 30], compression)
    data = stored.shuffle(8)

    def over_readers(chain):
        return [items(read_as(chain, rank, 2, workers=3)) for rank in (0, 1)]

    assert len(set(chained(over_readers(stored.skip(10).shuffle(8).take(22))))) == 22
    assert len(chained(over_readers(data.repeat().take(130)))) == 130
    for share in over_readers(data.batch(4).skip(2).repeat().take(20)):
        assert len(share) == 20
    whole = chained(chained(over_readers(data.batch(4).repeat(2))))
    assert Counter(whole) == Counter(list(range(60)) * 2)


@BOTH
def test_the_default_shuffle_mixes_data_stored_class_by_class(tmp_path, compression):
    first = next(iter(numbered(tmp_path, [20_000], compression).shuffle().batch(256)))
    assert len(set((first["id"] // 1000).tolist())) >= 19


def test_neighbouring_seeds_do_not_share_epochs(tmp_path):
    data = numbered(tmp_path, [50])
    orders = {
        tuple(flat(read_as(data.shuffle(seed=s), epoch=e))) for s in range(4) for e in range(4)
    }
    assert len(orders) == 16


def test_a_uniform_shuffle_follows_any_stage(tmp_path):
    data = numbered(tmp_path, [20, 20])
    assert Counter(flat(data.repeat(3).shuffle())) == Counter(list(range(40)) * 3)
    chosen = data.shuffle(5, seed=1).take(10)
    assert sorted(flat(chosen.shuffle(seed=2))) == sorted(flat(chosen))


def test_a_permutation_of_a_trillion_records_is_not_stored():
    order = permuted(Computed(lambda records: Refs.of(0, records), 10**12), seed=0, epoch=0)
    records = order.slice(9 * 10**11, 9 * 10**11 + 1000).resolve().record
    assert len(set(records.tolist())) == 1000
    assert np.histogram(records, 4, (0, 10**12))[0].min() > 200


@BOTH
def test_repeating_nothing_ends(tmp_path, compression):
    data = numbered(tmp_path, [0, 0], compression).shuffle()
    assert [*data.repeat(), *data.batch(2).repeat(), *loader(data.repeat().batch(2), 2)] == []


@BOTH
@pytest.mark.parametrize(("skip", "take"), [(0, 6), (15, 33), (43, 100)])
def test_a_window_over_repeats_is_the_same_for_any_readers(tmp_path, compression, skip, take):
    data = numbered(tmp_path, [12, 8], compression).repeat(3).skip(skip).take(take)
    expected = (list(range(20)) * 3)[skip : skip + take]
    for chain in (data.batch(2), data.shuffle(5).batch(2)):
        assert sorted(chained(flat(read_as(chain, rank, 2, 3)) for rank in (0, 1))) == sorted(
            expected
        )


def test_a_rank_sees_other_parts_of_a_single_compressed_file_in_other_epochs(tmp_path):
    data = numbered(tmp_path, [40], "gzip").shuffle()
    assert (
        len({value for epoch in range(12) for value in flat(read_as(data, 0, 4, epoch=epoch))}) > 30
    )
