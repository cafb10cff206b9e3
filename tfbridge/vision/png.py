"""PNG, with the pixels that TensorFlow gets from libpng.

Pillow would drop the low byte of 16-bit colour, and make up the rows that a file lacks.
"""

from __future__ import annotations

import struct

import numpy as np
from isal import igzip_lib, isal_zlib
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.errors import UnsupportedError
from tfbridge.vision.png_grey import as_grey
from tfbridge.vision.raster import Pixels, Raster, Region, fill, with_channels

_INDEXED = 3
# By colour type: the samples in a pixel, and the bits that each may have.
_LAYOUTS = {
    0: (1, (1, 2, 4, 8, 16)),
    2: (3, (8, 16)),
    _INDEXED: (1, (1, 2, 4, 8)),
    4: (2, (8, 16)),
    6: (4, (8, 16)),
}
_ABOUT_COLOUR = (b"gAMA", b"sRGB", b"iCCP", b"sBIT")
_CHUNK_HEAD = struct.Struct(">I4s")
# The first row and column of each pass over an interlaced image, and its steps down and across.
_PASSES = (
    *((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4)),
    *((2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)),
)


class Png(Raster):
    _bits: int  # of one sample
    _has_ids = False  # which are not stretched to 8 bits

    def __init__(self, data: bytes) -> None:
        self._read_chunks(memoryview(data))
        if b"CgBI" in self._chunks:
            raise UnsupportedError("it is in Apple's CgBI variant of PNG")
        header = self._chunks.get(b"IHDR", b"")
        if len(header) != 13:
            raise ValueError("it has no header")
        self.width, self.height, self._bits, colour_type, methods, self._interlaced = struct.unpack(
            ">IIBBHB", header
        )
        self._samples, depths = _LAYOUTS.get(colour_type, (0, ()))
        if self._bits not in depths or methods or self._interlaced > 1:
            raise ValueError("its header is invalid")
        self.wide, self._indexed = self._bits == 16, colour_type == _INDEXED
        self._key = self._transparency()
        for kind, length in (b"gAMA", 4), (b"sRGB", 1), (b"sBIT", self._samples):
            if len(self._chunks.get(kind, b"")) != length:
                self._chunks.pop(kind, None)
        self.channels = 3 + bool(self._key) if self._indexed else self._samples

    def _read_chunks(self, view: memoryview) -> None:
        """Find the pixel data. As libpng does, pass over optional chunks that are bad or late."""
        self._deflated: list[memoryview] = []
        self._chunks: dict[bytes, bytes] = {}
        at, kind = 8, b""
        while kind != b"IEND":
            length, kind = _CHUNK_HEAD.unpack_from(view, at) if at + 8 <= len(view) else (0, b"")
            start, end = at + 8, at + 8 + length
            if (at := end + 4) > len(view):
                raise ValueError("it is cut short")
            critical = kind[:1].isupper()
            wanted = kind in (b"tRNS", b"eXIf") or (
                kind in _ABOUT_COLOUR and b"PLTE" not in self._chunks
            )
            if not (critical or wanted):
                continue
            if isal_zlib.crc32(view[start - 4 : end]) != int.from_bytes(view[end:at]):
                if critical:
                    raise ValueError(f"its chunk {kind!r} fails its checksum")
            elif kind == b"IDAT":
                self._deflated.append(view[start:end])
            elif not self._deflated or kind == b"eXIf":
                self._chunks.setdefault(kind, bytes(view[start:end]))

    def _transparency(self) -> bytes:
        """The palette's alphas, or the one colour that is transparent; empty if not valid."""
        key = self._chunks.get(b"tRNS")
        if not key:
            return b""
        if not self._indexed:
            return key if self._samples % 2 and len(key) == 2 * self._samples else b""
        order = [kind for kind in self._chunks if kind in (b"PLTE", b"tRNS")]
        fits = order[0] == b"PLTE" and len(key) <= len(self._palette())
        return key if fits else b""

    def ignore_palette(self) -> None:
        if self._samples == 1:
            self._indexed, self._has_ids, self._key, self.channels = False, True, b"", 1

    def exif(self) -> bytes:
        return self._chunks.get(b"eXIf", b"")

    def _palette(self) -> Pixels:
        entries = self._chunks.get(b"PLTE", b"")
        if not entries or len(entries) % 3:
            raise ValueError("it has no valid palette")
        return np.frombuffer(entries, np.uint8).reshape(-1, 3)[: 1 << self._bits]

    def decode(self, out: Pixels, needed: Region) -> None:
        as_stored = self._bits == 8 and out.itemsize == 1 and out.shape[2] == self._samples
        if as_stored and not (self._indexed or self._interlaced):
            self._unfilter(self._inflated(out.size + self.height), out, self.width)
            return
        samples = self._read_samples()
        if self._indexed:
            pixels = self._converted(self._colour_table(), out)[0].take(samples[..., 0], axis=0)
        else:
            pixels = self._converted(self._coloured(samples, out.shape[2] == 4), out)
        fill(out, pixels)
        if out.itemsize > pixels.itemsize:
            out |= pixels  # in both bytes, so that white stays white

    def _converted(self, pixels: Pixels, out: Pixels) -> Pixels:
        if out.shape[2] == 1 and pixels.shape[2] >= 3:
            return as_grey(pixels[..., :3], self._chunks, out.itemsize == 1)[..., None]
        return with_channels(pixels, out.shape[2])

    def _colour_table(self) -> Pixels:
        """As one row of RGBA pixels. An index past the palette is black, as in libpng."""
        table, palette = np.full((1, 256, 4), (0, 0, 0, 255), np.uint8), self._palette()
        table[0, : len(palette), :3] = palette
        table[0, : len(self._key), 3] = np.frombuffer(self._key, np.uint8)
        return table

    def _coloured(self, samples: Pixels, with_alpha: bool) -> Pixels:
        top = (1 << self._bits) - 1
        pixels = samples * np.uint8(255 // top) if self._bits < 8 and not self._has_ids else samples
        if not (self._key and with_alpha):
            return pixels
        opaque = (samples != np.frombuffer(self._key, ">u2") & top).any(axis=2)
        return np.dstack([pixels, opaque.astype(pixels.dtype) * np.iinfo(pixels.dtype).max])

    def _read_samples(self) -> Pixels:
        """The stored numbers, as [H, W, samples]."""
        shape = self.height, self.width, self._samples
        samples = np.empty(shape, np.uint16 if self.wide else np.uint8)
        passes = _PASSES if self._interlaced else [(0, 0, 1, 1)]
        grids = [samples[top::down, left::across] for top, left, down, across in passes]
        sizes = [
            len(grid) * (1 + self._row_bytes(grid.shape[1])) * (grid.size > 0) for grid in grids
        ]
        filtered = self._inflated(sum(sizes))
        for grid, size in zip(grids, sizes, strict=True):
            if size:
                packed = np.empty((len(grid), self._row_bytes(grid.shape[1])), np.uint8)
                self._unfilter(filtered[:size], packed, grid.shape[1])
                grid[...] = self._unpacked(packed)[:, : grid[0].size].reshape(grid.shape)
                filtered = filtered[size:]
        return samples

    def _row_bytes(self, width: int) -> int:
        return -(-width * self._samples * self._bits // 8)

    def _inflated(self, size: int) -> memoryview:
        inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
        # With room for one byte more, it goes on to the checksum.
        filtered = inflater.decompress(b"".join(self._deflated), size + 1)
        if len(filtered) < size:
            raise ValueError(f"its pixel data ends after {len(filtered):,} of {size:,} bytes")
        return memoryview(filtered)[:size]

    def _unfilter(self, filtered: memoryview, out: Pixels, width: int) -> None:
        if not native.unfilter_png(filtered, out, self._row_bytes(width), self._row_bytes(1)):
            raise ValueError("a row has an unknown filter")

    def _unpacked(self, rows: NDArray[np.uint8]) -> Pixels:
        if self._bits >= 8:
            return rows.view(">u2") if self.wide else rows
        shifts = np.arange(8 - self._bits, -1, -self._bits)
        of_each_byte: Pixels = (np.arange(256)[:, None] >> shifts) % (1 << self._bits)
        return of_each_byte.astype(np.uint8).take(rows, axis=0).reshape(len(rows), -1)
