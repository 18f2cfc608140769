"""Residuals at Nside 128 and 60′, beside BROOM's best setting for each sky: `python -m benchmarks.accuracy`."""

import itertools
import os
from multiprocessing import get_context

import numpy as np

from benchmarks.skies import Case
from benchmarks.speed import ONE_THREAD

PEAKS = ([0, 256], [0, 100, 256], [0, 50, 100, 150, 256])
ILC_BIASES = (0, 0.001, 0.003, 0.01)
FOREGROUNDS = {"dust, synchrotron": ["dust", "synchrotron"], "all": None}
SKIES = {"T": 5, "QU": 1}  # chance rules the temperature residual, and noise the polarization's


def residuals(foregrounds, scatter, field, seed):
    """Ours, ours with the paper's covariances, and BROOM's least."""
    options = {"index_scatter": scatter, "foregrounds": FOREGROUNDS[foregrounds], "polarization": field == "QU"}
    case, rows = (
        Case.simulated(128, 60, beam_scale=4, seed=seed, **options),
        slice(0, 1) if field == "T" else slice(1, 3),
    )
    sky = case.sky()
    outputs = [case.nilc(covariance=kind).fit(sky).apply(sky).compute() for kind in ("pooled", "local")]
    peer = min(case.residual(case.broom(field, *setting)[0], rows) for setting in itertools.product(PEAKS, ILC_BIASES))
    return [*(case.residual(case.without_pixel_window(cmb)[rows], rows) for cmb in outputs), peer]


def main():
    groups = list(itertools.product(FOREGROUNDS, (0.05, 0.2), SKIES))
    seeds = itertools.count(701)
    os.environ.update(ONE_THREAD)
    with get_context("spawn").Pool() as pool:
        jobs = [
            [pool.apply_async(residuals, (*group, next(seeds))) for _ in range(SKIES[group[2]])] for group in groups
        ]
        print(
            "rms at |b| > 20° in µK: foregrounds, index scatter, field, cubesep, local, BROOM, ratio, each sky's ratio"
        )
        for (foregrounds, scatter, field), results in zip(groups, jobs, strict=True):
            each = np.array([result.get() for result in results])
            ours, local, peer = np.sqrt((each**2).mean(axis=0))
            figures = f"{ours:7.3f}{local:7.3f}{peer:7.3f}{ours / peer:6.2f}"
            print(f"{foregrounds:18}{scatter:5} {field:3}{figures}", (each[:, 0] / each[:, 2]).round(2), flush=True)


if __name__ == "__main__":
    main()
