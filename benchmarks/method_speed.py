"""SMICA, SEVEM and Commander on one thread, in CPU seconds: `python -m benchmarks.method_speed [NSIDE]`."""

import os
import sys

from benchmarks.speed import ONE_THREAD, cpu_seconds

REALIZATIONS = 4


def pixel_fit():
    """Three amplitudes and three spectral parameters in nine bands, beside scipy on each pixel's profile likelihood."""
    import numpy as np
    from scipy.optimize import minimize

    from cubesep.instrument.units import KELVIN_PER_GHZ
    from cubesep.separators.commander.pixels import maximize
    from tests.test_commander import BANDS, SIGMA, drawn_pixels

    model, data, variance, _, physical = drawn_pixels(100_000, 100)
    ours, fit = cpu_seconds(lambda: maximize(model, data, variance), 3)
    mean, width = np.array([1.55, 19.6, -3]), np.array([0.05, 1, 0.05])

    freq = np.array([band.coarsened(16).freq_ghz for band in BANDS])
    weight = np.array([band.coarsened(16).weight / band.rj_per_cmb() for band in BANDS])

    def cost(pulls, values):
        index, kelvin, slope = mean + width * pulls
        laws = [(freq / 353) ** (index + 1) / np.expm1(KELVIN_PER_GHZ * freq / kelvin), (freq / 30) ** slope]
        mixing = np.column_stack([np.ones(9), *(weight * laws).sum(axis=2)]) / SIGMA
        whitened = values / SIGMA[:, 0]
        return ((whitened - mixing @ np.linalg.lstsq(mixing, whitened)[0]) ** 2).sum() + pulls @ pulls

    peer, found = cpu_seconds(
        lambda: [minimize(cost, np.zeros(3), (values,), bounds=[(-5, 5)] * 3).x for values in data.T[:100]]
    )
    apart = np.abs((physical(fit.parameters)[3:, :100].T - mean) / width - found).max()
    ours, peer = ours / data.shape[1], peer / 100
    print(f"Commander {ours * 1e6:.1f} µs a pixel; scipy.optimize {peer * 1e3:.1f} ms, {peer / ours:.0f} times as long")
    print(f"  converged {fit.converged.mean():.4f}; spectral parameters within {apart:.3f} of the priors' widths")


def bare_transforms(solution, maps=None):
    """Those that one realization needs; with no `maps`, but for the channels' analyses."""
    import numpy as np

    from cubesep.separators.commander.levels import levels_of
    from cubesep.separators.nilc.bands import grid_for
    from cubesep.sphere.alm import alm_size
    from cubesep.sphere.gauss_grid import gauss_grid
    from cubesep.sphere.healpix import analyse, synthesize
    from cubesep.sphere.needlets import band_limit

    attrs = solution.dataset.attrs
    for name, limits in zip(solution["channel"].values, solution["channel_lmax"].values.T, strict=True):
        if maps:
            analyse(maps[name], limits.max())
    alm = np.ones((3, alm_size(attrs["lmax"])), np.complex64)
    if attrs["method"] == "sevem":  # Q and U have their own coefficients
        grid = gauss_grid(attrs["lmax"])
        grid.analyse(grid.synthesize(alm[1:]), attrs["lmax"])
    for band, window in enumerate(solution["window"].values) if attrs["method"] == "nilc" else ():
        grid, lmax = grid_for(window, solution.dataset.sizes["theta"]), band_limit(window)
        for count in solution["used"].values[:, band].sum(axis=1):
            needlets = [grid.synthesize(alm[:1, : alm_size(lmax)]) for _ in range(count)]
            grid.analyse(needlets[0][0], lmax)
    for level in levels_of(solution.dataset) if attrs["method"] == "commander" else ():
        level_maps = [synthesize(alm[level.rows, : alm_size(level.lmax)], level.nside) for _ in level.channels]
        analyse(level_maps[0], np.flatnonzero(level.window)[-1])
    synthesize(alm, attrs["nside"])


def main(nside):
    import dask
    import healpy as hp
    import numpy as np

    import cubesep
    from benchmarks.skies import Case

    dask.config.set(scheduler="synchronous")
    pixel_fit()
    case = Case.simulated(nside, 15 * 512 / nside, beam_scale=512 / nside, seed=202)
    small = cubesep.Simulation(nside=16, beam_scale=32).sky("planck2015")
    healpy, _ = cpu_seconds(lambda: [hp.map2alm(maps.squeeze()) for maps in case.maps.values()])
    print(f"Nine channels, T and P, Nside {nside}, lmax {case.lmax}. healpy's default map2alm of them: {healpy:.1f} s")
    rolled = {name: np.stack([np.roll(maps, n, -1) for n in range(REALIZATIONS)]) for name, maps in case.maps.items()}
    ensemble = cubesep.ensemble_from_arrays(rolled, like=case.sky()).persist()
    for method in (cubesep.SMICA, cubesep.SEVEM, cubesep.Commander):
        method().fit(small)  # loads the kernels
        fit, solution = cpu_seconds(lambda m=method: m(fwhm_arcmin=case.fwhm_arcmin, lmax=case.lmax).fit(case.sky()))
        each, _ = cpu_seconds(lambda s=solution: s.apply(ensemble)["maps"].data.sum().compute(), 2)
        floor, _ = cpu_seconds(lambda s=solution: bare_transforms(s, case.maps), 3)
        each /= REALIZATIONS
        print(
            f"{method.method:10} fit {fit:5.1f} s, {fit / healpy:.2f} of healpy's; "
            f"a realization {each:.2f} s, {each / floor:.2f} of its transforms"
        )


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 512)
