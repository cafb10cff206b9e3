import random

import numpy as np
import pytest
import torch
from documents import (
    ROUTES,
    documents_of,
    drawn,
    loader_of,
    stopped,
    stored,
)
from helpers import chained, loader

import tfbridge as tb
from tfbridge.order.buckets import Limits


def numbers(batches):
    return [batch["number"].tolist() for batch in iter(batches)]


@pytest.mark.parametrize(
    "limits",
    [
        {"max_tokens": 64},
        {"batch_size": 5},
        {"max_tokens": 60, "batch_size": 4, "multiple": 8},
    ],
    ids=str,
)
def test_batches_keep_their_limits_and_are_the_same_on_every_route(tmp_path, limits):
    documents, results = drawn(150, 30), []
    for make in ROUTES.values():
        data = make(tmp_path, documents).bucket("ids", pad=0, buffer_size=64, **limits)
        results.append(numbers(batches := [*iter(data)]))
        for batch in batches:
            own = [documents[number] for number in batch["number"]]
            width = -(-max(map(len, own)) // limits.get("multiple", 1)) * limits.get("multiple", 1)
            assert batch["ids"].tolist() == [one + [0] * (width - len(one)) for one in own]
            assert torch.equal(batch["labels"], -batch["ids"])
            assert (
                batch["ids_lengths"].tolist()
                == batch["labels_lengths"].tolist()
                == [*map(len, own)]
            )
            assert batch["ids"].numel() <= limits.get("max_tokens", np.inf)
            assert len(own) <= limits.get("batch_size", np.inf)
            assert len({number // 64 for number in batch["number"].tolist()}) == 1
    assert sorted(chained(results[0])) == list(range(150))
    assert all(one == results[0] for one in results)


@pytest.mark.parametrize("route", ROUTES)
def test_without_pad_the_field_is_ragged_even_where_lengths_are_equal(tmp_path, route):
    documents = documents_of([3] * 6)
    (batch,) = iter(ROUTES[route](tmp_path, documents).bucket("ids", batch_size=6))
    assert isinstance(batch["ids"], tb.Ragged) and batch["ids"].tolist() == documents


def test_batches_are_shuffled_by_seed_and_epoch(tmp_path):
    data = stored(tmp_path, drawn(90, 30))
    bucketed = data.bucket("ids", batch_size=3)
    orders = [
        numbers(bucketed),
        numbers(bucketed),
        numbers(data.bucket("ids", batch_size=3, seed=1)),
    ]
    assert len({str(one) for one in orders}) == 3 and len({str(sorted(one)) for one in orders}) == 1
    assert numbers(data.bucket("ids", batch_size=3)) == orders[0]


def test_text_can_be_bucketed():
    data = tb.from_generator(lambda _: ({"text": text} for text in ("a", "bbb", "c", "ddd")))
    assert sorted(one["text"] for one in data.bucket("text", batch_size=2)) == [
        ["a", "c"],
        ["bbb", "ddd"],
    ]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_document_over_max_tokens_is_named_or_skipped(tmp_path, compression):
    documents = documents_of([3, 4, 17, 5, 5, 5])
    data = stored(tmp_path, documents, compression)
    with pytest.raises(
        tb.SchemaError, match=r"0.tfrecord, record 2.*17 padded to 24.*max_tokens=20"
    ):
        numbers(data.bucket("ids", max_tokens=20, multiple=8))
    assert len(chained(numbers(data.bucket("ids", max_tokens=24, multiple=8)))) == 6
    skipping = stored(tmp_path, documents, compression, name="b", on_error="skip")
    assert sorted(chained(numbers(skipping.bucket("ids", max_tokens=16)))) == [0, 1, 3, 4, 5]


@pytest.mark.parametrize(
    ("second", "message"), [({}, "needs this field"), ({"ids": 1}, "no length")]
)
def test_an_example_with_no_length_is_named(second, message):
    data = tb.from_generator(lambda _: [{"ids": [1]}, second]).bucket("ids", batch_size=2)
    with pytest.raises(tb.SchemaError, match=f"record 1, field 'ids'.*{message}"):
        next(iter(data))


def test_bad_arguments_and_chains_are_refused_at_once(tmp_path):
    data = stored(tmp_path, [[1], [2]])
    for make, message in [
        (lambda: data.bucket("ids"), "max_tokens, batch_size or both"),
        (lambda: data.bucket("text", batch_size=2), "bucket names the field 'text'"),
        (lambda: data.bucket("ids", max_tokens=4, multiple=8), "max_tokens must be at least 8"),
        (
            lambda: data.bucket("ids", batch_size=2).shuffle(),
            "shuffle cannot follow batch or bucket",
        ),
        (lambda: data.batch(2).bucket("ids", batch_size=2), "bucket cannot follow batch"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
    (batches := data.bucket("ids", batch_size=2)).take(1)
    with pytest.raises(ValueError, match="after bucket"):
        batches.skip(1)


@pytest.mark.parametrize("seed", range(40))
def test_ranks_take_equal_steps_and_resume_at_another_world_size(tmp_path, seed):
    draw = random.Random(seed)
    count, (ranks, later) = draw.randint(40, 90), draw.sample([1, 2, 3, 5], 2)
    data = stored(tmp_path, drawn(count, 12, seed))
    if draw.random() < 0.3:
        data = tb.mix(data.split([0.5, 0.5]))
    data = data.shuffle(draw.choice([None, 9])) if draw.random() < 0.7 else data
    data = data.bucket("ids", max_tokens=40, pad=0, buffer_size=draw.choice([20, 100]))

    def loaders(ranks, **options):
        data.set_epoch(1)
        return [loader_of(data, rank, ranks, **options) for rank in range(ranks)]

    shares = [numbers(one) for one in loaders(ranks, workers=2 * (seed % 10 == 0))]
    assert [*map(len, shares)] == [*map(len, loaders(ranks))] == [len(shares[0])] * ranks
    assert sorted(chained(chained(shares))) == list(range(count))
    in_steps = chained(zip(*shares, strict=True))[: -2 * ranks]
    assert in_steps == numbers(*loaders(1))[: len(in_steps)]

    steps = draw.randint(1, max(len(shares[0]) - 3, 1))
    _, state = stopped(draw.choice(loaders(ranks)), steps)
    assert [numbers(one) for one in loaders(ranks, state=state)] == [one[steps:] for one in shares]
    if steps <= len(shares[0]) - 3:
        rest = [numbers(one) for one in loaders(later, state=state)]
        assert len({*map(len, rest)}) == 1
        assert sorted(chained(chained(rest))) == sorted(
            chained(chained(one[steps:] for one in shares))
        )


def test_state_between_two_steps_of_split_batches_needs_its_world_size(tmp_path):
    # The last stretch is one batch of one row, so the step before it must be split too.
    data = stored(tmp_path, documents_of([2] * 17)).bucket("ids", batch_size=4, buffer_size=16)
    shares = [numbers(loader_of(data, rank, 2)) for rank in range(2)]
    assert sorted(map(len, chained(shares))) == [1, 2, 2, 4, 4, 4]
    for steps in (1, 2, 3):
        data.set_epoch(0)
        _, state = stopped(loader_of(data, 0, 2), steps)
        assert [numbers(loader_of(data, n, 2, state=state)) for n in range(2)] == [
            one[steps:] for one in shares
        ]
        if steps == 2:
            with pytest.raises(tb.Error, match="split for world_size=2"):
                loader_of(data, state=state)
        else:
            assert len(chained(numbers(loader_of(data, state=state)))) == {1: 9, 3: 0}[steps]


def test_batches_that_cannot_be_split_are_left_out_only_if_shuffled(tmp_path):
    data = stored(tmp_path, documents_of([4] * 7))
    single = data.bucket("ids", max_tokens=4)
    with pytest.raises(tb.Error, match=r"cannot be split.*even=False"):
        next(iter(loader_of(single, 0, 2)))
    shares = [numbers(loader_of(single, rank, 2, even=False)) for rank in range(2)]
    assert sorted(chained(chained(shares))) == list(range(7))
    loaders = [loader_of(data.shuffle().bucket("ids", max_tokens=4), rank, 2) for rank in range(2)]
    epochs = [{*chained(chained(map(numbers, loaders)))} for _ in range(6)]
    assert {*map(len, epochs)} == {6} and len(set.union(*epochs)) == 7
    with pytest.raises(tb.Error, match="7 records cannot give each of 8 ranks"):
        len(loader_of(single, 0, 8))


@pytest.mark.parametrize("route", ["gzip", "mapped", "generated"])
def test_readers_that_bucket_their_own_rows_resume_anywhere(tmp_path, route):
    data = ROUTES[route](tmp_path, drawn(60, 12)).shuffle(7)
    data = data.bucket("ids", max_tokens=30, pad=0, buffer_size=11).repeat(2)

    def own(rank, **options):
        data.set_epoch(0)
        return loader_of(data, rank, 2, even=False, **options)

    shares = [numbers(own(rank)) for rank in range(2)]
    assert sorted(chained(chained(shares))) == sorted([*range(60)] * 2)
    for steps in range(1, len(shares[1]) + 1):
        begun, state = stopped(own(1), steps)
        assert numbers(begun) + numbers(own(1, state=state)) == shares[1]


def test_resuming_sorts_nothing_that_is_past(tmp_path, monkeypatch):
    data = stored(tmp_path, drawn(900, 12)).shuffle().bucket("ids", max_tokens=30, buffer_size=10)
    _, state = stopped(loader_of(data), 150)
    sorts, batches = [], Limits.batches
    monkeypatch.setattr(Limits, "batches", lambda *given: sorts.append(1) or batches(*given))
    stopped(loader_of(data.options(read_ahead=1), state=state), 1)
    assert 0 < len(sorts) < 5


def test_len_and_count_follow_the_epoch(tmp_path):
    data = stored(tmp_path, drawn(90, 30)).shuffle().bucket("ids", max_tokens=60, buffer_size=9)
    lengths = [(len(data), data.count(), len(numbers(loader(data, 2)))) for _ in range(4)]
    assert all(length == steps and count == 90 for length, count, steps in lengths)
    assert len({*lengths}) > 1
