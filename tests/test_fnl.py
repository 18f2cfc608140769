"""f_NL and the ISW-lensing amplitude: against direct sums, published forecasts, and skies with known signals."""

from itertools import permutations, product

import healpy as hp
import numpy as np
import pytest
from dask.callbacks import Callback
from scipy.special import spherical_jn

import cubesep
from benchmarks.fnl import planck_forecast
from benchmarks.lensing import cut_sky
from cubesep.errors import InputError
from cubesep.pipeline.run import make_plan
from cubesep.separators.registry import SEPARATORS
from cubesep.sky.cmb import draw_gaussian, draw_unlensed
from cubesep.sphere.alm import filtered, inner_product
from cubesep.sphere.gauss_grid import cubic_grid
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.lensing import lensed
from cubesep.sphere.windows import gaussian_beam, gaussian_transfer
from cubesep.stats.filtering import Filler, noise_power
from cubesep.stats.fnl.ksw import KSW
from cubesep.stats.fnl.response import PROBES, measured_response, probe
from cubesep.stats.fnl.triangles import triangles
from cubesep.theory.radial import _spherical_bessel, shells
from tests.helpers import as_cubes, high_latitude, is_near, null_skies, small_channels
from tests.skies import planck_like
from tests.wigner import lensing_coupling, wigner_3j

COSMOLOGY = cubesep.Cosmology()
pytestmark = pytest.mark.usefixtures("synchronous")


def ideal(fields, lmax):
    return KSW(fields, np.ones((2, lmax + 1)) * (np.arange(lmax + 1) >= 2), np.zeros((2, lmax + 1)), COSMOLOGY, 0.01)


def test_the_shells_add_up_to_cambs_spectra_with_the_sign_of_sachs_and_wolfe():
    x, ells = np.arange(0, 3000, 0.5), np.array([2, 40, 900])
    np.testing.assert_allclose(_spherical_bessel(ells, x), spherical_jn(ells, x[:, None]), atol=1e-7)
    quadrature = shells(COSMOLOGY, 2000)
    alpha, beta, gamma, delta = quadrature.functions(2000)[4:].transpose(2, 1, 0, 3)
    for pair in (alpha * beta, gamma * delta):
        np.testing.assert_allclose(pair @ quadrature.volumes, COSMOLOGY.spectra(2000).unlensed[:2, 4:], rtol=0.02)
    near = np.abs(quadrature.radii - 13900) < 1000
    assert alpha[0, 6, near] @ quadrature.volumes[near] / 2.7255e6 == pytest.approx(-1 / 3, rel=0.2)


def direct_bispectra(ells, functions, volumes, spectra):
    """The angle-averaged local, equilateral, orthogonal and ISW-lensing bispectra (shape, X, Y, Z), X in T, E."""
    (tt, ee, _, te), _, (_, *with_potential) = spectra
    signal, with_potential, lensing = np.array([[tt, te], [te, ee]]), np.array(with_potential), np.zeros((2, 2, 2))

    def integral(*kinds):
        legs = [
            [functions[ell, :, kind] for ell, kind in zip(ells, order, strict=True)]
            for order in set(permutations(kinds))
        ]
        return sum(np.einsum("xr,yr,zr,r->xyz", *three, volumes) for three in legs)

    for fields, (p, q, s) in product(np.ndindex(2, 2, 2), permutations(range(3))):
        coupling = lensing_coupling(ells[q], ells[p], ells[s], 2 * fields[q])
        lensing[fields] += coupling * with_potential[fields[p], ells[p]] * signal[fields[q], fields[s], ells[s]]
    abb, bgd, ddd = integral(0, 1, 1), integral(1, 2, 3), integral(3, 3, 3)
    h = np.sqrt(np.prod(2 * np.array(ells) + 1) / (4 * np.pi)) * wigner_3j(*ells, 0, 0, 0)
    return np.array([2 * h * abb, 6 * h * (bgd - abb - 2 * ddd), 6 * h * (3 * bgd - 3 * abb - 8 * ddd), lensing])


@pytest.mark.parametrize("fields", ["T", "E", "TE"])
def test_the_estimator_and_its_normalization_are_the_direct_sums(fields):
    lmax, used = 7, np.array([name in fields for name in "TE"])
    spectra, quadrature = COSMOLOGY.spectra(lmax), shells(COSMOLOGY, lmax)
    beams, noise = gaussian_beam(600, lmax)[:2] * (np.arange(lmax + 1) >= 2), np.outer([30, 0.003], np.ones(lmax + 1))
    alm, (tt, ee, _, te) = filtered(draw_gaussian(1, 0, COSMOLOGY, lmax, 3)[:2], beams), spectra.lensed
    inverse, weighted = {}, {}
    for ell in range(2, lmax + 1):
        covariance = np.array([[tt, te], [te, ee]])[..., ell] + np.diag(noise[:, ell] / beams[:, ell] ** 2)
        inverse[ell] = np.linalg.pinv(covariance * np.outer(used, used))
        for m in range(ell + 1):
            weighted[ell, m] = inverse[ell] @ (alm[:, hp.Alm.getidx(lmax, ell, m)] / beams[:, ell])
            weighted[ell, -m] = (-1) ** m * weighted[ell, m].conj()
    statistic, fisher, functions = np.zeros(4), np.zeros((4, 4)), quadrature.functions(lmax)
    for a, b, c in product(inverse, repeat=3):
        if wigner_3j(a, b, c, 0, 0, 0) and (a + b + c) % 2 == 0:
            bispectra = direct_bispectra((a, b, c), functions, quadrature.volumes, spectra)
            fisher += np.einsum("sxyz,xi,yj,zk,tijk->st", bispectra, inverse[a], inverse[b], inverse[c], bispectra) / 6
            orders = [(m, n, -m - n) for m in range(-a, a + 1) for n in range(-b, b + 1) if abs(m + n) <= c]
            legs = [[weighted[ell, m] for m in ms] for ell, ms in zip((a, b, c), np.transpose(orders), strict=True)]
            symbols = [wigner_3j(a, b, c, *ms) for ms in orders]
            statistic += np.einsum("sxyz,mx,my,mz,m->s", bispectra, *legs, symbols).real / 6

    ksw = KSW(fields, beams, noise, COSMOLOGY, 1e-6)
    information, whitened = np.diag(fisher), ksw.whitened(alm)
    np.testing.assert_allclose(ksw.fisher, information, rtol=1e-6)
    np.testing.assert_allclose(ksw.response, information, rtol=1e-4)
    np.testing.assert_allclose(ksw.lensing_bias, fisher[:3, 3] / information[:3], rtol=0.01)
    np.testing.assert_allclose(ksw.cubic(whitened) / information**0.5, statistic / information**0.5, atol=0.005)
    step = ksw.whitened(draw_gaussian(2, 0, COSMOLOGY, lmax, 3))
    change = (ksw.cubic(whitened + step) - ksw.cubic(whitened - step)) / 2 - ksw.cubic(step)
    along = inner_product(ksw.gradient(whitened), step).sum(axis=1)
    np.testing.assert_allclose(along / information**0.5, change / information**0.5, atol=1e-3)


def test_a_sample_of_triangles_sums_as_all_of_them_do():
    def sums(count):
        ells, weights = (np.concatenate(part, axis=-1) for part in zip(*triangles(200, count), strict=True))
        return np.array([ells[0] ** 0, (ells[2] / ells[0]) ** 2, np.cos(ells[1] / 40) ** 2]) @ (
            weights / ells.prod(axis=0)
        )

    np.testing.assert_allclose(sums(1 << 16), sums(1 << 19), rtol=0.003)


def test_the_forecast_for_planck_is_table_5_with_the_published_lensing_bias():
    forecast = {fields: planck_forecast(fields) for fields in ("T", "TE")}
    np.testing.assert_allclose(forecast["T"][0], [6, 70, 33, 0.25], rtol=0.2)
    np.testing.assert_allclose(forecast["TE"][0], [5, 43, 21, 0.2], rtol=0.2)
    # Lensing mimics a positive local and a negative orthogonal f_NL, each of about one standard deviation.
    assert 5 < forecast["T"][1].lensing_bias[0] < 10 and -35 < forecast["T"][1].lensing_bias[2] < -20
    assert all((ksw.loss < 0.01).all() and ksw.radii.size < 25 for _, ksw in forecast.values())


def planted_responses(lmax, count):
    """In T, E and both, of skies with opposite f_NL on one seed, whose difference is free of the Gaussian scatter."""
    estimators, responses = [ideal(name, lmax) for name in ("T", "E", "TE")], []
    for n in range(count):
        plus, gaussian = (draw_gaussian(3, n, COSMOLOGY, lmax, 3, fnl) for fnl in (100, 0))
        skies = plus, 2 * gaussian - plus
        found = [[ksw.primordial(ksw.whitened(sky))[0] / ksw.response[0] for ksw in estimators] for sky in skies]
        responses.append(np.subtract(*found) / 200)
    return np.array(responses)


def test_a_planted_local_fnl_is_recovered():
    responses = planted_responses(32, 25)
    assert is_near(responses, 1) and responses.std(axis=0).max() < 0.3


def test_the_simulator_adds_fnl_to_the_same_gaussian_sky_and_leaves_the_ensemble_gaussian():
    def maps(**options):
        simulation = cubesep.Simulation(nside=8, realizations=1, foregrounds=[], **options)
        trees = simulation.component("cmb", "wmap9"), simulation.monte_carlo("cmb", "wmap9")
        return np.array([tree["W"]["maps"].values[0] for tree in trees])

    gaussian, one, two = maps(), maps(fnl=500), maps(fnl=1000, ensemble_fnl=500)
    assert (one[1] == gaussian[1]).all() and 1e-3 < (two[1] - gaussian[1]).std() / gaussian[1].std() < 0.1
    np.testing.assert_allclose(two[0] - gaussian[0], 2 * (one[0] - gaussian[0]), atol=1e-3)
    np.testing.assert_allclose(maps(fnl=500, polarization=False)[0, 0], one[0, 0], atol=1e-3)


def test_the_filter_finds_noise_that_is_not_given_apart():
    cmb, noise = null_skies(4, 8, 32, (100, 1, 1))
    filler, transfer = Filler(np.array([high_latitude(32)] * 2), "TE", 64), gaussian_transfer(320, 32, 64)
    signal, white = COSMOLOGY.spectra(64).lensed[:3] * transfer**2, noise.var(axis=(0, 2)) * 4 * np.pi / 12288
    for pairs, within in ((zip(cmb, noise, strict=True), 0.1), (zip(cmb + noise, 0 * noise, strict=True), 0.25)):
        found = noise_power(np.array([filler.powers(*pair) for pair in pairs]), signal)
        np.testing.assert_allclose(found[:2, 50:].mean(axis=1), white[:2], rtol=within)


def test_gaussian_skies_give_zero_with_about_the_fisher_error():
    cmb, noise = null_skies(5, 101, 32, (30, 0.1, 0.1))
    cubes = as_cubes(cmb[0] + noise[0], cmb[1:], noise[1:], mask=high_latitude(32))
    result = cubesep.FNL(fields="T").run(*cubes).compute()
    assert is_near(result["ensemble"].values, 0) and is_near(result["isw_lensing_ensemble"].values, 0)
    np.testing.assert_allclose(result["sigma"], result["fisher_sigma"], rtol=0.3)


def test_a_cut_costs_e_more_than_its_share_of_the_sky_and_a_few_probes_measure_it():
    ksw, kept = ideal("E", 32), cut_sky(16, 0.75, 0, 0)
    whole, cut = (
        measured_response(ksw, [probe((Filler(np.array([mask] * 2), "E", 32), ksw), n) for n in range(PROBES)])
        for mask in (kept | True, kept)
    )
    assert (whole.factor == 1).all() and (whole.lensing_bias == ksw.lensing_bias).all()
    assert (
        (cut.factor[:3] > 0.8).all() and (cut.factor[:3] < 1 - 2 * cut.sigma[:3]).all() and cut.sigma[:3].max() < 0.03
    )


def test_the_data_are_treated_as_a_member_is_and_masked_pixels_are_never_read():
    skies, kept = np.add(*null_skies(6, 10, 8)), high_latitude(8)
    analysis = cubesep.FNL(subtract_lensing=False)
    as_member = analysis.run(*as_cubes(skies[0], skies, mask=kept)).compute()
    cubes = as_cubes(np.where(kept, skies[-1], 1e6), skies[:-1], mask=kept)
    as_data, subtracted = analysis.run(*cubes).compute(), cubesep.FNL().run(*cubes).compute()
    np.testing.assert_allclose(as_data["fnl"], as_member["ensemble"][-1], atol=1e-3 * as_data["sigma"].min().item())
    np.testing.assert_allclose(as_data["fnl"] - subtracted["fnl"], as_data["lensing_bias"])


@pytest.mark.parametrize("kind", ["gaussian", "lensed"])
def test_the_lensing_bias_is_subtracted_only_from_a_lensed_simulation(kind):
    simulation = cubesep.Simulation(nside=8, realizations=6, splits=[], cmb=kind, polarization=False)
    sky = simulation.sky(small_channels())
    solution = cubesep.ILC().fit(sky)
    gaussian = simulation.model_copy(update={"cmb": "gaussian"})
    cubes = [solution.apply(one).compute() for one in (sky, gaussian.monte_carlo("cmb", small_channels()))]
    cubes = [cubesep.downgrade(cube, 8) for cube in cubes]
    default, plain = (cubesep.FNL(subtract_lensing=one).run(*cubes).compute() for one in (None, False))
    assert (plain["lensing_bias"] != 0).all()
    np.testing.assert_allclose(plain["fnl"] - default["fnl"], plain["lensing_bias"] * (kind == "lensed"), atol=1e-6)


@pytest.mark.parametrize("analysis", [cubesep.FNL(fields="T"), cubesep.LensingB(lmin=2)])
def test_neither_maps_nor_sums_pile_up_between_tasks(analysis):
    simulation, channel = cubesep.Simulation(nside=8, realizations=256, splits=[]), small_channels()[:1]
    ensembles = [simulation.monte_carlo(kind, channel)["030"].to_dataset() for kind in ("cmb", "noise")]
    sky, held = ensembles[0].isel(realization=0, drop=True).compute(), []

    def count(key, result, graph, state, worker):
        values = state["cache"].values()
        is_sum = [isinstance(one, tuple) and len(one) == 2 and isinstance(one[1], list) for one in values]
        held.append(sum(is_sum) + sum(isinstance(one, np.ndarray) and one.shape[-2:] == (3, 768) for one in values))

    with Callback(posttask=count):
        analysis.run(sky, *ensembles).compute()
    assert 4 <= max(held) <= 10  # of 32 batches


def recipe(folder, **changes):
    channels = {one.name: {"freq_ghz": one.freq_ghz, "fwhm_arcmin": one.fwhm_arcmin} for one in small_channels()}
    return {
        "store": str(folder / "store"),
        "channels": channels,
        "depth_uk_arcmin": 100,
        "simulate": {"nside": 16, "realizations": 4, "foregrounds": ["dust"], "fnl": 300},
        "methods": ["nilc"],
        "analyses": ["fnl", "lensing_b"],
    } | changes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"simulate": {"nside": 16}}, "analyses.fnl needs mc_cmb_nilc"),
        ({"simulate": {"nside": 16}, "analyses": ["lensing_b"]}, "analyses.lensing_b needs mc_cmb_nilc"),
        ({"simulate": {"nside": 16, "realizations": 2}}, "3 or more realizations"),
        ({"simulate": {"nside": 16, "realizations": 4, "polarization": False}}, "lensing_b needs polarization"),
        (
            {
                "simulate": {"nside": 16, "realizations": 4, "polarization": False},
                "analyses": {"fnl": {"fields": "TE"}},
            },
            "fnl from E needs polarization",
        ),
        ({"analyses": {"fnl": {"lmax": 500}}}, "the map and its beam end at"),
        ({"analyses": {"fnl": {"lmax": 10}}, "output": {"high_pass": [12, 20]}}, "leaves no E modes"),
        ({"analyses": {"lensing_b": {"bins": 40}}}, "cannot hold 40 bins"),
    ],
)
def test_a_run_that_lacks_something_is_refused_before_any_computing(tmp_path, no_compute, changes, message):
    with no_compute(), pytest.raises(InputError, match=message):
        make_plan(recipe(tmp_path, **changes))


def test_a_plans_memory_counts_the_grids_which_grow_with_the_band_limit(tmp_path, no_compute):
    def memory(lmax):
        with no_compute():
            plan = make_plan(recipe(tmp_path, analyses={name: {"lmax": lmax} for name in ("fnl", "lensing_b")}))
        return np.array([one.memory_bytes for one in plan.products if one.kind in ("fnl", "lensing_b")])

    grids = 4 * (np.prod(cubic_grid(30).shape) - np.prod(cubic_grid(20).shape))
    assert (memory(30) - memory(20) > 4 * grids).tolist() == [True, True]


def test_python_refuses_a_missing_ensemble(no_compute):
    cmb = cubesep.cmb_from_arrays(np.ones((3, 3072)), 640)
    for analysis in (cubesep.FNL(), cubesep.LensingB()):
        with no_compute(), pytest.raises(InputError, match="needs an ensemble"):
            analysis.run(cmb, None)


def test_a_run_makes_both_analyses_and_their_maps_as_python_does(tmp_path, client):
    cubesep.run(recipe(tmp_path, cosmology={"r": 0.1}, output={"high_pass": [3, 6]}), quiet=True)
    catalog = cubesep.open_catalog(tmp_path / "store")
    cubes, cosmology = [catalog[f"{kind}_nilc"].read() for kind in ("cmb", "mc_cmb", "mc_noise")], {"r": 0.1}
    fnl, lensing = (kind(cosmology=cosmology).run(*cubes).compute() for kind in (cubesep.FNL, cubesep.LensingB))
    for name, expected in (("fnl", fnl), ("lensing_b", lensing)):
        stored = catalog[f"{name}_nilc"].read().compute()
        assert all(np.isfinite(variable).all() for variable in stored.data_vars.values())
        np.testing.assert_allclose(stored["sigma"], expected["sigma"], rtol=1e-3)
    lmax, template = lensing.attrs["lmax"], lensing["template"].values.astype(complex)
    for found, expected in (
        (catalog["potential_nilc"].read()["potential"], hp.alm2map(lensing["potential"].values.astype(complex), 16)),
        (catalog["b_template_nilc"].read()["maps"], hp.alm2map([0 * template, 0 * template, template], 16, lmax)),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-3 * expected.std())


@pytest.mark.validation
def test_gaussian_skies_give_zero_with_the_fisher_error_on_a_masked_sky_with_uneven_noise():
    cmb, noise = null_skies(7, 401, 32, (30, 0.15, 0.15))
    result = (
        cubesep.FNL().run(*as_cubes(cmb[0] + noise[0], cmb[1:], noise[1:], mask=cut_sky(32, 0.78, 30, 200))).compute()
    )
    # The Fisher error of the true noise, and not of the one that the analysis has measured.
    white, transfer = noise.var(axis=(0, 2))[:, None] * 4 * np.pi / 12288, gaussian_transfer(320, 32, 64)
    transfer[:, :2] = 0
    fisher = np.array([KSW(name, transfer, white, COSMOLOGY, 0.01).fisher for name in result["fields"].values])
    scaled = np.dstack([result["ensemble"], result["isw_lensing_ensemble"]]) * np.sqrt(
        fisher * result["f_sky"][0].item()
    )
    print(f"scatter over the Fisher error {scaled.std(axis=0, ddof=1).round(2).tolist()}")
    assert is_near(scaled, 0)
    # ISW-lensing from E lies in the few largest modes, of which a cut takes more than its share of the sky.
    excess = scaled.std(axis=0, ddof=1) - 1
    assert np.abs(np.delete(excess, np.ravel_multi_index((1, 3), excess.shape))).max() < 0.15 and 0 < excess[1, 3] < 0.3


@pytest.mark.validation
def test_a_planted_local_fnl_is_recovered_to_a_few_percent():
    assert is_near(planted_responses(48, 200), 1)


@pytest.mark.validation
def test_a_galactic_cut_changes_the_response_little_even_at_a_low_lmax():
    transfer, noise = gaussian_transfer(320, 32, 95), null_skies(11, 40, 32, (5, 0.1, 0.1))[1]
    plus, gaussian = (np.array([draw_gaussian(11, n, COSMOLOGY, 95, 3, fnl) for n in range(40)]) for fnl in (100, 0))
    pair = [synthesize(filtered(alm, transfer), 32) for alm in (plus, 2 * gaussian - plus)]

    def responses(kept):
        results = [cubesep.FNL().run(*as_cubes(skies[0], skies, noise, mask=kept)) for skies in pair]
        return (results[0] - results[1])["ensemble"].sel(shape="local").values / 200

    change = responses(cut_sky(32, 0.75, 0, 0)) - responses(None)
    print(f"change {change.mean(axis=0).round(3)} ± {(change.std(axis=0) / 40**0.5).round(3)}")
    assert np.abs(change.mean(axis=0)).max() < 0.07


@pytest.mark.validation
@pytest.mark.parametrize("method", sorted(set(SEPARATORS) - {"gnilc"}))  # which makes no CMB map
def test_a_planted_local_fnl_survives_each_method(method):
    planted, simulation = 200, planck_like(32, seed=8, realizations=72, splits=[])
    sky, noise = simulation.sky("planck2015").compute(), simulation.monte_carlo("noise", "planck2015")
    solution = SEPARATORS[method]().fit(sky)
    cmb, noise, found = solution.apply(sky).compute(), solution.apply(noise).compute(), []
    for fnl in (planted, -planted):
        skies = solution.apply(simulation.model_copy(update={"ensemble_fnl": fnl}).monte_carlo("cmb", "planck2015"))
        result = cubesep.FNL(lmax=48).run(cmb, skies.compute(), noise, mask=cut_sky(32, 0.8, 0, 0))
        found.append(result["ensemble"].sel(shape="local").values)
    responses = (found[0] - found[1]) / (2 * planted)
    assert is_near(responses, 1) and responses.std(axis=0).max() < 0.5


@pytest.mark.validation
def test_the_isw_lensing_amplitude_is_one_on_lensed_skies_and_biases_fnl_as_predicted():
    lmax, found = 200, []
    estimators = [ideal(name, lmax) for name in ("T", "E", "TE")]
    for n in range(60):
        alm = draw_unlensed(9, n, COSMOLOGY, 2 * lmax)
        # The sky lensed by the opposite potential has the same Gaussian scatter, and the opposite bispectrum.
        pair = [lensed(alm[:3], sign * alm[3], lmax) for sign in (1, -1)]
        plus, minus = ([ksw.cubic(ksw.whitened(sky)) / ksw.response for ksw in estimators] for sky in pair)
        found.append(np.subtract(plus, minus) / 2)
    assert is_near(found, [[*ksw.lensing_bias, 1] for ksw in estimators])
    assert np.std(found, axis=0)[[0, 2], -1].max() < 0.5


@pytest.mark.validation
def test_the_isw_lensing_amplitude_is_one_on_a_masked_sky_too():
    transfer, pairs = gaussian_transfer(160, 64, 128), []
    for n in range(100):
        alm = draw_unlensed(10, n, COSMOLOGY, 200)
        pairs.append([synthesize(filtered(lensed(alm[:1], s * alm[3], 128), transfer[:1]), 64) for s in (1, -1)])
    analysis, kept = cubesep.FNL(), cut_sky(64, 0.78, 100, 60)
    results = [analysis.run(*as_cubes(skies[0], skies, mask=kept)) for skies in np.swapaxes(pairs, 0, 1)]
    found = (results[0] - results[1])["isw_lensing_ensemble"].values / 2
    assert is_near(found, 1) and found.std() < 1
