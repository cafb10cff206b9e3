"""gzip and zlib streams, read to their true end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from isal import igzip_lib

BLOCK_BYTES = 1 << 20
_READ_BYTES = 1 << 19
_MEMBER_HEADER_BYTES = 1 << 17  # isal needs a member's whole header in one piece
_FLAGS = {"gzip": igzip_lib.DECOMP_GZIP, "zlib": igzip_lib.DECOMP_ZLIB}


class BrokenStreamError(Exception):
    """Compressed data is damaged or cut short."""


def compression_of(head: bytes) -> str | None:
    """What the first bytes of a file say its compression is."""
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    if len(head) >= 2 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        return "zlib"
    return None


def read_blocks(stream: BinaryIO, compression: str | None) -> Iterator[bytes]:
    """A file's content in blocks of bounded size, through every member of a compressed one."""
    if compression is None:
        while block := stream.read(BLOCK_BYTES):
            yield block
        return
    pending = b""
    while True:
        while len(pending) < _MEMBER_HEADER_BYTES and (more := stream.read(_READ_BYTES)):
            pending += more
        if not pending:
            return
        member = igzip_lib.IgzipDecompressor(flag=_FLAGS[compression])
        while not member.eof:
            try:
                block = member.decompress(pending, BLOCK_BYTES)
            except igzip_lib.IsalError as error:  # type: ignore[misc]
                raise BrokenStreamError(f"the {compression} data is damaged ({error})") from None
            if block:
                yield block
            hungry = member.needs_input and not member.eof
            pending = stream.read(_READ_BYTES) if hungry else b""
            if hungry and not pending and not block:
                raise BrokenStreamError(f"the {compression} data is cut short")
        pending = member.unused_data
