"""Index files. The first byte chooses a user's text index or an entry of the cache."""

import contextlib
import os
import tempfile
from itertools import accumulate, pairwise
from pathlib import Path
from unittest import mock

import numpy as np

import tfbridge as tb
from tfbridge import native
from tfbridge.storage import cache, framing, record_index, text
from tfbridge.storage.files import DataFile

PLAIN, COMPRESSED, CACHED, REPAIRED, MAPPED = range(5)
TRACED = [
    record_index.listed,
    record_index._parse,
    record_index._probe,
    text.read_lines,
    cache.Entry.load,
]

# Few enough that every header is probed, so only the true index may pass.
_FRAMES = [native.frame_record(bytes(size)) for size in (0, 5, 84, 1000, 5)]
_OFFSETS = list(accumulate(map(len, _FRAMES), initial=0))

_scratch = tempfile.TemporaryDirectory()
_DATA, _INDEX = Path(_scratch.name, "data"), Path(_scratch.name, "index.txt")
_DATA.write_bytes(b"".join(_FRAMES))
with mock.patch.dict(os.environ, TFBRIDGE_CACHE=_scratch.name):
    _ENTRY = cache.Entry("fuzzed", "data", 1)
_ENTRY.save(np.array(_OFFSETS))
_SAVED = _ENTRY._path.read_bytes()
_IDENTITY, _HEADER_BYTES = _SAVED[:48], 56


def run(data):
    """Returns whether the index was accepted."""
    if not data:
        return False
    mode, content = data[0] % 5, data[1:]
    return _listed(mode, content) if mode < CACHED else _cached(mode, content)


def _write(path, content):
    path.unlink(missing_ok=True)  # some file systems flush a file that is truncated
    path.write_bytes(content)


def _listed(mode, content):
    _write(_INDEX, content)
    data, index = (DataFile(path.name, str(path)) for path in (_DATA, _INDEX))
    # Inputs come faster than the clock that stamps files, so the cache would mistake them.
    with mock.patch.object(cache, "Entry", _Uncached), contextlib.suppress(tb.Error):
        offsets = record_index.listed(data, "gzip" if mode == COMPRESSED else None, index).offsets
        sizes = np.diff(offsets) - framing.OVERHEAD_BYTES
        assert offsets.dtype == np.int64 and offsets[0] == 0
        assert ((sizes >= 0) & (sizes <= framing.MAX_RECORD_BYTES)).all()
        assert mode == COMPRESSED or offsets.tolist() == _OFFSETS
        return True
    return False


class _Uncached:
    def __init__(self, *identity):
        pass

    def load(self):
        return None

    def save(self, values):
        return values


def _cached(mode, content):
    values = content[_HEADER_BYTES:]
    intact = _IDENTITY + native.crc32c(values).to_bytes(8, "little") + values
    if mode != CACHED:
        content = content[: len(_IDENTITY)] + intact[len(_IDENTITY) :]
    _write(_ENTRY._path, content)
    with mock.patch.object(cache, "_MAP_FROM_BYTES", 1 if mode == MAPPED else 1 << 20):
        loaded = _ENTRY.load()
    assert (loaded is not None) == (content == intact and len(values) % 8 == 0)
    assert loaded is None or loaded.tobytes() == values
    return loaded is not None


def seeds():
    """The true index in each encoding, and the entry that the cache wrote."""
    lines = [f"{start} {end - start}" for start, end in pairwise(_OFFSETS)]
    for encoding in ("utf-8", "utf-8-sig"):
        yield bytes([PLAIN]) + "\n".join(lines).encode(encoding)
        yield bytes([COMPRESSED]) + "\r\n\r\n".join(lines).encode(encoding)
    for mode in (CACHED, REPAIRED, MAPPED):
        yield bytes([mode]) + _SAVED
