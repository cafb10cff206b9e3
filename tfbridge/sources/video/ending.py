"""Finds a cut in a video that was written as a stream, and so does not state its length.

FFmpeg takes such a cut for the end. One that falls exactly between two parts cannot be seen.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from tfbridge.storage.files import DataFile

_FRAGMENT_ATOMS = (b"moof", b"mdat", b"sidx", b"styp")
_SEGMENT = 0x18538067


def is_cut_short(file: DataFile, demuxer: str) -> bool:
    size = file.stamp().size
    with file.open(read_ahead=False) as stream:
        if "mov" in demuxer:
            return _ends_inside_a_fragment(stream, size)
        return (_ends_inside_a_chunk if demuxer == "avi" else _ends_inside_an_element)(stream, size)


def _atoms(stream: BinaryIO, start: int, stop: int) -> Iterator[tuple[bytes | None, int, int]]:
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


def _ends_inside_a_fragment(stream: BinaryIO, size: int) -> bool:
    atoms = _atoms(stream, 0, size)
    header = next(((start, end) for kind, start, end in atoms if kind == b"moov"), (0, 0))
    if all(kind != b"mvex" for kind, _, _ in _atoms(stream, *header)):
        return False  # not fragmented, so its index lists every packet
    # Cameras append data of their own, so an unknown kind of atom proves nothing.
    return any(
        (end > size and kind in (None, *_FRAGMENT_ATOMS)) or (end == size and kind == b"moof")
        for kind, _, end in atoms
    )


def _ends_inside_a_chunk(stream: BinaryIO, size: int) -> bool:
    at, streamed = 0, False
    while at < size:
        stream.seek(at)
        head = stream.read(8)
        if not streamed and not head.startswith(b"RIFF"):  # a long file has several of these
            return False
        length = int.from_bytes(head[4:], "little")
        if length == 2**32 - 1:  # unknown, so its kind and its children follow
            length, streamed = 4, True
        if at + 8 + length > size:
            return True
        at += 8 + length + length % 2
    return False


def _ends_inside_an_element(stream: BinaryIO, size: int) -> bool:
    at = 0
    while at < size:
        stream.seek(at)
        head = stream.read(16).ljust(18, b"\x80")
        name_width = 9 - head[0].bit_length()
        width = 9 - head[name_width].bit_length()
        if name_width > 4 or width > 8:
            return False  # not an element, which is for FFmpeg to judge
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[name_width : name_width + width]) & unknown
        at += name_width + width
        if length != unknown:  # otherwise its children follow
            at += length
            if int.from_bytes(head[:name_width]) == _SEGMENT:
                break
    return at > size
