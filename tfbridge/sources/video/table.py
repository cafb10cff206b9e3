"""A video's frame table: which packet holds frame i, and where decoding can start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from tfbridge.forks import cached_property
from tfbridge.order.refs import Integers
from tfbridge.sources.video.container import BadVideoError, open_video
from tfbridge.sources.video.ending import is_cut_short
from tfbridge.storage import cache
from tfbridge.storage.files import DataFile

_RULES = 2  # raise this when a file that had a table may get another, or none
_NO_TIME = -(2**63)
_ONE_FRAME_A_PACKET = ("h264", "hevc", "av1", "vp8", "vp9", "mjpeg", "prores", "ffv1")


@dataclass(frozen=True)
class FrameTable:
    """Packets are numbered in the file's order, and frames in the order they are shown."""

    time_base: Fraction
    size: tuple[int, int]  # as stored, before any rotation
    needs_probe: bool
    frames: Integers  # for each: its packet, its time
    keys: Integers  # for each key frame: its packet, its frame, its place in the file, its time

    def __len__(self) -> int:
        return len(self.frames)

    def seconds(self, indices: Integers) -> NDArray[np.float64]:
        ticks: NDArray[np.float64] = self.frames[indices, 1].astype(np.float64)
        return ticks * self.time_base.numerator / self.time_base.denominator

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


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    # PyAV's generator leaks its read buffer if it is dropped without being closed.
    with closing(container.demux(stream)) as packets:
        for packet in packets:
            if packet.is_corrupt:
                raise BadVideoError("it is damaged or cut short")
            if packet.size:
                yield packet


def frame_table(file: DataFile) -> FrameTable:
    version = tuple(file.stamp()), av.__version__, _RULES
    cached = cache.Entry("video table", file.location, version)
    numbers = cached.load()
    if numbers is None:
        numbers = cached.save(_built(file))
    numerator, denominator, height, width, needs_probe, count = numbers[:6].tolist()
    frames, keys = np.split(numbers[6:], [2 * count])
    return FrameTable(
        Fraction(numerator, denominator),
        (height, width),
        bool(needs_probe),
        frames.reshape(-1, 2),
        keys.reshape(-1, 4),
    )


def _built(file: DataFile) -> Integers:
    container, stream = open_video(file)
    with container:
        if is_cut_short(file, container.format.name):
            raise BadVideoError("it is cut short")
        codec = stream.codec_context
        name = codec.codec.canonical_name
        packets = np.array(
            [
                (
                    _time(one.pts),
                    _time(one.dts),
                    one.pos or 0,
                    one.is_keyframe,
                    _is_shown(name, one),
                )
                for one in packets_of(container, stream)
            ],
            np.int64,
        ).reshape(-1, 5)
        if "mov" in container.format.name and len(packets) < sum(
            e.size > 0 for e in stream.index_entries
        ):
            raise BadVideoError("it is cut short")
        # AVI stores no times, and FFmpeg's guesses follow the file's order.
        simple = name in _ONE_FRAME_A_PACKET and container.format.name != "avi"
        interlaced = getattr(codec, "field_order", 0) > 1
        shown = _listed(packets, codec.has_b_frames) if simple and not interlaced else None
        size = codec.height, codec.width
        # These codecs describe themselves in the header, and a lone stream needs no choosing.
        lone = len(container.streams.video) == 1
        needs_probe = shown is None or name not in ("h264", "hevc") or not lone
        time_base, rate = stream.time_base or Fraction(1), stream.guessed_rate or Fraction(25)
    shown = _decoded(file) if shown is None else shown
    if not len(shown):
        raise BadVideoError("it has no frames")
    times = np.sort(packets[shown, 0])
    if times[0] == _NO_TIME or shown.min() < 0:
        time_base, times = 1 / rate, np.arange(len(shown))
    key_frames = np.flatnonzero(packets[shown, 3] * (shown >= 0))
    key = packets[shown[key_frames]]
    seek_times = np.where(key[:, 0] == _NO_TIME, key[:, 1], key[:, 0])
    keys = np.stack([shown[key_frames], key_frames, key[:, 2], seek_times], axis=1)
    header = [time_base.numerator, time_base.denominator, *size, needs_probe, len(shown)]
    return np.concatenate([header, np.stack([shown, times], axis=1).ravel(), keys.ravel()])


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
    shown = np.flatnonzero(packets[:, 4])
    times = packets[shown, 0]
    if not len(shown) or not packets[0, 3] or packets[0, 0] == _NO_TIME:
        return None
    # Frames before the first key frame are dropped, and some muxers stamp packets in file order.
    if times.min() < packets[0, 0] or (reordered and (np.diff(times) > 0).all()):
        return None
    return shown[np.argsort(times)] if len(np.unique(times)) == len(times) else None


def _decoded(file: DataFile) -> Integers:
    """Each frame's packet, by decoding them all."""
    container, stream = open_video(file)
    shown = []
    with container:
        for number, packet in enumerate(packets_of(container, stream)):
            packet.pts = number
            shown += [frame.pts for frame in stream.codec_context.decode(packet)]
        shown += [frame.pts for frame in stream.codec_context.decode(None)]
    return np.array([-1 if number is None else number for number in shown], np.int64)
