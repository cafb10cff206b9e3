import copy
import errno
import gzip
import json
import os
import re
import resource
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import tfbridge as tb
from tfbridge.features import TENSOR_CODES
from tfbridge.storage import framing

NUMERIC_DTYPES = [dtype for dtype in TENSOR_CODES if dtype is not bytes]
INT64_EDGES = [0, 1, 127, 128, -1, 2**63 - 1, -(2**63)]


def payloads(content):
    found, position = [], 0
    while position < len(content):
        (length,) = struct.unpack_from("<Q", content, position)
        found.append(content[position + 12 : position + 12 + length])
        position += length + 16
    return found


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tfrecord"


@pytest.fixture
def encode(path):
    def encode(example, sequences=None, features=None):
        with tb.TFRecordWriter(path, features=features) as writer:
            writer.write(example, sequences=sequences)
        (payload,) = payloads(path.read_bytes())
        return payload

    return encode


def example_of(tf, kind, values):
    feature = tf.train.Feature(**{kind: {"value": values}} if kind else {})
    return tf.train.Example(features={"feature": {"x": feature}}).SerializeToString()


def stored_bytes(tf, payload):
    (content,) = tf.train.Example.FromString(payload).features.feature["x"].bytes_list.value
    return content


@pytest.mark.parametrize(
    ("value", "kind", "stored"),
    [
        (7, "int64_list", [7]),
        (INT64_EDGES, "int64_list", INT64_EDGES),
        ([True, False], "int64_list", [1, 0]),
        (range(300), "int64_list", range(300)),
        (np.uint8(200), "int64_list", [200]),
        (np.arange(6, dtype=">i2").reshape(2, 3).T, "int64_list", [0, 3, 1, 4, 2, 5]),
        ([np.uint64(2**63 - 1), np.int8(-1)], "int64_list", [2**63 - 1, -1]),
        ([torch.tensor([1, 2]), (3, 4)], "int64_list", [1, 2, 3, 4]),
        (np.array([1, 2], dtype=object), "int64_list", [1, 2]),
        (np.zeros((0, 2), np.int32), "int64_list", []),
        (0.1, "float_list", [0.1]),
        ([1, 2.5, -np.inf, np.nan], "float_list", [1, 2.5, -np.inf, np.nan]),
        (torch.tensor([1.5, -2], dtype=torch.bfloat16), "float_list", [1.5, -2]),
        (torch.ones(2, requires_grad=True), "float_list", [1, 1]),
        (torch.empty(0), "float_list", []),
        (b"", "bytes_list", [b""]),
        ("café\0", "bytes_list", ["café\0".encode()]),
        ([b"a\0\0", "", bytearray(b"\xff")], "bytes_list", [b"a\0\0", b"", b"\xff"]),
        (np.array([[b"a\0"], [b"b"]], dtype=object), "bytes_list", [b"a\0", b"b"]),
        (np.array(["é", "bc"]), "bytes_list", ["é".encode(), b"bc"]),
        (np.array([], dtype="S1"), "bytes_list", []),
        ([], None, None),
    ],
)
def test_examples_equal_tensorflows(tf, encode, value, kind, stored):
    assert encode({"x": value}) == example_of(tf, kind, stored)


@pytest.mark.parametrize(
    ("feature", "value", "kind", "stored"),
    [
        (tb.Int((2,), dtype=torch.uint8), [0, 255], "int64_list", [0, 255]),
        (tb.Int((None, 2)), [], "int64_list", []),
        (tb.Float(), 3, "float_list", [3]),
        (tb.Text((None,)), ["é", b"a"], "bytes_list", ["é".encode(), b"a"]),
        (tb.Bytes((None,)), [], "bytes_list", []),
        (tb.Raw(torch.int16, (None,)), [1, -2], "bytes_list", [b"\x01\x00\xfe\xff"]),
        (tb.Raw(torch.int16, ()), np.array(1, ">i2"), "bytes_list", [b"\x01\x00"]),
        (tb.Raw(torch.int16, (2,)), b"abcd", "bytes_list", [b"abcd"]),
        (tb.Raw(torch.uint64, (2,)), [2**64 - 1, 0], "bytes_list", [b"\xff" * 8 + bytes(8)]),
    ],
)
def test_declarations_choose_the_stored_form(tf, encode, feature, value, kind, stored):
    assert encode({"x": value}, features={"x": feature}) == example_of(tf, kind, stored)


@pytest.mark.parametrize("dtype", NUMERIC_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (200, 2)], ids=str)
def test_serialized_tensors_equal_tensorflows(tf, encode, dtype, shape):
    numbers = np.random.default_rng(0).integers(0, 100, shape)
    declared = tb.SerializedTensor(dtype, (None, *shape[1:]) if shape else ())
    payload = encode({"x": torch.tensor(numbers).to(dtype)}, features={"x": declared})
    reference = tf.constant(numbers.astype(tf.as_dtype(TENSOR_CODES[dtype]).as_numpy_dtype))
    assert stored_bytes(tf, payload) == tf.io.serialize_tensor(reference).numpy()


def test_serialized_strings_equal_tensorflows(tf, encode):
    strings = [[b"ab\0", b""], [b"c", b"d" * 200]]
    payload = encode({"x": strings}, features={"x": tb.SerializedTensor(bytes, (2, 2))})
    assert stored_bytes(tf, payload) == tf.io.serialize_tensor(strings).numpy()


def test_tensorflow_parses_sequences(tf, encode):
    sequences = {
        "frames": torch.arange(6).reshape(3, 2),
        "scores": [1, 2.5],
        "words": [["a", "b"], [], ["c"]],
        "rows": tb.Ragged(torch.arange(3), torch.tensor([0, 1, 3])),
        "raw": np.eye(2, dtype=np.uint8),
        "none": [],
    }
    payload = encode({"id": 4}, sequences, {"raw": tb.Raw(torch.uint8, (2,))})
    context, steps = tf.io.parse_single_sequence_example(
        payload,
        {"id": tf.io.FixedLenFeature([], tf.int64)},
        {
            "frames": tf.io.FixedLenSequenceFeature([2], tf.int64),
            "scores": tf.io.FixedLenSequenceFeature([], tf.float32),
            "words": tf.io.RaggedFeature(tf.string),
            "rows": tf.io.RaggedFeature(tf.int64),
            "raw": tf.io.FixedLenSequenceFeature([], tf.string),
            "none": tf.io.FixedLenSequenceFeature([], tf.int64),
        },
    )
    assert context["id"].numpy() == 4
    assert {name: tf.ragged.stack([step]).to_list()[0] for name, step in steps.items()} == {
        "frames": [[0, 1], [2, 3], [4, 5]],
        "scores": [1, 2.5],
        "words": [[b"a", b"b"], [], [b"c"]],
        "rows": [[0], [1, 2]],
        "raw": [b"\1\0", b"\0\1"],
        "none": [],
    }


def test_the_same_declarations_read_what_was_written(path):
    features = {
        "label": tb.Int(),
        "weight": tb.Float(default=2.0),
        "name": tb.Text(),
        "pixels": tb.Raw(torch.uint8, (2, 3)),
        "points": tb.SerializedTensor(torch.bfloat16, (None, 2)),
    }
    pixels, points = torch.arange(6).reshape(2, 3), torch.eye(2)
    with tb.TFRecordWriter(path, features=features) as writer:
        writer.write({"label": 3, "name": "é", "pixels": pixels, "points": points})
    (example,) = tb.TFRecordDataset(writer.files, features, absent=["weight"])
    assert (example["label"], example["weight"], example["name"]) == (3, 2, "é")
    assert example["pixels"].tolist() == pixels.tolist()
    assert example["points"].tolist() == points.tolist()


@pytest.mark.parametrize("count", [0, 40])
@pytest.mark.parametrize(
    ("name", "compression", "stored_as"),
    [("a", None, ""), ("a.GZ", None, "GZIP"), ("a", "GZip", "GZIP"), ("a.gz", "zlib", "ZLIB")],
)
def test_tensorflow_reads_each_compression(tf, tmp_path, name, compression, stored_as, count):
    random = np.random.default_rng(0)
    records = [random.bytes(100) * 40 * number for number in range(count)]
    with tb.TFRecordWriter(tmp_path / name, compression=compression) as writer:
        for record in records:
            writer.write(record)
    assert list(tf.data.TFRecordDataset(writer.files, stored_as).as_numpy_iterator()) == records
    if stored_as:
        inflater = zlib.decompressobj({"GZIP": 31, "ZLIB": 15}[stored_as])
        assert payloads(inflater.decompress((tmp_path / name).read_bytes())) == records
        assert inflater.eof and not inflater.unused_data


READ_WITH_TFRECORD = """
import json, sys
from tfrecord.reader import tfrecord_loader
(example,) = tfrecord_loader(sys.argv[1], None, compression_type="gzip")
((context, steps),) = tfrecord_loader(sys.argv[2], None, ["id"], sequence_description=["x"])
print(json.dumps([
    example["ids"].tolist(), example["score"].tolist(), bytes(example["name"]).decode(),
    context["id"].tolist(), [step.tolist() for step in steps["x"]],
]))
"""


def test_the_tfrecord_package_reads_what_was_written(tmp_path):
    with tb.TFRecordWriter(tmp_path / "flat.gz") as flat:
        flat.write({"ids": INT64_EDGES, "score": 0.5, "name": "é"})
    with tb.TFRecordWriter(tmp_path / "steps") as steps:
        steps.write({"id": 1}, sequences={"x": [[1, 2], [3]]})
    # It registers the same protobuf names as TensorFlow, so they cannot share a process.
    command = [sys.executable, "-c", READ_WITH_TFRECORD, *flat.files, *steps.files]
    output = subprocess.check_output(command)
    assert json.loads(output) == [INT64_EDGES, [0.5], "é", [1], [[1, 2], [3]]]


def test_shards_are_filled_in_turn(tmp_path):
    with tb.TFRecordWriter(tmp_path / "new" / "a@3.rec") as writer:
        for record in [b"0", b"1", b"2", b"3"]:
            writer.write(record)
    assert writer.files == tuple(f"{tmp_path}/new/a-0000{n}-of-00003.rec" for n in range(3))
    shards = [payloads(Path(file).read_bytes()) for file in writer.files]
    assert shards == [[b"0", b"3"], [b"1"], [b"2"]]


def test_shards_may_outnumber_descriptors(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        with tb.TFRecordWriter(tmp_path / "a@2000.gz") as writer:
            for number in range(4000):
                writer.write(b"%d" % number)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert len(os.listdir(tmp_path)) == 2000
    assert payloads(gzip.decompress(Path(writer.files[-1]).read_bytes())) == [b"1999", b"3999"]


def test_threads_may_share_a_writer(tmp_path):
    records = [b"%03d" % number * 10_000 for number in range(200)]
    with tb.TFRecordWriter(tmp_path / "a.gz") as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(writer.write, records))
    assert sorted(payloads(gzip.decompress((tmp_path / "a.gz").read_bytes()))) == records


def test_the_name_appears_only_on_close(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    writer = tb.TFRecordWriter(path.name)
    writer.write(bytes(2 << 20))
    assert all(name.startswith(".") for name in os.listdir())
    monkeypatch.chdir(path.parent.parent)
    writer.close()
    writer.close()
    assert os.listdir(path.parent) == [path.name]
    with pytest.raises(ValueError, match="is closed"):
        writer.write(b"late")


def test_an_exception_keeps_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), tb.TFRecordWriter(path) as writer:
        writer.write(bytes(2 << 20))
        raise KeyboardInterrupt
    assert os.listdir(path.parent) == [path.name]
    assert path.read_bytes() == b"old"


def test_a_full_disk_publishes_no_shard(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        if synced:
            raise OSError(errno.ENOSPC, "No space left on device")
        synced.append(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    writer = tb.TFRecordWriter(tmp_path / "a@2")
    with pytest.raises(OSError, match="No space"):
        writer.close()
    assert os.listdir(tmp_path) == []
    with pytest.raises(ValueError, match="discarded"):
        writer.close()


def test_a_failed_write_cannot_be_ignored(path):
    with pytest.raises(ValueError, match="discarded"), tb.TFRecordWriter(path) as writer:
        (temporary,) = path.parent.glob(".*/*/0")
        temporary.unlink()
        with pytest.raises(FileNotFoundError):
            writer.write(bytes(2 << 20))
    assert os.listdir(path.parent) == []


FORK_WHILE_WRITING = """
import os, sys
import tfbridge as tb
with tb.TFRecordWriter(sys.argv[1]) as writer:
    writer.write(b"before")
    if os.fork() == 0:
        writer.write(b"child")
    os.wait()
    writer.write(b"after")
"""


def test_a_forked_child_cannot_harm_the_parents_file(path):
    command = [sys.executable, "-c", FORK_WHILE_WRITING, path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "belongs to another process" in result.stderr
    assert payloads(path.read_bytes()) == [b"before", b"after"]


def test_a_writer_cannot_be_copied(path):
    with tb.TFRecordWriter(path) as writer, pytest.raises(TypeError, match="each process its own"):
        copy.copy(writer)


@pytest.mark.parametrize(
    ("value", "feature", "error", "message"),
    [
        (2**63, None, OverflowError, "9223372036854775808 does not fit in int64"),
        ([-1, 2**63], None, OverflowError, "9223372036854775808 does not fit in int64"),
        (-(2**70), None, OverflowError, "does not fit in int64"),
        (np.array([2**64 - 1], np.uint64), None, OverflowError, "does not fit in int64"),
        (1e300, None, OverflowError, "does not fit in float32"),
        ([1, "a"], None, TypeError, "mixes strings and numbers"),
        ([[1], [2, 3]], None, ValueError, r"\[1\] and \[2\].*sequences="),
        (1j, None, TypeError, "complex.*tb.Raw"),
        (None, None, TypeError, "leave the field out"),
        ({"y": 1}, None, TypeError, "flat"),
        ({1, 2}, None, TypeError, "cannot store a set"),
        (np.datetime64("2020"), None, TypeError, "datetime64"),
        ("\ud800", None, ValueError, "no UTF-8 form"),
        (1.5, tb.Int(), tb.SchemaError, "hold integers.*holds floats"),
        (256, tb.Int(dtype=torch.uint8), OverflowError, "256 does not fit in uint8"),
        ("1", tb.Float(), tb.SchemaError, "hold floats.*holds bytes or text"),
        (1, tb.Bytes(), tb.SchemaError, "hold bytes or text.*holds integers"),
        (b"\xff", tb.Text(), tb.SchemaError, "not UTF-8"),
        ([1, 2], tb.Int((3,)), tb.SchemaError, r"shape \[3\].*shape \[2\]"),
        (np.eye(3), tb.Float((None, 2)), tb.SchemaError, r"\[None, 2\].*\[3, 3\]"),
        (np.ones(2), tb.Raw(torch.uint8, (2,)), tb.SchemaError, "hold integers"),
        ([-1], tb.Raw(torch.uint64, (1,)), OverflowError, "-1 does not fit in uint64"),
        (b"abc", tb.Raw(torch.int16, (2,)), tb.SchemaError, "takes 4 bytes.*has 3"),
        (b"abc", tb.Raw(torch.int16, (None,)), tb.SchemaError, "multiple of 2 bytes"),
    ],
)
def test_a_refused_value_is_named_and_writing_goes_on(path, value, feature, error, message):
    with tb.TFRecordWriter(path, features=feature and {"x": feature}) as writer:
        with pytest.raises(error, match=f"^field 'x': .*{message}"):
            writer.write({"fine": 1, "x": value})
        writer.write(b"next")
    assert payloads(path.read_bytes()) == [b"next"]


TIMES = 1.7e9 + np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    ("value", "feature", "in_steps"),
    [
        (1700000001.5, None, False),
        (-(2.0**24) - 1, None, False),
        (1e300, None, False),
        (TIMES, None, False),
        (torch.tensor(TIMES), tb.Float((2, 3)), False),
        (TIMES, tb.Raw("float32", (2, 3)), False),
        (TIMES, tb.SerializedTensor("float32", (None, 3)), False),
        (TIMES, tb.Float((2, 3), dtype="float64"), False),
        (0.1, tb.Float(dtype="float64"), False),
        (2**24 + 1, tb.Float(), False),
        (2**60 + 1, tb.Float(), False),
        (2**63 - 1, tb.Raw("float64", ()), False),
        ([2**24 + 1, 0.5], None, False),
        (2049, tb.Raw("float16", ()), False),
        (np.float32(257), tb.Raw("bfloat16", ()), False),
        (70000.0, tb.Float(dtype="float16"), False),
        (1700000001j, tb.Raw("complex64", ()), False),
        (TIMES, None, True),
        ([2**24 + 1, 0.5], None, True),
    ],
)
def test_a_number_that_would_change_is_refused_and_the_advice_keeps_it(
    encode, path, value, feature, in_steps
):
    record = ({}, {"x": value}) if in_steps else ({"x": value}, None)
    with pytest.raises((tb.SchemaError, OverflowError), match="field 'x'") as caught:
        encode(*record, feature and {"x": feature})
    advised = {"x": eval(re.search(r'tb\.Raw\("\w+", \(.*?\)\)', str(caught.value))[0])}
    encode(*record, advised)
    (example,) = tb.TFRecordDataset(
        path, **{"sequence_features" if in_steps else "features": advised}
    )
    assert example["x"].tolist() == np.asarray(value).tolist()


def test_fractions_round_and_large_exact_numbers_pass(encode, path):
    values = [0.1, 2.0**24 - 0.25, 2.0**24, 2.0**100, -1e9, 1e-60, np.inf, float(np.float32(1e30))]
    encode({"x": values, "y": 2**40}, features={"y": tb.Float()})
    (example,) = tb.TFRecordDataset(path)
    assert (example["x"].tolist(), example["y"]) == (np.float32(values).tolist(), 2**40)


def test_an_integer_that_no_float_holds_is_refused_among_floats(encode):
    for feature in (None, {"x": tb.Raw("float64", (2,))}):
        with pytest.raises(tb.SchemaError, match="9007199254740993, which no float holds"):
            encode({"x": [2**53 + 1, 0.5]}, features=feature)


def test_a_default_rounds_only_to_the_type_that_it_is_given_as(encode, path):
    encode({"y": 1})
    (example,) = tb.TFRecordDataset(path, {"x": tb.Float(default=1e30)}, absent=["x"])
    assert example["x"] == 1e30
    with pytest.raises(ValueError, match=r"default of 'x'.* into 1700000000\.0"):
        tb.TFRecordDataset(path, {"x": tb.Float(dtype="float64", default=1700000001)})


def test_labels_that_float32_would_change_stay_float64(tmp_path):
    PIL.Image.new("RGB", (2, 2)).save(image := tmp_path / "a.png")
    labels = [next(iter(tb.ImageDataset(image, labels=[x])))["label"] for x in (0.5, 1700000001.5)]
    assert [(x.item(), x.dtype) for x in labels] == [
        (0.5, torch.float32),
        (1700000001.5, torch.float64),
    ]


@pytest.mark.parametrize(
    ("example", "sequences", "message"),
    [
        ("text", None, "dict of fields or a record's bytes"),
        ({1: 2}, None, "names must be str"),
        (b"", {}, "not with bytes"),
        ({}, [1], "sequences must be a dict"),
        ({}, {"x": "abc"}, "field 'x'.*one item per step"),
        ({}, {"x": torch.tensor(1)}, "field 'x'.*one item per step"),
        ({}, {"x": [1, "a"]}, "field 'x'.*mix strings and numbers"),
    ],
)
def test_misshapen_records_are_refused(encode, example, sequences, message):
    with pytest.raises(TypeError, match=message):
        encode(example, sequences)


def test_a_declared_field_must_be_given(encode):
    with pytest.raises(tb.SchemaError, match=r"'label' is declared but missing.*'lable'"):
        encode({"lable": 1}, features={"label": tb.Int()})


def test_records_too_long_to_read_are_refused(path, monkeypatch):
    monkeypatch.setattr(framing, "MAX_RECORD_BYTES", 10)
    with tb.TFRecordWriter(path) as writer:
        for example in [bytes(11), {"x": bytes(10)}]:
            with pytest.raises(ValueError, match="at most 10 bytes"):
                writer.write(example)
        writer.write(bytes(10))
    assert payloads(path.read_bytes()) == [bytes(10)]


def test_bad_arguments_are_refused_before_anything_is_made(path):
    with pytest.raises(ValueError, match="'gzip', 'zlib', not 'zstd'"):
        tb.TFRecordWriter(path, compression="zstd")
    with pytest.raises(TypeError, match=r"features\['x'\] must be a tb.Int\(\)"):
        tb.TFRecordWriter(path, features={"x": "int"})
    with pytest.raises(IsADirectoryError, match="name a file"):
        tb.TFRecordWriter(path.parent)
    assert os.listdir(path.parent) == []


def test_a_pipe_is_not_replaced(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="only regular files"):
        tb.TFRecordWriter(path)
