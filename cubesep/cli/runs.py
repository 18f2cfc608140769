"""The commands that compute."""

from __future__ import annotations

import re
import signal
import sys
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import click

from cubesep.cli.reach import of_a_store
from cubesep.errors import InputError, unknown_name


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


_RUN_OPTIONS = (
    click.option("--store", metavar="URL", help="A folder or s3://bucket/prefix, in place of the recipe's."),
    click.option("--scheduler", metavar="ADDRESS", help="A Dask scheduler. Without one, a local cluster starts."),
    click.option("--workers", type=click.IntRange(1), metavar="N", help="Local processes; one per core by default."),
    click.option("--realizations", metavar="A:B", help="Only the realizations from A up to, but without, B."),
    click.option("--sky-only", is_flag=True, help="Before an array: only the fits and what else needs no realization."),
    click.option("--share", metavar="I/N", help="Job I of an array of N, from 0: its realizations, and no statistics."),
    click.option(
        "--dry-run", is_flag=True, help="List what would be computed and reused, and the storage and memory needed."
    ),
)


def _with_run_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_RUN_OPTIONS):
        command = option(command)
    return command


@click.command()
@click.argument("recipe")
@_with_run_options
def run(**options: Any) -> None:
    """Compute whatever the store lacks of a recipe."""
    _run(**options)


@of_a_store
@click.argument("name", metavar="[RUN]", required=False)
@_with_run_options
def rerun(
    origin: dict[str, Any], name: str | None, store: str | None, realizations: str | None, **options: Any
) -> None:
    """Repeat a store's run, by default the last, from its recorded recipe; there, or into another --store."""
    from cubesep.pipeline.rerun import recorded_job

    _run(**recorded_job(origin, name, store, realizations), **options)


def _run(*, dry_run: bool, scheduler: str | None, workers: int | None, **job: Any) -> None:
    usual = signal.signal(signal.SIGTERM, _stop)
    try:
        from cubesep.pipeline.run import describe, make_plan, run

        if dry_run:
            click.echo(describe(make_plan(**job)))
        else:
            run(**job, scheduler=scheduler, workers=workers)
    finally:
        signal.signal(signal.SIGTERM, usual)


def _stop(number: int, _: Any) -> None:
    """A batch system ends a job with SIGTERM, which a container's first process would otherwise ignore."""
    signal.signal(number, signal.SIG_IGN)
    click.echo("Stopped by SIGTERM: run again to resume", err=True)
    sys.exit(128 + number)


@of_a_store
@click.argument("name", metavar="[RUN]", required=False)
@click.option("--json", "as_json", is_flag=True, help="One JSON object a line, for each job.")
def usage(store: dict[str, Any], name: str | None, as_json: bool) -> None:
    """Show the time, memory and bytes of each stage, for every job that computed something."""
    from cubesep.pipeline.meter import usage_table
    from cubesep.store.store import Store
    from cubesep.store.usage import stored_usage

    jobs = stored_usage(Store(store).objects)
    if name is not None and name not in (names := dict.fromkeys(job.run for job in jobs)):
        raise unknown_name("run", name, names)
    texts = [job.model_dump_json() if as_json else usage_table(job) for job in jobs if name in (None, job.run)]
    if not texts:
        raise InputError(f"no job has finished computing anything in {store['url']}: run a recipe into it")
    click.echo(("\n" if as_json else "\n\n").join(texts))


COMMANDS = (demo, init, run, rerun, usage)
