"""Finds the file that a list's path means, though the list was made on another system."""

from __future__ import annotations

import os
import unicodedata
from contextlib import suppress


class Folder:
    """Where a list's paths start. One with a leading slash is absolute, or else starts here too."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._folded: dict[str, dict[str, list[str]]] = {}

    def exact(self, path: str) -> str | None:
        slashed = path.replace("\\", "/")
        for spelling in dict.fromkeys((path, slashed, slashed.lstrip("/"))):
            if os.path.isfile(file := os.path.join(self.path, spelling)):
                return file
        return None

    def in_any_case(self, path: str) -> str | None:
        """Windows and macOS would find it, so lists made there can differ from the disk."""
        path = path.replace("\\", "/")
        absolute = self._below("/", path) if path.startswith("/") else None
        return absolute or self._below(self.path, path)

    def _below(self, found: str, path: str) -> str | None:
        for part in filter(None, path.split("/")):
            if not os.path.exists(os.path.join(found, part)):
                matches = self._folded_names(found).get(folded(part), [])
                if len(matches) != 1:
                    return None
                part = matches[0]
            found = os.path.join(found, part)
        return found if os.path.isfile(found) else None

    def _folded_names(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._folded:
            names = self._folded[folder] = {}
            with suppress(OSError):
                for name in os.listdir(folder or os.curdir):
                    names.setdefault(folded(name), []).append(name)
        return self._folded[folder]


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
