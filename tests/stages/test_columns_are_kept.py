"""Rows that wait in a buffer, or pass through a mix, come out as they went in."""

import threading
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import Arrays, encoded, flat, loader, numbered, photo

import tfbridge as tb
from tfbridge.columns import kinds

VALUES = {
    "int": lambda n: n,
    "huge int": lambda n: n << 70,
    "float": lambda n: n / 3,
    "bool": lambda n: n % 2 == 0,
    "int or float": lambda n: n if n % 2 else n / 2,
    "numpy number": np.float16,
    "array": lambda n: np.full((2, 3), n, np.int16),
    "array of no axes": np.array,
    "large array": lambda n: np.full(3000, n),
    "tensor": lambda n: torch.full((2,), n),
    "bfloat16": lambda n: torch.tensor(n, dtype=torch.bfloat16),
    "lengths": lambda n: torch.arange(n // 20 + 1),
    "text": str,
    "dict": lambda n: {"a": n, "b": {"c": str(n)}, "d/e": {}},
    "tuple": lambda n: (n, str(n)),
}


def described(value):
    if isinstance(value, dict):
        return {key: described(one) for key, one in value.items()}
    plain = value.tolist() if hasattr(value, "tolist") else repr(value)
    return type(value), getattr(value, "dtype", None), plain


@pytest.mark.parametrize("name", VALUES)
def test_a_users_values_keep_their_types(name):
    examples = [{"id": n, "value": VALUES[name](n)} for n in range(60)]
    data = tb.Dataset(Arrays(id=np.arange(6))).flat_map(lambda one: examples[one["id"] :: 6])
    for chain in (data.shuffle(25), tb.from_generator(lambda shard: examples).shuffle(25)):
        single = sorted(chain, key=lambda one: one["id"])
        assert [*map(described, single)] == [*map(described, examples)]
        for batch in chain.batch(8) if name != "huge int" else ():
            expected = tb.collate([examples[n] for n in batch["id"].tolist()])
            assert described(batch) == described(expected)


def test_a_buffer_of_small_examples_holds_no_object_for_each():
    def wide(one):
        return [{f"f{n}": np.int64(n) for n in range(40)} for _ in range(200)]

    data = tb.Dataset(Arrays(id=np.arange(200))).flat_map(wide).shuffle(20_000).batch(4)
    tracemalloc.start()
    try:
        next(batches := iter(data.options(threads=1, read_ahead=1)))
        assert tracemalloc.get_traced_memory()[0] < 25e6  # as dicts they would take 90 MB
        batches.close()
    finally:
        tracemalloc.stop()


def declared(folder, compression=None):
    features = {
        "id": tb.Int(),
        "tokens": tb.Int((None,)),
        "name": tb.Text(),
        "image": tb.Image(),
        "half": tb.Float((2,), dtype="bfloat16"),
    }
    with tb.TFRecordWriter(folder / f"data{compression}", compression=compression) as writer:
        for n in range(50):
            image = encoded(photo(4, 4, seed=n), "PNG")
            writer.write(
                {"id": n, "tokens": [n] * 3, "name": str(n), "image": image, "half": [n, 0.5]}
            )
    return tb.TFRecordDataset(writer.files, features)


def rows_of(batch):
    assert isinstance(batch["tokens"], tb.Ragged)
    columns = [one if isinstance(one, list) else one.tolist() for one in batch.values()]
    return [*zip(*columns, strict=True)]


CHAINS = {
    "mix": lambda plain, packed: tb.mix([plain.shuffle(), plain]),
    "each reader's mix": lambda plain, packed: tb.mix([plain, packed.shuffle()]).shuffle(9),
    "filter": lambda plain, packed: plain.repeat(2).filter(lambda b: b["id"] >= 0, batched=True),
    "two filters": lambda plain, packed: (
        tb.mix([plain, packed]).filter(lambda b: b["id"] >= 0, batched=True, fields="id").shuffle(9)
    ).filter(lambda b: b["id"] < 99, batched=True),
}


@pytest.mark.parametrize("name", CHAINS)
def test_no_single_example_is_made_on_the_way_to_a_batch(tmp_path, monkeypatch, name):
    plain, packed = declared(tmp_path), declared(tmp_path, "gzip")
    (expected,) = map(rows_of, plain.batch(50))
    made, each_row = [], kinds.each_row
    monkeypatch.setattr(kinds, "each_row", lambda *a: made.append(len(r := each_row(*a))) or r)
    batches = CHAINS[name](plain, packed).batch(8)
    assert sorted(row for batch in batches for row in rows_of(batch)) == sorted(expected * 2)
    assert set(made) <= {1} and len(made) <= 15  # a buffer weighs its first row


@pytest.mark.parametrize("wrap", [tb.Loader, loader])
def test_a_variable_length_survives_functions_buffers_and_workers(tmp_path, wrap):
    data = declared(tmp_path).flat_map(lambda one: [one] * 5).filter(bool).shuffle(30)
    assert all(isinstance(batch["tokens"], tb.Ragged) for batch in data.batch(8))
    arrived = tb.Loader(data, num_workers=1) if wrap is tb.Loader else loader(data, 1)
    assert isinstance(tb.collate([*islice(arrived, 4)])["tokens"], tb.Ragged)


def test_inputs_that_differ_are_mixed_as_examples():
    short, long = (tb.Dataset(Arrays(id=np.ones((9, size), np.int64))) for size in (2, 3))
    (batch,) = tb.mix([short, long]).batch(18)
    assert sorted(batch["id"].lengths.tolist()) == [2] * 9 + [3] * 9
    other = tb.Dataset(Arrays(x=np.arange(9)))
    assert sorted(key for one in tb.mix([short, other]) for key in one) == ["id"] * 9 + ["x"] * 9
    with pytest.raises(tb.SchemaError, match="different fields"):
        list(tb.mix([short, other]).batch(18))


def test_a_mix_has_one_pool_however_many_inputs(tmp_path):
    data, before = numbered(tmp_path, [3000] * 3, "gzip"), threading.active_count()
    batches = iter(tb.mix([data.filter(bool).shuffle(9)] * 12).batch(64).options(threads=2))
    assert len(flat(islice(batches, 9))) == 9 * 64
    assert threading.active_count() - before <= 6


def test_a_name_with_a_slash_and_a_nested_field_stay_apart():
    slashed = tb.Dataset(Arrays(**{"a/b": np.arange(64)}))
    nested = tb.Dataset(Arrays(id=np.arange(8))).flat_map(lambda one: [{"a": {"b": one["id"]}}] * 8)
    assert Counter(next(iter(one)) for one in tb.mix([slashed, nested])) == {"a/b": 64, "a": 64}


def test_what_a_function_does_to_its_example_does_not_depend_on_grouping():
    def tagged(one):
        one["id"].note = "mine"
        return [one]

    data = tb.Dataset(Arrays(id=np.arange(200))).flat_map(tagged)
    kept = data.filter(lambda one: one.update(new=1) is None)
    assert {(tuple(one), one["id"].note) for one in kept} == {(("id",), "mine")}
