"""Computing what a plan's store lacks, one stage at a time."""

from __future__ import annotations

import itertools
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import dask.array as da
from dask.distributed import Client, as_completed, futures_of

from cubesep.cube.passes import first, self_contained
from cubesep.pipeline.meter import Meter, stage_line
from cubesep.pipeline.plan import Plan
from cubesep.pipeline.product import Product
from cubesep.pipeline.progress import Reporter
from cubesep.store.records import Provenance, digest, software
from cubesep.store.usage import StageUsage
from cubesep.store.writing import Writer

_BATCHES_PER_THREAD = 2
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
            with client.as_current():  # graphs are sized for the cluster that will run them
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
    writes = [(job, flags) for job, found in zip(jobs, intact, strict=True) for flags in job.writer.writes(found)]
    groups = _together(writes, sum(client.nthreads().values()))
    running = client.persist([flags for _, flags in groups]) if groups else []
    owners = {future: own for (own, _), flags in zip(groups, running, strict=True) for future in futures_of(flags)}
    waiting = Counter(job for own in owners.values() for job in own)
    blocks = waiting.total()
    try:
        with reporter.stage(stage, blocks, meter.read) as advance:
            for job in jobs:
                if not waiting[job]:
                    _finish(plan, job)
            for batch in as_completed(list(owners), loop=client.loop).batches():
                for future in batch:
                    if future.status != "finished":
                        future.result()
                    future.release()  # or its worker keeps the task, and another would redo it if that one were lost
                    for job in owners[future]:
                        waiting[job] -= 1
                        if not waiting[job]:
                            _finish(plan, job)
                advance(sum(len(owners[future]) for future in batch))
    finally:
        for future in owners:
            future.release()
    return blocks


def _together(writes: Sequence[tuple[_Job, da.Array]], threads: int) -> list[tuple[list[_Job], da.Array]]:
    """One task for all the ensembles' blocks of a batch, if there are batches enough for every thread.

    Dask would finish one method's ensemble first, and hold the harmonics that the others share for every batch.
    """
    alike, groups = defaultdict(list), []
    for job, flags in writes:
        if job.tokens and flags.npartitions >= _BATCHES_PER_THREAD * threads:
            alike[tuple(job.tokens), flags.chunks].append((job, flags))
        else:
            groups.append(([job], flags))
    for members in alike.values():
        own, flags = zip(*members, strict=True)
        groups.append((list(own), self_contained(da.map_blocks(first, *flags, meta=flags[0]._meta))))
    return groups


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
