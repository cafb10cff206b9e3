"""Decodes chosen frames of one video, doing as little as gives the frames of a straight decode."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from enum import IntEnum
from itertools import chain, islice
from typing import Any

import av

from tfbridge.columns.memory import Array
from tfbridge.order.refs import Integers
from tfbridge.sources.video.container import open_video, packets_of, straight_frames
from tfbridge.sources.video.faults import BadVideoError
from tfbridge.sources.video.pixels import checksum, delivered, orientation_of, turned, upright
from tfbridge.sources.video.table import FrameTable
from tfbridge.storage.files import DataFile
from tfbridge.vision.arguments import Size

_WORTH_A_SEEK = 16  # frames passed over


class Route(IntEnum):
    """Ways to a frame. Each is slower than the one before, and trusts the file less."""

    SEEK = 0  # to its key frame
    COUNT = 1  # packets up to its key frame, without decoding them
    STRAIGHT = 2


class Decoder:
    """Gives frames in rising order. `needed` holds every frame that will be asked for."""

    def __init__(
        self,
        file: DataFile,
        table: FrameTable,
        needed: range | frozenset[int],
        size: Size | None,
    ) -> None:
        self._file, self._table, self._needed, self._size = file, table, needed, size
        self._route = Route.STRAIGHT if table.frame_in is None else Route.SEEK
        self._reached = -1
        self._orientation = None if table.seen is None else int(table.seen[0, 1])  # of the video
        self._frames: Generator[tuple[int, Any], None, None] | None = None

    def read(self, index: int) -> Array:
        while (frame := self._checked(index)) is None:
            if self._route is Route.STRAIGHT:
                raise BadVideoError(f"frame {index} is listed but does not decode")
            self.close()
            self._route = Route(self._route + 1)
        if self._orientation is None:
            self._orientation = orientation_of(frame)
        seen = self._table.seen
        return upright(
            frame,
            self._orientation if seen is None else int(seen[index, 1]),
            delivered(turned(self._table.size, self._orientation), self._size),
            # Without scaling this only affects chroma, where it matches the ffmpeg command.
            "BILINEAR" if self._size else "BICUBIC",
        )

    def close(self) -> None:
        if self._frames:
            self._frames.close()
        self._frames = None

    def _checked(self, index: int) -> Any:
        """None if this route misses the frame, or state that the frame needs, such as a palette."""
        seen = self._table.seen
        if seen is None or self._route is Route.STRAIGHT:
            return self._find(index)
        try:
            frame = self._find(index)
        except (BadVideoError, av.FFmpegError) as error:
            if isinstance(error, OSError) and self._route is not Route.SEEK:
                raise
            return None
        return frame if frame is not None and checksum(frame) == seen[index, 0] else None

    def _find(self, index: int) -> Any:
        is_near = self._frames is not None and index <= self._reached + _WORTH_A_SEEK
        key = None if is_near or self._route is Route.STRAIGHT else self._table.key_before(index)
        if self._frames is None or (key is not None and key[1] > self._reached + _WORTH_A_SEEK):
            self.close()
            self._frames = self._decode(key, index)
        for reached, frame in self._frames:
            self._reached = reached
            if reached >= index:
                return frame if reached == index else None
        return None

    def _decode(self, key: Integers | None, first: int) -> Generator[tuple[int, Any], None, None]:
        """(index, frame), ending early if the frames do not come as the table says."""
        probe = self._table.needs_probe or self._route is not Route.SEEK
        container, stream = open_video(self._file, probe=probe)
        with container:
            frames: Iterator[tuple[int, Any]]
            if self._route is Route.STRAIGHT:
                frames = self._counted(straight_frames(container, stream))
            else:
                packets = packets_of(container, stream)
                if key is not None and self._route is Route.SEEK:
                    packets = _after_seeking(container, stream, key)
                elif key is not None:
                    packets = islice(packets, int(key[0]), None)
                frames = self._sparingly(packets, stream.codec_context, key, first)
            for index, frame in frames:
                if frame.is_corrupt:
                    raise BadVideoError(f"frame {index} is damaged")
                yield index, frame

    def _counted(self, frames: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        frame_in = self._table.frame_in
        listed = frame_in if frame_in is not None and self._table.seen is None else ()
        for index, frame in enumerate(frames):
            # Some decoders drop a bad frame in silence, which would renumber all that follow.
            known = frame.pts is not None and frame.pts < len(listed)
            if known and frame.key_frame and index < listed[frame.pts]:
                raise BadVideoError(f"some frames before frame {listed[frame.pts]} do not decode")
            yield index, frame

    def _sparingly(
        self, packets: Iterator[Any], codec: Any, key: Integers | None, first: int
    ) -> Iterator[tuple[int, Any]]:
        frame_in, needed = self._table.frame_in, self._needed
        assert frame_in is not None
        start, key_frame = (0, -1) if key is None else key[:2].tolist()
        # Only H.264 promises that a frame marked as no reference is none.
        can_skip = codec.name == "h264"
        last = (
            len(frame_in) - 1
            if isinstance(needed, range)
            else self._table.frames[[*needed], 0].max()
        )

        def fed() -> Iterator[Any]:
            was_wanted = None
            for number, packet in enumerate(islice(packets, last + 1 - start), start):
                index = frame_in.item(number)
                wanted = index == key_frame or (index >= first and index in needed)
                if can_skip and wanted != was_wanted:
                    codec.skip_frame, was_wanted = "DEFAULT" if wanted else "NONREF", wanted
                packet.pts = number  # which comes back on its frame
                yield from codec.decode(packet)
            yield from codec.decode(None)

        previous = -1
        for frame in fed():
            index = -1 if frame.pts is None else frame_in.item(frame.pts)
            if 0 <= index < key_frame:
                continue  # it leans on frames before the key frame
            false_start = previous < 0 <= key_frame and not (index == key_frame and frame.key_frame)
            if false_start or index <= previous:
                return
            previous = index
            yield index, frame


def _after_seeking(container: Any, stream: Any, key: Integers) -> Iterator[Any]:
    """Packets from a key frame on; none if seeking does not reach it."""
    _, _, place, time, size = key.tolist()
    # A container may seek by decoding time, and so land after a key frame's showing time.
    for target in (time, time - 1 - int(1 / stream.time_base)) if place else ():
        try:
            container.seek(target, stream=stream)
            for packet in (packets := packets_of(container, stream)):
                if (packet.pos, packet.size) == (place, size):  # several may share a place
                    return chain([packet], packets)
                if (packet.pos or 0) > place:
                    break
        except (av.FFmpegError, BadVideoError, OverflowError):
            break  # the next route meets the same trouble, unless it came from the file's index
    return iter(())
