"""Loads clips."""

from __future__ import annotations

import errno
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager

import av
import numpy as np

from tfbridge.columns.kinds import Columns, Unequal
from tfbridge.columns.memory import Array, Memory
from tfbridge.errors import CorruptDataError, RowError, SchemaError, UnsupportedError
from tfbridge.features import Image, Int, Raw
from tfbridge.order.random import record_words
from tfbridge.order.refs import Integers, Refs
from tfbridge.ragged import Ragged
from tfbridge.sources.labelled import Labels
from tfbridge.sources.stored import StoredSource
from tfbridge.sources.video.clips import Sampling, Stretch
from tfbridge.sources.video.decoder import Decoder
from tfbridge.sources.video.faults import CONVERT, EXPORT, BadVideoError, UnsupportedVideoError
from tfbridge.sources.video.pixels import delivered
from tfbridge.sources.video.relay import Relay
from tfbridge.sources.video.segments import Segments
from tfbridge.sources.video.table import FrameTable, frame_table
from tfbridge.storage.files import DataFile, StorageOptions, Versions
from tfbridge.vision.arguments import Size

_SYSTEM_ERRORS = (errno.EACCES, errno.EIO, errno.EMFILE, errno.ENOENT, errno.ENOMEM, errno.ESTALE)
_FETCHED_WHOLE_BYTES = 32 << 20  # a larger remote video is read in ranges
_RANDOM_STREAM = 2**63  # apart from every stage's


class _Clips:
    """A batch's pixels. They go straight into one array while the clips are of one size."""

    def __init__(self, rows: int, frames: int, memory: Memory) -> None:
        self._shape, self._memory = (rows, frames), memory
        self._together: Array | None = None
        self._apart: dict[int, Array] = {}

    def put(self, row: int, place: int, pixels: Array) -> None:
        if self._together is None:
            self._together = self._memory.empty((*self._shape, *pixels.shape), np.uint8)
        if pixels.shape != self._together.shape[2:] and row not in self._apart:
            self._apart[row] = np.empty((self._shape[1], *pixels.shape), np.uint8)
        self._apart.get(row, self._together[row])[place] = pixels

    def column(self) -> Array | Unequal:
        assert self._together is not None
        if not self._apart:
            return self._together
        return Unequal(self._apart.get(row, clip) for row, clip in enumerate(self._together))


class VideoSource(StoredSource):
    def __init__(
        self,
        files: tuple[str, ...],
        options: StorageOptions,
        sampling: Sampling,
        size: Size | None,
        labels: Labels,
        segments: Segments | None,
        sound_rate: int | None,
    ) -> None:
        super().__init__(files, options)
        self._sampling, self._size, self._labels = sampling, size, labels
        self._segments, self._sound_rate = segments, sound_rate
        self.random = sampling.mode == "random"
        self.class_names = labels.class_names
        frames = (sampling.frames,)
        self.features = {
            "video": Raw("uint8", (*frames, *size, 3))
            if isinstance(size, tuple)
            else Image(3, shape=frames),
            "frame_indices": Int(frames),
            "timestamps": Raw("float64", frames),
            **labels.features,
        }
        if isinstance(sampling.mode, int):
            self.features["clip_index"], self.overlaps = Int(), sampling.mode > 1
        self.whole = "index"
        if segments:
            self.features["video_index"] = Int()
            if segments.overlap():
                self.overlaps, self.whole = True, "video_index"
        if sound_rate:
            samples = sampling.fps and round(sampling.frames / sampling.fps * sound_rate)
            self.features["audio"] = Raw("float32", (None if samples is None else int(samples), 1))

    def open(self) -> None:
        self._relay, self._versions = Relay(), Versions()

    def close(self) -> None:
        self._relay.close()

    def known_counts(self) -> Integers | None:
        clips = self._sampling.clips
        return None if clips is None else np.full(len(self.files), clips)

    def count(self, file: int) -> int:
        if self._sampling.clips:
            return self._sampling.clips
        try:
            with self._reading(file, row=0) as data:
                return self._sampling.consecutive_clips(self._stretch(file, frame_table(data), 0))
        except RowError as error:
            raise error.kind.at(self.file(file).name, error.problem, record=0) from None

    def load(self, refs: Refs, memory: Memory) -> Columns:
        sampling = self._sampling
        draws = record_words(sampling.seed, _RANDOM_STREAM, refs, 1)[:, 0] / 2**32
        indices = memory.empty((len(refs), sampling.frames), np.int64)
        seconds = memory.empty(indices.shape, np.float64)
        clips, sounds = _Clips(len(refs), sampling.frames, memory), dict[int, Array]()
        for file in dict.fromkeys(refs.file.tolist()):
            rows = np.flatnonzero(refs.file == file).tolist()
            with self._reading(file, rows[0]) as data:
                table = frame_table(data)
                stretch = self._stretch(file, table, rows[0])
                if excess := sampling.excess(delivered(table.size, self._size)):
                    raise RowError(SchemaError, rows[0], excess, "video")
                if sampling.short == "raise" and not sampling.starts(stretch):
                    what = "segment" if self._segments else "video"
                    problem = f'the {what} {sampling.shortfall(stretch)}; short="loop" fills it'
                    raise RowError(SchemaError, rows[0], problem, "video")
                for row in rows:
                    chosen = sampling.indices(stretch, int(refs.record[row]), draws[row])
                    indices[row] = stretch.first + chosen
                    if self._sound_rate:
                        sounds[row] = self._sound(data, table, stretch, chosen, row)
                seconds[rows] = table.seconds(indices[rows])
                self._decode(file, data, table, {row: indices[row].tolist() for row in rows}, clips)
        columns: Columns = {
            "video": clips.column(),
            "frame_indices": indices,
            "timestamps": seconds,
        }
        if self._sound_rate:
            each = [sounds[row][:, None] for row in range(len(refs))]
            if sampling.fps:
                columns["audio"] = np.stack(each)
            else:
                columns["audio"] = Ragged(np.concatenate(each), np.cumsum([0, *map(len, each)]))
        return columns | self._listed(refs)

    def _listed(self, refs: Refs) -> Columns:
        """The fields that need no file."""
        numbered = {"clip_index": refs.record.copy()} if "clip_index" in self.features else {}
        if self._segments:
            numbered["video_index"] = self._segments.places[refs.file]
        return self._labels.columns(refs) | numbered

    def _stretch(self, file: int, table: FrameTable, row: int) -> Stretch:
        whole = Stretch(0, table.edges)
        if self._segments is None:
            return whole
        start, end = self._segments.times[file].tolist()
        if start >= whole.seconds:
            problem = (
                f"segment {file} starts at {start:g} s, and the video ends at {whole.seconds:g}; "
                'give its times in seconds, or pass on_error="skip"'
            )
            raise RowError(SchemaError, row, problem, "video")
        return whole.between(start, end)

    def _sound(
        self, data: DataFile, table: FrameTable, stretch: Stretch, chosen: Integers, row: int
    ) -> Array:
        """None of it is from past the stretch's end, where a looped clip's starts again."""
        from tfbridge.sources.video.sound import sound_between

        sampling, rate = self._sampling, self._sound_rate
        assert rate
        if (np.diff(table.frames[:, 1]) < 0).any():
            raise UnsupportedVideoError(
                f"its clock starts again, so its sound cannot be placed; {CONVERT}"
            )
        start, seconds = sampling.heard(stretch, chosen)
        samples = round(seconds * rate)
        at_hand = min(samples, round((stretch.edges[-1] - start) * rate))
        sound = sound_between(
            data, float(table.seconds(stretch.first + chosen[:1])[0]), at_hand, rate
        )
        if sound is None:
            problem = 'the video has no sound; leave out audio=, or pass on_error="skip"'
            raise RowError(SchemaError, row, problem, "audio")
        if sampling.short == "loop" and not sampling.starts(stretch):
            return np.resize(sound, samples)
        return np.pad(sound, (0, samples - at_hand))

    def load_fields(self, refs: Refs, fields: Collection[str], memory: Memory) -> Columns:
        listed = self._listed(refs)
        return listed if listed.keys() >= {*fields} else self.load(refs, memory)

    def is_drawn(self, field: str) -> bool:
        return self.random and field not in (*self._labels.features, "video_index", "key")

    def signature(self) -> object:
        return (
            super().signature(),
            self._labels.signature(),
            self._sampling,
            self._size,
            self._sound_rate,
        )

    def records_name(self, file: int) -> object:
        name = super().records_name(file)
        return (name, *self._segments.times[file].tolist()) if self._segments else name

    @property
    def caches_facts(self) -> bool:
        return False  # labels are at hand, and a file has few records

    def describe(self) -> str:
        sampling = self._sampling
        pace = f"{sampling.fps} fps" if sampling.fps else sampling.step
        parts = f", {self._segments.signature()}" if self._segments else ""
        return f"video({sampling.frames}, {pace}, {sampling.mode}, {sampling.seed}{parts})"

    @contextmanager
    def _reading(self, file: int, row: int) -> Iterator[DataFile]:
        """A table must not be used on another version of its file, nor a count of clips."""
        one_clip = self._sampling.mode != "all"
        data = self.file(file).pinned(_FETCHED_WHOLE_BYTES * one_clip)
        stamp = data.stamp() if one_clip else self._versions.held(data, data.stamp())
        with data.unchanged(stamp), _blaming(row):
            yield data

    def _decode(
        self,
        file: int,
        data: DataFile,
        table: FrameTable,
        rows: dict[int, list[int]],
        clips: _Clips,
    ) -> None:
        places: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for row, indices in rows.items():
            for place, index in enumerate(indices):
                places[index].append((row, place))
        wanted = sorted(places)
        with self._decoder(file, data, table, wanted) as decoder:
            for index in wanted:
                try:
                    pixels = decoder.read(index)
                except Exception:
                    with _blaming(places[index][0][0]):  # too slow to enter for every frame
                        raise
                for row, place in places[index]:
                    clips.put(row, place, pixels)

    def _decoder(
        self, file: int, data: DataFile, table: FrameTable, wanted: list[int]
    ) -> AbstractContextManager[Decoder]:
        sampling = self._sampling
        is_regular = sampling.fps is None and not self._segments and len(table) >= sampling.span
        if sampling.mode != "all" or not is_regular:
            return closing(Decoder(data, table, frozenset(wanted), self._size))
        key = table.key_before(wanted[0])
        return self._relay.decoder(
            file,
            0 if key is None else int(key[1]),
            wanted[0],
            wanted[-1],
            lambda: Decoder(data, table, range(0, len(table), sampling.step), self._size),
            keep=wanted[-1] + sampling.step + sampling.span <= len(table),
        )


@contextmanager
def _blaming(row: int) -> Iterator[None]:
    try:
        yield
    except (UnsupportedVideoError, av.PatchWelcomeError, av.error.NotImplementedError) as error:
        lack = f"its codec uses a feature that FFmpeg lacks; {EXPORT}"
        reason: object = lack if isinstance(error, av.FFmpegError) else error
        problem = f'the video is not supported: {reason}, or pass on_error="skip"'
        raise RowError(UnsupportedError, row, problem, "video") from None
    except (BadVideoError, av.FFmpegError) as error:
        # FFmpeg also uses EPERM and EINVAL for bad data.
        if getattr(error, "errno", None) in _SYSTEM_ERRORS:
            raise
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        problem = f'the video cannot be read: {reason}; replace it, or pass on_error="skip"'
        raise RowError(CorruptDataError, row, problem, "video") from None
