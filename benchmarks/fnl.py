"""f_NL on one thread, beside its bare transforms; its memory; and Planck's errors: `python -m benchmarks.fnl`."""

import os
import tracemalloc

from benchmarks.lensing import cut_sky, planck_channel
from benchmarks.speed import ONE_THREAD, cpu_seconds

NSIDE, LMAX, PLANCK_LMAX, PLANCK_F_SKY = 512, 1000, 2000, 0.776


def planck_estimator(fields, lmax, loss=0.01):
    """With Planck's noise and beams, and no E modes below ℓ = 40."""
    import numpy as np

    import cubesep
    from cubesep.stats.fnl.ksw import KSW

    channel = planck_channel(2048)
    transfer = channel.transfer(2048, lmax)[:2] * (np.arange(lmax + 1) >= np.array([[2], [40]]))
    noise = np.radians(np.array([[channel.depth_uk_arcmin], [channel.pol_depth_uk_arcmin]]) / 60) ** 2
    return KSW(fields, transfer, noise, cubesep.Cosmology(), loss)


def planck_forecast(fields):
    ksw = planck_estimator(fields, PLANCK_LMAX)
    return (PLANCK_F_SKY * ksw.fisher) ** -0.5, ksw


def peak_mib(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def main():
    import dask
    import numpy as np

    import cubesep
    from cubesep.sphere.gauss_grid import cubic_grid
    from cubesep.sphere.healpix import analyse
    from cubesep.stats.filtering import Filler
    from cubesep.stats.fnl.response import PROBES, probe

    dask.config.set(scheduler="synchronous")

    def ensembles(nside, count):
        simulation = cubesep.Simulation(realizations=count, splits=[])
        return [simulation.monte_carlo(kind, [planck_channel(nside)])["cmb"].to_dataset() for kind in ("cmb", "noise")]

    maps, kept = ensembles(NSIDE, 1)[0]["maps"].values[0], cut_sky(NSIDE, 0.78, 1000, 10)
    setup, (filler, ksw) = cpu_seconds(lambda: (Filler(np.array([kept] * 2), "TE", LMAX), planck_estimator("TE", LMAX)))
    alm, grid = ksw.whitened(filler.harmonics(maps)), cubic_grid(LMAX)
    out = grid.synthesize(alm[:1])

    def transforms():
        analyse(maps, LMAX)
        for _ in range(4 * ksw.radii.size):
            grid.synthesize(alm[:1], out)

    bare = cpu_seconds(transforms)[0]
    shapes = cpu_seconds(lambda: ksw.primordial(ksw.whitened(filler.harmonics(maps))))[0]
    print(f"T and E, Nside {NSIDE}, lmax {LMAX}, {ksw.radii.size} nodes, one thread; CPU seconds")
    print(f"once per run: CAMB, nodes and normalization {setup:6.1f}")
    print(f"inpainting and the three shapes             {shapes:6.1f}   {shapes / bare:.2f} × the transforms")
    print(f"a realization, with its linear term         {cpu_seconds(lambda: ksw.gradient(alm))[0]:6.1f}")
    print(f"one of the {PROBES} probes of the mask             {cpu_seconds(lambda: probe((filler, ksw), 0))[0]:6.1f}")

    for loss in (0.05, 1e-4):
        small = planck_estimator("TE", 256, loss)
        peak = peak_mib(lambda small=small: small.gradient(small.whitened(alm)))
        print(f"lmax 256, {small.radii.size} nodes: a realization's peak is {peak:.1f} MiB")
    sky = cubesep.cmb_from_arrays(np.zeros((3, 12 * 64**2)), 7, mask=cut_sky(64, 0.78, 0, 0))
    for count in (3, 32, 128, 512):  # the first fills the caches
        cubes = [one.assign_coords(transfer=sky["transfer"]) for one in ensembles(64, count)]
        peak = peak_mib(cubesep.FNL(fields="T").run(sky, *cubes).compute)
        if count > 3:
            print(f"Nside 64, {count} realizations: the analysis's peak is {peak:.0f} MiB")

    for fields in ("T", "E", "TE"):
        sigma, ksw = planck_forecast(fields)
        print(f"Planck, {fields:2}: errors {sigma.round(2)}, lensing bias {ksw.lensing_bias.round(1)}")


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main()
