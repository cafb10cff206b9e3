"""FLAC clips of 2 to 15 seconds at 16 kHz, in TFRecords, to padded batches."""

import io
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import records
from benchmarks.contenders import tfrecord_package
from benchmarks.spec import Batch, Columns, Contender, Job, Workload

RATE, SECONDS = 16_000, (2, 15)
LAYOUT = records.Records({"audio": records.Field("byte")})


def _voice(rng: np.random.Generator) -> bytes:
    """Harmonics that swell and fade, over noise. It compresses to about 55%, as speech does."""
    import soundfile

    time = np.arange(int(rng.uniform(*SECONDS) * RATE)) / RATE
    phase = 2 * np.pi * np.cumsum(rng.uniform(90, 250) * (1 + 0.1 * np.sin(5 * time))) / RATE
    sound = sum(np.sin(k * phase) / k for k in range(1, 9)) * 0.15 * np.sin(7 * time) ** 2
    stream = io.BytesIO()
    soundfile.write(stream, sound + rng.normal(0, 0.002, len(time)), RATE, format="FLAC")
    return stream.getvalue()


def draw(rng: np.random.Generator, count: int) -> Columns:
    return {"audio": np.array([_voice(rng) for _ in range(count)], object)}


def _decoded(file: bytes) -> np.ndarray:
    import soundfile

    return soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0]


def _as_table(sounds: Iterable[np.ndarray], lengths: Iterable[int]) -> Columns:
    rows = [np.pad(sound[:, 0], (0, SECONDS[1] * RATE - len(sound))) for sound in sounds]
    return {"audio": np.stack(rows), "audio_lengths": np.array([*lengths], np.int64)}


def _expected(files: list[str]) -> Columns:
    sounds = [*map(_decoded, records.read_all(LAYOUT, None, files)["audio"])]
    return _as_table(sounds, map(len, sounds))


def _examples(batches: list[Columns], expected: Columns) -> Columns:
    return _as_table(*([row for batch in batches for row in batch[name]] for name in expected))


def _recipe(job: Job) -> Any:
    import tfbridge as tb

    data = tb.TFRecordDataset(job.files, {"audio": tb.Audio()})
    return data.shuffle(job.buffer, seed=job.seed).repeat().batch(job.batch, pad=0)


def _padded(examples: list[dict[str, Any]]) -> Batch:
    """Straight into shared memory, as DataLoader's own collation writes."""
    import torch

    sounds = [_decoded(one["audio"]) for one in examples]
    shape = len(sounds), max(map(len, sounds)), 1
    storage = torch.UntypedStorage._new_shared(4 * shape[0] * shape[1])  # which starts as zeros
    batch = torch.empty(0).set_(storage, 0, shape)
    for row, sound in zip(batch.numpy(), sounds, strict=True):
        row[: len(sound)] = sound
    return {"audio": batch, "audio_lengths": torch.tensor([*map(len, sounds)])}


WORKLOAD = Workload(
    name="speech",
    records=1024,
    batch=32,
    buffer=256,
    required=1.2,
    write=partial(records.write, LAYOUT, draw),
    pattern=records.PATTERN,
    expected=_expected,
    dataset=_recipe,
    is_recipe=True,
    as_examples=_examples,
    check_records=16,
    peers=(
        Contender(
            "soundfile",
            partial(tfrecord_package.batches, LAYOUT, None, collate=_padded),
            ("torch", "tfrecord", "soundfile"),
            ("torch", "tfrecord", "soundfile"),
        ),
    ),
)
