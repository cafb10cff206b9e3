"""Puts files into the operating system's page cache, and takes them out."""

import os


def warm(files: list[str]) -> None:
    block = bytearray(1 << 20)
    for file in files:
        with open(file, "rb", buffering=0) as stream:
            while stream.readinto(block):
                pass


def evict(files: list[str]) -> None:
    for file in files:
        with open(file, "rb", buffering=0) as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
