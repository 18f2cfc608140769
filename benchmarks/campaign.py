"""Ensembles through the four methods to probabilities, on S3: `python -m benchmarks.campaign [NSIDE COUNT [N_POINT]]`.

SeaweedFS's `weed` must be on PATH. A tenth of the count is run on one worker and on two, and then all of it on two.
N_POINT is the Nside of the N-point functions, whose time grows as its fourth power.
"""

import multiprocessing
import os
import sys
import time

import numpy as np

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
    }


def timed(path, store, workers):
    """The stages after the fits, which no number of realizations changes."""
    cost = measured(path, "--store", store, "--workers", workers)
    stages = stored_usage(Store(store).objects)[-1].stages
    seconds, in_tasks, client, working = (
        sum(getattr(stage, f"{name}_seconds") for stage in stages)
        for name in ("wall", "task", "client_cpu", "worker_cpu")
    )
    each = [f"{one.stage} {one.wall_seconds:.0f} s at {one.peak_worker_bytes >> 20} MiB" for one in stages]
    print(f"{path.stem} on {workers}: {seconds:.1f} s ({', '.join(each)}); the whole command {cost.seconds:.0f} s")
    print(
        f"  {1 - in_tasks / seconds:.1%} outside tasks; scheduler and client {client / (client + working):.1%} of CPU"
    )
    print(f"  peaks: a worker {cost.worker >> 20} MiB, the client {cost.client >> 20} MiB", flush=True)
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
        seconds = []
        for realizations, workers in ((count // 10, 1), (count // 10, 2), (count, 2)):
            job = recipe(nside, realizations, n_point or max(8, nside // 8)) | {"report": False}
            path, store = write_recipe(folder / f"{realizations}.yaml", job), f"{bucket}/{realizations}-{workers}"
            measured(path, "--store", store, "--sky-only")
            seconds.append(timed(path, store, workers))
        one, two, whole = seconds
        print(f"Two workers: {one / two:.2f} times as fast; bare transforms: {gain_of_two_cores(nside):.2f}")
        print(f"Ten times the realizations: {whole / two:.1f} times as long")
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
