"""N-point functions at Nside 64 on one thread, beside TreeCorr: `python -m benchmarks.n_point`."""

import os
import resource

from benchmarks.speed import ONE_THREAD, cpu_seconds

NSIDE, BINS, REALIZATIONS, SKY_FRACTION = 64, 60, 256, 0.78


def treecorr_two_point(maps, kept, bins, **options):
    """One sky's functions (theta). TreeCorr's axes point west and north, and its tangential shear is −Q_r."""
    import healpy as hp
    import numpy as np
    import treecorr

    theta, phi = hp.pix2ang(hp.npix2nside(kept.size), np.flatnonzero(kept))
    t, q, u = maps[:, kept].astype(float)
    sky = treecorr.Catalog(ra=phi, dec=np.pi / 2 - theta, ra_units="rad", dec_units="rad", k=t, g1=-q, g2=u)
    span = {"min_sep": 1e-6, "max_sep": np.pi - 1e-4, "nbins": bins, "bin_type": "Linear", "metric": "Arc"}
    kk, kg, gg = (
        getattr(treecorr, f"{pair}Correlation")(**span, num_threads=1, **options) for pair in ("KK", "KG", "GG")
    )
    kk.process(sky)
    kg.process(sky, sky)
    gg.process(sky)
    return {
        "TT": kk.xi,
        "TQ": -kg.xi,
        "TU": kg.xi_im,
        "QQ": (gg.xip + gg.xim) / 2,
        "UU": (gg.xip - gg.xim) / 2,
        "QU": -gg.xim_im / 2,
    }


def skies(count):
    """A sky with a Galactic cut, and its ensembles: 160′ maps with about Planck's noise in polarization."""
    import healpy as hp
    import numpy as np

    import cubesep

    channel = cubesep.Channel("cmb", 100, 160, depth_uk_arcmin=30, pol_depth_uk_arcmin=50, nside=2 * NSIDE)
    simulation = cubesep.Simulation(realizations=count + 1, splits=[], seed=7)
    cmb, noise = (simulation.monte_carlo(kind, [channel])["cmb"].to_dataset() for kind in ("cmb", "noise"))
    cmb = cubesep.downgrade(cmb, NSIDE)["maps"].values
    noise = noise.assign_coords(transfer=noise["transfer"] * 0 + 1).assign_attrs(fwhm_arcmin=0)
    noise = cubesep.downgrade(noise, NSIDE)["maps"].values.reshape(cmb.shape)
    kept = np.abs(hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2))[2]) > 1 - SKY_FRACTION
    sky = cubesep.cmb_from_arrays(cmb[0] + noise[0], 160, mask=kept)
    return sky, *(cubesep.cmb_ensemble_from_arrays(one[1:], sky) for one in (cmb, noise))


def main():
    import dask
    import numpy as np

    from cubesep import NPoint

    dask.config.set(scheduler="synchronous")
    cubes = skies(REALIZATIONS)
    NPoint(nside=4).run(*cubes).compute()  # compiles the kernels
    pairs, result = cpu_seconds(lambda: NPoint(shapes="two_point", remove_dipole=False).run(*cubes).compute())
    suite, _ = cpu_seconds(lambda: NPoint().run(*cubes).compute())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    peer, found = cpu_seconds(lambda: treecorr_two_point(cubes[0]["maps"].values[0], cubes[0]["mask"].values[0], BINS))
    result = result.sel(function=[f"two_point_{name}" for name in found])
    apart = np.abs(result["value"] - np.array(list(found.values()))) / result["ensemble"].std("realization")
    print(f"Nside {NSIDE}, {BINS} bins, {REALIZATIONS} realizations, one thread; seconds per realization")
    print(f"TreeCorr, two-point {peer:8.3f}   differs by {np.sqrt((apart**2).mean().item()):.3f} σ rms")
    for label, seconds in (("cubesep, two-point", pairs), ("cubesep, all", suite)):
        print(f"{label:19} {seconds / REALIZATIONS:8.3f}   {peer * REALIZATIONS / seconds:.0f} times as fast")
    print(f"peak memory, with the inputs: {peak:.2f} GiB")


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main()
