"""SMICA's options, and the graph that fits it."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field

from cubesep.cube.lazy import lazy_variables, shared_value, task, whole_block
from cubesep.cube.schema import FIELDS, labels
from cubesep.errors import InputError
from cubesep.options import Options
from cubesep.separators.base import check_known, cleaned_noise, with_mask
from cubesep.separators.confidence import Confidence, confidence_masks
from cubesep.separators.constrained import Constrained
from cubesep.separators.coverage import Coverage
from cubesep.separators.distinct import if_distinct
from cubesep.separators.gains import reference_channel
from cubesep.separators.harmonic import Group, masked_reach, weighted_sum
from cubesep.separators.laws import laws_of
from cubesep.separators.resolution import Resolution, cmb_channels
from cubesep.separators.smica import preparation, steps
from cubesep.separators.smica.matching import Data
from cubesep.separators.smica.solution import SMICASolution
from cubesep.separators.smica.steps import Bins, Choices
from cubesep.separators.solution import Solution, channel_harmonics, full_maps, with_offset
from cubesep.sphere.alm import alm_size
from cubesep.sphere.bins import bin_centres, bin_edges, bin_limits, interpolated
from cubesep.sphere.detection import find_sources
from cubesep.sphere.windows import reciprocal

_MODES_PER_BIN = 800
_MODES_PER_ROW = 8
_STEPS = ("calibration", "foregrounds", "spectra")
_VARIABLES = {
    "weights": ("field input_field channel ell", float),
    "cmb_spectrum": ("field ell_bin", float),
    "cmb_error": ("field ell_bin", float),
    "noise_spectrum": ("field channel ell_bin", float),
    "noise_error": ("field channel ell_bin", float),
    "mixing": ("field channel template", float),
    "mixing_error": ("field channel template", float),
    "foreground_spectra": ("field template input_field other_template ell_bin", float),
    "bin_window": ("mask_field ell", float),
    "mismatch": ("mask_field ell_bin", float),
    "expected_mismatch": ("mask_field ell_bin", float),
    "modelled": ("mask_field ell_bin", bool),
    "rank": ("mask_field", np.int64),
    "predicted_error": ("mask_field template", float),
    "converged": ("mask_field step", bool),
}


class FieldOptions(Options):
    """What can differ between temperature and polarization."""

    rank: int | None = Field(None, ge=1, le=steps.LARGEST_RANK)
    foreground_lmax: int | None = Field(None, ge=2)
    model_lmax: int | None = Field(None, ge=2)
    sky_fraction: float | None = Field(None, gt=0.1, le=1)


class Calibration(Options):
    reference: str | None = None
    rank: int | None = Field(None, ge=1, le=steps.LARGEST_RANK)
    sky_fraction: float = Field(0.6, gt=0.1, le=1)


class SMICAConfidence(Confidence):
    galactic_share: float = Field(0.1, ge=0, lt=1)
    p_latitude_deg: float | None = Field(None, ge=0, lt=90)


class SMICA(Constrained):
    """The spectral matching of Appendix D, for T and for E and B together. See docs/smica.md.

    >>> from cubesep import Simulation
    >>> sky = Simulation(nside=16, beam_scale=15).sky("planck2015")
    >>> SMICA(t={"rank": 3}).fit(sky)["weights"].dims
    ('field', 'input_field', 'channel', 'ell')
    """

    method: ClassVar[str] = "smica"
    version: ClassVar[int] = 2
    solution_type: ClassVar[type[Solution]] = SMICASolution

    rank: int | None = Field(None, ge=1, le=steps.LARGEST_RANK)
    t: FieldOptions = FieldOptions()
    p: FieldOptions = FieldOptions()
    recalibrate: bool = True
    calibration: Calibration = Calibration()
    source_threshold: float = Field(10.0, ge=4)
    filled_share: float = Field(0.05, ge=0, le=0.5)
    iterations: int = Field(400, ge=1, le=100_000)
    confidence: SMICAConfidence = SMICAConfidence()

    def build(
        self, cubes: Mapping[str, xr.Dataset], resolution: Resolution, fields: int, coverage: Coverage
    ) -> Solution:
        dataset, edges = self._layout(cubes, resolution.lmax, fields)
        dataset = self.described(dataset, cubes, resolution)
        cubes = {name: cubes[name] for name in dataset["channel"].values}
        alms, deconvolution = channel_harmonics(dataset["channel_lmax"], full_maps(cubes), cubes)
        whole, laws = if_distinct(map(whole_block, alms), cubes, fields), laws_of(dataset)
        groups = [
            _Group(edges, g, whole, deconvolution, dataset["channel_lmax"], coverage) for g in range(coverage.groups)
        ]
        sources = self._sources(groups[0], cubes)
        groups[0].alms = [task(operator.sub, alm, part) for alm, part in zip(groups[0].alms, sources, strict=True)]

        calibration = self._calibration(groups[0], cubes)
        fits = [
            task(
                _fit,
                group.data(options.sky_fraction),
                group.bins,
                group.members,
                calibration,
                resolution.transfer[group.rows.start],
                Choices(
                    options.rank or self.rank, options.foreground_lmax or lmax, options.model_lmax, self.iterations
                ),
                shared_value([[one[group.members] for one in field] for field in laws[group.rows]]),
            )
            for group, options, lmax in zip(groups, (self.t, self.p), (300, 150), strict=False)
        ]
        joined = task(
            _joined, fits, [group.members for group in groups], [g.window for g in groups], dict(dataset.sizes)
        )
        by_channel = dict.fromkeys(("calibration", "calibration_error", "gain"), ("channel", float))
        dataset = dataset.assign(
            lazy_variables(joined, dataset.sizes, **_VARIABLES)
            | lazy_variables(calibration, dataset.sizes, **by_channel)
        )

        unmasked = SMICASolution(dataset)
        windows = unmasked.windows(deconvolution)
        result = task(
            _cleaned, windows, whole, sources, calibration, groups[0].share, self.filled_share, resolution.nside
        )
        cleaned, offset = (task(operator.getitem, result, index) for index in range(2))
        masks = self._masks(cleaned, cleaned_noise(unmasked, cubes), groups, resolution, cubes)
        fitted = da.from_delayed(cleaned, (fields, alm_size(resolution.lmax)), np.complex64)
        return SMICASolution(with_mask(with_offset(dataset, offset), masks, coverage), fitted)

    def _layout(self, cubes: Mapping[str, xr.Dataset], lmax: int, fields: int) -> tuple[xr.Dataset, np.ndarray]:
        """The bins, and how far each channel is read. Two frequencies go all the way, whatever their beams."""
        least = _MODES_PER_ROW * len(cubes) * min(fields, 2)
        if (lmax + 1) ** 2 < least:
            raise InputError(f"smica needs ℓmax ≥ {math.isqrt(least)} for {len(cubes)} channels, but has {lmax}")
        edges = bin_edges(lmax, max(least, min(_MODES_PER_BIN, lmax**2 // 10)), 0.2)
        reach = masked_reach(cubes, fields, lmax)
        for row in reach:
            row[~Bins(edges, row).used[0]] = -1
        reach[:, reach[0] < 0] = -1
        counts = (reach >= 0).sum(axis=1)
        for label, rank, count in (
            ("calibration.rank", self.calibration.rank, counts[0]),
            ("rank", self.t.rank or self.rank, counts[0]),
            ("rank", (self.p.rank or self.rank) if fields > 1 else None, counts[-1]),
        ):
            if rank and rank >= count:
                names = ", ".join(np.array(list(cubes))[reach[0 if count == counts[0] else -1] >= 0])
                raise InputError(f"too few channels: smica's {label} {rank} needs {rank + 1}, but it has {names}")
        templates = np.arange(1, min(counts[0] - 1, steps.LARGEST_RANK) + 1)
        coords: dict[str, Any] = dict.fromkeys(("field", "input_field"), labels(FIELDS[:fields]))
        coords |= {"channel": labels(cubes), "template": templates, "other_template": templates, "step": labels(_STEPS)}
        coords |= {"ell_bin": bin_centres(edges), **bin_limits("ell_bin", edges)}
        laws = self.laws(
            cubes, Bins(edges, reach[0]).bands, np.array([Bins(edges, row).used for row in reach]), "ell_bin"
        )
        dataset = laws.assign(channel_lmax=(("field", "channel"), reach)).assign_coords(coords)
        return dataset.isel(channel=reach[0] >= 0), edges

    def _sources(self, group: _Group, cubes: Mapping[str, xr.Dataset]) -> list[Any]:
        """Each channel's harmonics of the sources that are bright in any of the CMB channels."""
        transfers = [reciprocal(window[0]) for window in group.deconvolution]
        searched = [list(cubes).index(name) for name in cmb_channels(cubes, 0)]
        found = [task(find_sources, group.alms[c], transfers[c], self.source_threshold, group.inside) for c in searched]
        angles = task(preparation.merged_positions, found, min((transfers[c] for c in searched), key=np.sum))
        return [
            task(preparation.source_harmonics, *pair, angles, group.inside)
            for pair in zip(group.alms, transfers, strict=True)
        ]

    def _calibration(self, group: _Group, cubes: Mapping[str, xr.Dataset]) -> Any:
        options, ones = self.calibration, np.ones(len(cubes))
        if not self.recalibrate:
            return shared_value(
                {"calibration": ones, "calibration_error": ones * np.nan, "gain": ones, "converged": True}
            )
        freq_ghz = [cube.attrs["freq_ghz"] for cube in cubes.values()]
        reference = options.reference or list(cubes)[reference_channel(freq_ghz)]
        check_known([reference], cubes)
        data = task(Data.part, group.data(options.sky_fraction), group.bins.used.all(axis=1))
        return task(steps.calibration, data, list(cubes).index(reference), options.rank, self.iterations)

    def _masks(
        self,
        cleaned: Any,
        noise: Any,
        groups: Sequence[_Group],
        resolution: Resolution,
        cubes: Mapping[str, xr.Dataset],
    ) -> Any:
        options, galactic = self.confidence, next(iter(cubes.values())).attrs["frame"] == "galactic"
        if options.p_latitude_deg and not galactic:
            raise InputError("confidence.p_latitude_deg needs Galactic maps: remove it")
        latitude = 7.0 * galactic if options.p_latitude_deg is None else options.p_latitude_deg
        share, inside = groups[0].share, [group.inside for group in groups]
        masks = task(confidence_masks, cleaned, noise, options, resolution.fwhm_arcmin, resolution.nside, inside)
        return task(preparation.enlarged_masks, masks, share, max(options.galactic_share, self.filled_share), latitude)


class _Group(Group):
    def __init__(self, edges: np.ndarray, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.bins = Bins(edges, self.reach)

    def data(self, fraction: float | None) -> Any:
        spectra, share_of_modes = self.spectra(fraction)
        return task(Bins.data, self.bins, spectra, self.window, share_of_modes)


def _fit(
    data: Data,
    bins: Bins,
    members: np.ndarray,
    calibration: Mapping[str, Any],
    output: np.ndarray,
    choices: Choices,
    laws: Any,
) -> dict[str, Any]:
    gain = np.tile(calibration["gain"][members], data.fields)
    result = steps.spectra_and_weights(
        Data(data.covariance / gain / gain[:, None], data.modes, data.fields), bins, output, choices, laws
    )
    smooth = interpolated(result["weights"], bins.centres, output.size - 1)
    weights = smooth.reshape(data.fields, -1, data.fields, output.size).transpose(2, 0, 1, 3)
    return result | {
        "weights": weights,
        "converged": [calibration["converged"] or data.fields > 1, *result["converged"]],
    }


def _joined(
    fits: Sequence[Mapping[str, Any]],
    members: Sequence[np.ndarray],
    windows: Sequence[np.ndarray],
    sizes: Mapping[str, int],
) -> dict[str, np.ndarray]:
    """T's results and P's in the solution's arrays, which have room for every field, channel and template."""
    joined = {}
    for name, (dims, _) in _VARIABLES.items():
        joined[name] = np.full([sizes[dim] for dim in dims.split()], 0.0 if name == "weights" else np.nan)
        for group, fit in enumerate(fits):
            values = np.asarray(windows[group] if name == "bin_window" else fit[name])
            values = values[None] if dims.startswith("mask_field") else values
            places = [
                np.flatnonzero(members[group]) if dim == "channel" else np.arange(size) + group * dim.endswith("field")
                for dim, size in zip(dims.split(), values.shape, strict=True)
            ]
            joined[name][np.ix_(*places)] = values
    return joined


def _cleaned(
    windows: np.ndarray,
    alms: Sequence[np.ndarray],
    sources: Sequence[np.ndarray],
    calibration: Mapping[str, Any],
    share: np.ndarray,
    filled_share: float,
    nside: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The harmonics of the cleaned sky, and the part of them that is an offset."""
    windows = windows / calibration["gain"][:, None]
    cleaned = weighted_sum(windows, alms)
    offset = np.zeros_like(cleaned)
    offset[:1] = -weighted_sum(windows, sources)
    if filled_share:
        offset[:1] += preparation.plane_fill(cleaned[:1] + offset[:1], share, filled_share, nside)
    return cleaned + offset, offset
