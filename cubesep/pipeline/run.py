"""Running a recipe, or saying what running it would take."""

from __future__ import annotations

import re
import sys
from datetime import UTC, datetime
from typing import Any

import dask
from dask.utils import format_bytes

from cubesep.errors import InputError
from cubesep.location import as_location
from cubesep.pipeline.cluster import cluster_for, losses_explained
from cubesep.pipeline.execute import execute
from cubesep.pipeline.meter import lifetime_peak_bytes
from cubesep.pipeline.plan import Plan
from cubesep.pipeline.progress import Reporter, workers_text
from cubesep.pipeline.recipe import load_recipe
from cubesep.pipeline.record import record
from cubesep.pipeline.report import write_report
from cubesep.pipeline.scope import scope_of
from cubesep.store.claims import stake
from cubesep.store.records import software
from cubesep.store.usage import StageUsage, Usage, keep_usage


def _span(realizations: range | str | None) -> range | None:
    if realizations is None or (isinstance(realizations, range) and realizations and realizations.step == 1):
        return realizations
    match = re.fullmatch(r"\s*([0-9]*)\s*:\s*([0-9]*)\s*", str(realizations))
    span = match and range(int(match[1] or 0), int(match[2] or sys.maxsize))
    if not span:
        raise InputError(
            f"--realizations {realizations}: give A:B with A below B, as in 0:100 for realizations 0 to 99"
        )
    return span


def make_plan(
    recipe: Any,
    *,
    store: Any = None,
    realizations: range | str | None = None,
    share: str | None = None,
    sky_only: bool = False,
) -> Plan:
    scope, loaded = scope_of(share, sky_only=sky_only), load_recipe(recipe)
    if store is not None:
        loaded = loaded.model_copy(update={"store": as_location(store)})
    return Plan(loaded, _span(realizations), scope)


def run(
    recipe: Any,
    *,
    store: Any = None,
    scheduler: str | None = None,
    workers: int | None = None,
    realizations: range | str | None = None,
    share: str | None = None,
    sky_only: bool = False,
    quiet: bool = False,
) -> dict[str, bool]:
    """Compute what the store lacks of a recipe, given as a file or a mapping. Say which products were computed.

    The work goes to `scheduler`; or to the Dask client that is open; or else to a local cluster of `workers`.
    With `sky_only`, or a `share` of the realizations such as "2/8", it is one job of an array, which lists nothing.
    """
    started, reporter = datetime.now(UTC), Reporter(quiet=quiet)
    plan = make_plan(recipe, store=store, realizations=realizations, share=share, sky_only=sky_only)
    computed, costs = {product.name: plan.share_missing(product) > 0 for product in plan.products}, []
    with cluster_for(plan.hungriest, scheduler, workers) as client:
        plan.store.create()
        reused = [part.id for product in plan.products for part in plan.stored_parts(product)]
        release = stake(plan.store, plan.recipe.name, plan.recipe.as_yaml(), plan.keys, reused)
        plan.store.remember_headers(plan.headers.new)
        if client is not None and any(computed.values()):
            with losses_explained(client):
                reporter.say(f"Dashboard: {client.dashboard_link} ({workers_text(len(client.nthreads()))})")
                costs = execute(plan, client, reporter)
    if costs:
        keep_usage(plan.store.objects, _usage(plan, started, costs))
    made = sum(computed.values())
    tally = f"{made} products computed, {len(computed) - made} reused"
    if plan.scope:
        release(False)
        reporter.say(f"{plan.scope} is in {plan.store.url}: {tally}. Without that option, a run finishes and lists it.")
        return computed
    record(plan)
    release(plan.realizations is None)
    with dask.config.set(scheduler="synchronous"):
        for product in plan.products:
            if product.summary and (text := product.summary(plan.open(product))):
                reporter.say(f"{product.name}: {text}")
    for note in plan.notes:
        reporter.say(note)
    if plan.realizations is not None and plan.recipe.analyses:
        reporter.say("The statistics are of these --realizations alone. For the jobs of an array, use --share.")
    write_report(plan, reporter)
    reporter.say(f"Run '{plan.recipe.name}' is in {plan.store.url}: {tally}.")
    return computed


def _usage(plan: Plan, started: datetime, costs: list[StageUsage]) -> Usage:
    span = plan.realizations and f"--realizations {plan.realizations.start}:{plan.realizations.stop}"
    return Usage(
        run=plan.recipe.name,
        scope=" ".join(str(limit) for limit in (span, plan.scope) if limit),
        started=started,
        wall_seconds=round((datetime.now(UTC) - started).total_seconds(), 3),
        peak_client_bytes=lifetime_peak_bytes(),
        software=software(),
        stages=costs,
    )


def describe(plan: Plan) -> str:
    """What would be computed and what reused, with the storage and memory that it needs."""
    width, new_bytes = max((len(product.name) for product in plan.products), default=0), 0
    lines = [f"{'product':{width}}  {'size':>10}  action"]
    for product in plan.products:
        share, count = plan.share_missing(product), len(product.tokens or ())
        action = (
            "reuse" if not share else "compute" + (f" {round(share * count)} of {count} realizations" if count else "")
        )
        lines.append(f"{product.name:{width}}  {format_bytes(product.preview.nbytes):>10}  {action}")
        new_bytes += int(share * product.preview.nbytes)
    hungriest = plan.hungriest
    if hungriest is None:
        return "\n".join([*lines, "Nothing to compute, so no more storage and no workers' memory are needed."])
    lines.append(f"Storage: {format_bytes(new_bytes)} more in {plan.store.url}")
    lines.append(f"Memory: about {format_bytes(hungriest.memory_bytes)} per worker thread, for {hungriest.name}")
    return "\n".join(lines)
