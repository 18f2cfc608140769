"""Temperature NILC on one thread, beside BROOM and the bare transforms: `python -m benchmarks.speed [NSIDE]`."""

import os
import sys
import time

# Read when the libraries load, which is why they are imported inside main.
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "DUCC0_NUM_THREADS"], "1")


def cpu_seconds(work, repeats=1):
    """The least of some tries, and the result."""
    times = []
    for _ in range(repeats):
        started = time.process_time()
        result = work()
        times.append(time.process_time() - started)
    return min(times), result


def main(nside):
    import dask
    import numpy as np

    from benchmarks.skies import Case
    from cubesep.sphere.healpix import analyse, synthesize

    dask.config.set(scheduler="synchronous")
    case = Case.simulated(nside, 15 * 512 / nside, beam_scale=512 / nside, seed=201, polarization=False)

    def fit_and_apply():
        sky = case.sky()
        solution = case.nilc().fit(sky)
        return solution, solution.apply(sky).compute()

    first, _ = cpu_seconds(fit_and_apply)
    ours, (solution, cmb) = cpu_seconds(fit_and_apply, 3)
    fresh = type(solution)(solution.dataset)  # without the cleaned sky that a fit keeps
    other, _ = cpu_seconds(lambda: fresh.apply(case.sky()).compute(), 3)
    maps = np.array(list(case.maps.values()))
    floor, _ = cpu_seconds(lambda: synthesize(analyse(maps, case.lmax)[0], nside), 3)
    residual = case.residual(case.without_pixel_window(cmb), slice(1))
    print(f"Nine channels, Nside {nside}, lmax {case.lmax}, one thread")
    print(f"cubesep, fit and apply       {ours:6.2f} s   residual {residual:.2f} µK   (first call {first:.2f} s)")
    print(f"cubesep, one more sky        {other:6.2f} s")
    print(f"nine analyses, one synthesis {floor:6.2f} s")
    peaks = [*solution["ell_peak"].values.tolist(), case.lmax]
    for label, adapt_nside in (("default", False), ("adapt_nside", True)):
        maps, seconds = case.broom("T", peaks, 0.001, adapt_nside)
        residual = case.residual(maps, slice(1))
        print(f"BROOM, {label:21} {seconds:6.2f} s   residual {residual:.2f} µK   {seconds / ours:.0f} times as long")


if __name__ == "__main__":
    os.environ.update(ONE_THREAD)
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 512)
