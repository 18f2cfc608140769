"""All that a level's pixel fit takes apart from its maps, and that fit for any set of pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import ducc0
import numpy as np

from cubesep.separators.commander.model import Model, Tables
from cubesep.separators.commander.pixels import Fit, maximize
from cubesep.sphere.dipole import dipole_basis
from cubesep.sphere.healpix import nside_of, ring_base
from cubesep.sphere.points import angles_of

GLOBALS = ("monopole", "dipole_x", "dipole_y", "dipole_z", "gain", "shift")
GAIN, SHIFT = 4, 5
NOMINAL = np.eye(len(GLOBALS))[GAIN]  # a channel with unit gain, and no offset or shift


@dataclass(frozen=True)
class Setting:
    nside: int
    tables: Tables
    used: np.ndarray  # (component)
    variance: np.ndarray  # (channel): the noise's, as a mean over the sky
    pattern: np.ndarray  # (channel, cell), at a low resolution
    instrument: np.ndarray  # (channel, GLOBALS): map = gain × sky + monopole + dipole
    regions: Sequence[np.ndarray]  # per component: rows of longitude, latitude and radius in degrees, or none
    model_error: float
    iterations: int

    @property
    def model(self) -> Model:
        return self.tables.shifted(self.instrument[:, SHIFT]).without(~self.used)

    @property
    def degrees_of_freedom(self) -> int:
        return max(1, len(self.variance) - int(self.used.sum()))

    def with_prior_means(self, mean: np.ndarray) -> Setting:
        return replace(self, tables=self.tables._replace(model=self.tables.model._replace(mean=mean)))

    def patches(self, pixels: np.ndarray, nside: int) -> np.ndarray:
        """The pixels at another Nside that hold these."""
        return ring_base(nside).ang2pix(ring_base(self.nside).pix2ang(pixels))

    def calibrated(self, data: np.ndarray, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Data (channel, pixel) less the offsets and over the gains, and their variances."""
        gain, offsets = self.instrument[:, GAIN, None], self.instrument[:, :GAIN]
        coarse = self.patches(pixels, nside_of(self.pattern.shape[1]))
        variance = (self.variance[:, None] / gain**2 * self.pattern).astype(np.float32)[:, coarse]
        return (data - offsets @ dipole_basis(self.nside, pixels).T if offsets.any() else data) / gain, variance

    def present(self, pixels: np.ndarray) -> np.ndarray | None:
        if not any(map(len, self.regions)):
            return None
        vectors, present = ring_base(self.nside).pix2vec(pixels), np.ones((len(self.regions), pixels.size), bool)
        for row, discs in zip(present, self.regions, strict=True):
            if len(discs):
                centres = ducc0.healpix.ang2vec(angles_of(discs[:, 0], discs[:, 1]))
                row[:] = (vectors @ centres.T >= np.cos(np.radians(discs[:, 2]))).any(axis=1)
        return present

    def fit(self, data: np.ndarray, pixels: np.ndarray, start: np.ndarray | None = None) -> Fit:
        return maximize(
            self.model,
            *self.calibrated(data, pixels),
            present=self.present(pixels),
            model_error=self.model_error,
            start=start,
            iterations=self.iterations,
        )
