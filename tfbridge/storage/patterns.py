"""Turn what a user gives as `files` into the paths of data files."""

from __future__ import annotations

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

from tfbridge.errors import Error, printable, redacted
from tfbridge.storage import remote
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.scrubbing import scrubbed
from tfbridge.storage.shard_sets import Listing, require_whole_sets
from tfbridge.storage.staging import require_whole, unfinished_in

Files: TypeAlias = str | os.PathLike[str] | Iterable["Files"]

_URL = re.compile(r"(?:[a-z0-9]+::)*([a-z][a-z0-9+.-]+)://(.*)", re.IGNORECASE | re.DOTALL)
# Shard numbers have five digits, so a longer number is part of a name, such as a date.
_SHARDS = re.compile(r"(.*)@([0-9]{1,5})(\.[^@/]*)?", re.DOTALL)
_WILDCARD = re.compile(r"[*?]|\[.+\]")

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
# Hadoop and Beam keep unfinished shards in these.
_UNFINISHED_FOLDERS = ("_temporary", "beam-temp-")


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
        return {entry.name: entry.is_dir() for entry in _entries(folder)}
    if remote.is_web(folder):
        found = dict(_links(folder.rstrip("/") + "/", options))
    else:
        system, path = remote.locate(folder, options)
        found = {
            name.rpartition("/")[2]: entry["type"] == "directory"
            for entry in remote.with_retries(folder, lambda: system.ls(path, detail=True))
            if (name := entry["name"].strip("/")) != path.strip("/")
        }
    return {name: found[name] for name in found if not name.startswith((".", *_UNFINISHED_FOLDERS))}


def require_outside(patterns: Iterable[str], outputs: Iterable[str]) -> None:
    """Refuse to write files that a directory or glob among `patterns` would then read."""
    # For each real folder that a pattern passes through, what is left to match below it.
    below: defaultdict[str, list[tuple[str, list[str]]]] = defaultdict(list)
    for pattern in patterns:
        if remote.is_remote(pattern) or os.path.isfile(path := local_path(pattern)):
            continue
        root, parts = _glob_parts(path)
        for depth in range(len(parts)):
            rest = parts[depth - (depth > 0 and parts[depth - 1] == "**") :]
            for folder in _glob(root, parts[:depth]):
                below[os.path.realpath(folder)].append((pattern, rest))
    for output in outputs if below else ():
        real = PurePath(os.path.realpath(output))
        for parent in real.parents:
            for pattern, rest in below.get(str(parent), ()):
                if _fits(list(real.relative_to(parent).parts), rest):
                    problem = f"it would become part of the input, {pattern!r}; write it elsewhere"
                    raise Error.at(output, problem)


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
    root, parts = _glob_parts(path)
    try:
        found = _matches(pattern, path, choice)
    except FileNotFoundError as error:
        missing = error
    else:
        folders = {file[: file.rfind(os.sep) + 1] for file in found.paths}
        _require_none_missing(folders, parts[-1])
        return found
    _require_none_missing(_glob(root, parts[:-1]), parts[-1] if parts else "")
    raise missing


def _require_none_missing(folders: Iterable[str], last_part: str) -> None:
    """Refuse a pattern that would match files which a writer left unfinished."""
    real = [os.path.realpath(folder) for folder in folders]
    if names := {file: os.path.basename(file) for file in unfinished_in(real)}:
        shards = set(shard_names(last_part))
        require_whole(real, [f for f, n in names.items() if n in shards or _fits([n], [last_part])])


def _glob_parts(path: str) -> tuple[str, list[str]]:
    parts = [part for part in path.split(os.sep) if part]
    if path.endswith(os.sep) or os.path.isdir(path):
        parts += ["**", "*"]
    elif parts[-1:] == ["**"]:
        parts.append("*")
    return os.sep if os.path.isabs(path) else "", parts


def _fits(names: list[str], parts: list[str]) -> bool:
    """Whether a glob's parts would match a path that need not exist yet."""
    if not names or not parts:
        return not names and not parts
    if names[0] == parts[0]:
        return _fits(names[1:], parts[1:])
    if names[0].startswith(".") and not parts[0].startswith("."):
        return False
    if parts[0] == "**":
        return _fits(names, parts[1:]) or _fits(names[1:], parts)
    return fnmatch.fnmatchcase(names[0], parts[0]) and _fits(names[1:], parts[1:])


def _matches(pattern: str, path: str, choice: Choice) -> Listing:
    if os.path.isdir(path):
        return Listing(pattern, _choose(pattern, _files_under(path), choice), "*", directory=True)
    if os.path.exists(path):  # opening or reading it might never end
        raise ValueError(f"{pattern!r} is a pipe or a device; save its content to a file first")
    shards = shard_names(path)
    if shards != (path,) and not _is_glob_only(path, shards):
        return Listing(pattern, _existing_shards(pattern, shards))
    if not _WILDCARD.search(path):
        raise FileNotFoundError(f"no such file or directory: {pattern!r}{_where(path)}")

    root, parts = _glob_parts(path)
    matches = set(_glob(root, parts))
    found = [match for match in matches if not os.path.isdir(match)]
    if matches and not found:
        raise FileNotFoundError(
            f"{pattern!r} matches only directories: for the files in them, give {pattern + '/**'!r}"
        )
    choice = _EVERYTHING if _names_its_kind(parts[-1]) else choice
    return Listing(pattern, _choose(pattern, found, choice), parts[-1])


def _expand_url(url: str, options: StorageOptions, choice: Choice) -> Listing:
    system, path = remote.locate(url, options)
    web, shards = remote.is_web(url), shard_names(url)
    # On the web, ? starts a query, and only a slash tells a folder from a file.
    is_glob = "*" in url.partition("?")[0] if web else bool(_WILDCARD.search(path))
    if not (web and (is_glob or url.endswith("/"))):
        try:
            if remote.info(url, options)["type"] != "directory":
                return Listing(url, (url,))
            is_glob = False
        except (FileNotFoundError, PermissionError):  # some stores hide what is missing
            if not is_glob and shards == (url,):
                raise
            if not is_glob:
                for shard in (shards[0], shards[-1]):  # any other is missed when it is read
                    remote.info(shard, options)
                return Listing(url, shards)
    folder = _WILDCARD.split(path)[0].rpartition("/")[0] if is_glob else path.rstrip("/")
    names = path.rpartition("/")[2] if is_glob else "*"
    if _names_its_kind(names):
        choice = _EVERYTHING
    if web:
        parts = path[len(folder) + 1 :].split("/") if is_glob else ["**"]
        found = {*_linked(folder + "/", parts, options)}
    else:
        method = system.glob if is_glob else system.find
        listing = remote.with_retries(url, lambda: method(path, detail=True))
        # Consoles mark a folder with an empty object whose name ends in a slash.
        found = {n for n, info in listing.items() if info["type"] != "directory" and n[-1] != "/"}
    hidden = (".", *_UNFINISHED_FOLDERS)
    listed = [
        n for n in found if not any(p.startswith(hidden) for p in n[len(folder) :].split("/"))
    ]
    # Listings drop the scheme, and for some stores the host.
    prefix = url.rstrip("/").removesuffix(path.strip("/"))
    paths = _choose(redacted(url), [prefix + name.lstrip("/") for name in listed], choice)
    return Listing(url, paths, names or "*", directory=not is_glob)


def _linked(folder: str, parts: list[str], options: StorageOptions) -> Iterator[str]:
    """A glob over index pages. fsspec's own silently leaves out a page that fails to load."""
    deep = parts[0] == "**"
    rest = parts[1:] or ["*"] if deep else parts
    for name, is_folder in _links(folder, options):
        if is_folder and deep:
            yield from _linked(f"{folder}{name}/", parts, options)
        if fnmatch.fnmatchcase(unquote(name), unquote(rest[0] or "*")):
            if not is_folder and len(rest) == 1:
                yield folder + name
            elif is_folder and len(rest) > 1:
                yield from _linked(f"{folder}{name}/", rest[1:], options)


def _links(folder: str, options: StorageOptions) -> Iterator[tuple[str, bool]]:
    """The names on an index page, each with whether it is a folder."""
    system, _ = remote.locate(folder, options)
    for link in remote.with_retries(folder, lambda: system.ls(folder, detail=False)):
        name = link.removeprefix(folder).removeprefix("./")
        stem = name.removesuffix("/")
        # Other links lead elsewhere, or sort the page.
        if stem not in ("", ".", "..") and not re.search("[/?#]", stem):
            yield stem, name != stem


def _is_glob_only(path: str, shards: tuple[str, ...]) -> bool:
    """Whether the @ belongs to a glob, as in `icon@2.*`, and not to a set of shards."""
    return bool(re.search(r"[*?]", path)) and not any(map(os.path.exists, shards))


def _names_its_kind(last_part: str) -> bool:
    """Whether a glob spells out a whole name or a suffix, and so asks for just what it matches."""
    suffix = os.path.splitext(last_part)[1]
    return not _WILDCARD.search(suffix or last_part)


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
        (chosen if choice.wanted(os.path.basename(path)) else left_out).append(path)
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


def _glob(folder: str, parts: list[str]) -> Iterator[str]:
    """Match one part at a time, so that a real name with brackets wins wherever it stands."""
    if not parts:
        yield folder
    elif parts[0] == "**":
        for below in _folders_under(folder, set()):
            yield from _glob(below, parts[1:])
    elif os.path.lexists(literal := os.path.join(folder, parts[0])):
        yield from _glob(literal, parts[1:])
    elif _WILDCARD.search(parts[0]):
        for entry in _entries(folder, hidden=parts[0].startswith(".")):
            if fnmatch.fnmatchcase(entry.name, parts[0]):
                yield from _glob(os.path.join(folder, entry.name), parts[1:])


def _files_under(folder: str) -> Iterator[str]:
    for below in _folders_under(folder, set()):
        yield from (os.path.join(below, e.name) for e in _entries(below) if not e.is_dir())


def _folders_under(folder: str, visited: set[str]) -> Iterator[str]:
    """A folder and all below it, each once however many links lead to it."""
    real = os.path.realpath(folder)
    if real not in visited:
        visited.add(real)
        yield folder
        for entry in _entries(folder):
            if entry.is_dir():
                yield from _folders_under(os.path.join(folder, entry.name), visited)


def _entries(folder: str, *, hidden: bool = False) -> list[os.DirEntry[str]]:
    if not os.path.isdir(folder or os.curdir):
        return []
    with os.scandir(folder or os.curdir) as listing:
        entries = [entry for entry in listing if _is_listed(entry, hidden)]
    return sorted(entries, key=lambda entry: os.fsencode(entry.name))


def _is_listed(entry: os.DirEntry[str], hidden: bool) -> bool:
    if entry.name.startswith(".") and not hidden:
        return False
    if entry.is_dir():
        return not entry.name.startswith(_UNFINISHED_FOLDERS)
    # A dangling link stays, so that missing data is an error and not a smaller dataset.
    return entry.is_file() or entry.is_symlink()


def _some(paths: list[str]) -> str:
    return ", ".join(printable(redacted(path)) for path in paths[:3]) + ", ..." * (len(paths) > 3)


def _where(path: str) -> str:
    return "" if os.path.isabs(path) else f" (the current directory is {printable(os.getcwd())})"
