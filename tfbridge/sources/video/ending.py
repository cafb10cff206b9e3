"""Finds the cuts that FFmpeg takes for a video's end.

In a video that does not state its length, a cut exactly between two parts cannot be seen.
"""

from __future__ import annotations

from typing import BinaryIO

from tfbridge.sources.video.headers import atoms
from tfbridge.storage.files import DataFile

_FRAGMENT_ATOMS = (b"moof", b"mdat", b"sidx", b"styp")
_SEGMENT = 0x18538067
_LONGEST_OGG_PAGE = 65_307


def is_cut_short(file: DataFile, demuxer: str) -> bool:
    check = {
        "mov": _ends_inside_a_fragment,
        "avi": _ends_inside_a_chunk,
        "matroska": _ends_inside_an_element,
        "mpegts": _ends_inside_a_transport_packet,
        "ogg": _ends_inside_a_page,
        "mxf": _ends_before_its_footer,
        "asf": _ends_before_its_data,
    }.get(demuxer)
    if check is None:
        return False
    with file.open(read_ahead=False) as stream:
        return check(stream, file.stamp().size)


def _ends_inside_a_fragment(stream: BinaryIO, size: int) -> bool:
    outer = atoms(stream, 0, size)
    header = next(((start, end) for kind, start, end in outer if kind == b"moov"), (0, 0))
    if all(kind != b"mvex" for kind, _, _ in atoms(stream, *header)):
        return False  # not fragmented, so its index lists every packet
    # Cameras append data of their own, so an unknown kind of atom proves nothing.
    return any(
        (end > size and kind in (None, *_FRAGMENT_ATOMS)) or (end == size and kind == b"moof")
        for kind, _, end in outer
    )


def _ends_inside_a_chunk(stream: BinaryIO, size: int) -> bool:
    at, streamed = 0, False
    while at < size:
        stream.seek(at)
        head = stream.read(8)
        if at and not streamed and not head.startswith(b"RIFF"):  # a long file has several of these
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


def _ends_inside_a_transport_packet(stream: BinaryIO, size: int) -> bool:
    stream.seek(max(size - 3 * 204, 0))
    tail = stream.read(3 * 204)
    # Blu-ray puts 4 bytes before each packet, and broadcasts 16 after it. Recorders pad files.
    layouts = ((188, 188), (188, 192), (204, 204))
    return any(tail[-204:]) and all(tail[-last::-step][:3] != b"GGG" for last, step in layouts)


def _ends_inside_a_page(stream: BinaryIO, size: int) -> bool:
    stream.seek(max(size - _LONGEST_OGG_PAGE, 0))
    _, found, page = stream.read().rpartition(b"OggS\0")
    pieces = int.from_bytes(page[21:22])
    return bool(found) and len(page) < 22 + pieces + sum(page[22 : 22 + pieces])


def _ends_before_its_footer(stream: BinaryIO, size: int) -> bool:
    head = stream.read(64).ljust(64, b"\0")
    content = 17 + (head[16] & 0x7F if head[16] & 0x80 else 0)
    return int.from_bytes(head[content + 24 : content + 32]) >= size


def _ends_before_its_data(stream: BinaryIO, size: int) -> bool:
    """An ASF file's header is followed by its data, and each has its length after its name."""
    end = 0
    for _ in range(2):
        stream.seek(min(end + 16, size))
        end += int.from_bytes(stream.read(8), "little")
    return end > size
