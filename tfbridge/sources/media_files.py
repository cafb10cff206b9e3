"""Lists image or video files, and lets none vanish because of its suffix."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from tfbridge.errors import UnsupportedError, redacted
from tfbridge.storage import media
from tfbridge.storage.files import DataFile, StorageOptions
from tfbridge.storage.patterns import Choice, Files, is_data_file, listings
from tfbridge.storage.remote import is_remote
from tfbridge.storage.shard_sets import Listing
from tfbridge.storage.signatures import HEAD_BYTES, seems_to_be

# Of each unknown suffix. A folder may hold a million annotations.
_LOCAL_FILES_OPENED = 256
_REMOTE_FILES_OPENED = 4


class MediaKind:
    """Images or videos: whichever `wanted` accepts by name."""

    def __init__(self, wanted: Callable[[str], bool], options: StorageOptions) -> None:
        self._wanted, self.options = wanted, options
        self._word, self._suffixes, self._usual = (
            ("image", media.IMAGES, "PNG") if wanted("a.png") else ("video", media.VIDEOS, "MP4")
        )

    def listings(self, files: Files) -> list[Listing]:
        return listings(files, self.options, Choice(self._wanted, self._refuse_left_out))

    def includes(self, name: str) -> bool:
        """Whether a name is of this kind, even if it cannot be decoded."""
        return self._wanted(name) or media.suffix_of(name) in self._suffixes

    def _refuse_left_out(self, pattern: str, kept: list[str], left_out: list[str]) -> None:
        if not left_out:
            return
        example = f", such as *{os.path.splitext(kept[0])[1]}" if kept else ""
        others = f"to leave them out, give a glob that ends in the suffix to read{example}"
        if lost := list(self._undecodable(kept, left_out)):
            raise UnsupportedError.at(
                lost[0],
                f"{media.suffix_of(lost[0])} is not among the {self._word} formats that are read, "
                f"and {redacted(pattern)!r} holds {len(lost):,} such. Convert them to "
                f"{self._usual}; or, {others}",
            )
        for path, description in self._misnamed(left_out):
            raise UnsupportedError.at(
                path,
                f"this seems to be {description}, but its name does not say so. To read such "
                f"files, give them their suffix or name them in a list; {others}",
            )

    def _undecodable(self, kept: list[str], left_out: list[str]) -> Iterator[str]:
        suspects = [path for path in left_out if media.suffix_of(path) in self._suffixes]
        stems = {os.path.splitext(path)[0] for path in kept} if suspects else set()
        for path in suspects:
            suffix = media.suffix_of(path)
            accompanies = suffix in media.COMPANIONS or suffix == ".gif"  # a video's preview
            if not (accompanies and os.path.splitext(path)[0] in stems):
                yield path

    def _misnamed(self, left_out: list[str]) -> Iterator[tuple[str, str]]:
        opened: Counter[str] = Counter()
        for path in left_out:
            suffix = media.suffix_of(path)
            if suffix in media.ALL or not is_data_file(os.path.basename(path)):
                continue
            opened[suffix] += 1
            if opened[suffix] <= (_REMOTE_FILES_OPENED if is_remote(path) else _LOCAL_FILES_OPENED):
                with suppress(FileNotFoundError, PermissionError):
                    found = seems_to_be(DataFile.named(path, self.options).head(HEAD_BYTES))
                    if found and self._word in found:
                        yield path, found
