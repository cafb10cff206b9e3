"""From a decoded frame to upright RGB."""

from __future__ import annotations

import errno
import threading
from functools import lru_cache
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from tfbridge import native
from tfbridge.columns.memory import Array
from tfbridge.sources.video.faults import EXPORT, UnsupportedVideoError
from tfbridge.vision.arguments import Size
from tfbridge.vision.geometry import with_shorter_side

_MIRRORED = 4  # an orientation is this, or not, plus a number of quarter turns
# Colour matrices, as H.273 numbers them.
_UNSPECIFIED, _YCGCO = 2, 8
_SCALERS_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)
_MATRICES_NOT_READ = {
    10: "BT.2020 constant luminance",
    11: "SMPTE 2085",
    12: "chromaticity-derived",
    13: "chromaticity-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_FULL_RANGE = 2
_UNTAGGED = (0, 2, 3)  # of transfers and primaries
# The matrices that zscale converts: the transfers that it allows with each (None for any), and
# the usual transfer and primaries, for a file that names none.
_ZSCALE_INPUTS = {
    10: ((1, 6, 14, 15), "bt2020-10", "bt2020"),
    12: (None, "bt709", "bt709"),
    13: (None, "bt709", "bt709"),
    14: ((16, 18), "smpte2084", "bt2020"),
}


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.reformatter = VideoReformatter()  # setting one up costs more than converting a frame


_thread = _PerThread()


def orientation_of(frame: Any) -> int:
    # `frame.side_data` would tie the frame into a cycle, and so keep its pixels.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return 0
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    # A mirrored frame's `rotation` is what is left after swapping top and bottom.
    return int(round(frame.rotation / 90) % 4 + _MIRRORED * (a * d < b * c))


def turned(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation % 2 else size


@lru_cache
def delivered(stored: tuple[int, int], asked: Size | None) -> tuple[int, int]:
    if isinstance(asked, int):
        height, width = with_shorter_side(np.array(stored), asked).tolist()
        return height, width
    return asked or stored


def checksum(frame: Any) -> int:
    """Of all that decides a frame's colours, and not of the padding after its rows."""
    layout, planes = frame.format, frame.planes
    parts = [frame.height, frame.width, frame.colorspace, frame.color_range]
    if layout.has_palette:
        parts.append(native.crc32c(np.frombuffer(planes[1], np.uint8)))
        planes = planes[:1]
    for number, plane in enumerate(planes):
        bits = layout.padded_bits_per_pixel
        if len(planes) > 1:
            bits = sum(-(-one.bits // 8) * 8 for one in layout.components if one.plane == number)
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
        parts.append(native.crc32c(np.ascontiguousarray(rows[:, : -(-plane.width * bits // 8)])))
    return native.crc32c(np.array(parts, np.int64))


def upright(frame: Any, orientation: int, size: tuple[int, int], interpolation: str) -> Array:
    """`size` is (height, width) after turning."""
    pixels = _rgb(frame, turned(size, orientation), interpolation)
    pixels = pixels[::-1] if orientation & _MIRRORED else pixels
    return np.rot90(pixels, orientation % 4) if orientation % 4 else pixels


def _rgb(frame: Any, size: tuple[int, int], interpolation: str) -> Array:
    matrix = frame.colorspace
    if matrix in _SCALERS_MATRICES:
        return _scaled(frame, size, "rgb24", interpolation)
    has_chroma = not frame.format.is_rgb and len(frame.format.components) > 2
    if has_chroma and matrix in _MATRICES_NOT_READ:
        raise UnsupportedVideoError(
            f"its colour matrix is {_MATRICES_NOT_READ[matrix]}; {_way_to_convert(frame)}"
        )
    frame.colorspace = _UNSPECIFIED  # or the scaler would refuse even to resize it
    if has_chroma and matrix == _YCGCO:
        return _from_ycgco(frame, size, interpolation)
    return _scaled(frame, size, "rgb24", interpolation)


def _way_to_convert(frame: Any) -> str:
    if frame.colorspace not in _ZSCALE_INPUTS:
        return EXPORT
    allowed, transfer, primaries = _ZSCALE_INPUTS[frame.colorspace]
    settings = "matrix=709:transfer=709:primaries=709"
    if frame.color_trc in _UNTAGGED or (allowed and frame.color_trc not in allowed):
        settings += f":transferin={transfer}"
    if frame.color_primaries in _UNTAGGED:
        settings += f":primariesin={primaries}"
    return f"convert it with `ffmpeg -i IN -vf zscale={settings} OUT.mp4`"


def _from_ycgco(frame: Any, size: tuple[int, int], interpolation: str) -> Array:
    planes = _scaled(frame, size, "yuv444p", interpolation).astype(np.float32)
    luma, green, orange = planes[0], planes[1] - 128, planes[2] - 128
    rgb = np.stack([luma - green + orange, luma + green, luma - green - orange], axis=-1)
    if frame.color_range != _FULL_RANGE:
        rgb = (rgb - 16) * (255 / 219)
    pixels: Array = rgb.round().clip(0, 255).astype(np.uint8)
    return pixels


def _scaled(frame: Any, size: tuple[int, int], layout: str, interpolation: str) -> Array:
    try:
        scaled = _thread.reformatter.reformat(
            frame,
            size[1],
            size[0],
            layout,
            interpolation=interpolation,
            src_color_range=frame.color_range,
            threads=1,
        )
    except av.FFmpegError as error:
        if error.errno == errno.ENOMEM:
            raise
        raise UnsupportedVideoError(
            f"FFmpeg's scaler cannot turn its {frame.height}x{frame.width} {frame.format.name} "
            f"frames into {size[0]}x{size[1]} RGB; {EXPORT}"
        ) from None
    return scaled.to_ndarray()
