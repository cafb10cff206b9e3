"""The containers that are read, known by their first bytes.

None of them can send FFmpeg to another file, as a playlist would.
"""

from __future__ import annotations

import re

_START = rb"\0{2,4}\x01"
_SIGNATURES = {  # by FFmpeg's name for the demuxer, the more certain first
    "avi": rb"RIFF....A[VM][IV]",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "mov": rb"....(ftyp|moov|mdat|free|skip|wide|pnot)",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "flv": rb"FLV\x01",
    "ogg": rb"OggS",
    "nut": rb"nut/multimedia container",
    "ivf": rb"DKIF",
    "yuv4mpegpipe": rb"YUV4MPEG2",
    "mxf": rb"\x06\x0e\x2b\x34\x02\x05\x01\x01\x0d\x01\x02",
    "gxf": rb"\0\0\0\0\x01\xbc",
    "wtv": rb"\xb7\xd8\x00\x20\x37\x49\xda\x11",
    "rm": rb"\.RMF\0",
    "swf": rb"[FC]WS[\x01-\x1f]",
    "gif": rb"GIF8[79]a",
    "apng": rb"\x89PNG.*acTL",
    "roq": rb"\x84\x10\xff\xff\xff\xff",
    "film_cpk": rb"FILM\0",
    "smjpeg": rb"\0\nSMJPEG",
    "mjpeg": rb"--[ -~]+\r\n(?i:content-type: *image/jpeg)",  # as network cameras send it
    "dv": rb"\x1f\x07\x00[\x3f\xbf]",
    "dirac": rb"BBCD\0",
    "dnxhd": rb"\0\0(\x02\x80[\x01\x02]|..\x03[\0\x01][\x80-\x83]\xa0)",
    "mpeg": _START + rb"\xba",
    "mpegvideo": _START + rb"\xb3",
    "m4v": _START + rb"([\xb0\xb5]|[\x00-\x1f]\0\0\x01[\x20-\x2f])",
    "hevc": _START + rb"[\x40\x42\x46\x4e]\x01",
    "h264": _START + rb"[\x06\x09\x27\x47\x67\x01\x21\x41\x61\x25\x45\x65]",
    "obu": rb"\x12\x00\x0a",
    # A recording may start inside a packet. Blu-ray adds 4 bytes to each, and broadcasts 16.
    "mpegts": rb"(?=.*?\0).{0,203}?G((.{187}G){3}|(.{191}G){3}|(.{203}G){3})",
}
# These starts say too little, or are a still picture's too, so the name must agree.
_NAMED_SIGNATURES = {
    "mjpeg": ((".mjpeg", ".mjpg"), rb"\xff\xd8\xff"),
    "h263": ((".h263",), rb"\0\0[\x80-\x83]"),
    "h261": ((".h261",), rb"\0\x01[\0-\x0f]"),
}


def demuxer_for(name: str, head: bytes) -> str | None:
    """Chosen here and never guessed by FFmpeg, which also finds streams in a file's wreckage."""
    for demuxer, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return demuxer
    for demuxer, (suffixes, signature) in _NAMED_SIGNATURES.items():
        if name.lower().endswith(suffixes) and re.match(signature, head):
            return demuxer
    return None
