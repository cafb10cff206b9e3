import os
import resource
import shutil

import numpy as np
import psutil
import pytest
from hardening.confinement import confined
from helpers import ID, encoded, example, flat, framed, ints

import tfbridge as tb

KINDS = 100


def link_files(folder, count, suffix, content):
    """File i holds `content(i % KINDS)`."""
    for number in range(count):
        path = f"{folder}/{number:06}{suffix}"
        if number < KINDS:
            with open(path, "wb") as stream:
                stream.write(content(number))
        else:
            os.link(f"{folder}/{number % KINDS:06}{suffix}", path)


def record(number):
    return framed([example(id=ints(number))])


def test_100000_tfrecord_files_under_256_descriptors(tmp_path, cache):
    link_files(tmp_path, 100_000, ".tfrecord", record)

    def work():
        before = psutil.Process().num_fds()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        data, seen = tb.TFRecordDataset(tmp_path, ID, with_key=True), set()
        for batch in data.shuffle().batch(1000).options(threads=1):
            numbers = [int(os.path.basename(key)[:6]) for key in batch["key"]]
            assert flat([batch]) == [number % KINDS for number in numbers]
            assert psutil.Process().num_fds() - before <= 256 // 4 + 2
            seen.update(numbers)
        assert len(seen) == 100_000

    confined(work, megabytes=300, cpu_seconds=120)
    assert not os.listdir(cache)
    shutil.rmtree(tmp_path)


def test_100000_images_under_256_descriptors(tmp_path):
    link_files(
        tmp_path,
        100_000,
        ".jpg",
        lambda n: encoded(np.full((8, 8), n, np.uint8), "JPEG", quality=100),
    )

    def work():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        seen = set()
        for batch in tb.ImageDataset(tmp_path).shuffle().batch(1000).options(threads=1):
            assert (batch["image"][:, 0, 0, 0] == batch["index"] % KINDS).all()
            seen.update(batch["index"].tolist())
        assert len(seen) == 100_000

    confined(work, megabytes=300, cpu_seconds=120)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("tail", [b"\0", record(5)[:-1], bytes(40)])
def test_damage_in_one_of_many_small_files_is_named(tmp_path, tail):
    link_files(tmp_path, 1000, ".tfrecord", record)
    (tmp_path / "last").write_bytes(record(1) + tail)
    with pytest.raises(tb.CorruptDataError, match="last, record 1"):
        len(tb.TFRecordDataset(tmp_path, ID).options(threads=1))
