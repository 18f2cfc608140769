"""Finding point sources with the second Mexican hat wavelet (Appendix C.1)."""

from __future__ import annotations

import math
from typing import NamedTuple

import ducc0
import numpy as np
from scipy.spatial import KDTree
from scipy.special import j0

from cubesep.sphere.alm import filtered, lmax_of
from cubesep.sphere.gauss_grid import GaussGrid
from cubesep.sphere.healpix import nside_of, ring_base, ring_to_nested, synthesize
from cubesep.sphere.points import displaced, pixel_values, values_at
from cubesep.sphere.resample import mostly_inside
from cubesep.sphere.windows import cosine_rise

_SCALES = 2 ** np.arange(-1.5, 1.1, 0.5)  # the wavelet's width over the beam's
_SAMPLED_RINGS = 12
_SIGMA_PER_MEDIAN = {1: 1.4826, 2: 0.8493}  # of |I|, and of P
_LOST_BETWEEN_PIXELS = 0.7
_CHANCE_IN_ANNULUS = 1.2
_BACKGROUND_SCALE = 2.0
_CIRRUS_TAIL = 1.3


class Detections(NamedTuple):
    angles: np.ndarray  # (source, [θ, φ])
    integrals: np.ndarray  # (stokes, source): I, or Q and U, in µK sr
    significance: np.ndarray  # the peak over the local rms of the filtered map


def effective_sigma(transfer: np.ndarray) -> float:
    """The width in radians of the Gaussian that gives a point source the same peak."""
    return math.sqrt(2 / ((2 * np.arange(transfer.size) + 1) @ transfer))


def hole_radii(significance: np.ndarray, transfer: np.ndarray) -> np.ndarray:
    """Where a source's profile sinks under the noise: a beam's FWHM at 5σ, and more for brighter ones."""
    return effective_sigma(transfer) * np.sqrt(2 * np.log(3 * np.maximum(significance, 5)))


def mexican_hat(scale: float, transfer: np.ndarray) -> np.ndarray:
    """The window of a wavelet `scale` radians wide, scaled so that a filtered source peaks at its integral."""
    ell = np.arange(transfer.size)
    x = ell * (ell + 1) / 2 * scale**2
    taper = 1 - cosine_rise(0.75 * ell.size, ell.size, ell.size - 1)  # a sharp end would ring
    window = x**2 * np.exp(-x) * taper * (ell >= 2)
    return window / ((window * transfer) @ (2 * ell + 1) / (4 * np.pi))


def best_wavelet(alm: np.ndarray, transfer: np.ndarray, inside: np.ndarray | None = None) -> np.ndarray:
    """The window at the scale where a source stands highest over the typical sky."""
    transfer = transfer[: lmax_of(alm.shape[1]) + 1]
    windows = [mexican_hat(scale, transfer) for scale in _SCALES * effective_sigma(transfer)]
    theta = np.arccos(np.linspace(0.95, -0.95, _SAMPLED_RINGS))
    if inside is not None:
        theta = ring_base(nside_of(inside.size)).pix2ang(
            np.quantile(np.flatnonzero(inside), (1 - np.cos(theta)) / 2, method="nearest")
        )[:, 0]
    rings = GaussGrid(theta, theta, ducc0.fft.good_size(2 * transfer.size, True))
    seen = np.ones(rings.shape, bool) if inside is None else rings.sample(inside)
    return min(windows, key=lambda window: np.median(_length(rings.synthesize(filtered(alm, window)))[seen]))


def find_sources(
    alm: np.ndarray, transfer: np.ndarray, threshold: float, inside: np.ndarray | None = None
) -> Detections:
    """Peaks of the filtered I, from T (1, lm), or of P, from E and B; the most significant first."""
    window = best_wavelet(alm, transfer, inside)
    nside, transfer = _nside_for(window.size), transfer[: window.size]
    maps, base = synthesize(filtered(alm, window), nside), ring_base(nside)
    height = height_of(maps)
    seen = mostly_inside(inside, nside)
    patch_rms = _patch_rms(np.abs(height), len(maps), seen)
    # P's tail is heavier: this keeps the rate of chance peaks.
    threshold = math.sqrt(threshold**2 + (len(maps) - 1) * 2 * math.log(2.5 * threshold))

    pixels = np.flatnonzero(seen & (height > _LOST_BETWEEN_PIXELS * threshold * patch_rms.min()))
    pixels = pixels[height[pixels] > _LOST_BETWEEN_PIXELS * threshold * pixel_values(patch_rms, base.pix2ang(pixels))]
    neighbours = base.neighbors(pixels)
    pixels = pixels[((height[neighbours] < height[pixels, None]) | (neighbours < 0)).all(axis=1)]
    if not pixels.size:
        return Detections(np.empty((0, 2)), np.empty((len(maps), 0)), np.empty(0))
    response = (2 * np.arange(window.size) + 1) * window * transfer / (4 * np.pi)
    width = math.sqrt(2 / (response @ np.arange(window.size) ** 2))  # of the filtered source's core
    angles, integrals = _centred(filtered(alm, window), base.pix2ang(pixels), width)

    # Cirrus is clumpy: the rms at a peak can be well above its patch's. That shows around it, and in the brightness.
    turn = np.exp(2j * np.pi * np.arange(48) / 48) * width * np.tile([6, 8, 10], 16)
    around = pixel_values(height, displaced(angles[:, None], np.stack([turn.real, turn.imag], axis=-1)))
    annulus_rms = np.sqrt((around**2).mean(axis=1) / len(maps))
    cirrus_rms = _rms_at_like_brightness(alm, transfer, height, seen, _BACKGROUND_SCALE * width, angles, integrals)
    rms = np.maximum.reduce([pixel_values(patch_rms, angles), cirrus_rms, annulus_rms / _CHANCE_IN_ANNULUS])
    peak = _length(integrals)
    significance = peak / rms
    real = (significance >= threshold) & ~_is_sidelobe(angles, peak, response, width)
    order = np.flatnonzero(real)[np.argsort(-significance[real])]
    return Detections(angles[order], integrals[:, order], significance[order])


def measure_sources(
    alm: np.ndarray, transfer: np.ndarray, angles: np.ndarray, inside: np.ndarray | None = None
) -> Detections:
    """The fluxes at known places."""
    if not len(angles):
        return Detections(angles, np.empty((len(alm), 0)), np.empty(0))
    alm = filtered(alm, best_wavelet(alm, transfer, inside))
    nside = _nside_for(lmax_of(alm.shape[1]) + 1)
    rms = _patch_rms(_length(synthesize(alm, nside)), len(alm), mostly_inside(inside, nside))
    integrals = values_at(alm, angles)
    return Detections(angles, integrals, _length(integrals) / pixel_values(rms, angles))


def _nside_for(multipoles: int) -> int:
    return max(2, 1 << (2 * multipoles // 5 - 1).bit_length())


def _rms_at_like_brightness(
    alm: np.ndarray,
    transfer: np.ndarray,
    height: np.ndarray,
    seen: np.ndarray,
    scale: float,
    angles: np.ndarray,
    integrals: np.ndarray,
) -> np.ndarray:
    """The rms of the filtered map wherever the smoothed sky is as bright as it is under each source."""
    ell = np.arange(min(transfer.size, int(4 / scale) + 3))
    smoothing = np.exp(-ell * (ell + 1) / 2 * scale**2)
    smooth, base = synthesize(filtered(alm, smoothing), _nside_for(ell.size)), ring_base(nside_of(height.size))
    sample = np.arange(0, height.size, 1 + np.count_nonzero(seen) // 200_000 * 2)
    sample = sample[seen[sample]]
    own = integrals * ((2 * ell + 1) * smoothing @ transfer[: ell.size] / (4 * np.pi))
    everywhere = height_of(pixel_values(smooth, base.pix2ang(sample)))
    under = height_of(pixel_values(smooth, angles) - own)
    order = np.argsort(everywhere)
    groups = np.array_split(order, max(1, min(100, order.size // 1000)))
    rms = [_SIGMA_PER_MEDIAN[len(alm)] * np.median(np.abs(height[sample[group]])) for group in groups]
    local = np.interp(under, [everywhere[group[group.size // 2]] for group in groups], rms)
    # The part that grows with brightness is cirrus, whose peaks are far higher than a Gaussian field's.
    floor = np.quantile(rms, 0.05)
    return np.sqrt(floor**2 + _CIRRUS_TAIL**2 * np.maximum(local**2 - floor**2, 0))


def height_of(values: np.ndarray) -> np.ndarray:
    """I with its sign, or P, from (stokes, ...)."""
    return values[0] if len(values) == 1 else np.hypot(*values)


def _length(values: np.ndarray) -> np.ndarray:
    return np.abs(values[0]) if len(values) == 1 else np.hypot(*values)


def _patch_rms(height: np.ndarray, stokes: int, seen: np.ndarray) -> np.ndarray:
    """A robust rms (cell) in patches of 256 pixels or more, steadied by their neighbours'."""
    patches = ring_base(min(16, max(1, nside_of(height.size) // 16)))
    if not seen.all():  # the sky that is not there counts as typical
        height = np.where(seen, height, np.resize(height[seen], height.size))
    pixels = ring_to_nested(height).reshape(patches.npix(), -1)
    pixels = pixels[patches.ring2nest(np.arange(patches.npix())), :: 1 + pixels.shape[1] // 2048 * 2]
    own = _SIGMA_PER_MEDIAN[stokes] * np.median(pixels, axis=1)
    pooled = np.median(own[patches.neighbors(np.arange(patches.npix()))], axis=1)
    # Float32's rounding is no background to stand out from.
    return np.maximum(np.maximum((own + 2 * pooled) / 3, 0.85 * own), 1e-6 * height.max() + 1e-30)


def _centred(alm: np.ndarray, angles: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """The places and values of the maxima near some pixels, from the nearest of a grid of points and a Gaussian."""
    step, rows = 0.4 * width, np.arange(len(angles))
    grid = np.moveaxis(np.mgrid[-4:5, -4:5], 0, -1).reshape(-1, 2)
    values = values_at(alm, displaced(angles[:, None], step * grid))
    log = np.log(np.maximum(height_of(values), 1e-37))
    best = np.where(np.abs(grid).max(axis=1) < 4, log, -np.inf).argmax(axis=1)
    before, after = (np.stack([log[rows, best + sign * 9], log[rows, best + sign]], axis=1) for sign in (-1, 1))
    slope, curvature = (after - before) / 2, 2 * log[rows, best, None] - before - after
    shift = np.clip(slope / np.maximum(curvature, 1e-3), -0.6, 0.6)
    rise = np.exp(np.minimum((slope * shift).sum(axis=1) / 2, 0.1))
    return displaced(angles, step * (grid[best] + shift)), values[:, rows, best] * rise


def _is_sidelobe(angles: np.ndarray, peak: np.ndarray, response: np.ndarray, width: float) -> np.ndarray:
    """Whether the rings of a brighter peak could make half of this one."""
    distances = width * np.arange(0, 40, 0.5)
    profile = np.abs(j0(distances[:, None] * (np.arange(response.size) + 0.5)) @ response)
    envelope = np.maximum.accumulate(profile[::-1])[::-1]
    vectors = ducc0.healpix.ang2vec(angles)
    pairs = KDTree(vectors).query_pairs(distances[-1], output_type="ndarray")
    faint, bright = np.take_along_axis(pairs, peak[pairs].argsort(axis=1), axis=1).T
    reach = np.interp(np.linalg.norm(vectors[faint] - vectors[bright], axis=1) - width, distances, envelope)
    return np.isin(np.arange(len(peak)), faint[2 * reach * peak[bright] > peak[faint]])
