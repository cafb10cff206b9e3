"""Who keeps which memory alive. These say most under ASan, as `make test-native` runs them."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import entry, example, field, floats, framed, ints, strings

from tfbridge import native

FILES = 300  # more than the block cache has slots


@pytest.fixture
def shelf(tmp_path):
    """Two small files, under many numbers: their payloads, and a function that opens them."""
    rng = np.random.default_rng(0)
    payloads = [[rng.bytes(size) for size in rng.integers(0, 100, 1000)] for _ in range(2)]
    paths, ends = [tmp_path / "even", tmp_path / "odd"], []
    for path, own in zip(paths, payloads, strict=True):
        path.write_bytes(b"".join(map(native.frame_record, own)))
        ends.append(np.cumsum([0] + [len(payload) + 16 for payload in own]))

    def tables():
        files, offsets = native.FileTable(FILES), native.OffsetTable(FILES)
        for number in range(FILES):
            path = paths[number % 2]
            files.set(number, os.fsencode(path), -1, path.stat().st_size, path.stat().st_mtime_ns)
            offsets.set(number, ends[number % 2].copy())
        return files, offsets

    return payloads, tables


@pytest.mark.parametrize("stride", [1, 20], ids=["in a workspace", "in a lent block"])
def test_payloads_outlive_later_batches_and_their_table(shelf, stride):
    payloads, tables = shelf
    opened, records = list(tables()), np.arange(50) * stride

    def read(number):
        spans = opened[0].payloads(opened[1], np.full(50, number), records)
        assert spans.copies() == payloads[number % 2][::stride][:50]
        return spans if number < 2 else None

    with ThreadPoolExecutor(2) as pool:
        kept = list(pool.map(read, range(FILES)))[:2]
    opened.clear()
    assert [spans.copies() for spans in kept] == [own[::stride][:50] for own in payloads]


@pytest.mark.parametrize("start", [1 << 50, 2**63 - 2])
def test_a_far_address_is_not_served_from_a_cached_block(shelf, start):
    files, _ = shelf[1]()
    numbers, offsets, out = np.zeros(3, np.int64), np.arange(4), np.empty(3, np.uint8)
    files.read(numbers, np.array([0, 50, 99]), offsets, out)
    with pytest.raises(native.Fault, match="short"):
        files.read(numbers, np.full(3, start), offsets, out)


def test_strings_outlive_their_parser_and_their_records():
    value, default = b"v" * 2000, b"d" * 2000
    parser = native.Parser([(b"x", 1, False, False, 1, strings(default), None)], False)
    records = native.Spans.of([example(x=strings(value)), example()])
    found = parser.parse(records, []).strings(0)
    del parser, records
    assert found.copies() == [value, default]


def test_held_records_keep_their_bytes_while_others_come_and_go():
    rng, kept, held = np.random.default_rng(0), [], []
    sizes = [*range(70), *(2**bits + step for bits in range(7, 23, 3) for step in (-1, 0, 1))]
    for _ in range(4):
        records = [rng.bytes(size) for size in rng.permutation(sizes)]
        kept += records[::3]
        held.append(
            native.Records.copies(native.Spans.of(records)).take(np.arange(0, len(sizes), 3))
        )
    spans = native.Records.joined(held).spans()
    del held
    native.Records.copies(native.Spans.of([bytes(size) for size in sizes]))
    assert spans.copies() == kept


def test_rows_and_single_ranges_stay_inside_their_file(shelf, tmp_path):
    files, content = shelf[1]()[0], (tmp_path / "odd").read_bytes()
    numbers, bases, out = np.ones(2, np.int64), np.full(FILES, 5), np.empty((2, 3), np.uint8)
    files.read_rows(numbers, np.array([7, 2]), bases, 10, out)
    assert out.tobytes() == content[75:78] + content[25:28]
    assert files.read_one(1, 75, 3) == content[75:78]
    with pytest.raises(native.Fault, match="short"):
        files.read_one(1, len(content) - 2, 3)
    with pytest.raises(native.Fault, match="short"):
        files.read_rows(numbers, np.array([0, 1]), bases, len(content), out)
    with pytest.raises(ValueError, match="out of bounds"):
        files.read_rows(numbers, np.array([0, 2**62]), bases, 10, out)


def test_a_transformer_fills_one_row_or_all():
    clips, shapes = [bytes([1, 2]), bytes([3, 4, 5])], np.array([[1, 1, 2, 1], [1, 1, 3, 1]])
    flips = np.tile([2.0, 1, *[0] * 9], (2, 1, 1))
    transformer = native.Transformer(shapes, False, flips, [], shapes, False, False)
    del shapes, flips
    out = bytearray(5)
    transformer.run_row(1, clips[1], out)
    assert list(out) == [0, 0, 5, 4, 3]
    transformer.run(native.Spans.of(clips), out)
    assert list(out) == [2, 1, 5, 4, 3]
    with pytest.raises(ValueError, match="does not match"):
        transformer.run_row(0, clips[1], out)


@pytest.mark.parametrize("cuts", [0, 4, 99])
@pytest.mark.parametrize("seed", range(20))
def test_frames_are_found_however_a_stream_is_cut(seed, cuts):
    rng = np.random.default_rng(seed)
    payloads = [rng.bytes(size) for size in rng.choice([0, 1, 11, 300], 30)]
    content = bytearray(framed(payloads))
    whole, _ = native.find_frames(content, 0, 2**31)
    if seed % 2:
        content[whole[seed] + seed % 12] ^= 1
    framer, found = native.Framer(2**31, len(content)), []
    for piece in np.split(np.array(content), np.sort(rng.integers(len(content), size=cuts))):
        assert framer.feed(piece) == len(piece)
        records, ends = framer.take()
        assert ends.tolist() == whole[len(found) :][: len(records) + 1].tolist()
        found += native.checked_payloads(records.spans()).copies()
    assert found == payloads[: seed if seed % 2 else None]
    assert (framer.is_stuck, bool(framer.rest())) == (bool(seed % 2),) * 2


@pytest.mark.parametrize(("most_bytes", "whole"), [(19, 0), (20, 1), (59, 2), (60, 3)])
def test_a_frame_that_ends_after_the_stream_could_stops_it(most_bytes, whole):
    framer = native.Framer(2**31, most_bytes)
    framer.feed(framed([b"four"] * 3))
    assert (len(framer.take()[0]), framer.is_stuck) == (whole, whole < 3)


def test_rows_are_moved_only_inside_their_arrays():
    rows, numbers = np.arange(3), np.arange(3.0)
    records = native.Records.packed(3, [numbers], [native.Spans.of([b"", b"a", b"bc"])])
    (strings,) = native.unpack(records.take(rows[::-1]).spans(), [out := np.empty(3)], 1)
    assert (out.tolist(), strings.copies()) == ([2, 1, 0], [b"bc", b"a", b""])
    for mistake in (
        lambda: records.take(rows + 1),
        lambda: records.pop(rows - 1),
        lambda: native.Records.blanks(2).spans(),
        lambda: native.Records.packed(2, [np.arange(3, dtype=np.uint8)], []),
        lambda: native.unpack(records.spans(), [np.empty((3, 9))], 0),
        lambda: native.unpack(records.spans(), [], 2),
        lambda: native.scatter([numbers], rows + 1, [out], 3),
        lambda: native.scatter([numbers], rows, [np.empty(3, np.float32)], 3),
        lambda: native.Draws(0, 0, [1.0], 0, 5, [5]).find(rows + 3),
    ):
        with pytest.raises(ValueError):
            mistake()


def test_pieces_are_placed_and_numbered_within_their_arrays():
    values, rows = np.arange(1, 6, dtype=np.int16), np.empty((2, 4), np.int16)
    starts, places, lengths = np.array([[3, 0, 0, 5], [1, 3, 4, 8], [2, 1, 3, 0]])
    native.place_pieces(values, starts, places, lengths, np.int16(-1).tobytes(), rows)
    assert rows.tolist() == [[-1, 4, 5, 1], [1, 2, 3, -1]]
    segments, positions = np.empty((2, 2, 4), np.int64)
    native.number_pieces(places, lengths, segments, positions)
    assert segments.tolist() == [[0, 1, 1, 2], [1, 1, 1, 0]]
    assert positions.tolist() == [[0, 0, 1, 0], [0, 1, 2, 0]]
    for piece in ([4, 0, 2], [0, 7, 2], [-1, 0, 1], [0, -1, 1], [0, 0, -1], [1, 1, 2**63 - 1]):
        with pytest.raises(ValueError, match="out of place"):
            native.place_pieces(values, *np.array(piece)[:, None], b"00", rows)
    assert native.best_fit(np.array([5, 4, 3, 3, 1]), 8).tolist() == [0, 1, 0, 1, 1]


def test_steps_of_damaged_records_lie_within_them():
    rng = np.random.default_rng(0)
    features = {
        "s": strings(b"ab", b"", b"cde", b"f"),
        "i": ints(1, 300, 2**40, 4),
        "f": floats(1, 2),
    }
    record = example(**features, r=strings(b"abcd")) + field(2, entry("l", field(1, ints(1)) * 3))
    cuts = [(b"s", 0, 1), (b"l", 1, 1), (b"s", 2, 2), (b"f", 3, 4), (b"i", 4, 2), (b"r", 5, 1)]
    for cut, steps in zip(cuts, [1, 3, 2, 2, 2, 4], strict=True):
        assert native.find_steps(native.Spans.of([record]), *cut)[0].tolist() == [steps]
        for _ in range(300):
            damaged = np.frombuffer(record, np.uint8)[: rng.integers(len(record) // 2, 200)].copy()
            damaged[rng.integers(len(damaged))] = rng.integers(256)
            _, found = native.find_steps(native.Spans.of([damaged]), *cut)
            for start, size, checksum in found.reshape(-1, 3):
                assert start >= 0 and native.crc32c(damaged[start : start + size]) == checksum


def test_boxes_are_read_within_their_arrays(shelf):
    files, _ = shelf[1]()
    content = np.frombuffer(files.read_one(0, 0, 24_000), np.uint8)
    arrays, zero = native.OffsetTable(FILES), np.zeros(1, np.int64)
    # Two chunks of [3, 40, 100], side by side along the last axis.
    arrays.set(0, np.array([0, 1, 9, 3, 40, 150, 3, 40, 100, 12_000, 12_000, 0, 12_000]))
    whole = np.concatenate(content.reshape(2, 3, 40, 100)[::-1], axis=2)

    def read(start, size):
        out = np.empty(np.abs(size), np.uint8)
        assert not len(
            files.read_boxes(arrays, zero, zero, np.array([start]), np.array([size]), 1, out)
        )
        return out

    assert np.array_equal(read([1, 5, 90], [2, 30, 60]), whole[1:, 5:35, 90:150])
    for start, size in (([0, 0, 149], [1, 1, 2]), ([-1, 0, 0], [1, 1, 1]), ([0, 0, 0], [1, -1, 1])):
        with pytest.raises(ValueError, match="out of bounds"):
            read(start, size)
