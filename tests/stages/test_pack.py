import random
from pathlib import Path

import numpy as np
import pytest
import torch
from documents import (
    ROUTES,
    TOKENS,
    documents_of,
    drawn,
    loader_of,
    rows_of,
    segments_of,
    stopped,
    stored,
    tokens_of,
)
from helpers import Arrays, chained, example, ints, loader, write_payloads

import tfbridge as tb
from tfbridge.order import packing
from tfbridge.stages.pack import held, planned

METHODS = ["concat", "best_fit"]


@pytest.fixture
def short_stretches(monkeypatch):
    for module in (held, planned):
        monkeypatch.setattr(module, "STRETCH", 7)


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], packing.Packer.plan
    monkeypatch.setattr(
        packing.Packer, "plan", lambda *given, **named: made.append(1) or plan(*given, **named)
    )
    return made


def joined_and_cut(documents, length):
    rows, room = [], 0
    for document in documents:
        while document:
            if not room:
                rows, room = [*rows, []], length
            rows[-1].append(document[:room])
            document, room = document[room:], max(room - len(document), 0)
    return rows


def best_fit_decreasing(lengths, capacity):
    rooms = []
    for length in sorted(filter(None, lengths), reverse=True):
        room = min((room for room in rooms if room >= length), default=capacity)
        if room < capacity:
            rooms.remove(room)
        rooms.append(room - length)
    return sorted(rooms)


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize("length", [1, 8, 64, 5000])
@pytest.mark.parametrize("route", ROUTES)
def test_concat_equals_plain_python(tmp_path, route, length):
    documents = [[], *drawn(30, 20), *[[]] * 20, *documents_of([150, 8, 0], 1000)]
    data = ROUTES[route](tmp_path, documents).pack(length, ["ids", "labels"], pad={"labels": -100})
    rows = [*iter(data)]
    assert segments_of(rows) == joined_and_cut(documents, length)
    for row in rows:
        assert [*row] == ["ids", "labels", "segment_ids", "positions"]
        assert {(one.dtype, one.shape) for one in row.values()} == {(torch.int64, (length,))}
        assert torch.equal(row["labels"], torch.where(row["ids"] > 0, -row["ids"], -100))
    assert rows_of(iter(data.batch(3))) == rows_of(rows)
    if route in ("planned", "cached"):
        assert len(data) == data.count() == len(rows)


def test_concat_equals_grain(tmp_path):
    import grain

    documents = [one for one in drawn(300, 90) if one]
    theirs = grain.experimental.ConcatThenSplitIterDataset(
        grain.MapDataset.source([{"ids": np.array(one)} for one in documents]).to_iter_dataset(),
        length_struct={"ids": 64},
    )
    theirs, ours = [*theirs], [*stored(tmp_path, documents).pack(64, "ids")]
    for own, name in (
        ("ids", "ids"),
        ("segment_ids", "ids_segment_ids"),
        ("positions", "ids_positions"),
    ):
        assert rows_of(ours, own) == rows_of(theirs, name), own


@pytest.mark.parametrize("route", ROUTES)
def test_best_fit_keeps_documents_whole_and_equals_plain_python(tmp_path, route):
    documents = drawn(200, 32)
    rows = segments_of(ROUTES[route](tmp_path, documents).pack(32, "ids", method="best_fit"))
    assert sorted(chained(rows)) == [one for one in documents if one]
    rooms = sorted(32 - sum(map(len, row)) for row in rows)
    assert rooms == best_fit_decreasing(map(len, documents), 32)
    # Rows do not come longest first.
    assert abs(np.corrcoef([max(map(len, row)) for row in rows], range(len(rows)))[0, 1]) < 0.3


def test_best_fit_fills_99_percent_and_bucket_pads_under_5():
    lengths = np.random.default_rng(0).lognormal(5.5, 1, 20_000).astype(int).clip(1, 2048)
    data = tb.from_generator(lambda _: ({"ids": np.ones(n, np.uint8)} for n in lengths))
    rows = sum(len(one["ids"]) for one in data.pack(2048, "ids", method="best_fit").batch(256))
    assert lengths.sum() / (rows * 2048) > 0.99
    room = sum(one["ids"].numel() for one in data.bucket("ids", max_tokens=32_768, pad=0))
    assert lengths.sum() / room > 0.95


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize("overlong", ["split", "truncate"])
def test_overlong_documents_are_refused_split_or_truncated_on_every_route(tmp_path, overlong):
    documents = documents_of([3, 8, 20, 2, 16, 0, 5, 9, 4, 4])
    starts = range(0, 24, 8) if overlong == "split" else [0]
    pieces = [one[at : at + 8] for one in documents for at in starts if one[at:]]
    results = []
    for route, make in ROUTES.items():
        data = make(tmp_path, documents)
        with pytest.raises(tb.SchemaError, match=r"record 2.*'ids'.*20.*overlong=") as caught:
            [*iter(data.pack(8, "ids", method="best_fit"))]
        assert route in ("generated", "cached") or caught.value.path == data.files[0]
        results.append(segments_of(data.pack(8, "ids", method="best_fit", overlong=overlong)))
    assert sorted(chained(results[0])) == pieces
    assert all(rows == results[0] for rows in results)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("route", ["planned", "gzip"])
def test_very_long_documents_end_a_stretch_early(tmp_path, monkeypatch, route, method):
    monkeypatch.setattr(planned, "_MOST_ROWS", 3)
    monkeypatch.setattr(held, "_MOST_TOKENS", 12)
    documents = drawn(20, 40)
    data = ROUTES[route](tmp_path, documents).pack(4, "ids", method=method, overlong="split")
    whole = [*iter(data.batch(2))]
    assert sorted(tokens_of(whole)) == chained(documents)
    for steps in range(1, len(whole), 7):
        begun, state = stopped(loader_of(data.batch(2)), steps)
        assert rows_of([*begun, *iter(loader_of(data.batch(2), state=state))]) == rows_of(whole)
    if route == "planned":
        assert data.indexed()[:]["ids"].tolist() == rows_of(whole)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("route", ROUTES)
def test_nothing_but_empty_documents_gives_no_row(tmp_path, route, method):
    assert not [*iter(ROUTES[route](tmp_path, [[]] * 5).pack(4, "ids", method=method))]


@pytest.mark.parametrize("route", ["planned", "gzip"])
def test_empty_documents_without_end_are_an_error(tmp_path, monkeypatch, route):
    monkeypatch.setattr("tfbridge.stages.planning._MOST_BARREN", 100)
    with pytest.raises(tb.Error, match="for ever"):
        next(iter(ROUTES[route](tmp_path, [[]] * 50).repeat().pack(4, "ids")))


def test_a_map_that_changes_lengths_is_never_planned_on_stored_ones(tmp_path):
    documents = drawn(20, 9)
    data = stored(tmp_path, documents).map(lambda one: {"ids": [*one["ids"].tolist(), 999]})
    packed = data.pack(8, "ids")
    assert segments_of(packed) == joined_and_cut([[*one, 999] for one in documents], 8)
    with pytest.raises(TypeError):
        len(packed)
    assert "map may change the lengths. Use cache() before pack" in packed.explain()
    tensors = data.map(lambda one: {"ids": torch.tensor(one["ids"])})
    cached = tensors.cache(tmp_path, version=1).pack(8, "ids")
    assert len(cached) == len(segments_of(packed)) and "on facts" in cached.explain()


FAULTS = {
    "unequal": (example(ids=ints(7, 7), mask=ints(1)), r"'mask'.*is 1 and that of 'ids' is 2"),
    "missing": (example(ids=ints(7, 7)), r"'mask'.*is 0 and that of 'ids' is 2"),
    "first missing": (example(mask=ints(1)), r"'mask'.*is 1 and that of 'ids' is 0"),
    "damaged": (b"\xff\xff", "Example"),
}


@pytest.mark.parametrize("shared_by", ["records", "files"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_record_is_named_in_its_place_or_becomes_padding(tmp_path, caplog, fault, shared_by):
    payload, message = FAULTS[fault]
    good = [example(ids=ints(*one), mask=ints(*one)) for one in documents_of([5, 5, 5])]
    path = write_payloads(tmp_path / "a.tfrecord", [*good[:2], payload, good[2]])

    def packed(**options):
        data = tb.TFRecordDataset(path, TOKENS | {"mask": tb.Int((None,))}, **options)
        return data.pack(4, ["ids", "mask"]).shard(by=shared_by)

    rows = iter(packed())
    assert rows_of([next(rows), next(rows)]) == [[1, 2, 3, 4], [5, 6, 7, 8]]
    with pytest.raises(tb.Error, match=f"a.tfrecord, record 2.*{message}"):
        next(rows)
    skipping = packed(on_error="skip").batch(2)
    assert chained(chained(segments_of(skipping))) == list(range(1, 16))
    assert "record 2" in caplog.text
    if shared_by == "records":
        assert rows_of(skipping)[2] == [9, 10, 0, 11] and len(skipping) == 2


def test_a_wrong_declaration_is_reported_before_every_record_is_tried(tmp_path):
    files = stored(tmp_path, drawn(2000, 3)).files
    with pytest.raises(tb.SchemaError, match=r"record \d+.*'ids'"):
        len(tb.TFRecordDataset(files, {"ids": tb.Float((None,))}).pack(4, "ids"))


def test_a_bad_record_that_is_left_out_does_no_harm(tmp_path):
    path = write_payloads(tmp_path / "a.tfrecord", [example(ids=ints(1, 2)), b"\xff"])
    data = tb.TFRecordDataset(path, TOKENS)
    for chosen in (data.take(1), data.select([0]), data.select([True, False])):
        assert rows_of(chosen.pack(2, "ids")) == [[1, 2]]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"text": "a"}, r"record 1, field 'ids'.*needs this field.*\['text'\]"),
        ({"ids": 3}, "record 1, field 'ids'.*no list or array"),
        ({"ids": "abc"}, "record 1, field 'ids'.*no list or array"),
        ({"ids": [0.5]}, "record 1, field 'ids'.*float32.*int64"),
        ({"ids": [[1], [2]]}, "record 1, field 'ids'.*shapes"),
    ],
)
def test_a_function_that_gives_no_document_is_named(second, message):
    with pytest.raises(tb.SchemaError, match=message):
        [*iter(tb.from_generator(lambda _: [{"ids": [1]}, second]).pack(4, "ids"))]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((0, "ids"), {}, "length must be at least 1"),
        ((4, "tokens"), {}, "pack names the field 'tokens'"),
        ((4, []), {}, "a field or several"),
        ((4, "positions"), {}, "makes 'positions' itself"),
        ((4, "ids"), {"method": "first_fit"}, "method must be one of"),
        ((4, "ids"), {"overlong": "truncate"}, "best_fit"),
        ((4, "ids"), {"pad": {"mask": 0}}, "pad names the field 'mask'"),
        ((4, "ids"), {"pad": "0"}, "pad is a number"),
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        stored(tmp_path, [[1], [2]]).pack(*arguments, **options)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.bfloat16, torch.bool])
def test_items_keep_their_type_and_shape(dtype):
    documents = [torch.ones(n, 2, dtype=dtype) for n in (3, 0, 2)]
    data = tb.from_generator(lambda _: ({"x": one} for one in documents)).pack(4, "x")
    (batch,) = iter(data.batch(2))
    assert batch["x"].dtype == dtype
    assert batch["x"].tolist() == [[[1, 1]] * 4, [[1, 1]] + [[0, 0]] * 3]


def test_any_source_and_a_zip_can_be_planned(tmp_path):
    fixed = tb.Dataset(Arrays(weights=np.arange(1, 13, dtype=np.float32).reshape(4, 3)))
    assert rows_of(fixed.pack(8, "weights"), "weights") == [
        [*range(1, 9)],
        [9, 10, 11, 12, 0, 0, 0, 0],
    ]
    data = tb.zip([stored(tmp_path, documents_of([3] * 4)), fixed]).shuffle()
    packed = data.pack(5, ["ids", "weights"]).batch(3)
    (batch,) = packed
    assert len(packed) == 1 and batch["ids"].tolist() == batch["weights"].tolist()


def test_a_row_has_draws_of_its_own_on_either_route(tmp_path):
    def draws(route):
        data = ROUTES[route](tmp_path, documents_of([40, 3])).pack(4, "ids")
        return [*iter(data.random_map(lambda row, rng: rng.random()))]

    assert len({*draws("planned")}) == 11 and draws("planned") == draws("gzip")


def recipe(draw, folder):
    """A planned chain around pack, and the tokens of one pass."""
    first, second = drawn(40, 12, draw.randrange(9)), drawn(15, 12, first=1000)
    data, other = stored(folder, first), stored(folder, second, name="other")
    tokens = chained(first)
    if draw.random() < 0.7:
        data = data.shuffle(draw.choice([None, 9]), seed=draw.randrange(9))
    options = {"method": draw.choice(METHODS), "overlong": "split"}
    join = draw.choice([None, tb.mix, tb.concatenate])
    tokens += chained(second) * bool(join)
    if join and draw.random() < 0.5:
        data = join([data.pack(8, "ids", **options), other.shuffle().pack(8, "ids", **options)])
    else:
        data = (join([data, other]) if join else data).pack(8, "ids", **options)
    for stage in draw.sample(["shuffle", "buffer", "repeat", "map"], draw.randint(0, 2)):
        tokens *= 3 if stage == "repeat" else 1
        data = {
            "shuffle": data.shuffle(),
            "buffer": data.shuffle(5),
            "repeat": data.repeat(3),
            "map": data.map(dict),
        }[stage]
    return data, sorted(tokens)


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize("seed", range(60))
def test_a_planned_chain_keeps_every_promise(tmp_path, seed):
    draw = random.Random(seed)
    data, tokens = recipe(draw, tmp_path)
    data.set_epoch(draw.randrange(3))
    ranks, later = draw.sample([1, 2, 3], 2)
    times, workers = draw.choice([1, 1, 2]), 2 * (seed % 10 == 0)

    def loaders(ranks, **options):
        batches = data.batch(6 // ranks).repeat(times)
        batches.set_epoch(seed % 3)
        return [loader_of(batches, rank, ranks, **options) for rank in range(ranks)]

    lengths = [*map(len, loaders(ranks))]
    shares = [[*iter(one)] for one in loaders(ranks, workers=workers)]
    assert [*map(len, shares)] == lengths == lengths[:1] * ranks
    assert sorted(tokens_of(chained(shares))) == sorted(tokens * times)

    steps = draw.randrange(1, lengths[0] - 2)
    _, state = stopped(draw.choice(loaders(ranks)), steps)
    rest = [[*iter(one)] for one in loaders(later, state=state)]
    assert len({*map(len, rest)}) == 1
    before = chained(share[steps:] for share in shares)
    assert sorted(rows_of(chained(rest))) == sorted(rows_of(before))
    if times == 1:
        assert rows_of(one[0] for one in rest) == rows_of(one[steps] for one in shares)


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("route", ["gzip", "mapped", "generated"])
def test_readers_that_pack_their_own_rows_resume_anywhere(tmp_path, route, method):
    documents = drawn(40, 12)
    data = ROUTES[route](tmp_path, documents).shuffle(5)
    data = data.pack(8, "ids", method=method, overlong="split").shuffle(3).repeat(2).batch(3)
    data.set_epoch(0)

    def loader(rank, **options):
        data.set_epoch(0)
        return loader_of(data, rank, 2, even=False, **options)

    shares = [[*iter(loader(rank))] for rank in range(2)]
    assert sorted(tokens_of(chained(shares))) == sorted(chained(documents) * 2)
    for steps in range(1, len(shares[1]) + 1):
        begun, state = stopped(loader(1), steps)
        assert rows_of([*begun, *iter(loader(1, state=state))]) == rows_of(shares[1])


CHAINS = {
    "alone": lambda pack, a, b: pack(a.shuffle()),
    "of a mix": lambda pack, a, b: pack(tb.mix([a.shuffle().repeat(), b.shuffle().repeat()])),
    "mixed": lambda pack, a, b: tb.mix([pack(a.shuffle()), pack(b.shuffle())]),
    "repeated": lambda pack, a, b: pack(a.take(60).shuffle()).repeat(),
}


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("chain", CHAINS)
def test_resuming_plans_nothing_that_is_past(tmp_path, plans, chain, method):
    a, b = stored(tmp_path, drawn(700, 8)), stored(tmp_path, drawn(700, 8), name="other")
    data = CHAINS[chain](lambda one: one.pack(8, "ids", method=method), a, b)
    data = data.batch(2).options(read_ahead=1)
    (*_, expected), _ = stopped(loader_of(data), 151)
    data.set_epoch(0)
    _, state = stopped(loader_of(data), 150)
    plans.clear()
    assert rows_of(stopped(loader_of(data, state=state), 1)[0]) == rows_of([expected])
    assert 0 < len(plans) < 16 and len(str(state)) < 1000


def varying(folder):
    return stored(folder, drawn(60, 8)).shuffle().pack(8, "ids", method="best_fit")


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize(
    "wrap",
    [lambda data: data, tb.Loader, loader, lambda data: loader(data, 2, persistent_workers=True)],
    ids=["bare", "Loader", "DataLoader", "workers"],
)
def test_len_describes_the_pass_in_progress_or_else_the_next(tmp_path, wrap):
    data, lengths = wrap(varying(tmp_path)), []
    for _ in range(5):
        lengths.append(len(data))
        during = [len(data) for _ in iter(data)]
        assert len(during) == lengths[-1]
        assert {*during[:-6]} == {lengths[-1]}  # a DataLoader's workers end a few steps ahead
    assert len({*lengths}) > 1


@pytest.mark.usefixtures("short_stretches")
def test_len_plans_an_epoch_once_and_sees_a_changed_file(tmp_path, plans):
    data = varying(tmp_path)
    length, planned_first = len(data), len(plans)
    assert (len(data.batch(1)), data.count(), len(plans)) == (length, length, planned_first)
    for path in data.files:
        Path(path).unlink()
    stored(tmp_path, documents_of([8] * 4))
    assert len(data) == 4


@pytest.mark.usefixtures("short_stretches")
def test_counts_follow_each_epoch_through_later_stages(tmp_path):
    rows, plain = varying(tmp_path), stored(tmp_path, drawn(9, 8), name="other").pack(8, "ids")
    sampled = stored(tmp_path, drawn(30, 8), name="sampled").sample([1] * 30).pack(8, "ids")
    for data in (
        rows.repeat(20).shuffle().batch(4),
        rows.batch(4).repeat(3).take(20),
        rows.batch(1).repeat(9).skip(260),
        tb.mix([rows, plain.repeat()], stop="first").batch(4),
        (rows + plain).take(38).batch(4),
        sampled.batch(2),
    ):
        for _ in range(3):
            assert (len(data), data.count()) == (len(all := [*iter(data)]), len(rows_of(all)))


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize("method", METHODS)
def test_packed_rows_can_be_looked_up_split_zipped_and_cached(tmp_path, method):
    data = stored(tmp_path, drawn(60, 8)).pack(8, "ids", method=method)
    rows = rows_of(data)
    order = np.random.default_rng(0).permutation(len(rows))
    assert data.indexed()[order]["ids"].tolist() == [rows[at] for at in order]
    assert sorted(chained(rows_of(part) for part in data.split([0.5, 0.5]))) == sorted(rows)
    assert rows_of(tb.zip([data, tb.Dataset(Arrays(n=order))]).batch(4)) == rows
    cached = data.cache(tmp_path)
    assert rows_of(cached) == rows and torch.equal(
        cached.column("positions"), data.indexed()[:]["positions"]
    )
    assert [*next(iter(cached.batch(2, pad=0)))] == ["ids", "segment_ids", "positions"]
    assert sorted(tokens_of(data.pack(20, "ids"))) == sorted(filter(None, chained(rows)))


def test_planned_rows_beside_a_stream_are_each_delivered_once(tmp_path):
    rows = stored(tmp_path, documents_of([5] * 8)).pack(4, "ids")
    with tb.TFRecordWriter(tmp_path / "rows.gz", compression="gzip") as writer:
        for row in stored(tmp_path, documents_of([4] * 5, 41), name="other").pack(4, "ids"):
            writer.write(row)
    data = (rows + tb.TFRecordDataset(tmp_path / "rows.gz")).shuffle().batch(2)
    shares = [tokens_of(loader_of(data, rank, 3, even=False)) for rank in range(3)]
    assert sorted(chained(shares)) == list(range(1, 61))


def test_the_first_row_does_not_wait_for_the_last_file(tmp_path, monkeypatch):
    monkeypatch.setattr(planned, "STRETCH", 7)
    data = stored(tmp_path, documents_of([4] * 2000)).pack(4, "ids").batch(1).options(read_ahead=1)
    Path(data.files[1]).write_bytes(b"\1" * 64)
    assert rows_of([next(iter(data))]) == [[1, 2, 3, 4]]


def test_inputs_of_two_types_are_named(tmp_path):
    files = stored(tmp_path, drawn(9, 8)).files
    each = [
        tb.TFRecordDataset(files, {"ids": tb.Int((None,), dtype=one)}) for one in ("int32", "int64")
    ]
    with pytest.raises(tb.SchemaError, match="declare one dtype"):
        [*tb.mix(each).pack(8, "ids")]


@pytest.mark.usefixtures("short_stretches")
def test_a_loop_that_counts_to_another_epochs_length_is_stopped(tmp_path):
    def epochs(data, length_of):
        batches = None
        for epoch in range(8):
            length, batches = length_of(data, epoch), iter(data)
            yield len(tokens_of([next(batches) for _ in range(length)]))

    def after_set_epoch(data, epoch):
        data.set_epoch(epoch)
        return len(data)

    data = varying(tmp_path)
    for one in (data, tb.Loader(data)):
        assert len({*epochs(one, after_set_epoch)}) == 1
    lengths = [after_set_epoch(data, epoch) for epoch in range(8)]
    once = tb.Loader(data)
    shortest = after_set_epoch(once, lengths.index(min(lengths)))
    with pytest.raises(tb.Error, match="read each to its end"):
        [*epochs(once, lambda *_: shortest)]
