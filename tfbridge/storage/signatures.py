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
    (0, b"\x28\xb5\x2f\xfd", "zstd data; decompress it first"),
    (0, b"\xfd7zXZ\x00", "xz data; decompress it first"),
    (4, b"1AY&SY", "bzip2 data; decompress it first"),
    (0, b"PAR1", "a Parquet file"),
    (0, b"\x93NUMPY", "a NumPy array"),
    (0, b"\x89PNG", "a PNG image"),
    (0, b"\xff\xd8\xff", "a JPEG image"),
    (4, b"ftyp", "an MP4 or QuickTime video"),
    (8, b"AVI ", "an AVI video"),
    (0, b"\x1a\x45\xdf\xa3", "a Matroska or WebM video"),
)


def seems_to_be(head: bytes) -> str | None:
    """A description of a file from its first bytes, if they are of a well-known kind."""
    for offset, signature, description in _SIGNATURES:
        if head.startswith(signature, offset):
            return description
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head[:HEAD_BYTES])
    except UnicodeDecodeError:
        return None
    if text.lstrip().lower().startswith(("<!doctype html", "<html", "<head", "<body", "<?xml")):
        return "an HTML or XML page, perhaps from a failed download"
    return "text" if len(text) >= 4 and "".join(text.split()).isprintable() else None
