"""Strings through the batch encoder and back as ids. Each line of the input is one."""

from itertools import pairwise

import tfbridge as tb
from tfbridge import native
from tfbridge.columns.memory import Memory
from tfbridge.encoding.batch import frame_batch
from tfbridge.sources.example.parser import ExampleParser

TRACED = ()


def run(data):
    """Returns whether its last line was ended."""
    words = data.split(b"\n")
    known = [word for word in dict.fromkeys([b"known", *words[::2]]) if word != b"[UNK]"]
    frames, bounds = frame_batch({"word": words, "again": words}, {})
    records = [bytes(frames[start + 12 : end - 4]) for start, end in pairwise(bounds)]
    parser = ExampleParser({"word": tb.Lookup(known), "again": tb.Hashed(7)}, declarable=False)
    ids = parser.parse(native.Spans.of(records), Memory())
    numbers = {word: number for number, word in enumerate(known, 1)}
    assert ids["word"].tolist() == [numbers.get(word, 0) for word in words]
    hashes = dict(zip(words, ids["again"].tolist(), strict=True))
    assert ids["again"].tolist() == [hashes[word] % 7 for word in words]
    return not words[-1]


def seeds():
    return (b"a\n" + b"\xffx" * size + b"\nlast\n" for size in (0, 3, 7, 15, 31, 70))
