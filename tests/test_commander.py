from functools import cache

import healpy as hp
import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.stats import kstest

import cubesep
from cubesep.cube.schema import channels_of
from cubesep.errors import InputError
from cubesep.instrument.units import rj_per_cmb
from cubesep.separators.commander.ladder import LevelOptions, ladder
from cubesep.separators.commander.model import build_model, to_physical
from cubesep.separators.commander.pixels import maximize, signal
from cubesep.separators.commander.sweeps import sweep_pixels
from cubesep.separators.components import Component, resolved
from cubesep.separators.resolution import Resolution
from cubesep.sky.emitters import SkyModel
from cubesep.sky.galactic import Galaxy
from cubesep.sphere.alm import power_spectrum
from cubesep.sphere.healpix import analyse, synthesize
from cubesep.theory.spectra import fiducial_spectra
from tests.helpers import draw_cmb, high_latitude, real_sky_score, rms
from tests.skies import changed_sky, planck_like, planck_sky, real_sky, residuals, response

PLANCK = cubesep.preset("planck2015")
BANDS = [cubesep.Bandpass.top_hat(channel.freq_ghz, 0.25) for channel in PLANCK.values()]
SIGMA = np.array([channel.depth_uk_arcmin for channel in PLANCK.values()])[:, None] / 60
MATCHING = {
    "dust": {"parameters": {"index": [1.55, 0.05], "temperature": [19.6, 1.0]}},
    "synchrotron": {"parameters": {"index": [-3.0, 0.05]}},
}
GAINS = {"070": 1.01, "100": 0.99, "217": 1.01}
OFFSETS = {"044": [20, 0, 3, 0], "100": [-15, 5, 0, 0], "353": [100, 0, 0, -20]}


def emitted(cmb, dust, synchrotron, dust_index, kelvin, synchrotron_index):
    """Each band's signal, by sums over all its frequencies."""
    signals = []
    for band in BANDS:
        freq, h_over_k = band.freq_ghz.reshape(-1, *[1] * np.ndim(cmb)), 0.04799243
        grey = (freq / 353) ** (dust_index + 1) * np.expm1(h_over_k * 353 / kelvin) / np.expm1(h_over_k * freq / kelvin)
        rj = dust * grey + synchrotron * (freq / 30) ** synchrotron_index
        signals.append(cmb + band.weight @ rj / (band.weight @ rj_per_cmb(band.freq_ghz)))
    return np.array(signals)


def drawn_pixels(count, brightness, positive=False):
    """Pixels whose spectral parameters follow their priors."""
    rng = np.random.default_rng(1)
    components = {n: resolved(n, Component(positive=positive, **options)) for n, options in MATCHING.items()}
    true = np.array(
        [
            rng.normal(0, 70, count),
            *(brightness * rng.uniform(0, 2, (2, count))),
            *rng.normal([[1.55], [19.6], [-3]], [[0.05], [1], [0.05]], (3, count)),
        ]
    )
    data = emitted(*true) + SIGMA * rng.normal(size=(9, count))
    offset, factor = to_physical(components)[..., None]
    return build_model(components, BANDS), data, SIGMA**2 + 0 * data, true, lambda scaled: offset + factor * scaled


@pytest.mark.parametrize(("brightness", "positive"), [(3000, False), (30, False), (1, True)])
def test_the_maximum_is_the_one_that_scipy_finds(brightness, positive):
    model, data, variance, true, physical = drawn_pixels(12, brightness, positive)
    fit = maximize(model, data, variance)
    assert fit.converged.all()
    for values, start, ours, cost in zip(data.T, true.T, physical(fit.parameters).T, fit.cost, strict=True):

        def pulls(x, values=values):
            return np.r_[(values - emitted(*x)) / SIGMA[:, 0], (x[3:] - [1.55, 19.6, -3]) / [0.05, 1, 0.05]]

        lower = [-np.inf, *[0 if positive else -np.inf] * 2, *[-np.inf] * 3]
        best = least_squares(pulls, start, bounds=(lower, np.inf), x_scale="jac")
        errors = np.sqrt(np.diag(np.linalg.inv(best.jac.T @ best.jac)))
        assert (np.abs(ours - best.x) < 0.3 * errors).all()
        assert cost == pytest.approx(2 * best.cost, abs=0.3)


def test_chi2_is_as_expected_and_strong_signals_give_unbiased_indices():
    model, data, variance, true, physical = drawn_pixels(4000, 1000)
    fit = maximize(model, data, variance)
    assert kstest(fit.cost, "chi2", (6,)).pvalue > 0.01
    errors = physical(fit.parameters) - true
    assert (np.abs(errors.mean(axis=1)) < 0.06 * errors.std(axis=1)).all()
    assert (errors[3:].std(axis=1) < [0.02, 0.5, 0.03]).all()
    assert rms(errors[0] / fit.cmb_error) == pytest.approx(1, abs=0.04)
    assert np.allclose((((data - signal(model, fit.parameters)) / SIGMA) ** 2).sum(axis=0), fit.chi2, atol=0.3)


def test_the_weights_are_the_fits_linear_response():
    model, data, variance, _, _ = drawn_pixels(300, 100)
    change = 0.5 * SIGMA * np.random.default_rng(2).normal(size=data.shape)
    before, after = maximize(model, data, variance), maximize(model, data + change, variance)
    moved = after.parameters[0] - before.parameters[0]
    assert rms(moved - (before.weights * change).sum(axis=0)) < 0.05 * rms(moved)


@pytest.mark.parametrize(("brightness", "positive"), [(300, False), (3, True)])
def test_gibbs_intervals_cover_the_truth(brightness, positive):
    model, data, variance, true, physical = drawn_pixels(1500, brightness, positive)
    maximum, rng, draws = maximize(model, data, variance).parameters, np.random.default_rng(3), []
    state = maximum.copy()
    for _ in range(104):
        sweep_pixels(model, data, variance, None, 0, maximum, state, 2, rng)
        draws.append(physical(state))
    below = (np.array(draws[5:]) < true).sum(axis=0)  # uniform from 0 to 99
    covered = ((below >= 16) & (below < 84)).mean(axis=1)
    assert np.abs(covered - 0.68).max() < 3.5 * np.sqrt(0.68 * 0.32 / 1500)
    assert not positive or np.min(draws, axis=(0, 2))[1:3].min() >= 0


@cache
def matching_sky(seed=5, nside=32):
    """Dust and synchrotron as in the model, through one beam, with planted gains, monopoles and dipoles."""
    channels = [channel.changed(fwhm_arcmin=12000 / nside) for channel in PLANCK.values()]
    options = {"foregrounds": list(MATCHING), "dust": "one_greybody", "splits": [], "gains": GAINS}
    simulation = cubesep.Simulation(nside=nside, seed=seed, **options)
    basis = np.array([np.ones(12 * nside**2), *hp.pix2vec(nside, np.arange(12 * nside**2))])

    def with_offsets(name, maps):
        maps[0] += OFFSETS.get(name, np.zeros(4)) @ basis
        return maps

    return simulation, changed_sky(simulation.sky(channels).compute(), with_offsets)


@cache
def sampling_solution(seed=5):
    sampling = {"chains": 2, "draws": 20, "burn_in": 3, "sweeps": 2}
    options = {"components": MATCHING, "mode": "gibbs", "sampling": sampling, "polarization": False, "lmax": 64}
    return cubesep.Commander(**options).fit(matching_sky(seed)[1])


@pytest.fixture
def sampled():
    return sampling_solution()


def cmb_coverage(samples, seed):
    true = synthesize(draw_cmb(seed, "sky", samples["transfer"].values[None]), 32)[0]
    return np.mean((np.abs(samples["cmb_mean"] - true) < samples["cmb_rms"]).values[high_latitude(32)])


def test_planted_offsets_and_gains_are_recovered(sampled):
    fitted = sampled.product("globals", matching_sky()[1]).compute()
    planted = np.array([[*OFFSETS.get(name, [0] * 4), GAINS.get(name, 1), 0] for name in PLANCK])
    wrong, error = np.abs(fitted["value"].values - planted), fitted["error"].values
    assert (wrong <= 3 * error).all()
    assert wrong[:, 4].max() < 0.002
    assert error[[1, 3], 0].max() < 1


def test_a_matching_sky_has_the_expected_chi2_and_indices(sampled):
    simulation, sky = matching_sky()
    level, kept = sampled.product("level_t1", sky).compute(), high_latitude(32)
    assert len(cubesep.plot_level(level).axes) == 2 * 7  # three amplitudes, three indices and χ², with colour bars
    assert 3 < level["chi2"].values[kept].mean() < 6  # nine channels, three amplitudes, and three indices with priors
    true = Galaxy(SkyModel(simulation.seed, 32, 0.05, True)).varying("dust index", 1.55, 1)
    strong = kept & (level["dust"].values[0] > 80)
    error = (level["dust_index"].values - true)[strong]
    assert abs(error.mean()) < 0.01
    assert error.std() < 0.5 * true.std()
    variance = sampled["noise_variance"].values[0]
    assert np.allclose(
        ((level["residual"].values[:, 0] ** 2).T / variance).sum(axis=1)[kept], level["chi2"][kept], rtol=0.05, atol=0.1
    )


@pytest.mark.validation
def test_chains_cover_the_cmb_over_many_skies():
    skies = {seed: sampling_solution(seed).product("samples", matching_sky(seed)[1]) for seed in range(100, 112)}
    covered = np.mean([cmb_coverage(samples, seed) for seed, samples in skies.items()])
    print(f"covered {covered:.3f}")
    assert covered == pytest.approx(0.68, abs=0.05)


def test_chains_cover_the_cmb_and_its_spectrum(sampled):
    simulation, sky = matching_sky()
    samples = sampled.product("samples", sky).compute()
    assert samples["dust_index"].dims == ("chain", "draw", "cell")
    alm = draw_cmb(simulation.seed, "sky", np.ones((1, 65)))
    spectrum = ((samples["cl_mean"] - fiducial_spectra(64)[0]) / samples["cl_rms"]).values[6:45]
    # The errors of the fitted dipoles are common to all pixels, so one sky's coverage scatters by 0.08.
    assert cmb_coverage(samples, simulation.seed) == pytest.approx(0.68, abs=0.16)
    assert rms(spectrum) == pytest.approx(1, abs=0.3)
    assert (
        np.corrcoef(*(c[6:45] / fiducial_spectra(64)[0, 6:45] for c in (samples["cl_mean"], power_spectrum(alm)[0])))[
            0, 1
        ]
        > 0.7
    )
    assert max(np.nanmedian(samples[f"{name}_rhat"]) for name in ("cmb", "dust_index", "globals", "cl")) < 1.1


def test_a_level_is_exported_with_a_column_for_each_map(sampled, tmp_path):
    level = sampled.product("level_t1", matching_sky()[1]).compute()
    cubesep.export_fits(level, tmp_path / "level.fits")
    dust, residual = hp.read_map(tmp_path / "level.fits", field=["DUST_I", "RESIDUAL_143_I"])
    assert np.array_equal(dust, level["dust"].values[0])
    assert np.array_equal(residual, level["residual"].sel(channel="143").values[0])


def test_the_unit_of_the_input_does_not_matter():
    simulation = planck_like(16, seed=3, splits=[], polarization=False)
    channels, maps = simulation.observing("planck2015"), simulation.sky("planck2015").compute()
    outputs = []
    for unit, factor in (("uK_CMB", 1), ("K_CMB", 1e-6)):
        sky = cubesep.sky_from_arrays({n: maps[n]["maps"].values[0] * factor for n in maps}, channels, unit=unit)
        outputs.append(cubesep.Commander().fit(sky).apply(sky).compute())
    assert rms((outputs[0]["maps"] - outputs[1]["maps"]).values[0, 0, outputs[0]["mask"].values[0]]) < 0.02


@pytest.fixture(scope="module")
def solution():
    return cubesep.Commander(lmax=64).fit(planck_sky()[1])


def test_a_cmb_alone_comes_through_whole(solution):
    assert np.abs(response(solution, planck_sky()[1]) - 1).max() < 0.005


def test_the_sky_is_cleaned_and_a_stored_solution_gives_the_same(solution):
    simulation, sky = planck_sky()
    cmb = solution.apply(sky).compute()
    (t_error, t_rms), (p_error, _) = residuals(simulation, cmb)
    [_, (nilc_error, _)] = residuals(simulation, cubesep.NILC(lmax=64).fit(sky).apply(sky))
    assert t_error < 0.15 * t_rms
    assert p_error < 1.3 * nilc_error
    again = type(solution)(solution.dataset.compute()).apply(sky)["maps"].values
    assert np.allclose(again, cmb["maps"].values, atol=0.05)
    assert np.allclose(again[0], again[1:].mean(axis=0), atol=0.05)


def test_ensembles_go_through_linearly_and_are_not_filled(solution):
    simulation, _ = planck_sky()
    cmb, noise = (simulation.monte_carlo(kind, "planck2015", [0]) for kind in ("cmb", "noise"))
    noise = noise.sel(split="full", drop=True)
    total = cubesep.ensemble_from_arrays({n: (cmb[n]["maps"] + 2 * noise[n]["maps"]).values for n in cmb}, like=cmb)
    parts = [
        solution.apply(cubesep.ensemble_from_arrays({n: one[n]["maps"].values for n in one}, like=cmb))
        for one in (cmb, noise)
    ]
    assert np.allclose(solution.apply(total)["maps"], parts[0]["maps"] + 2 * parts[1]["maps"], atol=0.01)


def test_the_hybrid_follows_each_level_in_its_range(solution):
    sky = planck_sky()[1]
    assert np.allclose(solution["level_window"].sel(level=["t1", "t2"]).sum("level")[2:], 1)
    hybrid, kept = solution.apply(sky), solution["mask"].values[0]
    level = solution.product("level_t2", sky)
    assert not (level["mask"].values & ~hp.ud_grade(solution["mask_t1"].values * 1.0, 32).astype(bool)).any()
    difference = (hybrid["maps"].values[0, 0] - level["cmb"].values[0]) * kept
    spectra = power_spectrum(analyse(np.array([[difference], [level["cmb"].values[0] * kept]]), 60))[:, 0, 30:]
    assert spectra[0].sum() < 0.02 * spectra[1].sum()


def test_plancks_ladder_is_the_papers():
    cubes = channels_of(cubesep.Simulation(splits=[]).sky("planck2015"))
    levels = ladder(cubes, 0, Resolution(2048, 5, 4000), None) + ladder(cubes, 1, Resolution(1024, 10, 2000), None)
    found = [(round(level.options.fwhm_arcmin), level.channels[0], level.nside) for level in levels]
    assert found == [(32, "030", 256), (7, "143", 1024), (5, "217", 2048), (32, "030", 256), (10, "100", 1024)]
    given = [{"fwhm_arcmin": 40, "ramp": [200, 300]}, {"fwhm_arcmin": 7.5, "ramp": [1000, 1200]}, {"fwhm_arcmin": 5}]
    low, middle, top = ladder(cubes, 0, Resolution(2048, 5, 4000), [LevelOptions(**one) for one in given])
    assert np.allclose([low.window[[200, 250, 300]], middle.window[[1000, 1100, 1200]]], [1, 0.5, 0])
    assert np.allclose([middle.window[[200, 250, 300]], top.window[[1000, 1100, 1200]]], [0, 0.5, 1])


@pytest.mark.parametrize("patch_nside", [0, 1])
def test_polarization_alone_gives_its_own_indices(patch_nside):
    simulation = planck_like(16, seed=2, foregrounds=list(MATCHING), dust="one_greybody", index_scatter=0, splits=[])
    sky = changed_sky(
        simulation.sky("planck2015").compute(), lambda _, maps: maps * (np.arange(len(maps)) > 0)[:, None]
    )
    wrong = {"synchrotron": {"parameters": {"index": [-2.7, 0.3]}}, "dust": {"parameters": {"temperature": 19.6}}}
    solution = cubesep.Commander(temperature=False, components=wrong, p={"patch_nside": patch_nside}).fit(sky)
    level = solution.product("level_p1", sky)
    assert np.median(level["synchrotron_index"]) == pytest.approx(-3, abs=0.05)
    assert np.median(level["dust_index"]) == pytest.approx(1.55, abs=0.02)
    assert len(np.unique(level["dust_index"])) == (12 if patch_nside else 1)
    assert not solution["mask"].values[0].any()


def test_a_users_law_lines_and_regions_are_fitted():
    simulation, nside = planck_like(16, seed=4, foregrounds=list(MATCHING), dust="one_greybody", polarization=False), 16
    channels = [channel.changed(fwhm_arcmin=500) for channel in PLANCK.values()]
    sky = simulation.model_copy(update={"beam_scale": 1}).sky(channels).compute()
    blob = np.exp(30 * (hp.pix2vec(nside, np.arange(3072))[2] - 1))

    def bump(freq, reference, width):
        return np.exp(-0.5 * (np.log(freq / reference) / width) ** 2)

    def with_more(name, maps):
        freq = PLANCK[name].freq_ghz
        return maps + (freq < 400) * 300 * blob * bump(freq, 60, 0.3) / rj_per_cmb(freq)

    own = cubesep.Component(law=bump, reference_ghz=60, parameters={"width": [0.32, 0.02]}, regions=[(0, 90, 50)])
    components = {**MATCHING, "bump": own, "thermal_sz": None, "hcn": None, "co21": None}
    sky = changed_sky(sky, with_more)
    level = cubesep.Commander(components=components, globals={"offsets": False}).fit(sky).product("level_t1", sky)
    assert level["bump"].values[0, 0] == pytest.approx(300 * blob[0], rel=0.05)
    assert level["bump_width"].values[0] == pytest.approx(0.3, abs=0.01)
    assert not level["bump"].values[0, 1500:].any()
    assert np.count_nonzero(level["thermal_sz"]) < 10


def test_a_bandpass_shift_is_recovered():
    options = {"foregrounds": list(MATCHING), "dust": "one_greybody", "index_scatter": 0, "polarization": False}
    channels = {name: channel.changed(fwhm_arcmin=500) for name, channel in PLANCK.items()}
    maps = cubesep.Simulation(nside=16, **options).sky({**channels, "217": channels["217"].changed(freq_ghz=219.17)})
    sky = cubesep.sky_from_arrays({name: maps[name]["maps"].values[0] for name in maps}, channels)
    references = {"shift_prior": 0.02, "gain_prior": 0, "references": ["030", "100", "143", "353", "857"]}
    fitted = cubesep.Commander(components=MATCHING, globals=references).fit(sky).product("globals", sky)
    assert fitted["value"].sel(channel="217", global_parameter="shift") == pytest.approx(0.01, abs=0.002)


def test_pixels_that_do_not_converge_are_counted_and_masked():
    sky = planck_like(16, seed=3, polarization=False).sky("planck2015")
    with pytest.warns(UserWarning, match="pixels of level t. did not converge, and are masked"):
        solution = cubesep.Commander(iterations=2, components="dust, synchrotron").fit(sky)
    failed = ~solution.product("level_t2", sky)["converged"].values
    assert solution["unconverged"].sel(level="t2") == failed.sum() > 0
    assert not solution["mask"].values[0, failed].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"channels": "030, 100, 353", "components": "dust, synchrotron, free_free"},
            "dust, synchrotron, free_free cannot",
        ),
        ({"components": "dust, co, co10, co21, co32"}, "amplitudes of co, co10, co21, co32 cannot all be fixed"),
        ({"components": "dust, duct"}, "duct"),
        ({"components": {"dust": {"parameters": {"beta": 1.5}}}}, "beta"),
        ({"components": {"cold": {"law": "greybody"}}}, "component cold: its law needs"),
        ({"t": {"levels": [{"fwhm_arcmin": 1}]}}, "too few channels"),
        ({"globals": {"references": "144"}}, "144"),
    ],
)
def test_a_model_that_cannot_be_fitted_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        cubesep.Commander(**options).fit(planck_sky()[1], compute=False)


def test_a_prior_can_fix_what_the_channels_cannot():
    components = {"dust": None, "synchrotron": None, "free_free": {"amplitude": [0, 5]}}
    solution = cubesep.Commander(channels="030, 100, 353", components=components).fit(planck_sky()[1], compute=False)
    assert solution["candidate"].sel(level="t1").all()


def test_the_real_sky(data):
    sky = real_sky(data, ("408", "545", "857"))
    assert real_sky_score(cubesep.Commander().fit(sky).apply(sky)["maps"].values[0, 0], data) <= 6.5


def test_dust_is_removed_from_q_and_u_even_where_noise_hides_it():
    simulation = planck_like(16, seed=4, foregrounds=["dust"], index_scatter=0)
    planck = cubesep.preset("planck2015").values()
    noisy = [one.changed(pol_depth_uk_arcmin=300 * one.pol_depth_uk_arcmin) for one in planck if one.polarized]
    solution = cubesep.Commander().fit(simulation.sky(noisy))
    dust = simulation.component("dust", noisy)
    assert rms(solution.apply(dust)["maps"].values[0, 1:]) < 0.15 * rms(dust["143"]["maps"].values[0, 1:])
