"""The commands that compute."""

from __future__ import annotations

import re
from importlib.resources import files
from typing import Any

import click

from cubesep.errors import unknown_name


@click.command()
@click.argument("store", default="cubesep-demo")
def demo(store: str) -> None:
    """Simulate a small sky and run the main job on it."""
    from cubesep.demo import demo

    click.echo(demo(store))


@click.command()
@click.argument("preset", default="default")
def init(preset: str) -> None:
    """Print a commented recipe to start from. Those of the public releases read the archives' files."""
    from cubesep.instrument.presets import PRESETS

    folder = files("cubesep.pipeline") / "recipes"
    known = sorted({*PRESETS, *(file.name.removesuffix(".yaml") for file in folder.iterdir())})
    if preset not in known:
        raise unknown_name("preset", preset, known)
    own = folder / f"{preset}.yaml"
    if own.is_file():
        click.echo(own.read_text(encoding="utf-8"), nl=False)
    else:
        general = (folder / "default.yaml").read_text(encoding="utf-8")
        click.echo(re.sub(r"(?m)^instrument: .*$", f"instrument: {preset}", general), nl=False)


@click.command()
@click.argument("recipe")
@click.option("--store", metavar="URL", help="A folder or s3://bucket/prefix, in place of the recipe's.")
@click.option("--scheduler", metavar="ADDRESS", help="A Dask scheduler. Without one, a local cluster starts.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Local processes; one per core by default.")
@click.option("--realizations", metavar="A:B", help="Only the realizations from A up to, but without, B.")
@click.option(
    "--dry-run", is_flag=True, help="List what would be computed and reused, and the storage and memory needed."
)
def run(recipe: str, realizations: str | None, dry_run: bool, store: str | None, **cluster: Any) -> None:
    """Compute whatever the store lacks of a recipe."""
    from cubesep.pipeline.run import describe, make_plan, run

    if dry_run:
        click.echo(describe(make_plan(recipe, store=store, realizations=realizations)))
    else:
        run(recipe, store=store, realizations=realizations, **cluster)


COMMANDS = (demo, init, run)
