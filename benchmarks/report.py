"""What the report costs at Planck's resolution: `python -m benchmarks.report [NSIDE]`."""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.speed import ONE_THREAD


def store_a_map(folder, nside):
    import numpy as np

    import cubesep
    from tests.helpers import cluster_in_process, write_map

    maps = np.random.default_rng(0).standard_normal((3, 12 * nside**2), np.float32)
    path = write_map(Path(folder, "cmb.fits"), maps)
    del maps
    recipe = {"store": f"{folder}/store", "external": {"theirs": {"maps": str(path), "fwhm_arcmin": 5}}}
    with cluster_in_process(threads_per_worker=1) as cluster:
        cubesep.run(recipe | {"report": False}, scheduler=cluster.scheduler_address, quiet=True)
    return recipe


def draw(recipe):
    import resource

    from cubesep.pipeline.progress import Reporter
    from cubesep.pipeline.record import record
    from cubesep.pipeline.report import write_report
    from cubesep.pipeline.run import make_plan

    record(plan := make_plan(recipe))
    for step in ("Drawing I, Q, U, a patch and the masks", "Finding that the page is up to date"):
        started, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        write_report(plan, Reporter(quiet=True))
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        print(f"{step}: {time.process_time() - started:.3f} CPU s, {grown:.0f} MiB more at the peak")


def main(nside):
    # A process for each step, so that the peak is the drawing's own.
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        pool.submit(draw, pool.submit(store_a_map, folder, nside).result()).result()


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2048)
