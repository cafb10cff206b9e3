"""Recognises files that were given as something they are not."""

from __future__ import annotations

import codecs

HEAD_BYTES = 1024

_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (0, b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
    (512, b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
    (0, b"PK\x03\x04", "a ZIP archive; unpack it first"),
    (0, b"PK\x05\x06", "a ZIP archive; unpack it first"),
    (257, b"ustar", "a tar archive; unpack it first"),
    (0, b"PAR1", "a Parquet file"),
    (0, b"\x93NUMPY", "a NumPy array"),
    (0, b"\x89PNG", "a PNG image"),
    (0, b"\xff\xd8\xff", "a JPEG image"),
    (4, b"ftyp", "an MP4 or QuickTime video"),
    (8, b"WAVE", "a WAV sound"),
    (0, b"fLaC", "a FLAC sound"),
    (0, b"ID3", "an MP3 sound"),
    (8, b"AVI ", "an AVI video"),
    (0, b"\x1a\x45\xdf\xa3", "a Matroska or WebM video"),
    (0, b"\x00\x00\x01\xba", "an MPEG video"),
    (0, b"\x00\x00\x01\xb3", "an MPEG video"),
    (0, b"FLV\x01", "a Flash video"),
    (0, b"\x30\x26\xb2\x75\x8e\x66\xcf\x11", "a Windows Media video"),
    (0, b"\x06\x0e\x2b\x34\x02\x05\x01\x01", "an MXF video"),
    (0, b"YUV4MPEG2", "a Y4M video"),
)
_CODECS = (
    (0, b"\x28\xb5\x2f\xfd", "zstd"),
    (0, b"\xfd7zXZ\x00", "xz"),
    (4, b"1AY&SY", "bzip2"),
    (0, b"\x04\x22\x4d\x18", "LZ4"),
    (0, b"\x89LZO", "LZO"),
    (4, b"sNaPpY", "Snappy"),
)
_LARGEST_SNAPPY_BLOCK = 1 << 23  # both write 256 KiB by default


def other_codec(head: bytes) -> str | None:
    """The name of a compression that is not ours to inflate."""
    for offset, signature, name in _CODECS:
        if head.startswith(signature, offset):
            return name
    # TensorFlow puts each block's stored length before it, and Hadoop two lengths.
    is_hadoop = 0 < int.from_bytes(head[:4]) <= _LARGEST_SNAPPY_BLOCK and _is_snappy_block(head[4:])
    return "Snappy" if is_hadoop or _is_snappy_block(head) else None


def _is_snappy_block(head: bytes) -> bool:
    """A big-endian length, then a varint of the length inflated that fits it, then a literal."""
    stored, inflated = int.from_bytes(head[:4]), 0
    for place, byte in enumerate(head[4:8]):
        inflated |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            fits = 12 <= inflated <= _LARGEST_SNAPPY_BLOCK
            fits &= max(inflated // 22, 8) <= stored <= 32 + inflated + inflated // 6
            return fits and head[5 + place : 6 + place] != b"" and head[5 + place] & 3 == 0
    return False


def seems_to_be(head: bytes) -> str | None:
    """A description of a file from its first bytes, if they are of a well-known kind."""
    for offset, signature, description in _SIGNATURES:
        if head.startswith(signature, offset):
            return description
    if codec := other_codec(head):
        return f"{codec} data; decompress it first"
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head[:HEAD_BYTES])
    except UnicodeDecodeError:
        return None
    if text.lstrip().lower().startswith(("<!doctype html", "<html", "<head", "<body", "<?xml")):
        return "an HTML or XML page, perhaps from a failed download"
    return "text" if len(text) >= 4 and "".join(text.split()).isprintable() else None
