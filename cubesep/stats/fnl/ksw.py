"""The Komatsu-Spergel-Wandelt statistic (1/6) Σ B u u u of whitened harmonics u, for `SHAPES` and then ISW-lensing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numba
import numpy as np

from cubesep.sphere.alm import add_filtered, inner_product, mixed
from cubesep.sphere.deflection import by_potential, by_source, lensing_change
from cubesep.sphere.gauss_grid import cubic_grid
from cubesep.sphere.windows import ratio
from cubesep.stats.fnl.shapes import COEFFICIENTS, SHAPES, TERMS, LensingLegs, chosen_nodes, fisher_matrix
from cubesep.theory.radial import shells
from cubesep.theory.spectra import Cosmology


class KSW:
    """For "T", "E" or "TE", in maps with this `transfer` and `noise` power, both (T and E, ell).

    On the whole sky, a unit amplitude of each bispectrum gives the statistic a mean of `response`. `lensing_bias` is
    the f_NL that ISW-lensing mimics, and `loss` the share of the information `fisher` that the radial nodes lose.
    """

    def __init__(self, fields: str, transfer: np.ndarray, noise: np.ndarray, cosmology: Cosmology, loss: float) -> None:
        self.lmax = transfer.shape[1] - 1
        (tt, ee, _, te), _, (_, *with_potential) = cosmology.spectra(self.lmax)
        signal, beams = np.array([[tt, te], [te, ee]]), transfer[:2]
        self.whitening = _whitening(fields, signal * beams * beams[:, None] + np.eye(2)[..., None] * noise[:2], beams)
        seen = self.whitening * beams
        self.legs = LensingLegs(
            (seen * with_potential).sum(axis=1), seen.swapaxes(0, 1), np.einsum("wxl,xyl->ywl", seen, signal)
        )
        quadrature = shells(cosmology, self.lmax)
        functions = np.ascontiguousarray(np.einsum("wxl,lxfr->lwfr", seen, quadrature.functions(self.lmax)))
        weights = chosen_nodes(functions, quadrature.volumes, loss)
        exact = COEFFICIENTS[..., None] * quadrature.volumes
        matrix = fisher_matrix(functions, np.concatenate([weights, exact]), self.legs)
        used, true = [0, 1, 2, -1], [3, 4, 5, -1]
        self.response, variance, self.fisher = matrix[used, true], matrix[used, used], matrix[true, true]
        self.lensing_bias = (matrix[used, -1] / self.response)[:-1]
        self.loss = (1 - self.response**2 / (variance * self.fisher))[:-1]

        # Filters of order one keep the products of maps within the range of float32.
        nodes = weights.any(axis=(0, 1))
        filters = functions[..., nodes].T
        sizes = np.abs(filters).max(axis=(2, 3))
        self.radii, self.filters = quadrature.radii[nodes], ratio(filters, sizes[..., None, None])
        self.weights = weights[..., nodes].transpose(2, 0, 1) * sizes[:, TERMS].prod(axis=2)[:, None] / 6

    def whitened(self, alm: np.ndarray) -> np.ndarray:
        """Independent fields of unit power, from the harmonics of T and E."""
        return mixed(self.whitening, alm[:2])

    def coloured(self, whitened: np.ndarray) -> np.ndarray:
        """The harmonics of T and E that would be whitened to these."""
        return mixed(np.linalg.pinv(self.whitening.transpose(2, 0, 1)).transpose(1, 2, 0), whitened)

    def cubic(self, whitened: np.ndarray) -> np.ndarray:
        potential = mixed(self.legs.potential[None], whitened)
        lensing = sum(inner_product(potential, by_potential(*pair)) for _, *pair in self._lensed_pairs(whitened))
        return np.append(self.primordial(whitened), lensing)

    def primordial(self, whitened: np.ndarray) -> np.ndarray:
        area = cubic_grid(self.lmax).cell_area
        return np.sum([weights @ (area @ _ring_sums(maps)) for _, weights, maps in self._shells(whitened)], axis=0)

    def gradient(self, whitened: np.ndarray) -> np.ndarray:
        """The derivative (bispectrum, whitened, lm) of `cubic`. Its mean over an ensemble makes the linear term."""
        grid, result = cubic_grid(self.lmax), np.zeros((len(SHAPES) + 1, *whitened.shape), np.complex64)
        for filters, weights, maps in self._shells(whitened):
            for factors, of_shapes in zip(TERMS, weights.T, strict=True):
                for factor, times in Counter(factors).items():
                    one, other = np.delete(factors, factors.index(factor))
                    product = grid.analyse(maps[one] * maps[other], self.lmax)
                    for shape, row in np.ndindex(len(SHAPES), len(whitened)):
                        add_filtered(result[shape, row], product, times * of_shapes[shape] * filters[factor, row])
        potential = mixed(self.legs.potential[None], whitened)
        for field, observed, source in self._lensed_pairs(whitened):
            windows = np.stack([self.legs.potential, self.legs.observed[field], self.legs.source[field]], axis=1)
            parts = by_potential(observed, source), lensing_change(potential, source), by_source(potential, observed)
            result[-1] += mixed(windows, np.array([part[0] for part in parts]))
        return result

    def _shells(self, whitened: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each node's filters, weights (shape, term) and four maps, which are all made in one buffer."""
        grid = cubic_grid(self.lmax)
        maps = np.empty((4, *grid.shape), np.float32)
        for filters, weights in zip(self.filters, self.weights, strict=True):
            for alm, out in zip(mixed(filters, whitened), maps, strict=True):
                grid.synthesize(alm[None], out[None])
            yield filters, weights, maps

    def _lensed_pairs(self, whitened: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The inverse-variance and the Wiener filtered T; and the same of E, with no B."""
        for field in np.flatnonzero(self.legs.observed.any(axis=(1, 2))).tolist():
            pair = mixed(np.array([self.legs.observed[field], self.legs.source[field]]), whitened)
            observed, source = np.pad(pair[:, None], ((0, 0), (0, field), (0, 0)))
            yield field, observed, source


def _whitening(fields: str, covariance: np.ndarray, beams: np.ndarray) -> np.ndarray:
    """The inverse Cholesky factor (whitened, T or E, ell); zero where a field is not seen."""
    (tt, te), (_, ee) = covariance
    shared = ratio(te, tt) * (fields == "TE")
    of_t, of_e = ratio(beams > 0, np.sqrt([tt, ee - shared * te]))
    return np.array([[of_t, 0 * of_t], [-shared * of_e, of_e]])[["TE".index(field) for field in fields]]


@numba.njit(nogil=True, cache=True, fastmath=True)
def _ring_sums(maps: np.ndarray) -> np.ndarray:
    """`TERMS`, summed over each ring."""
    sums = np.empty((maps.shape[1], 3))
    for ring in range(len(sums)):
        alpha, beta, gamma, delta = maps[0, ring], maps[1, ring], maps[2, ring], maps[3, ring]
        first = second = third = 0.0
        for i in range(alpha.size):
            first += alpha[i] * beta[i] * beta[i]
            second += beta[i] * gamma[i] * delta[i]
            third += delta[i] * delta[i] * delta[i]
        sums[ring] = first, second, third
    return sums
