"""The reconstructed potential and the B-mode template: against direct sums, CAMB, and lensed skies."""

from itertools import product

import numpy as np
import pytest

import cubesep
from benchmarks.lensing import cut_sky
from cubesep.errors import InputError
from cubesep.sky.cmb import draw_gaussian, draw_unlensed
from cubesep.sphere.alm import filtered, inner_product, white_alm
from cubesep.sphere.deflection import by_potential, by_source, lensing_change
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.lensing import lensed
from cubesep.sphere.windows import gaussian_transfer, ratio
from cubesep.stats.lensing.estimators import Window, lensing_bb, potential_response
from tests.helpers import as_cubes, is_near, null_skies, rms
from tests.wigner import lensing_coupling

COSMOLOGY = cubesep.Cosmology()
pytestmark = pytest.mark.usefixtures("synchronous")


def test_the_first_order_change_is_that_of_a_deflected_sky():
    alm = draw_unlensed(1, 0, COSMOLOGY, 100)
    deflected = (lensed(alm[:3], alm[3] / 2, 100) - lensed(alm[:3], -alm[3] / 2, 100)).view(np.float32)
    first_order = np.concatenate([lensing_change(alm[3:], alm[rows]) for rows in (slice(1), slice(1, 3))])
    for found, expected in zip(first_order.view(np.float32), deflected, strict=True):
        assert rms(found - expected) < 0.01 * rms(expected)


@pytest.mark.parametrize("rows", [1, 2])
def test_the_three_derivatives_are_of_one_integral(rows):
    rng = np.random.default_rng(rows)
    white = filtered(np.array([white_alm(rng, 21) for _ in range(1 + 2 * rows)]), np.arange(22) >= 2)
    phi, source, observed = np.split(white, [1, 1 + rows])
    integral = inner_product(observed, lensing_change(phi, source)).sum()
    assert inner_product(phi, by_potential(observed, source)).sum() == pytest.approx(integral, rel=1e-4)
    assert inner_product(source, by_source(phi, observed)).sum() == pytest.approx(integral, rel=1e-4)


def test_the_response_and_the_template_power_are_the_direct_sums():
    ells = range(2, 13)
    signal, other = np.random.default_rng(0).random((2, 13)) * (np.arange(13) >= 2)
    response, power = np.zeros((2, 13))
    for ell, a, b in product(ells, repeat=3):
        f = lensing_coupling(a, ell, b, 0) * signal[b] + lensing_coupling(b, ell, a, 0) * signal[a]
        response[ell] += f**2 * other[a] * other[b] / 2 / (2 * ell + 1)
        power[ell] += (ell + a + b) % 2 * lensing_coupling(ell, a, b, 2) ** 2 * other[a] * signal[b] / (2 * ell + 1)
    np.testing.assert_allclose(potential_response(signal, other)[2:], response[2:], rtol=1e-9)
    np.testing.assert_allclose(lensing_bb(signal, other)[2:], power[2:], rtol=1e-9)


def test_a_perfect_template_has_cambs_lensing_power():
    spectra = COSMOLOGY.spectra(3000)
    found = lensing_bb(spectra.unlensed[1], spectra.potential[0])
    np.testing.assert_allclose(found[10:1000], spectra.lensed[2, 10:1000], rtol=0.01)


def test_sources_are_not_apodized_but_the_galaxy_is():
    cut, with_holes = (Window(np.array([cut_sky(128, 0.7, holes, 20)] * 2), 100, 3) for holes in (0, 200))
    assert cut.f_sky == pytest.approx(0.7 - 5 / 8 * np.radians(3) * np.sqrt(1 - 0.3**2), abs=0.01)
    assert 0.95 < with_holes.f_sky / cut.f_sky < 1


@pytest.mark.parametrize("analysis", [cubesep.LensingB(), cubesep.FNL(fields="TE")])
def test_masks_with_no_sky_in_common_are_refused(analysis):
    skies, north = np.add(*null_skies(1, 4)), np.arange(3072) < 1536
    with pytest.raises(InputError, match="leave no sky"):
        analysis.run(*as_cubes(skies[0], skies[1:]), mask={"T": north, "P": ~north}).compute()


def deep_skies(nside, count, kind):
    """Skies that end at the analysis's band limit, so that all of their B modes come from multipoles that it sees."""
    lmax, rng = 2 * nside, np.random.default_rng(2)
    transfer, cmb, potentials = gaussian_transfer(3000 / nside, nside, lmax), [], []
    for n in range(count):
        alm = draw_unlensed(2, n, COSMOLOGY, lmax + 200)
        sky = lensed(alm[:3], alm[3], lmax) if kind == "lensed" else draw_gaussian(2, n, COSMOLOGY, lmax, 3)
        cmb.append(synthesize(filtered(sky, transfer), nside))
        potentials.append(filtered(alm[3], np.ones(lmax + 1)))
    noise = rng.standard_normal((count, 3, 12 * nside**2), np.float32) * np.linspace(0.1, 0.2, 12 * nside**2, dtype="f")
    sky = cubesep.cmb_from_arrays(cmb[0] + noise[0], 3000 / nside, mask=cut_sky(nside, 0.8, 30, 3000 / nside))
    return [sky, *(cubesep.cmb_ensemble_from_arrays(np.array(one[1:]), sky) for one in (cmb, noise))], potentials[0]


def potential_response_of(result, potential, cubes):
    """The regression of the estimate on the true potential, where the mask keeps the sky; and its error."""
    # The potential is too red to be masked, so it is whitened by its noise first.
    whitening = ratio(result["multipole"].values >= 2, np.sqrt(result["potential_noise"].values))
    true, found = (
        synthesize(filtered(one, whitening)[None], cubes[0].attrs["nside"])[0]
        for one in (potential, result["potential"].values)
    )
    kept = true * cubes[0]["mask"].values[0]
    return kept @ found / (kept @ true), (4 * np.pi * np.mean(kept * true)) ** -0.5


def test_a_lensed_sky_gives_unit_response_and_amplitude_and_gaussian_ones_none():
    (sky, *_), potential = deep_skies(256, 2, "lensed")
    cubes = [sky, *deep_skies(256, 7, "gaussian")[0][1:]]
    result = cubesep.LensingB().run(*cubes).compute()
    response, error = potential_response_of(result, potential, cubes)
    assert abs(response - 1) < 3 * error < 0.5
    assert abs(result["amplitude"] - 1) < 3 * result["fisher_sigma"] < 0.7 and result["pte"] > 0.01
    assert abs(result["ensemble"].mean()) < 3 * result["fisher_sigma"] / np.sqrt(6)
    assert cubesep.plot_lensing_b(result).axes[0].containers[0].lines[0].get_ydata().size == 8


@pytest.mark.validation
@pytest.mark.parametrize(("kind", "expected"), [("lensed", 1), ("gaussian", 0)])
def test_the_ensembles_mean_amplitude_and_scatter(kind, expected):
    cubes, potential = deep_skies(256, 41, kind)
    result = cubesep.LensingB().run(*cubes).compute()
    response, error = potential_response_of(result, potential, cubes)
    print(f"response {response:.3f} ± {error:.3f}; σ {result['sigma']:.3f}, Fisher {result['fisher_sigma']:.3f}")
    assert abs(response - expected) < 3 * error and is_near(result["ensemble"].values, expected)
    assert is_near((result["ensemble_cl"] / result["cl_model"]).values, expected)
    assert 0.7 < result["sigma"] / result["fisher_sigma"] < 1.4
    assert (result["pte"] > 0.01) == (kind == "lensed")
