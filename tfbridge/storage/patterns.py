"""Turn what a user gives as `files` into the paths of data files."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

from tfbridge.errors import Error, printable, redacted
from tfbridge.storage import globs, remote, url_listing
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.scrubbing import scrubbed
from tfbridge.storage.shard_sets import Listing, require_whole_sets
from tfbridge.storage.staging import require_whole, unfinished_in

Files: TypeAlias = str | os.PathLike[str] | Iterable["Files"]

_URL = re.compile(r"(?:[a-z0-9]+::)*([a-z][a-z0-9+.-]+)://(.*)", re.IGNORECASE | re.DOTALL)
# Shard numbers have five digits, so a longer number is part of a name, such as a date.
_SHARDS = re.compile(r"(.*)@([0-9]{1,5})(\.[^@/]*)?", re.DOTALL)

_URLS_AT_A_TIME = 16

_INDEX_SUFFIXES = (".idx", ".index", ".tfindex")
_NON_DATA_SUFFIXES = (
    *_INDEX_SUFFIXES,
    *(".crc", ".md5", ".sha1", ".sha256"),
    *(".csv", ".html", ".md", ".rst", ".tsv", ".txt"),
    *(".ini", ".json", ".jsonl", ".pbtxt", ".toml", ".yaml", ".yml"),
    *(".ipynb", ".log", ".py", ".pyc", ".sh"),
    *(".bak", ".crdownload", ".gstmp", ".incomplete", ".lock", ".part", ".partial"),
    *(".swp", ".temp", ".tmp", "~"),
)
_NON_DATA_NAMES = re.compile(
    r"readme|licen[cs]e|copying|notice|thumbs\.db|(md5|sha1|sha256)sums"
    r"|_success|_(started|committed)_[0-9]+"
)


class Choice(NamedTuple):
    """Which files of a directory or glob to keep.

    `review` is shown the pattern, the files kept and those left out, and may refuse.
    """

    wanted: Callable[[str], bool]
    review: Callable[[str, list[str], list[str]], None] = lambda pattern, kept, left_out: None


_EVERYTHING = Choice(bool)


def resolve(
    files: Files, options: StorageOptions = None, *, wanted: Callable[[str], bool] | None = None
) -> tuple[str, ...]:
    """List the files that a path, glob, directory, `name@N`, URL or list of them names.

    Each pattern's matches are sorted bytewise, and lists keep their order. Directories and globs
    leave out hidden files and those whose base name `wanted` refuses (by default, names that are
    not data), unless the glob spells out a suffix. A file that is named outright is always kept.
    """
    found = listings(files, options, Choice(wanted or is_data_file))
    return tuple(path for listing in found for path in listing.paths)


def listings(files: Files, options: StorageOptions, choice: Choice) -> list[Listing]:
    """As `resolve`, with each pattern's files apart."""
    patterns = list(_flatten(files))
    if not patterns:
        raise FileNotFoundError("no files were given: the list of files is empty")
    urls = list(dict.fromkeys(filter(remote.is_remote, patterns)))
    remote.forget_listings()
    with ThreadPoolExecutor(_URLS_AT_A_TIME) as pool:
        listed = dict(
            zip(urls, pool.map(lambda url: _expand_url(url, options, choice), urls), strict=True)
        )
    found = [listed.get(pattern) or _expand(pattern, choice) for pattern in patterns]
    require_whole_sets(found)
    return found


def children(folder: str, options: StorageOptions) -> dict[str, bool]:
    """The names in a folder that are not hidden, each with whether it is a folder itself."""
    if not remote.is_remote(folder):
        return {entry.name: entry.is_dir() for entry in globs.entries_of(folder)}
    return url_listing.children(folder, options)


def require_outside(patterns: Iterable[str], outputs: Iterable[str]) -> None:
    """Refuse to write files that a directory or glob among `patterns` would then read."""
    # For each real folder that a pattern passes through, what is left to match below it.
    below: defaultdict[str, list[tuple[str, list[str]]]] = defaultdict(list)
    for pattern in patterns:
        if remote.is_remote(pattern) or os.path.isfile(path := local_path(pattern)):
            continue
        root, parts = globs.parts_of(path)
        for depth in range(len(parts)):
            rest = parts[depth - (depth > 0 and parts[depth - 1] == "**") :]
            for folder in globs.matches(root, parts[:depth]):
                below[os.path.realpath(folder)].append((pattern, rest))
    for output in outputs if below else ():
        real = PurePath(os.path.realpath(output))
        for parent in real.parents:
            for pattern, rest in below.get(str(parent), ()):
                if globs.fits(list(real.relative_to(parent).parts), rest):
                    problem = f"it would become part of the input, {pattern!r}; write it elsewhere"
                    raise Error.at(output, problem)


def base_name(path: str) -> str:
    """Of a file in an archive, its own and not the archive's."""
    return os.path.basename(
        remote.links_of(path)[1] if "::" in path and remote.is_remote(path) else path
    )


def is_index_file(name: str) -> bool:
    """Whether a name is that of a record index, as the tfrecord package and DALI write them."""
    return name.lower().endswith(_INDEX_SUFFIXES)


def shard_names(spec: str) -> tuple[str, ...]:
    """Spell out `name@N` or `name@N.ext` as TensorFlow does; any other name stands for itself."""
    match = _SHARDS.fullmatch(spec)
    if match is None:
        return (spec,)
    stem, count, suffix = match[1], int(match[2]), match[3] or ""
    if count == 0:
        raise ValueError(
            f"{redacted(spec)!r} names no shards: the number after @ must be at least 1"
        )
    return tuple(f"{stem}-{shard:05d}-of-{count:05d}{suffix}" for shard in range(count))


def local_path(path: str | os.PathLike[str]) -> str:
    """A path or file:// URL as a plain path, with `~` expanded."""
    text = os.fsdecode(path)
    url = _URL.fullmatch(text)
    if url is not None:
        if url[1].lower() != "file":
            raise ValueError(
                f"this must be a local file, not one of the {url[1]}:// URLs: "
                f"copy or mount {redacted(text)!r} and give its local path"
            )
        text = url[2].removeprefix("localhost") if url[2].startswith("localhost/") else url[2]
        # pathlib escapes its URLs and fsspec does not.
        if not os.path.lexists(text):
            text = unquote(text, errors="surrogateescape")
    elif redacted(text) != text:  # pathlib has taken one of its slashes
        raise ValueError(f"{redacted(text)!r} was a URL before it became a Path: give it as a str")
    return os.path.expanduser(text)


def is_data_file(name: str) -> bool:
    name = name.lower()
    return not (name.endswith(_NON_DATA_SUFFIXES) or _NON_DATA_NAMES.fullmatch(name))


def _flatten(files: object) -> Iterator[str]:
    if isinstance(files, str | bytes | os.PathLike):
        yield os.fsdecode(files)
    elif isinstance(files, set | frozenset):
        # A set's own order differs between processes, and every rank must see the same one.
        yield from sorted(_flatten(list(files)), key=os.fsencode)
    elif isinstance(files, Iterable) and not hasattr(files, "read"):
        for item in files:
            yield from _flatten(item)
    else:
        raise TypeError(
            "files must be a path, a glob, a directory or a list of these, not "
            + scrubbed(repr(files))
        )


def _expand(pattern: str, choice: Choice) -> Listing:
    path = local_path(pattern)
    if os.path.isfile(path):
        return Listing(pattern, (path,))
    root, parts = globs.parts_of(path)
    try:
        found = _matches(pattern, path, choice)
    except FileNotFoundError as error:
        missing = error
    else:
        folders = {file[: file.rfind(os.sep) + 1] for file in found.paths}
        _require_none_missing(folders, parts[-1])
        return found
    _require_none_missing(globs.matches(root, parts[:-1]), parts[-1] if parts else "")
    raise missing


def _require_none_missing(folders: Iterable[str], last_part: str) -> None:
    """Refuse a pattern that would match files which a writer left unfinished."""
    real = [os.path.realpath(folder) for folder in folders]
    if names := {file: os.path.basename(file) for file in unfinished_in(real)}:
        shards = set(shard_names(last_part))
        require_whole(
            real, [f for f, n in names.items() if n in shards or globs.fits([n], [last_part])]
        )


def _matches(pattern: str, path: str, choice: Choice) -> Listing:
    if os.path.isdir(path):
        return Listing(
            pattern, _choose(pattern, globs.files_under(path), choice), "*", directory=True
        )
    if os.path.exists(path):  # opening or reading it might never end
        raise ValueError(f"{pattern!r} is a pipe or a device; save its content to a file first")
    shards = shard_names(path)
    if shards != (path,) and not _is_glob_only(path, shards):
        return Listing(pattern, _existing_shards(pattern, shards))
    if not globs.WILDCARD.search(path):
        raise FileNotFoundError(f"no such file or directory: {pattern!r}{_where(path)}")

    root, parts = globs.parts_of(path)
    matches = set(globs.matches(root, parts))
    found = [match for match in matches if not os.path.isdir(match)]
    if matches and not found:
        raise FileNotFoundError(
            f"{pattern!r} matches only directories: for the files in them, give {pattern + '/**'!r}"
        )
    choice = _EVERYTHING if _names_its_kind(parts[-1]) else choice
    return Listing(pattern, _choose(pattern, found, choice), parts[-1])


def _expand_url(url: str, options: StorageOptions, choice: Choice) -> Listing:
    caches, own, outer = remote.links_of(url)
    found = url_listing.listing(
        url, tuple(caches + one + outer for one in shard_names(own)), options
    )
    if found.names is None:
        return found
    choice = _EVERYTHING if _names_its_kind(found.names) else choice
    return found._replace(paths=_choose(redacted(url), found.paths, choice))


def _is_glob_only(path: str, shards: tuple[str, ...]) -> bool:
    """Whether the @ belongs to a glob, as in `icon@2.*`, and not to a set of shards."""
    return bool(re.search(r"[*?]", path)) and not any(map(os.path.exists, shards))


def _names_its_kind(last_part: str) -> bool:
    """Whether a glob spells out a whole name or a suffix, and so asks for just what it matches."""
    suffix = os.path.splitext(last_part)[1]
    return not globs.WILDCARD.search(suffix or last_part)


def _existing_shards(pattern: str, shards: tuple[str, ...]) -> tuple[str, ...]:
    missing = [shard for shard in shards if not os.path.isfile(shard)]
    if missing:
        raise FileNotFoundError(
            f"{pattern!r} lacks {len(missing)} of its {len(shards)} shards: "
            f"{_some(missing)}{_where(missing[0])}"
        )
    return shards


def _choose(pattern: str, found: Iterable[str], choice: Choice) -> list[str]:
    paths = sorted(found, key=os.fsencode)
    chosen: list[str] = []
    left_out: list[str] = []
    for path in paths:
        (chosen if choice.wanted(base_name(path)) else left_out).append(path)
    choice.review(pattern, chosen, left_out)
    if chosen:
        return chosen
    if paths:
        raise FileNotFoundError(
            f"no files match {pattern!r}, except some that seem to be of another kind: "
            f"{_some(paths)}. To read those, give their names or a glob that ends in their suffix"
        )
    where = "" if remote.is_remote(pattern) else _where(local_path(pattern))
    raise FileNotFoundError(f"no files match {pattern!r}{where}")


def _some(paths: list[str]) -> str:
    return ", ".join(printable(redacted(path)) for path in paths[:3]) + ", ..." * (len(paths) > 3)


def _where(path: str) -> str:
    return "" if os.path.isabs(path) else f" (the current directory is {printable(os.getcwd())})"
