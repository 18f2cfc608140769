"""Eq. 14 and the harmonic combination, for T or for Q and U. Channels enter with their beams undone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cubesep.errors import NOTHING_TO_FIT, InputError
from cubesep.separators.least_variance import least_variance_of
from cubesep.sphere.alm import filtered_sum
from cubesep.sphere.bins import bin_edges, binned, interpolated
from cubesep.sphere.gauss_grid import gauss_grid
from cubesep.sphere.windows import cut_or_padded, gaussian_beam, ratio, reciprocal, sigma_radians

_LADDER = 2 ** np.arange(-0.5, 5.6, 0.5)  # trial widths of a template's smoothing, times 1 / ℓmax


@dataclass(frozen=True)
class Cleaning:
    deconvolution: Sequence[np.ndarray]  # per channel: (field, ell)
    targets: np.ndarray  # (cleaned): the channel of each
    signs: np.ndarray  # (template, channel)
    resolution: np.ndarray  # (cleaned, ell): the transfer function at which each channel is cleaned
    smoothing: np.ndarray  # (cleaned, template, ell): a template's transfer function over that; zero if not used
    coefficients: np.ndarray  # α: (stokes, cleaned, template)
    combination: np.ndarray  # (cleaned, ell)

    @property
    def lmax(self) -> int:
        return self.resolution.shape[1] - 1

    def _summed(self, alms: Sequence[np.ndarray], windows: np.ndarray) -> np.ndarray:
        undone = [
            cut_or_padded(own, self.lmax) * window for own, window in zip(self.deconvolution, windows, strict=True)
        ]
        return filtered_sum(alms, undone, self.lmax)

    def _subtracted(self, coefficients: np.ndarray) -> np.ndarray:
        return np.einsum("nt,ntl,tc->ncl", coefficients, self.smoothing, self.signs)

    @property
    def channel_weights(self) -> np.ndarray:
        """Each channel's part (cleaned, channel, ell) in each cleaned map, with Q's and U's coefficients averaged."""
        return np.eye(self.signs.shape[1])[self.targets, :, None] - self._subtracted(self.coefficients.mean(axis=0))

    @property
    def response(self) -> np.ndarray:
        """To the CMB (cleaned, ell): not one where a template holds some."""
        return self.channel_weights.sum(axis=1)

    def cleaned(self, alms: Sequence[np.ndarray], windows: np.ndarray) -> np.ndarray:
        """Harmonics (field, lm) of the sum of the cleaned maps through `windows` (cleaned, ell)."""
        total = self._summed(alms, np.einsum("nl,ncl->cl", windows, self.channel_weights))
        if (half_difference := (self.coefficients[0] - self.coefficients[-1]) / 2).any():
            # What Q's and U's coefficients do not share is no filter on E and B.
            grid = gauss_grid(self.lmax)
            part = self._summed(alms, np.einsum("nl,ncl->cl", windows, self._subtracted(half_difference)))
            values = grid.synthesize(part)
            values[1] *= -1
            total -= grid.analyse(values, self.lmax)
        return total

    def combined(self, alms: Sequence[np.ndarray], transfer: np.ndarray) -> np.ndarray:
        return self.cleaned(alms, self.combination * transfer)

    def one(self, alms: Sequence[np.ndarray], index: int, transfer: np.ndarray) -> np.ndarray:
        return self.cleaned(alms, np.eye(len(self.targets))[index, :, None] * transfer)

    def _emphasis(self, tilt: float) -> np.ndarray:
        ell = np.arange(self.lmax + 1)
        return self.resolution * (ell + 0.5) ** tilt * (ell >= 2)

    def with_best_smoothing(self, spectra: np.ndarray, free: np.ndarray, tilt: float) -> Cleaning:
        """Smooth each `free` template as far as lowers the cleaned variance: its noise would shrink its coefficient."""
        ladder = [gaussian_beam(fwhm, self.lmax)[1] for fwhm in (0, *_LADDER / self.lmax / sigma_radians(1))]
        products = np.einsum("tc,cdl,ud->tul", self.signs, spectra, self.signs)
        smoothing, weights = self.smoothing.copy(), self._emphasis(tilt) ** 2 * (2 * np.arange(self.lmax + 1) + 1)
        for windows, target, weight, widest in zip(smoothing, self.targets, weights, self.smoothing, strict=True):
            with_target = self.signs @ spectra[target] * weight
            for template in np.tile(np.flatnonzero(free & widest.any(axis=1)), 2):
                removed = []
                for beam in ladder:
                    windows[template] = widest[template] * beam
                    moments = (windows * with_target).sum(axis=1)
                    covariance = np.einsum("tl,ul,tul->tu", windows * weight, windows, products)
                    unit = least_variance_of(covariance, moments[:, None])
                    removed.append(reciprocal(unit @ covariance @ unit))  # mᵀC⁻¹m
                windows[template] = widest[template] * ladder[int(np.argmax(removed))]
        return replace(self, smoothing=smoothing)

    def moments(self, alms: Sequence[np.ndarray], index: int, masks: Sequence[np.ndarray], tilt: float) -> np.ndarray:
        """Covariances (mask, stokes, map, map) of the templates and, last, one channel, within masks on the grid."""
        grid, emphasis = gauss_grid(self.lmax), self._emphasis(tilt)[index]
        windows = [sign[:, None] * window for sign, window in zip(self.signs, self.smoothing[index], strict=True)]
        windows.append(np.eye(self.signs.shape[1])[self.targets[index], :, None])
        maps = np.zeros((len(alms[0]), len(windows) + 1, *grid.shape), np.float32)
        maps[:, -1] = 1
        for row, window in enumerate(windows):
            if window.any():
                maps[:, row] = grid.synthesize(self._summed(alms, window * emphasis))
        sums = np.zeros((len(masks), len(maps), maps.shape[1], maps.shape[1]))
        for ring, area in enumerate(grid.cell_area):
            values = maps[:, :, ring].astype(float)
            sums += [values * (area * mask[ring]) @ values.mT for mask in masks]
        if not sums[0, 0, -1, -1] > 0:
            raise InputError(NOTHING_TO_FIT)
        area = np.maximum(sums[..., -1:, -1:], 1e-30)
        return sums[..., :-1, :-1] - sums[..., :-1, -1:] * sums[..., -1:, :-1] / area

    def with_coefficients(self, moments: Sequence[np.ndarray], mask: int) -> Cleaning:
        """The least variance within one of the masks of each channel's `moments`."""
        sums = np.array(moments)[:, mask].swapaxes(0, 1)
        # At unit response: else a template that holds the CMB would be used to cancel it.
        cmb = np.column_stack([self.signs.sum(axis=1) * self.smoothing.any(axis=2), np.ones(len(self.targets))])
        weights = least_variance_of(sums, cmb[..., None])
        coefficients = -weights[..., :-1] / np.where(weights[..., -1:] == 0, 1, weights[..., -1:])
        # A template that holds the CMB must weigh the same in Q and U, or E would leak into B.
        shared = self.signs.sum(axis=1) != 0
        return replace(self, coefficients=np.where(shared, coefficients.mean(axis=0), coefficients))

    def with_combination(self, spectra: np.ndarray, combined: np.ndarray, modes_per_bin: int) -> Cleaning:
        """Weights of least variance, and unit response, from cross-spectra (channel, channel, ell) of like size.

        The cleaned maps' spectra hold their noise, their beams and what is left of the foregrounds.
        """
        response, ell = self.response, np.arange(self.lmax + 1)
        unit = self.channel_weights / np.where(response == 0, 1, response)[:, None]
        edges = bin_edges(self.lmax, modes_per_bin, 0.3)
        covariance = np.moveaxis(
            binned(np.einsum("ncl,cdl,mdl->nml", unit, spectra, unit, optimize=True), edges), -1, 0
        )
        usable = combined[:, None] & (self.resolution > 0) & (np.abs(response) > 0.1)
        in_bins = np.logical_and.reduceat(usable, edges[:-1], axis=1).T
        weights = least_variance_of(covariance * in_bins[:, None] * in_bins[..., None], in_bins[..., None])
        smooth = interpolated(weights.T, binned(ell, edges), self.lmax) * usable
        smooth = np.where(smooth.sum(axis=0) > 0.1, smooth, usable)
        if not usable[:, 2:].any(axis=0).all():
            raise InputError("sevem's templates cancel the CMB in the cleaned maps: use differences of channels")
        return replace(self, combination=ratio(smooth, smooth.sum(axis=0)) / np.where(usable, response, 1))
