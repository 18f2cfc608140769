"""The command line's time and memory against the ensemble's size: `python -m benchmarks.scale [NSIDE [COUNT ...]]`."""

import sys
import tempfile
import time
from pathlib import Path

import dask

import cubesep
from benchmarks.runs import measured, write_recipe
from cubesep.pipeline.run import make_plan


def recipe(nside, realizations):
    simulate = {"nside": nside, "beam_scale": 512 / nside, "realizations": realizations}
    return {"instrument": "planck2015", "simulate": simulate, "methods": ["nilc"], "analyses": ["one_point"]}


def main(nside=128, *counts):
    print(f"Nine channels, I, Q, U, Nside {nside}, CMB and three splits of noise, two workers")
    cubesep.NILC().fit(cubesep.Simulation(nside=8).sky("wmap9"))  # compiling the kernels takes memory of its own
    for count in counts or (20, 200):
        with tempfile.TemporaryDirectory() as folder:
            path = write_recipe(Path(folder, "job.yaml"), {"store": "store", **recipe(nside, count)})
            seconds, client, worker, _ = measured(path, "--workers", 2)
            again = measured(path).seconds
        memory = f"worker {worker >> 20} MiB, client {client >> 20} MiB"
        print(f"{count:5} realizations: {seconds:6.1f} s, {memory}; rerun {again:.1f} s")

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        plan = make_plan(recipe(nside, 10_000), store=folder)
        print(f"Plan and graphs of every product for 10,000 realizations: {time.perf_counter() - started:.1f} s")
    started = time.perf_counter()
    maps = next(product for product in plan.products if product.kind == "mc_cmb").preview["maps"].data
    tasks = len(dask.optimize(maps)[0].dask)
    print(f"Fusing the CMB ensemble's graph into {tasks} tasks: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
