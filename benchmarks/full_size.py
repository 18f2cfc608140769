"""The paper's analysis of one simulated Planck sky: `python -m benchmarks.full_size FOLDER [NSIDE]`.

The folder keeps the simulated sky for later runs. Below Nside 2048 the beams and multipoles are scaled to suit.
"""

import shutil
import sys
from pathlib import Path

import cubesep
from benchmarks.runs import METHODS, measured, write_recipe


def simulated(folder, nside):
    scaled = {} if nside == 2048 else {"nside": nside, "beam_scale": 2048 / nside}
    recipe = {"store": "sky", "instrument": "planck2015", "simulate": {"seed": 2015, **scaled}}
    cubesep.run(write_recipe(folder / "sky.yaml", recipe))


def analysis(nside):
    scale = 2048 // nside
    output = {"nside": nside, "fwhm_arcmin": 5 * scale, "high_pass": [20, 40], "method_products": False}
    return {
        "store": "maps",
        "source": "sky",
        "methods": METHODS,
        "lmax": 4000 // scale,
        "output": output,
        "analyses": {
            "common_mask": {},
            "comparison": {"nsides": [nside // 2, 64]},
            "spectra": {"lmax": 2500 // scale},
        },
    }


def main(folder, nside=2048):
    folder.mkdir(exist_ok=True)
    simulated(folder, nside)
    shutil.rmtree(folder / "maps", ignore_errors=True)
    cost = measured(write_recipe(folder / "paper.yaml", analysis(nside)), quiet=False)
    print(f"{cost.seconds / 60:.1f} minutes; all processes together peaked at {cost.together / 1e9:.1f} GB")
    table = cubesep.open_catalog(folder / "maps")["comparison"].read()
    for name in ("f_sky", "std", "half_difference_std"):
        print(f"\n{name}\n{table[name].to_series().unstack('label').round(3).to_string()}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
