"""The tensor-to-scalar ratio: against the exact likelihood, CAMB, and skies with a known r."""

from functools import cache

import camb
import healpy as hp
import numpy as np
import pytest
from scipy.stats import gamma

import cubesep
from benchmarks.tensor import litebird
from cubesep import TensorRatio
from cubesep.errors import InputError
from cubesep.pipeline.run import make_plan
from cubesep.sky.cmb import draw_gaussian
from cubesep.sphere.alm import filtered, power_spectrum
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.windows import gaussian_transfer
from cubesep.stats.spectra.coupling import dl_per_cl
from cubesep.stats.tensor.analysis import _high_latitudes
from cubesep.stats.tensor.likelihood import Likelihood, smooth_distortions
from tests.helpers import as_cubes, is_near, small_channels
from tests.test_partial_skies import southern_field

pytestmark = pytest.mark.usefixtures("synchronous")
PLAIN = TensorRatio(residual_slopes=[])


@cache
def skies(r, count, nside=16, seed=1):
    transfer, cosmology = gaussian_transfer(10240 / nside, nside, 3 * nside - 1), cubesep.Cosmology(r=r)
    alm = np.array([draw_gaussian(seed, n, cosmology, 3 * nside - 1, 3) for n in range(count)])
    return synthesize(filtered(alm, transfer), nside)


def cubes(sky, ensemble, **options):
    """With white noise of 2 µK arcmin."""
    pixel = hp.nside2resol(hp.npix2nside(sky.shape[-1]), arcmin=True)
    noise = np.random.default_rng(0).normal(0, 2 / pixel, (len(ensemble) + 1, *sky.shape)).astype(np.float32)
    return as_cubes(sky + noise[0], ensemble, noise[1:], **options)


def test_for_chi_squared_bands_the_likelihood_is_the_exact_one():
    modes, scalar, tensor, noise = np.array([5, 16, 90]), np.array([1, 4, 9.0]), np.array([300, 100, 200.0]), 2
    variances = 2 / modes * np.array([(scalar + noise) ** 2, 2 * (scalar + noise) * tensor, tensor**2])
    likelihood = Likelihood(scalar, tensor, variances, np.eye(3), *np.zeros((3, 0, 3)))
    dl = np.array([9, 4, 12.0])
    grid, posterior = likelihood.posterior(dl)
    exact = gamma.pdf(dl + noise, modes / 2, scale=(scalar + noise + np.outer(grid, tensor)) * 2 / modes).prod(axis=1)
    np.testing.assert_allclose(posterior, exact / np.trapezoid(exact, grid), rtol=2e-3)
    assert likelihood.peak(dl) == pytest.approx(grid[exact.argmax()], abs=grid[1]) and exact[-1] < 1e-4 * exact.max()


def test_the_error_counts_residuals_that_stray_from_their_power_laws():
    ell, rng = np.arange(15.0, 150, 10), np.random.default_rng(0)
    tensor, laws = (ell / 80) ** 2 * np.exp(-((ell / 80) ** 2)), np.array([np.ones(14), (ell / 80) ** 2])
    kernel = np.exp(-(np.log(ell[:, None] / ell) ** 2) / (2 * 0.4**2))
    bands = 2 * tensor + [1, 10] @ laws * rng.multivariate_normal(np.ones(14), 0.1**2 * kernel, 150)
    bands += rng.normal(0, 0.2, bands.shape)

    def pulls(rms):
        variances, distortions = np.outer([0.2**2, 0, 0], np.ones(14)), smooth_distortions(ell, rms)
        likelihood = Likelihood(np.zeros(14), tensor, variances, np.eye(14), laws, distortions, np.zeros((0, 14)))
        fits = [likelihood.fit(one, np.array([2.0])) for one in bands]
        return np.array([one.score * one.sigma for one in fits])

    assert is_near(pulls(0.1)[:, 0], 0) and pulls(0.1).std() == pytest.approx(1, abs=0.15) and pulls(0).std() > 3


def test_the_simulator_plants_the_tensor_modes_of_the_template():
    template = TensorRatio(cosmology={"r": 0.3}).templates(47)
    planted = cubesep.Simulation(nside=16, realizations=16, cosmology={"r": 0.05}, foregrounds=[])
    cube = planted.monte_carlo("cmb", small_channels()[3:])["353"]
    bb = (
        np.array([hp.anafast(one, lmax=30)[2] for one in cube["maps"].values])[:, 2:]
        / cube["transfer"].values[2, 2:31] ** 2
    )
    assert is_near(((bb - template[0, 2, 2:31]) / template[1, 2, 2:31]).mean(axis=1), 0.05)


@pytest.mark.parametrize(("r", "other"), [(0, 0.01), (0.01, 0)])
def test_r_is_unbiased_with_the_quoted_error_whatever_the_ensembles_r(r, other):
    sky = skies(r, 1, seed=2)[0]
    same, apart = (PLAIN.run(*cubes(sky, skies(one, 80))).compute() for one in (r, other))
    for name in ("r", "sigma", "upper_limit"):
        assert apart[name].item() == pytest.approx(same[name].item(), rel=1e-6)
    assert is_near(same["ensemble"].values, r) and abs(same["r"] - r) < 3 * same["sigma"]
    assert same["ensemble"].std() / np.sqrt(np.square(same["ensemble_sigma"]).mean()) == pytest.approx(1, abs=0.25)
    below = same["r_grid"] <= same["upper_limit"]
    assert np.trapezoid(same["posterior"][below], same["r_grid"][below]) == pytest.approx(0.95, abs=0.005)


def test_residuals_and_extra_lensing_are_taken_up_where_they_would_bias_r():
    maps = skies(0.01, 21, 32)
    ell, transfer = np.arange(96), gaussian_transfer(320, 32, 95)
    white = draw_gaussian(5, 0, cubesep.Cosmology(), 95, 3) * np.float32([[0], [0], [1]])
    # Exactly six times the power of lensing, which is white at these multipoles.
    scale = np.sqrt(6 * cubesep.Cosmology().spectra(95).lensed[2] / (power_spectrum(white[2]) + (ell < 2)))
    dirty = cubes(maps[0] + synthesize(filtered(white, transfer * scale), 32), maps[1:])
    analyses = PLAIN, TensorRatio(), TensorRatio(residual_slopes=[], lensing_sigma=10)
    plain, *fitted = (analysis.run(*dirty).compute() for analysis in analyses)
    assert plain["r"] - 0.01 > 5 * plain["sigma"] and all(abs(one["r"] - 0.01) < 3 * one["sigma"] for one in fitted)
    assert (fitted[0]["dl_residual"] / fitted[0]["dl_lensing"])[-1] == pytest.approx(6, rel=0.4)


@pytest.mark.parametrize(("frame", "code"), [("galactic", "G"), ("equatorial", "C"), ("ecliptic", "E")])
def test_the_galactic_plane_is_cut_in_any_frame(frame, code):
    height = hp.Rotator(coord=[code, "G"])(hp.pix2vec(16, np.arange(3072)))[2]
    assert (_high_latitudes(16, frame, 20) != (np.abs(height) > np.sin(np.radians(20)))).sum() <= 2


def test_bands_that_a_filter_removed_are_left_out():
    sky, mc_cmb, mc_noise = cubes(skies(0.01, 80)[0], skies(0.01, 80)[:20], high_pass=(10, 11))
    result = PLAIN.run(sky, mc_cmb, mc_noise).compute()
    assert np.isnan(result["dl"]).values.tolist() == [True, False, False] and np.isfinite(result["sigma"])


def recipe(folder, **changes):
    channels = {one.name: {"freq_ghz": one.freq_ghz, "fwhm_arcmin": one.fwhm_arcmin} for one in small_channels()}
    simulate = {"nside": 16, "realizations": 20, "foregrounds": [], "cosmology": {"r": 0.05}}
    inputs = {"channels": channels, "depth_uk_arcmin": 2, "simulate": simulate | changes.pop("simulate", {})}
    return {
        "store": str(folder / "store"),
        **inputs,
        "methods": ["nilc"],
        "analyses": {"r": {"bin_width": 6} | changes},
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"simulate": {"realizations": 0}}, "analyses.r needs mc_cmb_nilc"),
        ({"simulate": {"realizations": 5}}, "20 or more realizations"),
        ({"simulate": {"polarization": False}}, "r needs polarization"),
        ({"lmin": 20}, "4 or more bands"),
        ({"noise": "yr"}, "needs those splits"),
        ({"residual_slopes": [2, 2]}, "listed twice"),
    ],
)
def test_a_run_that_lacks_something_is_refused_before_any_computing(tmp_path, no_compute, changes, message):
    with no_compute(), pytest.raises(InputError, match=message):
        make_plan(recipe(tmp_path, **changes))


def test_a_run_finds_the_r_that_its_recipe_plants(tmp_path, client):
    cubesep.run(recipe(tmp_path, residual_slopes=[]), quiet=True)
    result = cubesep.open_catalog(tmp_path / "store")["r_nilc"].read().compute()
    assert abs(result["r"] - 0.05) < 3 * result["sigma"] < 0.04 and is_near(result["ensemble"].values, 0.05)
    assert result.attrs["noise"] == "hm" and PLAIN.summary(result).startswith("r = 0.0")


@pytest.mark.validation
def test_the_template_is_cambs():
    settings = camb.set_params(**cubesep.Cosmology().model_dump() | {"r": 0.1}, nt=0, WantTensors=True, lmax=400)
    tensor = camb.get_results(settings).get_tensor_cls(200, CMB_unit="muK")[2:, 2]
    np.testing.assert_allclose(0.1 * (PLAIN.templates(200)[1, 2] * dl_per_cl(200))[2:], tensor, rtol=0.02)


@pytest.mark.validation
@pytest.mark.parametrize("r", [0, 0.01])
@pytest.mark.parametrize("analysis", [PLAIN, TensorRatio()], ids=["plain", "residuals"])
def test_the_errors_of_a_large_ensemble_are_right(r, analysis):
    maps = skies(r, 401, 32, seed=3)
    result = analysis.run(*cubes(maps[0], maps[1:])).compute()
    ratio = (result["ensemble"].std() / np.sqrt(np.square(result["ensemble_sigma"]).mean())).item()
    print(f"scatter {result['ensemble'].std().item():.5f}, or {ratio:.2f} of the quoted error")
    assert abs(result["ensemble"].mean() - r) < 0.2 * result["ensemble"].std() and abs(ratio - 1) < 0.15


@pytest.mark.validation
@pytest.mark.parametrize("r", [0, 0.01])
def test_litebird_skies_with_foregrounds_give_the_planted_r_on_average(r):
    result, bare = (TensorRatio().run(*one).compute() for one in litebird(r, 20))
    found, sigma = result["ensemble"].values, result["ensemble_sigma"].values
    shift = (found - bare["ensemble"].values).mean() / sigma.mean()
    print(f"mean {found.mean():.4f} ± {sigma.mean():.4f} each; the residuals add {shift:.2f}σ")
    assert abs(found.mean() - r) < 0.5 * sigma.mean() and -0.1 < shift < 0.5
    assert (found + 1.645 * sigma < r).sum() <= 1 and result["upper_limit"] > r
    assert 0.6 < found.std(ddof=1) / sigma.mean() < 1.1


@pytest.mark.validation
def test_what_leaks_from_the_band_limit_of_a_small_coarse_field_is_not_fitted():
    instrument, simulation = "simons_observatory", cubesep.Simulation(nside=32, realizations=40, cosmology={"r": 0.01})
    sky = simulation.sky(instrument).compute()
    solution = cubesep.NILC(footprint=southern_field(32)).fit(sky)
    ensembles = (simulation.monte_carlo(kind, instrument) for kind in ("cmb", "noise"))
    result = TensorRatio().run(*(solution.apply(one).compute() for one in (sky, *ensembles))).compute()
    found, sigma = result["ensemble"].values, result["ensemble_sigma"].values
    print(f"r = {result['r']:.3f} ± {result['sigma']:.3f}; the ensemble's mean is {found.mean():.3f}")
    assert abs(found.mean() - 0.01) < 0.4 * sigma.mean() and abs(result["r"] - 0.01) < 3 * result["sigma"]
