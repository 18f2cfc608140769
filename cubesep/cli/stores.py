"""The commands that read or tend a store."""

from __future__ import annotations

from typing import Any

import click

from cubesep.errors import DamagedProduct, InputError


@click.command()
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


@click.command()
@click.argument("store")
@click.argument("run", required=False)
def recipe(store: str, run: str | None) -> None:
    """Print the recipe of a stored run; by default, of the last one."""
    from cubesep.catalog import open_catalog

    click.echo(open_catalog(store, run=run).recipe(), nl=False)


@click.command()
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


@click.command()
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


COMMANDS = (catalog, recipe, export, verify)
