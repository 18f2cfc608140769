"""r on LiteBIRD skies with foregrounds, cleaned by NILC: `python -m benchmarks.tensor [NSIDE]`."""

import sys

import dask

import cubesep

REALIZATIONS = 48


def litebird(r, seed, nside=64):
    """The cleaned sky and its two ensembles."""
    simulation = cubesep.Simulation(nside=nside, realizations=REALIZATIONS, seed=seed, cosmology={"r": r})
    sky = simulation.sky("litebird").compute()
    solution, ensembles = cubesep.NILC().fit(sky), [simulation.monte_carlo(one, "litebird") for one in ("cmb", "noise")]
    return [solution.apply(one).compute() for one in (sky, *ensembles)]


def main(nside=64):
    dask.config.set(scheduler="synchronous")
    for r, seeds in ((0.01, range(1, 6)), (0, range(1, 3))):
        for seed in seeds:
            cubes = litebird(r, seed, nside)
            for analysis in (cubesep.TensorRatio(), cubesep.TensorRatio(residual_slopes=[])):
                result = analysis.run(*cubes).compute()
                members, quoted = result["ensemble"].values, result["ensemble_sigma"].values
                print(
                    f"r = {r}, seed {seed}, slopes {analysis.residual_slopes}: {analysis.summary(result)} The ensemble "
                    f"gives {members.mean():.4f}, scatter {members.std(ddof=1):.4f}, quoted {quoted.mean():.4f}.",
                    flush=True,
                )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
