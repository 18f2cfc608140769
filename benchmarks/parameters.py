"""The twenty fits of Fig. 15, on Planck-like band powers and one thread: `python -m benchmarks.parameters`."""

import os

from benchmarks.spectra import cpu_seconds
from benchmarks.speed import ONE_THREAD


def planck_like_bands(name, seed, dl, lmax=2524):
    """A draw of one spectrum in bands of 25, with a 5′ beam, Planck's noise and 70% of the sky, and its sources."""
    import numpy as np

    import cubesep
    from cubesep.sphere.windows import gaussian_beam
    from cubesep.stats.spectra.coupling import dl_per_cl
    from cubesep.stats.spectra.estimators import band_means

    edges, ell = np.arange(25, lmax + 2, 25), np.arange(lmax + 1)
    depth, sources = {"TT": (30, 8.0), "EE": (55, 0.5)}[name]
    noise = np.radians(depth / 60) ** 2 * dl_per_cl(lmax) / gaussian_beam(5, lmax)[0] ** 2
    signal = band_means(dl[: lmax + 1] + sources * (ell / 1000) ** 2, edges)
    sigma = (signal + band_means(noise, edges)) * np.sqrt(2 / (0.7 * np.diff(edges**2)))
    return cubesep.spectra_from_arrays(name, edges, np.random.default_rng(seed).normal(signal, sigma), sigma)


def main():
    import dask
    import xarray as xr

    import cubesep
    from cubesep.stats.spectra.coupling import dl_per_cl

    theory = cubesep.Cosmology(H0=68.5, omch2=0.1175, ns=0.97, tau=0.07, As=2.16e-9).spectra(2524).lensed * dl_per_cl(
        2524
    )
    analyses = {
        "TT": cubesep.Parameters(lmax_tt=[1000, 1500, 2000], tau=0.07, tau_sigma=0.006),
        "EE": cubesep.Parameters(lmax_ee=[1000, 1500], tau=0.07, tau_sigma=0.006),
    }
    fits = [
        analysis.run(planck_like_bands(name, [method, row], theory[row]))
        for method in range(4)
        for row, (name, analysis) in enumerate(analyses.items())
    ]
    seconds, fits = cpu_seconds(lambda: xr.concat(dask.compute(*fits, scheduler="synchronous"), "fit"))
    print(f"{fits.sizes['fit']} fits in {seconds:.0f} CPU seconds")
    print(f"independent samples: at least {fits['effective_samples'].min().item():.0f}")
    print(f"expansion less CAMB, √Δχ²: {fits['expansion_error'].values.round(2)}")


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main()
