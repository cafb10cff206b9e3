"""A video's frame table: which packet holds frame i, and where decoding can start."""

from __future__ import annotations

import errno
from array import array
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from tfbridge.forks import cached_property
from tfbridge.order.refs import Integers
from tfbridge.sources.video.carried import CarriedState
from tfbridge.sources.video.container import demuxer_of, open_video, packets_of, straight_frames
from tfbridge.sources.video.ending import is_cut_short
from tfbridge.sources.video.faults import BadVideoError, UnsupportedVideoError
from tfbridge.sources.video.headers import declared_frames
from tfbridge.sources.video.pixels import checksum, orientation_of
from tfbridge.storage import cache
from tfbridge.storage.files import DataFile

MAX_FRAMES = 10_000_000

_RULES = 3  # raise this when a file that had a table may get another, or none
_NO_TIME = -(2**63)
_ONE_FRAME_A_PACKET = ("h264", "hevc", "av1", "vp8", "vp9", "mjpeg", "prores", "ffv1")
_STORE_EVERY_TIME = ("mov", "matroska", "mpegts", "flv")
_TIME, _DECODING_TIME, _PLACE, _BYTES, _KEY, _SHOWN, _MARKED, _ORIENTED = range(8)  # of a packet


@dataclass(frozen=True)
class FrameTable:
    """Packets are numbered in the file's order, and frames in the order they are shown."""

    time_base: Fraction
    size: tuple[int, int]  # as stored, before any rotation
    needs_probe: bool
    frames: Integers  # for each: its packet, its time
    keys: Integers  # for each key frame: its packet, frame, place in the file, time and bytes
    # For each frame: its checksum, its orientation. None if the video was listed without decoding.
    seen: Integers | None

    def __len__(self) -> int:
        return len(self.frames)

    def seconds(self, indices: Integers) -> NDArray[np.float64]:
        ticks: NDArray[np.float64] = self.frames[indices, 1].astype(np.float64)
        return ticks * self.time_base.numerator / self.time_base.denominator

    @cached_property
    def edges(self) -> NDArray[np.float64]:
        """Seconds from the first frame to each, and to the end. Joined parts follow on."""
        gaps = np.diff(self.seconds(np.arange(len(self))))
        usual = np.median(gaps[gaps > 0]) if (gaps > 0).any() else 1 / 25
        return np.concatenate([[0], np.where(gaps < 0, usual, gaps), [usual]]).cumsum()

    @cached_property
    def frame_in(self) -> Integers | None:
        """Each packet's frame, or -1. None if packets do not tell frames apart."""
        packets = self.frames[:, 0]
        found = np.full(max(packets.max(), 0) + 1, -1)
        found[packets] = np.arange(len(packets))
        return found if packets.min() >= 0 and (found >= 0).sum() == len(packets) else None

    def key_before(self, frame: int) -> Integers | None:
        """The last key frame from which a frame can be decoded; None for the file's start."""
        usable = np.flatnonzero((self.keys[:, 1] <= frame) & (self.keys[:, 0] > 0))
        return self.keys[usable[-1]] if len(usable) and self.frame_in is not None else None


def frame_table(file: DataFile) -> FrameTable:
    version = tuple(file.stamp()), av.__version__, _RULES
    cached = cache.Entry("video table", file.location, version)
    numbers = cached.built(lambda: _built_despite_false_alarms(file))
    numerator, denominator, height, width, needs_probe, count, decoded = numbers[:7].tolist()
    frames, seen, keys = np.split(numbers[7:], [2 * count, 2 * (count + decoded)])
    return FrameTable(
        Fraction(numerator, denominator),
        (height, width),
        bool(needs_probe),
        frames.reshape(-1, 2),
        keys.reshape(-1, 5),
        seen.reshape(-1, 2) if decoded else None,
    )


def _built_despite_false_alarms(file: DataFile) -> Integers:
    """FFmpeg reports some damage as an I/O error. It is damage if it recurs in a readable file."""
    for last_try in (False, True):
        try:
            return _built(file)
        except av.FFmpegError as error:
            if error.errno != errno.EIO:
                raise
        if last_try or file.remote:  # a remote file's own errors do not come as FFmpeg's
            break
        with file.open() as stream:
            while stream.read(1 << 20):
                pass
    raise BadVideoError("it is damaged or cut short")


def _built(file: DataFile) -> Integers:
    demuxer = demuxer_of(file)
    if is_cut_short(file, demuxer):
        raise BadVideoError("it is cut short")
    size_in_bytes, declared = file.stamp().size, declared_frames(file, demuxer)
    if declared > size_in_bytes:
        raise BadVideoError(f"it is cut short: {size_in_bytes:,} bytes for {declared:,} frames")
    if declared > MAX_FRAMES:
        raise _too_long()
    container, stream = open_video(file)
    with container:
        codec = stream.codec_context
        name, state = codec.codec.canonical_name, CarriedState(codec)
        packets = _packets(container, stream, state)
        if demuxer == "mov" and len(packets) < sum(e.size > 0 for e in stream.index_entries):
            raise BadVideoError("it is cut short")
        if demuxer == "yuv4mpegpipe" and packets[-1:, [_PLACE, _BYTES]].sum() < size_in_bytes:
            raise BadVideoError("it is cut short")
        parts = _parts(packets)
        simple = name in _ONE_FRAME_A_PACKET and demuxer in _STORE_EVERY_TIME
        interlaced = getattr(codec, "field_order", 0) > 1
        joined = _has_marked_joins(packets) or parts.any()
        listable = simple and not (interlaced or joined or state.crosses_key_frames)
        shown = _listed(packets, codec.has_b_frames) if listable else None
        size = codec.height, codec.width
        # These codecs describe themselves in the header, and a lone stream needs no choosing.
        described = name in ("h264", "hevc") and demuxer in ("mov", "matroska")
        needs_probe = shown is None or not described or len(container.streams.video) > 1
        time_base, rate = stream.time_base or Fraction(1), stream.guessed_rate or Fraction(25)
    seen = np.empty((0, 2), np.int64)
    if shown is None:
        shown, seen, size = _decoded(file, packets[:, _ORIENTED])
    times = packets[shown, _TIME]
    times = times[np.lexsort((times, parts[shown]))]
    if times.min() == _NO_TIME or shown.min() < 0:
        time_base, times = 1 / rate, np.arange(len(shown))
    key_frames = np.flatnonzero(packets[shown, _KEY] * (shown >= 0))
    key = packets[shown[key_frames]].T
    seek_times = np.where(key[_TIME] == _NO_TIME, key[_DECODING_TIME], key[_TIME])
    keys = np.stack([shown[key_frames], key_frames, key[_PLACE], seek_times, key[_BYTES]], axis=1)
    header = [time_base.numerator, time_base.denominator, *size, needs_probe, len(shown), len(seen)]
    frames = np.stack([shown, times], axis=1)
    return np.concatenate([header, frames.ravel(), seen.ravel(), keys.ravel()])


def _packets(container: Any, stream: Any, state: CarriedState) -> Integers:
    codec, rows = stream.codec_context.codec.canonical_name, array("q")
    for number, one in enumerate(packets_of(container, stream)):
        if number == MAX_FRAMES:
            raise _too_long()
        if one.is_keyframe and one.has_sidedata("encryption_info"):
            raise UnsupportedVideoError("it is encrypted; use a decrypted copy")
        rows.extend((_time(one.pts), _time(one.dts), one.pos or 0, one.size, one.is_keyframe))
        rows.extend((_is_shown(codec, one), one.is_corrupt, state.see(one)))
    return np.array(rows, np.int64).reshape(-1, 8)


def _too_long() -> UnsupportedVideoError:
    return UnsupportedVideoError(
        f"it has over {MAX_FRAMES:,} frames, which is the limit; split it with "
        "`ffmpeg -i IN -c copy -f segment -segment_time 3600 OUT%d.mkv`"
    )


def _parts(packets: Integers) -> Integers:
    """For each packet, how often the clock has started again, as it does in joined files."""
    times = packets[:, _TIME]
    restarts = np.zeros(len(packets), np.int64)
    restarts[1:] = packets[1:, _KEY] * (times[1:] < times[:-1]) * (times[1:] != _NO_TIME)
    return restarts.cumsum()


def _has_marked_joins(packets: Integers) -> bool:
    """A transport stream's counter jumps where data was lost, and just before a joined part."""
    marked = np.flatnonzero(packets[:, _MARKED]).tolist()
    if not all(packets[at + 1 : at + 3, _KEY].any() for at in marked):
        raise BadVideoError("it is damaged or cut short")
    return bool(marked)


def _time(value: int | None) -> int:
    return _NO_TIME if value is None else value


def _is_shown(codec: str, packet: Any) -> bool:
    """Edit lists discard some packets, and VP8 and VP9 have frames only for reference."""
    if packet.is_discard or codec not in ("vp8", "vp9"):
        return not packet.is_discard
    data = memoryview(packet)
    if codec == "vp8":
        return bool(data[0] & 0x10)
    superframe, last_profile = data[-1] & 0xE0 == 0xC0, data[0] & 0x30 == 0x30
    return superframe or bool(data[0] << last_profile & 0x0A)


def _listed(packets: Integers, reordered: bool) -> Integers | None:
    """Each frame's packet, by the packets' times; None if those cannot be relied on."""
    shown = np.flatnonzero(packets[:, _SHOWN])
    times = packets[shown, _TIME]
    if not len(shown) or not packets[0, _KEY] or packets[0, _TIME] == _NO_TIME:
        return None
    # Frames before the first key frame are dropped, and some muxers stamp packets in file order.
    if times.min() < packets[0, _TIME] or (reordered and (np.diff(times) > 0).all()):
        return None
    return shown[np.argsort(times)] if len(np.unique(times)) == len(times) else None


def _decoded(file: DataFile, oriented: Integers) -> tuple[Integers, Integers, tuple[int, int]]:
    """By decoding them all: each frame's packet, its checksum and orientation, and their size."""
    container, stream = open_video(file)
    rows, size, orientation = array("q"), None, 0
    with container:
        for number, frame in enumerate(straight_frames(container, stream)):
            if number == MAX_FRAMES:
                raise _too_long()
            packet = frame.pts if frame.pts is not None and 0 <= frame.pts < len(oriented) else -1
            if size is None or oriented[packet]:
                orientation = orientation_of(frame)
            size = size or (frame.height, frame.width)
            rows.extend((packet, checksum(frame), orientation))
    if size is None:
        raise BadVideoError("it has no frames")
    found = np.array(rows, np.int64).reshape(-1, 3)
    return found[:, 0], found[:, 1:], size
