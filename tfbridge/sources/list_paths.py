"""Finds the file that a list's path means, though the list was made on another system."""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from contextlib import suppress
from urllib.parse import quote

from tfbridge.storage import media
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import children
from tfbridge.storage.remote import is_remote, is_web


class Folder:
    """Where a list's paths start. One with a leading slash is absolute, or else starts here too."""

    def __init__(self, path: str, options: StorageOptions) -> None:
        self.path, self._options = path, options
        self._listed: dict[str, dict[str, bool] | None] = {}
        self._folded: dict[str, dict[str, list[str]]] = {}

    def exact(self, path: str) -> str | None:
        slashed = path.replace("\\", "/")
        if is_remote(path):
            return path if self._may_be_there(path) else None
        if is_remote(self.path):
            below = posixpath.normpath(slashed.lstrip("/"))
            root, mark, query = (
                self.path.partition("?") if is_web(self.path) else (self.path, "", "")
            )
            url = f"{root.rstrip('/')}/{quote(below) if is_web(root) else below}{mark}{query}"
            return url if self._may_be_there(url) else None
        for spelling in dict.fromkeys((path, slashed, slashed.lstrip("/"))):
            if os.path.isfile(file := os.path.join(self.path, spelling)):
                return file
        return None

    def in_any_case(self, path: str) -> str | None:
        """Windows and macOS would find it, so lists made there can differ from the disk."""
        if is_remote(self.path):
            return None
        path = path.replace("\\", "/")
        absolute = self._below("/", path) if path.startswith("/") else None
        return absolute or self._below(self.path, path)

    def _may_be_there(self, url: str) -> bool:
        """Asking for each file would take too long. Where no folder can be listed, a name that
        ends as media do is taken on trust."""
        folder, _, name = url.rpartition("/")
        if folder not in self._listed:
            self._listed[folder] = None
            try:
                self._listed[folder] = None if is_web(url) else children(folder, self._options)
            except FileNotFoundError:
                self._listed[folder] = {}
            except PermissionError:
                pass
        if (names := self._listed[folder]) is not None:
            return names.get(name) is False
        before, _, query = url.partition("?")
        return media.suffix_of(before) in media.ALL and not re.search(r"[\s,;|]", query)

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
