import healpy as hp
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import wishart

import cubesep
from cubesep.errors import InputError
from cubesep.separators.covariances import cross_spectra
from cubesep.separators.smica.matching import Data, Model, cmb_columns, fit, with_one_more_template
from cubesep.sphere.alm import filtered, white_alm
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.points import point_harmonics
from cubesep.sphere.resample import resample
from tests.helpers import real_sky_score, rms
from tests.skies import changed_sky, planck_like, planck_sky, real_sky, residuals, response

MIXING = np.array([[9, 3, 1, 0.4, 0.2, 0.1], [0.1, 0.2, 0.5, 1.2, 3, 8]]).T
NOISE = np.array([0.3, 0.2, 0.1, 0.05, 0.1, 0.4])
GAINS = {"070": 1.01, "100": 0.99, "217": 1.01}


@pytest.fixture(scope="module")
def solution():
    return cubesep.SMICA(lmax=64).fit(planck_sky()[1])


def test_cross_spectra_are_healpys():
    alms = [np.array([white_alm(np.random.default_rng([c, f]), 20) for f in range(2)]) for c in range(3)]
    assert np.allclose(cross_spectra(alms)[1, 5], hp.alm2cl(alms[1][0].astype(complex), alms[2][1].astype(complex)))


def drawn_data(rng, fields, bins=6, modes=3000):
    cmb, mixing = cmb_columns(np.ones(6), fields), np.kron(np.eye(fields), MIXING)
    roots = rng.normal(size=(bins, 2 * fields, 3 * fields)) * np.geomspace(3, 0.3, bins)[:, None, None]
    true = cmb @ cmb.T + mixing @ roots @ roots.mT @ mixing.T + np.diag(np.tile(NOISE, fields))
    return Data(
        np.array([wishart.rvs(modes, one / modes, random_state=rng) for one in true]), np.full(bins, modes), fields
    )


def fitted(data, rank):
    model = Model(data, np.ones(6), np.empty((data.fields, 6, rank - 1)), None)
    return fit(with_one_more_template(model), 200)


@pytest.mark.parametrize("fields", [1, 2])
def test_a_general_optimizer_cannot_lower_the_papers_criterion(fields):
    data = drawn_data(np.random.default_rng(1), fields, bins=2)
    model, cmb = fitted(data, 2), cmb_columns(np.ones(6), fields)
    start = [model.mixing, np.linalg.cholesky(model.foreground), np.linalg.cholesky(model.cmb), np.sqrt(model.noise)]

    def covariance(values):
        parts = np.split(values, np.cumsum([part.size for part in start])[:-1])
        mixing, foreground, signal, noise = (part.reshape(like.shape) for part, like in zip(parts, start, strict=True))
        mixing = np.concatenate([np.kron(np.eye(fields)[:, [f]], mixing[f]) for f in range(fields)], axis=1)
        root = np.concatenate([mixing @ foreground, cmb @ signal, noise[:, None] * np.eye(6 * fields)], axis=2)
        return root @ root.mT

    def criterion(values):
        matrices = covariance(values)
        traces = np.trace(np.linalg.solve(matrices, data.covariance), axis1=1, axis2=2)
        return data.modes @ (traces + np.linalg.slogdet(matrices)[1])

    ours = np.concatenate([part.ravel() for part in start])
    perfect = data.modes @ (6 * fields + np.linalg.slogdet(data.covariance)[1])
    assert model.converged
    assert criterion(ours) - perfect == pytest.approx(model.mismatch.sum(), rel=1e-6)
    assert criterion(ours) - minimize(criterion, ours, options={"maxiter": 30}).fun < 0.3
    solved = np.linalg.solve(covariance(ours), cmb)
    assert np.allclose(model.weights, solved @ np.linalg.inv(cmb.T @ solved), atol=1e-6)  # Eq. 21


def test_the_joint_fit_of_e_and_b_has_unit_pulls_and_the_expected_mismatch():
    rng = np.random.default_rng(2)
    models = [fitted(drawn_data(rng, 2), 2) for _ in range(15)]
    pulls = np.array([(m.local[:, :14] - np.log([*NOISE, *NOISE, 1, 1])) / m.local_error[:, :14] for m in models])
    assert pulls[..., 12:].std() == pytest.approx(1, abs=0.15)
    assert pulls[..., [1, 2, 3, 4, 7, 8, 9, 10]].std() == pytest.approx(1, abs=0.1)
    assert sum(m.mismatch.sum() for m in models) / sum(m.degrees_of_freedom.sum() for m in models) == pytest.approx(
        1, abs=0.07
    )


def test_skies_of_its_own_model_give_unit_pulls():
    rng, lmax, pulls = np.random.default_rng(3), 96, {"cmb": [], "noise": [], "span": []}
    channels = [cubesep.Channel(str(freq), freq, 0, pixel_window=False) for freq in (30, 44, 70, 100, 143, 353)]
    shape = 1 / (np.arange(lmax + 1) + 0.5)  # level through the window of SMICA's bins
    method = cubesep.SMICA(rank=2, lmax=lmax, recalibrate=False, t={"sky_fraction": 1}, filled_share=0)
    blank = cubesep.sky_from_arrays({channel.name: np.ones(49152) for channel in channels}, channels)
    edges = np.append(method.fit(blank, compute=False)["ell_min"], lmax + 1)
    for _ in range(14):
        levels = np.repeat(np.exp(rng.normal(0, 1, (2, edges.size - 1))), np.diff([0, *edges[1:]]), axis=1)
        white = np.array([white_alm(rng, lmax) for _ in range(9)])
        alms = filtered(white[:1], shape) + MIXING @ filtered(white[1:3], levels * shape)
        maps = synthesize((alms + filtered(white[3:], np.sqrt(NOISE)[:, None] * shape))[:, None], 64)
        result = method.fit(cubesep.sky_from_arrays({c.name: m for c, m in zip(channels, maps, strict=True)}, channels))
        result = result.dataset.isel(field=0, mask_field=0, template=slice(2)).compute()
        modes = 2 * np.arange(2, lmax + 1) + 1
        true = np.diff(edges**2) / np.add.reduceat(modes / shape[2:] ** 2, edges[:-1] - 2)
        pulls["cmb"].append((result["cmb_spectrum"] - true) / result["cmb_error"])
        pulls["noise"].append(((result["noise_spectrum"] - NOISE[:, None] * true) / result["noise_error"])[1:5])
        mixing = result["mixing"].values
        moved = MIXING @ np.linalg.inv(mixing.T @ MIXING) - mixing
        pulls["span"].append(moved / result["mixing_error"].values)
    for name, tolerance in (("cmb", 0.2), ("noise", 0.12), ("span", 0.3)):
        assert rms(pulls[name]) == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize("rank_three", [False, True])
def test_planted_gains_are_recovered_and_stay_out_of_ensembles(rank_three):
    options = {"foregrounds": ["dust", "synchrotron", "free_free"], "index_scatter": 0, "dust": "one_greybody"}
    simulation = planck_like(
        128, seed=21, gains=GAINS, polarization=False, splits=[], **(options if rank_three else {})
    )
    sky = simulation.sky("planck2015").compute()
    solution = cubesep.SMICA(fwhm_arcmin=60, lmax=256).fit(sky)
    fitted = solution.dataset.sel(channel=list(GAINS)).compute()
    wrong = np.abs(fitted["gain"].values - list(GAINS.values()))
    assert (wrong < 3 * fitted["calibration_error"].values).all()
    assert not rank_three or wrong.max() < 0.0015
    assert solution["gain"].sel(channel=["143", "857"]).values.tolist() == [1, 1]

    cmb = solution.apply(sky).compute()
    assert residuals(simulation, cmb)[0][0] < 3
    plain = planck_like(128, seed=21, polarization=False, splits=[])
    member = plain.monte_carlo("cmb", "planck2015", [0])
    expected = cubesep.NILC(fwhm_arcmin=60, lmax=256).fit(sky).apply(member)["maps"].values[0]
    assert rms(solution.apply(member)["maps"].values[0] - expected) < 0.01
    assert rms(solution.apply(member.isel(realization=0))["maps"].values - expected) < 0.1
    with_gains = solution.apply(simulation.component("cmb", "planck2015"))["maps"].values[0]
    assert rms(with_gains - simulation.true_cmb(cmb)["maps"].values) < 0.2


def test_a_cmb_alone_comes_through_whole(solution):
    assert np.abs(response(solution, planck_sky()[1]) - 1).max() < 0.005
    assert np.allclose(solution["weights"].sum("channel").values[..., 2:], np.eye(3)[..., None], atol=1e-6)


def test_the_sky_is_cleaned_and_has_no_monopole_or_dipole(solution):
    simulation, sky = planck_sky()
    cmb = solution.apply(sky).compute()
    (t_error, t_rms), (p_error, _) = residuals(simulation, cmb)
    [_, (nilc_error, _)] = residuals(simulation, cubesep.NILC(lmax=64).fit(sky).apply(sky))
    assert t_error < 0.1 * t_rms
    assert p_error < 1.15 * nilc_error
    monopole, dipole = hp.fit_dipole(cmb["maps"].values[0, 0])
    assert np.abs([monopole, *dipole]).max() < 0.02
    assert solution["converged"].all()
    assert np.allclose(cubesep.plot_weights(solution).axes[2].lines[4].get_ydata(), solution["weights"][2, 2, 4, 2:])
    assert 0.6 < cmb["mask"].values.mean(axis=1).min() <= cmb["mask"].values.mean(axis=1).max() <= 0.9


def test_foreground_maps_are_the_channels_less_the_cmb(solution):
    simulation, sky = planck_sky()
    for name in ("030", "143"):
        product, channel = solution.product(f"foreground_{name}", sky), sky[name]
        window = product["transfer"].values / channel["transfer"].values[:, :65]
        cmb = simulation.true_cmb(product)["maps"].values
        error = product["maps"].values - (resample(channel["maps"].values[0], window, 32) - cmb)
        assert rms(error[0, solution["mask"].values[0]]) < 0.1 * rms(cmb[0])


def test_a_bright_source_is_subtracted_from_the_sky_and_its_splits_alone():
    simulation = planck_like(64, seed=4, polarization=False, foregrounds=["dust", "synchrotron"])
    sky = simulation.sky("planck2015").compute()
    point = point_harmonics(np.array([[0.5, 1.0]]), np.array([[3.0]]), 191)

    def with_source(name, maps):
        return maps + synthesize(filtered(point, sky[name]["transfer"].values), 64)

    bright, near = changed_sky(sky, with_source), hp.query_disc(64, hp.ang2vec(0.5, 1.0), 0.03)
    errors = []
    for threshold in (10, 1e6):
        cmb = cubesep.SMICA(source_threshold=threshold, filled_share=0, lmax=128).fit(bright).apply(bright)
        errors.append(rms((cmb["maps"].values[0] - simulation.true_cmb(cmb)["maps"].values)[0, near]))
    assert errors[0] < 0.1 * errors[1]


def test_a_fit_that_does_not_converge_says_so():
    with pytest.warns(UserWarning, match="foregrounds in T did not converge"):
        solution = cubesep.SMICA(iterations=2, polarization=False, recalibrate=False, lmax=48).fit(planck_sky()[1])
    assert not solution["converged"].sel(step="foregrounds").any()


def test_sample_covariances_take_over_where_asked():
    solution = cubesep.SMICA(t={"foreground_lmax": 30, "model_lmax": 45}, polarization=False, lmax=64).fit(
        planck_sky()[1]
    )
    assert (solution["modelled"].values[0] == (solution["ell_bin"].values <= 45)).all()


def test_a_rank_needs_enough_channels():
    with pytest.raises(InputError, match="rank 3 needs 4, but it has 030, 100, 353"):
        cubesep.SMICA(rank=3, channels="030, 100, 353").fit(planck_sky()[1])


@pytest.mark.parametrize("external", [(), ("545", "857")])
def test_the_real_sky(data, external):
    sky = real_sky(data, external)
    assert real_sky_score(cubesep.SMICA().fit(sky).apply(sky)["maps"].values[0, 0], data) <= 6.5
