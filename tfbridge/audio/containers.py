"""Sees that a sound file is whole. libsndfile would give the part of it that is there."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

from tfbridge.errors import CorruptDataError, Error, UnsupportedError
from tfbridge.storage.signatures import HEAD_BYTES, seems_to_be

CONVERT = "convert it with `ffmpeg -i FILE out.flac`"
RESTORE = 'fetch it again, or pass on_error="skip"'

# What writers that cannot seek put in place of a size.
_STREAMED_SIZES = (0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x7FFF0000, 0x80000000)
_FLAC_HEADER_BYTES = 42
_OGG_HEADER = struct.Struct("<4sxB20xB")  # mark, flags, segments
_OGG_FIRST_PAGE, _OGG_LAST_PAGE = 2, 4
# kbit/s of layer III, for MPEG 1 and for the later versions.
_BIT_RATES = (
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
)
_MPEG_RATES = 44100, 48000, 32000, 0
_MP3_TAGS = b"TAG", b"APETAGEX", b"LYRICSBEGIN"
_COUNT_AND_SIZE = 3  # flags of a Xing header


class BadSound(Exception):
    def __init__(self, kind: type[Error], problem: str) -> None:
        super().__init__(problem)
        self.kind = kind


class Whole(NamedTuple):
    """What to decode, and its frames where the decoder would only guess them."""

    data: bytes
    frames: int | None = None


def cut_short() -> BadSound:
    return BadSound(CorruptDataError, f"the sound is cut short or damaged; {RESTORE}")


def _joined() -> BadSound:
    return BadSound(UnsupportedError, f"this is several files or streams in one; {CONVERT}")


def format_of(head: bytes) -> str | None:
    """A tag may hide the rest of the head, and then it is taken for MP3."""
    start = _after_tags(head, 0)
    if head.startswith((b"RIFF", b"RF64"), start) and head.startswith(b"WAVE", start + 8):
        return "WAV"
    for mark, name in ((b"fLaC", "FLAC"), (b"OggS", "Ogg"), (b"NIST_1A", "SPHERE")):
        if head.startswith(mark, start):
            return name
    return "MP3" if start or _mp3_frame(head, _after_zeros(head, 0)) else None


def checked(data: bytes) -> Whole:
    """Zeros may follow the file, as they do in a padded row."""
    if not data:
        raise BadSound(CorruptDataError, f"the sound file is empty; {RESTORE}")
    format, start = format_of(data), _after_tags(data, 0)
    if format is None:
        seems = seems_to_be(data[:HEAD_BYTES])
        may_be_sound = not seems or seems.endswith(("sound", "video"))
        advice = f"if it holds sound, {CONVERT}" if may_be_sound else f"it seems to be {seems}"
        raise BadSound(UnsupportedError, f"this is no plain WAV, FLAC, MP3 or Ogg; {advice}")
    if format == "MP3":
        return _checked_mp3(data[_after_zeros(data, start) :])
    data = data[start:]
    if format == "WAV":
        return Whole(_checked_wav(data))
    if format == "Ogg":
        return Whole(data[: _end_of_ogg(data)])
    if format == "SPHERE" and (count := re.search(rb"sample_count -i (\d{1,15})", data[:1024])):
        return Whole(data, int(count[1]))
    if len(data) < _FLAC_HEADER_BYTES:
        raise cut_short()
    if data.find(b"fLaC\0\0\0\x22", 4) > 0:
        raise _joined()
    has_tag = data[-128:].startswith(b"TAG") and not any(data[22:26])
    return Whole(data[:-128] if has_tag else data)  # FLAC's header has its length, or zeros


def _after_tags(data: bytes, at: int) -> int:
    while data.startswith(b"ID3", at) and len(head := data[at : at + 10]) == 10:
        size = sum((byte & 127) << 7 * place for place, byte in enumerate(head[:5:-1]))
        at += 10 + size + 10 * bool(head[5] & 16)
    return at


def _after_zeros(data: bytes, at: int) -> int:
    return len(data) - len(data[at:].lstrip(b"\0")) if data.startswith(b"\0", at) else at


def _checked_wav(data: bytes) -> bytes:
    at = 12
    while not data.startswith(b"data", at):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        if data.startswith(b"fmt ", at) and data.startswith((b"\x50\0", b"\x55\0"), at + 8):
            raise BadSound(UnsupportedError, f"this is MPEG sound inside WAV; {CONVERT}")
        at += 8 + size + size % 2
        if at >= len(data) or not data[at]:
            raise cut_short()
    size, left = int.from_bytes(data[at + 4 : at + 8], "little"), len(data) - at - 8
    if data.startswith(b"ds64", 12):
        size = int.from_bytes(data[28:36], "little")
        if not size and any(data[at + 8 :]):  # it was written to a pipe
            return data[:28] + left.to_bytes(8, "little") + data[36:]
    elif size in _STREAMED_SIZES and left >= 0:
        return data
    if size > left:
        raise cut_short()
    is_unfinished = not size and int.from_bytes(data[4:8], "little") <= at and any(data[at + 8 :])
    return data[: at + 4] + b"\xff" * 4 + data[at + 8 :] if is_unfinished else data


def _end_of_ogg(data: bytes) -> int:
    at = flags = streams = 0
    while data.startswith(b"OggS", at) and at + _OGG_HEADER.size <= len(data):
        _, flags, segments = _OGG_HEADER.unpack_from(data, at)
        streams += bool(flags & _OGG_FIRST_PAGE)
        at += _OGG_HEADER.size
        at += segments + sum(data[at : at + segments])
    if at > len(data) or (not flags & _OGG_LAST_PAGE and _after_zeros(data, at) < len(data)):
        raise cut_short()
    if streams > 1:
        raise _joined()
    if not flags & _OGG_LAST_PAGE:
        problem = f"this Ogg file has no end mark, so it may be cut short; if it is not, {CONVERT}"
        raise BadSound(UnsupportedError, problem)
    return at


def _mp3_frame(data: bytes, at: int) -> tuple[int, int] | None:
    """The bytes and samples of the frame that starts here."""
    if len(head := data[at : at + 4]) < 4 or head[0] != 255 or head[1] & 0xE6 != 0xE2:
        return None
    halvings = (2, None, 1, 0)[head[1] >> 3 & 3]
    bit_rate, rate = _BIT_RATES[bool(halvings)][head[2] >> 4], _MPEG_RATES[head[2] >> 2 & 3]
    if halvings is None or not bit_rate or not rate:
        return None
    samples = 576 if halvings else 1152
    return samples * 125 * bit_rate // (rate >> halvings) + (head[2] >> 1 & 1), samples


def _checked_mp3(data: bytes) -> Whole:
    if not (first := _mp3_frame(data, 0)):
        if len(data) < 4:
            raise cut_short()
        raise BadSound(UnsupportedError, f"what follows this file's tag is not MP3; {CONVERT}")
    xing = re.search(rb"(?:Xing|Info)(.{4}).{4}(.{4})", data[:52], re.DOTALL)
    if xing and xing[1][3] & _COUNT_AND_SIZE == _COUNT_AND_SIZE:
        if (size := int.from_bytes(xing[2])) > len(data) + 128:  # some count the closing tag
            raise cut_short()
        if size and _mp3_frame(data, _after_tags(data, size + 128 * data.startswith(b"TAG", size))):
            raise _joined()
    if xing and xing[1][3] & 1:
        return Whole(data)
    at = count = 0
    while frame := _mp3_frame(data, at):
        end, count = at + frame[0], count + 1
        at = _after_tags(data, end)
    if end > len(data) or not (
        data.startswith(_MP3_TAGS, at) or _after_zeros(data, at) >= len(data)
    ):
        raise cut_short()
    # The decoder guesses a length from the file's size and its first frame, and stops there.
    return Whole(
        data[:end].ljust((count + 2) * (first[0] + 1), b"\0"), (count - bool(xing)) * first[1]
    )
