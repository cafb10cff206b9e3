"""Opens a video as plain media, and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import av
import av.container
import av.video.stream
from av.codec.context import Flags

from tfbridge.sources.video.faults import CONVERT, BadVideoError, UnsupportedVideoError
from tfbridge.sources.video.formats import demuxer_for
from tfbridge.sources.video.headers import codec_tag
from tfbridge.storage.files import DataFile
from tfbridge.storage.signatures import HEAD_BYTES, seems_to_be
from tfbridge.vision.raster import MAX_PIXELS

# PyAV 18 refuses tags that are not UTF-8 unless told, and later versions cannot be told.
_ANY_METADATA: dict[str, Any] = (
    {"metadata_errors": "replace"} if av.__version__[:3] == "18." else {}
)


def demuxer_of(file: DataFile) -> str:
    head = file.head(HEAD_BYTES)
    name = demuxer_for(file.name, head)
    if name is None:
        kind = seems_to_be(head) if head else "empty"
        hint = f": it seems to be {kind}" if kind else ""
        raise BadVideoError(f"it does not start as any known kind of video does{hint}")
    if name == "smjpeg":  # FFmpeg takes the mark at its end for damage
        raise UnsupportedVideoError(f"its container is SMJPEG; {CONVERT}")
    return name


def open_video(
    file: DataFile, *, probe: bool = True
) -> tuple[av.container.InputContainer, av.video.stream.VideoStream]:
    """The container, and the video stream that FFmpeg would pick.

    To `probe`, FFmpeg decodes some frames. Without that, the stream's properties are unreliable.
    """
    name = demuxer_of(file)
    limit = {"max_pixels": str(MAX_PIXELS)}
    container = av.open(
        file.open() if file.remote else f"file:{file.location}",
        "r",
        format=name,
        options=limit if probe else {**limit, "skip_frame": "all"},
        container_options={
            "protocol_whitelist": "file",
            "format_whitelist": name,
            **({"enable_drefs": "0"} if name == "mov" else {}),
            **({} if probe else {"probesize": "32"}),
        },
        **_ANY_METADATA,
    )
    try:
        stream = container.streams.best("video")
        if not isinstance(stream, av.video.stream.VideoStream):
            if container.streams.audio or container.streams.data:
                raise UnsupportedVideoError("none of its streams is video; leave it out")
            raise BadVideoError("it has no video stream")
        if stream.codec_context is None:
            tag = codec_tag(file, name)
            codec_name = f"its codec, {tag!r}" if tag else "its codec"
            raise UnsupportedVideoError(f"PyAV has no decoder for {codec_name}; {CONVERT}")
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


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    # A transport stream is also marked where two were joined, which the frame table tells apart.
    marks_mean_damage = container.format.name != "mpegts"
    # PyAV's generator leaks its read buffer if it is dropped without being closed.
    with closing(container.demux(stream)) as packets:
        for packet in packets:
            if packet.is_corrupt and marks_mean_damage:
                raise BadVideoError("it is damaged or cut short")
            if packet.size:
                yield packet


def straight_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Every frame from the file's start, with its packet's number as its `pts`."""
    codec, started = stream.codec_context, False
    for number, packet in enumerate(packets_of(container, stream)):
        packet.pts, started = number, started or packet.is_keyframe
        try:
            yield from codec.decode(packet)
        except av.InvalidDataError:
            if started:  # a recording of a broadcast begins with frames that lean on lost ones
                raise
    yield from codec.decode(None)
