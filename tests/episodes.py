"""The same episodes in every format that has them, and their windows in plain Python."""

import json
from pathlib import Path

import h5py
import numpy as np
from helpers import encoded

import tfbridge as tb

LENGTHS = [5, 1, 9, 3, 12, 2]


def episodes_of(lengths=LENGTHS):
    """A step's values tell which it is."""
    made = []
    for number, length in enumerate(lengths):
        ids = 100 * (number + 1) + np.arange(length)
        pixels = ((ids % 251)[:, None, None, None] + np.arange(48).reshape(4, 4, 3)) % 256
        action = np.stack([ids, -ids], axis=1).astype(np.float32)
        made.append(
            {"id": ids, "action": action, "image": pixels.astype(np.uint8), "task": number % 2}
        )
    return made


def pngs(episode):
    return [encoded(frame, "PNG") for frame in episode["image"]]


def robomimic(folder, episodes, storage=None, /, **options):
    with h5py.File(path := Path(folder, "demos.hdf5"), "w") as root:
        for number, episode in enumerate(episodes):
            group = root.create_group(f"data/demo_{number}")
            for name in ("id", "action", "image"):
                group.create_dataset(name, data=episode[name], **(storage or {}))
            group.attrs["task"] = episode["task"]
        root["mask/train"] = np.array([f"demo_{n}" for n in range(0, len(episodes), 2)], "S")
    keys = {"id": "id", "action": "action", "image": "image", "task": "@task"}
    return tb.HDF5Dataset(path, keys, **{"episodes": "data/demo_*", **options})


def aloha(folder, episodes, **options):
    """A file for each episode, with images padded to its own width."""
    for number, episode in enumerate(episodes):
        with h5py.File(Path(folder, f"episode_{number:02}.hdf5"), "w") as root:
            rows = np.zeros((len(episode["id"]), 200 + number), np.uint8)
            for row, image in zip(rows, pngs(episode), strict=True):
                row[: len(image)] = np.frombuffer(image, np.uint8)
            root["id"], root["action"], root["top"] = episode["id"], episode["action"], rows
            root["task"] = episode["task"]
    keys = {"id": "id", "action": "action", "task": "task"}
    keys["image"] = tb.HDF5Field("top", feature=tb.Image())
    return tb.HDF5Dataset(f"{folder}/episode_*.hdf5", keys, episodes="/", **options)


def sequence_examples(folder, episodes, compression=None, **options):
    paths = [f"{folder}/lists-{number}.tfrecord" for number in range(2)]
    for path, own in zip(paths, (episodes[:3], episodes[3:]), strict=True):
        with tb.TFRecordWriter(path, compression=compression) as writer:
            for one in own:
                steps = {"id": one["id"], "action": one["action"], "image": pngs(one)}
                writer.write({"task": one["task"]}, sequences=steps)
    steps = {"id": tb.Int(), "action": tb.Float((2,)), "image": tb.Image()}
    return tb.TFRecordDataset(paths, {"task": tb.Int()}, sequence_features=steps, **options)


def flat_examples(folder, episodes, **options):
    with tb.TFRecordWriter(path := f"{folder}/flat.tfrecord") as writer:
        for one in episodes:
            writer.write({**one, "image": one["image"].tobytes()})
    features = {"id": tb.Int((None,)), "action": tb.Float((None, 2)), "task": tb.Int()}
    return tb.TFRecordDataset(
        path, features | {"image": tb.Raw("uint8", (None, 4, 4, 3))}, **options
    )


def write_rlds(folder, episodes):
    with tb.TFRecordWriter(f"{folder}/robot-train.tfrecord-00000-of-00001") as writer:
        for one in episodes:
            steps = {"id": one["id"], "action": one["action"], "image": pngs(one)}
            writer.write({"task": one["task"], **{f"steps/{n}": own for n, own in steps.items()}})

    def tensor(dtype, *shape):
        return {"tensor": {"shape": {"dimensions": shape}, "dtype": dtype}}

    image = {"image": {"shape": {"dimensions": [4, 4, 3]}, "dtype": "uint8"}}
    step = {"id": tensor("int64"), "action": tensor("float32", 2), "image": image}
    steps = {"sequence": {"feature": {"featuresDict": {"features": step}}, "length": -1}}
    features = {"featuresDict": {"features": {"steps": steps, "task": tensor("int64")}}}
    info = {"name": "robot", "splits": [{"name": "train", "shardLengths": [len(episodes)]}]}
    Path(folder, "features.json").write_text(json.dumps(features))
    Path(folder, "dataset_info.json").write_text(json.dumps(info))
    return folder


def as_lists(one):
    return {name: value if name == "image" else value.tolist() for name, value in one.items()}


PLANNED = {
    "robomimic": robomimic,
    "gzip chunks": lambda *given, **named: robomimic(
        *given, {"compression": "gzip", "shuffle": True}, **named
    ),
    "plain chunks": lambda *given, **named: robomimic(*given, {"chunks": True}, **named),
    "lzf": lambda *given, **named: robomimic(*given, {"compression": "lzf"}, **named),
    "aloha": aloha,
    "feature lists": sequence_examples,
    "flat": flat_examples,
    "cached": lambda folder, own: sequence_examples(folder, own, "gzip").cache(folder),
    "cached map": lambda folder, own: robomimic(folder, own).map(dict).cache(folder, version=1),
}
HELD = {
    "gzip": lambda *given, **named: sequence_examples(*given, "gzip", **named),
    "filtered": lambda *given, **named: aloha(*given, **named).filter(bool, fields="task"),
    "mapped": lambda *given, **named: robomimic(*given, **named).map(as_lists),
    "by files": lambda *given, **named: flat_examples(*given, **named).shard(by="files"),
}
ROUTES = PLANNED | HELD


def windows_of(episodes, offsets, pad="edge", stride=1):
    every = [0, *(offset for own in offsets.values() for offset in np.ravel(own).tolist())]
    for number, episode in enumerate(episodes):
        length = len(episode["id"])
        for step in (
            range(0, length, stride) if pad else range(-min(every), length - max(every), stride)
        ):
            window = {"task": episode["task"], "episode_index": number, "step_index": step}
            for name, own in offsets.items():
                steps = np.array(own) + step
                are_pad = (steps < 0) | (steps >= length)
                values = np.array(episode[name][steps.clip(0, length - 1)])
                values[are_pad & (pad == "zero")] = 0
                window |= {name: values.tolist(), f"{name}_is_pad": are_pad.tolist()}
            yield window


def listed(items):
    return [
        {name: np.asarray(value).tolist() for name, value in one.items()} for one in iter(items)
    ]


def unbatched(batches):
    return [
        dict(zip(batch, row, strict=True))
        for batch in listed(batches)
        for row in zip(*batch.values(), strict=True)
    ]
