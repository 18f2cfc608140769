"""Whole objects under one root, written atomically in a folder and on S3 alike."""

from __future__ import annotations

import errno
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from zarr.abc.store import Store as ZarrStore
from zarr.storage import FsspecStore, LocalStore

from cubesep.errors import InputError
from cubesep.location import Location, is_missing_bucket


class Objects:
    def __init__(self, location: Location) -> None:
        if not (location.is_local or location.is_s3):
            raise InputError(f"{location.url} cannot be a store: use a folder, or s3://bucket/prefix")
        self.location = location.at(location.url.rstrip("/"))
        self._filesystem, self._root = self.location.filesystem()

    def url(self, key: str) -> str:
        return f"{self.location.url}/{key}"

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    def get(self, key: str) -> bytes | None:
        with self.location.explained():
            try:
                return self._filesystem.cat_file(self._path(key))
            except FileNotFoundError as error:
                if is_missing_bucket(error):
                    raise
                return None

    def get_all(self, keys: Sequence[str]) -> list[bytes]:
        """Objects that are known to exist, fetched side by side."""
        with self.location.explained():
            ends = [None] * len(keys)
            return self._filesystem.cat_ranges([self._path(key) for key in keys], ends, ends, on_error="raise")

    def keys(self, folder: str) -> list[str]:
        return sorted(self.sizes(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of every object under a folder, apart from those still being written."""
        with self.location.explained():
            found = self._filesystem.find(self._path(folder), detail=True)
        whole = (path for path in found if not path.endswith((".partial", "/")))
        return {path[len(self._root) + 1 :]: found[path]["size"] for path in whole}

    def put_all(self, contents: Mapping[str, bytes]) -> None:
        """Write or replace objects, each whole or not at all."""
        with self.location.explained():
            if not self.location.is_local:
                self._filesystem.pipe({self._path(key): content for key, content in contents.items()})
                return
            for key, content in contents.items():
                with self._staged(key, content) as staged:
                    staged.replace(self._path(key))

    def create(self, key: str, content: bytes) -> bool:
        """Write an object unless it exists. Of several writers at once, exactly one gets True."""
        with self.location.explained():
            try:
                if self.location.is_local:
                    with self._staged(key, content) as staged:
                        os.link(staged, self._path(key))
                else:
                    self._filesystem.pipe_file(self._path(key), content, mode="create")
            except OSError as error:
                # SeaweedFS and MinIO refuse with EINVAL.
                if not (isinstance(error, FileExistsError) or error.errno == errno.EINVAL) or self.get(key) is None:
                    raise
                return False
        return True

    def delete(self, key: str) -> None:
        with self.location.explained():
            self._filesystem.rm_file(self._path(key))

    @contextmanager
    def _staged(self, key: str, content: bytes) -> Iterator[Path]:
        staged = Path(f"{self._path(key)}.{uuid.uuid4().hex}.partial")
        staged.parent.mkdir(parents=True, exist_ok=True)
        try:
            staged.write_bytes(content)
            yield staged
        finally:
            staged.unlink(missing_ok=True)

    def zarr_store(self, key: str, *, read_only: bool) -> ZarrStore:
        if self.location.is_local:
            return LocalStore(self._path(key), read_only=read_only)
        return FsspecStore(self.location.filesystem(asynchronous=True)[0], read_only=read_only, path=self._path(key))
