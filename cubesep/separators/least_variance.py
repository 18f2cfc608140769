"""The weights of least variance under linear constraints, which every blind method comes down to."""

from __future__ import annotations

import numpy as np

from cubesep.errors import InputError
from cubesep.sphere.windows import ratio, reciprocal

_RIDGE = 1e-13  # on a unit diagonal: the rounding of float32 maps, so that no covariance is singular


def least_variance(covariance: np.ndarray, laws: np.ndarray, targets: int = 1) -> np.ndarray:
    """C⁻¹A (AᵀC⁻¹A)⁻¹, as (..., channel, target), for covariances (..., channel, channel) and `laws` A (channel, law).

    Each of the first `targets` laws comes through its own weights whole, and every other law is nulled. A channel
    with no variance gets no weight. Solving with the multipliers keeps the constraints however ill-conditioned C is.

    >>> least_variance(np.diag([1.0, 3.0]), np.ones((2, 1))).round(2).tolist()
    [[0.75], [0.25]]
    """
    count, scale = covariance.shape[-1], reciprocal(np.sqrt(np.abs(np.diagonal(covariance, 0, -2, -1))))
    columns = laws * scale[..., None]
    length = reciprocal(np.linalg.norm(columns, axis=-2))[..., None, :]
    size = count + columns.shape[-1]
    system = np.zeros((*covariance.shape[:-2], size, size))
    system[..., :count, :count] = covariance * scale[..., None] * scale[..., None, :]
    system[..., :count, count:] = columns * length
    system[..., count:, :count] = system[..., :count, count:].mT
    system += np.diag(np.where(np.arange(size) < count, _RIDGE, -1e-100))
    return (
        np.linalg.solve(system, np.eye(size, targets, -count))[..., :count, :]
        * scale[..., None]
        * length[..., :targets]
    )


def least_variance_of(covariance: np.ndarray, laws: np.ndarray) -> np.ndarray:
    """The weights (..., channel) of the first law alone."""
    return least_variance(covariance, laws)[..., 0]


def least_cross_variance(
    half_sum: np.ndarray, half_difference: np.ndarray, laws: np.ndarray, modes: float
) -> np.ndarray:
    """The weights of least covariance between two splits, from the covariances of their half-sum and half-difference.

    Where the sky is faint, that covariance is mostly chance and may be negative, and the weights would grow without
    bound. So in units of the noise its eigenvalues stop at their scatter over `modes`, which the target adds to.
    """
    plain = least_variance_of(half_sum, laws)
    total, left = (np.einsum("...c,...cd,...d->...", plain, one, plain) for one in (half_sum, half_difference))
    floor = np.minimum(1, np.sqrt(plain.shape[-1] / modes) * (1 + np.sqrt(ratio(np.abs(total), left))))
    noise = np.sqrt(np.diagonal(half_difference, 0, -2, -1))
    if not noise.all():
        raise InputError(
            "cross_splits needs each channel's noise, but the splits of one are the same map: correct them"
        )
    scale = noise[..., None] * noise[..., None, :]
    values, vectors = np.linalg.eigh((half_sum - half_difference) / scale)
    return least_variance_of(vectors * np.maximum(values, floor[..., None])[..., None, :] @ vectors.mT * scale, laws)
