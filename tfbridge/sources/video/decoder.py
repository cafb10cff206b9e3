"""Decodes chosen frames of one video, doing as little as gives the frames of a straight decode."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from itertools import chain, dropwhile, islice
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from tfbridge.order.refs import Integers
from tfbridge.runtime.memory import Array
from tfbridge.sources.video.container import BadVideoError, open_video
from tfbridge.sources.video.table import FrameTable, packets_of
from tfbridge.storage.files import DataFile

_WORTH_A_SEEK = 16  # frames passed over


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.reformatter = VideoReformatter()  # setting one up costs more than converting a frame


_thread = _PerThread()


class Decoder:
    """Gives frames in rising order. `needed` holds every frame that will be asked for."""

    def __init__(
        self,
        file: DataFile,
        table: FrameTable,
        needed: range | frozenset[int],
        size: tuple[int, int] | None,
    ) -> None:
        self._file, self._table, self._needed, self._size = file, table, needed, size
        self._shortcuts = table.frame_in is not None
        self._reached = -1
        self._mirrored: bool | None = None
        self._frames: Generator[tuple[int, Any], None, None] | None = None

    def read(self, index: int) -> Array:
        frame = self._find(index)
        if frame is None and self._shortcuts:
            # The file's key frames or order are not as it claims: decode it straight.
            self.close()
            self._shortcuts = False
            frame = self._find(index)
        if frame is None:
            raise BadVideoError(f"frame {index} is listed but does not decode")
        return self._pixels(frame)

    def close(self) -> None:
        if self._frames:
            self._frames.close()
        self._frames = None

    def _find(self, index: int) -> Any:
        key = self._table.key_before(index) if self._shortcuts else None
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
        probe = self._table.needs_probe or not self._shortcuts
        container, stream = open_video(self._file, probe=probe)
        with container:
            if not self._shortcuts:
                frames = self._straight(packets_of(container, stream), stream.codec_context)
            else:
                packets = _from_key(container, stream, key)
                frames = self._sparingly(packets, stream.codec_context, key, first)
            for index, frame in frames:
                if frame.is_corrupt:
                    raise BadVideoError(f"frame {index} is damaged")
                yield index, frame

    def _straight(self, packets: Iterator[Any], codec: Any) -> Iterator[tuple[int, Any]]:
        return enumerate(
            frame for packet in chain(packets, [None]) for frame in codec.decode(packet)
        )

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
            for number, packet in enumerate(islice(packets, last + 1 - start), start):
                index = int(frame_in[number])
                if can_skip:
                    wanted = index == key_frame or (index >= first and index in needed)
                    codec.skip_frame = "DEFAULT" if wanted else "NONREF"
                packet.pts = number  # which comes back on its frame
                yield from codec.decode(packet)
            yield from codec.decode(None)

        previous = -1
        for frame in fed():
            index = -1 if frame.pts is None else int(frame_in[frame.pts])
            if 0 <= index < key_frame:
                continue  # it leans on frames before the key frame
            false_start = previous < 0 <= key_frame and not (index == key_frame and frame.key_frame)
            if false_start or index <= previous:
                return
            previous = index
            yield index, frame

    def _pixels(self, frame: Any) -> Array:
        if self._mirrored is None:
            self._mirrored = _is_mirrored(frame)
        turns = round(frame.rotation / 90) % 4
        height, width = self._size[:: -1 if turns % 2 else 1] if self._size else self._table.size
        rgb = _thread.reformatter.reformat(
            frame,
            width,
            height,
            "rgb24",
            # Without scaling this only affects chroma, where it matches the ffmpeg command.
            interpolation="BILINEAR" if self._size else "BICUBIC",
            src_color_range=frame.color_range,
            threads=1,
        )
        pixels: Array = rgb.to_ndarray()[::-1] if self._mirrored else rgb.to_ndarray()
        return np.rot90(pixels, turns) if turns else pixels


def _is_mirrored(frame: Any) -> bool:
    """If so, the frame's `rotation` is what is left after swapping top and bottom."""
    # `frame.side_data` would tie the frame into a cycle, and so keep its pixels.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return bool(a * d < b * c)


def _from_key(container: Any, stream: Any, key: Integers | None) -> Iterator[Any]:
    """Packets from a key frame on; none if seeking does not reach it."""
    if key is None:
        return packets_of(container, stream)
    _, _, place, time = key.tolist()
    # A container may seek by decoding time, and so land after a key frame's showing time.
    for target in (time, time - 1 - int(1 / stream.time_base)):
        try:
            container.seek(target, stream=stream)
        except (av.FFmpegError, OverflowError):
            break
        packets = dropwhile(lambda packet: (packet.pos or 0) < place, packets_of(container, stream))
        packet = next(packets, None)
        if packet is not None and packet.pos == place:
            return chain([packet], packets)
    return iter(())
