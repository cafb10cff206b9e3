"""`take` and `skip` never make a split that leaks, nor give too few in silence."""

import numpy as np
import pytest
from helpers import Arrays, drain, flat, loader, numbered

import tfbridge as tb

LOADERS = pytest.mark.parametrize(
    "on_workers", [lambda data: loader(data, 2), lambda data: tb.Loader(data, num_workers=2)]
)


def span(count):
    return tb.Dataset(Arrays(id=np.arange(count)))


def odd(example):
    return example["id"] % 2


@pytest.mark.parametrize(
    "reordered",
    [
        lambda data: data.shuffle(),
        lambda data: data.shuffle(5).map(dict).repeat(),
        lambda data: data.shuffle().filter(odd),
        lambda data: data.shuffle().take(15),
        lambda data: tb.mix([data, data]),
        lambda data: tb.mix([data.shuffle(), data], stop="first"),
    ],
)
def test_skip_is_refused_on_an_order_that_changes(reordered):
    with pytest.raises(ValueError, match=r"skip cannot follow (shuffle|mix).*before (shuffle|mix)"):
        reordered(span(20)).skip(4)


def test_a_split_before_the_shuffle_holds_in_every_epoch():
    data = span(20)
    valid, train = data.take(4).shuffle().batch(3), data.skip(4).shuffle().batch(3)
    for workers in range(3):
        assert sorted(flat(tb.Loader(valid))) == list(range(4))
        assert sorted(flat(tb.Loader(train, num_workers=workers))) == list(range(4, 20))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda data: data.batch(2).take(3), lambda data: data.batch(2).skip(3)),
        (lambda data: data.batch(2).skip(3), lambda data: data.batch(2).map(dict).take(3)),
        (lambda data: data.batch(2).take(1), lambda data: data.batch(2).skip(2)),
        (lambda data: data.take(6), lambda data: data.batch(2).skip(3)),
    ],
)
def test_steps_of_one_shuffle_cannot_be_split(first, second):
    data = span(20).shuffle()
    first(data)
    with pytest.raises(ValueError, match="cannot split a dataset after shuffle"):
        second(data)
    assert flat(second(span(20).shuffle()))


def test_steps_of_a_shuffle_can_be_skipped_and_then_limited():
    data = span(20).shuffle().batch(2)
    middle = data.skip(3).take(3)
    assert flat(middle) == flat(data)[6:12]


@LOADERS
@pytest.mark.parametrize("batched", [False, True])
def test_unknown_counts_cannot_be_split_among_readers(on_workers, batched):
    data = span(40).filter(lambda one: one["id"] % 3)
    data = data.batch(2) if batched else data
    valid, train = data.take(4), data.skip(4)
    assert flat(valid) + flat(train) == flat(data)
    for half in (valid, train):
        with pytest.raises(tb.Error, match="before filter"):
            drain(on_workers(half))


def test_a_generator_can_be_split_only_if_its_order_is_fixed():
    def generated(order):
        return tb.from_generator(lambda shard: ({"id": n} for n in order(shard))).map(dict)

    fixed, inner = generated(lambda shard: np.arange(9)), span(9).shuffle()
    assert flat(fixed.take(3)) + flat(fixed.skip(3)) == list(range(9))
    for data in (
        generated(lambda shard: np.random.default_rng(shard.seed).permutation(9)),
        generated(lambda shard: flat(inner)),
    ):
        for half in (data.take(3), data.skip(3)):
            with pytest.raises(tb.Error, match="split inside it"):
                drain(half)


def test_steps_that_depend_on_the_readers_cannot_be_split_among_them(tmp_path):
    data = numbered(tmp_path, [20], "gzip").batch(2)
    valid, train = data.take(4), data.skip(4)
    assert flat(valid) + flat(train) == list(range(20))
    with pytest.raises(tb.Error, match="before batch"):
        flat(tb.Loader(train, num_workers=2))


@LOADERS
@pytest.mark.parametrize("finish", [lambda data: data.take(8), lambda data: data.batch(2).take(4)])
def test_a_reader_may_fall_short_of_a_take_only_if_none_has_more(on_workers, finish):
    with pytest.raises(tb.Error, match="one ran out while another had more"):
        drain(on_workers(finish(span(40).filter(odd))))
    assert len(flat(tb.Loader(finish(span(40).filter(odd))))) == 8
    for count in (3, 7, 8):
        assert len(flat(on_workers(finish(span(count).filter(bool))))) == count


@LOADERS
def test_each_take_is_judged_alone(on_workers):
    short, long = span(4).filter(bool).take(10), span(40).filter(bool).take(10)
    assert len(flat(on_workers(tb.mix([short, long])))) == 14


def test_ranks_that_cannot_compare_refuse_to_fall_short():
    data = span(40).filter(odd).take(8).shard(rank=0, world_size=2, even=False)
    for batches in (data, tb.Loader(data)):
        with pytest.raises(tb.Error, match="other ranks may have more"):
            flat(batches)
