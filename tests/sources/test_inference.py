import pytest
from helpers import entry, example, field, floats, ints, plain, strings, write_payloads

import tfbridge as tb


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


@pytest.mark.parametrize("late", LATE_RECORDS.values(), ids=LATE_RECORDS)
def test_a_later_mismatch_shows_a_declaration_that_reads_the_file(tmp_path, late):
    path = write_payloads(tmp_path / "data", [example(x=ints(1))] * 1000 + [late])
    with pytest.raises(tb.SchemaError, match=r"record 1000, .*inferred") as caught:
        list(tb.TFRecordDataset(path))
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
