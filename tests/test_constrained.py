import healpy as hp
import numpy as np
import pytest

from cubesep.sphere.constrained import constrained_fill, constrained_realization, wiener_filter
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.windows import gaussian_beam
from cubesep.theory.spectra import fiducial_spectra
from tests.helpers import draw_cmb, rms

NSIDE, LMAX = 16, 24
HEIGHT = hp.pix2vec(NSIDE, np.arange(3072))[2]
KEPT = np.abs(HEIGHT) > 0.15


def modes(spectrum):
    """healpy's maps (mode, pixel) of each real degree of freedom, times its rms."""
    ell, m = hp.Alm.getlm(LMAX)
    columns = []
    for field, power in enumerate(spectrum, len(spectrum) - 1):
        for index in np.flatnonzero(ell >= 2):
            for phase in (1, 1j)[: 1 + (m[index] > 0)]:
                alm = np.zeros((3, ell.size), complex)
                alm[field, index] = phase * np.sqrt(power[ell[index]] / (1 + (m[index] > 0)))
                columns.append((hp.alm2map(alm, NSIDE)[1:] if field else hp.alm2map(alm[0], NSIDE)).ravel())
    return np.array(columns)


@pytest.mark.parametrize("rows", [slice(0, 1), slice(1, 3)])
def test_the_mean_and_the_scatter_are_those_of_a_dense_solve(rows):
    rng, beam = np.random.default_rng(1), gaussian_beam(400, LMAX)
    spectrum = (fiducial_spectra(LMAX)[:3] * beam**2)[rows]
    signal = synthesize(draw_cmb(1, 0, beam), NSIDE)[rows]
    sigma = 0.1 * rms(signal) * (1.5 + HEIGHT)
    maps, weight = signal + sigma * rng.normal(size=signal.shape), KEPT / sigma**2

    basis, weights = modes(spectrum), np.tile(weight, len(maps))
    covariance = np.linalg.inv(np.eye(len(basis)) + basis * weights @ basis.T)
    mean, variance = (
        (covariance @ (basis @ (weights * maps.ravel()))) @ basis,
        ((covariance @ basis) * basis).sum(axis=0),
    )

    solved = wiener_filter(maps, weight, spectrum, 1e-8)
    assert solved.residual <= 1e-8
    assert rms(synthesize(solved.alm, NSIDE).ravel() - mean) < 1e-5 * rms(mean)
    draws = np.array(
        [synthesize(constrained_realization(maps, weight, spectrum, rng, 1e-5).alm, NSIDE) for _ in range(40)]
    )
    pulls = ((draws.reshape(40, -1) - mean) / np.sqrt(variance)).reshape(draws.shape)
    assert rms(pulls[..., KEPT]) == pytest.approx(1, abs=0.03)
    assert rms(pulls[..., ~KEPT]) == pytest.approx(1, abs=0.05)


def test_a_fill_keeps_the_rest_and_continues_it():
    beam = gaussian_beam(180, 128)[:1]
    sky, kept = synthesize(draw_cmb(2, 0, beam), 64), np.abs(hp.pix2vec(64, np.arange(49152))[2]) > 0.1
    spectrum = fiducial_spectra(128)[:1] * beam**2
    filled, residual = constrained_fill(np.where(kept, sky, 1e6), kept, spectrum, np.random.default_rng(2))
    assert residual <= 1e-4
    assert np.array_equal(filled[:, kept], sky[:, kept])
    power, true = (hp.anafast(maps[0], lmax=128)[2:122].reshape(4, -1) for maps in (filled, sky))
    assert np.allclose((power / true).mean(axis=1), 1, atol=0.06)
