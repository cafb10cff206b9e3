import gzip
import hashlib
import json

import numpy as np
import pytest
from helpers import flat, loader

import tfbridge as tb

FIELDS = {"id": tb.Raw("int32", ()), "rest": tb.Raw("uint8", (3, 99))}
PACKERS = pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])


def records(count):
    table = np.zeros(count, [("id", "<i4"), ("rest", "u1", (3, 99))])
    table["id"], table["rest"] = np.arange(count), np.arange(count)[:, None, None] % 251
    return table.tobytes()


@PACKERS
@pytest.mark.parametrize(("count", "header", "footer"), [(0, 3, 2), (5, 0, 0), (9000, 16, 700)])
def test_records_equal_tensorflows(tf, tmp_path, pack, count, header, footer):
    path = tmp_path / "data.bin"
    path.write_bytes(pack(b"h" * header + records(count) + b"f" * footer))
    compression = "" if pack is bytes else "GZIP"
    theirs = tf.data.FixedLengthRecordDataset(str(path), 301, header, footer, None, compression)
    data = tb.FixedLengthDataset(path, FIELDS, header_bytes=header, footer_bytes=footer)
    ours = [item["id"].numpy().tobytes() + item["rest"].numpy().tobytes() for item in data]
    assert ours == [record for batch in theirs.batch(999) for record in batch.numpy()]
    assert len(data) == count
    assert sorted(flat(loader(data.shuffle().batch(50), 3))) == list(range(count))


@PACKERS
@pytest.mark.parametrize(("extra", "field"), [(2, "id"), (200, "rest")])
def test_a_partial_last_record_names_file_record_and_field(tmp_path, pack, extra, field):
    (tmp_path / "data.bin").write_bytes(pack(records(4) + bytes(extra)))
    with pytest.raises(
        tb.CorruptDataError, match=f"data.bin, record 4, offset 1204, field '{field}'"
    ):
        flat(tb.FixedLengthDataset(tmp_path, FIELDS))
    assert flat(tb.FixedLengthDataset(tmp_path, FIELDS, on_error="skip")) == [0, 1, 2, 3]


def test_a_cut_gzip_file_is_an_error(tmp_path):
    (tmp_path / "data.gz").write_bytes(gzip.compress(records(400))[:-20])
    with pytest.raises(tb.CorruptDataError, match="cut short"):
        flat(tb.FixedLengthDataset(tmp_path, FIELDS))


def test_plain_records_may_start_like_gzip(tmp_path):
    (tmp_path / "data.bin").write_bytes(b"\x1f\x8b\x08\x00" + records(3)[4:])
    assert flat(tb.FixedLengthDataset(tmp_path, FIELDS)) == [0x088B1F, 1, 2]


def test_real_files(corpus):
    answers = json.loads((corpus / "expected.json").read_text())["fixed"]
    assert answers
    for name, expected in answers.items():
        fields = {"record": tb.Raw("uint8", (expected["record_bytes"],))}
        data = tb.FixedLengthDataset(corpus / name, fields, header_bytes=expected["header_bytes"])
        (batch,) = data.batch(expected["records"])
        assert hashlib.sha256(batch["record"].numpy()).hexdigest() == expected["payloads_sha256"]
