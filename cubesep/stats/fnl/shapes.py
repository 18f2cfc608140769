"""Reduced bispectra of whitened fields, and the few radial nodes that carry nearly all of their information."""

from __future__ import annotations

from itertools import permutations
from typing import NamedTuple

import numba
import numpy as np

from cubesep.stats.fnl.triangles import triangles

SHAPES = ("local", "equilateral", "orthogonal")
TERMS = ((0, 1, 1), (1, 2, 3), (3, 3, 3))  # αββ, βγδ and δδδ, each averaged over the order of its factors
COEFFICIENTS = 6 * np.array([[1, 0, 0], [-3, 6, -2], [-9, 18, -8]])  # (shape, term)
_FITTED_TRIANGLES, _SUMMED_TRIANGLES = 1 << 13, 1 << 16
_EVERY_NTH_SHELL = 2
_RIDGE = 1e-7  # keeps the weights from cancelling beyond what float32 maps can hold


class LensingLegs(NamedTuple):
    """What the three legs of the ISW-lensing bispectrum take from each whitened field."""

    potential: np.ndarray  # (whitened, ell)
    observed: np.ndarray  # (T or E, whitened, ell)
    source: np.ndarray  # likewise


def chosen_nodes(functions: np.ndarray, volumes: np.ndarray, loss: float) -> np.ndarray:
    """Weights (shape, term, radius), zero at most radii, with which no shape loses more than `loss` of its information.

    `functions` are α to δ (ell, whitened, function, radius). Nodes are added greedily (Smith and Zaldarriaga 2011).
    """
    exact, shapes = COEFFICIENTS[..., None] * volumes, len(SHAPES)
    gram = np.zeros((shapes + len(TERMS) * volumes[::_EVERY_NTH_SHELL].size,) * 2)
    for ells, weights in triangles(len(functions) - 1, _FITTED_TRIANGLES, seed=1):
        terms = _terms(functions, ells, np.sqrt(weights))
        candidates = terms[..., ::_EVERY_NTH_SHELL].reshape(len(terms), -1)
        columns = np.hstack([np.tensordot(terms, exact, ((1, 2), (1, 2))), candidates])
        gram += columns.T @ columns
    scale = np.sqrt(np.maximum(np.diag(gram), 1e-300))
    gram /= np.outer(scale, scale)
    nodes = np.arange(shapes, len(gram)).reshape(len(TERMS), -1).T
    gram[nodes, nodes] += _RIDGE
    left, used = gram.copy(), np.zeros(0, int)
    # The margin is for the triangles that the fit has not seen.
    while len(nodes) and np.diag(left)[:shapes].max() > 0.7 * loss:
        overlap = left[nodes, :shapes]
        gains = (overlap * np.linalg.solve(left[nodes[:, :, None], nodes[:, None]], overlap)).sum(axis=1)
        best = np.argmax(gains @ np.diag(left)[:shapes])
        node, nodes = nodes[best], np.delete(nodes, best, axis=0)
        left -= left[:, node] @ np.linalg.solve(left[np.ix_(node, node)], left[node])
        used = np.append(used, node)
    fitted, result = np.zeros((shapes, len(gram))), np.zeros_like(exact)
    fitted[:, used] = np.linalg.solve(gram[np.ix_(used, used)], gram[used, :shapes]).T
    result[..., ::_EVERY_NTH_SHELL] = (fitted * scale[:shapes, None] / scale)[:, shapes:].reshape(
        shapes, len(TERMS), -1
    )
    return result


def fisher_matrix(functions: np.ndarray, weights: np.ndarray, lensing: LensingLegs) -> np.ndarray:
    """On the whole sky, among the bispectra with these weights (bispectrum, term, radius) and, last, ISW-lensing."""
    fisher = np.zeros((len(weights) + 1,) * 2)
    for ells, share in triangles(len(functions) - 1, _SUMMED_TRIANGLES):
        primordial = np.tensordot(_terms(functions, ells, np.sqrt(share)), weights, ((1, 2), (1, 2)))
        columns = np.column_stack([primordial, (_isw_lensing(lensing, ells) * np.sqrt(share)).T.ravel()])
        fisher += columns.T @ columns
    return fisher


def _isw_lensing(legs: LensingLegs, ells: np.ndarray) -> np.ndarray:
    """(third field, second, first, triangle), as in Lewis, Challinor and Hanson (2011)."""
    total = np.zeros(())
    for order in permutations(range(3)):
        sides = ells[list(order)]
        phi, seen, source = sides * (sides + 1.0)
        cosine = seen + source - phi
        # (ℓ ℓ_φ ℓ′; 2 0 −2) over (ℓ ℓ_φ ℓ′; 0 0 0): on a flat sky, the cosine of twice the angle between ℓ and ℓ′.
        turn = (cosine * (cosine - 2) - 2 * seen * source) / (2 * np.sqrt(seen * (seen - 2) * source * (source - 2)))
        coupling = (phi + source - seen) / 2 * np.array([np.ones_like(turn), turn])
        pair = np.einsum("ft,fyt,fzt->yzt", coupling, legs.observed[..., sides[1]], legs.source[..., sides[2]])
        total = total + (legs.potential[:, None, None, sides[0]] * pair).transpose(*np.argsort(order)[::-1], 3)
    return total


@numba.njit(nogil=True, cache=True, fastmath=True)
def _terms(functions: np.ndarray, ells: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """`TERMS` as (triangle and its three fields, term, radius)."""
    fields, radii = functions.shape[1], functions.shape[3]
    out = np.empty((factors.size * fields**3, 3, radii))
    for row in range(len(out)):
        t = row // fields**3
        p = functions[ells[0, t], row // fields**2 % fields]
        q = functions[ells[1, t], row // fields % fields]
        s = functions[ells[2, t], row % fields]
        factor, term = factors[t], out[row]
        for r in range(radii):
            term[0, r] = factor / 3 * (p[0, r] * q[1, r] * s[1, r] + p[1, r] * (q[0, r] * s[1, r] + q[1, r] * s[0, r]))
        for r in range(radii):
            term[1, r] = (factor / 6) * (
                p[1, r] * (q[2, r] * s[3, r] + q[3, r] * s[2, r])
                + p[2, r] * (q[1, r] * s[3, r] + q[3, r] * s[1, r])
                + p[3, r] * (q[1, r] * s[2, r] + q[2, r] * s[1, r])
            )
        for r in range(radii):
            term[2, r] = factor * p[3, r] * q[3, r] * s[3, r]
    return out
