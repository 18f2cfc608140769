"""The command line. Each command imports what it needs, so that --help is quick."""

from __future__ import annotations

import atexit
import gc
import logging
from typing import Any

import click

from cubesep.cli import runs, stores
from cubesep.errors import CubesepError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CubesepError as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from None


@click.group(
    cls=_Commands, commands=[*runs.COMMANDS, *stores.COMMANDS], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="cubesep")
def main() -> None:
    """CMB component separation on Zarr cubes and Dask clusters."""
    logging.disable(logging.ERROR)  # libraries log the same faults that end a command with one line
    # Imports and graphs make many objects and little garbage, and looking for it takes a fifth of a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
