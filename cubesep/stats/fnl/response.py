"""How a mask and its filling change the response of each statistic, measured on skies with that bispectrum.

White noise w plus a third of the statistic's gradient g(w) has the bispectrum (Smith and Zaldarriaga 2011). If F masks
and fills a sky, the response is then the mean of g(F w) · F g(w) / 3.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import hadamard

from cubesep.sphere.alm import filtered, inner_product, white_alm
from cubesep.sphere.healpix import nside_of, synthesize
from cubesep.sphere.resample import pixel_means
from cubesep.stats.filtering import Filler
from cubesep.stats.fnl.ksw import KSW

PROBES = 8
_CONTROL_NSIDE = 256
_SQUEEZED, _LONGEST = 6, 20


class Response(NamedTuple):
    """Each bispectrum's response over the sky fraction's, with its error; and the f_NL that ISW-lensing mimics."""

    factor: np.ndarray
    sigma: np.ndarray
    lensing_bias: np.ndarray


def probe(estimator: tuple[Filler, KSW], number: int) -> np.ndarray:
    """One sky's responses (statistic, bispectrum): through the mask, and in the same area with no edges.

    The second has a known mean, and shares the first's chance of where the largest modes fall.
    """
    filler, ksw = estimator
    if filler.kept.all():
        return np.array([np.diag(ksw.response)] * 2)

    def masked(whitened: np.ndarray) -> np.ndarray:
        return ksw.whitened(filler.refilled(ksw.coloured(whitened)))

    # A squeezed triangle's long side is two times in three a mode of w, and else one of g. The few longest modes would
    # make most of the scatter, so they are always taken from w, where they can be chosen.
    long = min(ksw.lmax // _SQUEEZED, _LONGEST)
    is_short = np.arange(ksw.lmax + 1) > long
    white = filtered(_white(len(ksw.whitening), ksw.lmax, long, number), np.where(is_short, 1, np.sqrt(3 / 2)))
    planted, seen = filtered(ksw.gradient(white), is_short), ksw.gradient(masked(white))
    through = np.transpose([inner_product(seen, masked(one)).sum(axis=1) for one in planted])
    nside = min(nside_of(filler.kept.size), _CONTROL_NSIDE)
    maps, area = synthesize(planted[:, :, None], nside)[:, :, 0], pixel_means(filler.kept, nside).astype(float)
    return np.array([through, np.einsum("sfc,tfc->st", maps * area, maps) * 4 * np.pi / area.size]) / 3


def _white(fields: int, lmax: int, long: int, number: int) -> np.ndarray:
    """Harmonics of unit power. Up to ℓ = `long` they are signs, which are orthogonal over the probes."""
    rng, shared = np.random.default_rng([1, number]), np.random.default_rng(0)
    alm = np.array([white_alm(rng, lmax) for _ in range(fields)])
    row = itertools.cycle(hadamard(PROBES)[number])
    for ell in range(2, long + 1):
        for field, m in np.ndindex(fields, ell + 1):
            signs = [next(row) * shared.choice([-1, 1]) for _ in range(2 if m else 1)]
            alm[field, m * (2 * lmax + 1 - m) // 2 + ell] = complex(*signs) / np.sqrt(len(signs))
    return alm


def measured_response(ksw: KSW, probes: Sequence[np.ndarray]) -> Response:
    through, plain = np.swapaxes(probes, 0, 1)
    own, scale = np.einsum("nss->ns", through), np.diag(plain.mean(axis=0))
    factor = own.mean(axis=0) / scale
    scatter = (own - factor * np.einsum("nss->ns", plain)).std(axis=0, ddof=1) / scale
    bias = (ksw.lensing_bias + ((through - plain).mean(axis=0)[:, -1] / scale)[:-1]) / factor[:-1]
    return Response(factor, scatter / np.sqrt(len(probes)), bias)
