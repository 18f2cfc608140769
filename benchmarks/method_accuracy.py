"""Every method's residual over BROOM's best, and its response: `python -m benchmarks.method_accuracy [NSIDE]`."""

import contextlib
import io
import itertools
import sys

import numpy as np

import cubesep
from benchmarks.accuracy import ILC_BIASES, PEAKS
from benchmarks.skies import Case
from tests.skies import response

METHODS = (cubesep.Commander, cubesep.SEVEM, cubesep.SMICA)
ROWS = {"T": slice(0, 1), "QU": slice(1, 3)}
SETTINGS = {
    128: list(itertools.product(PEAKS, ILC_BIASES)),
    512: [([0, 200, 500, 1024], 0.001), ([0, 100, 200, 300, 400, 600, 800, 1024], 0.001)],
}
# Nside, dust, and how many skies. The first of each has Q and U too: their residual is noise, which hardly varies.
GROUPS = ((128, "two_greybodies", 5), (128, "one_greybody", 4), (512, "two_greybodies", 1))


def residuals(nside, dust, seed, fields):
    """By field, each method's and then BROOM's; and each method's largest departure from unit response."""
    options = {"beam_scale": 512 / nside, "dust": dust, "seed": seed, "polarization": len(fields) > 1}
    case = Case.simulated(nside, 15 * 512 / nside, **options)
    sky, found, departures = case.sky(), {field: [] for field in fields}, []
    for method in METHODS:
        solution = method(fwhm_arcmin=case.fwhm_arcmin, lmax=case.lmax).fit(sky)
        maps = case.without_pixel_window(solution.apply(sky).compute())
        for field in fields:
            found[field].append(case.residual(maps[ROWS[field]], ROWS[field]))
        if len(fields) > 1:
            departures.append(np.abs(response(solution, sky) - 1).max())
    with contextlib.redirect_stdout(io.StringIO()):
        for field in fields:
            found[field].append(min(case.residual(case.broom(field, *one)[0], ROWS[field]) for one in SETTINGS[nside]))
    return found, departures


def main(nsides):
    print("rms at |b| > 20° over BROOM's:", ", ".join(method.method for method in METHODS))
    for group, (nside, dust, count) in enumerate(GROUPS):
        if nside not in nsides:
            continue
        skies = [residuals(nside, dust, 801 + 10 * group + n, ("T", "QU")[: 2 - bool(n)]) for n in range(count)]
        for field in ROWS:
            each = np.array([found[field] for found, _ in skies if field in found])
            *ours, peer = np.sqrt((each**2).mean(axis=0))
            ratios = each[:, :-1] / each[:, -1:]
            ranges = f"skies from {ratios.min(axis=0).round(2)} to {ratios.max(axis=0).round(2)}"
            print(f"{nside} {dust:15}{field:3} BROOM {peer:.2f} µK", (ours / peer).round(2), ranges)
        print("  a CMB alone, worst bin of TT, EE and BB, in %:", np.round(skies[0][1], 5) * 100, flush=True)


if __name__ == "__main__":
    main([int(nside) for nside in sys.argv[1:]] or list(SETTINGS))
