"""JPEG, through simplejpeg: the same libjpeg-turbo settings as TensorFlow, so the same pixels."""

from __future__ import annotations

import re
import struct

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from tfbridge.vision.bitmap import with_channels

_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN, _RESTART_INTERVAL, _ADOBE = 0xDA, 0xDD, 0xEE
_WITHOUT_LENGTH = frozenset((0x00, 0x01, *range(0xD0, 0xDA)))
_JFIF_VERSION = re.compile(rb"\A(\xff\xe0..JFIF\x00).", re.DOTALL)
_DATA_LEFT_OVER = "extraneous bytes before marker 0xd9"
_CONTEXT_ROWS = 2  # chroma upsampling looks this far down


class Jpeg:
    """A JPEG whose headers have been read."""

    def __init__(self, data: bytes, accurate: bool) -> None:
        self._accurate = accurate
        self._adobe, self._can_stop_early, self._components = False, True, 0
        # simplejpeg gives up on harmless flaws in the headers, so those are mended in a copy.
        headers = bytearray(data[:2])
        at, sequential = 2, False
        while (at := data.find(b"\xff", at) + 1) and at + 3 < len(data):
            marker = data[at]
            if marker == 0xFF or marker in _WITHOUT_LENGTH:
                continue
            if marker in _FRAMES and at + 9 <= len(data):
                self._height_at = len(headers) + 5
                self.height, self.width, self._components = struct.unpack_from(">HHB", data, at + 4)
                sequential = marker in _SEQUENTIAL_FRAMES
                self._can_stop_early &= sequential
            elif marker == _SCAN:
                # Checked here, so that it is found however few rows are decoded.
                if not self._components or data.rfind(b"\xff\xd9", at) < 0:
                    break
                self._can_stop_early &= data[at + 3] == self._components
                self.channels = 1 if self._components == 1 else 3
                end = at + 1 + int.from_bytes(data[at + 1 : at + 3])
                headers += data[at - 1 : end]
                if sequential:  # which ignores these three bytes, yet complains of them
                    headers[-3:] = b"\x00\x3f\x00"
                self._data = data if data.startswith(headers) else bytes(headers) + data[end:]
                return
            self._can_stop_early &= marker != _RESTART_INTERVAL
            self._adobe |= marker == _ADOBE and data.startswith(b"Adobe", at + 3)
            start, at = at - 1, at + 1 + int.from_bytes(data[at + 1 : at + 3])
            headers += re.sub(_JFIF_VERSION, b"\\1\x01", data[start:at])
        raise ValueError("it is cut short")

    def decode(self, out: NDArray[np.uint8], rows: int) -> None:
        """Fill at least the first `rows` rows of `out`."""
        if self._components == 4:
            out[...] = self._from_cmyk(out.shape[2])
            return
        colours = {1: "GRAY", 3: "RGB", 4: "RGBA"}[out.shape[2]]
        if not self._decode_top(colours, out, rows + _CONTEXT_ROWS):
            self._decode_whole(colours, out)

    def _decode_top(self, colours: str, out: NDArray[np.uint8], rows: int) -> bool:
        """Stop early, by giving the decoder a copy whose header claims fewer rows."""
        if not self._can_stop_early or rows >= self.height:
            return False
        shorter = bytearray(self._data)
        struct.pack_into(">H", shorter, self._height_at, rows)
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
        light = (inks if self._adobe else 255 - inks).astype(np.uint16)  # Adobe stores it inverted
        return with_channels((light[..., :3] * light[..., 3:] // 255).astype(np.uint8), channels)
