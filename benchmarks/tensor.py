"""r on LiteBIRD skies with foregrounds, each cleaned by a NILC fit of its own: `python -m benchmarks.tensor`."""

import dask
import numpy as np

import cubesep
from cubesep.cube.schema import map_cube

SKIES = 32
FIRST_SEEDS = {0: 201, 0.01: 101}  # the defaults of the analysis were chosen on seeds 1 to 5
POLARIZED = ["synchrotron", "dust", "radio_sources", "infrared_sources"]


def cleaned(r, seed):
    """The cleaned sky, the noise in it, and its CMB."""
    simulation = cubesep.Simulation(nside=64, seed=seed, cosmology={"r": r}, foregrounds=POLARIZED)
    sky = simulation.sky("litebird").compute()
    solution = cubesep.NILC().fit(sky)
    sky, noise = (solution.apply(one).compute() for one in (sky, simulation.component("noise", "litebird")))
    return sky, noise, simulation.true_cmb(sky).compute()


def litebird(r, count=SKIES):
    """The arguments of `run` that make its ensemble the skies themselves; and the same without their residuals.

    They must share a mask, so that is the Galactic cut alone.
    """
    skies, noises, cmbs = zip(*(cleaned(r, FIRST_SEEDS[r] + n) for n in range(count)), strict=True)
    whole, noise, cmb = (np.array([one["maps"].values for one in cubes]) for cubes in (skies, noises, cmbs))
    first, numbers = skies[0].assign(mask=skies[0]["mask"] | True), {"realization": list(range(count))}
    transfer, frame = first["transfer"].values, first.attrs["frame"]
    mc_noise = map_cube(noise, numbers | {"split": first["split"].values.tolist()}, transfer, frame)
    return [(first, map_cube(one, numbers, transfer, frame), mc_noise) for one in ((whole - noise)[:, 0], cmb)]


def main():
    dask.config.set(scheduler="synchronous")
    for r in FIRST_SEEDS:
        dirty, clean = litebird(r)
        for options in ({}, {"residual_slopes": [-0.4, 2], "residual_distortion": 0}, {"residual_slopes": []}):
            result, bare = (cubesep.TensorRatio(**options).run(*cubes).compute() for cubes in (dirty, clean))
            found, sigma = result["ensemble"].values, result["ensemble_sigma"].values
            shift = found - bare["ensemble"].values
            print(
                f"r = {r}, {options}: mean {found.mean():.4f} ± {found.std(ddof=1) / SKIES**0.5:.4f}, "
                f"of which residuals {shift.mean():.4f} ± {shift.std(ddof=1) / SKIES**0.5:.4f}; "
                f"scatter {found.std(ddof=1):.4f}, quoted {sigma.mean():.4f}; "
                f"{(found + 1.645 * sigma < r).sum()} of {SKIES} over 1.645σ low",
                flush=True,
            )


if __name__ == "__main__":
    main()
