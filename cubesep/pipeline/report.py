"""The page that a finished run leaves in its store."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import dask
import xarray as xr

from cubesep.pipeline.plan import Plan
from cubesep.pipeline.progress import Reporter
from cubesep.store.reading import open_parts
from cubesep.store.records import Entry, Run, digest, software
from cubesep.store.store import Store

_KEY = "report.html"
_VERSION = 2  # raised whenever the same products would give another page
_OURS = "cubesep report "
_HEAD_BYTES = 300
_CELLS_PER_READ = 1 << 22  # a stored chunk of a large map


def write_report(plan: Plan, reporter: Reporter) -> None:
    """Draw a recorded run, unless the store's page already shows it. A run of only some realizations has none."""
    if not plan.recipe.report or plan.realizations is not None:
        return
    objects, runs = plan.store.objects, {run.name: run for run in plan.store.runs()}
    run = runs.pop(plan.recipe.name)
    stamp = _OURS + digest(_VERSION, software()["cubesep"], run.model_dump(mode="json"), sorted(runs))
    head = (objects.get(_KEY) or b"")[:_HEAD_BYTES].decode(errors="replace")
    if head and f'content="{_OURS}' not in head:
        reporter.say(f"{objects.url(_KEY)} is not cubesep's, and was left alone: move it to get this run's report.")
        return
    if stamp not in head:
        if not _is_recorded(plan, run):
            return  # another recipe of the same name has just finished, and the page is for that run to write
        objects.put_all({_KEY: _page(plan, run, sorted(runs), stamp, reporter).encode()})
    reporter.say(f"Report: {objects.url(_KEY)}")


def _is_recorded(plan: Plan, run: Run) -> bool:
    recorded = {name: entry.key for name, entry in run.products.items()}
    return recorded == {product.name: product.key for product in plan.products}


def _page(plan: Plan, run: Run, others: Sequence[str], stamp: str, reporter: Reporter) -> str:
    # matplotlib takes a second to load, which a run with nothing to draw is spared.
    from cubesep.report.contents import sections
    from cubesep.report.exhibits import Item
    from cubesep.report.page import render, shown

    ranks = {label: rank for rank, label in enumerate([*plan.recipe.methods, *plan.recipe.external])}
    singles = [product for product in plan.products if product.tokens is None]
    singles.sort(key=lambda one: ranks.get(one.described.get("label", "").removesuffix("_fiducial"), -1))
    entries = {name: one for name, one in run.borrowed.items() if "realizations" not in one.metadata}
    entries |= {one.name: run.products[one.name] for one in singles}
    items = [
        Item(name, one.metadata["kind"], one.metadata.get("label", ""), partial(_opened, plan.store, one))
        for name, one in entries.items()
    ]
    with dask.config.set(scheduler="synchronous"):
        notes = [f"{one.name}: {text}" for one in singles if one.summary and (text := one.summary(plan.open(one)))]
        drawn = {title: shown(found) for title, found in sections(items, plan.recipe.cosmology).items()}
    if faults := [one for exhibits in drawn.values() for one in exhibits if one.fault]:
        reporter.say(f"The report lacks {len(faults)} of its figures and tables. The first: {faults[0].fault}")
    return render(drawn, run=run, others=others, notes=[*plan.notes, *sorted(notes)], stamp=stamp)


def _opened(store: Store, entry: Entry) -> xr.Dataset:
    """A product whose large maps are read a chunk at a time, and not a whole sky at a time."""
    whole, home = store.open(entry), store.home_of(entry)
    if whole.sizes.get("cell", 0) < _CELLS_PER_READ // 2:
        return whole
    (part,) = home.parts(entry.parts)
    blocks = {
        name: [1] * (len(shape) - 1) + [min(shape[-1], _CELLS_PER_READ)]
        if whole[name].dims[-1:] == ("cell",)
        else shape
        for name, shape in part.blocks.items()
    }
    return open_parts(home.objects, [part.model_copy(update={"blocks": blocks})], None)
