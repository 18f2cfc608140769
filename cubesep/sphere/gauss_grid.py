"""Gauss-Legendre grids, on which a band-limited field is analysed exactly in one pass."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import ducc0
import numpy as np

from cubesep.sphere.alm import lmax_of
from cubesep.sphere.healpix import nside_of, ring_base
from cubesep.sphere.threads import share_of_cores


@dataclass(frozen=True, eq=False)
class GaussGrid:
    theta: np.ndarray
    cell_area: np.ndarray  # per ring, steradians
    nphi: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.theta.size, self.nphi

    def rings(self) -> dict[str, np.ndarray]:
        lengths = np.full(self.theta.size, self.nphi, np.uint64)
        starts = np.cumsum(lengths) - lengths
        return {"theta": self.theta, "nphi": lengths, "phi0": np.zeros(self.theta.size), "ringstart": starts}

    def synthesize(self, alm: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Values (row, theta, phi) of one scalar field (1, lm), or of Q and U from E and B (2, lm)."""
        lmax, rows = lmax_of(alm.shape[-1]), len(alm)
        values = np.empty((rows, *self.shape), np.float32) if out is None else out
        with share_of_cores(lmax) as threads:
            ducc0.sht.synthesis(
                alm=alm, map=values.reshape(rows, -1), lmax=lmax, spin=2 * (rows - 1), nthreads=threads, **self.rings()
            )
        return values

    def analyse(self, values: np.ndarray, lmax: int) -> np.ndarray:
        """Harmonics (lm) of one scalar field (theta, phi), or E and B (2, lm) of Q and U (2, theta, phi)."""
        rows = values.reshape(-1, self.theta.size * self.nphi)
        with share_of_cores(lmax) as threads:
            alm = ducc0.sht.adjoint_synthesis(
                map=rows,
                lmax=lmax,
                spin=2 * (len(rows) - 1),
                ringfactor=self.cell_area,
                nthreads=threads,
                **self.rings(),
            )
        return alm.reshape(*values.shape[:-2], -1)

    def sample(self, healpix_map: np.ndarray) -> np.ndarray:
        """The value of the HEALPix pixel under each grid point."""
        base = ring_base(nside_of(healpix_map.size))
        angles = np.zeros((self.nphi, 2))
        angles[:, 1] = np.arange(self.nphi) * (2 * np.pi / self.nphi)
        values = np.empty(self.shape, healpix_map.dtype)
        for ring, theta in enumerate(self.theta):
            angles[:, 0] = theta
            values[ring] = healpix_map[base.ang2pix(angles)]
        return values


@cache
def gauss_grid(lmax: int) -> GaussGrid:
    """The smallest grid that integrates the product of two fields with band limit `lmax`."""
    nphi = ducc0.fft.good_size(2 * lmax + 1, True)
    return GaussGrid(ducc0.misc.GL_thetas(lmax + 1), ducc0.misc.GL_weights(lmax + 1, nphi), nphi)


def cubic_grid(lmax: int) -> GaussGrid:
    """The smallest grid that integrates the product of three fields with band limit `lmax`."""
    return gauss_grid((3 * lmax + 1) // 2)
