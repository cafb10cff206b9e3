"""The same twelve numbered records in every format. Importable, for spawned workers."""

import gzip

import numpy as np
from helpers import encoded, numbered, sound_file, tone, write_hdf5, write_video

import tfbridge as tb

SIZES = [5, 0, 4, 3]
PARTS = np.split(np.arange(sum(SIZES)), np.cumsum(SIZES)[:-1])
IDS = list(range(sum(SIZES)))


def _fixed(folder, pack, **options):
    for number, ids in enumerate(PARTS):
        (folder / f"{number}.bin").write_bytes(pack(ids.tobytes()))
    return tb.FixedLengthDataset(folder, {"id": tb.Raw("int64", ())}, **options)


def _hdf5(folder, storage, **options):
    for number, ids in enumerate(PARTS):
        write_hdf5(folder / f"{number}.h5", storage if len(ids) else None, id=ids)
    return tb.HDF5Dataset(folder, **options)


def _hdf5_cut(folder, **options):
    _hdf5(folder, None)
    return tb.HDF5Dataset(folder, **options).map(_only_value)


def _only_value(example):
    return {**example, "id": example["id"][0]}


def _episodes(folder, **options):
    for number in IDS:
        write_hdf5(folder / f"{number:02}.h5", id=[number])
    return tb.HDF5Dataset(folder, episodes="/", **options).map(_only_value)


def _by_index(example):
    return {**example, "id": example["index"]}


def _by_clip(example):
    return {**example, "id": example["index"] * 4 + example["frame_indices"][0] // 2}


def _images(folder, **options):
    for number in IDS:
        (folder / f"{number:02}.png").write_bytes(
            encoded(np.full((4, 4, 3), number, np.uint8), "PNG")
        )
    return tb.ImageDataset(folder, **options).map(_by_index)


def _sounds(folder, **options):
    for number in IDS:
        (folder / f"{number:02}.flac").write_bytes(sound_file(tone(40, seed=number), "FLAC"))
    return tb.AudioDataset(folder, length=40, **options).map(_by_index)


def _videos(folder, count, clips, identify, **options):
    for number in range(count):
        write_video(folder / f"{number:02}.mp4", np.full((8, 16, 16, 3), 9 * number, np.uint8))
    return tb.VideoDataset(folder, frames=2, clips=clips, **options).map(identify)


FORMATS = {
    "tfrecord": lambda folder, **options: numbered(folder, SIZES, **options),
    "tfrecord gzip": lambda folder, **options: numbered(folder, SIZES, "gzip", **options),
    "fixed": lambda folder, **options: _fixed(folder, bytes, **options),
    "fixed gzip": lambda folder, **options: _fixed(folder, gzip.compress, **options),
    "hdf5": lambda folder, **options: _hdf5(folder, None, **options),
    "hdf5 gzip": lambda folder, **options: _hdf5(
        folder, {"compression": "gzip", "chunks": (2,)}, **options
    ),
    "hdf5 lzf": lambda folder, **options: _hdf5(
        folder, {"compression": "lzf", "chunks": (2,)}, **options
    ),
    "hdf5 patches": lambda folder, **options: _hdf5_cut(folder, patch=(1,), **options),
    "hdf5 episodes": _episodes,
    "images": _images,
    "sounds": _sounds,
    "video": lambda folder, **options: _videos(folder, 12, "random", _by_index, **options),
    "video clips": lambda folder, **options: _videos(folder, 3, "all", _by_clip, **options),
}
