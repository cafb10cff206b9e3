"""A GIF's first frame, drawn on black as TensorFlow draws it. Pillow only expands the codes."""

from __future__ import annotations

import struct

import numpy as np
import PIL.Image

from tfbridge.vision.raster import Pixels, Raster, Region, check_pixels, fill

_EXTENSION, _FRAME, _END = b"!,;"
_GRAPHIC_CONTROL = b"!\xf9\x04"
_HAS_PALETTE, _INTERLACED = 0x80, 0x40
_GREYS = np.arange(256, dtype=np.uint8).repeat(3).tobytes()  # for a file with no palette


class Gif(Raster):
    channels = 3

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._transparent: int | None = None
        try:
            frame = self._first_frame()
        except IndexError:
            raise ValueError("it is cut short") from None
        self._left, self._top, *size, flags = struct.unpack_from("<4HB", data, frame + 1)
        self._size, self._interlaced = (size[0], size[1]), bool(flags & _INTERLACED)
        self._codes = self._past_palette(frame + 9, frame + 10)
        shared = data[13 : self._past_palette(10, 13)]
        self._palette = data[frame + 10 : self._codes] or shared or _GREYS
        self.width, self.height = self._size
        width, height = struct.unpack_from("<HH", data, 6)  # of the screen, which may be left as 0
        check_pixels(height or 1, width or 1)
        # TensorFlow takes the frame's size even when it is offset, and loses what falls outside.
        if self._left or self._top:
            self.width = max(width, self._left + self.width)
            self.height = max(height, self._top + self.height)

    def ignore_palette(self) -> None:
        self._palette, self._transparent, self.channels = _GREYS, None, 1

    def _past_palette(self, flags_at: int, start: int) -> int:
        flags = self._data[flags_at]
        return start + (6 << (flags & 7) if flags & _HAS_PALETTE else 0)

    def _first_frame(self) -> int:
        """Where it starts. Every block is walked, to see that the file is whole."""
        data, at, first = self._data, self._past_palette(10, 13), 0
        # As in TensorFlow, the file may end after a whole block, without the last byte.
        while not (first and at == len(data)) and (kind := data[at]) != _END:
            if kind == _FRAME:
                first, at = first or at, self._past_palette(at + 9, at + 10) + 1
            elif kind == _EXTENSION:
                if not first and data.startswith(_GRAPHIC_CONTROL, at):
                    self._transparent = data[at + 6] if data[at + 3] & 1 else None
                at += 2
            else:  # padding
                at += 1
                continue
            while length := data[at]:
                at += 1 + length
            at += 1
        if not first:
            raise ValueError("it has no frame")
        return first

    def decode(self, out: Pixels, needed: Region) -> None:
        codes, settings = self._data[self._codes + 1 :], (self._data[self._codes], self._interlaced)
        indexes = np.asarray(PIL.Image.frombytes("L", self._size, codes, "gif", *settings))
        table, count = np.zeros((256, 3), np.uint8), len(self._palette) // 3
        table[:count] = np.frombuffer(self._palette, np.uint8).reshape(count, 3)
        if count < 256 and (indexes[indexes >= count] != self._transparent).any():
            raise ValueError("a pixel is not in its palette")
        if self._transparent is not None:
            table[self._transparent] = 0
        pixels = np.zeros((self.height, self.width, 3), np.uint8)
        height, width = indexes.shape
        pixels[self._top :, self._left :][:height, :width] = table.take(indexes, axis=0)
        fill(out, pixels)
