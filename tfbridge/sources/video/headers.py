"""What a container's header says and PyAV does not tell, or tells too late."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import BinaryIO

from tfbridge.storage.files import DataFile

_CODEC_TAGS = {
    "avi": rb"vids.*?strf.{20}([ -~]{4})",
    "matroska": rb"V_MS/VFW/FOURCC.*?\x63\xa2.{17}([ -~]{4})|(V_[A-Z0-9/_]+)",
    "ivf": rb"DKIF....([ -~]{4})",
}


def atoms(stream: BinaryIO, start: int, stop: int) -> Iterator[tuple[bytes | None, int, int]]:
    """Each atom's kind, and the start and end of its content. A partial header has no kind."""
    while start < stop:
        stream.seek(start)
        head = stream.read(16)
        length, width = int.from_bytes(head[:4]), 8
        if length == 1:
            length, width = int.from_bytes(head[8:]), 16
        if len(head) < width:
            yield None, start, start + width
        if len(head) < width or length < width:  # a length of 0 stands for all the rest
            return
        yield head[4:8], start + width, start + length
        start += length


def _inside(stream: BinaryIO, span: tuple[int, int], *path: bytes) -> Iterator[tuple[int, int]]:
    for kind, start, end in atoms(stream, *span):
        if kind == path[0]:
            content = start, min(end, span[1])
            yield from _inside(stream, content, *path[1:]) if path[1:] else [content]


def _of_video_tracks(file: DataFile, table: bytes, offset: int) -> list[bytes]:
    """Four bytes of one sample table, from each video track of a QuickTime or MP4 file."""
    with file.open(read_ahead=False) as stream:

        def fields(span: tuple[int, int], at: int, *path: bytes) -> Iterator[bytes]:
            for start, _ in _inside(stream, span, *path):
                stream.seek(start + at)
                yield stream.read(4)

        header = next(_inside(stream, (0, file.stamp().size), b"moov"), (0, 0))
        return [
            field
            for media in _inside(stream, header, b"trak", b"mdia")
            if b"vide" in fields(media, 8, b"hdlr")
            for field in fields(media, offset, b"minf", b"stbl", table)
        ]


def declared_frames(file: DataFile, demuxer: str) -> int:
    """How many frames FFmpeg would set memory aside for, on opening the file."""
    counts = _of_video_tracks(file, b"stsz", 8) if demuxer == "mov" else []
    return max(map(int.from_bytes, counts), default=0)


def codec_tag(file: DataFile, demuxer: str) -> str | None:
    """The container's name for the codec. PyAV names only those that it can decode."""
    if demuxer == "mov":
        return next((tag.decode("latin-1") for tag in _of_video_tracks(file, b"stsd", 12)), None)
    found = demuxer in _CODEC_TAGS and re.search(_CODEC_TAGS[demuxer], file.head(8192), re.DOTALL)
    return found[found.lastindex or 0].decode() if found else None
