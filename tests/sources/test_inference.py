import gzip

import pytest
from helpers import entry, example, field, floats, framed, ints, plain, strings, write_payloads

import tfbridge as tb
from tfbridge.sources.example import sampling
from tfbridge.storage import framing


def test_constant_lengths_are_fixed_and_the_rest_variable(tmp_path):
    first = example(a=ints(1), b=floats(1, 2), c=strings(b"x"), d=ints(1), e=ints(1), f=b"")
    second = example(a=ints(2), b=floats(3, 4), c=strings(b"y"), d=ints(1, 2), f=floats(1))
    assert tb.TFRecordDataset(write_payloads(tmp_path / "data", [first, second])).features == {
        "a": tb.Int(),
        "b": tb.Float((2,)),
        "c": tb.Bytes(),
        "d": tb.Int((None,)),
        "e": tb.Int((None,)),
        "f": tb.Float((None,)),
    }


def test_a_sequence_example_keeps_its_context_and_its_lists(tmp_path):
    with tb.TFRecordWriter(tmp_path / "data") as writer:
        writer.write({"id": 1}, sequences={"xy": [[1.0, 2.0]], "words": [[b"a"], [b"b", b"c"]]})
        writer.write({"id": 2}, sequences={"words": []})
    data = tb.TFRecordDataset(writer.files)
    expected = {"id": [1, 2], "xy": [[[1, 2]], []], "words": [[[b"a"], [b"b", b"c"]], []]}
    for same in (data, tb.TFRecordDataset(writer.files, data.features)):
        assert [{k: plain(v) for k, v in batch.items()} for batch in same.batch(2)] == [expected]


LATE_RECORDS = {
    "longer": example(x=ints(1, 2)),
    "absent": example(),
    "new key": example(x=ints(1), y=floats(1)),
    "new list": example(x=ints(1)) + field(2, entry("y", field(1, ints(1)))),
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("late", LATE_RECORDS.values(), ids=LATE_RECORDS)
def test_all_of_small_data_is_surveyed(tmp_path, late, compress):
    usual = [example(x=ints(1))] * 1500
    for name, payloads in {"a": usual, "b": [*usual, late, *usual], "c": usual}.items():
        (tmp_path / name).write_bytes(compress(framed(payloads)))
    assert sum(len(batch["x"]) for batch in tb.TFRecordDataset(tmp_path).batch(999)) == 6001


@pytest.mark.parametrize(("file", "record"), [(39, 0), (13, 2999), (0, 1990)])
def test_large_data_is_sampled_across_and_within_files(tmp_path, monkeypatch, file, record):
    monkeypatch.setattr(sampling, "LOCAL_BYTES", 1 << 16)
    monkeypatch.setattr(
        framing, "read_blocks", lambda stream, _: iter(lambda: stream.read(999), b"")
    )
    usual = [example(x=ints(1))] * 3000
    for number in range(40):
        (tmp_path / f"{number:02}").write_bytes(framed(usual))
    write_payloads(
        tmp_path / f"{file:02}", [*usual[:record], example(x=ints(1, 2)), *usual[record + 1 :]]
    )
    assert tb.TFRecordDataset(tmp_path).features == {"x": tb.Int((None,))}


@pytest.mark.parametrize("late", [example(x=floats(1, 2)), b"plain text"])
def test_a_late_record_that_fits_no_schema_is_left_to_reading(tmp_path, late):
    path = write_payloads(tmp_path / "data", [example(x=ints(1))] * 1000 + [late])
    data = tb.TFRecordDataset(path, on_error="skip")
    assert (data.features, sum(1 for _ in data)) == ({"x": tb.Int()}, 1000)
    with pytest.raises(tb.SchemaError, match="record 1000"):
        list(tb.TFRecordDataset(path))


@pytest.mark.parametrize("late", LATE_RECORDS.values(), ids=LATE_RECORDS)
def test_a_later_mismatch_shows_a_declaration_that_reads_the_file(tmp_path, late):
    path = write_payloads(tmp_path / "data", [example(x=ints(1))] * 1000)
    data = tb.TFRecordDataset(path)
    write_payloads(path, [example(x=ints(1))] * 1000 + [late])
    with pytest.raises(tb.SchemaError, match=r"record 1000, .*inferred") as caught:
        list(data)
    arguments = eval(f"dict({str(caught.value).split('write it out: ')[1]})")
    assert sum(1 for _ in tb.TFRecordDataset(path, **arguments)) == 1001


@pytest.mark.parametrize(
    "payload", [b"\x09" + bytes(8), field(1, example(x=ints(1))), b"plain text", b""]
)
def test_other_messages_are_refused_with_the_way_to_read_them(tmp_path, payload):
    path = write_payloads(tmp_path / "events", [payload])
    with pytest.raises(tb.SchemaError, match=r"events.*parse=False"):
        tb.TFRecordDataset(path)


def test_a_key_of_two_types_is_refused(tmp_path):
    path = write_payloads(tmp_path / "data", [example(x=ints(1)), example(x=floats(1))])
    with pytest.raises(tb.SchemaError, match=r"record 1: .*'x' holds values of several types"):
        tb.TFRecordDataset(path)


def test_keys_that_appear_one_by_one_do_not_use_up_the_survey(tmp_path):
    usual = b"".join(example(**{f"f{n}": floats(1)}) for n in range(50))
    tags = [usual + example(**{f"tag{n}": ints(1)}) for n in range(75)]
    path = write_payloads(tmp_path / "data", [tag for tag in tags for _ in range(400)])
    assert len(tb.TFRecordDataset(path).features) == 125
