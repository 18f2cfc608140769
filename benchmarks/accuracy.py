"""Residuals at Nside 128 and 60′, beside BROOM's best setting for each sky: `python -m benchmarks.accuracy`."""

import itertools

from benchmarks.skies import Case

PEAKS = ([0, 256], [0, 100, 256], [0, 50, 100, 150, 256])
ILC_BIASES = (0, 0.001, 0.003, 0.01)
FOREGROUNDS = {"all": None, "dust, synchrotron": ["dust", "synchrotron"]}


def main():
    print("rms at |b| > 20° in µK: foregrounds, index scatter, seed, field, cubesep, local, BROOM at best, ratio")
    for seed, (name, scatter, _) in enumerate(itertools.product(FOREGROUNDS, (0.05, 0.2), range(2)), 401):
        case = Case.simulated(128, 60, beam_scale=4, seed=seed, index_scatter=scatter, foregrounds=FOREGROUNDS[name])
        sky = case.sky()
        outputs = [case.nilc(covariance=kind).fit(sky).apply(sky).compute() for kind in ("pooled", "local")]
        for field, rows in (("T", slice(0, 1)), ("QU", slice(1, 3))):
            ours, local = (case.residual(case.without_pixel_window(cmb)[rows], rows) for cmb in outputs)
            settings = itertools.product(PEAKS, ILC_BIASES)
            best = min(case.residual(case.broom(field, *setting)[0], rows) for setting in settings)
            print(
                f"{name:18}{scatter:5}{seed:5} {field:3}{ours:7.3f}{local:7.3f}{best:7.3f}{ours / best:6.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
