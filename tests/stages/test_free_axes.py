"""Sizes that vary along any axis."""

import numpy as np
import pytest
import torch
from helpers import Arrays, drain, items

import tfbridge as tb


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def stored(folder, feature, shapes):
    with tb.TFRecordWriter(folder / "a", features={"x": feature}) as writer:
        for shape in shapes:
            writer.write({"x": counting(*shape)})
    return tb.TFRecordDataset(folder / "a", {"x": feature})


def made(shapes):
    data = tb.Dataset(Arrays(n=np.arange(len(shapes))))
    return data.map(lambda one: {"x": torch.from_numpy(counting(*shapes[one["n"]]))})


def check_padded(batches, shapes, axes):
    rows = [pair for one in batches for pair in zip(one["x"], one["x_lengths"], strict=True)]
    for (row, lengths), shape in zip(rows, shapes, strict=True):
        assert lengths.tolist() == np.array(shape)[axes].tolist()
        assert np.array_equal(row[tuple(map(slice, shape))], counting(*shape))
        assert (row == -1).sum() == row.numel() - np.prod(shape)


MESH = 3, None, 2


@pytest.mark.parametrize(
    "feature", [tb.Float(MESH), tb.Raw("float32", MESH), tb.SerializedTensor("float32", MESH)]
)
def test_a_mesh(tf, tmp_path, feature):
    shapes = [(3, nodes, 2) for nodes in (4, 4, 0, 7, 5)]
    data = stored(tmp_path, feature, shapes)
    assert items(data, "x") == [counting(*shape).tolist() for shape in shapes]
    assert [type(batch["x"]) for batch in data.batch(2)] == [list] * 3
    for chain in (data, data.filter(lambda _: True), data.cache(), data.map(dict)):
        check_padded(chain.batch(2, pad=-1), shapes, 1)
    assert items(data.windows({"x": 0}), "x")[-1] == counting(3, 5, 2)[-1].tolist()
    assert next(iter(data.skip(3).windows({"x": [0, 1]}).batch(6, pad=0)))["x"].shape == (
        6,
        2,
        7,
        2,
    )
    reference = tb.parity.tf_data_reference(data.files, {"x": feature}, batch_size=1)
    assert tb.parity.compare(data.batch(1), reference)


def test_serialised_tensors_of_any_shape(tf, tmp_path):
    shapes = [(2, 3), (2, 3), (4, 1), (1, 5), (0, 2)]
    with tb.TFRecordWriter(tmp_path / "a") as writer:
        for shape in shapes:
            writer.write({"x": tf.io.serialize_tensor(counting(*shape)).numpy()})
    data = tb.TFRecordDataset(tmp_path / "a", {"x": tb.SerializedTensor("float32", (None, None))})
    check_padded(data.batch(2, pad=-1), shapes, [0, 1])
    with pytest.raises(tb.SchemaError, match=r"record 2.*float32 \[4, 1\]"):
        drain(tb.TFRecordDataset(data.files, {"x": tb.SerializedTensor("float32", (2, None))}))


@pytest.mark.parametrize("threads", [1, 4])
def test_spectrograms_keep_their_axis_where_a_batch_does_not_show_it(threads):
    shapes = [(8, frames) for frames in (3, 5, 4, 4, 9)]
    check_padded(made(shapes).batch(2, pad=-1).options(threads), shapes, 1)


def test_a_reader_that_starts_at_a_lone_row_finds_the_same_axis():
    shapes = [(8, frames) for frames in (3, 5, 4, 6, 9)]
    check_padded(made(shapes).batch(2, pad=-1).skip(2), shapes[4:], 1)
    check_padded(iter(tb.Loader(made(shapes).batch(4, pad=-1), num_workers=2)), shapes, 1)
    check_padded(made(shapes).batch(1, pad=-1), shapes, 1)


def test_a_first_batch_that_hides_the_axis_is_found_out():
    shapes = [(8, frames) for frames in [4] * 40 + [5, 5]]
    with pytest.raises(tb.SchemaError, match=r"record 40.*axis=\{'x': 1\}"):
        drain(made(shapes).batch(2, pad=-1))
    check_padded(made(shapes).batch(2, pad=-1, axis={"x": 1}), shapes, 1)
    check_padded(made(shapes).batch(1, pad=-1, axis={"x": -1}), shapes, 1)


def test_what_cannot_be_done_is_refused():
    with pytest.raises(ValueError, match="only one unknown size"):
        tb.Raw("float32", (None, None))
    spectrograms = made([(8, 3), (8, 5)])
    with pytest.raises(tb.SchemaError, match=r"batch\(pad=0\)"):
        drain(spectrograms.batch(2))
    with pytest.raises(tb.SchemaError, match="bucket measures the first axis"):
        drain(spectrograms.bucket("x", batch_size=2, pad=0))
    with pytest.raises(ValueError, match="bucket measures the first axis"):
        spectrograms.bucket("x", batch_size=2, pad=0, axis={"x": 1})
    with pytest.raises(ValueError, match="has 2 axes"):
        drain(spectrograms.batch(2, pad=0, axis={"x": 2}))
    with pytest.raises(ValueError, match="needs pad="):
        spectrograms.batch(2, axis={"x": 1})


def test_rows_of_a_ragged_are_chosen_as_a_tensors_are():
    inner = tb.Ragged(torch.arange(6), torch.tensor([0, 1, 3, 3, 6]))
    for rows in (inner, tb.Ragged(inner, torch.tensor([0, 2, 2, 3, 4]))):
        listed = rows.tolist()
        for index in (
            [3, -4, 3],
            [],
            [True, False, True, True],
            np.array([2]),
            slice(None, None, -2),
        ):
            expected = [listed[row] for row in np.arange(4)[index]]
            assert rows[index].tolist() == expected
            if isinstance(index, list) and index:
                assert rows[torch.tensor(index)].tolist() == expected
        for wrong in ([4], [True], torch.zeros(1, 1, dtype=torch.int64)):
            with pytest.raises(IndexError):
                rows[wrong]
    assert inner.padded(-1, length=4)[1].tolist() == [1, 2, -1, -1]
    with pytest.raises(ValueError, match="row 3 has 3 items"):
        inner.padded(length=2)
