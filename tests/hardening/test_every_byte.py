"""With on_error="skip", no flipped byte or cut gives a wrong record or loses one in silence.

tests/storage/test_framing.py does the same without skipping.
"""

import gzip
import zlib

import numpy as np
import pytest
from helpers import framed

import tfbridge as tb
from tfbridge.storage.files import DataFile
from tfbridge.storage.recovery import recovered

PAYLOADS = [b"first", b"", b"third record", bytes(range(20))]
WHOLE = framed(PAYLOADS)
STARTS = np.cumsum([0] + [len(payload) + 16 for payload in PAYLOADS]).tolist()
PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "stored gzip": lambda content: gzip.compress(content, 0),
}


def flips(content):
    for at in range(len(content)):
        yield at, content[:at] + bytes([content[at] ^ 0xFF]) + content[at + 1 :]


def cuts(content):
    return ((at, content[:at]) for at in range(1, len(content)))


def skipping(path):
    """The records of a file and of a sound one after it, and how many faults were counted."""
    data = tb.TFRecordDataset([path, path.with_name("sound")], parse=False, on_error="skip")
    batches = tb.Loader(data.batch(3).options(threads=1))
    records = [record for batch in batches for record in batch["record"]]
    assert records.pop() == b"sound"
    return records, batches.stats()["skipped"]


def salvaging(path):
    parts = list(recovered(DataFile.named(str(path))))
    faults = [part for part in parts if isinstance(part, tb.Error)]
    return [one for part in parts if part not in faults for one in part.copies()], len(faults)


@pytest.mark.parametrize("read", [skipping, salvaging])
@pytest.mark.parametrize("damage", [flips, cuts])
@pytest.mark.parametrize("packing", PACKERS)
def test_what_is_left_is_right_and_what_is_lost_is_reported(tmp_path, packing, damage, read):
    (tmp_path / "sound").write_bytes(framed([b"sound"]))
    for at, content in damage(PACKERS[packing](WHOLE)):
        (path := tmp_path / str(at)).write_bytes(content)
        records, faults = read(path)
        assert records == [payload for payload in PAYLOADS if payload in records]
        if packing != "plain":
            assert faults or (records == PAYLOADS and damage is flips)
            continue
        hit = np.searchsorted(STARTS, at, side="right") - 1
        reads_on = damage is flips and (read is salvaging or at - STARTS[hit] >= 12)
        assert records == PAYLOADS[:hit] + PAYLOADS[hit + 1 :] * int(reads_on)
        assert bool(faults) == (damage is flips or at not in STARTS)
