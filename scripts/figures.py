"""Draw the figures of docs/: `python -m scripts.figures DATA_FOLDER`."""

import sys
import tempfile
from pathlib import Path

import cubesep
from tests.helpers import real_sky_score, wmap_recipe

FIGURES = Path(__file__).parents[1] / "docs/figures"


def main(data):
    with tempfile.TemporaryDirectory() as store:
        cubesep.run(wmap_recipe(data), store=store)
        cmb = cubesep.open_catalog(store)["cmb_nilc"].read().compute()
    print(f"Real-sky score: {real_sky_score(cmb['maps'].values[0, 0], data):.2f} µK")
    cubesep.plot_maps(cmb).savefig(FIGURES / "wmap_cmb.png", dpi=130)

    sky = cubesep.Simulation(nside=256, beam_scale=2, splits=[]).sky("planck2015")
    cubesep.plot_weights(cubesep.NILC(fwhm_arcmin=30).fit(sky)).savefig(FIGURES / "weights.png", dpi=90)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
