"""Where a file or a store is, and how to reach it. Credentials are never part of that."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

import fsspec
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from pydantic import Field, ValidationInfo, field_validator, model_validator

from cubesep.errors import CubesepError, InputError, StoreError
from cubesep.options import Options

_CREDENTIAL_KEY = re.compile(r"secret|token|password|^key$|access_?key|storage_options", re.IGNORECASE)
_CREDENTIAL_IN_URL = re.compile(
    r"://[^/@]*:[^@]*@|://.*[?&][^=&]*(signature|token|key|credential|sig)[^=&]*=", re.IGNORECASE
)
_USE_AWS_SOURCES = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a profile"
_READ_AHEAD_BYTES = 1 << 16


class Location(Options):
    """A path or an fsspec URL. The other keys choose an S3 endpoint and identity."""

    url: str = Field(min_length=1)
    anon: bool = False
    profile: str | None = None
    endpoint_url: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return {"url": os.fspath(value)}
        if isinstance(value, dict):
            if any(_CREDENTIAL_KEY.search(str(key)) for key in value):
                raise ValueError(f"keys are refused, as recipes are stored with the results: {_USE_AWS_SOURCES}")
            return {"url" if key == "path" else key: item for key, item in value.items()}
        return value

    @field_validator("url", "endpoint_url")
    @classmethod
    def _no_credentials(cls, url: str) -> str:
        if _CREDENTIAL_IN_URL.search(url):
            raise ValueError(
                f"a URL with credentials is refused, as it would be stored with the results: {_USE_AWS_SOURCES}"
            )
        return url

    @field_validator("endpoint_url")
    @classmethod
    def _has_scheme(cls, url: str) -> str:
        if not re.fullmatch(r"https?://[\w.:\[\]-]+(/\S*)?", url):
            raise ValueError("must be a URL, as in https://HOST:PORT")
        return url

    @field_validator("url")
    @classmethod
    def _absolute(cls, url: str, info: ValidationInfo) -> str:
        """A relative path starts at the recipe's folder, or else at the working folder."""
        url, folder = url.removeprefix("file://"), (info.context or {}).get("folder", "")
        if "://" in url:
            return url
        if re.match(r"[A-Za-z0-9]{2,}:/|\$", url):
            raise ValueError(
                f"{url} is no plain path: a URL has two slashes, as in s3://bucket, and $VARIABLES are not expanded"
            )
        path = Path(url).expanduser()
        return f"{folder}/{url}" if "://" in folder and not path.is_absolute() else str(Path(folder, path).resolve())

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def is_s3(self) -> bool:
        return self.url.startswith(("s3://", "s3a://"))

    def at(self, url: str) -> Self:
        """Another URL, reached in the same way."""
        return self.model_copy(update={"url": url})

    @property
    def storage_options(self) -> dict[str, Any]:
        if not self.is_s3:
            return {}
        chosen = {name: getattr(self, name) for name in ("anon", "profile", "endpoint_url") if getattr(self, name)}
        return {**chosen, "use_listings_cache": False}  # a cached listing would hide what workers wrote

    def filesystem(self, *, asynchronous: bool = False, is_known: bool = False) -> tuple[Any, str]:
        """`is_known` says that the run has reached this place before, so that silence is an outage and no typo."""
        if self.is_local:
            return fsspec.filesystem("file"), self.url
        if self.is_s3:
            from cubesep.s3 import patient_s3  # slow to import, and folders never need it

            filesystem = patient_s3(is_known=is_known, asynchronous=asynchronous, **self.storage_options)
            return filesystem, self.url.partition("://")[2].rstrip("/")
        try:
            return fsspec.url_to_fs(self.url)
        except (ValueError, ImportError) as error:
            raise InputError(f"{self.url}: {error}; use a path, s3:// or a protocol that fsspec has here") from None

    @contextmanager
    def open(self, *, is_known: bool = False) -> Iterator[IO[bytes]]:
        """The file's bytes, decompressed if its name says so."""
        with self.explained():
            filesystem, path = self.filesystem(is_known=is_known)
            with filesystem.open(path, "rb", compression="infer", block_size=_READ_AHEAD_BYTES) as file:
                yield file

    def read_text(self) -> str:
        with self.open() as file:
            content = file.read()
        try:
            return content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{self.url} is not UTF-8 text: save it as UTF-8") from None

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn the errors of disks, S3 and networks into one line that names this place and the fix."""
        try:
            yield
        except (OSError, BotoCoreError, ClientError) as error:
            raise self._explanation(error) from error
        except ValueError as error:
            if not str(error).startswith("Invalid endpoint"):  # botocore's, for a bad one in the environment
                raise
            raise StoreError(f"{self.url}: AWS_ENDPOINT_URL must be a URL, as in https://HOST:PORT") from None

    def _explanation(self, error: Exception) -> CubesepError:
        if is_missing_bucket(error):
            return StoreError(
                f"{self.url}: the bucket '{self.url.split('/')[2]}' does not exist; create it, or fix the URL"
            )
        if isinstance(error, FileNotFoundError):
            return InputError(f"{self.url}: no such file; fix the path (relative ones start at the recipe's folder)")
        if isinstance(error, NoCredentialsError):
            return StoreError(f"{self.url}: no credentials were found; {_USE_AWS_SOURCES}, or give anon: true")
        if isinstance(error, PermissionError) and self.is_s3:
            return StoreError(f"{self.url}: access was denied, as for a wrong key or secret; {_USE_AWS_SOURCES}")
        reason = getattr(error, "strerror", None) or error
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return StoreError(f"{self.url}: {reason}; make room, then run again to resume")
        fix = "check the path and its permissions" if self.is_local else "check the endpoint and the network"
        return StoreError(f"{self.url}: {reason}; {fix}, then run again")


def is_missing_bucket(error: BaseException) -> bool:
    """s3fs raises the same error for a missing bucket as for a missing key; its cause tells them apart."""
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "NoSuchBucket"


def as_location(value: Any) -> Location:
    """A location from a path, a URL or a mapping."""
    return value if isinstance(value, Location) else Location.parse(value, "the location")
