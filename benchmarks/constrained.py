"""Constrained NILC beside BROOM's, with matching settings: `python -m benchmarks.constrained [NSIDE]`."""

import os
import sys

from benchmarks.speed import ONE_THREAD, cpu_seconds

ILC_BIAS = 0.001
OURS, BROOMS = ["tsz", {"law": "dust", "index": 1.54, "temperature": 20}], ["tsz", "0d"]


def matching_modes(case, peaks):
    """Our `domain_modes` for the Gaussian domains that BROOM takes from its `ilc_bias`."""
    import numpy as np

    from cubesep.sphere.needlets import cosine_windows, mode_count
    from cubesep.sphere.windows import gaussian_beam

    windows = cosine_windows(peaks, case.lmax)
    counted = (windows * gaussian_beam(case.fwhm_arcmin, case.lmax)[0]) ** 2 @ (2 * np.arange(case.lmax + 1) + 1)
    squared_sigmas = 4 * np.pi * (len(case.channels) - 1) / (ILC_BIAS * counted) / (8 * np.log(2))
    return [float(square * mode_count(window)) for square, window in zip(squared_sigmas, windows, strict=True)]


def main(nside):
    import dask

    from benchmarks.skies import Case
    from cubesep.separators.nilc.bands import default_peaks
    from tests.helpers import high_latitude, rms

    dask.config.set(scheduler="synchronous")
    case = Case.simulated(nside, 15 * 512 / nside, beam_scale=512 / nside, seed=211, polarization=False)
    # BROOM is given one frequency for each channel.
    case.channels = [channel.changed(bandpass=None) for channel in case.channels]
    peaks = [*default_peaks(case.lmax, pooled=False), case.lmax]
    method = case.nilc(covariance="local", ell_peaks=peaks, domain_modes=matching_modes(case, peaks), deproject=OURS)

    def fit_and_apply():
        sky = case.sky()
        return method.fit(sky).apply(sky).compute()

    seconds, cmb = cpu_seconds(fit_and_apply, 3)
    ours = case.without_pixel_window(cmb)
    print(f"Nine channels, Nside {nside}, peaks {peaks}, thermal SZ and dust nulled, one thread")
    print(f"cubesep            {seconds:6.2f} s   residual {case.residual(ours, slice(1)):.2f} µK")
    for label, adapt_nside in (("default", False), ("adapt_nside", True)):
        maps, theirs = case.broom("T", peaks, ILC_BIAS, adapt_nside, BROOMS)
        print(
            f"BROOM, {label:11} {theirs:6.2f} s   residual {case.residual(maps, slice(1)):.2f} µK   "
            f"{rms((maps - ours)[:, high_latitude(nside)]):.2f} µK from ours   {theirs / seconds:.0f} times as long"
        )


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 512)
