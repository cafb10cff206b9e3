"""Records in a stream that comes in pieces. The first byte says how large those are."""

import struct

from tfbridge import native

TRACED = ()
_MOST_BYTES = 1 << 16


def _masked(content):
    crc = native.crc32c(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _ends(content):
    """Of the frames that are whole, up to the first whose header is wrong."""
    ends = [0]
    while len(header := content[ends[-1] : ends[-1] + 12]) == 12:
        size, crc = struct.unpack("<QI", header)
        if crc != _masked(header[:8]) or ends[-1] + size + 16 > len(content):
            break
        ends.append(ends[-1] + size + 16)
    return ends


def run(data):
    """Returns whether all of it was frames."""
    if not data:
        return False
    step, content = data[0] + 1, data[1:]
    framer, ends = native.Framer(_MOST_BYTES, _MOST_BYTES), [0]
    for start in range(0, len(content), step):
        piece = memoryview(content[start : start + step])
        while piece and not framer.is_stuck:
            piece = piece[framer.feed(piece) :]
            if framer.ready_bytes:
                ends += framer.take()[1][1:].tolist()
    assert ends == _ends(content)
    assert content[ends[-1] :].startswith(framer.rest())
    return ends[-1] == len(content)


def seeds():
    frames = b"".join(native.frame_record(bytes(size)) for size in (0, 5, 84, 1000, 5))
    return (bytes([step]) + frames for step in (0, 6, 11, 15, 255))
