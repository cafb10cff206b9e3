"""Short cuts that only many records take must give what each record gives alone."""

import numpy as np
import pytest
import torch
from helpers import entry, field, floats, ints, same_bits, strings

import tfbridge as tb
from tfbridge import native
from tfbridge.columns.memory import Memory
from tfbridge.errors import RowError
from tfbridge.sources.example.parser import ExampleParser

NAMES = [
    "",
    "a",
    "four",
    "eleven_long",
    "twelve_chars",
    "head_" + "x" * 9 + "_tail_of_it",
    "k" * 121,
]
KINDS = {
    "int": (tb.Int(default=-7), lambda rng: ints(int(rng.integers(2 ** rng.integers(1, 50))))),
    "float": (tb.Float(), lambda rng: floats(rng.random())),
    "id": (tb.Hashed(1000), lambda rng: strings(rng.bytes(rng.integers(9)))),
}


def odd_one(rng, entries):
    """A record that differs from its neighbours, and may not be valid."""
    at = rng.integers(len(entries))
    name, value = entries[at]
    replacements = [
        [],
        [(name, b"")],
        [(name, ints(-1))],
        [(name, ints(1, 2))],
        [(name, floats(1))],
        [(name, ints(5)), (name, value)],
        [(name[:7] + "?" + name[8:], value)],
        [("new", value), (name, value)],
    ]
    own = [*entries[:at], *replacements[rng.integers(len(replacements))], *entries[at + 1 :]]
    whole = record(entries)
    changed = np.frombuffer(whole, np.uint8).copy()
    changed[rng.integers(len(whole))] ^= 1 << rng.integers(8)
    later = whole + field(1, entry(name, ints(3)))
    return [record(own), record(entries[::-1]), later, changed.tobytes()][rng.integers(4)]


def record(entries):
    return field(1, b"".join(entry(*one) for one in entries))


def parsed(parser, records):
    try:
        return parser.parse(native.Spans.of(records), Memory())
    except RowError as error:
        return error


@pytest.mark.parametrize("inferred", [False, True])
def test_a_record_is_read_alike_whatever_came_before_it(inferred):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        names = rng.permutation(NAMES)[: rng.integers(1, 5)].tolist()
        kinds = {name: KINDS[rng.choice([*KINDS])] for name in names}
        declared = names if inferred else names[: rng.integers(len(names)) + 1]
        parser = ExampleParser({name: kinds[name][0] for name in declared}, inferred=inferred)
        rows = [[(name, make(rng)) for name, (_, make) in kinds.items()] for _ in range(12)]
        records, odd = [*map(record, rows)], int(rng.integers(3))
        records[odd] = odd_one(rng, rows[odd])
        together, alone = parsed(parser, records), [parsed(parser, [one]) for one in records]
        if isinstance(alone[odd], RowError):
            assert (together.row, together.problem) == (odd, alone[odd].problem)
            refused += 1
        else:
            for name in declared:
                assert same_bits(together[name], np.concatenate([one[name] for one in alone]))
    assert 100 < refused < 1400


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("buffer", [None, 700])
def test_large_shuffled_batches_keep_each_row_whole(tmp_path, compression, buffer):
    """Such batches are read in the files' order, and their wide rows are streamed."""
    count, rng = 3000, np.random.default_rng(0)
    columns = {
        "id": np.arange(count),
        "one": rng.random((count, 1), np.float32),
        "pair": rng.integers(2**40, size=(count, 2)),
        "mask": (np.arange(128) < rng.integers(129, size=(count, 1))).astype(np.int64),
        "odd": rng.integers(2 ** rng.integers(1, 16, (count, 1)), size=(count, 131)),
        "wide": rng.random((count, 257), np.float32),
    }
    with tb.TFRecordWriter(tmp_path / "data@3", compression=compression) as writer:
        writer.write_batch(columns)
    features = {
        name: (tb.Int if one.dtype == np.int64 else tb.Float)(one.shape[1:])
        for name, one in columns.items()
    }
    batches = [*tb.TFRecordDataset(tmp_path / "data*", features).shuffle(buffer).batch(2500)]
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == [*range(count)]
    for batch in batches:
        for name, column in columns.items():
            assert same_bits(batch[name], column[batch["id"]])
