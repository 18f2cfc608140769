"""Other targets, deprojection, the harmonic and pixel ILCs, needlet families and cross-split covariances."""

from functools import cache

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st

import cubesep
from cubesep import HILC, ILC, NILC, SMICA
from cubesep.errors import InputError
from cubesep.separators.laws import Law
from cubesep.separators.least_variance import least_variance
from cubesep.sphere.alm import filtered, white_alm
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.needlets import gaussian_windows, mexican_windows
from tests.helpers import command, high_latitude, rms, write_project
from tests.skies import changed_sky, planck_like, residuals, response

NSIDE = 32
GHZ_PER_KELVIN, T_CMB = 20.836619, 2.7255
CHANNELS = [one.changed(bandpass=None) for one in cubesep.preset("planck2015").values()]
FREQ = {one.name: one.freq_ghz for one in CHANNELS}
SIMULATION = planck_like(NSIDE, seed=31)


@cache
def sky():
    return SIMULATION.sky(CHANNELS).compute()


def sz(freq):
    x = freq / GHZ_PER_KELVIN / T_CMB
    return 1e6 * T_CMB * (x / np.tanh(x / 2) - 4)


def as_cmb(brightness, freq):
    x = freq / GHZ_PER_KELVIN / T_CMB
    return brightness * np.expm1(x) ** 2 / (x**2 * np.exp(x))


def dust(freq, index=1.6, kelvin=20):
    planck = np.expm1(353 / GHZ_PER_KELVIN / kelvin) / np.expm1(freq / GHZ_PER_KELVIN / kelvin)
    return as_cmb((freq / 353) ** (index + 1) * planck, freq)


def field(transfer, seed=3):
    """A Gaussian field with a red spectrum that ends at 2 Nside."""
    alm = np.array([white_alm(np.random.default_rng([seed, row]), 2 * NSIDE) for row in range(len(transfer))])
    ell = np.arange(2 * NSIDE + 1)
    return synthesize(filtered(alm, transfer[:, : ell.size] * (ell >= 2) / np.sqrt(ell + 1) / 4), NSIDE)


def following(law, with_sky=False):
    def change(name, maps):
        return (law(FREQ[name]) * field(sky()[name]["transfer"].values) + maps * with_sky).astype(np.float32)

    return changed_sky(sky(), change)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 4))
def test_least_variance_is_the_textbook_formula_whatever_the_units(seed, count):
    rng = np.random.default_rng(seed)
    root, laws, units = rng.normal(size=(6, 30)), rng.normal(size=(6, count)), 10 ** rng.uniform(-6, 6, (6, 1))
    solved = np.linalg.solve(root @ root.T, laws)
    found = least_variance(root @ root.T * units * units.T, laws * units, count) * units
    np.testing.assert_allclose(found, solved @ np.linalg.inv(laws.T @ solved), atol=1e-8)


def test_laws_and_their_moments_match_closed_forms():
    cubes, freq = {name: sky()[name].to_dataset() for name in FREQ}, np.array(list(FREQ.values()))
    x, x0 = (ghz / GHZ_PER_KELVIN / 20 for ghz in (freq, 353))
    heating = (x / -np.expm1(-x) - x0 / -np.expm1(-x0)) / 20
    expected = {
        "tsz": sz(freq),
        "dust": dust(freq),
        "dust_index": dust(freq) * np.log(freq / 353),
        "dust_temperature": dust(freq) * heating,
        "dust_index_temperature": dust(freq) * np.log(freq / 353) * heating,
        "synchrotron_index_index": as_cmb((freq / 30) ** -3.0 * np.log(freq / 30) ** 2, freq),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(Law(law=name).response(cubes), values, rtol=2e-4, atol=1e-9, err_msg=name)
    mu = Law(law="mu").response(cubes)
    assert mu[3] < 0 < mu[4]  # its null is at 124 GHz


@pytest.mark.parametrize("method", [NILC, HILC, ILC])
def test_a_planted_y_map_comes_back_with_unit_response(method):
    planted = following(lambda freq: 2e-6 * sz(freq), with_sky=True)
    result = method(component="tsz").fit(planted).apply(planted).compute()
    true, found = 2e-6 * field(result["transfer"].values)[0], result["maps"].values[0, 0]
    kept = high_latitude(NSIDE)
    assert found[kept] @ true[kept] / (true[kept] @ true[kept]) == pytest.approx(1, abs=0.02)
    assert (result.attrs["unit"], result.sizes["stokes"], bool(result["mask"].all())) == ("Compton y", 1, True)


def test_a_users_vector_is_a_target_like_the_law_that_it_spells_out():
    own = {"law": "mine", "values": {name: sz(freq) for name, freq in FREQ.items()}}
    mine, y = (NILC(component=one, polarization=False).fit(sky()).apply(sky())["maps"].values for one in (own, "tsz"))
    assert rms(mine - y) < 1e-3 * rms(y)


@pytest.mark.parametrize("method", [NILC, HILC, ILC, SMICA])
def test_a_deprojected_law_leaves_nothing_and_the_cmb_stays_whole(method):
    solution = method(deproject=["tsz", {"law": "dust", "index": 1.5}], lmax=2 * NSIDE).fit(sky())
    for law, rows in ((sz, slice(1)), (lambda freq: dust(freq, 1.5), slice(3))):
        alone = following(law)
        left = solution.apply(alone, role="component")["maps"].values[0, rows]
        assert rms(left) < 1e-4 * rms(alone["143"]["maps"].values[0, rows])
    np.testing.assert_allclose(response(solution, sky()), 1, atol=2e-3)


def test_each_order_of_moments_lowers_what_a_wrong_index_leaves():
    def left(moments):
        method = HILC(deproject={"law": "dust", "moments": moments}, polarization=False, lmax=40)
        return rms(method.fit(sky()).apply(following(lambda freq: dust(freq, 1.8, 23)))["maps"].values)

    assert left(0) > 10 * left(1) > 30 * left(2)


def test_a_moment_by_name_is_taken_around_its_laws_parameters():
    named = HILC(deproject=[{"law": "synchrotron", "index": -2.7}, "synchrotron_index"]).fit(sky(), compute=False)
    counted = HILC(deproject={"law": "synchrotron", "index": -2.7, "moments": 1}).fit(sky(), compute=False)
    np.testing.assert_array_equal(named["law_response"], counted["law_response"])
    kept = HILC(component={"law": "synchrotron", "index": -2.7}, deproject="synchrotron_index").fit(
        sky(), compute=False
    )
    np.testing.assert_array_equal(kept["law_response"], counted["law_response"][:, 1:])


@pytest.mark.parametrize(
    ("method", "where"), [(NILC, {"bands": [0, 1]}), (HILC, {"ell_max": 30}), (SMICA, {"ell_max": 20})]
)
def test_constraints_hold_only_where_they_are_asked_for(method, where):
    peaks = {"ell_peaks": [0, 20, 40, 60]} if method is NILC else {}
    solution = method(deproject={"law": "dust", "fields": "B", **where}, lmax=64, **peaks).fit(sky())
    alone = following(dust)
    left, whole = (hp.anafast(one["maps"].values[0], lmax=64) for one in (solution.apply(alone), alone["143"]))
    share = left[1:3, 2:] / whole[1:3, 2:]
    assert share[1, :8].max() < 1e-3 * min(share[0, :8].mean(), share[1, -10:].mean())


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (
            NILC,
            {"deproject": {"law": "dust", "moments": 2}, "channels": list(FREQ)[:6]},
            r"band 0 \(ℓ = 2 to 44\) of T.*7 constraints \(cmb, dust, dust_index,",
        ),
        (
            SMICA,
            {"deproject": [{"law": "dust", "moments": 2}, "synchrotron"]},
            r"band \(ℓ = \d+ to \d+\) of .*8 constraints",
        ),
        (
            NILC,
            {"deproject": ["dust", {"law": "cib", "index": 1.6, "temperature": 20}]},
            "band 0 .*cannot tell dust from cib",
        ),
        (HILC, {"deproject": "cmb"}, "band .*cannot tell cmb from cmb"),
        (ILC, {"deproject": {"law": "flat", "values": dict.fromkeys(FREQ, 3)}}, "cannot tell cmb from flat"),
        (NILC, {"deproject": {"values": dict.fromkeys(FREQ, 0)}}, "sees no custom"),
        (NILC, {"deproject": {"law": "tsz", "bands": 7}}, "names band 7, but this method has bands 0 to 1"),
        (HILC, {"deproject": {"law": "tsz", "bands": 0}}, "use ell_min and ell_max"),
        (NILC, {"deproject": "dust_beta"}, "unknown law 'dust_beta'"),
        (NILC, {"deproject": {"law": "tsz", "moments": 1}}, "tsz has no moments"),
        (NILC, {"component": {"law": "synchrotron", "temperature": 20}}, "synchrotron has no temperature"),
        (NILC, {"component": {"values": {"030": 1}}}, "lack channel 044"),
        (NILC, {"component": "tsz", "deproject": {"law": "cmb", "fields": "B"}}, "cmb would hold in no band of T"),
        (NILC, {"cross_splits": "yr"}, "needs yr1 and yr2"),
        (NILC, {"needlet_base": 1.5}, "add `needlets: mexican`"),
    ],
)
def test_constraints_that_cannot_hold_are_refused_before_any_computing(method, options, message):
    with pytest.raises(InputError, match=message):
        method(**options).fit(sky(), compute=False)


def at_common_beam(solution, rows):
    def seen(name):
        own, lmax = sky()[name], solution.dataset.attrs["lmax"]
        alm = np.atleast_2d(hp.map2alm(own["maps"].values[0].squeeze(), lmax=lmax, iter=3))
        beam = hp.gauss_beam(np.radians(solution.dataset.attrs["fwhm_arcmin"] / 60), lmax) * (np.arange(lmax + 1) >= 2)
        return np.array([hp.almxfl(a, beam / t[: lmax + 1]) for a, t in zip(alm, own["transfer"].values, strict=True)])

    return np.array([seen(name)[rows] for name in solution["channel"].values])


def test_the_pixel_ilc_has_the_weights_of_a_sum_over_pixels():
    solution = ILC(channels=list(FREQ)[2:7], fwhm_arcmin=400, lmax=50).fit(sky())
    maps = np.array([hp.alm2map(alm, NSIDE) for alm in at_common_beam(solution, slice(3))])
    for index, rows in enumerate((slice(1), slice(1, 3), slice(1, 3))):
        values = maps[:, rows].reshape(len(maps), -1)
        expected = np.linalg.solve(values @ values.T, np.ones(len(maps)))
        np.testing.assert_allclose(solution["weights"][index, index, :, 10], expected / expected.sum(), atol=3e-3)


def test_the_harmonic_ilc_has_the_weights_of_each_bins_covariance():
    options = {"channels": list(FREQ)[3:7], "lmax": 41, "fwhm_arcmin": 400, "polarization": False}
    solution = HILC(bin_width=10, sky_fraction=1, **options).fit(sky())
    alms, ell = at_common_beam(solution, 0), np.arange(22, 32)
    level = (ell + 0.5) * sky()["353"]["transfer"].values[0, ell] / hp.gauss_beam(np.radians(400 / 60), 41)[ell]
    covariance = [[hp.alm2cl(a, b)[ell] @ ((2 * ell + 1) * level**2) for a in alms] for b in alms]
    expected = np.linalg.solve(covariance, np.ones(4))
    np.testing.assert_allclose(solution["weights"][0, 0, :, ell].T, [expected / expected.sum()] * 10, atol=3e-3)


def test_gaussian_and_mexican_windows_follow_their_definitions():
    beams = np.array([hp.gauss_beam(np.radians(fwhm / 60), 400) for fwhm in (300, 60)])
    gaussian, mexican = gaussian_windows([300, 60], 400), mexican_windows(1.3, range(40), 400)
    np.testing.assert_allclose(gaussian[1] ** 2, beams[1] ** 2 - beams[0] ** 2, atol=3e-4)
    u = np.arange(401) * np.arange(1, 402) / 1.3**34
    np.testing.assert_allclose((mexican[16] / mexican[16].max()) ** 2, (u * np.exp(1 - u)) ** 2, atol=2e-3)
    for windows in (gaussian, mexican, mexican_windows(1.3, [0, 14, 17, 19, 40], 400)):
        np.testing.assert_allclose((windows**2).sum(axis=0), 1)


@pytest.mark.parametrize("needlets", ["gaussian", "mexican"])
def test_every_family_of_needlets_cleans_about_as_well(needlets):
    solution = NILC(needlets=needlets).fit(sky())
    own, cosine = (residuals(SIMULATION, one.apply(sky()).compute()) for one in (solution, NILC().fit(sky())))
    assert own[0][0] < 1.3 * cosine[0][0]
    np.testing.assert_allclose(response(solution, sky()), 1, atol=2e-3)


@pytest.mark.parametrize("method", [NILC, ILC])
def test_cross_splits_trade_noise_for_less_foreground_in_polarization(method):
    simulation = planck_like(NSIDE, seed=32, foregrounds=["dust", "synchrotron"], index_scatter=0)
    channels = [one.changed(pol_depth_uk_arcmin=4 * one.pol_depth_uk_arcmin) for one in CHANNELS[:7]]
    whole, cmb, noise = (
        one.compute()
        for one in (simulation.sky(channels), *(simulation.component(n, channels) for n in ("cmb", "noise")))
    )

    def foreground_and_noise(solution):
        total, signal, own = (
            solution.apply(one)["maps"].values[0, 1:, high_latitude(NSIDE)] for one in (whole, cmb, noise)
        )
        return rms(total - signal - own), rms(own)

    plain, cross = (foreground_and_noise(method(cross_splits=pair).fit(whole)) for pair in (None, "hm"))
    assert cross[0] < (0.8 if method is NILC else 0.9) * plain[0]
    assert plain[1] < cross[1] < 3 * plain[1]


def test_a_run_names_stores_and_exports_other_targets_and_analyses_only_the_cmb(tmp_path):
    methods = {
        "nilc": {"component": "tsz"},
        "nosz": {"method": "hilc", "deproject": ["tsz"]},
        "gnilc": {"outputs": 353},
    }
    cubesep.run(write_project(tmp_path, methods=methods, output={"resolutions": [8]}), workers=1, quiet=True)
    catalog = cubesep.open_catalog(tmp_path / "store")
    for name in ("tsz_nilc", "halves_nilc", "mc_noise_nilc", "mc_cmb_nilc", "tsz_n8_nilc"):
        assert catalog[name].read().attrs["unit"] == "Compton y"
    assert [one.metadata["label"] for one in catalog.search(kind="one_point").values()] == ["nosz"]
    assert catalog["mc_noise_353_gnilc"].read().attrs["channel"] == "353"
    again = catalog.solution("gnilc").apply(catalog.sky())["353"]["maps"]
    np.testing.assert_allclose(catalog["foreground_353_gnilc"].read()["maps"], again, rtol=1e-4, atol=1e-2)
    command("export", tmp_path / "store", "tsz_nilc", tmp_path / "y.fits")
    np.testing.assert_array_equal(hp.read_map(tmp_path / "y.fits"), catalog["tsz_nilc"].read()["maps"][0, 0])
    assert fits.getheader(tmp_path / "y.fits", 1)["TUNIT1"] == "Compton y"
    with pytest.raises(InputError, match="must be of the CMB, but is a map of tsz"):
        cubesep.PowerSpectra().run(catalog["tsz_nilc"].read())
    with pytest.raises(InputError, match="analyses test the CMB"):
        cubesep.run(write_project(tmp_path, methods={"nilc": {"component": "tsz"}}))
