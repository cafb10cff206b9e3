"""The index of an episode's steps: those that it finds must be what parsing the record gives."""

import numpy as np

import tfbridge as tb
from tfbridge import native
from tfbridge.columns.memory import Memory
from tfbridge.errors import RowError
from tfbridge.features import FeatureList
from tfbridge.sources.example.parser import ExampleParser
from tfbridge.sources.example.steps import Cut

TRACED = ()
_FEATURES = (
    tb.Int((None, 2)),
    tb.Float((None, 2)),
    tb.Bytes((None,)),
    tb.Raw("int16", (None, 2)),
    FeatureList(tb.Int((2,))),
)
_PARSERS = [ExampleParser({"k": feature}, declarable=False) for feature in _FEATURES]


def _parsed(kind, record):
    try:
        column = _PARSERS[kind].parse(native.Spans.of([record]), Memory())["k"]
    except RowError:
        return None
    return column.values.tobytes() if isinstance(column, tb.Ragged) else repr(column[0])


def run(data):
    """Returns whether it found steps."""
    if not data:
        return False
    kind, record = data[0] % len(_FEATURES), data[1:]
    cut = Cut.of("k", _FEATURES[kind])
    counts, lines = native.find_steps(native.Spans.of([record]), b"k", cut.unit, cut.size)
    if counts[0] <= 0:
        return False
    starts, sizes, sums = lines.reshape(-1, 3).T
    steps = [record[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    assert np.array_equal([*map(native.crc32c, steps)], sums)
    joined = b"".join(steps)
    # A fault in the steps alone makes the reader take the whole record.
    assert _parsed(kind, cut.header(len(joined)) + joined) in (None, _parsed(kind, record))
    return True


def seeds():
    listed = b"\x0a\x06\x1a\x04\x0a\x02\x01\x02"
    contents = b"\x01\x02\x83\x01\x04", bytes(range(16)), b"\x0a\x01a" * 3, bytes(12), listed * 3
    for kind, (feature, content) in enumerate(zip(_FEATURES, contents, strict=True)):
        yield bytes([kind]) + Cut.of("k", feature).header(len(content)) + content
