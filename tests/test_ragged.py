import pickle

import pytest
import torch

import tfbridge as tb

ROWS = [[1, 2], [], [3, 4, 5]]


@pytest.fixture
def ragged():
    return tb.collate([torch.tensor(row, dtype=torch.int64) for row in ROWS])


def test_rows_are_indexed_sliced_and_iterated(ragged):
    assert (len(ragged), ragged.lengths.tolist(), ragged.offsets.tolist()) == (
        3,
        [2, 0, 3],
        [0, 2, 2, 5],
    )
    assert [ragged[row].tolist() for row in (0, 1, -1)] == ragged.tolist() == ROWS
    assert ragged[1:].tolist() == ROWS[1:]
    assert pickle.loads(pickle.dumps(ragged)).tolist() == ROWS
    with pytest.raises(IndexError):
        ragged[3]


def test_padded_and_nested(ragged):
    assert ragged.padded(-1).tolist() == [[1, 2, -1], [-1, -1, -1], [3, 4, 5]]
    assert [row.tolist() for row in ragged.nested().unbind()] == ROWS
    twice = tb.collate([ragged[:1], ragged[1:]])
    assert twice.padded().tolist() == [[[1, 2, 0], [0, 0, 0]], [[0, 0, 0], [3, 4, 5]]]


def test_to_changes_the_values_and_moves_the_offsets(ragged):
    moved = ragged.to("meta", torch.float16)
    assert (moved.dtype, moved.offsets.dtype) == (torch.float16, torch.int64)
    assert moved.offsets.is_meta


def test_collate_does_not_transpose_lists_or_drop_fields():
    assert tb.collate([{"x": [b"a", b"b"]}, {"x": [b"c"]}]) == {"x": [[b"a", b"b"], [b"c"]]}
    with pytest.raises(tb.SchemaError, match="different fields"):
        tb.collate([{"x": 1}, {"x": 1, "y": 2}])


def test_images_of_two_sizes_suggest_resize():
    with pytest.raises(tb.SchemaError, match=r"\[4, 5, 3\] and \[4, 6, 3\] of 'image'.*Resize"):
        tb.collate([{"image": torch.zeros(4, width, 3)} for width in (5, 6)])
