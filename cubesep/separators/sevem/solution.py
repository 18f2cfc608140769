"""SEVEM's frozen holes, coefficients and weights, and the products that they give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, map_rows, maps_of, shared_value, task, whole_block
from cubesep.cube.schema import ROWS, leading_labels, split_maps
from cubesep.errors import InputError
from cubesep.separators.resolution import Resolution
from cubesep.separators.sevem.cleaning import Cleaning
from cubesep.separators.sevem.sources import COLUMNS
from cubesep.separators.solution import Cubes, Maps, Solution
from cubesep.sphere.alm import alm_size, filtered, lmax_of
from cubesep.sphere.dipole import dipole_harmonics, fit_dipole
from cubesep.sphere.healpix import analyse, nside_of, synthesize
from cubesep.sphere.inpaint import Inpainter
from cubesep.sphere.resample import pixel_means
from cubesep.sphere.windows import cosine_rise, cut_or_padded, high_pass, ratio
from cubesep.theory.spectra import fiducial_spectra

_FILLED_NSIDE = 128  # a fill from finer pixels would carry their noise to the large scales
_ARRAYS = ("template_sign", "resolution", "template_window", "coefficient", "combination")


class SEVEMSolution(Solution):
    """`coefficient` (stokes, cleaned, template) and `combination` (mask_field, cleaned, ell). See docs/sevem.md."""

    def edited(self, maps: Maps) -> Maps:
        for index, name in enumerate(maps):
            if maps[name].sizes["cell"] != self[f"kept_{index}"].shape[1]:
                raise InputError(f"channel {name} must have the Nside that it was fitted at, as its holes are pixels")
        whole = super().edited(maps)
        return {name: inpainted(one, self.frozen(f"kept_{index}")) for index, (name, one) in enumerate(whole.items())}

    def combine(self, alms: Sequence[da.Array], deconvolution: Sequence[np.ndarray]) -> da.Array:
        resolution = Resolution.of(self.dataset)
        bright = task(_coarse_inpainter, self.frozen("kept_for_filter")) if "kept_for_filter" in self.dataset else None
        return self.for_each_sky(_clean_sky, alms, task(tuple, [self._cleanings(deconvolution), resolution, bright]))

    def finish(self, maps: da.Array) -> da.Array:
        return _filled_lazily(maps, self.frozen("kept_after_cleaning"))

    def _cleanings(self, deconvolution: Sequence[np.ndarray]) -> Any:
        targets = self.dataset.indexes["channel"].get_indexer(self["cleaned"].values)
        arrays = [self.frozen(name) for name in _ARRAYS]
        return task(_cleanings, shared_value(deconvolution), self["channel_lmax"].values, targets, *arrays)

    def product_kinds(self) -> dict[str, str]:
        tables = {name: name for name in ("coefficients", "sources")}
        return {f"cleaned_{name}": "cleaned" for name in self["cleaned"].values} | tables

    def _cleaned(self, name: str, cubes: Cubes) -> xr.Dataset:
        """One cleaned frequency map, with its splits."""
        index, nside = self.dataset.indexes["cleaned"].get_loc(name), self.dataset.attrs["nside"]
        groups = np.flatnonzero(self["is_cleaned"].values[:, index]).tolist()
        leading = leading_labels(cubes[name]) or {"split": ["full"]}

        def cleaned(split: str) -> Any:
            alms, deconvolution = self.read({name: split_maps(cube, split) for name, cube in cubes.items()}, cubes)
            return task(_one_channel, self._cleanings(deconvolution), list(map(whole_block, alms)), index, groups)

        dipole = task(stray_dipole, cleaned("full"), self.frozen("mask"), nside)
        shape = (ROWS[groups[-1]].stop, alm_size(self.dataset.attrs["lmax"]))
        alms = [
            da.from_delayed(task(np.add, cleaned(split), dipole), shape, np.complex64) for split in leading["split"]
        ]
        transfer = self["resolution"].values[[0, -1, -1], index]
        width = max(cubes[name].attrs["fwhm_arcmin"], self.dataset.attrs["fwhm_arcmin"])
        described = {"channel": name, "freq_ghz": cubes[name].attrs["freq_ghz"], "fwhm_arcmin": width}
        maps, mask = self.finish(maps_of(da.stack(alms), nside)), self["mask"].isel(mask_field=slice(groups[-1] + 1))
        if groups == [1]:  # cleaned in Q and U only
            maps, mask = maps * np.array([[np.nan], [1], [1]], np.float32), mask * np.array([[False], [True]])
        return self.cube(maps, leading, transfer, **described).assign(mask=mask)

    def _coefficients(self, *_: Any) -> xr.Dataset:
        """Tables 7 to 9."""
        return self["coefficient"].where(self["serves"]).reset_coords(drop=True).to_dataset()

    def _sources(self, *_: Any) -> xr.Dataset:
        columns = self["sources"].reset_coords(drop=True).to_dataset("column")
        for name, unit in COLUMNS.items():
            columns[name].attrs["units"] = unit
        return columns.assign_coords(channel=self["channel"].values).drop_attrs(deep=False)

    def catalog(self) -> Any:
        """The sources, as a pandas table: the most significant first."""
        table: Any = self["sources"].dropna("source").to_pandas()
        table["channel"] = self["channel"].values[table.pop("channel_index").astype(int)]
        return table.astype({"polarized": bool, "after_cleaning": bool})


def inpainted(maps: xr.DataArray, kept: Any) -> xr.DataArray:
    """Maps with the holes of delayed masks (mask_field, cell) filled."""
    return maps.copy(data=_filled_lazily(as_lazy(maps), kept))


def _filled_lazily(maps: da.Array, kept: Any) -> da.Array:
    return map_rows(_filled, maps.shape[-2:], np.float32, maps, task(_inpainters, kept))


def _inpainters(kept: np.ndarray) -> list[Inpainter | None]:
    return [None if mask.all() else Inpainter(mask != 0) for mask in kept]


def _filled(maps: np.ndarray, inpainters: Sequence[Inpainter | None]) -> np.ndarray:
    maps = np.array(maps, np.float32, copy=any(inpainters) or None)
    for rows, inpainter in zip(ROWS, inpainters, strict=False):
        if inpainter:
            inpainter.fill(maps[..., rows, :])
    return maps


def _cleanings(
    deconvolution: Sequence[np.ndarray], limits: np.ndarray, targets: np.ndarray, signs: np.ndarray, *arrays: np.ndarray
) -> list[tuple[np.ndarray, Cleaning]]:
    """For T and for P: the channels that it reads, and what it does with them."""
    resolution, smoothing, coefficients, combination = arrays
    cleanings = []
    for group, rows in enumerate(ROWS[: 1 + (max(map(len, deconvolution)) > 1)]):
        members = np.flatnonzero(limits[rows.start] >= 0)
        windows = [deconvolution[c][rows] for c in members.tolist()]
        places = np.searchsorted(members, targets).clip(max=members.size - 1)  # any, for one that is not cleaned here
        fitted = (resolution[group], smoothing[group], coefficients[rows], combination[group])
        cleanings.append((members, Cleaning(windows, places, signs[:, members], *fitted)))
    return cleanings


def _coarse_inpainter(kept: np.ndarray) -> Inpainter:
    return Inpainter(pixel_means(kept, min(nside_of(kept.size), _FILLED_NSIDE)) > 0.5)


def _clean_sky(frozen: tuple[Any, Resolution, Inpainter | None], alms: Sequence[np.ndarray]) -> np.ndarray:
    cleanings, resolution, bright = frozen
    parts = [
        cleaning.combined([alms[c][rows] for c in members], resolution.unfiltered[rows.start])
        for (members, cleaning), rows in zip(cleanings, ROWS, strict=False)
    ]
    if bright and len(parts) > 1:  # the filter would spread the Galaxy's residuals
        nside, lmax, taper = resolution.nside, resolution.lmax, np.ones(resolution.lmax + 1)
        if nside > _FILLED_NSIDE:
            nside, lmax = _FILLED_NSIDE, min(lmax, 2 * _FILLED_NSIDE)
            taper = 1 - cosine_rise(_FILLED_NSIDE, 2 * _FILLED_NSIDE, lmax)
        maps = synthesize(filtered(parts[1], taper), nside)
        filled = maps.copy()
        bright.fill(filled)
        parts[1] += filtered(analyse(filled - maps, lmax), cut_or_padded(taper, resolution.lmax))
    total = np.concatenate(parts)
    return filtered(total, high_pass(resolution.high_pass, resolution.lmax)[: len(total)]) if bright else total


def _one_channel(cleanings: Any, alms: Sequence[np.ndarray], index: int, groups: Sequence[int]) -> np.ndarray:
    """With unit response to the CMB. A field in which the channel is not cleaned stays zero."""
    total = np.zeros((ROWS[groups[-1]].stop, alm_size(cleanings[0][1].lmax)), np.complex64)
    for group in groups:
        members, cleaning = cleanings[group]
        window = ratio(cleaning.resolution[index], cleaning.response[index])
        total[ROWS[group]] = cleaning.one([alms[c][ROWS[group]] for c in members], index, window)
    return total


def stray_dipole(cleaned: np.ndarray, masks: np.ndarray, nside: int) -> np.ndarray:
    """The harmonics (field, lm) that remove T's monopole and dipole outside the mask."""
    offset, lmax = np.zeros_like(cleaned), lmax_of(cleaned.shape[1])
    if masks[0].any():
        fitted = fit_dipole(synthesize(cleaned[:1], nside)[0], masks[0] != 0, fiducial_spectra(lmax)[0])
        offset[0] = -dipole_harmonics(fitted, lmax)
    return offset
