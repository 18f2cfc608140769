"""The simulated CMB and noise, against their inputs."""

import camb
import dask
import healpy as hp
import numpy as np
import pytest

import cubesep
from cubesep import Channel, Cosmology, Noise, Simulation, halves, preset
from cubesep.cube import lazy
from cubesep.errors import InputError
from cubesep.sky.cmb import draw_lensed, draw_unlensed
from cubesep.sphere.alm import filtered, power_spectrum
from cubesep.sphere.lensing import lensed
from cubesep.theory import spectra
from cubesep.theory.spectra import fiducial_spectra
from tests.helpers import WMAP_BANDS, draw_cmb, high_latitude, rms, small_channels, small_inputs

CHANNEL = Channel("143", 143, 240, depth_uk_arcmin=33, pol_depth_uk_arcmin=70)
MODES = 2 * np.arange(4000) + 1


def mean_spectra(maps, lmax):
    return np.mean([hp.anafast(one, lmax=lmax, iter=1) for one in maps], axis=0)


def assert_within_scatter(measured, expected, variance, ells):
    """Each multipole's pull is a unit Gaussian: check their mean and their χ²."""
    pulls = ((measured - expected)[ells] / np.sqrt(variance[ells] / MODES[ells])).ravel()
    assert abs(pulls.mean()) < 3.5 / np.sqrt(pulls.size)
    assert abs(np.mean(pulls**2) - 1) < 3.5 * np.sqrt(2 / pulls.size)


@pytest.mark.parametrize("r", [0, 0.2])
def test_the_cmb_has_its_spectra_within_the_expected_scatter(r):
    cosmology = Cosmology(r=r)
    cube = Simulation(nside=32, realizations=100, cosmology=cosmology).monte_carlo("cmb", [CHANNEL])["143"]
    measured, ells = mean_spectra(cube["maps"].values, 80)[:4], np.arange(2, 60)
    transfer = cube["transfer"].values[:, :81]
    tt, ee, bb, te = cosmology.spectra(80).lensed * transfer[[0, 1, 2, 0]] * transfer[[0, 1, 2, 1]]
    for found, expected, variance in zip(
        measured, (tt, ee, bb, te), (2 * tt**2, 2 * ee**2, 2 * bb**2, tt * ee + te**2), strict=True
    ):
        assert_within_scatter(found, expected, variance / 100, ells)


def test_any_cosmology_comes_from_camb_and_the_default_needs_no_run(monkeypatch):
    options = {"H0": 72, "ombh2": 0.021, "omch2": 0.11, "tau": 0.08, "As": 2.3e-9, "ns": 0.99, "mnu": 0.06, "r": 0.1}
    direct = camb.get_results(camb.set_params(**options, nt=0, WantTensors=True, lmax=2500, lens_potential_accuracy=2))
    expected = direct.get_total_cls(400, CMB_unit="muK", raw_cl=True).T
    np.testing.assert_allclose(Cosmology(**options).spectra(400).lensed[:3, 2:], expected[:3, 2:], rtol=0.02)
    np.testing.assert_allclose(spectra.camb_table(Cosmology())[:3, 2:2500], fiducial_spectra(2499)[:3, 2:], rtol=0.01)
    monkeypatch.setattr(spectra, "camb_table", pytest.fail)
    assert Cosmology(r=0.01).spectra(80).unlensed[2, 80] * 80 * 81 / (2 * np.pi) == pytest.approx(6.5e-4, 0.15)


def test_the_potential_is_correlated_with_t_and_e():
    alm = Simulation(cmb="lensed").unlensed(40, range(400)).compute()
    (tt, ee, _, _), (pp, pt, pe) = Cosmology().spectra(40)[1:]
    potential, ells = alm["potential"].values, np.arange(2, 41)
    for other, expected, own in [
        (potential, pp, pp),
        (alm["unlensed"].values[:, 0], pt, tt),
        (alm["unlensed"].values[:, 1], pe, ee),
    ]:
        assert_within_scatter(
            power_spectrum(potential, other).mean(axis=0), expected, (pp * own + expected**2) / 400, ells
        )
    assert abs(pt[5]) > 0.1 * np.sqrt(pp * tt)[5]
    assert not alm["unlensed"].values[:, 2].any()


def test_deflection_moves_temperature_along_the_gradient_of_the_potential():
    alm = draw_unlensed(1, 0, Cosmology(), 40)
    found = hp.alm2map(lensed(alm[:1], alm[3], 90)[0].astype(complex), 64)
    (t, *gradient), (_, *deflection) = (hp.alm2map_der1(alm[row].astype(complex), 64) for row in (0, 3))
    first_order = np.sum(np.multiply(gradient, deflection), axis=0)
    assert rms(found - t - first_order) < 0.03 * rms(first_order)


@pytest.mark.slow
def test_lensed_bb_matches_camb_within_3_percent():
    measured = np.mean([power_spectrum(draw_lensed(2, n, Cosmology(), 1000, 3)) for n in range(3)], axis=0)
    ratios = (measured / np.maximum(fiducial_spectra(1000)[:3], 1e-30))[:, 100:1000].reshape(3, 9, 100).mean(axis=-1)
    np.testing.assert_allclose(ratios, 1, atol=0.03)


def test_a_lensed_sky_is_its_unlensed_sky_deflected_whatever_the_nside():
    simulation = Simulation(nside=16, cmb="lensed", foregrounds=[], seed=3)
    cube = simulation.component("cmb", [CHANNEL.changed(fwhm_arcmin=700)])["143"].to_dataset()
    unlensed = hp.alm2map(
        filtered(simulation.unlensed(47)["unlensed"].values, cube["transfer"].values).astype(complex), 16
    )
    assert 1e-3 < rms(cube["maps"].values[0, 0] - unlensed[0]) / rms(unlensed[0]) < 0.05
    bb = hp.anafast(cube["maps"].values[0], lmax=40)[2, 2:25] / cube["transfer"].values[2, 2:25] ** 2
    assert np.average(bb / fiducial_spectra(24)[2, 2:], weights=MODES[2:25]) == pytest.approx(1, abs=0.2)


def test_noise_has_its_depth_and_its_splits_average_to_the_full_map():
    simulation = Simulation(nside=32, realizations=4, splits=["hm", "hr", "yr"])
    cube = simulation.monte_carlo("noise", [CHANNEL])["143"].to_dataset()
    full, both = cube["maps"].sel(split="full").values, halves(cube).compute()
    pixel = hp.nside2resol(32, arcmin=True)
    np.testing.assert_allclose([rms(full[:, row]) * pixel for row in range(3)], [33, 70, 70], rtol=0.015)
    np.testing.assert_allclose(both["half_sum"], [full] * 3, atol=1e-5)
    assert rms(both["half_difference"]) == pytest.approx(rms(full), 0.01)
    correlation = np.corrcoef([full.ravel(), *both["half_difference"].values.reshape(3, -1)])
    np.testing.assert_allclose(correlation, np.eye(4), atol=0.015)
    pole = hp.query_disc(32, hp.ang2vec(96.4, 29.8, lonlat=True), 0.2)
    assert rms(full[..., pole]) < 0.6 * rms(full)


@pytest.mark.parametrize("knee", [0, 15])
def test_noise_has_its_spectrum_within_the_expected_scatter(knee):
    flat = Noise(variance=np.outer([1, 4, 4], np.ones(12288)), ell_knee=knee, knee_slope=-2)
    maps = Simulation(nside=32, realizations=60, splits=[]).monte_carlo("noise", [CHANNEL], noise={"143": flat})["143"][
        "maps"
    ]
    ell = np.maximum(np.arange(61), 1)
    for found, level in zip(mean_spectra(maps.values[:, 0], 60), [1, 4, 4], strict=False):
        expected = level * hp.nside2pixarea(32) * (1 + (knee / ell) ** 2)
        assert_within_scatter(found, expected, 2 * expected**2 / 60, np.arange(2, 61))


def test_the_scan_is_deepest_at_the_ecliptic_pole_in_the_maps_own_frame():
    sky = cubesep.sky_from_arrays({"143": np.zeros(3072)}, [CHANNEL], frame="ecliptic")
    maps = Simulation(realizations=20).monte_carlo("noise", sky, noise={"143": Noise(30)})["143"]["maps"].values
    assert rms(maps[..., :24]) < 0.6 * rms(maps)


def test_noise_follows_variance_maps_of_another_nside():
    north = np.arange(768) < 368
    variance = np.array([np.where(north, 1.0, 9.0), *np.outer([0, 0, 4, 3, 9], np.ones(768))])
    variance[0, 0] = np.nan
    simulation = Simulation(nside=16, realizations=40, splits=[])
    maps = simulation.monte_carlo("noise", [CHANNEL], noise={"143": Noise(variance=variance)})["143"]["maps"].values[
        :, 0
    ]
    np.testing.assert_allclose([maps[:, 0, 50:1300].var(), maps[:, 0, -1300:].var()], [4, 36], rtol=0.03)
    np.testing.assert_allclose(np.cov(maps[:, 1].ravel(), maps[:, 2].ravel()), [[16, 12], [12, 36]], rtol=0.03)


@pytest.mark.parametrize("kind", ["cmb", "noise"])
def test_a_realization_does_not_depend_on_what_else_is_asked_for(kind, monkeypatch):
    simulation = Simulation(nside=8, realizations=12, seed=3)
    among = simulation.monte_carlo(kind, "simons_observatory")["093"]["maps"].compute()
    monkeypatch.setattr(lazy, "_LARGEST_BATCH", 1)
    with dask.config.set(scheduler="synchronous"):
        alone = simulation.monte_carlo(kind, [preset("simons_observatory")["093"]], [9, 2])["093"]["maps"]
        np.testing.assert_array_equal(among.sel(realization=[9, 2]), alone)
    unpolarized = Simulation(nside=8, seed=3, polarization=False).monte_carlo(kind, "simons_observatory", [9])
    np.testing.assert_array_equal(among.sel(realization=[9], stokes=["I"]), unpolarized["093"]["maps"])
    assert abs(np.corrcoef(among[9].values.ravel(), among[8].values.ravel())[0, 1]) < 0.5


def test_cmb_realizations_reach_a_separator_as_harmonics(monkeypatch):
    solution, simulation = cubesep.NILC().fit(small_inputs()["sky"]), Simulation(nside=16, realizations=6, seed=5)
    through_maps = solution.apply(small_inputs()["cmb"])["maps"].values
    ensemble = simulation.monte_carlo("cmb", small_channels())
    doubled = ensemble.map_over_datasets(lambda cube: cube.assign(maps=2 * cube["maps"]) if cube else cube)
    np.testing.assert_allclose(solution.apply(doubled)["maps"], 2 * through_maps, atol=1e-3)
    monkeypatch.setattr(lazy, "analyse", pytest.fail)
    direct = solution.apply(ensemble)
    true = hp.alm2map(draw_cmb(5, 4, direct["transfer"].values).astype(complex), 16)
    np.testing.assert_allclose(direct["maps"][4], true, atol=2e-3)
    assert rms(direct["maps"] - through_maps) < 0.01 * rms(through_maps)


def smoothed_sky(splits):
    """A WMAP-like sky that was smoothed after observation, and its noise alone."""
    simulation = Simulation(nside=128, seed=8, splits=splits, polarization=False, foregrounds=["synchrotron", "dust"])
    channels = [channel.changed(fwhm_arcmin=0) for channel in preset("wmap9").values()]

    def smoothed(tree):
        maps = {
            name: {one["split"].item(): hp.smoothing(one.values[0], np.radians(1), iter=0) for one in cube["maps"]}
            for name, cube in tree.children.items()
        }
        return cubesep.sky_from_arrays(maps, [channel.changed(fwhm_arcmin=60) for channel in channels])

    return smoothed(simulation.sky(channels)), smoothed(simulation.component("noise", channels))


@pytest.mark.parametrize(("splits", "tolerance"), [(["hm"], 0.04), ([], 0.2)])
def test_noise_is_matched_to_smoothed_maps_from_their_splits_or_from_their_differences(splits, tolerance):
    sky, true = smoothed_sky(splits)
    ensemble, solution = Simulation(realizations=2).monte_carlo("noise", sky), cubesep.NILC().fit(sky)
    found, expected = (solution.apply(noise)["maps"].values[..., high_latitude(128)] for noise in (ensemble, true))
    assert rms(found) == pytest.approx(rms(expected), tolerance)
    assert ensemble["V"]["split"].size == 1 + 2 * len(splits)
    for name in WMAP_BANDS if splits else ():
        assert rms(ensemble[name]["maps"]) == pytest.approx(rms(true[name]["maps"]), tolerance)
    spectrum = mean_spectra(ensemble["V"]["maps"].values[:, 0, 0], 256)
    assert spectrum[220:].mean() < 0.2 * spectrum[10:30].mean()


def test_noise_estimated_from_the_real_wmap_maps_explains_their_distance_from_planck(data):
    from tests.test_nilc import wmap_sky

    sky = wmap_sky(data)
    solution = cubesep.NILC().fit(sky)
    cleaned = solution.apply(sky)["maps"].values[0, 0]
    noise = solution.apply(Simulation(realizations=2).monte_carlo("noise", sky))["maps"].values[:, 0, 0]
    difference = cleaned - hp.read_map(data / "planck2018_cmb_n128/map_smica_nside_128.fits")
    kept = (
        hp.smoothing(
            high_latitude(128) * hp.read_map(data / "planck2018_cmb_n128/com_mask_cutoff_0.9_nside_128.fits"), 0.03
        )
        ** 4
    )
    ratio = (
        mean_spectra(noise * kept, 250)[80:]
        @ MODES[80:251]
        / (hp.anafast(difference * kept, lmax=250)[80:] @ MODES[80:251])
    )
    assert np.sqrt(ratio) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("name", "count"), [("planck2015", 9), ("wmap9", 5), ("litebird", 15), ("simons_observatory", 6)]
)
def test_every_preset_can_be_simulated_and_separated(name, count):
    simulation = Simulation(nside=32, beam_scale=6, splits=[], seed=2)
    sky = simulation.sky(name)
    assert [cube.attrs["fwhm_arcmin"] for cube in sky.children.values()] == [
        6 * one.fwhm_arcmin for one in preset(name).values()
    ]
    cmb = cubesep.NILC(fwhm_arcmin=400).fit(sky).apply(sky)
    true = simulation.true_cmb(cmb)["maps"].values[0]
    assert len(sky.children) == count
    assert rms((cmb["maps"].values[0, 0] - true)[high_latitude(32)]) < 0.25 * rms(true)


def test_bad_requests_are_refused():
    with pytest.raises(InputError, match="did you mean 'dust'"):
        Simulation(nside=8).component("dsut", "wmap9")
    with pytest.raises(InputError, match="did you mean 'litebird'"):
        Simulation(nside=8).sky("LiteBird")
    with pytest.raises(InputError, match="cannot be negative"):
        CHANNEL.changed(depth_uk_arcmin=-1)
    with pytest.raises(InputError, match="unknown channel '70'"):
        Simulation(nside=8, gains={"70": 1.01}).sky("planck2015")
    for noise in (Noise(-5), Noise(5, ell_knee=-1), Noise(variance=-np.ones(768))):
        with pytest.raises(InputError, match="negative"):
            Simulation(nside=8).monte_carlo("noise", "wmap9", [0], noise={"W": noise}).compute()
    for values, frame, message in [(np.nan, "galactic", "dust template has a large"), (1, "ecliptic", "mixed frames")]:
        template = np.where(np.arange(768) < 400, values, 1.0)
        templates = cubesep.sky_from_arrays({"dust": template}, [Channel("dust", 353, 0)], frame=frame)
        with pytest.raises(InputError, match=message):
            Simulation(nside=8).sky("wmap9", templates=templates).compute()
    with pytest.raises(InputError, match="no lensing potential"):
        Simulation().unlensed(10)
