"""The Python fuzz targets on their seeds, and the faults that hardening has found."""

import contextlib
import tracemalloc

import pytest
from helpers import field, varint

import tfbridge as tb
from fuzz import ids, image, index, sound, steps, stream, tensor
from tfbridge import native
from tfbridge.columns.memory import Memory
from tfbridge.errors import RowError
from tfbridge.features import TENSOR_CODES
from tfbridge.sources.example import arrays


@pytest.mark.parametrize(
    "target", [tensor, index, stream, steps, ids, image, sound], ids=lambda one: one.__name__
)
def test_every_seed_is_accepted_and_few_are_when_cut_short(target):
    seeds = list(target.seeds())
    assert all(map(target.run, seeds))
    assert sum(target.run(seed[:-3]) for seed in seeds) < len(seeds) / 2


@pytest.mark.parametrize("inner", [(), (1,), (2,), (1, 1, 1)])
def test_repeated_strings_keep_to_the_limit_with_their_lists(monkeypatch, inner):
    limit = 1 << 16
    monkeypatch.setattr(arrays, "MAX_EXPANDED_BYTES", limit)
    feature, accepted = tb.SerializedTensor(bytes, (None, *inner)), 0
    for rows in (1 << bits for bits in range(6, 15)):
        axes = b"".join(field(2, b"\x08" + varint(size)) for size in (rows, *inner))
        protos = native.Spans.of([b"\x08\x07" + field(2, axes)])
        tracemalloc.start()
        with contextlib.suppress(RowError):
            column = arrays.tensor_column(feature, protos, Memory())
            accepted += len(column[0]) == rows
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert held < 1.25 * limit
    assert accepted


@pytest.mark.parametrize(("dtype", "number"), [("int32", 7), ("float32", 5), ("float16", 13)])
def test_an_empty_tensor_reads_the_same_whatever_shares_its_batch(dtype, number):
    feature = tb.SerializedTensor(dtype, (None,))
    head = b"\x08" + varint(TENSOR_CODES[feature.dtype])
    empty = head + field(2, field(2, b"")) + field(number, b"\xff")
    typed = head + field(2, field(2, b"\x08\x01"))
    for protos in ([empty], [empty, typed]):
        column = arrays.tensor_column(feature, native.Spans.of(protos), Memory())
        assert column.offsets.tolist() == [0, 0, 1][: len(protos) + 1]
