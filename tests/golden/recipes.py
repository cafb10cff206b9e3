"""Chains whose seeded order and saved state a release has fixed, through public names only.

To record a release, run this file with that release installed. It adds `<name>.jsonl`, and writes
`files/` if that is missing. A state names its files' bytes, so they are kept and not made afresh.
"""

import gzip
import json
import sys
import zlib
from itertools import islice, product
from pathlib import Path

import numpy as np

import tfbridge as tb
from tfbridge.vision import RandomCrop, RandomFlip

HERE = Path(__file__).parent
FILES = HERE / "files"
PARTS = np.split(np.arange(30), [9, 13, 24])
STEPS_BEFORE_SAVING = 2


class Squares(tb.Source):
    """Written as the manual's example is."""

    def __init__(self):
        self.files, self.features = ("first", "second"), {"id": tb.Int()}

    def count(self, file):
        return 15

    def load(self, refs, memory):
        ids = memory.empty((len(refs),), np.int64)
        ids[:] = (refs.file * 15 + refs.record) ** 2
        return {"id": ids}


def counting(shard):
    return ({"id": number} for number in range(shard.index, 30, shard.count))


def records(pattern, **options):
    return tb.TFRecordDataset(str(FILES / pattern), {"id": tb.Int()}, **options)


def fixed(pattern):
    return tb.FixedLengthDataset(str(FILES / pattern), {"id": tb.Raw("int64", ())})


SOURCES = {
    "tfrecord": lambda: records("plain-*.tfrecord"),
    "tfrecord gzip": lambda: records("packed-*.gz"),
    "interleaved": lambda: records("plain-*.tfrecord", cycle_length=3, block_length=2),
    "fixed": lambda: fixed("*.bin"),
    "fixed gzip": lambda: fixed("*.bin.gz"),
    "hdf5": lambda: tb.HDF5Dataset(str(FILES / "plain.h5")),
    "hdf5 gzip": lambda: tb.HDF5Dataset(str(FILES / "packed.h5")),
    "hdf5 windows": lambda: tb.HDF5Dataset(str(FILES / "plain.h5"), window=3, stride=1),
    "tfds slice": lambda: tb.TFDSDataset(str(FILES / "tfds"), "train[2:28]"),
    "images": lambda: tb.TFRecordDataset(
        str(FILES / "pictures.tfrecord"), {"id": tb.Int(), "image": tb.Image()}
    ),
    "image files": lambda: tb.ImageDataset([str(FILES / f"{n % 2}.png") for n in range(30)]),
    "video": lambda: tb.VideoDataset([str(FILES / "pan.mp4")] * 20, frames=2, seed=3),
    "video clips": lambda: tb.VideoDataset(str(FILES / "pan.mp4"), frames=2, clips="all"),
    "own source": lambda: tb.Dataset(Squares()),
    "generator": lambda: tb.from_generator(counting),
}


def number_of(example):
    return int(np.ravel(example["id" if "id" in example else "index"])[0])


def kept(example):
    return number_of(example) % 4 != 1


def doubled(example):
    return [example, {**example, "id": example["id"] + 100}]


def drawn(example, rng):
    return {**example, "draw": int(rng.integers(1000))}


def others(start):
    return SOURCES["hdf5"]().map(lambda example: {"id": example["id"] + start})


CROP = {"image": [RandomCrop((2, 2)), RandomFlip()]}
FOR_EVERY_SOURCE = {
    "shuffle": lambda data: data.shuffle(seed=1).batch(3),
    "buffer, draws": lambda data: data.shuffle(7, seed=2).random_map(drawn, seed=5).batch(3),
}
FOR_RECORDS = {
    "stored": lambda data: data.batch(3),
    "unbatched": lambda data: data.shuffle(seed=1),
    "drop_last": lambda data: data.shuffle(seed=1).batch(4, drop_last=True),
    "files in order": lambda data: data.shuffle(7, seed=2, shuffle_files=False).batch(3),
    "shuffle, repeat": lambda data: data.shuffle(seed=1).repeat(2).batch(4),
    "repeat, buffer": lambda data: data.repeat(2).shuffle(9, seed=1).batch(4),
    "skip, take, shuffle": lambda data: data.skip(3).take(22).shuffle(seed=1).batch(3),
    "shuffle, take": lambda data: data.shuffle(seed=1).take(20).batch(3),
    "endless, take": lambda data: data.shuffle(seed=1).repeat().take(40).batch(4),
    "steps": lambda data: data.shuffle(seed=1).batch(3).repeat(2).take(7),
    "two random stages": lambda data: data.random_map(drawn).random_map(drawn).batch(3),
    "filter, shuffle": lambda data: data.filter(kept).shuffle(seed=1).batch(3),
    "filter, draws": lambda data: data.shuffle(seed=1).filter(kept).random_map(drawn).batch(3),
    "filter, repeat": lambda data: data.shuffle(seed=1).filter(kept).repeat(2).batch(3),
    "flat_map": lambda data: data.flat_map(doubled).shuffle(9, seed=1).random_map(drawn).batch(4),
    "mix": lambda data: tb.mix([data.shuffle(seed=1), others(100)], [2, 1], seed=4).batch(4),
    "mix to the first": lambda data: tb.mix([data, others(100)], seed=4, stop="first").batch(3),
    "mix, draws": lambda data: tb.mix([data, others(100)]).shuffle(9).random_map(drawn).batch(4),
    "mix, filter": lambda data: tb.mix([data, others(100).filter(kept)], seed=4).batch(4),
}
FOR_IMAGES = {
    "crop": lambda data: data.shuffle(seed=1).transform(CROP, seed=6).batch(3),
    "filter, shuffle, crop": lambda data: (
        data.filter(kept).shuffle(seed=1).transform(CROP, seed=6).batch(3)
    ),
}
CHAINS = FOR_EVERY_SOURCE | FOR_RECORDS | FOR_IMAGES
# As (ranks, workers of each).
READERS = [(1, 0), (2, 0), (1, 2)]
CASES = [
    *product(SOURCES, FOR_EVERY_SOURCE, READERS[:2]),
    *product(["tfrecord", "tfrecord gzip"], FOR_RECORDS, READERS),
    *product(["images", "image files"], FOR_IMAGES, READERS),
]


def name_of(case):
    source, chain, (ranks, workers) = case
    return f"{source}: {chain}: {ranks} x {workers}"


def loaders(case):
    """A new one for each rank."""
    source, chain, (ranks, workers) = case
    # Without a process group, ranks that cannot count have no way to keep in step.
    even = not (source == "generator" or any(w in chain for w in ("filter", "flat_map", "mix")))
    return [
        tb.Loader(
            CHAINS[chain](SOURCES[source]()).shard(rank=rank, world_size=ranks, even=even),
            num_workers=workers,
        )
        for rank in range(ranks)
    ]


def described(items):
    """Each item's numbers and, for its other fields, a checksum."""
    lines = []
    for item in items:
        values = {name: np.asarray(value) for name, value in item.items()}
        numbers = values.pop("id" if "id" in values else "index").ravel().tolist()
        rest = repr(sorted((name, value.tolist()) for name, value in values.items()))
        lines.append(",".join(map(str, numbers)) + f"#{zlib.crc32(rest.encode()):x}" * bool(values))
    return lines


def recorded(case):
    """For each rank, two epochs and a state from inside the second."""
    ranks = []
    for loader in loaders(case):
        first, second = described(loader), iter(loader)
        begun = described(islice(second, STEPS_BEFORE_SAVING))
        state = loader.state_dict()
        ranks.append({"epochs": [first, begun + described(second)], "state": state})
    return ranks


def write_files():
    from helpers import encoded, moving, photo, write_hdf5, write_video

    (FILES / "tfds").mkdir(parents=True)
    for number, ids in enumerate(PARTS):
        shard = f"tfds/ids-train.tfrecord-{number:05}-of-{len(PARTS):05}"
        for name in (f"plain-{number}.tfrecord", f"packed-{number}.gz", shard):
            with tb.TFRecordWriter(FILES / name) as writer:
                for value in ids:
                    writer.write({"id": value})
        (FILES / f"{number}.bin").write_bytes(ids.tobytes())
        (FILES / f"{number}.bin.gz").write_bytes(gzip.compress(ids.tobytes(), mtime=0))
    split = {"name": "train", "shardLengths": [*map(len, PARTS)]}
    (FILES / "tfds/dataset_info.json").write_text(json.dumps({"name": "ids", "splits": [split]}))
    features = {"featuresDict": {"features": {"id": {"tensor": {"dtype": "int64"}}}}}
    (FILES / "tfds/features.json").write_text(json.dumps(features))
    write_hdf5(FILES / "plain.h5", id=np.arange(30))
    write_hdf5(FILES / "packed.h5", {"compression": "gzip", "chunks": (4,)}, id=np.arange(30))
    pictures = [encoded(photo(4, 5, seed=seed), "PNG") for seed in range(30)]
    with tb.TFRecordWriter(FILES / "pictures.tfrecord") as writer:
        for number, picture in enumerate(pictures):
            writer.write({"id": number, "image": picture})
    for number in range(2):
        (FILES / f"{number}.png").write_bytes(pictures[number])
    write_video(FILES / "pan.mp4", moving(40, 16, 16), g=8)


if __name__ == "__main__":
    sys.path.append(str(HERE.parent))
    if not FILES.exists():
        write_files()
    lines = (json.dumps([name_of(case), recorded(case)], separators=(",", ":")) for case in CASES)
    (HERE / f"{sys.argv[1]}.jsonl").write_text("".join(f"{line}\n" for line in lines))
