import numpy as np
import pytest
import torch
from documents import ROUTES, documents_of, stored

import tfbridge as tb

DOCUMENTS = documents_of([2, 0, 3, 2, 2, 2])


def of(*examples):
    return tb.from_generator(lambda _: examples)


@pytest.mark.parametrize("route", ROUTES)
def test_variable_fields_become_dense_with_their_lengths_in_every_batch(tmp_path, route):
    data = ROUTES[route](tmp_path, DOCUMENTS)
    for one in (data, data.filter(bool), data.map(dict).filter(bool)):
        first, second = iter(one.batch(3, pad=-1))
        assert [*first] == [*second] == ["ids", "ids_lengths", "labels", "labels_lengths", "number"]
        assert first["ids"].tolist() == [[1, 2, -1], [-1] * 3, [3, 4, 5]]
        assert (
            first["ids_lengths"].tolist() == [2, 0, 3] and second["ids_lengths"].tolist() == [2] * 3
        )
        assert first["number"].tolist() == [0, 1, 2] and first["ids"].dtype == torch.int64


def test_fields_that_are_not_named_stay_as_they_were(tmp_path):
    batch = next(iter(stored(tmp_path, DOCUMENTS).batch(2, pad={"labels": -100})))
    assert batch["labels"].tolist() == [[-1, -2], [-100, -100]]
    assert isinstance(batch["ids"], tb.Ragged) and "ids_lengths" not in batch


def test_fixed_fields_text_and_nested_sequences(tmp_path):
    with tb.TFRecordWriter(path := tmp_path / "a.tfrecord") as writer:
        writer.write({"fixed": [1, 2], "words": ["a"]}, sequences={"steps": [[1], [2, 3]]})
        writer.write({"fixed": [3, 4], "words": ["b", "c"]}, sequences={"steps": [[4]]})
    features = {"fixed": tb.Int((2,)), "words": tb.Text((None,))}
    data = tb.TFRecordDataset(path, features, sequence_features={"steps": tb.Int((None,))})
    for one in (data, data.map(dict)):
        (batch,) = one.batch(2, pad=0)
        assert batch["words"] == [["a"], ["b", "c"]] and batch["fixed"].tolist() == [[1, 2], [3, 4]]
        assert batch["steps"].tolist() == [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]
        assert batch["steps_lengths"].tolist() == [2, 1]
        assert ("fixed_lengths" in batch) == (one is not data)


def test_a_functions_values_in_nested_dicts():
    data = of(
        {"a": {"x": [0.5]}, "y": np.ones((1, 2), np.int8)},
        {"a": {"x": [1, 2]}, "y": np.ones((0, 2), np.int8)},
    )
    (batch,) = iter(data.batch(2, pad={"a/x": float("-inf"), "y": 7}))
    assert (
        batch["a"]["x"].tolist() == [[0.5, -np.inf], [1, 2]]
        and batch["a"]["x"].dtype == torch.float32
    )
    assert batch["a"]["x_lengths"].tolist() == [1, 2]
    assert batch["y"].tolist() == [[[1, 1]], [[7, 7]]] and batch["y"].dtype == torch.int8


def test_multiple_rounds_every_field_that_is_padded():
    data = of(*[{"ids": [1] * 3, "mask": [1] * 3, "vector": np.ones(5)}] * 2)
    for pad, widths in ((0, [4, 4, 8]), ({"ids": 0, "mask": 0}, [4, 4, 5])):
        (batch,) = iter(data.bucket("ids", batch_size=2, pad=pad, multiple=4))
        assert [batch[name].shape[1] for name in ("ids", "mask", "vector")] == widths


def test_tuples_are_padded_and_a_missing_value_is_named():
    (batch,) = iter(of({"x": (1,)}, {"x": (2, 3)}).batch(2, pad=0))
    assert batch["x"].tolist() == [[1, 0], [2, 3]]
    with pytest.raises(tb.SchemaError, match="record 0, field 'x'"):
        next(iter(of({"x": None}, {"x": [1]}).batch(2, pad=0)))


@pytest.mark.parametrize(
    ("example", "pad", "message"),
    [
        ({"x": np.ones(1, np.uint16)}, -100, "'x' is uint16, which cannot hold the pad value -100"),
        ({"x": [1]}, 0.5, "cannot hold the pad value 0.5"),
        ({"x": np.ones(1, np.float16)}, 1e9, "cannot hold"),
        ({"x": [1], "x_lengths": 1}, 0, "'x_lengths', which is a field already"),
        ({"x": [1]}, {"y": 0}, "pad names the field 'y'"),
        ({"x": "text"}, {"x": 0}, "record 0, field 'x'.*no list or array"),
        ((1, 2), 0, "dicts"),
    ],
)
def test_what_cannot_be_padded_is_refused(example, pad, message):
    with pytest.raises((ValueError, TypeError, tb.SchemaError), match=message):
        next(iter(of(example, example).batch(2, pad=pad)))


def test_collate_gets_the_examples_as_they_are(tmp_path):
    examples = [{"x": np.ones((n, n)), "n": n} for n in range(1, 9)]
    batches = [*iter(of(*examples).batch(5, collate=tuple).map(list))]
    assert [[(one["n"], one["x"].shape[1]) for one in batch] for batch in batches] == [
        [(n, n) for n in own] for own in (range(1, 6), range(6, 9))
    ]
    assert {type(one["n"]) for one in batches[0]} == {int}
    data = stored(tmp_path, DOCUMENTS).batch(
        4, collate=lambda rows: [one["ids"].tolist() for one in rows]
    )
    assert len(data) == 2 and [*data] == [DOCUMENTS[:4], DOCUMENTS[4:]]


def test_collate_names_its_batch_in_an_error_and_excludes_pad(tmp_path):
    data = stored(tmp_path, DOCUMENTS)
    with pytest.raises(
        ZeroDivisionError, match="collate function, in a batch that starts at record 0"
    ):
        next(iter(data.batch(2, collate=lambda rows: 1 / 0)))
    with pytest.raises(ValueError, match="cannot be given with pad"):
        data.batch(2, pad=0, collate=list)
