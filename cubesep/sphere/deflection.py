"""Lensing to first order: the integral of Y · (∇φ·∇X) over the sphere, and its derivative by each of the three fields.

X and Y are scalars (1, lm), or E and B (2, lm). As ∇φ·∇X = [∇²(φX) − φ∇²X − X∇²φ] / 2, spins 0 and 2 are enough.
"""

from __future__ import annotations

import numpy as np

from cubesep.sphere.alm import filtered, lmax_of
from cubesep.sphere.gauss_grid import cubic_grid


def lensing_change(potential: np.ndarray, source: np.ndarray) -> np.ndarray:
    """∇φ·∇X, which is the derivative by Y. The potential is (1, lm), and all have one band limit."""
    return _derivative(potential, source, (1, 1, -1))


def by_source(potential: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """−∇·(Y∇φ), which is the derivative by X."""
    return _derivative(potential, observed, (1, -1, 1))


def by_potential(observed: np.ndarray, source: np.ndarray) -> np.ndarray:
    """−∇·(Y∇X) as (1, lm), which is the derivative by φ: the quadratic estimator."""
    return _derivative(observed, source, (-1, 1, 1))


def _derivative(first: np.ndarray, second: np.ndarray, signs: tuple[int, int, int]) -> np.ndarray:
    """`signs` are those of ℓ(ℓ + 1) / 2 on the first field, on the second, and on their product."""
    lmax = lmax_of(first.shape[-1])
    grid, ell = cubic_grid(lmax), np.arange(lmax + 1.0)
    on_first, on_second, on_product = np.outer(signs, ell * (ell + 1) / 2)

    def analysed(product: np.ndarray) -> np.ndarray:
        rows = product.sum(axis=0, keepdims=True) if len(first) == len(second) == 2 else product
        return grid.analyse(rows, lmax)

    one, other = grid.synthesize(first), grid.synthesize(second)
    result = filtered(analysed(one * other), on_product)
    product = one * grid.synthesize(filtered(second, on_second))
    product += other * grid.synthesize(filtered(first, on_first))
    return result + analysed(product)
