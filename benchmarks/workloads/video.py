"""H.264 videos of 340x256: 16 frames, every second one from a random start, scaled to 128x171.

Peers, SPDL aside, run under a DataLoader with a persistent worker per core and one decoder thread
each. They open the file for each clip, as they must when there are more videos than can stay open.
"""

import random
import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import indexed, spdl_package
from benchmarks.spec import Batch, Columns, Contender, Job, Workload
from benchmarks.workloads._pictures import pan, texture

VIDEOS = 256
# Encoding is slow, so the others are copies, which cost a reader just as much.
DISTINCT = 16
LENGTH, STORED_SIZE, KEY_INTERVAL, RATE = 150, (256, 340), 50, 30
FRAMES, STEP, SIZE = 16, 2, (128, 171)
SCALING = {"height": SIZE[0], "width": SIZE[1], "format": "rgb24", "interpolation": "BILINEAR"}
PYAV = "PyAV"
# Other scalers are about one level away on average, but up to 45 at the patches' sharp edges.
# A clip that starts one frame late is more than 80 away.
OTHER_SCALER = 56

# Gives the frames to take from a video of this length.
Choose = Callable[[int], range]
# Gives a file's clip, [T, H, W, 3], and the frames that were chosen.
Read = Callable[[str, Choose], tuple[Any, range]]


def write(folder: Path, count: int) -> None:
    paths = [folder / f"{number:05}.mp4" for number in range(count)]
    for number, path in enumerate(paths):
        if number < DISTINCT:
            _encode(path, _film(np.random.default_rng(number)))
        else:
            shutil.copyfile(paths[number % DISTINCT], path)


def _film(rng: np.random.Generator) -> np.ndarray:
    """A panning background behind patches that move on their own."""
    height, width = STORED_SIZE
    frames = pan(rng, texture(rng, height + 128, width + 128), LENGTH, height, width)
    for _ in range(4):
        patch = pan(rng, texture(rng, 160, 160), LENGTH, 80, 80)
        path = np.linspace(*rng.integers((height - 80, width - 80), size=(2, 2)), LENGTH, dtype=int)
        for frame, pixels, (top, left) in zip(frames, patch, path, strict=True):
            frame[top : top + 80, left : left + 80] = pixels
    return frames


def _encode(path: Path, frames: np.ndarray) -> None:
    import av

    with av.open(path, "w") as container:
        options = {"g": str(KEY_INTERVAL), "sc_threshold": "0"}
        stream = container.add_stream("libx264", rate=RATE, options=options)
        stream.height, stream.width = STORED_SIZE
        # x264's own default. PyAV's would cut each frame into slices.
        stream.thread_type = "FRAME"
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def choose_frames(central: bool, length: int) -> range:
    span = (FRAMES - 1) * STEP + 1
    start = (length - span) // 2 if central else random.randint(0, length - span)
    return range(start, start + span, STEP)


def expected(files: list[str]) -> Columns:
    """Decodes from the first frame, so that it owes nothing to anyone's seeking."""
    import av

    wanted = choose_frames(True, LENGTH)
    clips = []
    for file in files:
        with av.open(file) as container:
            frames = list(container.decode(video=0))
            clips.append([frames[number].to_ndarray(**SCALING) for number in wanted])
    return {
        "video": np.array(clips),
        "frame_indices": np.tile(wanted, (len(files), 1)),
        "index": np.arange(len(files)),
    }


def dataset(job: Job) -> Any:
    import tfbridge as tb

    clips = "center" if job.checking else "random"
    return tb.VideoDataset(job.files, frames=FRAMES, frame_step=STEP, clips=clips, size=SIZE)


def with_pyav(file: str, choose: Choose) -> tuple[Any, range]:
    import av

    clip = np.empty((FRAMES, *SIZE, 3), np.uint8)
    # A frame's own reformatter would set up the scaler again for each frame.
    scaler = av.video.reformatter.VideoReformatter()
    with av.open(file) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        wanted = choose(stream.frames)
        ticks = round(1 / (stream.average_rate * stream.time_base))
        slots = {stream.start_time + number * ticks: slot for slot, number in enumerate(wanted)}
        # Lands on the key frame at or before it.
        container.seek(min(slots), stream=stream)
        for frame in container.decode(stream):
            if frame.pts in slots:
                clip[slots.pop(frame.pts)] = scaler.reformat(
                    frame, **SCALING, threads=1
                ).to_ndarray()
                if not slots:
                    return clip, wanted
    raise ValueError(f"{file} lacks {len(slots)} of the frames {wanted}")


def with_decord(file: str, choose: Choose) -> tuple[Any, range]:
    import decord

    reader = decord.VideoReader(file, height=SIZE[0], width=SIZE[1], num_threads=1)
    wanted = choose(len(reader))
    # The bridge hands the frames over without a copy.
    with decord.bridge.use_torch():
        return reader.get_batch(list(wanted)), wanted


def with_torchcodec(in_decoder: bool, file: str, choose: Choose) -> tuple[Any, range]:
    from torch.nn.functional import interpolate
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    # The approximate mode skips a scan of the file, and is exact at a constant frame rate.
    decoder = VideoDecoder(
        file,
        num_ffmpeg_threads=1,
        seek_mode="approximate",
        transforms=[Resize(SIZE)] if in_decoder else None,
    )
    wanted = choose(len(decoder))
    clip = decoder.get_frames_in_range(wanted.start, wanted.stop, wanted.step).data
    if not in_decoder:
        clip = interpolate(clip, SIZE, mode="bilinear", antialias=True)
    # The memory is already channels-last.
    return clip.permute(0, 2, 3, 1), wanted


def with_spdl(job: Job, index: int) -> dict[str, Any]:
    import spdl.io

    packets = spdl.io.demux_video(job.files[index])
    wanted = choose_frames(job.checking, len(packets))
    scaling = f"scale=w={SIZE[1]}:h={SIZE[0]}:flags=bilinear,format=pix_fmts=rgb24"
    frames = spdl.io.sample_decode_video(packets, list(wanted), filter_desc=scaling)
    clip = spdl.io.to_numpy(spdl.io.convert_frames(frames))
    return {"video": clip, "frame_indices": np.array(wanted), "index": index}


def _indices(job: Job) -> Iterable[int]:
    return indexed.order(len(job.files), job.seed)


def _batches(read: Read, job: Job) -> Iterable[Batch]:
    def load(index: int) -> dict[str, Any]:
        clip, wanted = read(job.files[index], partial(choose_frames, job.checking))
        return {"video": clip, "frame_indices": np.array(wanted), "index": index}

    return indexed.batches(load, len(job.files), job)


def _peer(
    name: str, module: str, read: Read, variant: str = "", tolerance: float | None = None
) -> Contender:
    modules = ("torch", module)
    return Contender(name, partial(_batches, read), modules, modules, variant, tolerance=tolerance)


WORKLOAD = Workload(
    name="video",
    records=VIDEOS,
    batch=8,
    buffer=VIDEOS,
    required=1.05,
    write=write,
    pattern="*.mp4",
    expected=expected,
    dataset=dataset,
    peers=(
        _peer(PYAV, "av", with_pyav),
        # decord brings its own FFmpeg and gives no choice of scaler.
        _peer("decord", "decord", with_decord, tolerance=OTHER_SCALER),
        # SPDL scales with the system's FFmpeg, whose version differs.
        spdl_package.contender(_indices, with_spdl, OTHER_SCALER),
        # TorchCodec converts to RGB before it scales, so chroma is resampled twice.
        *(
            _peer(
                "TorchCodec", "torchcodec", partial(with_torchcodec, inside), variant, OTHER_SCALER
            )
            for variant, inside in (("decoder transform", True), ("torch resize", False))
        ),
    ),
    unbatched_peer=PYAV,
    cold_peer=PYAV,
    check_records=8,
)
