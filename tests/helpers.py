"""Small data sets, and protobuf and framing written by hand so that they can be wrong."""

import contextlib
import io
import os
import struct
import subprocess
import sys
import textwrap
from fractions import Fraction
from pathlib import Path

import numpy as np
import PIL.Image
from torch.utils.data import DataLoader

import tfbridge as tb
from tfbridge import native
from tfbridge.dataset import plan_of
from tfbridge.order.shares import Reader
from tfbridge.runtime.passes import ReaderPass

ID = {"id": tb.Int()}


def write_ids(folder, sizes, compression=None):
    """Files of the given sizes, whose records count up from 0."""
    files, first = [], 0
    for number, size in enumerate(sizes):
        files.append(str(Path(folder, f"part-{number:03}.tfrecord")))
        with tb.TFRecordWriter(files[-1], compression=compression) as writer:
            for value in range(first, first + size):
                writer.write({"id": value})
        first += size
    return files


def numbered(folder, sizes, compression=None, **options):
    return tb.TFRecordDataset(write_ids(folder, sizes, compression), ID, **options)


def items(iterable, field="id"):
    return [item[field].tolist() for item in iterable]


def flat(iterable, field="id"):
    return [value for item in iterable for value in item[field].reshape(-1).tolist()]


def loader(data, workers=0, **options):
    return DataLoader(data, batch_size=None, num_workers=workers, **options)


def drain(batches):
    """Read to the end. After an error torch leaves its workers to the collector, which is slow."""
    iterator = iter(batches)
    try:
        return [*(item for item in iterator)]  # a generator, so that len() is not asked for
    finally:
        getattr(iterator, "_shutdown_workers", int)()


def chained(lists):
    return [item for inner in lists for item in inner]


def read_as(data, rank=0, world_size=1, workers=1, epoch=0):
    """What one rank's DataLoader would deliver, without starting its processes."""
    readers = [Reader(rank, world_size, worker, workers) for worker in range(workers)]
    passes = [
        [item.value for item in ReaderPass(plan_of(data), reader, epoch)] for reader in readers
    ]
    rounds = range(max(map(len, passes)))
    return [
        own[turn] for turn in rounds for own in passes if turn < len(own) and own[turn] is not None
    ]


def read_two_passes(data, results):
    """A rank's work; here because a spawned process must be able to import it."""
    results.put([flat(loader(data, 2, multiprocessing_context="fork")), flat(data)])


def plain(value):
    return value.tolist() if hasattr(value, "tolist") else value


def same_bits(ours, theirs):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    return (ours.dtype, ours.shape, ours.tobytes()) == (
        theirs.dtype,
        theirs.shape,
        theirs.tobytes(),
    )


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def ints(*values):
    return field(3, field(1, b"".join(map(varint, values))) if values else b"")


def floats(*values):
    return field(2, field(1, struct.pack(f"<{len(values)}f", *values)) if values else b"")


def strings(*values):
    return field(1, b"".join(field(1, value) for value in values))


def entry(key, value):
    return field(1, field(1, key.encode()) + field(2, value))


def example(**features):
    return field(1, b"".join(entry(key, value) for key, value in features.items()))


def framed(payloads):
    return b"".join(map(native.frame_record, payloads))


def header(length):
    crc = native.crc32c(struct.pack("<Q", length))
    return struct.pack("<QI", length, ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def write_payloads(path, payloads):
    Path(path).write_bytes(framed(payloads))
    return str(path)


def payloads_of(files, **options):
    return [item["record"] for item in tb.TFRecordDataset(files, parse=False, **options)]


class Arrays(tb.Source):
    """A source over arrays in memory, one row for each record."""

    def __init__(self, **arrays):
        self.files, self.features = ("arrays",), arrays

    def count(self, file):
        return len(next(iter(self.features.values())))

    def load(self, refs, memory):
        return {name: array[refs.record] for name, array in self.features.items()}


def transformed(images, ops, seed=0, layout=None):
    data = tb.Dataset(Arrays(image=images)).transform({"image": ops}, seed=seed, layout=layout)
    return next(iter(data.batch(len(images))))["image"].numpy()


def photo(height, width, channels=3, seed=0):
    """Smooth colour with some noise, so that lossy formats have something to lose."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    waves = [np.sin(y * rng.uniform(0, 0.3) + x * rng.uniform(0, 0.3)) for _ in range(channels)]
    noisy = 128 + 100 * np.dstack(waves) + rng.normal(0, 12, (height, width, channels))
    return noisy.clip(0, 255).astype(np.uint8)


def encoded(image, format, mode=None, **options):
    if isinstance(image, np.ndarray):
        image = PIL.Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    stream = io.BytesIO()
    (image.convert(mode) if mode else image).save(stream, format, **options)
    return stream.getvalue()


def image_records(folder, images, feature=None, **options):
    path = write_payloads(
        Path(folder, "images.tfrecord"), [example(image=strings(i)) for i in images]
    )
    return tb.TFRecordDataset(path, {"image": feature or tb.Image()}, **options)


def run_queues(tf, fetches):
    """Run the default graph's queue runners, and fetch until their input ends."""
    v1, results = tf.compat.v1, []
    coordinator = v1.train.Coordinator()
    with v1.Session() as session:
        session.run(v1.local_variables_initializer())
        runners = v1.train.start_queue_runners(session, coordinator)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                results.append(session.run(fetches))
        coordinator.request_stop()
        coordinator.join(runners)
    return results


def write_video(path, frames, codec="libx264", *, pix_fmt="yuv420p", times=None, **options):
    """`frames` is uint8 [T, H, W, 3], and `times` counts hundredths of a second."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            codec, rate=25, options={k: str(v) for k, v in options.items()}
        )
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pix_fmt
        if times is not None:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 100)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = number if times is None else int(times[number])
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def moving(count, height=48, width=64, seed=0):
    """Frames that all differ, panning over a picture."""
    picture = photo(height + count, width + 2 * count, seed=seed)
    return np.stack([picture[at : at + height, 2 * at : 2 * at + width] for at in range(count)])


def straight_decode(path):
    """Every frame and its time, by PyAV with no seeking."""
    import av

    with av.open(str(path)) as container:
        frames = list(container.decode(container.streams.best("video")))
    pixels = [frame.to_ndarray(format="rgb24", interpolation="BICUBIC") for frame in frames]
    turned = [np.rot90(image, frames[0].rotation // 90) for image in pixels]
    return np.stack(turned), [frame.time for frame in frames]


def write_hdf5(path, options=None, **arrays):
    import h5py

    with h5py.File(path, "w") as root:
        for name, array in arrays.items():
            root.create_dataset(name, data=array, **(options or {}))
    return str(path)


def tone(frames, channels=1, seed=0):
    rng = np.random.default_rng(seed)
    waves = np.sin(np.arange(frames)[:, None] * rng.uniform(0.05, 0.3, channels))
    return (0.4 * waves + rng.normal(0, 0.02, waves.shape)).astype(np.float32)


def sound_file(samples, format="WAV", subtype=None, rate=16000):
    import soundfile

    stream = io.BytesIO()
    soundfile.write(stream, samples, rate, subtype, format=format)
    return stream.getvalue()


class Tagging:
    """A function with state; here because a spawned worker must be able to import it."""

    def __init__(self, shared):
        self.tag, self.shared = 0, shared

    def __call__(self, example):
        return {**example, "tag": self.tag + self.shared.value, "process": os.getpid()}
