"""How the weights, the beam and the filter turn a sky's spectra into pseudo-spectra (Hivon et al. 2002)."""

from __future__ import annotations

from typing import NamedTuple

import ducc0
import numpy as np

from cubesep.sphere.threads import share_of_cores
from cubesep.sphere.windows import reciprocal
from cubesep.stats.spectra.pseudo import MaskedSky, pairs_of_fields, spin_norm

_SCALAR, _MIXED, _BOTH_SPIN_TWO = 0, 1, 4  # ducc0's codes for M⁰⁰; M⁰²; M⁺⁺ and M⁻⁻
_TT, _TP, _PP = range(3)


class _Term(NamedTuple):
    """Pseudo-spectrum `seen` gains `rows` × (`matrix` @ (`columns` × the D_ℓ of spectrum `true`))."""

    seen: int
    true: int
    rows: np.ndarray
    matrix: np.ndarray
    columns: np.ndarray


def dl_per_cl(lmax: int) -> np.ndarray:
    ell = np.arange(lmax + 1.0)
    return ell * (ell + 1) / (2 * np.pi)


class Coupling:
    """The linear map from D_ℓ (spectrum, multipole), as far as `transfer` goes, to the mean pseudo-C_ℓ."""

    def __init__(self, sky: MaskedSky, transfer: np.ndarray) -> None:
        self.transfer, self.lmax, self.reach = transfer, sky.lmax, transfer.shape[1] - 1
        self.pairs = pairs_of_fields(len(transfer))
        # A pure B is a scalar field with harmonics `spin_norm` × B, masked and then divided by the same.
        scale = np.ones_like(transfer)
        if sky.pure:
            scale[2] = spin_norm(self.reach)
        ell, per_dl = np.arange(self.reach + 1), reciprocal(dl_per_cl(self.reach))
        rows, columns = reciprocal(scale[:, : self.lmax + 1]), scale * transfer * (ell >= 2)
        self._terms = []
        for (seen, true), matrix in self._matrices(sky).items():
            (a, b), (c, d) = self.pairs[seen], self.pairs[true]
            sides = columns[c] * columns[d] if seen == true else (transfer[c] * transfer[d]) * (ell >= 2)
            self._terms.append(_Term(seen, true, rows[a] * rows[b], matrix, sides * (2 * ell + 1) * per_dl))

    def _matrices(self, sky: MaskedSky) -> dict[tuple[int, int], np.ndarray]:
        # The later name is the same sum, three times as fast.
        kernels = ducc0.misc.experimental
        kernel = getattr(kernels, "coupling_matrix_rect_new", kernels.coupling_matrix_rect)

        def matrices(weights: int, kind: int) -> np.ndarray:
            out = np.empty((1 + (kind == _BOTH_SPIN_TWO), self.lmax + 1, self.reach + 1))
            with share_of_cores(self.lmax) as threads:
                return kernel(sky.weight_spectra[weights, None], (kind,), out, nthreads=threads)

        [tt] = matrices(_TT, _SCALAR)
        if len(self.pairs) == 1:
            return {(0, 0): tt}
        [te], (kept, leaked) = matrices(_TP, _MIXED), matrices(_PP, _BOTH_SPIN_TWO)
        common = {(0, 0): tt, (1, 1): kept, (1, 2): leaked, (3, 3): te}
        if sky.pure:
            [bb], [tb], [eb] = matrices(_PP, _SCALAR), matrices(_TP, _SCALAR), matrices(_PP, _MIXED)
            return common | {(2, 2): bb, (4, 4): tb, (5, 5): eb}
        return common | {(2, 2): kept, (2, 1): leaked, (4, 4): te, (5, 5): kept - leaked}

    def __call__(self, dl: np.ndarray) -> np.ndarray:
        pseudo = np.zeros((len(self.pairs), self.lmax + 1))
        for term in self._terms:
            pseudo[term.seen] += term.rows * (term.matrix @ (term.columns * dl[term.true]))
        return pseudo

    def of_bands(self, shapes: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """The pseudo-spectra (spectrum, ell, true spectrum, band) of each band of D_ℓ = `shapes` alone."""
        response = np.zeros((len(self.pairs), self.lmax + 1, len(self.pairs), edges.size - 1))
        for term in self._terms:
            columns = (term.matrix * (term.columns * shapes[term.true]))[:, : edges[-1]]
            response[term.seen, :, term.true] = term.rows[:, None] * np.add.reduceat(columns, edges[:-1], axis=1)
        return response

    def windows(self, estimator: np.ndarray) -> np.ndarray:
        """What an estimator (..., spectrum, ell) on pseudo-spectra is on D_ℓ: (..., true spectrum, multipole)."""
        flat = estimator.reshape(-1, *estimator.shape[-2:])
        windows = np.zeros((len(flat), len(self.pairs), self.reach + 1))
        for term in self._terms:
            windows[:, term.true] += (flat[:, term.seen] * term.rows) @ term.matrix * term.columns
        return windows.reshape(*estimator.shape[:-1], -1)
