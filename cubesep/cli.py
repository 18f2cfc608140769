"""The command line. Each command imports what it needs, so that --help is quick."""

from __future__ import annotations

import logging
import re
from importlib.resources import files
from typing import Any

import click

from cubesep.errors import CubesepError, DamagedProduct, InputError, unknown_name


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CubesepError as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cubesep")
def main() -> None:
    """CMB component separation on Zarr cubes and Dask clusters."""
    logging.disable(logging.ERROR)  # libraries log the same faults that end a command with one line


@main.command()
@click.argument("store", default="cubesep-demo")
def demo(store: str) -> None:
    """Simulate a small sky and run the main job on it."""
    from cubesep.demo import demo

    click.echo(demo(store))


@main.command()
@click.argument("preset", default="default")
def init(preset: str) -> None:
    """Print a commented recipe to start from. Those of planck2015 and wmap9 read the archives' files."""
    from cubesep.instrument.presets import PRESETS

    if preset not in ("default", *PRESETS):
        raise unknown_name("preset", preset, PRESETS)
    folder = files("cubesep.pipeline") / "recipes"
    own = folder / f"{preset}.yaml"
    if own.is_file():
        click.echo(own.read_text(encoding="utf-8"), nl=False)
    else:
        general = (folder / "default.yaml").read_text(encoding="utf-8")
        click.echo(re.sub(r"(?m)^instrument: .*$", f"instrument: {preset}", general), nl=False)


@main.command()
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


@main.command()
@click.argument("store")
@click.argument("filters", nargs=-1, metavar="[KEY=VALUE]...")
def catalog(store: str, filters: tuple[str, ...]) -> None:
    """List and search products, as in kind=cmb method=nilc nside=64,128."""
    from cubesep.catalog import open_catalog

    wanted: dict[str, list[str]] = {}
    for text in filters:
        key, equals, values = text.partition("=")
        if not equals:
            raise InputError(f"'{text}' is not a search term: write key=value, as in kind=cmb")
        wanted.setdefault(key, []).extend(values.split(","))
    found = open_catalog(store).search(**wanted)
    click.echo(repr(found) if found else "No product matches.")


@main.command()
@click.argument("store")
@click.argument("run", required=False)
def recipe(store: str, run: str | None) -> None:
    """Print the recipe of a stored run; by default, of the last one."""
    from cubesep.catalog import open_catalog

    click.echo(open_catalog(store, run=run).recipe(), nl=False)


@main.command()
@click.argument("store")
@click.argument("product")
@click.argument("file", metavar="FILE.fits")
@click.option("--split", help="full by default; hm1, hr2, ...; for halves_<method>, hmhs, hmhd, ...")
@click.option("--realization", type=int, help="Which one, of an ensemble.")
@click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
def export(store: str, product: str, file: str, **choice: Any) -> None:
    """Write a product's maps as FITS, in the Planck archive's layout; or its chains to a folder, for GetDist."""
    from cubesep.catalog import open_catalog
    from cubesep.formats.chains import export_chains
    from cubesep.formats.export import export_fits

    if "chain" in (dataset := open_catalog(store)[product].read()):
        export_chains(dataset, file, overwrite=choice["overwrite"])
    else:
        export_fits(dataset, file, **choice)
    click.echo(f"Wrote {file}")


@main.command()
@click.argument("store")
@click.option(
    "--forget-damaged", is_flag=True, help="Unlist damaged products, so that the next run recomputes their bad chunks."
)
def verify(store: str, forget_damaged: bool) -> None:
    """Read every chunk, and name each that is missing or damaged."""
    from cubesep.store.store import Store
    from cubesep.store.verify import verify

    opened = Store(store)
    faults = verify(opened)
    damaged = [part for part, found in faults.items() if found]
    for part in damaged:
        click.echo("\n".join(fault.partition("; ")[0] for fault in faults[part]))
    if not damaged:
        click.echo(f"All {len(faults)} stored parts are sound.")
        return
    if forget_damaged:
        for part in damaged:
            opened.forget(part)
        opened.publish()
    fix = "run the recipe again to repair them" if forget_damaged else "add --forget-damaged, then run the recipe again"
    raise DamagedProduct(f"{len(damaged)} of {len(faults)} stored parts are damaged: {fix}")
