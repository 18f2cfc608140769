"""Finding input files by pattern, telling whether they have changed, and reading their headers once."""

from __future__ import annotations

import re
import stat
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from cubesep.errors import InputError
from cubesep.formats.header import MapHeader, read_header
from cubesep.formats.maps import MapFile
from cubesep.store.records import digest

_REALIZATION = re.compile(r"\{realization(?::[0-9]*d?)?\}")
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "Content-MD5", "mtime", "LastModified", "Last-Modified", "created")
_HEADER_READERS = 8


class Found(NamedTuple):
    """A file that exists. Its identity changes whenever its content may have."""

    file: MapFile
    identity: str


class Finder:
    """Lists each folder of realizations once, however many channels and splits share it."""

    def __init__(self) -> None:
        self._listings: dict[tuple[str, int], dict[str, Any]] = {}

    def one(self, pattern: MapFile, channel: str = "{channel}") -> Found:
        file = pattern.at(pattern.url.replace("{channel}", channel))
        with file.explained():
            filesystem, path = file.filesystem()
            return _found(file, None if file.is_local else filesystem.info(path))

    def realizations(self, pattern: MapFile, channel: str, key: str) -> dict[int, Found]:
        """The files that match a pattern, by number. `{realization}` stands for digits, padded or not."""
        first, *rest = (piece.replace("{channel}", channel) for piece in _REALIZATION.split(pattern.url))
        if not rest:
            raise InputError(f"{key}: {pattern.url} needs {{realization}} where the realization's number stands")
        folder, _, start = first.rpartition("/")
        matcher = re.compile(re.escape(start) + r"(?P<n>[0-9]{1,18})" + "0*(?P=n)".join(map(re.escape, rest)))
        found: dict[int, Found] = {}
        for name, details in self._listing(pattern.at(folder), 1 + "".join(rest).count("/")).items():
            if match := matcher.fullmatch(name):
                file, number = pattern.at(f"{folder}/{name}"), int(match["n"])
                if number in found:
                    raise InputError(
                        f"{file.url} and {found[number].file.url} are both realization {number}: remove one"
                    )
                with file.explained():
                    found[number] = _found(file, None if file.is_local else details)
        return found

    def _listing(self, folder: MapFile, depth: int) -> dict[str, Any]:
        if (folder.url, depth) not in self._listings:
            with folder.explained():
                filesystem, root = folder.filesystem()
                if folder.is_local:  # unlike fsspec's walk, this follows links to folders
                    listing = {str(path): None for path in Path(root).glob("/".join("*" * depth))}
                else:
                    listing = filesystem.find(root, maxdepth=depth, detail=True)
            self._listings[folder.url, depth] = {path[len(root) + 1 :]: listing[path] for path in sorted(listing)}
        return self._listings[folder.url, depth]


def _found(file: MapFile, details: Mapping[str, Any] | None) -> Found:
    version: list[Any]
    if details is None:
        status = Path(file.url).stat()
        is_file, version = stat.S_ISREG(status.st_mode), [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    else:
        is_file = details["type"] == "file"
        version = [
            details["size"],
            next((str(details[key]).strip('"') for key in _VERSION_KEYS if key in details), None),
        ]
    if not is_file:
        raise InputError(f"{file.url} is a folder: name the file")
    return Found(file, digest(file.url, version))


class Headers:
    """The headers of input files. Those that a store knows from an earlier run are not read again."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._known = dict(known)
        self.new: dict[str, MapHeader] = {}

    def of(self, files: Iterable[Found]) -> list[MapHeader]:
        files = list(files)
        unread = {found.identity: found.file for found in files if found.identity not in self._known}
        pool = ThreadPoolExecutor(1 if all(file.is_local for file in unread.values()) else _HEADER_READERS)
        try:
            read = dict(zip(unread, pool.map(read_header, unread.values()), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        self.new |= read
        self._known |= read
        as_stored = (self._known[found.identity] for found in files)
        return [
            MapHeader._make(tuple(fact) if isinstance(fact, list) else fact for fact in facts) for facts in as_stored
        ]
