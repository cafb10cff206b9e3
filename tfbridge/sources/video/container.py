"""Opens a video as plain media, and nothing else."""

from __future__ import annotations

import av
import av.container
import av.video.stream
from av.codec.context import Flags

from tfbridge.storage.files import DataFile
from tfbridge.storage.signatures import HEAD_BYTES, seems_to_be
from tfbridge.vision.decoding import MAX_PIXELS

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_QUICKTIME_ATOMS = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide", b"pnot")


class BadVideoError(Exception):
    """A video is damaged or of a kind that is not read."""


def _demuxer(head: bytes, size: int) -> str:
    """Chosen here and never guessed by FFmpeg, which would also follow playlists."""
    if head.startswith(b"RIFF") and head[8:11] == b"AVI":
        declared = int.from_bytes(head[4:8], "little")
        name, whole = "avi", declared + 8 <= size or declared == 2**32 - 1
    elif head.startswith(_MATROSKA):
        name, whole = "matroska", _segment_end(head) <= size
    elif head[4:8] in _QUICKTIME_ATOMS:
        name, whole = "mov", True
    else:
        kind = seems_to_be(head) if head else "empty"
        hint = f": it seems to be {kind}" if kind else ""
        raise BadVideoError(f"it is not an avi, mp4, mov, mkv or webm file{hint}")
    if not whole:
        raise BadVideoError("it is cut short")
    return name


def _segment_end(head: bytes) -> int:
    """Where a Matroska file says that it ends; 0 if it was recorded live and does not say."""
    at = head.find(_SEGMENT) + len(_SEGMENT)
    if not len(_SEGMENT) <= at < len(head):
        return 0
    width = 9 - head[at].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(head[at : at + width]) & unknown
    return 0 if length == unknown else at + width + length


def open_video(
    file: DataFile, *, probe: bool = True
) -> tuple[av.container.InputContainer, av.video.stream.VideoStream]:
    """The container, and the video stream that FFmpeg would pick.

    To `probe`, FFmpeg decodes some frames. Without that, the stream's properties are unreliable.
    """
    name = _demuxer(file.head(HEAD_BYTES), file.stamp().size)
    limit = {"max_pixels": str(MAX_PIXELS)}
    container = av.open(
        file.open() if file.remote else f"file:{file.location}",
        "r",
        format=name,
        options=limit if probe else {**limit, "skip_frame": "all"},
        container_options={
            "protocol_whitelist": "file",
            "format_whitelist": name,
            "enable_drefs": "0",
            **({} if probe else {"probesize": "32"}),
        },
        metadata_errors="replace",
    )
    try:
        stream = container.streams.best("video")
        if not isinstance(stream, av.video.stream.VideoStream) or stream.codec_context is None:
            raise BadVideoError("it has no video stream that this FFmpeg can decode")
        codec = stream.codec_context
        if probe and not 0 < codec.height * codec.width <= MAX_PIXELS:
            raise BadVideoError(
                f"its frames are unreadable, or above the limit of {MAX_PIXELS:,} pixels"
            )
        codec.options, codec.thread_count = limit, 1
        # Otherwise FFmpeg leaves a crop from the left undone, to keep rows aligned.
        codec.flags |= Flags.unaligned
    except BaseException:
        container.close()
        raise
    return container, stream
