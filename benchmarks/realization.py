"""One more realization through the four methods, from store to store: `python -m benchmarks.realization [NSIDE]`."""

import os
import sys
import tempfile
import uuid
from pathlib import Path

from benchmarks.method_speed import bare_transforms
from benchmarks.speed import ONE_THREAD, cpu_seconds

COUNT = 4


def main(nside):
    import healpy as hp
    import numpy as np

    import cubesep
    from benchmarks.runs import METHODS, one_thread_client
    from cubesep.sphere.healpix import analyse
    from cubesep.store.store import Store
    from cubesep.store.usage import stored_usage

    def run(numbers):
        """A simulated ensemble would be drawn again, so this one comes from another store."""
        output = {"fwhm_arcmin": 15 * 512 / nside, "method_products": False}
        recipe = {"source": f"{folder}/in", "methods": METHODS, "lmax": 2 * nside, "output": output, "report": False}
        cubesep.run(recipe, store=f"{folder}/out", realizations=numbers, quiet=True)

    def bare_bytes():
        for number, values in enumerate([*maps.values(), *[maps["143"]] * len(METHODS)]):
            if number < len(maps):
                np.fromfile(Path(folder, f"{number}.in"), np.float32)
            else:
                values.tofile(Path(folder, f"{uuid.uuid4()}.out"))

    def floor():
        """SEVEM fills the channels' holes before it transforms them. The others share one transform."""
        for values, lmax in zip(
            maps.values(), np.max([s["channel_lmax"].max("field") for s in solutions], 0), strict=True
        ):
            analyse(values, lmax)
        for solution in solutions:
            bare_transforms(solution, solution.dataset.attrs["method"] == "sevem" and maps)
        bare_bytes()

    simulate = {"nside": nside, "beam_scale": 512 / nside, "splits": [], "seed": 203, "realizations": 1 + COUNT}
    with tempfile.TemporaryDirectory() as folder:
        with one_thread_client():
            cubesep.run(
                {"instrument": "planck2015", "simulate": simulate, "report": False}, store=f"{folder}/in", quiet=True
            )
            run("0:1")  # the fits, and the loading of libraries
            run("1:")
        [stage] = stored_usage(Store(f"{folder}/out").objects)[-1].stages
        catalog = cubesep.open_catalog(f"{folder}/out")
        maps = {name: cube["maps"].values[0] for name, cube in catalog.sky().children.items()}
        solutions = [catalog.solution(method) for method in METHODS]
        for number, values in enumerate(maps.values()):
            values.tofile(Path(folder, f"{number}.in"))
        least = cpu_seconds(floor, 2)[0]
    healpy = cpu_seconds(lambda: [hp.map2alm(values.squeeze()) for values in maps.values()])[0]
    ours = (stage.worker_cpu_seconds + stage.client_cpu_seconds) / (2 * COUNT)  # a set of CMB maps, and one of noise
    print(f"Nine channels, T and P, Nside {nside}, in CPU seconds for one set of maps")
    print(f"cubesep {ours:.1f}; its transforms and bytes {least:.1f}; healpy's default map2alm {healpy:.1f}")
    print(f"That is {ours / least:.2f} of its floor, and {ours / healpy:.2f} of healpy's")


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 512)
