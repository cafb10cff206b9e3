"""Colour PNG as grey, with libpng's rounding. It mixes in linear light if a file has a gamma."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

import numpy as np
from isal import igzip_lib, isal_zlib
from numpy.typing import NDArray

from tfbridge.vision.raster import GREY_WEIGHTS, Pixels

_LINEAR, _SRGB = 100_000, 45_455  # as a gAMA chunk states them
_GAMMAS = range(16, 625_000_001)
# The published sRGB profiles, which libpng knows by their CRC-32 and takes for an sRGB chunk.
_SRGB_PROFILES = frozenset(
    (0x3B8772B9, 0x427EBB21, 0x306FD8AE, 0xBBEF7812, 0x5D5129CE, 0x182EA552, 0xF29E526D)
)
_LONGEST_SRGB_PROFILE = 1 << 16
_HALF = 1 << 14  # of the weights' sum


def as_grey(colour: Pixels, chunks: dict[bytes, bytes], for_uint8: bool) -> Pixels:
    """RGB to one channel of the same dtype. `chunks` are those before the palette, in order."""
    gamma, wide = _stated_gamma(chunks.items()), colour.itemsize == 2
    if _is_linear(gamma) and _is_linear(_inverse(gamma)):
        return np.asarray((colour @ GREY_WEIGHTS + _HALF * wide) >> 15, colour.dtype)
    bits = _table_bits(chunks.get(b"sBIT", b""), for_uint8) if wide else 8
    dropped, top = 8 * colour.itemsize - bits, int(np.iinfo(colour.dtype).max)
    levels, inverse = colour >> dropped, _inverse(gamma)
    light = (_curve(inverse, bits, top)[levels] @ GREY_WEIGHTS + _HALF) >> 15
    mixed = _curve(_inverse(inverse), bits, top)[light >> dropped]
    neutral = (colour[..., 0] == colour[..., 1]) & (colour[..., 0] == colour[..., 2])
    unmixed = _nearest_bytes(bits) if wide and for_uint8 else _curve(_LINEAR, bits, top)
    return np.asarray(np.where(neutral, unmixed[levels[..., 0]], mixed), colour.dtype)


def _stated_gamma(chunks: Iterable[tuple[bytes, bytes]]) -> int:
    gamma, is_srgb = _LINEAR, False
    for kind, body in chunks:
        stated = int.from_bytes(body) if kind in (b"gAMA", b"sRGB") else 0
        if (kind == b"sRGB" and stated > 3) or (kind == b"gAMA" and stated not in _GAMMAS):
            break  # libpng then distrusts whatever else describes the colours
        if kind == b"sRGB" or (kind == b"iCCP" and _is_srgb_profile(body)):
            gamma, is_srgb = _SRGB, True
        elif kind == b"gAMA" and (not is_srgb or _is_linear(round(_SRGB * _LINEAR / stated))):
            gamma = stated
    return gamma


def _is_srgb_profile(chunk: bytes) -> bool:
    deflated = chunk.partition(b"\0")[2][1:]
    with suppress(igzip_lib.IsalError):  # type: ignore[arg-type]
        profile = isal_zlib.decompressobj().decompress(deflated, _LONGEST_SRGB_PROFILE)
        return isal_zlib.crc32(profile) in _SRGB_PROFILES
    return False


def _is_linear(gamma: int) -> bool:
    return abs(gamma - _LINEAR) <= 5_000


def _inverse(gamma: int) -> int:
    return math.floor(_LINEAR**2 / gamma + 0.5)


def _table_bits(significant: bytes, for_uint8: bool) -> int:
    """How many of a 16-bit value's bits are looked up."""
    stated = max(significant[:3], default=0) or 16
    return max(min(stated, 11 if for_uint8 else 16), 8)


@lru_cache(maxsize=16)
def _curve(gamma: int, bits: int, top: int) -> NDArray[np.uint32]:
    """For each value of so many bits, its power, on a scale up to `top`."""
    exponent = 1 if _is_linear(gamma) else gamma / _LINEAR
    shares = np.arange(1 << bits) / ((1 << bits) - 1)
    return np.floor(top * shares**exponent + 0.5).astype(np.uint32)


def _nearest_bytes(bits: int) -> NDArray[np.uint32]:
    """For each value of so many bits, the nearest that has a uint8 in both its bytes."""
    halfways = ((np.arange(255) * 257 + 128) * ((1 << bits) - 1) + 32_768) // 65_535
    return (np.searchsorted(halfways, np.arange(1 << bits)) * 257).astype(np.uint32)
