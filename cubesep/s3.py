"""S3 that waits out an outage, for a set time, and then gives up with one line. A wrong endpoint fails at once."""

from __future__ import annotations

import asyncio
import atexit
import math
import os
import random
import sys
import time
from concurrent import futures
from typing import Any, ClassVar

import s3fs
from botocore import exceptions
from s3fs.core import S3_RETRYABLE_ERRORS

from cubesep.errors import InputError, StoreError

_WAIT_VARIABLE = "CUBESEP_S3_WAIT_SECONDS"
_DEFAULT_WAIT_SECONDS, _FIRST_CONTACT_SECONDS = 60, 1
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 3
_NOTICE_AFTER_SECONDS = 5
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_CODES = {"RequestTimeout", "ConditionalRequestConflict", "IncompleteBody"}


class PatientS3(s3fs.S3FileSystem):
    """botocore counts attempts, with random pauses, so it promises no length of outage. This counts seconds.

    An endpoint that has never answered this process is more likely mistyped than down, so it gets little time,
    unless it `is_known` to be right.
    """

    _reached: ClassVar[set[str]] = set()
    _noticed = -math.inf
    _closed_at_exit: Any = None

    def __init__(self, wait_seconds: float, *, is_known: bool, **options: Any) -> None:
        # With any concurrency, s3fs asks for an object's size before each read, which doubles the requests.
        super().__init__(config_kwargs={"retries": {"total_max_attempts": 1}}, max_concurrency=1, **options)
        self._wait_seconds, self._is_known = wait_seconds, is_known

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker may make its own first request in the midst of an outage."""
        make, (kind, arguments, options) = super().__reduce__()
        return make, (kind, arguments, options | {"is_known": True})

    async def set_session(self, *arguments: Any, **options: Any) -> Any:
        """s3fs leaves an asynchronous session open, which aiohttp complains of in every worker's log."""
        client = await super().set_session(*arguments, **options)
        if self.asynchronous and client is not self._closed_at_exit:
            self._closed_at_exit = client
            atexit.register(_close, client, asyncio.get_running_loop())
        return client

    async def _call_s3(self, method: str, *arguments: Any, **options: Any) -> Any:
        started, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
        while True:
            try:
                return await self._attempt(method, *arguments, **options)
            except Exception as error:
                if not (fault := _passing_fault(error)):
                    raise
            waited, place = time.monotonic() - started, f"s3://{options.get('Bucket', '')}"
            endpoint = self._s3.meta.endpoint_url
            if waited >= _FIRST_CONTACT_SECONDS and not (self._is_known or endpoint in self._reached):
                raise StoreError(
                    f"{place}: nothing answers at {endpoint}; check the endpoint's host and port, and that its server "
                    f"is running (set {_WAIT_VARIABLE} to wait for one that is starting)"
                )
            if waited >= self._wait_seconds:
                # No OSError, which fsspec's listings would take for an empty folder.
                raise StoreError(
                    f"{place}: {endpoint} {fault} for {waited:.0f} s; check the endpoint, the "
                    f"network and the server's free space, then run again to resume ({_WAIT_VARIABLE} sets the wait)"
                )
            if waited > _NOTICE_AFTER_SECONDS and PatientS3._noticed < started:
                PatientS3._noticed = time.monotonic()
                print(f"{place} {fault}; waiting up to {self._wait_seconds:g} s for it", file=sys.stderr, flush=True)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _attempt(self, method: str, *arguments: Any, **options: Any) -> Any:
        """One request, which notes an answer of any kind."""
        endpoint = (await self.set_session()).meta.endpoint_url
        try:
            answer = await super()._call_s3(method, *arguments, **options)
        except Exception as error:
            if isinstance(error.__cause__, exceptions.ClientError):
                self._reached.add(endpoint)
            raise
        self._reached.add(endpoint)
        return answer


def _close(client: Any, loop: asyncio.AbstractEventLoop) -> None:
    if loop.is_running():
        futures.wait([asyncio.run_coroutine_threadsafe(client.close(), loop)], timeout=1)


def _passing_fault(error: Exception) -> str | None:
    """What the server did, if trying again may help."""
    if isinstance(answer := error.__cause__, exceptions.ClientError):
        status = answer.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        code = answer.response.get("Error", {}).get("Code")
        return f"has answered with error {status}" if status in _PASSING_STATUSES or code in _PASSING_CODES else None
    is_silence = isinstance(error, (exceptions.ConnectionError, *S3_RETRYABLE_ERRORS))
    return "has not answered" if is_silence and not isinstance(error, exceptions.SSLError) else None


def patient_s3(*, is_known: bool, **options: Any) -> PatientS3:
    """A wait that the user has set holds from the first request."""
    text = os.environ.get(_WAIT_VARIABLE) or str(_DEFAULT_WAIT_SECONDS)
    if not text.isdecimal():
        raise InputError(f"{_WAIT_VARIABLE} must be a whole number of seconds, not {text!r}")
    return PatientS3(int(text), is_known=is_known or bool(os.environ.get(_WAIT_VARIABLE)), **options)
