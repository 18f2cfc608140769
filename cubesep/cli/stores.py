"""The commands that read or tend a store."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cubesep.cli.reach import of_a_store
from cubesep.errors import DamagedProduct, InputError

if TYPE_CHECKING:
    from cubesep.store.prune import Group, Survey


@of_a_store
@click.argument("terms", nargs=-1, metavar="[STORE]... [KEY=VALUE]...")
def catalog(store: dict[str, Any], terms: tuple[str, ...]) -> None:
    """List and search the products of one or more stores, as in kind=cmb method=nilc nside=64,128."""
    from cubesep.catalog import open_catalog

    stores = [store]
    wanted: dict[str, list[str]] = {}
    for text in terms:
        if term := re.fullmatch(r"([^/=]*)=(.*)", text):
            wanted.setdefault(term[1], []).extend(term[2].split(","))
        elif "/" in text or Path(text).is_dir():
            stores.append(store | {"url": text})
        else:
            raise InputError(f"'{text}' is not a search term or a store: write key=value, as in kind=cmb")
    found = open_catalog(stores if len(stores) > 1 else store).search(**wanted)
    click.echo(repr(found) if found else "No product matches.")


@of_a_store
@click.argument("product")
def lineage(store: dict[str, Any], product: str) -> None:
    """Print the products and files that a product was made from."""
    from cubesep.catalog import open_catalog

    click.echo(open_catalog(store)[product].lineage())


@of_a_store
@click.argument("run", required=False)
def recipe(store: dict[str, Any], run: str | None) -> None:
    """Print the recipe of a stored run; by default, of the last one."""
    from cubesep.catalog import open_catalog

    click.echo(open_catalog(store, run=run).recipe(), nl=False)


@of_a_store
@click.argument("product")
@click.argument("file", metavar="FILE.fits")
@click.option("--split", help="full by default; hm1, hr2, ...; for halves_<method>, hmhs, hmhd, ...")
@click.option("--realization", type=int, help="Which one, of an ensemble.")
@click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
def export(store: dict[str, Any], product: str, file: str, **choice: Any) -> None:
    """Write a product's maps as FITS, in the Planck archive's layout; or its chains to a folder, for GetDist."""
    from cubesep.catalog import open_catalog
    from cubesep.formats.chains import export_chains
    from cubesep.formats.export import export_fits

    if "chain" in (dataset := open_catalog(store)[product].read()):
        export_chains(dataset, file, overwrite=choice["overwrite"])
    else:
        export_fits(dataset, file, **choice)
    click.echo(f"Wrote {file}")


@of_a_store
@click.option(
    "--forget-damaged", is_flag=True, help="Unlist damaged products, so that the next run recomputes their bad chunks."
)
def verify(store: dict[str, Any], forget_damaged: bool) -> None:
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


@of_a_store
@click.option("--delete", is_flag=True, help="Delete them. Without this, they are only listed.")
@click.option("--inputs", is_flag=True, help="Also superseded input cubes, which other stores may have as `source`.")
@click.option("--used-by", multiple=True, metavar="STORE", help="Keep what this other store's runs take as `source`.")
@click.option(
    "--abandoned-after",
    type=click.FloatRange(0),
    metavar="DAYS",
    help="Take the unfinished runs that started longer ago than this for dead.",
)
def prune(
    store: dict[str, Any], delete: bool, inputs: bool, used_by: tuple[str, ...], abandoned_after: float | None
) -> None:
    """List the products that no listed or unfinished run needs; with --delete, delete them."""
    from cubesep.store.prune import Pruner
    from cubesep.store.store import Store

    pruner = Pruner(Store(store), inputs, [Store(store | {"url": url}) for url in used_by], abandoned_after)
    click.echo("\n".join(_pruned(pruner.delete() if delete else pruner.survey(), is_deleted=delete)))


def _pruned(survey: Survey, *, is_deleted: bool) -> Iterable[str]:
    from dask.utils import format_bytes

    def total(groups: list[Group]) -> str:
        return (
            f"{len(groups)} superseded part{'s' * (len(groups) != 1)} ({format_bytes(sum(one.size for one in groups))})"
        )

    names = [one.part.provenance.product if one.part else f"{one.kind} (no record)" for one in survey.superseded]
    for name, group in zip(names, survey.superseded, strict=True):
        yield f"{name:{max(map(len, names))}}  {format_bytes(group.size):>10}  {group.path}"
    if survey.spared_inputs:
        yield f"Kept {total(survey.spared_inputs)} of input cubes, which another store may read: add --inputs for them."
    for run, started in sorted(
        {one.run: one.started for one in sorted(survey.unfinished, key=lambda one: one.started)}.items()
    ):
        yield (
            f"Kept what the unfinished run '{run}' needs, which last started at {started:%Y-%m-%d %H:%M} UTC: "
            "if it is dead, add --abandoned-after DAYS."
        )
    if not survey.superseded:
        yield "Nothing to delete."
    elif is_deleted:
        yield f"Deleted {total(survey.superseded)}."
    else:
        yield f"Nothing was deleted. Add --delete to delete {total(survey.superseded)}."


COMMANDS = (catalog, lineage, recipe, export, verify, prune)
