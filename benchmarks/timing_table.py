"""Every feature on one thread, by command and in Python, in a folder and on S3, beside its floor and its peer.

`python -m benchmarks.timing_table NAMASTER_PYTHON [NSIDE ...]`, with SeaweedFS's `weed` on PATH.
"""

import contextlib
import os
import subprocess
import sys
import time
import warnings
from unittest import mock

from benchmarks.speed import ONE_THREAD, cpu_seconds

HEADINGS = ("Feature", "Command", "on S3", "Python", "on S3", "Floor", "Python over it", "Peer")


@contextlib.contextmanager
def floor_of_work(seconds_per_byte):
    """The seconds inside ducc0's transforms, and those that the bytes read and written would take as plain files."""
    import ducc0
    import psutil

    def clocked(transform):
        def call(*arguments, **options):
            started = time.thread_time()
            result = transform(*arguments, **options)
            seconds.append(time.thread_time() - started)
            return result

        return call

    def moved():
        counters = psutil.Process().io_counters()
        return counters.read_chars + counters.write_chars

    seconds, before = [], moved()
    transforms = {name: clocked(getattr(ducc0.sht, name)) for name in dir(ducc0.sht) if "synthesis" in name}
    with mock.patch.multiple(ducc0.sht, **transforms):
        yield seconds
    seconds.append((moved() - before) * seconds_per_byte)


def wall_seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def row(feature, stores, folder, seconds_per_byte):
    import dask
    import xarray as xr

    import cubesep
    from benchmarks.runs import write_recipe

    def command(store):
        words = feature.command
        if isinstance(words, dict):
            words = ["run", write_recipe(folder / "job.yaml", words), "--store", "STORE", "--workers", "1"]
        line = [sys.executable, "-m", "cubesep", *(store if word == "STORE" else word for word in words)]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr

    def computed(result):
        return result.compute() if isinstance(result, xr.DataTree) else dask.compute(result)

    def python(store):
        with floor_of_work(seconds_per_byte) as parts:
            seconds = wall_seconds(lambda: computed(feature.python(cubesep.open_catalog(store))))
        return seconds, sum(parts)

    cells = [f"{wall_seconds(lambda store=store: command(store)):.1f}" for store in stores]
    if feature.python:
        # The first call also loads libraries, which shows only in a quick one.
        on_s3, (local, floor) = python(stores[1])[0], python(stores[0])
        on_s3 = python(stores[1])[0] if on_s3 < 3 else on_s3
        cells += [f"{local:.2f}", f"{on_s3:.2f}", f"{floor:.2f}", f"{local / floor:.1f}" if floor > 0.005 else ""]
    if feature.peer:
        name, seconds = feature.peer
        cells.append(f"{name} {seconds(cubesep.open_catalog(stores[0])):.2f}")
    return [feature.name, *cells, *[""] * (len(HEADINGS) - 1 - len(cells))]


def main(namaster_python, *nsides):
    import dask
    import numpy as np

    from benchmarks.features import in_order
    from benchmarks.runs import scratch_stores

    dask.config.set(scheduler="synchronous")
    warnings.simplefilter("ignore")
    with scratch_stores() as (scratch, bucket):
        np.ones(1 << 24, np.float32).tofile(scratch / "plain")
        seconds_per_byte = cpu_seconds(lambda: np.fromfile(scratch / "plain"), 3)[0] / (4 << 24)
        for nside in map(int, nsides or (32, 256)):
            (folder := scratch / str(nside)).mkdir()
            print(f"\nNside {nside}, in seconds\n\n| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
            for feature in in_order(nside, folder, namaster_python):
                name = "ingested" if "maps" in feature.command else "store"
                cells = row(feature, [f"{folder}/{name}", f"{bucket}/{nside}/{name}"], folder, seconds_per_byte)
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main(*sys.argv[1:])
