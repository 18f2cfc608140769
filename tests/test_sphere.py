import os
import platform
import subprocess
import sys

import dask.distributed
import healpy as hp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubesep.sphere import masks
from cubesep.sphere.alm import filtered, multipole_block, white_alm
from cubesep.sphere.gauss_grid import gauss_grid
from cubesep.sphere.healpix import analyse, nested_to_ring, ring_to_nested, synthesize
from cubesep.sphere.inpaint import Inpainter, is_footprint
from cubesep.sphere.needlets import cosine_windows
from cubesep.sphere.resample import downgrade_mask, pixel_means, resample
from cubesep.sphere.windows import gaussian_beam, gaussian_transfer, half_power_fwhm, pixel_window, ratio
from cubesep.theory.spectra import fiducial_spectra
from tests.helpers import draw_cmb, high_latitude, rms

quick = settings(max_examples=25, deadline=None, derandomize=True)


def test_synthesis_matches_healpy():
    alm = draw_cmb(1, 0, gaussian_beam(200, 60))
    for ours, theirs in zip(synthesize(alm, 32), hp.alm2map(alm.astype(complex), 32), strict=True):
        assert rms(ours - theirs) < 1e-5 * rms(theirs)


@pytest.mark.parametrize("nside", [16, 32, 64, 128, 256, 512])
@pytest.mark.parametrize("reach", [1.5, 1.69, 2, 2.5])
def test_analysis_returns_each_field_of_an_unsmoothed_cmb(nside, reach):
    lmax = int(reach * nside)
    alm = draw_cmb(2, 0, np.ones((3, 1)) * (np.arange(lmax + 1) <= 2 * nside))
    for found, true in zip(analyse(synthesize(alm, nside), lmax), alm, strict=True):
        assert rms(np.abs(found - true)) < 1e-3 * rms(np.abs(true))


@quick
@given(st.integers(0, 2**32), st.sampled_from([10, 16, 20, 23]), st.floats(-5, 5))
def test_analysis_is_linear(seed, lmax, factor):
    first, second = np.random.default_rng(seed).normal(size=(2, 3, 768))
    combined = analyse(first, lmax) + factor * analyse(second, lmax)
    np.testing.assert_allclose(analyse(first + factor * second, lmax), combined, atol=2e-5)


def test_a_large_monopole_stays_in_the_monopole():
    maps = synthesize(draw_cmb(3, 0, gaussian_beam(60, 128)[:1]), 64)
    difference = analyse(maps + np.float32(1e5), 128) - analyse(maps, 128)
    assert difference[0, 0].real == pytest.approx(1e5 * np.sqrt(4 * np.pi))
    assert np.abs(difference[0, 1:]).max() < 1e-3


@quick
@given(st.integers(0, 2**32), st.integers(2, 70))
def test_gauss_grid_analysis_is_the_adjoint_and_the_inverse_of_synthesis(seed, lmax):
    rng, grid = np.random.default_rng(seed), gauss_grid(lmax)
    alm, values = white_alm(rng, lmax), rng.normal(size=grid.shape).astype(np.float32)
    synthesized = grid.synthesize(alm[None])[0]
    np.testing.assert_allclose(grid.analyse(synthesized, lmax), alm, atol=1e-5)
    analysed = grid.analyse(values, lmax)
    in_harmonics = sum(multipole_block(alm, ell) @ multipole_block(analysed, ell) for ell in range(lmax + 1))
    assert in_harmonics == pytest.approx((synthesized * values * grid.cell_area[:, None]).sum(), abs=1e-3)


def test_filtering_cuts_and_pads_like_healpy():
    alm, window = white_alm(np.random.default_rng(0), 20), np.linspace(1, 2, 31)
    for lmax in (9, 20, 30):
        expected = hp.almxfl(hp.resize_alm(alm, 20, 20, lmax, lmax), window[: lmax + 1])
        np.testing.assert_allclose(filtered(alm, window[: lmax + 1]), expected, atol=1e-6)


@pytest.mark.parametrize("nside", [16, 64, 512, 2048])
def test_pixel_windows_match_the_healpix_tables(data, nside):
    tables = np.array(hp.pixwin(nside, pol=True, lmax=3 * nside, datapath=data / "healpix"))
    np.testing.assert_allclose(pixel_window(nside, 3 * nside)[:2, 2:], tables[:, 2:], rtol=2e-4)


def test_gaussian_beams_match_healpy():
    beam = gaussian_beam(130, 300)
    np.testing.assert_allclose(beam[:, 2:], hp.gauss_beam(np.radians(130 / 60), 300, pol=True).T[:3, 2:])
    assert half_power_fwhm(beam[0]) == pytest.approx(130)


def test_fiducial_spectra_match_the_planck_best_fit(data):
    ell, tt, _, ee, bb, _ = np.loadtxt(next((data / "spectra").glob("*theory*")), skiprows=1)[28:2000].T
    ours = fiducial_spectra(2001)[:3, 30:] * ell * (ell + 1) / (2 * np.pi)
    np.testing.assert_allclose(ours[:2], [tt, ee], rtol=0.01)
    np.testing.assert_allclose(ours[2, :1000], bb[:1000], rtol=0.03)  # the table has a coarser lensing kernel


@quick
@given(st.sets(st.integers(0, 300), min_size=1, max_size=9), st.integers(2, 400))
def test_needlet_windows_lose_no_multipole(peaks, lmax):
    np.testing.assert_allclose((cosine_windows(sorted(peaks), lmax) ** 2).sum(axis=0), 1)


def test_needlet_windows_follow_appendix_b():
    window, ell = cosine_windows([0, 100, 200, 300, 400, 600], 600)[4], np.arange(601)
    np.testing.assert_allclose(window[301:400], np.cos((400 - ell[301:400]) / 100 * np.pi / 2))
    np.testing.assert_allclose(window[400:600], np.cos((ell[400:600] - 400) / 200 * np.pi / 2))
    assert not window[:301].any()


def test_reordering_and_averaging_match_healpy():
    values = np.random.default_rng(0).normal(size=3072)
    np.testing.assert_array_equal(nested_to_ring(values), hp.reorder(values, n2r=True))
    np.testing.assert_array_equal(ring_to_nested(values), hp.reorder(values, r2n=True))
    for nside in (4, 32):
        np.testing.assert_allclose(pixel_means(values, nside), hp.ud_grade(values, nside), atol=1e-6)


def test_resampling_equals_observing_at_the_lower_resolution():
    fine, coarse = gaussian_transfer(120, 64, 100), gaussian_transfer(640, 16, 47)
    found = resample(synthesize(draw_cmb(4, 0, fine), 64), ratio(coarse, fine[:, :48]), 16)
    np.testing.assert_allclose(found, synthesize(draw_cmb(4, 0, coarse), 16), atol=0.01)


def test_a_downgraded_mask_grows_by_the_beam():
    # A straight edge smoothed by σ reaches 0.9 at 1.28 σ; the pixel adds its own width.
    sigma = np.hypot(320 / 60 / 2.355, 1.83 / np.sqrt(12))
    kept = downgrade_mask(high_latitude(128), 32, 320).mean()
    assert kept == pytest.approx(1 - np.sin(np.radians(20 + 1.28 * sigma)), abs=0.015)


def test_holes_are_filled_smoothly_and_nothing_else_changes():
    true = 100 * np.array(hp.pix2vec(32, np.arange(12288)), np.float32)
    observed = np.random.default_rng(0).random(12288) > 0.02
    observed[hp.query_disc(32, [1, 0, 0], np.radians(6))] = False
    maps = np.where(observed, true, np.nan)
    assert not is_footprint(observed)
    Inpainter(observed).fill(maps)
    np.testing.assert_array_equal(maps[:, observed], true[:, observed])
    assert np.abs(maps - true).max() < 1.5
    assert is_footprint(high_latitude(32))


def test_a_fine_mask_is_apodized_as_if_every_pixel_were_searched(monkeypatch):
    mask = high_latitude(64) & (np.random.default_rng(0).random(12 * 64**2) > 0.001)
    expected = masks.apodized(mask, 200)
    monkeypatch.setattr(masks, "_SEARCH_NSIDE", 16)
    np.testing.assert_array_equal(masks.apodized(mask, 200), expected)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the threshold is glibc's")
def test_a_dask_worker_reuses_freed_memory_unless_its_user_chose_otherwise():
    def page_faults(threshold):
        script = """
import resource, numpy, cubesep.sphere.threads
before = resource.getrusage(0).ru_minflt
for _ in range(100):
    numpy.ones(1 << 20, "u1")
print(resource.getrusage(0).ru_minflt - before)
"""
        settings = os.environ | {"MALLOC_TRIM_THRESHOLD_": str(threshold)}
        return int(subprocess.check_output([sys.executable, "-c", script], env=settings))

    dasks = dask.config.get("distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_")
    assert 10 * page_faults(dasks) < page_faults(0)
