"""The graph that fits SEVEM's coefficients and weights to inpainted maps, in T or in Q and U."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from cubesep.cube.lazy import lazy_variables, shared_value, task
from cubesep.cube.schema import ROWS
from cubesep.separators import harmonic
from cubesep.separators.confidence import Confidence, confidence_masks
from cubesep.separators.covariances import cross_spectra, masked, sky_weights
from cubesep.separators.coverage import Coverage
from cubesep.separators.resolution import Resolution
from cubesep.separators.sevem import masks, sources
from cubesep.separators.sevem.cleaning import Cleaning
from cubesep.separators.sevem.solution import SEVEMSolution
from cubesep.separators.sevem.templates import FieldOptions, Scheme
from cubesep.sphere.healpix import npix_of
from cubesep.sphere.resample import eroded, pixel_means
from cubesep.sphere.windows import cosine_rise, cut_or_padded, gaussian_beam, ratio, reciprocal

_MODES_PER_BIN = (10_000, 2000)  # the CMB is far above the residuals in T, so chance correlations cost more


class Group:
    """The channels that serve T, or Q and U, and their delayed fit."""

    def __init__(
        self,
        unfitted: SEVEMSolution,
        group: int,
        scheme: Scheme,
        options: FieldOptions,
        alms: Sequence[Any],
        deconvolution: Sequence[np.ndarray],
        coverage: Coverage,
        threshold: float,
    ) -> None:
        self.scheme = scheme
        self._resolution = resolution = Resolution.of(unfitted.dataset)
        names, lmax = unfitted["channel"].values.tolist(), resolution.lmax
        members = [c for c, name in enumerate(names) if name in scheme.channels]
        own = [alms[c] for c in members], [deconvolution[c] for c in members]
        channels = harmonic.Group(group, *own, unfitted["channel_lmax"].isel(channel=members), coverage)
        self._alms, windows, share, common = channels.alms, channels.deconvolution, channels.share, channels.window
        self._kept = {names[c]: task(operator.getitem, unfitted.frozen(f"kept_{c}"), group) for c in members}
        resolutions = unfitted["resolution"].isel(mask_field=group).sel(cleaned=scheme.cleaned).values
        start = _unfitted(scheme, list(self._kept), windows, resolutions)

        self._inside, own_weight = coverage.inside(group), coverage.weight(group, list(self._kept))
        fit_masks = task(masks.fit_masks, share, options.masked_share, list(self._kept.values()), own_weight, lmax)
        weights = task(sky_weights, share, None, own_weight, lmax)
        level = [task(masked, *pair, common, weights) for pair in zip(self._alms, windows, strict=True)]
        spectra, cleaning = task(_summed_over_fields, level), shared_value(start)
        if group:
            free = np.array([template.fwhm_arcmin is None for template in scheme.templates])
            sky_spectra = task(ratio, spectra, common**2)
            cleaning = task(Cleaning.with_best_smoothing, cleaning, sky_spectra, free, options.tilt)
        moments = [
            task(Cleaning.moments, cleaning, self._alms, index, fit_masks, options.tilt)
            for index in range(len(scheme.cleaned))
        ]
        combined = np.isin(scheme.cleaned, scheme.combined)
        self.cleaning, self._other = (
            task(
                Cleaning.with_combination,
                task(Cleaning.with_coefficients, cleaning, moments, mask),
                spectra,
                combined,
                _MODES_PER_BIN[group],
            )
            for mask in range(2)
        )
        self.combined = task(Cleaning.combined, self.cleaning, self._alms, resolution.unfiltered[group])

        # The second detection, on each cleaned map.
        self.left = {}
        for index, (name, at) in enumerate(zip(scheme.cleaned, start.resolution, strict=True)):
            cleaned = task(Cleaning.one, self.cleaning, self._alms, index, at)
            self.left[group, name] = task(
                sources.left_after_cleaning, cleaned, at, threshold, self._kept[name], self._inside
            )
        self.kept_after_cleaning = task(sources.kept_by_all, list(self.left.values()), resolution.nside)

    def _without_holes(self, kept: Sequence[Any]) -> Any:
        nside = self._resolution.nside
        holes = task(
            _kept_by_all, [*(self._kept[name] for name in self.scheme.combined), self.kept_after_cleaning], nside
        )
        return task(
            _kept_by_all, [*kept, task(eroded, holes)], nside
        )  # the output's beam spreads a fill beyond its hole

    def temperature_mask(self, options: masks.SEVEMConfidence) -> Any:
        nside = self._resolution.nside
        return self._without_holes(
            [task(masks.temperature_mask, self._alms, self.cleaning, self._other, options, nside, self._inside)]
        )

    def polarization_mask(self, options: masks.SEVEMConfidence, noise: Any, others: Sequence[Any]) -> Any:
        return self._without_holes(
            [task(_dispersion_mask, self.combined, noise, options, self._resolution, self._inside), *others]
        )


def _unfitted(scheme: Scheme, names: Sequence[str], deconvolution: Sequence[np.ndarray], at: np.ndarray) -> Cleaning:
    """A template has the beam that it is given, or else the widest among its channels' and the cleaned map's."""
    lmax, signs = at.shape[1] - 1, scheme.signs(names)
    transfers = np.array([cut_or_padded(reciprocal(window[0]), lmax) for window in deconvolution])
    beams = []
    for template, sign in zip(scheme.templates, signs, strict=True):
        beam = transfers[sign != 0].min(axis=0)
        last = np.flatnonzero(beam)[-1]
        if template.fwhm_arcmin is not None:
            beam = np.minimum(beam, gaussian_beam(template.fwhm_arcmin, lmax)[len(deconvolution[0]) - 1])
        beams.append(beam * (1 - cosine_rise(0.8 * last, last, lmax)) if last < lmax else beam)
    smoothing = ratio(np.minimum(beams, at[:, None]), at[:, None]) * scheme.serves()[..., None]
    targets = np.array([names.index(name) for name in scheme.cleaned])
    return Cleaning(
        deconvolution, targets, signs, at, smoothing, np.zeros((1, *smoothing.shape[:2])), np.zeros_like(at)
    )


def _summed_over_fields(alms: Sequence[np.ndarray]) -> np.ndarray:
    return np.sum([cross_spectra([alm[field, None] for alm in alms]) for field in range(len(alms[0]))], axis=0)


def _kept_by_all(kept: Sequence[np.ndarray | None], nside: int) -> np.ndarray:
    return np.logical_and.reduce([pixel_means(mask, nside) > 0.5 for mask in kept if mask is not None])


def _dispersion_mask(
    cleaned: np.ndarray,
    noise: np.ndarray | None,
    options: masks.SEVEMConfidence,
    resolution: Resolution,
    inside: np.ndarray | None,
) -> np.ndarray:
    local = Confidence(**options.model_dump(include={"p_filter_arcmin", "p_smoothing_arcmin", "p_threshold"}))
    fields = np.concatenate([cleaned[:1], cleaned])
    return confidence_masks(fields, noise, local, resolution.fwhm_arcmin, resolution.nside, (None, inside), first=1)[0]


def variables(groups: Sequence[Group], dataset: xr.Dataset) -> dict[str, xr.Variable]:
    """The groups' fits in the solution's arrays, which have room for every cleaned channel and template."""
    places = [
        (
            dataset.indexes["cleaned"].get_indexer(group.scheme.cleaned),
            dataset.indexes["template"].get_indexer([template.label for template in group.scheme.templates]),
        )
        for group in groups
    ]
    sizes = {**dataset.sizes, "cell": npix_of(dataset.attrs["nside"])}
    joined = task(_joined, [group.cleaning for group in groups], [g.kept_after_cleaning for g in groups], places, sizes)
    return lazy_variables(
        joined,
        sizes,
        coefficient=("stokes cleaned template", float),
        template_window=("mask_field cleaned template ell", float),
        combination=("mask_field cleaned ell", float),
        kept_after_cleaning=("mask_field cell", bool),
    )


def _joined(
    cleanings: Sequence[Cleaning], kept: Sequence[np.ndarray], places: Sequence[Any], sizes: Mapping[str, int]
) -> dict[str, Any]:
    coefficient = np.zeros([sizes[dim] for dim in ("stokes", "cleaned", "template")])
    windows = np.zeros([sizes[dim] for dim in ("mask_field", "cleaned", "template", "ell")])
    combination = np.zeros_like(windows[:, :, 0])
    for group, (cleaning, (cleaned, templates)) in enumerate(zip(cleanings, places, strict=True)):
        coefficient[ROWS[group], cleaned[:, None], templates] = cleaning.coefficients
        windows[group, cleaned[:, None], templates] = cleaning.smoothing
        combination[group, cleaned] = cleaning.combination
    return {
        "coefficient": coefficient,
        "template_window": windows,
        "combination": combination,
        "kept_after_cleaning": kept,
    }
