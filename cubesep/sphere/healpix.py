"""Transforms between HEALPix RING maps (I, or I, Q, U) and harmonics (T, or T, E, B)."""

from __future__ import annotations

import math
from functools import cache
from importlib.metadata import distribution
from typing import Any

import ducc0
import numpy as np

from cubesep.errors import InputError
from cubesep.options import check_nside
from cubesep.sphere.alm import alm_size, lmax_of
from cubesep.sphere.threads import share_of_cores

# Only the rings nearest a pole have too few pixels for the m that reach them.
_POLAR_RINGS = 8
_POLAR_MMAX = 32
_WEIGHTED_RINGS = 32


def npix_of(nside: int) -> int:
    return 12 * nside * nside


def nside_of(npix: int) -> int:
    return math.isqrt(npix // 12)


def checked_nside(npix: int, source: str) -> int:
    """The Nside of a whole-sky map of `npix` pixels from outside."""
    if npix != npix_of(nside_of(npix)):
        raise InputError(f"{source}: {npix} pixels are not a whole HEALPix sky, which has 12 Nside²")
    try:
        return check_nside(nside_of(npix))
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None


def pixel_arcmin(nside: int) -> float:
    """The square root of a pixel's area."""
    return math.degrees(math.sqrt(4 * math.pi / npix_of(nside))) * 60


@cache
def ring_base(nside: int) -> Any:
    return ducc0.healpix.Healpix_Base(nside, "RING")


@cache
def rings(nside: int) -> dict[str, np.ndarray]:
    """Colatitude, length, first azimuth and first pixel of each ring, as ducc0 takes them."""
    return dict(ring_base(nside).sht_info())


@cache
def _ring_weights(nside: int) -> np.ndarray:
    from astropy.io import fits

    # Located without importing healpy, which takes a second.
    table = distribution("healpy").locate_file(f"healpy/data/weight_ring_n{nside:05d}.fits")
    north = 1 + fits.getdata(str(table)).field(0).ravel()
    return np.concatenate([north, north[-2::-1]]) * 4 * np.pi / npix_of(nside)


def spin_parts(count: int) -> list[tuple[int, slice]]:
    """Which rows are a scalar, and which a spin-2 pair, among I; Q, U; or I, Q, U."""
    return {1: [(0, slice(0, 1))], 2: [(2, slice(0, 2))], 3: [(0, slice(0, 1)), (2, slice(1, 3))]}[count]


def synthesize(alm: np.ndarray, nside: int) -> np.ndarray:
    """Maps (..., stokes, cell) from harmonics (..., field, lm)."""
    alm = np.asarray(alm, np.complex64)
    lmax = lmax_of(alm.shape[-1])
    maps = np.empty((*alm.shape[:-1], npix_of(nside)), np.float32)
    with share_of_cores(max(lmax, nside)) as threads:
        for index in np.ndindex(alm.shape[:-2]):
            for spin, rows in spin_parts(alm.shape[-2]):
                ducc0.sht.synthesis(
                    alm=alm[index][rows], map=maps[index][rows], lmax=lmax, spin=spin, nthreads=threads, **rings(nside)
                )
    return maps


def analyse(maps: np.ndarray, lmax: int) -> np.ndarray:
    """Harmonics (..., field, lm) from maps (..., stokes, cell).

    A fixed linear operator. For a CMB sky with ℓ ≤ 2 Nside, each of T, E and B is within 1e-3 of its own rms.
    """
    maps, lmax = np.asarray(maps, np.float32), int(lmax)
    alm = np.empty((*maps.shape[:-1], alm_size(lmax)), np.complex64)
    nside = nside_of(maps.shape[-1])
    with share_of_cores(max(lmax, nside)) as threads:
        for index in np.ndindex(maps.shape[:-2]):
            for spin, rows in spin_parts(maps.shape[-2]):
                alm[index][rows] = _analyse_spin(maps[index][rows], nside, lmax=lmax, spin=spin, nthreads=threads)
    return alm


def occupied_rings(weights: np.ndarray) -> np.ndarray:
    """Which rings hold a pixel that is not zero."""
    return np.logical_or.reduceat(weights != 0, rings(nside_of(weights.size))["ringstart"].astype(np.int64))


def analyse_masked(maps: np.ndarray, lmax: int, spin: int, occupied: np.ndarray, *, refine: bool = True) -> np.ndarray:
    """Least-squares harmonics of a float32 field (1 or 2, cell) of any spin, which is zero off the `occupied` rings.

    Unlike `analyse`, it weighs all pixels alike in what lies beyond `lmax`, of which a masked map has much.
    """
    nside = nside_of(maps.shape[-1])
    whole, weights = rings(nside), _ring_weights(nside)

    def only(chosen: np.ndarray) -> dict[str, np.ndarray]:
        return {name: values[chosen] for name, values in whole.items()}

    with share_of_cores(max(lmax, nside)) as threads:
        transform = {"lmax": lmax, "spin": spin, "nthreads": threads}
        alm = ducc0.sht.adjoint_synthesis(map=maps, ringfactor=weights[occupied], **transform, **only(occupied))
        _remove_polar_aliasing(alm, nside, lmax, spin)
        steps = refinements(nside, lmax, 2) if refine else 0  # a scalar that is not band-limited is as hard as spin 2
        for _ in range(steps):
            residual = maps - ducc0.sht.synthesis(alm=alm, **transform, **whole)
            alm += ducc0.sht.adjoint_synthesis(map=residual, **transform, **whole) * np.float32(
                4 * np.pi / npix_of(nside)
            )
        if not steps:
            # The same step, where alone it matters: the ring weights depart from the pixels' area near the poles.
            polar = np.r_[: (count := min(_WEIGHTED_RINGS, nside)), -count:0]
            pixels = int(whole["ringstart"][count])
            caps = only(polar) | {"ringstart": np.cumsum(whole["nphi"][polar]) - whole["nphi"][polar]}
            caps |= {**transform, "mmax": min(lmax, _POLAR_MMAX + 2 * count * lmax // (2 * nside))}
            residual = np.hstack([maps[:, :pixels], maps[:, -pixels:]]) - ducc0.sht.synthesis(alm=alm, **caps)
            step = ducc0.sht.adjoint_synthesis(
                map=residual, ringfactor=4 * np.pi / npix_of(nside) - weights[polar], **caps
            )
            _remove_polar_aliasing(step := np.pad(step, ((0, 0), (0, alm.shape[1] - step.shape[1]))), nside, lmax, spin)
            alm += step
    return alm


def synthesize_gradient(alm: np.ndarray, nside: int, spin: int) -> np.ndarray:
    """The field (2, cell) of that spin whose gradient harmonics are `alm` (lm), and which has no curl."""
    lmax = lmax_of(alm.size)
    with share_of_cores(max(lmax, nside)) as threads:
        return ducc0.sht.synthesis(
            alm=alm[None], lmax=lmax, spin=spin, mode="GRAD_ONLY", nthreads=threads, **rings(nside)
        )


def refinements(nside: int, lmax: int, spin: int) -> int:
    """How many Jacobi steps follow the first pass. The ring weights are exact while ℓ + ℓ' < 3.5 Nside."""
    if lmax <= 1.7 * nside - 3:
        return 0
    if lmax <= 2 * nside:
        return 0 if nside >= (512 if spin else 64) else 1
    if lmax <= 2.5 * nside:
        return 2 if spin and nside < 128 else 1
    return 3


def _analyse_spin(maps: np.ndarray, nside: int, **transform: int) -> np.ndarray:
    def quadrature(values: np.ndarray) -> np.ndarray:
        alm = ducc0.sht.adjoint_synthesis(map=values, ringfactor=_ring_weights(nside), **transform, **rings(nside))
        _remove_polar_aliasing(alm, nside, transform["lmax"], transform["spin"])
        return alm

    # A monopole far above the signal, such as 2.7 K, would leak through the quadrature's small errors.
    offset = 0.0 if transform["spin"] else float(maps[0, :: max(1, nside // 4)].mean(dtype=np.float64))
    if offset:
        maps = maps - np.float32(offset)
    alm = quadrature(maps)
    for _ in range(refinements(nside, transform["lmax"], transform["spin"])):
        residual = ducc0.sht.synthesis(alm=alm, **transform, **rings(nside))
        alm += quadrature(np.subtract(maps, residual, out=residual))
    alm[0, 0] += offset * math.sqrt(4 * math.pi)
    return alm


def _remove_polar_aliasing(alm: np.ndarray, nside: int, lmax: int, spin: int) -> None:
    """Subtract what the short polar rings fold from one m onto another: most of one pass's E-to-B leakage."""
    geometry, weights = _polar_rings(nside)
    transform = {"lmax": lmax, "mmax": min(lmax, _POLAR_MMAX), "spin": spin, **geometry}
    error = ducc0.sht.adjoint_synthesis(map=ducc0.sht.synthesis(alm=alm, **transform), ringfactor=weights, **transform)
    alm[:, : error.shape[1]] -= error


@cache
def _polar_rings(nside: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The polar rings as they are and, with the opposite weight, as they would be with enough pixels."""
    count, enough = min(_POLAR_RINGS, nside - 1), 2 * _POLAR_MMAX + 8
    polar = np.r_[:count, -count:0]
    theta, nphi, phi0 = (rings(nside)[name][polar] for name in ("theta", "nphi", "phi0"))
    lengths, weights = np.concatenate([nphi, np.full_like(nphi, enough)]), _ring_weights(nside)[polar]
    geometry = {"theta": np.tile(theta, 2), "phi0": np.tile(phi0, 2), "nphi": lengths}
    return {**geometry, "ringstart": np.cumsum(lengths) - lengths}, np.concatenate([weights, -weights * nphi / enough])


def nested_to_ring(maps: np.ndarray) -> np.ndarray:
    return np.take(maps, nested_index(nside_of(maps.shape[-1])), axis=-1)


def ring_to_nested(maps: np.ndarray) -> np.ndarray:
    nested = np.empty_like(maps)
    nested[..., nested_index(nside_of(maps.shape[-1]))] = maps
    return nested


@cache
def nested_index(nside: int) -> np.ndarray:
    """The NESTED number of each RING pixel."""
    index = np.empty(npix_of(nside), np.int32)
    for start in range(0, index.size, 1 << 22):
        stop = min(index.size, start + (1 << 22))
        index[start:stop] = ring_base(nside).ring2nest(np.arange(start, stop))
    return index


def pixel_angles(nside: int) -> tuple[np.ndarray, np.ndarray]:
    """Colatitude and longitude of every pixel, in radians."""
    theta, phi = ring_base(nside).pix2ang(np.arange(npix_of(nside))).T
    return theta, phi
