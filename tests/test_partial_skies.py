"""Footprints, for every method."""

from functools import cache

import healpy as hp
import numpy as np
import pytest

import cubesep
from cubesep import GNILC, HILC, ILC, NILC, SEVEM, SMICA, Commander
from cubesep.errors import InputError
from cubesep.sphere.footprint import Extender, core_of
from cubesep.sphere.healpix import analyse, synthesize
from cubesep.sphere.masks import apodized
from tests.helpers import draw_cmb, rms, small_channels, small_inputs, write_map, write_project
from tests.skies import changed_sky, planck_sky

METHODS = [NILC, SMICA, SEVEM, Commander, HILC, ILC]


def southern_field(nside):
    """A tenth of the sky, about where the Simons Observatory's small telescopes look."""
    galactic = hp.pix2ang(nside, np.arange(12 * nside**2), lonlat=True)
    ascension, declination = hp.Rotator(coord="GC")(*galactic, lonlat=True)
    return (np.abs(declination + 40) < 22) & (np.abs((ascension + 160) % 360 - 180) < 65)


def cap(nside, centre, radius_deg):
    return np.dot(hp.ang2vec(*centre, lonlat=True), hp.pix2vec(nside, np.arange(12 * nside**2))) > np.cos(
        np.radians(radius_deg)
    )


def cut(whole, channels, footprints, outside=np.nan):
    maps = {
        name: {
            split: np.where(footprints.get(name, footprints.get("all", True)), values, outside)
            for split, values in zip(cube["split"].values, cube["maps"].values, strict=True)
        }
        for name, cube in whole.children.items()
    }
    return cubesep.sky_from_arrays(maps, channels)


@cache
def ground_sky(nside):
    simulation = cubesep.Simulation(nside=nside, seed=3)
    whole = simulation.sky("simons_observatory").compute()
    return simulation, cut(whole, simulation.observing("simons_observatory"), {"all": southern_field(nside)})


def e_modes(transfer, nside):
    return synthesize(draw_cmb(7, 0, transfer) * np.array([[1], [1], [0]]), nside)


def errors(simulation, cmb, kept):
    error = cmb["maps"].values[0] - simulation.true_cmb(cmb)["maps"].values
    return rms(hp.remove_dipole(np.where(kept, error[0], hp.UNSEEN))[kept]), rms(error[1:, kept])


def test_an_extension_keeps_the_footprint_is_linear_and_has_no_edge():
    footprint, rng = southern_field(32), np.random.default_rng(0)
    first, second = (hp.smoothing(rng.normal(size=footprint.size), 0.2)[None].astype(np.float32) for _ in range(2))
    extend, dipole = Extender(footprint).extended, (3 + hp.pix2vec(32, np.arange(footprint.size))[0])[None]
    result = extend(np.where(footprint, first, np.nan))
    np.testing.assert_allclose(result[:, footprint], first[:, footprint], atol=1e-6)
    np.testing.assert_allclose(extend(first + 2 * second + dipole), result + 2 * extend(second) + dipole, atol=1e-4)
    assert hp.anafast(result[0])[60:].sum() < 0.2 * hp.anafast(first[0] * footprint)[60:].sum()


def test_the_margin_follows_edges_and_not_tiny_holes():
    footprint = cap(128, (0, 60), 30)
    footprint[hp.ang2pix(128, 0, 60, lonlat=True)] = False
    core = core_of(footprint, 240)
    assert not core[~cap(128, (0, 60), 26.5)].any()
    assert np.count_nonzero(~core[cap(128, (0, 60), 24)]) == 1
    riddled = footprint & (np.random.default_rng(0).random(footprint.size) > 0.03)
    assert core_of(riddled, 110).sum() > 0.96 * core_of(footprint, 110).sum()


@pytest.mark.parametrize(
    "method", [NILC, SMICA, SEVEM, pytest.param(Commander, marks=pytest.mark.validation), HILC, ILC]
)
def test_a_ground_based_field_is_cleaned_and_its_e_modes_leave_less_b_than_r_of_a_thousandth(method):
    simulation, sky = ground_sky(128)
    solution, footprint = method().fit(sky), southern_field(128)
    cmb, lmax = solution.apply(sky).compute(), solution.dataset.attrs["lmax"]
    kept = cmb["mask"].values.all(axis=0)
    assert kept.sum() > 0.75 * footprint.sum()
    assert not kept[~footprint].any() and not cmb["maps"].values[..., ~footprint].any()
    assert np.less(errors(simulation, cmb, kept), (12 if method is ILC else 4, 0.25)).all()

    alone = changed_sky(
        sky, lambda name, _: np.where(footprint, e_modes(sky[name]["transfer"].values[:, : lmax + 1], 128), np.nan)
    )
    output = solution.apply(alone).compute()
    spectra = cubesep.PowerSpectra(purify_b=True, estimator="master", edges=[2, 15, *range(30, 241, 17)]).run(output)
    bb = spectra["dl"].sel(spectrum="BB", ell=slice(30, 200)).compute()
    ell = np.rint(bb["ell"].values).astype(int)
    tensor = cubesep.Cosmology(r=0.001).spectra(200).unlensed[2, ell] * ell * (ell + 1) / (2 * np.pi)
    print(f"largest share of r = 0.001: {np.abs(bb.values / tensor).max():.3f}")
    assert (np.abs(bb.values) < tensor).all()
    if method is NILC:  # the scalar B map, in which a plain cut would leave ten times that
        weight, beam = apodized(output["mask"].values[1], 180), output["transfer"].values[2, ell]
        b_map = cubesep.eb_maps(output)["maps"].values[0, 1]
        assert (
            hp.anafast(b_map * weight, iter=0)[ell] / np.mean(weight**2) / beam**2 * ell**2 / (2 * np.pi) < tensor
        ).all()


@pytest.mark.parametrize("method", METHODS)
def test_channels_whose_footprints_differ_are_cleaned_where_they_overlap_and_so_are_ensembles(method):
    simulation, whole = planck_sky()
    footprints = {"100": cap(32, (0, -70), 75), "217": cap(32, (90, -60), 70), "030": ~cap(32, (30, -20), 22)}
    shared, sky = np.all(list(footprints.values()), axis=0), cut(whole, simulation.observing("planck2015"), footprints)
    solution = method().fit(sky)
    cmb, of_whole = solution.apply(sky).compute(), method().fit(whole).apply(whole).compute()
    kept = cmb["mask"].values.all(axis=0) & of_whole["mask"].values.all(axis=0)
    assert not cmb["mask"].values[:, ~shared].any()
    assert kept.sum() > 0.4 * shared.sum()
    true = simulation.true_cmb(cmb)["maps"].values
    chance = rms(true[0]) * np.sqrt(8 / (kept.mean() * 64**2))  # of eight free weights, on so few modes
    assert np.less(errors(simulation, cmb, kept), (2 * chance, 1.5 * errors(simulation, of_whole, kept)[1])).all()

    ensemble = simulation.monte_carlo("cmb", "planck2015", [0])
    found = solution.apply(ensemble)["maps"].values[0]
    true = synthesize(draw_cmb(simulation.seed, 0, cmb["transfer"].values), 32)
    assert not found[:, ~shared].any()
    assert rms(hp.remove_dipole(np.where(kept, found[0] - true[0], hp.UNSEEN))[kept]) < 0.02 * rms(true[0])
    assert rms((found - true)[1:, kept]) < 0.03 * rms(true[1:])


def test_gnilc_finds_no_foregrounds_where_there_are_none():
    simulation = cubesep.Simulation(nside=64, seed=4, foregrounds=[], beam_scale=2)
    channels = simulation.observing("simons_observatory")
    sky = cut(simulation.sky("simons_observatory").compute(), channels, {"all": southern_field(64)})
    found = GNILC(outputs="145").fit(sky).apply(sky)["145"].compute()
    maps, seen = (one["maps"].values[0][:, found["mask"].values[0]] for one in (found, sky["145"]))
    assert rms(maps[0]) < 0.05 * rms(seen[0])
    assert rms(maps[1:]) < 0.02 * rms(seen[1:])


def test_zeros_outside_are_a_footprint_too_and_the_fitted_sky_is_known_again():
    footprints = {"all": cap(16, (0, 90), 80)}
    with_nan, with_zeros = (cut(small_inputs()["sky"], small_channels(), footprints, value) for value in (np.nan, 0))
    solution = SEVEM().fit(with_nan)
    expected = solution.apply(with_nan)["maps"].values
    np.testing.assert_allclose(SEVEM().fit(with_zeros).apply(with_zeros)["maps"], expected, atol=1e-3)
    np.testing.assert_allclose(type(solution)(solution.dataset).apply(with_zeros)["maps"], expected, atol=1e-3)


def test_footprints_that_cannot_serve_are_refused():
    sky, north = small_inputs()["sky"], cap(16, (0, 90), 60)
    with pytest.raises(InputError, match=r"channels 030, 100 share 0\.00% of the sky in T"):
        NILC().fit(cut(sky, small_channels(), {"030": north, "100": cap(16, (0, -90), 60)}))
    with pytest.raises(InputError, match="lower `margin_arcmin`"):
        NILC().fit(cut(sky, small_channels(), {"all": cap(16, (0, 90), 12)}))
    with pytest.raises(InputError, match="channel 100 has a large unobserved area where the fitted sky had data"):
        NILC().fit(sky).apply(cut(sky, small_channels(), {"100": north})).compute()


@pytest.mark.parametrize("splits", [["hm"], []])
def test_noise_that_is_measured_on_a_footprint_has_the_level_of_the_footprint(splits):
    simulation = cubesep.Simulation(
        nside=64, seed=6, beam_scale=4, splits=splits, foregrounds=["dust"], polarization=False
    )
    channels = [
        one.changed(depth_uk_arcmin=None, pol_depth_uk_arcmin=None) for one in simulation.observing("planck2015")
    ]
    footprint, true = cap(64, (0, 90), 55), simulation.component("noise", "planck2015")
    sky = cut(simulation.sky("planck2015").compute(), channels, {"all": cap(64, (0, 90), 65), "353": footprint})
    drawn = cubesep.Simulation(realizations=1).monte_carlo("noise", sky)

    def level(maps):
        return rms(synthesize(analyse(maps * footprint, 100), 64))

    for name in ("070", "143", "353"):
        assert level(drawn[name]["maps"].values[0, 0]) == pytest.approx(level(true[name]["maps"].values[0]), rel=0.15)


def test_a_run_on_footprint_files_gives_finite_statistics_and_refits(tmp_path):
    footprint, changes = cap(16, (0, 90), 80), {"monte_carlo": None, "methods": {"nilc": {"refit": True}}}
    simulate = {"realizations": 4, "fiducial": True}
    recipe = write_project(
        tmp_path, simulate=simulate, analyses=["one_point", "spectra"], output={"resolutions": [8]}, **changes
    )
    for name, cube in small_inputs()["sky"].children.items():
        for split, maps in zip(cube["split"].values, cube["maps"].values, strict=True):
            write_map(tmp_path / f"maps/sky_{name}_{split}.fits", np.where(footprint, maps, hp.UNSEEN), COORDSYS="G")
    cubesep.run(recipe, workers=1, quiet=True)
    catalog = cubesep.open_catalog(tmp_path / "store")
    for name in ("cmb_nilc", "mc_cmb_nilc", "mc_noise_nilc", "cmb_nilc_fiducial", "mc_refit_nilc_fiducial"):
        np.testing.assert_array_equal(
            catalog[name].read()["maps"].values.reshape(-1, footprint.size).any(axis=0), footprint
        )
    assert not catalog["mc_cmb_n8_nilc"].read()["maps"].values[..., ~cap(8, (0, 90), 85)].any()
    assert np.isfinite(catalog["one_point_nilc"].read()["value"]).all()
    assert np.isfinite(catalog["spectra_nilc"].read()["dl"]).all()
    assert np.abs(catalog["bias_nilc_fiducial"].read()["response"].sel(field="T") - 1).max() < 0.05


def test_the_option_footprint_cuts_a_whole_sky_and_lower_resolutions_keep_e_out_of_b():
    simulation, footprint = cubesep.Simulation(nside=32, beam_scale=8, seed=8), cap(32, (0, 90), 50)
    solution = HILC(footprint=footprint, fwhm_arcmin=240).fit(simulation.sky("simons_observatory"))
    cleaned = solution.apply(simulation.monte_carlo("cmb", "simons_observatory", [0])).compute()
    lower, modes = cubesep.downgrade(cleaned, 32, 400), cubesep.eb_maps(cleaned, 32, 400)
    true, deep = draw_cmb(8, 0, lower["transfer"].values), cap(32, (0, 90), 42)
    assert rms((lower["maps"].values[0] - synthesize(true, 32))[1:, deep]) < 0.02 * rms(synthesize(true, 32)[1:])
    assert rms((modes["maps"].values[0, 1] - synthesize(true[2:], 32)[0])[deep]) < 0.05 * rms(synthesize(true[1:2], 32))
    assert not any(one["maps"].values[..., ~footprint].any() for one in (cleaned, lower, modes))


def test_the_methods_own_products_hold_no_sky_outside_and_no_dipole_of_the_cmb():
    (_, sky), footprint = planck_sky(), cap(32, (0, 90), 50)
    level = Commander(footprint=footprint, polarization=False).fit(sky).product("level_t1", sky)
    assert not level["cmb"].values[0, ~cap(level.attrs["nside"], (0, 90), 55)].any()
    whole, part = (
        SMICA(footprint=one, polarization=False).fit(sky).product("foreground_070", sky) for one in (None, footprint)
    )
    deep = cap(32, (0, 90), 35)
    assert rms(part["maps"].values[0, deep]) < 1.5 * rms(whole["maps"].values[0, deep])
