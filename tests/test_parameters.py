"""Parameter fits. The quick tests replace CAMB by a stretched and tilted spectrum; the validations run it."""

from functools import cache

import numpy as np
import pytest
import xarray as xr
from scipy.interpolate import CubicSpline
from scipy.optimize import least_squares

import cubesep
from benchmarks.parameters import planck_like_bands
from cubesep import Parameters
from cubesep.cube.arrays import as_cmb
from cubesep.errors import InputError
from cubesep.pipeline.run import make_plan
from cubesep.stats.parameters import fitting
from cubesep.stats.parameters.likelihood import chosen_bands, likelihood_parts, whitened
from cubesep.stats.spectra.coupling import dl_per_cl
from cubesep.theory import expansion
from tests.helpers import CHANNELS, command, write_project
from tests.test_analysed_runs import write_external

SIX, FIDUCIAL = list(expansion.PARAMETERS), np.array(expansion.FIDUCIAL)


@cache
def fiducial_spline():
    return CubicSpline(np.arange(2, 4001), (cubesep.Cosmology().spectra(4000).lensed * dl_per_cl(4000))[:, 2:], axis=1)


def toy_spectra(points, lmax):
    ell, spectra = np.arange(lmax + 1.0).clip(2), []
    for baryons, matter, theta, tau, log_amplitude, ns in points:
        x, (b, c) = (ell * theta / FIDUCIAL[2]).clip(2), np.log([baryons, matter] / FIDUCIAL[:2])
        level = log_amplitude - FIDUCIAL[4] - 2 * (tau - FIDUCIAL[3]) + (ns - FIDUCIAL[5]) * np.log(x / 700)
        spectra.append(
            fiducial_spline()(x) * np.exp(level + 0.4 * b * np.sin(x / 100) - 0.6 * c / (1 + (x / 400) ** 2))
        )
    return np.array(spectra), 67 * (points[:, 2] / FIDUCIAL[2]) ** 5


@pytest.fixture
def toy_theory(monkeypatch):
    for module in (expansion, fitting):
        monkeypatch.setattr(module, "camb_spectra", toy_spectra)
    expansion.expand.cache_clear()
    yield
    expansion.expand.cache_clear()


def toy_bands(point=FIDUCIAL, name="TT"):
    return planck_like_bands(name, 1, toy_spectra(point[None], 1299)[0][0, int(name == "EE")], 1299)


@pytest.mark.parametrize("shift", [0, [0.002, -0.02, 0.02, 0, 0.1, 0.03]], ids=["near", "far"])
def test_the_chain_has_the_peak_and_the_widths_of_the_unexpanded_likelihood(toy_theory, synchronous, shift):
    spectra = toy_bands(FIDUCIAL + shift)
    [result] = (one for _, one in Parameters(samples=3200).run(spectra).compute().groupby("fit"))
    used = spectra.sel(spectrum="TT", true_spectrum="TT").isel(ell=slice(1, None))
    windows, dl, sigma = (used[name].values for name in ("windows", "dl", "sigma"))

    def residuals(x):
        model = toy_spectra(x[None, :6], 1299)[0][0, 0] + x[6] * (np.arange(1300) / 1000) ** 2
        return np.append((dl - windows @ model) / sigma, (x[3] - 0.0544) / 0.0073)

    exact = least_squares(residuals, np.append(FIDUCIAL + shift, 8), x_scale="jac")
    widths = np.sqrt(np.diag(np.linalg.inv(exact.jac.T @ exact.jac)))
    assert np.abs((result["best_fit"][0, :7] - exact.x) / widths).max() < 0.1
    assert np.abs((result["mean"][0, :7] - np.append(FIDUCIAL + shift, 8)) / widths).max() < 3
    np.testing.assert_allclose(result["sigma"][0, :7], widths, 0.1)
    np.testing.assert_allclose(result["chi2"], 2 * exact.cost, atol=0.3)
    assert result["expansion_error"] < 0.2 and not Parameters().summary(result)


def test_a_template_takes_up_a_residual_that_would_bias_the_fit(toy_theory, synchronous):
    spectra = toy_bands()
    shape = 60 * np.exp(-(((spectra["ell"] - 1100) / 150) ** 2))
    clean = spectra["dl"] - 8 * (spectra["ell"] / 1000) ** 2
    spectra["dl"], template = clean + 2 * shape, spectra.assign(extragalactic=0 * clean + shape)
    fitted, ignored = (
        Parameters(samples=640, residual=flag).run(spectra, template=template).compute().isel(fit=0)
        for flag in (True, False)
    )
    assert np.abs((fitted["mean"][:7] - [*FIDUCIAL, 2]) / fitted["sigma"][:7]).max() < 3
    assert fitted["residual_shape"] == "template" and "fits badly" in Parameters().summary(ignored.expand_dims("fit"))


@pytest.mark.parametrize(
    ("options", "attrs", "message"),
    [
        ({}, {"noise": "included"}, "include noise"),
        ({"lmax_tt": [1000, 1500]}, {}, "ℓ = 1500 is beyond the spectra's band limit, ℓ = 1299"),
        ({"lmax_tt": 150}, {}, "7 or more bands"),
        ({"lmax_ee": 1000}, {}, "unknown spectrum 'EE'"),
        ({"lmax_tt": []}, {}, "nothing to fit"),
    ],
)
def test_a_fit_that_cannot_be_right_is_refused_at_once(no_compute, options, attrs, message):
    with no_compute(), pytest.raises(InputError, match=message):
        Parameters(**options).run(toy_bands().assign_attrs(attrs))


def test_a_recipe_whose_spectra_include_noise_says_so_and_fits_nothing(tmp_path, client, capsys):
    recipe = {"store": str(tmp_path / "store"), "external": {"theirs": write_external(tmp_path)[1]}}
    with pytest.raises(InputError, match="include noise"):
        make_plan(recipe | {"analyses": ["parameters"]})
    cubesep.run(recipe | {"analyses": ["spectra"]})
    said = capsys.readouterr()
    assert "spectra include noise" in " ".join((said.out + said.err).split())


def test_a_recipe_goes_from_maps_to_chains_that_getdist_reads(tmp_path, client, toy_theory):
    from cobaya.model import get_model
    from getdist import loadMCSamples

    fit = {"lmin": 4, "lmax_tt": [32], "samples": 640}
    recipe = {
        "store": str(tmp_path / "store"),
        "channels": {name: {"freq_ghz": freq, "fwhm_arcmin": fwhm / 3} for name, (freq, fwhm) in CHANNELS.items()},
        "depth_uk_arcmin": 10,
        "simulate": {"nside": 16, "realizations": 3, "foregrounds": ["dust", "cib"], "components": "all"},
        "methods": ["nilc"],
        "analyses": {"parameters": fit, "spectra": {"bin_width": 4, "apodization_arcmin": 0}},
    }
    cubesep.run(recipe, quiet=True)
    catalog = cubesep.open_catalog(tmp_path / "store")
    spectra, result, *cubes = (
        catalog[f"{kind}_nilc"].read().compute() for kind in ("spectra", "parameters", "cmb", "mc_cmb", "mc_noise")
    )
    direct = cubesep.PowerSpectra(bin_width=4, apodization_arcmin=0).run(*cubes).compute(scheduler="synchronous")
    xr.testing.assert_allclose(spectra[["dl", "ensemble"]], direct[["dl", "ensemble"]])
    assert set(spectra["component"].values) == {"cmb", "dust", "cib", "noise"}
    assert result["residual_shape"].values.tolist() == ["template", "poisson"] and result["prior_limited"].all()

    assert command("export", tmp_path / "store", "parameters_nilc", tmp_path / "chains").exit_code == 0
    assert "already" in command("export", tmp_path / "store", "parameters_nilc", tmp_path / "chains").output
    samples = loadMCSamples(str(tmp_path / "chains/EE_32"), no_cache=True)
    np.testing.assert_allclose(samples.getMeans(), result["mean"].sel(fit="EE_32"), 1e-6)
    assert samples.ranges.getLower("ns") == 0.8 and samples.paramNames.parWithName("H0").isDerived

    stored = {"store": str(tmp_path / "store"), "product": "spectra_nilc", "spectrum": "EE", "lmin": 4}
    point = {**cubesep.Cosmology().model_dump(exclude={"r"}), "residual": 0}
    model = get_model({"likelihood": {"cubesep.cobaya.BandPowers": stored}, "theory": {"camb": None}, "params": point})
    bands = whitened(*(one.values for one in likelihood_parts(spectra, "EE", np.arange(1, 8), spectra)))
    expected = np.sum(bands.residuals(toy_spectra(FIDUCIAL[None], spectra.sizes["multipole"] - 1)[0][0], 0) ** 2)
    np.testing.assert_allclose(-2 * model.loglike({}, return_derived=False), expected, 0.02)


def test_a_real_skys_template_comes_from_the_fiducial_simulation(tmp_path):
    analyses = {"spectra": {"bin_width": 2}, "parameters": {"lmin": 2}}
    simulate = {"fiducial": True, "foregrounds": ["cib"], "components": "all"}
    plan = make_plan(write_project(tmp_path, 0, simulate=simulate, analyses=analyses))
    [fit] = (one for one in plan.products if one.name == "parameters_nilc")
    assert [one.name for one in fit.inputs] == ["spectra_nilc", "spectra_nilc_fiducial"]
    assert fit.preview["residual_shape"][0] == "template"


def test_cobaya_with_its_own_camb_finds_the_same_likelihood():
    from cobaya.model import get_model

    from cubesep.cobaya import BandPowers

    theory = expansion.camb_spectra(FIDUCIAL[None], 1299)[0][0]
    np.testing.assert_allclose(theory[:2, 2:], fiducial_spline()(np.arange(2, 1300))[:2], 3e-3)
    spectra = planck_like_bands("TT", 2, theory[0], 1299)
    model = get_model(
        {
            "likelihood": {"bands": BandPowers({"product": spectra, "lmax": 1000})},
            "theory": {"camb": {"extra_args": {"lens_potential_accuracy": 1}}},
            "params": {**cubesep.Cosmology().model_dump(exclude={"r"}), "residual": {"prior": {"min": 0, "max": 20}}},
        }
    )
    used = spectra.sel(spectrum="TT", true_spectrum="TT", ell=slice(50, 1000))
    expected = (
        ((used["dl"] - used["windows"].values @ (theory[0] + 8e-6 * np.arange(1300) ** 2)) / used["sigma"]) ** 2
    ).sum()
    np.testing.assert_allclose(-2 * model.loglike({"residual": 8}, return_derived=False), expected, atol=0.5)


@pytest.mark.validation
@pytest.mark.parametrize("residual", [False, True])
def test_plancks_published_spectrum_gives_plancks_parameters(data, synchronous, residual):
    ell, dl, sigma = np.loadtxt(data / "spectra/COM_PowerSpect_CMB-TT-binned_R3.01.txt")[:, :3].T
    spectra = cubesep.spectra_from_arrays("TT", [*range(30, 2509, 30), 2509], dl, sigma, ell=ell)
    result = Parameters(tau=0.0522, tau_sigma=0.008, residual=residual).run(spectra).compute().sel(parameter=SIX)
    # Planck 2018 results VI, TT+lowE.
    mean, error = np.array(
        [[0.02212, 0.1206, 1.04077, 0.0522, 3.040, 0.9626], [22e-5, 21e-4, 47e-5, 8e-3, 16e-3, 57e-4]]
    )
    apart = (result["mean"].values[0] - mean) / error
    print(
        f"from Planck's, in σ: {apart.round(2)}; errors over Planck's: {(result['sigma'].values[0] / error).round(2)}"
    )
    assert np.abs(apart).max() < 1 and result["expansion_error"] < 0.2


@pytest.mark.validation
def test_an_ensemble_of_maps_gives_back_its_cosmology_with_unit_pulls(synchronous):
    import camb
    import healpy as hp

    cosmology, count = cubesep.Cosmology(H0=69, omch2=0.116, ns=0.975, As=2.05e-9), 120
    theta = 100 * camb.get_background(camb.set_params(**cosmology.model_dump(exclude={"r"}))).cosmomc_theta()
    truth = np.array(
        [cosmology.ombh2, cosmology.omch2, theta, cosmology.tau, np.log(1e10 * cosmology.As), cosmology.ns]
    )
    channel = cubesep.Channel("cmb", 100, 12, depth_uk_arcmin=15, pol_depth_uk_arcmin=15, nside=512)
    simulation = cubesep.Simulation(realizations=count + 1, cosmology=cosmology, seed=8)
    cmb, noise = (simulation.monte_carlo(kind, [channel])["cmb"].to_dataset() for kind in ("cmb", "noise"))
    sky = noise.isel(realization=count, drop=True)
    sky = as_cmb(sky.assign(maps=sky["maps"] + cmb["maps"].isel(realization=count, drop=True)))
    kept = np.abs(hp.pix2vec(512, np.arange(12 * 512**2))[2]) > 0.25
    members = (one.isel(realization=slice(count)) for one in (cmb, noise))
    spectra = cubesep.PowerSpectra().run(sky, *members, mask=kept).compute()
    errors = (spectra["sigma"] / spectra["ensemble"].std("realization", ddof=1))[:, 2:].mean("ell").values
    print(f"σ over the scatter, mean over bands: {errors.round(3)}")

    result, rng = Parameters().run(spectra).compute(), np.random.default_rng(8)
    expanded, pulls = expansion.expand(spectra.sizes["multipole"] - 1).exact_at(FIDUCIAL), {}
    for name, fit in zip(("TT", "EE"), result["fit"].values, strict=True):
        bands = chosen_bands(spectra, name, 50, None)
        _, *rest = (one.values for one in likelihood_parts(spectra, name, bands, spectra))
        # Each member's peak, with its own draw of the measurement of τ, over the errors of the sky's chain.
        peaks = [
            fitting.Posterior(whitened(dl, *rest), expanded, (rng.normal(truth[3], 0.0073), 0.0073), True).best()[0][:6]
            for dl in spectra["ensemble"].sel(spectrum=name).values[:, bands]
        ]
        pulls[name] = (peaks - truth) / result["sigma"].sel(fit=fit, parameter=SIX).values
        print(f"{fit}: mean pulls {pulls[name].mean(axis=0).round(2)}, rms {pulls[name].std(axis=0).round(2)}")
    pulls = np.hstack(list(pulls.values()))
    assert np.abs(errors - 1).max() < 0.1 and np.abs(pulls.mean(axis=0)).max() < 3.5 / np.sqrt(count)
    assert np.abs(pulls.std(axis=0) - 1).max() < 3.5 / np.sqrt(2 * count)
    assert np.abs((result["mean"][:, :6] - truth) / result["sigma"][:, :6]).max() < 3.5
