import tracemalloc

import numpy as np
import pytest
import torch
from helpers import Arrays, chained, encoded, flat, items, photo

import tfbridge as tb
from tfbridge.runtime import reading
from tfbridge.vision import RandomCrop

IDS = np.arange(300)


def numbers():
    return tb.Dataset(Arrays(id=IDS, twice=2.0 * IDS))


@pytest.fixture
def pictures(tmp_path):
    """Those of odd ids cannot be decoded."""
    features = {"id": tb.Int(), "image": tb.Image(), "name": tb.Text(), "tags": tb.Int((None,))}
    with tb.TFRecordWriter(tmp_path / "data") as writer:
        for n in range(40):
            image = b"\x89PNG cut" if n % 2 else encoded(photo(6 + n % 3, 7, seed=n), "PNG")
            writer.write({"id": n, "image": image, "name": f"n{n}", "tags": [n] * 2})
    return lambda **options: tb.TFRecordDataset(writer.files, features, **options)


@pytest.mark.parametrize("fields", [None, "id", ["id", "twice"]])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("before", [lambda data: data, lambda data: data.map(dict).map(dict)])
def test_every_kind_of_filter_gives_the_same_rows_and_draws(before, batched, fields):
    seen = set()

    def keep(value):
        seen.add(tuple(value))
        return value["id"] % 3 == 0

    def finished(data):
        data = data.shuffle(20).random_map(lambda one, rng: {**one, "draw": rng.integers(99)})
        return [items(data.batch(7).shard(world_size=1), name) for name in ("id", "twice")]

    ids, twice = finished(before(numbers()).filter(keep, batched=batched, fields=fields))
    assert seen == {("id",) if fields == "id" else ("id", "twice")}
    assert [ids, twice] == finished(numbers().filter(keep))
    assert sorted(chained(ids)) == IDS[::3].tolist()


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("transform_first", [False, True])
def test_a_dropped_rows_image_is_never_decoded(pictures, batched, transform_first):
    def crop(data):
        return data.transform({"image": [RandomCrop((4, 4))]})

    data = crop(pictures()) if transform_first else pictures()
    data = data.filter(lambda one: one["id"] % 2 == 0, batched=batched, fields=["id"]).shuffle(5)
    (batch,) = (data if transform_first else crop(data)).batch(99)
    assert batch["image"].shape == (20, 4, 4, 3)
    assert batch["name"] == [f"n{n}" for n in batch["id"].tolist()]
    assert batch["tags"].tolist() == [[n] * 2 for n in batch["id"].tolist()]
    with pytest.raises(tb.CorruptDataError, match="record 1, "):
        list(pictures().filter(lambda one: one["id"] % 2 == 0))


def test_a_kept_row_that_is_damaged_is_named_or_skipped(pictures):
    def low(one):
        return one["id"] < 6

    with pytest.raises(tb.CorruptDataError, match=r"data, record 1, .*'image'"):
        list(pictures().filter(low, fields="id"))
    loader = tb.Loader(pictures(on_error="skip").filter(low, fields="id"))
    assert (flat(loader), loader.stats()["skipped"]) == ([0, 2, 4], 3)


def test_fields_that_a_batched_filter_does_not_see_need_not_make_a_batch():
    data = numbers().map(lambda one: {**one, "image": torch.zeros(3, int(one["id"]) + 1, 1)})
    assert flat(data.filter(lambda b: b["id"] > 296, batched=True, fields="id")) == [297, 298, 299]


def test_fields_may_lie_in_nested_dicts():
    data = numbers().map(lambda one: {"id": one["id"], "a": {"b": one["id"], "c": 0}})
    for fields, expected in (("a/b", ["b"]), ("a", ["b", "c"])):

        def keep(one, expected=expected):
            return (list(one), list(one["a"])) == (["a"], expected) and one["a"]["b"] < 3

        assert flat(data.filter(keep, fields=fields)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "function", "error", "words"),
    [
        ({"batched": True}, lambda batch: True, TypeError, "True or False for each row"),
        ({"batched": True}, lambda batch: batch["id"], TypeError, "not int64 values"),
        ({"batched": True}, lambda batch: [True] * 999, ValueError, "999 values for a batch of"),
        ({"fields": ["ix"]}, bool, ValueError, r"filter names the field 'ix'.*'id', 'twice'"),
        ({"fields": []}, bool, TypeError, "one or more fields"),
    ],
)
def test_a_wrong_filter_is_explained(options, function, error, words):
    with pytest.raises(error, match=words):
        list(numbers().filter(function, **options))


KEEPERS = {
    "filter": lambda data, keep: data.filter(keep),
    "batched": lambda data, keep: data.filter(keep, batched=True),
    "after a map": lambda data, keep: data.map(dict).filter(keep),
    "after unlike inputs": lambda data, keep: tb.mix([data, data.map(dict)]).filter(keep),
    "flat_map": lambda data, keep: data.flat_map(lambda one: [one] * int(keep(one))),
}


@pytest.mark.parametrize("name", KEEPERS)
def test_kept_rows_keep_no_dropped_ones_alive(name, monkeypatch):
    monkeypatch.setattr(reading, "_TASK_BYTES", 4 << 20)
    source = Arrays(id=np.arange(200), pixels=np.zeros((200, 100_000), np.uint8))
    data = KEEPERS[name](tb.Dataset(source).repeat(40), lambda one: one["id"] % 40 == 0)
    tracemalloc.start()
    try:
        next(iter(data.shuffle(150).batch(2).options(threads=1, read_ahead=1)))
        assert tracemalloc.get_traced_memory()[1] < 60e6  # of 600 MB that were read
    finally:
        tracemalloc.stop()


def test_a_filter_that_is_random_resumes_with_no_row_twice():
    data = numbers().filter(lambda one: torch.rand(()) < 0.5).batch(8)
    first, second = tb.Loader(data), tb.Loader(data)
    batches = iter(first)
    seen = flat([next(batches) for _ in range(9)])
    second.load_state_dict(first.state_dict())
    rest = flat(second)
    assert max(seen) < min(rest) < max(seen) + 40
