"""Transfer functions in ℓ. Each comes as three rows: T, E and B."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import ducc0
import numpy as np

_SERIES_TERMS = 40
_FINEST_NSIDE = 1 << 29


def sigma_radians(fwhm_arcmin: float) -> float:
    return math.radians(fwhm_arcmin / 60) / math.sqrt(8 * math.log(2))


def gaussian_beam(fwhm_arcmin: float, lmax: int) -> np.ndarray:
    """exp(−[ℓ(ℓ+1) − s²] σ²/2) for spin s = 0, 2, 2."""
    ell = np.arange(lmax + 1.0)
    exponent = np.maximum(ell * (ell + 1) - np.array([[0], [4], [4]]), 0)
    return np.exp(-0.5 * exponent * sigma_radians(fwhm_arcmin) ** 2)


def high_pass(ells: Sequence[int], lmax: int) -> np.ndarray:
    """Eq. 2 on E and B, rising between two multipoles; all ones if there are none."""
    window = np.ones((3, lmax + 1))
    if len(ells):
        window[1:] = cosine_rise(ells[0], ells[1], lmax)
    return window


def cosine_rise(start: float, end: float, lmax: int) -> np.ndarray:
    return np.sin(np.pi / 2 * np.clip((np.arange(lmax + 1) - start) / (end - start), 0, 1)) ** 2


def half_power_fwhm(beam: np.ndarray) -> float:
    """The width in arcminutes of the Gaussian that matches one row of a beam where it has fallen by half."""
    relative = beam[2:] / beam[2]
    step = int(np.argmin(np.abs(relative - 0.5)))
    ell = step + 2
    if step == 0 or not 0 < relative[step] < 1:
        return 0.0
    return math.sqrt(-2 * math.log(relative[step]) / (ell * (ell + 1) - 6)) / sigma_radians(1)


def cut_or_padded(window: np.ndarray, lmax: int) -> np.ndarray:
    """The window up to `lmax`, zero where it was not given."""
    out = np.zeros((*window.shape[:-1], lmax + 1))
    out[..., : window.shape[-1]] = window[..., : lmax + 1]
    return out


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """numerator / denominator, and zero where the denominator is not positive."""
    numerator, denominator = np.broadcast_arrays(numerator, denominator)
    return np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=denominator > 0)


def reciprocal(values: np.ndarray) -> np.ndarray:
    """Zero where there is none."""
    return ratio(np.ones(1), values)


def last_above(window: np.ndarray, floor: np.ndarray | float) -> int:
    """The multipole before the first at which any row of a window falls below `floor`."""
    below = np.flatnonzero(np.atleast_2d(window - floor).min(axis=0)[2:] < 0)
    return int(below[0]) + 1 if below.size else window.shape[-1] - 1


def gaussian_transfer(fwhm_arcmin: float, nside: int, lmax: int) -> np.ndarray:
    """What a map of that resolution carries: its beam and its pixel window."""
    return gaussian_beam(fwhm_arcmin, lmax) * pixel_window(nside, lmax)


def pixel_window(nside: int, lmax: int) -> np.ndarray:
    """The HEALPix pixel window, computed offline; zero beyond 4 Nside.

    Its square is the mean of the Wigner function d^ℓ_ss(γ) over pairs of points in one pixel.
    """
    return cut_or_padded(_pixel_window(nside), lmax)


@cache
def _pixel_window(nside: int) -> np.ndarray:
    haversine, weight = _pairs_in_pixels(nside)
    ell = np.arange(4 * nside + 1.0)
    rows = []
    for spin in (0, 2):
        # d^ℓ_ss = (1 − x)^s 2F1(s − ℓ, ℓ + s + 1; 1; x), with x = sin²(γ/2), summed term by term.
        moment = weight * (1 - haversine) ** spin
        coefficient, total = np.ones_like(ell), np.zeros_like(ell)
        for k in range(_SERIES_TERMS):
            total += coefficient * moment.sum()
            coefficient = coefficient * (spin - ell + k) * (ell + spin + 1 + k) / ((k + 1) * nside) ** 2
            moment = moment * haversine * nside**2
        rows.append(np.sqrt(np.where(ell >= spin, np.maximum(total, 0), 1)))
    return np.array(rows)[[0, 1, 1]]


def _pairs_in_pixels(nside: int, nodes: int = 5) -> tuple[np.ndarray, np.ndarray]:
    """sin²(γ/2) and quadrature weight of pairs of Gauss points, in pixels of a polar and an equatorial face."""
    position, node_weight = np.polynomial.legendre.leggauss(nodes)
    node_weight = np.outer(node_weight, node_weight).ravel() / 4
    pixels = np.arange(nside) if nside <= 24 else (np.arange(24) + 0.5) * nside / 24 - 0.5
    along = ((pixels[:, None] + (position + 1) / 2) * (_FINEST_NSIDE / nside)).astype(np.int64)
    face, x, y = np.broadcast_arrays(
        np.array([0, 4])[:, None, None, None, None], along[:, None, :, None], along[None, :, None, :]
    )
    finest = ducc0.healpix.Healpix_Base(_FINEST_NSIDE, "NEST")
    points = finest.pix2vec(finest.xyf2pix(np.stack([x, y, face], axis=-1))).reshape(2, -1, nodes**2, 3)
    first, second = np.triu_indices(nodes**2)
    haversine = ((points[:, :, first] - points[:, :, second]) ** 2).sum(axis=-1) / 4
    pair_weight = node_weight[first] * node_weight[second] * np.where(first == second, 1, 2)
    face_share = np.array([2 / 3, 1 / 3])[:, None, None]
    return haversine.ravel(), np.broadcast_to(face_share * pair_weight / pixels.size**2, haversine.shape).ravel()
