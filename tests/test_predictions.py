"""Writing batches, and tying each prediction to its input."""

import numpy as np
import pytest
import torch
from formats import FORMATS, IDS
from helpers import flat, numbered, payloads_of, read_as

import tfbridge as tb

OFFSETS = torch.tensor([0, 2, 2, 3])
COLUMNS = [
    (torch.tensor([0, -1, 2**62]), None),
    (torch.tensor([True, False, True]), None),
    (torch.arange(600.0).reshape(3, 2, 100).transpose(1, 2), None),
    (torch.ones(3, dtype=torch.bfloat16, requires_grad=True), None),
    (np.array([0.1, np.nan, np.inf]), None),
    (np.zeros((3, 0), np.float32), None),
    ([1, 2, 3], tb.Float()),
    ([1, 2.5, 3], None),
    ([[1], [], [2, 3]], None),
    (["", "naïve", "x" * 200], None),
    ([b"\xff", b"", b"a\0"], tb.Bytes()),
    (np.array(["a", "b", "c"]), tb.Text()),
    ([["a"], ["b", "c"], ["d"]], None),
    ([["a"], [], [b"d"]], None),
    ([["a"], [], ["d"]], tb.Text((None,))),
    (["a", "b", "c"], tb.Hashed(5)),
    (tb.Ragged(torch.tensor([5, 300, -7]), OFFSETS), None),
    (tb.Ragged(torch.ones(3, 2), OFFSETS), tb.Float((None, 2))),
    (tb.Ragged(torch.ones(3, 2), OFFSETS), tb.Raw("float16", (None, 2))),
    (torch.ones(3, 4, 2), tb.Raw("float64", (4, None))),
    (torch.ones(3, 2, dtype=torch.int32), tb.SerializedTensor("int32", (2,))),
    (torch.ones(3, 4, 4, 3, dtype=torch.uint8), tb.Image()),
]


@pytest.mark.parametrize(("column", "feature"), COLUMNS)
@pytest.mark.parametrize("name", ["a", "a@2.gz"])
def test_a_batch_is_written_as_its_rows_would_be(tmp_path, column, feature, name):
    features = feature and {"x": feature}
    with tb.TFRecordWriter(tmp_path / "rows" / name, features=features) as rows:
        for number, value in [*enumerate(column)] * 2:
            rows.write({"x": value, "n": number})
    with tb.TFRecordWriter(tmp_path / "batches" / name, features=features) as batches:
        for part in (slice(3), slice(0), slice(3)):
            batches.write_batch({"x": column[part], "n": [0, 1, 2][part]})
    assert payloads_of(batches.files) == payloads_of(rows.files)


def test_tensorflow_reads_a_batch(tf, tmp_path):
    ids, scores = tb.Ragged(torch.tensor([5, 300, -7]), OFFSETS), torch.rand(3, 2)
    with tb.TFRecordWriter(tmp_path / "a") as writer:
        writer.write_batch({"ids": ids, "score": scores, "name": ["a", "é", ""]})
    spec = {
        "ids": tf.io.RaggedFeature(tf.int64),
        "score": tf.io.FixedLenFeature([2], tf.float32),
        "name": tf.io.FixedLenFeature([], tf.string),
    }
    read = tf.io.parse_example(next(iter(tf.data.TFRecordDataset(writer.files).batch(9))), spec)
    assert read["ids"].to_list() == ids.tolist()
    assert np.array_equal(read["score"], scores)
    assert read["name"].numpy().tolist() == [b"a", "é".encode(), b""]


@pytest.mark.parametrize(
    ("batch", "problem"),
    [
        ({"n": [1, 2], "x": [1]}, "equally many rows"),
        ({"n": [1], "x": "a"}, "field 'x': this is one value"),
        ({"n": [1], "x": torch.tensor(1)}, "field 'x': this is one value"),
        ({"n": [1], "x": {"y": [1]}}, "field 'x': an Example is flat"),
        ({"n": [1, 300]}, "field 'n': row 1: 300 does not fit in uint8"),
        ({"n": [[1], [2]]}, "field 'n': row 0: declared with shape"),
        ({"n": [1, 2], "x": np.array([1, 2.0**24 + 1])}, "field 'x': row 1: float32 would make"),
        ({"n": [1, 2], "x": ["a", None]}, "field 'x': row 1: cannot store None"),
        ({"x": [1]}, "'n' is declared but missing"),
    ],
)
def test_a_refused_batch_writes_nothing(tmp_path, batch, problem):
    with tb.TFRecordWriter(tmp_path / "a", features={"n": tb.Int(dtype="uint8")}) as writer:
        with pytest.raises(Exception, match=problem):
            writer.write_batch(batch)
        writer.write_batch({"n": [7]})
    assert flat(tb.TFRecordDataset(writer.files), "n") == [7]


def test_each_rank_gets_a_file_and_a_larger_jobs_are_not_left_beside_them(tmp_path, monkeypatch):
    def job(ranks):
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(ranks))
            with tb.TFRecordWriter(tmp_path / "pred-{rank}.tfrecord") as writer:
                writer.write({"id": rank})

    job(3)
    assert sorted(one.name for one in tmp_path.glob("p*")) == [
        f"pred-{n}.tfrecord" for n in range(3)
    ]
    with pytest.raises(tb.Error, match=r"pred-2.tfrecord: a job with more ranks"):
        job(2)
    (tmp_path / "pred-2.tfrecord").unlink()
    job(2)


@pytest.mark.parametrize("format", FORMATS)
def test_every_source_gives_positions_and_named_keys(tmp_path, format):
    data = FORMATS[format](tmp_path, with_index="row", with_key="where")
    examples = [one for rank in range(3) for one in read_as(data.shuffle(), rank, 3)]
    assert sorted((int(one["row"]), int(one["id"])) for one in examples) == [(n, n) for n in IDS]
    assert len({one["where"] for one in examples}) == len(IDS)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_index_is_the_stored_position_whatever_is_chosen(tmp_path, compression):
    data = numbered(tmp_path, [5, 0, 9], compression, with_index=True, cycle_length=2)
    part = data.split([0.7, 0.3])[0]
    for chain in (part, part.split([0.5, 0.5])[1].shuffle(), data.skip(3), part.cache()):
        examples = [*iter(chain)]
        assert flat(examples, "index") == flat(examples) != []
    assert part.column("index").tolist() == flat(part)


def test_an_added_field_hides_no_other(tmp_path):
    for options in ({"with_index": "id"}, {"with_key": "id"}, {"with_key": "a", "with_index": "a"}):
        with pytest.raises(ValueError, match="would hide the field"):
            numbered(tmp_path, [1], **options)
