import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from formats import FORMATS
from helpers import (
    ID,
    drain,
    example,
    flat,
    floats,
    ints,
    items,
    numbered,
    write_ids,
    write_payloads,
)

import tfbridge as tb


def with_bad(tmp_path, bad, count=12, **options):
    payloads = [example(id=floats(0) if number in bad else ints(number)) for number in range(count)]
    return tb.TFRecordDataset(
        write_payloads(tmp_path / "data", payloads), ID, on_error="skip", **options
    )


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_file_ends_and_the_next_is_read_whole(tmp_path, caplog, compression, workers):
    files = write_ids(tmp_path, [50, 20], compression)
    os.truncate(files[0], os.path.getsize(files[0]) - 30)
    batches = tb.Loader(
        tb.TFRecordDataset(files, ID, on_error="skip").batch(8), num_workers=workers
    )
    ids = sorted(flat(batches))
    assert 40 < len(ids) - 20 < 50
    assert ids == [*range(len(ids) - 20), *range(50, 70)]
    assert batches.stats()["skipped"] == 1
    assert workers or "part-000.tfrecord, record" in caplog.text


def test_a_worker_logs_what_it_skips(tmp_path):
    script = """if True:
        import sys, tfbridge as tb
        data = tb.TFRecordDataset(sys.argv[1], {"id": tb.Int()}, on_error="skip")
        list(tb.Loader(data, num_workers=1))
    """
    command = [sys.executable, "-c", script, with_bad(tmp_path, {3}).files[0]]
    assert "skipped" in subprocess.run(command, capture_output=True, text=True, check=True).stderr


@pytest.mark.parametrize("name", FORMATS)
def test_every_source_can_skip_a_damaged_file(tmp_path, name):
    make = FORMATS[name]
    last = Path(make(tmp_path).files[-1])
    strict, lenient = make(tmp_path), tb.Loader(make(tmp_path, on_error="skip").batch(3))
    last.write_bytes(last.read_bytes()[:7])
    with pytest.raises(tb.CorruptDataError, match=last.name):
        drain(strict)
    ids = flat(lenient)
    assert ids == list(range(len(ids)))
    assert (8 <= len(ids) < 12, lenient.stats()["skipped"]) == (True, 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_skipped_record_leaves_its_batch_short(tmp_path, workers):
    data = with_bad(tmp_path, {1, 3, 4, 5})
    batches = tb.Loader(data.batch(3), num_workers=workers)
    assert items(batches) == [[0, 2], [6, 7, 8], [9, 10, 11]]
    assert (batches.stats()["skipped"], batches.stats()["examples"]) == (4, 8)
    assert (
        items(data)
        == flat(tb.mix([data]).batch(3))
        == flat(data.filter(bool))
        == [0, 2, *range(6, 12)]
    )


def test_an_empty_batch_is_replaced_where_ranks_must_stay_in_step(tmp_path):
    batches = tb.Loader(with_bad(tmp_path, {0, 1, 8, 9}).batch(2).shard(rank=0, world_size=2))
    assert [batch["id"].add_(100).tolist() for batch in batches] == [[104, 105]] * 3
    assert batches.stats()["replaced"] == 2


def test_too_many_faults_are_an_error_but_one_that_comes_round_is_not(tmp_path):
    with pytest.raises(tb.SchemaError, match="more than max_errors=2 faults") as raised:
        list(with_bad(tmp_path, {1, 5, 9}, max_errors=2))
    assert (raised.value.record, raised.value.field) == (9, "id")
    assert len(flat(with_bad(tmp_path, {1}, max_errors=1).repeat(30).batch(4))) == 330
    with pytest.raises(tb.SchemaError, match="every record is being skipped"):
        next(iter(with_bad(tmp_path, range(12)).repeat().batch(8)))


def test_an_io_error_is_never_skipped(tmp_path):
    data = numbered(tmp_path, [2, 2], on_error="skip")
    os.remove(data.files[1])
    with pytest.raises(FileNotFoundError):
        drain(data)


def test_an_error_from_a_loaders_worker_keeps_its_place(tmp_path):
    data = tb.TFRecordDataset(with_bad(tmp_path, {7}).files, ID)
    with pytest.raises(tb.SchemaError) as caught:
        drain(tb.Loader(data.batch(2), num_workers=2))
    assert (caught.value.record, caught.value.field) == (7, "id")


def test_stats_count_what_was_delivered(tmp_path):
    batches = tb.Loader(numbered(tmp_path, [100]).shuffle(10).batch(8))
    assert batches.stats()["examples_per_second"] == 0
    during = [batches.stats() for _ in batches][1]
    stats = batches.stats()
    assert (during["examples"], stats["examples"]) == (16, 100)
    assert stats["bytes_per_second"] == pytest.approx(8 * stats["examples_per_second"])
    assert 0 < stats["wait_fraction"] < 1
    assert 0 <= during["read_ahead_fill"] <= 1


def test_stats_show_the_shuffle_buffer(tmp_path):
    # Endless, or reading ahead could have drained the buffer by the time that it is looked at.
    batches = tb.Loader(numbered(tmp_path, [100]).repeat().shuffle(10).batch(8))
    fills = [batches.stats()["shuffle_fill"] for _ in zip(batches, range(3), strict=False)]
    assert fills[1] > 0


def test_long_waits_show_progress_on_the_first_ranks_terminal_only(tmp_path):
    script = """if True:
        import sys, tfbridge as tb
        from tfbridge.runtime import monitor
        monitor._QUIET_SECONDS = monitor._REFRESH_SECONDS = 0
        for rank in (1, 0):
            print("rank", rank, file=sys.stderr)
            data = tb.TFRecordDataset(sys.argv[1]).shard(rank=rank, world_size=2)
            next(iter(data.shuffle(15).batch(2)))
    """
    write_ids(tmp_path, [10] * 4, "gzip")
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        subprocess.run([sys.executable, "-c", script, tmp_path], stderr=stderr, check=True)
        other, first = shown.read(1 << 16).decode().split("rank 0")
    assert other.strip() == "rank 1"
    assert "indexing files [" in first
    assert "filling the shuffle buffer [" in first
