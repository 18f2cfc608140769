"""The harmonic ILC and the pixel ILC: weights that are the same over the whole sky. See docs/ilc.md."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import dask.array as da
import numpy as np
from pydantic import Field

from cubesep.cube.lazy import shared_value, task
from cubesep.cube.schema import FIELDS, labels
from cubesep.separators.constrained import Targeted
from cubesep.separators.coverage import Coverage
from cubesep.separators.distinct import if_distinct
from cubesep.separators.harmonic import Group, HarmonicSolution, masked_reach
from cubesep.separators.laws import laws_of
from cubesep.separators.least_variance import least_cross_variance, least_variance_of
from cubesep.separators.resolution import Resolution, channel_reach
from cubesep.separators.solution import Cubes, Solution
from cubesep.sphere.bins import Band
from cubesep.sphere.windows import gaussian_beam, ratio


class _GlobalILC(Targeted):
    version: ClassVar[int] = 1
    solution_type: ClassVar[type[Solution]] = HarmonicSolution

    sky_fraction: float | None = Field(None, gt=0.1, le=1)

    @abstractmethod
    def reach(self, cubes: Cubes, fields: int, lmax: int) -> np.ndarray:
        """The last multipole (field, channel) at which each channel counts, or −1."""

    @abstractmethod
    def weights(self, group: Group, spectra: Sequence[Any], sky_share: Any, bands: Any, fwhm_arcmin: float) -> Any:
        """The delayed weights (field, member, ell) of a group."""

    def _bands(self, reach: np.ndarray, lmax: int) -> list[Band]:
        limits = [ell for one in self.deproject for ell in (one.ell_min, (one.ell_max or lmax) + 1)]
        edges = np.unique(np.clip([2, *limits, *(reach.ravel() + 1)], 2, lmax + 1)).tolist()
        return [Band(None, first, stop - 1) for first, stop in itertools.pairwise(edges)]

    def build(self, cubes: Cubes, resolution: Resolution, fields: int, coverage: Coverage) -> Solution:
        reach = self.reach(cubes, fields, resolution.lmax)
        reach[1:], reach[:, reach[0] < 0] = reach[-1], -1
        bands = self._bands(reach, resolution.lmax)
        used = reach[:, None] >= np.array([band.last for band in bands])[:, None]
        dataset = self.laws(cubes, bands, used).assign(channel_lmax=(("field", "channel"), reach))
        coords = {"field": FIELDS[:fields], "input_field": FIELDS[:fields], "channel": cubes}
        dataset = dataset.assign_coords({name: labels(values) for name, values in coords.items()})
        dataset = dataset.assign_coords(
            ell_min=("band", [b.first for b in bands]), ell_max=("band", [b.last for b in bands])
        )
        dataset = self.described(dataset.isel(channel=reach[0] >= 0), cubes, resolution)
        cubes, laws = {name: cubes[name] for name in dataset["channel"].values}, laws_of(dataset)
        sets, deconvolution = self.fitted_harmonics(dataset["channel_lmax"], cubes)
        alms = if_distinct(sets[0], cubes, fields)
        groups = [Group(g, alms, deconvolution, dataset["channel_lmax"], coverage) for g in range(coverage.groups)]
        parts = []
        for group in groups:
            spectra, shares = zip(
                *(group.spectra(self.sky_fraction, group.own(one)) for one in (alms, *sets[1:])), strict=True
            )
            own = [[(band, field[b][group.members]) for b, band in enumerate(bands)] for field in laws[group.rows]]
            parts.append(self.weights(group, list(spectra), shares[0], shared_value(own), resolution.fwhm_arcmin))
        shape = (fields, fields, len(cubes), resolution.lmax + 1)
        weights = da.from_delayed(task(_on_diagonal, parts, [group.members for group in groups], shape), shape, float)
        return self.finished(
            dataset.assign(weights=(("field", "input_field", "channel", "ell"), weights)), cubes, coverage
        )


class HILC(_GlobalILC):
    """An ILC at each multipole, from the covariance of the multipoles around it.

    >>> from cubesep import Simulation
    >>> sky = Simulation(nside=16, beam_scale=15).sky("planck2015")
    >>> HILC(component="tsz", deproject=["cmb"]).fit(sky).apply(sky).attrs["unit"]
    'Compton y'
    """

    method: ClassVar[str] = "hilc"

    bin_modes: float = Field(10_000, ge=50)
    bin_width: int | None = Field(None, ge=1)

    def reach(self, cubes: Cubes, fields: int, lmax: int) -> np.ndarray:
        return masked_reach(cubes, fields, lmax)

    def weights(self, group: Group, spectra: Sequence[Any], sky_share: Any, bands: Any, fwhm_arcmin: float) -> Any:
        return task(_harmonic_weights, spectra, sky_share, bands, group.reach, self.bin_modes, self.bin_width)


class ILC(_GlobalILC):
    """One weight per channel, which gives the least variance of I, or of Q and U together, at the output's beam."""

    method: ClassVar[str] = "ilc"

    sky_fraction: float | None = Field(1.0, gt=0.1, le=1)

    def reach(self, cubes: Cubes, fields: int, lmax: int) -> np.ndarray:
        return np.where(np.array([channel_reach(cubes, field) for field in range(fields)]) >= lmax, lmax, -1)

    def _bands(self, reach: np.ndarray, lmax: int) -> list[Band]:
        return [Band(None, 2, lmax)]

    def weights(self, group: Group, spectra: Sequence[Any], sky_share: Any, bands: Any, fwhm_arcmin: float) -> Any:
        beam = gaussian_beam(fwhm_arcmin, group.window.size - 1)[group.rows.start]
        return task(_pixel_weights, spectra, sky_share, bands, ratio(beam, group.window) ** 2)


def _by_field(spectra: Sequence[np.ndarray], fields: int) -> np.ndarray:
    """Sums over m (set, field, ell, channel, channel), from each set's cross-spectra of all fields and channels."""
    sums = np.array(spectra) * (2 * np.arange(spectra[0].shape[-1]) + 1)
    channels = sums.shape[1] // fields
    return np.einsum("sfcfdl->sflcd", sums.reshape(len(sums), fields, channels, fields, channels, -1))


def _solved(covariances: np.ndarray, laws: np.ndarray, modes: float) -> np.ndarray:
    """From the covariances of the full mission alone, or of a half-sum and a half-difference."""
    if len(covariances) == 1:
        return least_variance_of(covariances[0], laws)
    return least_cross_variance(covariances[0], covariances[1], laws, modes)


def _harmonic_weights(
    spectra: Sequence[np.ndarray], sky_share: float, bands: Any, reach: np.ndarray, modes: float, width: int | None
) -> np.ndarray:
    sums = _by_field(spectra, len(bands))
    weights = np.zeros((len(bands), reach.size, sums.shape[2]))
    for field, own in enumerate(bands):
        for band, laws in own:
            used, ell = np.flatnonzero(reach >= band.last), np.arange(band.first, band.last + 1)
            end = reach[used].min() + 1
            if width:
                starts = ell - (ell - 2) % width
                starts, stops = np.clip(starts, 2, max(2, end - width)), np.minimum(starts + width, end)
            else:  # equally many modes below and above, as far as the channels reach
                span = np.maximum(modes / sky_share, 0.2 * ell**2)
                below = np.clip(ell**2 - span / 2, 4, np.maximum(4, end**2 - span))
                starts, stops = np.sqrt(below).astype(int), np.minimum(np.ceil(np.sqrt(below + span)).astype(int), end)
            ranges, which = np.unique([starts, stops], axis=1, return_inverse=True)
            part = sums[:, field][..., used[:, None], used]
            covariances = np.stack([part[:, start:stop].sum(axis=1) for start, stop in ranges.T], axis=1)
            solved = _solved(covariances, laws[used], sky_share * float(np.diff(ranges**2, axis=0).min()))
            weights[field, used[:, None], ell] = solved[which.ravel()].T
    return weights


def _pixel_weights(spectra: Sequence[np.ndarray], sky_share: float, bands: Any, squared: np.ndarray) -> np.ndarray:
    """By Parseval's theorem, sums over the pixels are sums over the modes."""
    covariances = np.einsum("sflcd,l->scd", _by_field(spectra, len(bands)), squared)
    modes = sky_share * len(bands) * squared.size**2
    return np.array([_solved(covariances, own[0][1], modes)[:, None] * (squared > 0) for own in bands])


def _on_diagonal(parts: Sequence[np.ndarray], members: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    weights = np.zeros(shape)
    for field, own in enumerate(itertools.chain(*parts)):
        weights[field, field, members[field > 0]] = own
    return weights
