"""Files that a writer holds in SWMR mode."""

from __future__ import annotations

from tfbridge.storage.files import DataFile

_SIGNATURE, _SWMR_WRITER = b"\x89HDF\r\n\x1a\n", 0b100

BEHIND_ANOTHER = (
    "which a SWMR writer holds, so it cannot be read by reference; read that dataset "
    "itself, or wait until the writer has closed the file"
)


def is_live(file: DataFile) -> bool:
    """Whether a local file is marked as held by a writer that allows readers (SWMR)."""
    if file.remote:
        return False
    with file.open() as stream:
        start = 0
        while len(head := stream.read(12)) == 12:
            if head.startswith(_SIGNATURE):
                version, flags = head[8], head[11]
                return version >= 3 and bool(flags & _SWMR_WRITER)
            start = stream.seek(max(2 * start, 512))  # past a user block
    return False
