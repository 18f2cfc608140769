"""Ensembles through the four methods to probabilities, on S3: `python -m benchmarks.campaign [NSIDE COUNT]`.

SeaweedFS's `weed` must be on PATH. A tenth of the count is run on one worker and on two, and then all of it on two.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from dask.distributed import Client

import cubesep
from cubesep.store.store import Store
from cubesep.store.usage import stored_usage
from deploy.stack import BUCKET, LOOPBACK, Stack
from tests.processes import free_stack_port

CLUSTER = {"threads_per_worker": 1, "host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0", "silence_logs": 50}


def recipe(nside, realizations):
    simulate = {"nside": nside, "beam_scale": 512 / nside, "realizations": realizations, "splits": []}
    methods = ["commander", "nilc", "sevem", "smica"]
    return {"instrument": "planck2015", "simulate": simulate, "methods": methods, "analyses": ["one_point", "n_point"]}


def seconds_in_tasks(dask_scheduler):
    metrics = dask_scheduler.cumulative_worker_metrics
    return sum(value for key, value in metrics.items() if key[0] == "execute" and key[-1] == "seconds")


def timed(nside, count, workers):
    """The seconds after the fits, which no number of realizations changes."""
    store, job = f"s3://{BUCKET}/{count}-{workers}", recipe(nside, count)
    with Client(n_workers=workers, worker_dashboard_address=f"{LOOPBACK}:0", **CLUSTER) as client:
        cubesep.run(job, store=store, sky_only=True, quiet=True)
        started, before = time.perf_counter(), client.run_on_scheduler(seconds_in_tasks)
        cubesep.run(job | {"report": False}, store=store, quiet=True)
        seconds, busy = time.perf_counter() - started, client.run_on_scheduler(seconds_in_tasks) - before
    stages = stored_usage(Store(store).objects)[-1].stages
    print(
        f"{count:6} realizations, {workers} worker{'s' if workers > 1 else ' '} {seconds:7.1f} s   "
        f"{1 - busy / (workers * seconds):.0%} outside tasks   "
        f"{max(stage.peak_worker_bytes for stage in stages) >> 20} MiB a worker   "
        + ", ".join(f"{stage.stage} {stage.wall_seconds:.0f} s" for stage in stages),
        flush=True,
    )
    return seconds


def main(nside=128, count=1000):
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), free_stack_port()) as stack:
        os.environ.update(stack.s3_settings)
        stack.start_s3()
        one, two, whole = (timed(nside, *case) for case in ((count // 10, 1), (count // 10, 2), (count, 2)))
    print(f"Two workers: {one / two:.2f} times as fast. Ten times the realizations: {whole / two:.1f} times as long.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
