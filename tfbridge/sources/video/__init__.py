"""Video files. PyAV is imported only when a dataset is made."""

from __future__ import annotations

from dataclasses import replace

from tfbridge.errors import extra, one_of, whole_number
from tfbridge.sources.labelled import LabelledDataset, Labels, LabelsLike, with_suffixes
from tfbridge.sources.video.clips import Sampling
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import Files, resolve
from tfbridge.vision.geometry import checked_size

is_video_file = with_suffixes(".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm")


class VideoDataset(LabelledDataset):
    """Clips from avi, mp4, mov, mkv and webm files.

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
        paths = resolve(files, storage_options, wanted=is_video_file)
        self._labels = Labels(labels, paths, files)
        source = VideoSource(
            paths,
            storage_options,
            sampling,
            None if size is None else checked_size(size),
            self._labels,
        )
        super().__init__(source, on_error=on_error, max_errors=max_errors, with_key=with_key)
        if source.remote and clips == "all":  # or every reader would fetch every video
            self._plan = replace(self._plan, by="files")
