"""Video files. PyAV is imported only when a dataset is made."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

from tfbridge.errors import extra, one_of, whole_number
from tfbridge.features import SOUND_RATES
from tfbridge.order.refs import Integers
from tfbridge.sources.labelled import LabelledDataset, LabelsLike, labelled_files
from tfbridge.sources.media_files import VIDEO_FILES
from tfbridge.sources.video.clips import MAX_CLIP_FRAMES, MAX_CLIPS, MAX_STEP, Sampling
from tfbridge.sources.video.segments import Segments
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import Files
from tfbridge.vision.arguments import Size, real, side_or_size

_MAX_SIDE = 16_384

is_video_file = VIDEO_FILES


class VideoDataset(LabelledDataset):
    """Clips from video files: mp4, mov, mkv, webm, avi, mpg, ts, flv, wmv, raw H.264 and more.

    Examples have `video` (uint8 [T, H, W, 3], upright), `frame_indices` (counted as a straight
    decode counts them), `timestamps` (seconds) and `index` (the file's place in `files`).

    ```python
    clips = tb.VideoDataset("videos/train", frames=8, fps=8, size=128, labels="folder")
    ```

    Args:
        files: a path, glob, directory or a list of these.
        frames: frames in a clip.
        frame_step: 2 takes every second frame, and so on.
        fps: in place of `frame_step`, take the frame that is showing so many times a second.
        clips: one for each video, from a `"random"` start, from the `"center"`, or spread
            `"uniform"`ly from its first frame to its last; or `"all"` the consecutive ones. A
            number gives so many, evenly spaced, and adds `clip_index`.
        segments: (file, start, end) in seconds. Each takes the place of a video, in `files` too,
            and `video_index` numbers the videos.
        size: (height, width) or the shorter side to scale to, during colour conversion.
        audio: adds `audio`, the clip's sound as float32 [samples, 1] at this rate.
        labels: adds `label`. One for each file or segment,
            or `"folder"` to number the class folders.
        classes: every class's name, in the order of their numbers.
        short: for a video shorter than a clip, `"loop"`, `"repeat_last"` or `"raise"`.
        seed: for random starts, which also differ in each epoch.
        on_error: `"skip"` logs a damaged video and reads on.
        max_errors: how many different faults one reader may skip in a pass.
        with_key: add `key`, spelled `path:clip`.
        with_index: the name of a field for the clip's position in the stored order.
        storage_options: for fsspec, such as credentials or an endpoint.
    """

    def __init__(
        self,
        files: Files,
        *,
        frames: int = 16,
        frame_step: int = 1,
        fps: float | None = None,
        clips: str | int = "random",
        segments: Iterable[Sequence[Any]] | None = None,
        size: Size | None = None,
        audio: int | None = None,
        labels: LabelsLike = None,
        classes: Sequence[str] | None = None,
        short: str = "loop",
        seed: int = 0,
        on_error: str = "raise",
        max_errors: int = 100,
        with_key: bool | str = False,
        with_index: bool | str = False,
        storage_options: StorageOptions = None,
    ) -> None:
        with extra("av", "video"):
            from tfbridge.sources.video.source import VideoSource

        if isinstance(clips, str):
            one_of("clips", clips, ("random", "center", "uniform", "all"))
        else:
            clips = whole_number("clips", clips, 1, MAX_CLIPS)
        if audio is not None:
            audio = whole_number("audio, a rate in Hz,", audio, *SOUND_RATES)
            with extra("soxr", "video"):
                import_module("soxr")
        one_of("short", short, ("loop", "repeat_last", "raise"))
        frames, step = whole_number("frames", frames, 1), whole_number("frame_step", frame_step, 1)
        fps = None if fps is None else real("fps", fps, 1e-6, 1e6)
        if clips == "uniform" and (step != 1 or fps):
            raise ValueError(
                'clips="uniform" spaces the frames itself, so it takes no frame_step or fps'
            )
        if fps and step != 1:
            raise ValueError("fps and frame_step both space the frames; give one")
        sampling = Sampling(frames, step, clips, short, whole_number("seed", seed, None), fps)
        size = None if size is None else side_or_size(size)
        _check_limits(sampling, (size, size) if isinstance(size, int) else size)
        parts: Segments | None = None
        listed = () if segments is None else segments

        def chosen(paths: Sequence[str]) -> Integers:
            nonlocal parts
            parts = Segments(listed, paths)
            return parts.places

        paths, self._labels = labelled_files(
            files,
            storage_options,
            wanted=VIDEO_FILES,
            labels=labels,
            classes=classes,
            choose=None if segments is None else chosen,
        )
        source = VideoSource(paths, storage_options, sampling, size, self._labels, parts, audio)
        source.has_index = clips in ("random", "center", "uniform", 1)
        if source.remote and clips == "all":  # or every reader would fetch every video
            source.by = "files"
        super().__init__(
            source,
            on_error=on_error,
            max_errors=max_errors,
            with_key=with_key,
            with_index=with_index,
        )


def _check_limits(sampling: Sampling, size: tuple[int, int] | None) -> None:
    for name, value, limit in (
        ("frames", sampling.frames, MAX_CLIP_FRAMES),
        ("frame_step", sampling.step, MAX_STEP),
        ("each side of size", max(size or (0,)), _MAX_SIDE),
    ):
        if value > limit:
            raise ValueError(f"{name} must be at most {limit:,}, not {value:,}")
    if size and (excess := sampling.excess(size)):
        raise ValueError(excess)
