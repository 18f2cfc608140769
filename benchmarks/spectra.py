"""Band powers on one thread, beside NaMaster: `python -m benchmarks.spectra NAMASTER_PYTHON [NSIDE]`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import ONE_THREAD, cpu_seconds

FURTHER_MAPS = 16


def masked_sky(nside, seed=3):
    """A CMB to ℓ = 2 Nside with Planck-like noise, and tapered weights for T and P with a Galactic cut and holes."""
    import healpy as hp
    import numpy as np

    import cubesep
    from cubesep.sky.cmb import draw_gaussian
    from cubesep.sphere.alm import filtered
    from cubesep.sphere.healpix import synthesize
    from cubesep.sphere.masks import apodized
    from cubesep.sphere.points import outside_discs
    from cubesep.sphere.windows import gaussian_transfer

    rng, fwhm, lmax = np.random.default_rng(seed), 5120 / nside, 2 * nside
    transfer = gaussian_transfer(fwhm, nside, lmax)
    maps = synthesize(filtered(draw_gaussian(seed, 0, cubesep.Cosmology(), lmax, 3), transfer), nside)
    maps += rng.normal(size=maps.shape) * np.array([[30], [50], [50]]) / hp.nside2resol(nside, arcmin=True)
    z = hp.pix2vec(nside, np.arange(maps.shape[1]))[2]
    holes = np.column_stack([np.arccos(rng.uniform(-1, 1, nside // 4)), rng.uniform(0, 2 * np.pi, nside // 4)])
    masks = [(np.abs(z) > cut) & outside_discs(holes, np.full(len(holes), 4 / nside), nside) for cut in (0.2, 0.25)]
    return cubesep.cmb_from_arrays(maps, fwhm), np.array([apodized(mask, 6 * fwhm) for mask in masks])


def namaster(python, cmb, weights, result):
    """Its band powers and times, on the same maps, weights and bands."""
    import numpy as np

    edges = np.append(result["ell_min"], result["ell_max"][-1] + 1)
    given = {"maps": cmb["maps"].values[0], "transfer": cmb["transfer"].values[:, : edges[-1]]}
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{name}.npz" for name in ("in", "out")]
        np.savez(files[0], weights=weights, edges=edges, **given)
        subprocess.run([python, Path(__file__).with_name("namaster_peer.py"), *files], check=True)
        return dict(np.load(files[1]))


def main(python, nside=512):
    import dask
    import numpy as np

    import cubesep

    dask.config.set(scheduler="synchronous")

    def run(cmb, weights, *ensemble, **options):
        analysis = cubesep.PowerSpectra(lmax=2 * cmb.attrs["nside"], **options)
        return analysis.run(cmb, *ensemble, weights=dict(zip("TP", weights, strict=True))).compute()

    run(*masked_sky(16))  # loads the libraries and the compiled kernels
    cmb, weights = masked_sky(int(nside))
    ensemble = cubesep.cmb_ensemble_from_arrays(cmb["maps"].values.repeat(FURTHER_MAPS, axis=0), cmb).persist()

    def timed(**options):
        alone, result = cpu_seconds(lambda: run(cmb, weights, **options))
        return alone, (cpu_seconds(lambda: run(cmb, weights, ensemble, **options))[0] - alone) / FURTHER_MAPS, result

    first, further, result = timed(estimator="master", remove_dipole=False)
    default, default_further, _ = timed()
    peer = namaster(python, cmb, weights, result)
    print(f"Nside {nside}, ℓmax {2 * int(nside)}, T and P, one thread, NaMaster {peer['version']}; CPU seconds")
    for label, own, name in (
        ("first map, with windows and covariance", first, "first"),
        ("   by XFaster, less the dipole", default, "first"),
        ("each further map", further, "further"),
        ("each further map; NaMaster's n_iter=0", further, "no_iterations"),
        ("   by XFaster, less the dipole", default_further, "no_iterations"),
    ):
        theirs = peer[f"{name}_seconds"]
        print(f"{label:40} {own:6.2f}  NaMaster {theirs:6.2f}  {theirs / own:5.1f} times as fast")
    for label, values in (("cubesep", result["dl"].values), ("NaMaster's n_iter=0", peer["no_iterations"])):
        apart = np.abs(values - peer["first"]) / result["sigma"].values
        print(f"{label} departs from NaMaster's default by at most {apart.max(axis=1).round(5)} σ, by spectrum")


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main(*sys.argv[1:])
