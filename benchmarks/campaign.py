"""Ensembles through the four methods to probabilities, on S3: `python -m benchmarks.campaign [NSIDE COUNT [N_POINT]]`.

SeaweedFS's `weed` must be on PATH. A tenth of the count is run on one worker and on two, in a folder and on S3, and
then all of it on two. N_POINT is the Nside of the N-point functions, whose time grows as its fourth power.
"""

import multiprocessing
import os
import sys
import time

import numpy as np
import psutil

import cubesep
from benchmarks.runs import METHODS, measured, scratch_stores, write_recipe
from benchmarks.speed import ONE_THREAD
from cubesep.sphere.healpix import analyse
from cubesep.store.store import Store
from cubesep.store.usage import stored_usage


def recipe(nside, realizations, n_point):
    simulate = {"nside": nside, "beam_scale": 512 / nside, "realizations": realizations, "splits": []}
    analyses = {"one_point": {}, "n_point": {"nside": n_point}}
    output = {"method_products": False}
    return {
        "instrument": "planck2015",
        "simulate": simulate,
        "methods": METHODS,
        "output": output,
        "analyses": analyses,
        "report": False,
    }


def server_cpu_seconds():
    return sum(sum(one.cpu_times()[:2]) for one in psutil.Process().children() if one.name() == "weed")


def timed(path, store, workers):
    """The stages after the fits, which no number of realizations changes."""
    measured(path, "--store", store, "--sky-only")
    before = server_cpu_seconds()
    cost = measured(path, "--store", store, "--workers", workers)
    server = server_cpu_seconds() - before
    stages = stored_usage(Store(store).objects)[-1].stages
    seconds, in_tasks, client, working = (
        sum(getattr(stage, f"{name}_seconds") for stage in stages)
        for name in ("wall", "task", "client_cpu", "worker_cpu")
    )
    each = [f"{one.stage} {one.wall_seconds:.0f} s at {one.peak_worker_bytes >> 20} MiB" for one in stages]
    print(f"{path.stem} on {workers}: {seconds:.1f} s ({', '.join(each)}); the whole command {cost.seconds:.0f} s")
    print(f"  {1 - in_tasks / seconds:.1%} outside tasks")
    print(f"  CPU seconds: workers {working:.0f}, scheduler and client {client:.0f}, the S3 server {server:.0f}")
    worker, own, client = (size >> 20 for size in (cost.worker, cost.worker_own, cost.client))
    print(f"  peaks in MiB: a worker {worker}, or {own} without libraries; the client {client}", flush=True)
    return seconds


def transforms(nside):
    maps, started = np.ones((3, 12 * nside**2), np.float32), time.perf_counter()
    for _ in range(8_000_000 // nside**2):
        analyse(maps, 2 * nside)
    return time.perf_counter() - started


def gain_of_two_cores(nside):
    """What the machine itself gains by two processes that share nothing."""
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.map(transforms, [nside] * 2)  # loads the libraries
        return 2 * pool.apply(transforms, [nside]) / max(pool.map(transforms, [nside] * 2))


def main(nside=128, count=1000, n_point=None):
    with scratch_stores() as (folder, bucket):
        tenth, whole = (
            write_recipe(folder / f"{number}.yaml", recipe(nside, number, n_point or max(8, nside // 8)))
            for number in (count // 10, count)
        )
        # Compiling the kernels, once per installation, would add to the first run's time and memory.
        measured(write_recipe(folder / "first.yaml", recipe(32, 20, 8)), "--store", folder / "first")
        print(f"Two processes of bare transforms: {gain_of_two_cores(nside):.2f} times as fast as one")
        for place in (folder, bucket):
            one, two = (timed(tenth, f"{place}/{workers}", workers) for workers in (1, 2))
            print(f"Two workers, in {place}: {one / two:.2f} times as fast as one")
        store = f"{bucket}/whole"
        print(f"Ten times the realizations: {timed(whole, store, 2) / two:.1f} times as long")
        for method in METHODS:
            tail, pte = (
                cubesep.open_catalog(store)[f"{analysis}_{method}"].read()[name].values
                for analysis, name in (("one_point", "lower_tail"), ("n_point", "pte"))
            )
            print(
                f"{method}: lower tails from {tail.min():.3f} to {tail.max():.3f}; lowest N-point PTE {pte.min():.3f}"
            )


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main(*map(int, sys.argv[1:]))
