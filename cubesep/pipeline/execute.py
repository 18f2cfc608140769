"""Computing what a plan's store lacks, one stage at a time."""

from __future__ import annotations

import itertools
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import dask.array as da
from dask.distributed import Client, as_completed, futures_of

from cubesep.pipeline.meter import Meter, stage_line
from cubesep.pipeline.plan import Plan
from cubesep.pipeline.product import Product
from cubesep.pipeline.progress import Reporter
from cubesep.store.records import Provenance, digest, software
from cubesep.store.usage import StageUsage
from cubesep.store.writing import Writer

_LARGEST_PART = 1000  # realizations: a longer campaign keeps its finished thousands, whatever is asked for next


@dataclass(eq=False)
class _Job:
    """One part to write."""

    product: Product
    part_id: str
    tokens: dict[int, str] | None
    writer: Writer
    new_bytes: int = 0


def execute(plan: Plan, client: Client, reporter: Reporter) -> list[StageUsage]:
    """Give what each stage cost, of those that had anything to do."""
    costs = []
    for stage, products in itertools.groupby(plan.products, lambda product: product.stage):
        distinct = {product.key: product for product in products}.values()  # two names may share one result
        if any(map(plan.share_missing, distinct)):
            plan.refresh()
        if wanted := list(filter(plan.share_missing, distinct)):
            meter = Meter(client)
            jobs = [job for product in wanted for job in _jobs(plan, product)]
            blocks = _run_stage(plan, stage, jobs, client, reporter, meter)
            costs.append(meter.usage(stage, [one.name for one in wanted], blocks, sum(job.new_bytes for job in jobs)))
            reporter.say(stage_line(costs[-1]))
    return costs


def _jobs(plan: Plan, product: Product) -> Iterator[_Job]:
    groups = itertools.groupby(plan.missing(product), lambda number: number // _LARGEST_PART)
    parts: list[list[int] | None] = [list(group) for _, group in groups]
    for numbers in parts or [None]:
        tokens = {number: product.tokens[number] for number in numbers} if numbers and product.tokens else None
        name = f"{numbers[0]}-{numbers[-1]}-{digest(tokens)[:12]}" if numbers else "whole"
        path = f"products/{product.kind}-{product.key}/{uuid.uuid4().hex[:12] if product.is_fit else name}.zarr"
        dataset = plan.make(product, numbers)
        yield _Job(product, f"{product.key}/{name}", tokens, Writer(plan.store.objects, path, dataset))


def _run_stage(plan: Plan, stage: str, jobs: Sequence[_Job], client: Client, reporter: Reporter, meter: Meter) -> int:
    """One graph for all the stage's parts, so that they share tasks. Each part is recorded as soon as it is whole.

    Give the number of blocks written.
    """
    intact = client.compute([job.writer.start() for job in jobs], sync=True)
    writes: list[tuple[_Job, da.Array]] = [
        (job, flags) for job, found in zip(jobs, intact, strict=True) for flags in job.writer.writes(found)
    ]
    running = client.persist([flags for _, flags in writes]) if writes else []
    owners = {future: job for (job, _), flags in zip(writes, running, strict=True) for future in futures_of(flags)}
    waiting = Counter(owners.values())
    try:
        with reporter.stage(stage, len(owners), meter.read) as advance:
            for job in jobs:
                if not waiting[job]:
                    _finish(plan, job)
            for batch in as_completed(list(owners), loop=client.loop).batches():
                for future in batch:
                    if future.status != "finished":
                        future.result()
                    waiting[owners[future]] -= 1
                    if not waiting[owners[future]]:
                        _finish(plan, owners[future])
                advance(len(batch))
    finally:
        for future in owners:
            future.release()
    return len(owners)


def _finish(plan: Plan, job: _Job) -> None:
    job.new_bytes = job.writer.confirm()
    product = job.product
    files = {number: urls for number, urls in product.files.items() if job.tokens is None or number in job.tokens}
    inputs = {"products": {one.name: one.key for one in product.inputs}, "files": list(files.values())}
    provenance = Provenance(
        product=product.name,
        recipe=plan.recipe.as_yaml(),
        settings=product.settings,
        inputs=inputs,
        software=software(),
    )
    plan.note_finished(plan.store.finish(job.part_id, job.writer, job.tokens, provenance))
