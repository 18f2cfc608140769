"""Sums over triangles of multipoles, as in the Fisher information (1/6) Σ h² b b′ of whitened reduced bispectra."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.special import gammaln

_AT_ONCE = 256


def triangles(lmax: int, count: int, seed: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of ℓ₁ ≤ ℓ₂ ≤ ℓ₃ (3, triangle), with the weights of that sum.

    They are all the triangles if there are no more than about `count`, a power of two; or else a quasi-random sample.
    """
    ells, share = _all(lmax) if lmax**3 <= 24 * count else _sample(lmax, count, seed)
    repeats = np.array([1, 2, 6])[(ells[0] == ells[1]).astype(int) + (ells[1] == ells[2])]
    weights = share * np.prod(2.0 * ells + 1, axis=0) / (4 * np.pi) * _squared_3j(ells) / repeats
    for start in range(0, weights.size, _AT_ONCE):
        yield ells[:, start : start + _AT_ONCE], weights[start : start + _AT_ONCE]


def _all(lmax: int) -> tuple[np.ndarray, np.ndarray]:
    sides = range(2, lmax + 1)
    ells = [(a, b, c) for a in sides for b in sides[a - 2 :] for c in range(b + a % 2, min(a + b, lmax) + 1, 2)]
    return np.transpose(ells), np.ones(len(ells))


def _sample(lmax: int, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Dense among the squeezed and the flattened triangles, where the summand peaks. Also how many each stands for."""
    from scipy.stats import qmc

    u, v, w = qmc.Sobol(3, seed=seed).random(count).T
    span = np.log((lmax + 1) / 2)
    first = (2 * np.exp(u * span)).astype(int)
    second = first + (v * (lmax + 1 - first)).astype(int)
    choices = (np.minimum(first + second, lmax) - second - first % 2) // 2 + 1
    from_flat = (choices * w**2).astype(int)
    third = second + first % 2 + 2 * (choices - 1 - from_flat)
    share = (
        span
        / np.log1p(1 / first)
        * (lmax + 1 - first)
        * np.sqrt(choices)
        / (np.sqrt(from_flat + 1) - np.sqrt(from_flat))
    )
    order = np.argsort(second, kind="stable")  # for the cache
    order = order[choices[order] > 0]
    return np.array([first, second, third])[:, order], share[order] / count


def _squared_3j(ells: np.ndarray) -> np.ndarray:
    """(ℓ₁ ℓ₂ ℓ₃; 0 0 0)², for an even sum."""

    def log_central_binomial(n: np.ndarray) -> np.ndarray:
        return gammaln(2 * n + 1) - 2 * gammaln(n + 1)

    half = ells.sum(axis=0) // 2
    return np.exp(log_central_binomial(half - ells).sum(axis=0) - log_central_binomial(half)) / (2 * half + 1)
