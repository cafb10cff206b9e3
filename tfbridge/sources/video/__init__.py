"""Video files. PyAV is imported only when a dataset is made."""

from __future__ import annotations

from collections.abc import Sequence

from tfbridge.errors import extra, one_of, whole_number
from tfbridge.sources.labelled import LabelledDataset, LabelsLike, labelled_files
from tfbridge.sources.media_files import VIDEO_FILES
from tfbridge.sources.video.clips import MAX_CLIP_FRAMES, MAX_STEP, Sampling
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import Files
from tfbridge.vision.geometry import checked_size

_MAX_SIDE = 16_384

is_video_file = VIDEO_FILES


class VideoDataset(LabelledDataset):
    """Clips from video files: mp4, mov, mkv, webm, avi, mpg, ts, flv, wmv, raw H.264 and more.

    Examples have `video` (uint8 [T, H, W, 3], upright), `frame_indices` (counted as a straight
    decode counts them), `timestamps` (seconds) and `index` (the file's place in `files`).

    Args:
        files: a path, glob, directory or a list of these.
        frames: frames in a clip.
        frame_step: 2 takes every second frame, and so on.
        clips: one for each video, from a `"random"` start, from the `"center"`, or spread
            `"uniform"`ly from its first frame to its last; or `"all"` the consecutive ones.
        size: (height, width) to scale to, during colour conversion.
        labels: adds `label`. One for each file, or `"folder"` to number the class folders.
        classes: every class's name, in the order of their numbers.
        short: for a video shorter than a clip, `"loop"`, `"repeat_last"` or `"raise"`.
        seed: for random starts, which also differ in each epoch.
        on_error: `"skip"` logs a damaged video and reads on.
        max_errors: how many different faults one reader may skip in a pass.
        with_key: add `key`, spelled `path:clip`.
        storage_options: for fsspec, such as credentials or an endpoint.
    """

    def __init__(
        self,
        files: Files,
        *,
        frames: int = 16,
        frame_step: int = 1,
        clips: str = "random",
        size: tuple[int, int] | None = None,
        labels: LabelsLike = None,
        classes: Sequence[str] | None = None,
        short: str = "loop",
        seed: int = 0,
        on_error: str = "raise",
        max_errors: int = 100,
        with_key: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        with extra("av", "video"):
            from tfbridge.sources.video.source import VideoSource

        one_of("clips", clips, ("random", "center", "uniform", "all"))
        one_of("short", short, ("loop", "repeat_last", "raise"))
        frames, step = whole_number("frames", frames, 1), whole_number("frame_step", frame_step, 1)
        if clips == "uniform" and step != 1:
            raise ValueError('clips="uniform" spaces the frames itself, so it takes no frame_step')
        sampling = Sampling(frames, step, clips, short, whole_number("seed", seed, None))
        size = None if size is None else checked_size(size)
        _check_limits(sampling, size)
        paths, self._labels = labelled_files(
            files, storage_options, wanted=VIDEO_FILES, labels=labels, classes=classes
        )
        source = VideoSource(paths, storage_options, sampling, size, self._labels)
        if source.remote and clips == "all":  # or every reader would fetch every video
            source.by = "files"
        super().__init__(source, on_error=on_error, max_errors=max_errors, with_key=with_key)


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
