import healpy as hp
import numpy as np
import pytest

import cubesep
from cubesep.cube.resolution import alike
from cubesep.errors import InputError
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.masks import apodized
from cubesep.sphere.windows import gaussian_transfer, high_pass
from tests.helpers import draw_cmb, high_latitude, rms

pytestmark = pytest.mark.usefixtures("synchronous")


def seen(nside, fwhm, ells=(), seed=1):
    """One sky, drawn straight at a resolution."""
    return synthesize(
        draw_cmb(seed, 0, gaussian_transfer(fwhm, nside, 3 * nside - 1) * high_pass(ells, 3 * nside - 1)), nside
    )


def relative_errors(found, expected):
    return [rms(a - b) / rms(b) for a, b in zip(np.asarray(found).reshape(expected.shape), expected, strict=True)]


def test_a_downgraded_sky_is_the_sky_observed_at_that_resolution(no_compute):
    with no_compute():
        cube = cubesep.cmb_from_arrays(seen(64, 120), 120)
        low, ensemble = (
            cubesep.downgrade(cube, 16),
            cubesep.downgrade(cubesep.cmb_ensemble_from_arrays(cube["maps"].data, cube), 16),
        )
    assert (low.attrs["nside"], low.attrs["fwhm_arcmin"]) == (16, 640)
    np.testing.assert_allclose(low["transfer"][:, 2:], gaussian_transfer(640, 16, 47)[:, 2:], rtol=1e-10)
    for one in (low, ensemble):
        assert max(relative_errors(one["maps"], seen(16, 640))) < 1e-4


def test_a_filter_is_recorded_and_outlasts_a_further_downgrade():
    filtered = cubesep.downgrade(cubesep.cmb_from_arrays(seen(64, 160), 160), 64, high_pass=(10, 20))
    declared = cubesep.cmb_from_arrays(seen(64, 160, (10, 20)), 160, high_pass=(10, 20))
    for cube in (filtered, declared):
        low = cubesep.downgrade(cube, 32)
        assert max(relative_errors(low["maps"], seen(32, 320, (10, 20)))) < 1e-3
        eq_2 = (1 - np.cos(np.pi * np.clip((np.arange(96) - 10) / 10, 0, 1))) / 2
        np.testing.assert_allclose(low["transfer"][1], gaussian_transfer(320, 32, 95)[1] * eq_2, atol=1e-12)


def test_maps_of_different_resolutions_and_filters_are_made_alike():
    sharp = cubesep.cmb_from_arrays(seen(64, 160, (10, 20)), 160, high_pass=(10, 20))
    cubes = alike({"sharp": sharp, "smooth": cubesep.cmb_from_arrays(seen(32, 400), 400)})
    for cube in cubes.values():
        assert max(relative_errors(cube["maps"], seen(32, 400, (10, 20)))) < 2e-3


def test_a_mask_is_smoothed_like_a_map_and_cut_at_nine_tenths():
    kept = high_latitude(64) & (hp.pix2vec(64, np.arange(49152))[0] < 0.9)
    low = cubesep.downgrade(cubesep.cmb_from_arrays(np.zeros(49152), 0, mask=kept), 16)["mask"].values[0]
    window = hp.gauss_beam(np.radians(640 / 60), 47) * gaussian_transfer(0, 16, 47)[0] / gaussian_transfer(0, 64, 47)[0]
    smooth = hp.alm2map(hp.almxfl(hp.map2alm(kept * 1.0, 47), window), 16)
    assert np.array_equal(low, smooth >= 0.9) and low.mean() < kept.mean() - 0.05


def test_apodization_follows_the_distance_to_the_nearest_masked_pixel():
    kept, vectors = high_latitude(16) & (np.arange(3072) % 500 > 0), np.array(hp.pix2vec(16, np.arange(3072)))
    distance = np.degrees(np.arccos((vectors.T @ vectors[:, ~kept]).max(axis=1).clip(max=1)))
    np.testing.assert_allclose(apodized(kept, 900), (1 - np.cos(np.pi * np.minimum(distance / 15, 1))) / 2, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [((32,), "up to the map's 16"), ((12,), "power of two"), ((8, 100), "cannot be sharpened")],
)
def test_a_resolution_that_the_map_does_not_hold_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        cubesep.downgrade(cubesep.cmb_from_arrays(np.zeros(3072), 600), *options)


def test_e_and_b_maps_are_the_scalar_maps_of_the_skys_own_harmonics():
    cube = cubesep.cmb_from_arrays(seen(32, 400), 400)
    for nside, fwhm in ((32, 400), (16, 640)):
        alm = draw_cmb(1, 0, gaussian_transfer(fwhm, nside, 3 * nside - 1)).astype(complex)
        found = cubesep.eb_maps(cube, nside)["maps"]
        assert found["field"].values.tolist() == ["E", "B"]
        assert max(relative_errors(found, np.array([hp.alm2map(one, nside) for one in alm[1:]]))) < 5e-3


@pytest.mark.parametrize(("method", "is_filled"), [("sevem", True), ("commander", True), ("nilc", False)])
def test_a_fill_keeps_a_masked_residual_out_of_the_e_and_b_maps(method, is_filled):
    sky, height = seen(32, 400), hp.pix2vec(32, np.arange(12288))[2]
    kept = np.abs(height) > 0.1
    dirty = sky + 20 * ~kept * np.cos(np.arange(12288) / 10)
    true = cubesep.eb_maps(cubesep.cmb_from_arrays(sky, 400))["maps"].values[0]
    found = cubesep.eb_maps(cubesep.cmb_from_arrays(dirty, 400, mask=kept).assign_attrs(method=method))["maps"].values[
        0
    ]
    error = rms((found - true)[:, high_latitude(32)]) / rms(true[0])
    assert error < 0.02 if is_filled else error > 1
    assert not is_filled or rms(found[0, ~kept]) == pytest.approx(rms(true[0]), 0.25)
