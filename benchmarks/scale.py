"""The command line's time and memory against the ensemble's size: `python -m benchmarks.scale [NSIDE [COUNT ...]]`."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask
import psutil
import yaml

import cubesep
from cubesep.pipeline.run import make_plan


def recipe(nside, realizations):
    simulate = {"nside": nside, "beam_scale": 512 / nside, "realizations": realizations}
    return {"instrument": "planck2015", "simulate": simulate, "methods": ["nilc"], "analyses": ["one_point"]}


def peak_bytes(process):
    """The kernel's own high-water mark of resident memory (Linux)."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def measured(path):
    """Seconds, and the peak memory of the client and of the largest worker."""
    started = time.perf_counter()
    client = psutil.Popen([sys.executable, "-m", "cubesep", "run", path, "--workers", "2"], stderr=subprocess.DEVNULL)
    own = worker = 0
    while client.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            own, worker = peak_bytes(client), max([worker, *map(peak_bytes, client.children())])
        time.sleep(0.05)
    assert client.returncode == 0
    return time.perf_counter() - started, own, worker


def main(nside=128, *counts):
    print(f"Nine channels, I, Q, U, Nside {nside}, CMB and three splits of noise, two workers")
    cubesep.NILC().fit(cubesep.Simulation(nside=8).sky("wmap9"))  # compiling the kernels takes memory of its own
    for count in counts or (20, 200):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "job.yaml")
            path.write_text(yaml.safe_dump({"store": "store", **recipe(nside, count)}))
            seconds, client, worker = measured(path)
            again = measured(path)[0]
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
