"""The soak test can pass, and can fail."""

import mmap
import os
import threading

import pytest
from hardening.confinement import confined

import tfbridge as tb
from benchmarks import soak


def test_every_source_is_abandoned_and_resumed(tmp_path):
    for turn, (name, make) in enumerate((soak.SOURCES | soak.RECIPES).items()):
        (tmp_path / name).mkdir()
        assert soak.exercise(name, make(tmp_path / name), turn, workers=0) == soak.RECORDS


def test_a_wrong_value_is_caught():
    data = tb.from_generator(soak.generated).map(lambda one: {**one, "id": one["id"] + 1})
    with pytest.raises(SystemExit, match="wrong pixels"):
        soak.exercise("shifted", data, 0, workers=0)


def test_leaks_are_caught(tmp_path):
    kept = []

    def leaking(shard):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        # Mapped, because malloc could serve this from what the test process has freed.
        pages = mmap.mmap(-1, 32 << 20, mmap.MAP_PRIVATE)
        pages[:: mmap.PAGESIZE] = b"x" * (len(pages) // mmap.PAGESIZE)
        kept.append((os.open(os.devnull, os.O_RDONLY), pages))
        yield from soak.generated(shard)

    def work():
        soak.SOURCES = {"leaking": lambda folder: tb.from_generator(leaking)}
        soak.RECIPES = {}
        with pytest.raises(SystemExit, match="not flat: megabytes, threads, descriptors"):
            soak.judge(soak.soak(tmp_path, seconds=0))

    confined(work)


def test_growth_that_stops_early_is_flat():
    soak.judge([soak.Sample(100 * min(turn, 2), 5 + turn % 2, 9, 1, 50, 9) for turn in range(16)])


def test_a_fall_does_not_hide_later_growth():
    samples = [soak.Sample(300 + 5 * turn - 70 * (turn > 7), 5, 9, 1, 50, 9) for turn in range(16)]
    with pytest.raises(SystemExit, match=r"not flat: megabytes$"):
        soak.judge(samples)
