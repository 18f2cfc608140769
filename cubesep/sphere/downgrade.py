"""Maps and masks at a standard resolution (Section 3.2)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cubesep.sphere.alm import filtered
from cubesep.sphere.healpix import analyse, synthesize
from cubesep.sphere.resample import downgrade_mask
from cubesep.sphere.windows import cut_or_padded, ratio


@dataclass(frozen=True, eq=False)
class Downgrade:
    """Eq. 1, from maps that carry `native_transfer` to maps that carry `transfer`, both (field, ell)."""

    native_nside: int
    native_fwhm_arcmin: float
    native_transfer: np.ndarray
    nside: int
    fwhm_arcmin: float
    transfer: np.ndarray

    @property
    def lmax(self) -> int:
        return self.transfer.shape[1] - 1

    @property
    def changes_maps(self) -> bool:
        return self.nside != self.native_nside or not np.array_equal(self.transfer, self.native_transfer)

    def harmonics(self, alm: np.ndarray) -> np.ndarray:
        """Of T; of E and B; or of all three."""
        rows = slice(1, 3) if alm.shape[-2] == 2 else slice(alm.shape[-2])
        return filtered(alm, ratio(self.transfer[rows], cut_or_padded(self.native_transfer[rows], self.lmax)))

    def maps(self, maps: np.ndarray, alm: np.ndarray | None = None, rows: slice = slice(None)) -> np.ndarray:
        """Maps (..., stokes, cell), or their `rows`. Several downgrades can share their harmonics `alm`."""
        if not self.changes_maps:
            return maps[..., rows, :]
        return synthesize(self.harmonics(analyse(maps, self.lmax) if alm is None else alm)[..., rows, :], self.nside)

    def masks(self, masks: np.ndarray) -> np.ndarray:
        """Binary masks (mask_field, cell), grown to allow for the smoothing."""
        if (self.nside, self.fwhm_arcmin) == (self.native_nside, self.native_fwhm_arcmin):
            return masks
        return np.array([downgrade_mask(mask, self.nside, self.fwhm_arcmin) for mask in masks])
