"""One realization of CMB and noise maps on one thread, beside healpy: `python -m benchmarks.simulation [NSIDE]`."""

import os
import sys

from benchmarks.speed import ONE_THREAD, cpu_seconds


def main(nside):
    import dask
    import healpy as hp
    import numpy as np

    import cubesep
    from cubesep.sky.noise import scan_pattern

    dask.config.set(scheduler="synchronous")
    lmax = 3 * nside - 1
    channels = [one.changed(polarized=True) for one in cubesep.preset("planck2015").values()]

    def ours(cmb):
        simulation = cubesep.Simulation(nside=nside, splits=[], cmb=cmb)
        return [simulation.monte_carlo(kind, channels, [0]).compute() for kind in ("cmb", "noise")]

    def theirs():
        rng, alm = np.random.default_rng(0), hp.synalm(spectra, lmax=lmax, new=True)
        cmb = [hp.alm2map(list(map(hp.almxfl, alm, transfer)), nside) for transfer in transfers]
        return cmb, [rng.standard_normal((3, 12 * nside**2)) * pattern for _ in channels]

    spectra, pattern = cubesep.Cosmology().spectra(lmax).lensed, scan_pattern(nside, "galactic")
    transfers = [channel.transfer(nside, lmax) for channel in channels]
    gaussian, lensed, peer = (
        cpu_seconds(work, 2)[0] for work in (lambda: ours("gaussian"), lambda: ours("lensed"), theirs)
    )
    sky, _ = cpu_seconds(lambda: cubesep.Simulation(nside=nside).sky("planck2015").compute())
    print(f"Nine channels, I, Q, U, Nside {nside}, lmax {lmax}, one thread")
    print(f"cubesep, Gaussian CMB and noise {gaussian:6.2f} s")
    print(f"healpy and numpy                {peer:6.2f} s   {peer / gaussian:.1f} times as long")
    print(f"cubesep, lensed CMB and noise   {lensed:6.2f} s")
    print(f"cubesep, the sky with all foregrounds and three splits {sky:.1f} s")


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 512)
