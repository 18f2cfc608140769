"""Lensing B modes at Planck's noise and resolution: `python -m benchmarks.lensing [REALIZATIONS [FIGURE]]`."""

import os
import sys

from benchmarks.speed import ONE_THREAD, cpu_seconds

NSIDE = 1024


def planck_channel(nside):
    """One channel as deep at every ℓ as the best combination of Planck's 100, 143 and 217 GHz, with no foregrounds."""
    import numpy as np

    import cubesep
    from cubesep.sphere.windows import gaussian_beam

    channels = [cubesep.preset("planck2015")[name] for name in ("100", "143", "217")]
    weights = np.array([[one.depth_uk_arcmin, *[one.pol_depth_uk_arcmin] * 2] for one in channels])[..., None] ** -2.0
    beams = np.array([gaussian_beam(one.fwhm_arcmin, 3 * nside) for one in channels])
    depth, beam = weights.sum(axis=0).ravel() ** -0.5, np.sqrt((weights * beams**2).sum(axis=0) / weights.sum(axis=0))
    noise = {"depth_uk_arcmin": depth[0], "pol_depth_uk_arcmin": depth[1]}
    return cubesep.Channel("cmb", 143, beam=beam, nside=nside, **noise)


def cut_sky(nside, f_sky, holes, radius_arcmin):
    """A Galactic cut that leaves `f_sky`, less discs at random places."""
    import numpy as np

    from cubesep.sphere.healpix import pixel_angles
    from cubesep.sphere.points import outside_discs

    u, v = np.random.default_rng(0).random((2, holes))
    centres, radii = np.column_stack([np.arccos(2 * u - 1), 2 * np.pi * v]), np.full(holes, radius_arcmin / 3437.75)
    return (np.abs(np.cos(pixel_angles(nside)[0])) > 1 - f_sky) & outside_discs(centres, radii, nside)


def main(realizations, figure=None):
    import dask

    import cubesep

    dask.config.set(scheduler="synchronous")
    channel, options = planck_channel(NSIDE), {"splits": [], "foregrounds": [], "realizations": realizations}
    sky = cubesep.Simulation(cmb="lensed", **options).sky([channel])["cmb"].to_dataset().compute()
    null = [cubesep.Simulation(**options).monte_carlo(kind, [channel])["cmb"].to_dataset() for kind in ("cmb", "noise")]
    analysis, mask = cubesep.LensingB(), cut_sky(NSIDE, 0.65, 1000, 10)
    seconds, result = cpu_seconds(lambda: analysis.run(sky, *null, mask=mask).compute())
    print(f"Nside {NSIDE}, lmax {result.attrs['lmax']}, sky fraction {result['f_sky']:.2f}: {analysis.summary(result)}")
    print(f"{result['amplitude'] / result['sigma']:.1f} σ; the Fisher error is {result['fisher_sigma']:.3f}")
    print(f"{realizations} unlensed skies average {result['ensemble'].mean():.3f}; {seconds:.0f} s on one thread")
    if figure:
        cubesep.plot_lensing_b(result).savefig(figure)


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20, *sys.argv[2:])
