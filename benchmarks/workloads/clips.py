"""Five-clip testing of the `video` files: 8 frames at 5 a second, with a shorter side of 128.

Peers open a video once for all five clips, and decode and scale each frame once. The value check
scales to an odd width, as `video` does: at an even one, FFmpeg's scaler halves the chroma.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contenders import indexed
from benchmarks.spec import Batch, Columns, Contender, Job
from benchmarks.workloads import video

CLIPS, FRAMES, FPS, SHORTER = 5, 8, 5, 128
SIZE = SHORTER, SHORTER * video.STORED_SIZE[1] // video.STORED_SIZE[0]
_OFFSETS = np.arange(FRAMES) * (video.RATE // FPS)
_STARTS = np.linspace(0, video.LENGTH - 1 - _OFFSETS[-1], CLIPS).round().astype(np.int64)
INDICES = _STARTS[:, None] + _OFFSETS
WANTED, PLACES = np.unique(INDICES, return_inverse=True)

# Gives the WANTED frames of a file, [T, H, W, 3].
Read = Callable[[str, tuple[int, int]], Any]


def dataset(job: Job) -> Any:
    import tfbridge as tb

    size = video.SIZE if job.checking else SHORTER
    clips = tb.VideoDataset(job.files, frames=FRAMES, fps=FPS, clips=CLIPS, size=size)
    return clips.repeat().batch(job.batch)


def with_pyav(file: str, size: tuple[int, int]) -> Any:
    import av

    frames = np.empty((len(WANTED), *size, 3), np.uint8)
    scaling = video.SCALING | {"height": size[0], "width": size[1]}
    slots, scaler = (
        dict(zip(WANTED.tolist(), frames, strict=True)),
        av.video.reformatter.VideoReformatter(),
    )
    with av.open(file) as container:
        container.streams.video[0].thread_count = 1
        for number, frame in enumerate(container.decode(video=0)):
            if number in slots:
                slots[number][...] = scaler.reformat(frame, **scaling, threads=1).to_ndarray()
    return frames


def with_decord(file: str, size: tuple[int, int]) -> Any:
    import decord

    reader = decord.VideoReader(file, height=size[0], width=size[1], num_threads=1)
    with decord.bridge.use_torch():
        return reader.get_batch(WANTED.tolist())


def with_torchcodec(file: str, size: tuple[int, int]) -> Any:
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    options = {"num_ffmpeg_threads": 1, "seek_mode": "approximate", "transforms": [Resize(size)]}
    return VideoDecoder(file, **options).get_frames_at(WANTED.tolist()).data.permute(0, 2, 3, 1)


def _clips(read: Read, files: list[str], size: tuple[int, int], index: int) -> Columns:
    clips = np.asarray(read(files[index], size))[PLACES.reshape(INDICES.shape)]
    return {"video": clips, "frame_indices": INDICES, "index": np.full(CLIPS, index)}


def expected(files: list[str]) -> Columns:
    each = [_clips(with_pyav, files, video.SIZE, index) for index in range(len(files))]
    return {name: np.concatenate([one[name] for one in each]) for name in each[0]}


def _batches(read: Read, job: Job) -> Iterable[Batch]:
    videos = replace(job, batch=job.batch // CLIPS)
    load = partial(_clips, read, job.files, video.SIZE if job.checking else SIZE)
    for batch in indexed.batches(load, len(job.files), videos):
        yield {name: values.flatten(0, 1) for name, values in batch.items()}


def _peer(name: str, module: str, read: Read, tolerance: float | None = None) -> Contender:
    modules = ("torch", module)
    return Contender(name, partial(_batches, read), modules, modules, tolerance=tolerance)


WORKLOAD = replace(
    video.WORKLOAD,
    name="clips",
    batch=2 * CLIPS,
    required=1.2,
    expected=expected,
    dataset=dataset,
    peers=(
        _peer(video.PYAV, "av", with_pyav),
        _peer("decord", "decord", with_decord, video.OTHER_SCALER),
        _peer("TorchCodec", "torchcodec", with_torchcodec, video.OTHER_SCALER),
    ),
    is_recipe=True,
    unit="Clips",
    unbatched_peer="",
    cold_peer="",
    check_records=4,
)
