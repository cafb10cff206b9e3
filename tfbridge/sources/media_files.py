"""Lists image, sound or video files, and lets none vanish because of its suffix."""

from __future__ import annotations

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tfbridge.errors import UnsupportedError, redacted
from tfbridge.storage import media
from tfbridge.storage.files import DataFile, StorageOptions
from tfbridge.storage.patterns import Choice, Files, is_data_file, listings, local_path
from tfbridge.storage.remote import is_remote
from tfbridge.storage.shard_sets import Listing
from tfbridge.storage.signatures import HEAD_BYTES, seems_to_be

SYSTEM_FOLDERS = frozenset(
    ("__MACOSX", "__pycache__", "@eaDir", "#recycle", "lost+found", "$RECYCLE.BIN")
)
CLUTTER = re.compile(
    r"thumbs\.db|desktop\.ini|(desktop|favicon|folder|icon)\.ico|readme(\..*)?", re.IGNORECASE
)

# Of each unknown suffix. A folder may hold a million annotations.
_LOCAL_FILES_OPENED = 256
_REMOTE_FILES_OPENED = 4


@dataclass(frozen=True)
class MediaKind:
    """Images, sounds or videos. Called with a name, it tells if a folder would give that."""

    word: str
    usual_format: str
    read: frozenset[str]
    known: frozenset[str]

    def __call__(self, name: str) -> bool:
        return media.suffix_of(name) in self.read

    def includes(self, name: str) -> bool:
        """Whether a name is of this kind, even if it cannot be decoded."""
        return self(name) or (
            media.suffix_of(name) in self.known and not CLUTTER.fullmatch(os.path.basename(name))
        )

    def listings(self, files: Files, options: StorageOptions) -> list[Listing]:
        found = listings(files, options, Choice(self, partial(self._refuse_left_out, options)))
        return list(map(_without_system_folders, found))

    def _refuse_left_out(
        self, options: StorageOptions, pattern: str, kept: list[str], left_out: list[str]
    ) -> None:
        if not (left_out := _own(pattern, left_out)):
            return
        kept = _own(pattern, kept)
        if lost := list(self._undecodable(kept, left_out)):
            suffix, convert = media.suffix_of(lost[0]), f"convert them to {self.usual_format}"
            if suffix in media.ANIMATIONS | media.PROXIES:
                problem = f"is read as {self.word} only when it is named"
                convert = f"name them in a list or with a glob that ends in {suffix}"
            else:
                problem = f"is not among the {self.word} formats that are read"
            raise UnsupportedError.at(
                lost[0],
                f"{suffix} {problem}, and {redacted(pattern)!r} holds {len(lost):,} such. "
                f"To read them, {convert}{_to_leave_out(pattern, kept)}",
            )
        for path, description in self._misnamed(left_out, options):
            raise UnsupportedError.at(
                path,
                f"this seems to be {description}, but its name does not say so. To read such "
                f"files, give them their suffix or name them in a list"
                f"{_to_leave_out(pattern, kept)}",
            )

    def _undecodable(self, kept: list[str], left_out: list[str]) -> Iterator[str]:
        suspects = list(filter(self.includes, left_out))
        stems = {os.path.splitext(path)[0] for path in kept} if suspects else set()
        for path in suspects:
            if not (
                media.suffix_of(path) in media.COMPANIONS and os.path.splitext(path)[0] in stems
            ):
                yield path

    def _misnamed(self, left_out: list[str], options: StorageOptions) -> Iterator[tuple[str, str]]:
        opened: Counter[str] = Counter()
        for path in left_out:
            suffix = media.suffix_of(path)
            if suffix in media.ALL or not is_data_file(os.path.basename(path)):
                continue
            opened[suffix] += 1
            if opened[suffix] <= (_REMOTE_FILES_OPENED if is_remote(path) else _LOCAL_FILES_OPENED):
                with suppress(FileNotFoundError, PermissionError):
                    found = seems_to_be(DataFile.named(path, options).head(HEAD_BYTES))
                    if found and self.word in found:
                        yield path, found


IMAGE_FILES = MediaKind("image", "PNG", media.READ_IMAGES, media.IMAGES)
VIDEO_FILES = MediaKind("video", "MP4", media.READ_VIDEOS, media.VIDEOS)
SOUND_FILES = MediaKind("sound", "FLAC", media.READ_SOUNDS, media.SOUNDS)


def _own(pattern: str, paths: Sequence[str]) -> list[str]:
    """The paths that are in no system folder, other than one that the pattern names."""
    unasked = {name for name in SYSTEM_FOLDERS if name not in pattern}
    return [path for path in paths if unasked.isdisjoint(path.split("/"))]


def _without_system_folders(listing: Listing) -> Listing:
    if listing.names is None:  # named outright
        return listing
    if not (paths := _own(listing.pattern, listing.paths)):
        raise FileNotFoundError(
            f"no files match {redacted(listing.pattern)!r}, except in folders that the system "
            f"keeps, such as {redacted(listing.paths[0])!r}. To read those, name their folder"
        )
    return listing._replace(paths=paths)


def _to_leave_out(pattern: str, kept: list[str]) -> str:
    """Advice with the globs that match just `kept`."""
    if not kept:
        return ""
    if is_remote(pattern):
        path, directory = pattern, not re.search(r"[*?[]", pattern)
    else:
        directory = os.path.isdir(path := local_path(pattern))
    whole = redacted(pattern)
    if directory or whole.endswith("/"):
        whole = whole.rstrip("/") + "/**"
    if os.path.basename(whole) == "**":
        whole += "/*"
    stem, any_suffix = os.path.splitext(whole)
    globs = [
        (stem if fnmatch.fnmatchcase(suffix, any_suffix) else whole.rstrip("*?") + "*") + suffix
        for suffix in sorted({os.path.splitext(file)[1] for file in kept})
    ]
    advice = f". To leave them out, move them away or give these globs instead: {globs!r}"
    if directory and any(file.count("/") > path.rstrip("/").count("/") + 2 for file in kept):
        advice += '. With globs, labels="folder" means the folder that holds each file'
    return advice
