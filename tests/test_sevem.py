from types import SimpleNamespace

import healpy as hp
import numpy as np
import pytest
from scipy.spatial import KDTree

import cubesep
from cubesep.errors import InputError
from cubesep.separators.resolution import Resolution
from cubesep.separators.sevem.solution import _clean_sky, _coarse_inpainter
from cubesep.separators.sevem.templates import FieldOptions, choose_scheme
from cubesep.sky.emitters import SkyModel
from cubesep.sky.extragalactic import infrared_sources, radio_sources
from cubesep.sphere.alm import filtered, power_spectrum, white_alm
from cubesep.sphere.detection import best_wavelet, find_sources
from cubesep.sphere.dipole import dipole_harmonics, fit_dipole
from cubesep.sphere.healpix import analyse, synthesize
from cubesep.sphere.points import point_harmonics
from cubesep.sphere.windows import gaussian_beam
from cubesep.theory.emission import through_band
from cubesep.theory.spectra import fiducial_spectra
from tests.helpers import draw_cmb, high_latitude, real_sky_score, rms
from tests.skies import changed_sky, planck_like, planck_sky, real_sky, residuals, response


@pytest.fixture(scope="module")
def solution():
    return cubesep.SEVEM(lmax=64).fit(planck_sky()[1])


def scheme(preset, polarized, **options):
    channels = {n: c.freq_ghz for n, c in cubesep.preset(preset).items() if c.polarized or not polarized}
    return choose_scheme(channels, FieldOptions(**options), polarized=polarized)


def test_plancks_default_templates_are_the_papers():
    t, p = scheme("planck2015", False), scheme("planck2015", True)
    assert (t.cleaned, [one.label for one in t.templates]) == (
        ["100", "143", "217"],
        ["030-044", "044-070", "545-353", "857"],
    )
    served = {one.label: one.clean for one in p.templates}
    assert served == {"030-044": None, "353-217": None, "217-143": ("070", "100"), "217-100": ("143",)}


@pytest.mark.parametrize("preset", ["wmap9", "litebird", "simons_observatory"])
@pytest.mark.parametrize("polarized", [False, True])
def test_other_instruments_get_templates_from_all_their_channels(preset, polarized):
    assert scheme(preset, polarized).channels == set(cubesep.preset(preset))


def test_planted_coefficients_are_recovered_for_each_stokes_parameter():
    rng = np.random.default_rng(5)
    planted = np.array([[0.3, -0.02], [0.1, 0.05], [0.2, 0.08]])  # I, Q, U by template
    beam = gaussian_beam(240, 64)
    cmb = synthesize(draw_cmb(1, 0, beam), 32)
    low, high = (
        1e4 * synthesize(filtered(np.array([white_alm(rng, 64) for _ in range(3)]), beam**2), 32) for _ in range(2)
    )
    maps = {"30": cmb + low, "44": cmb, "143": cmb + planted[:, :1] * low + planted[:, 1:] * high, "353": cmb + high}
    maps = {name: one + rng.normal(0, 0.1, one.shape) for name, one in maps.items()}
    sky = cubesep.sky_from_arrays(maps, [cubesep.Channel(name, float(name), 240, pixel_window=False) for name in maps])
    options = {"clean": "143", "templates": [["30", "44"], ["353", "44"]]}
    solution = cubesep.SEVEM(t=options, p=options, lmax=64).fit(sky)
    coefficients = solution.product("coefficients", sky)["coefficient"].sel(cleaned="143")
    assert np.allclose(coefficients, planted, atol=1e-3)
    # With Q's and U's coefficients averaged, 5% of the first template would stay.
    assert rms(solution.apply(sky)["maps"].values[0, 1:]) < 0.01 * rms(low[1:])


def detection_rates(simulation, names):
    """The shares of bright sources found and of detections that are false, at high latitude."""
    nside, sky = simulation.nside, simulation.sky("planck2015")
    model = SkyModel(simulation.seed, nside, 0.05, False)
    emitters = radio_sources(model) + infrared_sources(model)
    angles = np.concatenate([one.angles for one in emitters])
    vectors, found, false = hp.ang2vec(*angles.T), [], []
    for name in names:
        transfer, alm = sky[name]["transfer"].values[0], analyse(sky[name]["maps"].values[0, :1], 2 * nside)
        band = cubesep.preset("planck2015")[name].band
        flux = np.concatenate([one.amplitude[0] * through_band(one.law, band) for one in emitters])
        wavelet = hp.reorder(synthesize(filtered(alm, best_wavelet(alm, transfer)), nside)[0], r2n=True)
        sigma = (1.4826 * np.median(np.abs(wavelet.reshape(768, -1)), axis=1))[hp.ang2pix(8, *angles.T, nest=True)]
        detected = hp.ang2vec(*find_sources(alm, transfer, 5).angles.T).reshape(-1, 3)
        radius = np.radians(max(sky[name].attrs["fwhm_arcmin"] / 2, 3520 / nside) / 60)
        found += list(KDTree(detected).query(vectors[(flux > 7 * sigma) & (np.abs(vectors[:, 2]) > 0.342)])[0] < radius)
        false += list(KDTree(vectors[flux > 2 * sigma]).query(detected[np.abs(detected[:, 2]) > 0.342])[0] > radius)
    return np.mean(found), np.mean(false)


@pytest.mark.parametrize("nside", [128, pytest.param(512, marks=pytest.mark.validation)])
def test_sources_of_7_sigma_are_found_and_few_detections_are_false(nside):
    simulation = cubesep.Simulation(nside=nside, beam_scale=max(1, 256 / nside), seed=31, polarization=False, splits=[])
    found, false = detection_rates(simulation, list(cubesep.preset("planck2015")))
    print(f"found {found:.3f}, false {false:.3f}")
    assert found >= 0.95
    assert false < 0.05


@pytest.mark.parametrize("fields", [1, 2])
def test_a_sources_place_and_flux_are_measured(fields):
    rng, beam = np.random.default_rng(6), gaussian_beam(120, 191)[0]
    angles, integrals = np.array([[0.4, 6.28], [1.5, 2.0], [2.9, 0.1]]), np.array([[3, 2, 1], [1, -2, 1.5]])[:fields]
    noise = 1e-3 * np.array([white_alm(rng, 128) for _ in range(fields)])
    found = find_sources(filtered(point_harmonics(angles, integrals, 128), beam[:129]) + noise, beam, 5)
    order = np.argsort(found.angles[:, 0])
    assert np.allclose(hp.ang2vec(*found.angles[order].T), hp.ang2vec(*angles.T), atol=3e-4)
    assert np.allclose(np.linalg.norm(found.integrals[:, order], axis=0), np.linalg.norm(integrals, axis=0), rtol=0.01)


def test_a_dipole_is_measured_within_a_mask_better_than_by_least_squares():
    planted, kept, errors = np.array([30.0, -20, 10, 5]), np.abs(hp.pix2vec(64, np.arange(49152))[2]) > 0.1, []
    for seed in range(4):
        values = synthesize(draw_cmb(seed, 0, np.ones((1, 65))) + dipole_harmonics(planted, 64), 64)[0]
        monopole, dipole = hp.fit_dipole(np.where(kept, values, hp.UNSEEN))
        errors.append([fit_dipole(values, kept, fiducial_spectra(64)[0]) - planted, [monopole, *dipole] - planted])
    ours, plain = map(rms, np.swapaxes(errors, 0, 1))
    assert ours < 0.6 * plain < 3


def test_a_cmb_alone_comes_through_whole(solution):
    assert np.abs(response(solution, planck_sky()[1]) - 1).max() < 0.005


def test_the_response_is_one_even_where_a_template_holds_much_cmb():
    sky = planck_sky()[1]
    options = {"clean": ["100", "143"], "templates": [["030"], ["353"]]}
    solution = cubesep.SEVEM(t=options, p=options, lmax=64, source_threshold=1e6).fit(sky)
    assert np.abs(solution["coefficient"].sum("template")).max() > 0.03
    assert np.abs(response(solution, sky) - 1).max() < 0.005


def test_the_sky_and_each_frequency_are_cleaned(solution):
    simulation, sky = planck_sky()
    (t_error, t_rms), (p_error, _) = residuals(simulation, solution.apply(sky))
    [_, (nilc_error, _)] = residuals(simulation, cubesep.NILC(lmax=64).fit(sky).apply(sky))
    assert t_error < 0.12 * t_rms
    assert p_error < 1.2 * nilc_error
    for name in ("100", "143", "217"):
        error, true = residuals(simulation, solution.product(f"cleaned_{name}", sky))[0]
        assert error < 0.25 * true
    assert np.isnan(solution.product("cleaned_070", sky)["maps"].values[:, 0]).all()


def test_a_users_catalog_and_masks_take_the_place_of_the_detection():
    sky, mask = planck_sky()[1], np.ones(12288)
    mask[hp.query_disc(32, [0, 0, 1], 0.1)] = 0
    given = {"source_catalogs": {"T": {"143": [[10, 50, 200], [200, -40, np.nan]]}}, "source_masks": {"P": mask}}
    solution = cubesep.SEVEM(lmax=64, source_threshold=1e6, co_mask=np.roll(mask, -200), **given).fit(sky)
    catalog = solution.catalog().sort_values("longitude")
    assert catalog["channel"].tolist() == ["143", "143"]
    assert np.allclose(catalog[["longitude", "latitude"]], [[10, 50], [200, -40]])
    assert catalog["radius_arcmin"].iloc[0] == pytest.approx(200)
    kept = solution["mask"].values
    assert not kept[0, hp.query_disc(32, hp.ang2vec(10, 50, lonlat=True), np.radians(3))].any()
    assert not kept[1, (mask == 0) | (np.roll(mask, -200) == 0)].any()

    spoiled = changed_sky(sky, lambda name, maps: maps + 1e4 * (1 - mask) * (np.arange(len(maps)) > 0)[:, None])
    plain = solution.apply(sky, role="simulation")["maps"].values[0]
    assert np.allclose(solution.apply(spoiled, role="simulation")["maps"].values[0], plain, atol=1e-3)


def test_sources_that_only_cleaning_reveals_are_filled():
    simulation = planck_like(64, seed=8, polarization=False, splits=[], foregrounds=["dust"], index_scatter=0)
    sky, angles = simulation.sky("planck2015").compute(), np.array([[np.pi / 2 - 0.1, 0.3]])
    point = point_harmonics(angles, np.array([[0.35]]), 191)

    def with_source(name, maps):
        return maps + (name == "217") * synthesize(filtered(point, sky[name]["transfer"].values), 64)

    catalog = cubesep.SEVEM(lmax=128).fit(changed_sky(sky, with_source)).catalog()
    near = catalog[np.hypot(catalog["longitude"] - np.degrees(0.3), catalog["latitude"] - np.degrees(0.1)) < 0.5]
    assert near[["channel", "after_cleaning"]].values.tolist() == [["217", True]]


def test_the_brightest_residuals_are_filled_before_the_high_pass_filter():
    simulation = planck_like(32, seed=9, splits=[], index_scatter=0.3, foregrounds=["dust"])
    sky, errors = simulation.sky("planck2015").compute(), []
    for share in (0.05, 0):
        solution = cubesep.SEVEM(lmax=64, high_pass=[10, 20], filter_filled_share=share).fit(sky)
        dust = solution.apply(simulation.component("dust", "planck2015"))["maps"].values[0]
        errors.append(rms(dust[1:, ~high_latitude(32)]))
    assert errors[0] < 0.7 * errors[1]
    assert not solution["transfer"].values[1:, :11].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": ["100", "143"]}, "too few channels for the templates: .* has 100, 143"),
        ({"t": {"clean": "100", "templates": [["100", "143"], ["143"]]}}, "100-143, 143 cannot clean 100"),
        ({"t": {"templates": [["030", "045"]]}}, "045"),
        ({"p": {"templates": [["545", "353"]]}}, "channel 545, but only 030, .* have Q and U"),
        ({"source_catalogs": [[10, 120]]}, "latitudes run from"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        cubesep.SEVEM(**options).fit(planck_sky()[1], compute=False)


@pytest.mark.parametrize("external", [(), ("545", "857")])
def test_the_real_sky(data, external):
    sky = real_sky(data, external)
    assert real_sky_score(cubesep.SEVEM().fit(sky).apply(sky)["maps"].values[0, 0], data) <= 6.5


def test_the_fill_before_the_filter_adds_no_large_scale_noise_at_a_high_nside():
    noise = np.random.default_rng(0).standard_normal((2, 12 * 512**2), np.float32)
    kept, alm = np.abs(hp.pix2vec(512, np.arange(noise.shape[1]))[2]) > 0.05, analyse(noise, 512)
    cleaning = SimpleNamespace(combined=lambda alms, _: alms[0].copy())
    frozen = ([([0], cleaning)] * 2, Resolution(512, 0, 512, (20, 40)), _coarse_inpainter(kept))
    power = power_spectrum(_clean_sky(frozen, [alm[[0, 0, 1]]]))[1:, 40:100]
    assert 0.85 < power.mean() / power_spectrum(alm)[:, 40:100].mean() < 1.1
