"""Parsed values, against TensorFlow's parser."""

import struct

import numpy as np
import pytest
import torch
from helpers import (
    drain,
    entry,
    example,
    field,
    floats,
    ints,
    loader,
    plain,
    same_bits,
    strings,
    varint,
    write_payloads,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import tfbridge as tb
from tfbridge.features import TENSOR_CODES, dtype_name

VALUES = {
    "int64": st.one_of(
        st.integers(0, 300), st.integers(0, 2**30), st.integers(-(2**63), 2**63 - 1)
    ),
    "float32": st.floats(width=32, allow_nan=False),
    "string": st.binary(max_size=6),
}
ENCODE = {"int64": ints, "float32": floats, "string": strings}
DECLARE = {"int64": tb.Int, "float32": tb.Float, "string": tb.Bytes}
KEYS = st.text("ab/é_", min_size=1, max_size=4) | st.text("ab", min_size=1, max_size=2).map(
    lambda middle: f"long/prefix/{middle}/and/suffix"
)
SCHEMAS = st.dictionaries(
    KEYS,
    st.tuples(st.sampled_from(list(VALUES)), st.sampled_from([(), (1,), (2, 3), (20,), (None,)])),
    min_size=1,
    max_size=5,
)


def read(path, payloads, features=None, **options):
    absent = [*(features or ()), *options.get("sequence_features", ())]  # as TensorFlow allows
    path = write_payloads(path / "data", payloads)
    data = tb.TFRecordDataset(path, features, absent=absent, **options)
    return next(iter(data.batch(len(payloads))))


def draw_values(data, kind, shape):
    size = 0 if shape == (None,) else int(np.prod(shape))
    return data.draw(st.lists(VALUES[kind], min_size=size, max_size=size or 30))


def draw_feature(data, kind, shape):
    values = draw_values(data, kind, shape)
    if kind != "string" and data.draw(st.integers(0, 4)) == 0:  # a tag for each value
        if kind == "int64":
            return field(3, b"".join(b"\x08" + varint(value) for value in values))
        return field(2, b"".join(b"\x0d" + struct.pack("<f", value) for value in values))
    return ENCODE[kind](*values)


def listed(tensor):
    return tensor.to_list() if hasattr(tensor, "to_list") else tensor.numpy().tolist()


@settings(max_examples=120)
@given(SCHEMAS, st.integers(1, 4), st.data())
def test_examples_equal_parse_example(tf, tmp_path, schema, count, data):
    ours, theirs = {}, {}
    for key, (kind, shape) in schema.items():
        optional = shape != (None,) and data.draw(st.booleans())
        default = draw_values(data, kind, shape) if optional else None
        ours[key] = DECLARE[kind](shape, default=default)
        if shape == (None,):
            theirs[key] = tf.io.RaggedFeature(tf.as_dtype(kind))
        else:
            theirs[key] = tf.io.FixedLenFeature(shape, tf.as_dtype(kind), default)
    payloads = []
    for _ in range(count):
        entries = [entry("unread", ints(1))]
        for key, (kind, shape) in schema.items():
            optional = shape == (None,) or ours[key].default is not None
            form = data.draw(
                st.sampled_from(["whole", "absent", "no kind"] if optional else ["whole"])
            )
            if form != "absent":
                entries.append(
                    entry(key, draw_feature(data, kind, shape) if form == "whole" else b"")
                )
        payloads.append(field(1, b"".join(data.draw(st.permutations(entries)))))

    batch, expected = read(tmp_path, payloads, ours), tf.io.parse_example(payloads, theirs)
    singles = list(tb.TFRecordDataset(tmp_path / "data", ours, absent=ours))
    for key, (kind, shape) in schema.items():
        assert plain(batch[key]) == listed(expected[key]) == [plain(one[key]) for one in singles]
        if kind != "string" and shape != (None,):
            assert same_bits(batch[key], expected[key])


@settings(max_examples=80)
@given(SCHEMAS, st.integers(1, 3), st.data())
def test_sequences_equal_parse_sequence_example(tf, tmp_path, schema, count, data):
    ours = {key: DECLARE[kind](shape) for key, (kind, shape) in schema.items()}
    theirs = {
        key: tf.io.RaggedFeature(tf.as_dtype(kind))
        if shape == (None,)
        else tf.io.FixedLenSequenceFeature(shape, tf.as_dtype(kind))
        for key, (kind, shape) in schema.items()
    }
    payloads = []
    for number in range(count):
        entries = []
        for key, (kind, shape) in schema.items():
            steps = [draw_values(data, kind, shape) for _ in range(data.draw(st.integers(0, 3)))]
            entries.append(entry(key, b"".join(field(1, ENCODE[kind](*step)) for step in steps)))
        lists = field(2, b"".join(data.draw(st.permutations(entries))))
        payloads.append(example(number=ints(number)) + lists)

    batch = read(tmp_path, payloads, {"number": tb.Int()}, sequence_features=ours)
    context, lists, lengths = tf.io.parse_sequence_example(
        payloads, {"number": tf.io.FixedLenFeature((), tf.int64)}, theirs
    )
    assert same_bits(batch["number"], context["number"])
    singles = list(tb.TFRecordDataset(tmp_path / "data", sequence_features=ours, absent=ours))
    for key in schema:
        rows = listed(lists[key])
        if key in lengths:
            rows = [row[:length] for row, length in zip(rows, listed(lengths[key]), strict=True)]
        assert plain(batch[key]) == rows == [plain(one[key]) for one in singles]
        assert plain(tb.collate(singles)[key]) == rows


ODD_RECORDS = {
    "absent": example(other=ints(1)),
    "empty record": b"",
    "no kind": example(x=b""),
    "empty int list": example(x=ints()),
    "empty bytes list": example(x=strings()),
    "wrong type": example(x=floats(1)),
    "two values": example(x=ints(1, 2)),
    "negative": example(x=ints(-1)),
    "unpacked": example(x=field(3, b"\x08\x05")),
    "two packed runs": example(x=field(3, field(1, b"\x01") + field(1, b"\x02"))),
    "unpacked then packed": example(x=field(3, b"\x08\x05" + field(1, b"\x02"))),
    "two kinds": example(x=ints(4) + floats(1)),
    "duplicate key": example(x=floats(1)) + example(x=ints(2)),
    "duplicate without kind": example(x=ints(2)) + example(x=b""),
    "value before key": field(1, field(1, field(2, ints(3)) + field(1, b"x"))),
    "entry without value": field(1, field(1, field(1, b"x"))),
    "unknown field in Example": b"\x28\x01" + example(x=ints(6)),
    "unknown field in Features": field(1, entry("x", ints(6)) + b"\x28\x01"),
    "unknown field first in Feature": example(x=b"\x28\x01" + ints(6)),
    "malformed but unread": example(y=b"\xff\xff", x=ints(7)),
    "varint cut short": example(x=field(3, field(1, b"\x81"))),
    "message cut short": example(x=ints(1))[:-1],
}


@pytest.mark.parametrize("payload", ODD_RECORDS.values(), ids=ODD_RECORDS)
@pytest.mark.parametrize("form", ["fixed", "default", "ints", "bytes"])
def test_odd_records_are_read_or_refused_as_by_tensorflow(tf, tmp_path, payload, form):
    ours, theirs = {
        "fixed": (tb.Int(), tf.io.FixedLenFeature((), tf.int64)),
        "default": (tb.Int(default=9), tf.io.FixedLenFeature((), tf.int64, 9)),
        "ints": (tb.Int((None,)), tf.io.RaggedFeature(tf.int64)),
        "bytes": (tb.Bytes((None,)), tf.io.RaggedFeature(tf.string)),
    }[form]
    try:
        expected = listed(tf.io.parse_example([payload], {"x": theirs})["x"])
    except tf.errors.InvalidArgumentError:
        with pytest.raises(tb.SchemaError, match="data, record 0"):
            read(tmp_path, [payload], {"x": ours})
    else:
        assert plain(read(tmp_path, [payload], {"x": ours})["x"]) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_byte_strings_keep_every_byte(tmp_path, workers):
    values = [b"a\0\0", b"", b"\0"]
    data = tb.TFRecordDataset(write_payloads(tmp_path / "data", [example(x=strings(*values))] * 2))
    assert [batch["x"] for batch in loader(data.batch(2), workers)] == [[values, values]]


def test_text_is_decoded_or_refused(tmp_path):
    payloads = [example(x=strings("é".encode(), b"")), example(x=strings(b"ok", b"\xff"))]
    assert read(tmp_path, payloads[:1], {"x": tb.Text((2,))})["x"] == [["é", ""]]
    with pytest.raises(tb.SchemaError, match=r"record 1, .*'x': .*not UTF-8"):
        read(tmp_path, payloads, {"x": tb.Text((2,))})


def test_other_dtypes_convert_or_refuse(tmp_path):
    payloads = [example(i=ints(1, 0), f=floats(0.5)), example(i=ints(0, 300), f=floats(1e9))]
    batch = read(
        tmp_path, payloads, {"i": tb.Int((2,), dtype="int16"), "f": tb.Float(dtype="bfloat16")}
    )
    assert torch.equal(batch["i"], torch.tensor([[1, 0], [0, 300]], dtype=torch.int16))
    assert torch.equal(batch["f"], torch.tensor([0.5, 1e9], dtype=torch.bfloat16))
    for feature in (tb.Int((2,), dtype="uint8"), tb.Int((None,), dtype=torch.bool)):
        with pytest.raises(tb.SchemaError, match=r"record 1, .*300 does not fit"):
            read(tmp_path, payloads, {"i": feature})
    with pytest.raises(tb.SchemaError, match="does not fit float16"):
        read(tmp_path, payloads, {"f": tb.Float(dtype="float16")})


def tensor_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("dtype", [dtype for dtype in TENSOR_CODES if dtype is not bytes], ids=str)
def test_arrays_equal_tensorflows(tf, tmp_path, dtype):
    arrays = [
        tf.cast(np.arange(rows * 3).reshape(rows, 3), dtype_name(dtype)) for rows in (2, 0, 1)
    ]
    payloads = [
        example(
            raw=strings(array.numpy().tobytes()),
            proto=strings(tf.io.serialize_tensor(array).numpy()),
        )
        for array in arrays
    ]
    for shape, count in (((None, 3), 3), ((2, 3), 1)):
        features = {"raw": tb.Raw(dtype, shape), "proto": tb.SerializedTensor(dtype, shape)}
        for column in read(tmp_path, payloads[:count], features).values():
            assert column.dtype == dtype
            assert [tuple(row.shape) for row in column] == [a.shape for a in arrays[:count]]
            assert [tensor_bytes(row) for row in column] == [
                a.numpy().tobytes() for a in arrays[:count]
            ]


def proto(code, shape, body):
    axes = b"".join(field(2, b"\x08" + varint(size)) for size in shape)
    return b"\x08" + varint(code) + field(2, axes) + body


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        ("int32", field(7, varint(-1) + varint(5))),
        ("int32", b"\x38\x04"),
        ("int32", b""),
        ("int64", field(10, bytes(range(9)))),
        ("float32", field(5, struct.pack("<2f", 1.5, 2))),
        ("float16", field(13, varint(0x3C00))),
        ("bool", field(11, b"\x01\x00")),
        ("string", field(8, b"ab") + field(8, b"") + field(8, b"c") + field(8, b"d")),
        ("string", field(4, b"\x02\x00\x01\x01abcd")),
    ],
)
def test_other_tensor_encodings_equal_parse_tensor(tf, tmp_path, dtype, body):
    feature = tb.SerializedTensor(dtype, (2, 2))
    serialized = proto(TENSOR_CODES[feature.dtype], (2, 2), body)
    batch = read(tmp_path, [example(x=strings(serialized))], {"x": feature})
    assert plain(batch["x"]) == [listed(tf.io.parse_tensor(serialized, dtype))]


@pytest.mark.parametrize(
    ("serialized", "message"),
    [
        (proto(3, (2,), field(4, bytes(8))), r"int32 \[2\], not tb.SerializedTensor"),
        (proto(1, (2, 1), field(4, bytes(8))), r"float32 \[2, 1\]"),
        (proto(1, (2,), field(4, bytes(7))), "7 bytes do not fill"),
        (proto(1, (2**50,), b""), "would repeat a value"),
        (b"\xff", "not a serialised tensor"),
    ],
)
def test_a_wrong_tensor_is_explained(tmp_path, serialized, message):
    with pytest.raises(tb.SchemaError, match=message):
        read(
            tmp_path, [example(x=strings(serialized))], {"x": tb.SerializedTensor("float32", None)}
        )


@pytest.mark.parametrize(
    ("features", "words"),
    [
        ({"target": tb.Raw("float16", (524_288,))}, ["'target'", "131072", "524288"]),
        ({"lable": tb.Int()}, ["'lable'", "Did you mean 'label'?"]),
        ({"label": tb.Float()}, ["'label'", "int64", "float", "tb.Int()"]),
        ({"label": tb.Int((3,))}, ["'label'", "holds 1 values", "takes 3"]),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_wrong_declaration_names_the_file_the_field_and_both_sides(
    tmp_path, features, words, workers
):
    payload = example(target=strings(bytes(2 * 131_072)), label=ints(1))
    data = tb.TFRecordDataset(write_payloads(tmp_path / "genome.tfr", [payload]), features)
    with pytest.raises(tb.SchemaError) as caught:
        drain(loader(data, workers))
    assert all(word in str(caught.value) for word in ["genome.tfr", "record 0", *words])


def test_a_missing_feature_list_is_an_error_unless_allowed(tmp_path):
    payloads = [example(a=ints(1))]
    with pytest.raises(tb.SchemaError, match="'x': the record has no such key"):
        read(tmp_path, payloads, sequence_features={"x": tb.Int()})
    allowed = read(tmp_path, payloads, sequence_features={"x": tb.Int(default=[])})
    assert plain(allowed["x"]) == [[]]


@pytest.mark.parametrize("workers", [0, 1])
def test_variable_fields_are_ragged_even_when_rows_agree(tmp_path, workers):
    path = write_payloads(tmp_path / "data", [example(x=ints(1, 2, 3, 4))] * 2)
    data = tb.TFRecordDataset(path, {"x": tb.Int((None, 2))})
    for batches in (
        loader(data.batch(2), workers),
        loader(data.map(dict).batch(2), workers),
        DataLoader(data, 2, collate_fn=tb.collate, num_workers=workers),
    ):
        (batch,) = batches
        assert type(batch) is dict
        assert isinstance(batch["x"], tb.Ragged)
        assert batch["x"].tolist() == [[[1, 2], [3, 4]]] * 2
    (cropped,) = data.map(lambda example: {"x": example["x"][:1]}).batch(2)
    assert cropped["x"].shape == (2, 1, 2)
