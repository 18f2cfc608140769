"""Gaussian constrained realizations (Eriksen et al. 2004), of T or of Q and U."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import ducc0
import numpy as np

from cubesep.sphere.alm import filtered, inner_product, power_spectrum, white_alm
from cubesep.sphere.bins import bin_edges, binned
from cubesep.sphere.healpix import analyse, nside_of, rings, synthesize
from cubesep.sphere.inpaint import Inpainter
from cubesep.sphere.threads import share_of_cores
from cubesep.sphere.windows import reciprocal

TOLERANCE = 1e-4
_MOST_ITERATIONS = 1000
_WHITE_SHARE = 0.01
_MODES_PER_BIN, _RELATIVE_WIDTH = 200, 0.1


class Solved(NamedTuple):
    alm: np.ndarray  # (field, lm)
    residual: float  # in the preconditioner's norm, relative to the right-hand side
    iterations: int


def wiener_filter(
    maps: np.ndarray,
    inverse_variance: np.ndarray,
    spectrum: np.ndarray,
    tolerance: float = TOLERANCE,
    most_iterations: int = _MOST_ITERATIONS,
) -> Solved:
    """(S⁻¹ + YᵀN⁻¹Y)⁻¹ YᵀN⁻¹ d, for maps (stokes, cell) and C_ℓ (field, ell), by preconditioned conjugate gradients.

    `inverse_variance` (cell) is zero where the sky is masked.
    """
    nside, lmax = nside_of(maps.shape[1]), spectrum.shape[1] - 1
    real: Any = np.float32 if tolerance >= 1e-5 else np.float64
    ell = np.concatenate([np.arange(m, lmax + 1, dtype=np.int16) for m in range(lmax + 1)])
    kept, weight, area = inverse_variance > 0, inverse_variance.astype(real), 4 * np.pi / maps.shape[1]
    typical = float(weight.mean(dtype=float)) / area
    root, diagonal = np.sqrt(spectrum).astype(real)[:, ell], (1 + spectrum * typical).astype(real)[:, ell]

    def dot(first: np.ndarray, second: np.ndarray) -> float:
        return float(inner_product(first, second).sum())

    with share_of_cores(max(lmax, nside)) as threads:
        transform = {"lmax": lmax, "spin": 2 * (len(maps) - 1), "nthreads": threads, **rings(nside)}

        def projected(values: np.ndarray) -> np.ndarray:
            return root * ducc0.sht.adjoint_synthesis(map=values, **transform)

        def applied(vector: np.ndarray) -> np.ndarray:
            return vector + projected(weight * ducc0.sht.synthesis(alm=root * vector, **transform))

        # The unknown is S^−½ s. The slowest modes lie within the mask, and a diffusive fill is a good start for them.
        values = np.where(kept, maps, 0).astype(real)
        right = projected(weight * values)
        Inpainter(kept).fill(values)
        solution = projected(values) * real(typical * area) / diagonal
        residual = right - applied(solution)
        direction = residual / diagonal
        size, scale, iterations = dot(residual, direction), dot(right, right / diagonal) or 1.0, 0
        while size > tolerance**2 * scale and iterations < most_iterations:
            pushed = applied(direction)
            step = size / dot(direction, pushed)
            solution += step * direction
            residual -= step * pushed
            before, size, iterations = size, dot(residual, residual / diagonal), iterations + 1
            direction = residual / diagonal + size / before * direction
    return Solved(root * solution, math.sqrt(size / scale), iterations)


def constrained_realization(
    maps: np.ndarray,
    inverse_variance: np.ndarray,
    spectrum: np.ndarray,
    rng: np.random.Generator,
    tolerance: float = TOLERANCE,
) -> Solved:
    """A draw from P(s | C_ℓ, d): a free draw, plus the Wiener filter of what the data have that it has not."""
    lmax = spectrum.shape[1] - 1
    free = filtered(np.array([white_alm(rng, lmax) for _ in spectrum]), np.sqrt(spectrum))
    noise = rng.standard_normal(maps.shape, np.float32) * reciprocal(np.sqrt(inverse_variance)).astype(np.float32)
    mock = synthesize(free, nside_of(maps.shape[1])) + noise
    solved = wiener_filter(maps - mock, inverse_variance, spectrum, tolerance)
    return solved._replace(alm=solved.alm + free)


def with_measured_noise(maps: np.ndarray, kept: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """C_ℓ (field, ell) of the `signal` and of what every field has beyond it: a mask leaks E into B, but adds no E."""
    lmax = signal.shape[1] - 1
    edges = bin_edges(lmax, _MODES_PER_BIN, _RELATIVE_WIDTH)
    excess = binned(power_spectrum(analyse(np.where(kept, maps, 0), lmax)) / kept.mean() - signal, edges)
    return signal + np.repeat([0, *excess.min(axis=0).clip(min=0)], np.diff(edges, prepend=0))


def constrained_fill(
    maps: np.ndarray, kept: np.ndarray, spectrum: np.ndarray, rng: np.random.Generator, tolerance: float = TOLERANCE
) -> tuple[np.ndarray, float]:
    """Maps (stokes, cell) with a constrained realization outside `kept`, and the solver's relative residual.

    `spectrum` (field, ell) is that of the maps as they are: with their beam, and with their noise.
    """
    if kept.all():
        return maps, 0.0
    # A little white noise stands for what the band limit misses. With less, the solver would crawl to no visible end.
    typical = np.quantile(spectrum.mean(axis=0), 0.5, weights=np.arange(spectrum.shape[1]), method="inverted_cdf")
    variance = (spectrum @ (2 * np.arange(spectrum.shape[1]) + 1)).mean() / (4 * np.pi)
    white = max(_WHITE_SHARE * typical * kept.size / (4 * np.pi), _WHITE_SHARE**2 * variance)
    solved = constrained_realization(maps, kept / np.float32(white), spectrum, rng, tolerance)
    return np.where(kept, maps, synthesize(solved.alm, nside_of(kept.size))), solved.residual
