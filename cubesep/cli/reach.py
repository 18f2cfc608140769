"""The argument and options by which a command names a store."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import click


def of_a_store(command: Callable[..., None]) -> click.Command:
    """A command whose first argument is a store, which it gets with the options that say how to reach it."""

    @click.command()
    @click.argument("url", metavar="STORE")
    @click.option("--anon", is_flag=True, help="Reach STORE on S3 without credentials.")
    @click.option("--profile", metavar="NAME", help="An AWS profile for STORE.")
    @click.option("--endpoint-url", metavar="URL", help="STORE's S3 server, in place of AWS_ENDPOINT_URL.")
    @wraps(command)
    def reaching(url: str, **options: Any) -> None:
        given = {key: value for key in ("anon", "profile", "endpoint_url") if (value := options.pop(key))}
        command({"url": url, **given}, **options)

    return reaching
