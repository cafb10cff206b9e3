"""Finds, without decoding, whether a stream tells its decoder things that a seek would miss."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

_LASTING_SIDE_DATA = ("new_extradata", "palette", "param_change")
_START_CODE = re.compile(b"\0\0\1")
_X264_BUILD = re.compile(rb"x264 - core (\d{1,9})")
_USER_DATA, _FILM_GRAIN, _ORIENTATION = 5, 19, 47  # kinds of SEI message


class CarriedState:
    """Is shown every packet, in order."""

    def __init__(self, codec: Any) -> None:
        self.crosses_key_frames = False
        self._codec, self._header = codec.codec.canonical_name, codec.extradata or b""
        self._hevc = self._codec == "hevc"
        # FFmpeg imitates the mistakes of old versions of x264, which only the first frame names.
        self._first_sound_x264 = 151 if re.search("444|gbr", codec.pix_fmt or "") else 44
        at = 21 if self._hevc else 4
        has_lengths = len(self._header) > at and not self._header.startswith((b"\0\0\0", b"\0\0\1"))
        self._length_bytes = (self._header[at] & 3) + 1 if has_lengths else 0
        self._sets: list[bytes] = []  # the latest parameter sets in the stream
        self._left_header, self._started = False, False

    def see(self, packet: Any) -> bool:
        """Whether this packet's frame says which way up it is, and not an earlier one."""
        if any(map(packet.has_sidedata, _LASTING_SIDE_DATA)):
            self.crosses_key_frames = True
        if self._codec == "mjpeg" and b"Exif\0" in bytes(memoryview(packet)[:64]):
            self.crosses_key_frames = True  # the first frame's orientation sets the video's shape
        if self._codec not in ("h264", "hevc"):
            return True
        sets, oriented, after_picture = [], False, False
        for kind, unit in self._units(memoryview(packet)):
            if kind in ((32, 33, 34) if self._hevc else (7, 8)):
                sets.append(bytes(unit).rstrip(b"\0"))
                if (
                    kind in (7, 33)
                    and self._started
                    and sets[-1] not in (self._sets or self._header)
                ):
                    self.crosses_key_frames = True  # a new sequence inherits tags that it lacks
            elif kind < (32 if self._hevc else 6):
                after_picture = True  # where some muxers put messages, and decoders ignore them
            elif kind == (39 if self._hevc else 6) and not after_picture:
                oriented |= self._see_messages(bytes(unit[1 + self._hevc :]))
        new_part = bool(packet.is_keyframe and sets and self._sets and sets != self._sets)
        self._see_sets(sets, packet.is_keyframe)
        self._started = True
        return oriented or new_part

    def _see_sets(self, sets: list[bytes], key: bool) -> None:
        """Once they differ from the header's, each key frame must bring a full supply."""
        self._left_header |= any(one not in self._header for one in sets)
        if self._left_header and key:
            self.crosses_key_frames |= len(sets) < max(len(self._sets), 2 + self._hevc)
        elif self._left_header:
            self.crosses_key_frames |= any(one not in self._sets for one in sets)
        if key and sets:
            self._sets = sets

    def _see_messages(self, unit: bytes) -> bool:
        oriented = False
        for kind, content in _messages(unit):
            build = _X264_BUILD.match(content, 16) if kind == _USER_DATA else None
            old_x264 = build is not None and int(build[1]) < self._first_sound_x264
            self.crosses_key_frames |= old_x264 or kind in (_FILM_GRAIN, _ORIENTATION)
            oriented |= kind == _ORIENTATION
        return oriented

    def _units(self, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Each NAL unit, with its type."""
        for unit in _prefixed(data, self._length_bytes) if self._length_bytes else _delimited(data):
            if len(unit):
                yield unit[0] >> 1 & 63 if self._hevc else unit[0] & 31, unit


def _prefixed(data: memoryview, width: int) -> Iterator[memoryview]:
    end = 0
    while (start := end + width) < len(data):
        end = start + int.from_bytes(data[end:start])
        yield data[start:end]


def _delimited(data: memoryview) -> Iterator[memoryview]:
    starts = [found.end() for found in _START_CODE.finditer(data)]
    for start, following in zip(starts, [*starts[1:], len(data) + 3], strict=False):
        yield data[start : following - 3]


def _messages(unit: bytes) -> Iterator[tuple[int, bytes]]:
    """The kind and content of each SEI message."""
    data, at = unit.replace(b"\0\0\3", b"\0\0"), 0
    while at + 2 < len(data):
        kind, at = _summed(data, at)
        size, at = _summed(data, at)
        yield kind, data[at : at + size]
        at += size


def _summed(data: bytes, start: int) -> tuple[int, int]:
    """A number that is stored as bytes to add up, and where it ends."""
    end = start + 1
    while end < len(data) and data[end - 1] == 255:
        end += 1
    return sum(data[start:end]), end
