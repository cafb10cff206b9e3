"""JPEG, through simplejpeg: the same libjpeg-turbo settings as TensorFlow, so the same pixels."""

from __future__ import annotations

import struct

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from tfbridge.vision.bitmap import with_channels

_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN, _RESTART_INTERVAL, _JFIF, _ADOBE = 0xDA, 0xDD, 0xE0, 0xEE
_WITHOUT_LENGTH = frozenset((0x00, 0x01, *range(0xD0, 0xDA)))
_DATA_LEFT_OVER = "extraneous bytes before marker 0xd9"
_COLOURS = {1: "GRAY", 3: "RGB", 4: "RGBA"}
_CONTEXT_ROWS = 2  # chroma upsampling looks this far down


class _Headers:
    """Everything up to the first scan's data.

    simplejpeg gives up on harmless flaws in them, so `mended` is a copy without those.
    """

    def __init__(self, data: bytes) -> None:
        self.adobe, self.can_stop_early, self.components = False, True, 0
        mended = bytearray(data[:2])
        at, sequential = 2, False
        while (at := data.find(b"\xff", at) + 1) and at + 3 < len(data):
            marker = data[at]
            if marker == 0xFF or marker in _WITHOUT_LENGTH:
                continue
            segment = data[at - 1 : at + 1 + int.from_bytes(data[at + 1 : at + 3])]
            at += max(len(segment) - 1, 1)
            if marker in _FRAMES and len(segment) >= 10:
                self.height_at, self.components = len(mended) + 5, segment[9]
                sequential = marker in _SEQUENTIAL_FRAMES
            elif marker == _JFIF and segment.startswith(b"JFIF\0", 4):
                segment = segment[:9] + b"\x01" + segment[10:]  # the major version
            self.can_stop_early &= marker != _RESTART_INTERVAL
            self.adobe |= marker == _ADOBE and segment.startswith(b"Adobe", 4)
            mended += segment
            if marker == _SCAN and self.components and len(segment) > 4:
                self.can_stop_early &= sequential and segment[4] == self.components
                if sequential:  # which ignores these three bytes, yet complains of them
                    mended[-3:] = b"\x00\x3f\x00"
                self.length, self.mended = at, bytes(mended)
                self.sound = data.startswith(mended) and at == len(mended)
                self._before, self._after = mended[: self.height_at], mended[self.height_at + 4 :]
                return
        raise ValueError("it is cut short")

    def also_open(self, data: bytes) -> bool:
        """Whether an image has these very headers, but for its height and width."""
        before = self.sound and data.startswith(self._before)
        return before and data.startswith(self._after, self.height_at + 4)


class Jpeg:
    """A JPEG whose headers have been read."""

    _latest: _Headers | None = None  # one camera or encoder writes the same for every image

    def __init__(self, data: bytes, accurate: bool) -> None:
        headers = Jpeg._latest
        if headers is None or not headers.also_open(data):
            headers = Jpeg._latest = _Headers(data)
        # Checked here, so that it is found however few rows are decoded.
        if data.rfind(b"\xff\xd9", headers.length) < 0:
            raise ValueError("it is cut short")
        self._data = data if headers.sound else headers.mended + data[headers.length :]
        self._headers, self._accurate = headers, accurate
        self.height, self.width = struct.unpack_from(">HH", self._data, headers.height_at)
        self.channels = 1 if headers.components == 1 else 3

    def decode(self, out: NDArray[np.uint8], rows: int) -> None:
        """Fill at least the first `rows` rows of `out`."""
        if self._headers.components == 4:
            out[...] = self._from_cmyk(out.shape[2])
            return
        colours = _COLOURS[out.shape[2]]
        if not self._decode_top(colours, out, rows + _CONTEXT_ROWS):
            self._decode_whole(colours, out)

    def _decode_top(self, colours: str, out: NDArray[np.uint8], rows: int) -> bool:
        """Stop early, by giving the decoder a copy whose header claims fewer rows."""
        if not self._headers.can_stop_early or rows >= self.height:
            return False
        shorter = np.frombuffer(self._data, np.uint8).copy()  # unlike bytearray, without the GIL
        struct.pack_into(">H", shorter.data, self._headers.height_at, rows)
        try:
            simplejpeg.decode_jpeg(shorter, colours, not self._accurate, buffer=out)
        except ValueError as error:
            # The decoder stops at its first complaint, and this one comes after the last row.
            return _DATA_LEFT_OVER in str(error)
        return True

    def _decode_whole(self, colours: str, out: NDArray[np.uint8]) -> None:
        try:
            simplejpeg.decode_jpeg(self._data, colours, not self._accurate, buffer=out)
        except ValueError as error:
            # TensorFlow allows these, and real sets have them. No damage can follow the end.
            if _DATA_LEFT_OVER not in str(error):
                raise
            simplejpeg.decode_jpeg(
                self._data, colours, not self._accurate, buffer=out, strict=False
            )

    def _from_cmyk(self, channels: int) -> NDArray[np.uint8]:
        inks = np.empty((self.height, self.width, 4), np.uint8)
        self._decode_whole("CMYK", inks)
        light = (inks if self._headers.adobe else 255 - inks).astype(
            np.uint16
        )  # Adobe stores it inverted
        return with_channels((light[..., :3] * light[..., 3:] // 255).astype(np.uint8), channels)
