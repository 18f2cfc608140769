"""One more realization through the four methods, from store to store: `python -m benchmarks.realization [NSIDE]`."""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.method_speed import bare_transforms, cpu_seconds
from benchmarks.speed import ONE_THREAD

METHODS = ("commander", "nilc", "sevem", "smica")
FIRST, MORE = 1, 3


def main(nside):
    import healpy as hp
    import numpy as np

    import cubesep
    from cubesep.sphere.healpix import analyse
    from cubesep.store.store import Store
    from cubesep.store.usage import stored_usage

    def with_realizations(count):
        simulate = {"nside": nside, "beam_scale": 512 / nside, "splits": [], "seed": 203}
        recipe = {"instrument": "planck2015", "simulate": simulate | {"realizations": count, "store_ensembles": True}}
        output = {"fwhm_arcmin": 15 * 512 / nside, "method_products": False}
        cubesep.run(
            recipe | {"methods": METHODS, "lmax": 2 * nside, "output": output, "report": False},
            store=folder,
            quiet=True,
        )

    def bare_bytes():
        for number, values in enumerate([*maps.values(), *[maps["143"]] * len(METHODS)]):
            if number < len(maps):
                np.fromfile(Path(folder, f"in{number}"), np.float32)
            else:
                values.tofile(Path(folder, f"out{number}"))

    def floor():
        """SEVEM fills the channels' holes before it transforms them. The others share one transform."""
        for values, lmax in zip(
            maps.values(), np.max([s["channel_lmax"].max("field") for s in solutions], 0), strict=True
        ):
            analyse(values, lmax)
        for solution in solutions:
            bare_transforms(solution, solution.dataset.attrs["method"] == "sevem" and maps)
        bare_bytes()

    with tempfile.TemporaryDirectory() as folder:
        with_realizations(FIRST)
        with_realizations(FIRST + MORE)
        [stage] = [one for one in stored_usage(Store(folder).objects)[-1].stages if one.stage == "propagate"]
        catalog = cubesep.open_catalog(folder)
        maps = {name: cube["maps"].values[0] for name, cube in catalog.sky().children.items()}
        solutions = [catalog.solution(method) for method in METHODS]
        for number, values in enumerate(maps.values()):
            values.tofile(Path(folder, f"in{number}"))
        least = cpu_seconds(floor, 2)[0]
    healpy = cpu_seconds(lambda: [hp.map2alm(values.squeeze()) for values in maps.values()])[0]
    ours = (stage.worker_cpu_seconds + stage.client_cpu_seconds) / (2 * MORE)  # a set of CMB maps, and one of noise
    print(f"Nine channels, T and P, Nside {nside}, in CPU seconds for one set of maps")
    print(f"cubesep {ours:.1f}; its transforms and bytes {least:.1f}; healpy's default map2alm {healpy:.1f}")
    print(f"That is {ours / least:.2f} of its floor, and {ours / healpy:.2f} of healpy's")


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 512)
