"""Correlations of a cleaned sky with foreground templates (Section 5, Table 2)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field

from cubesep.cube.lazy import as_lazy, map_rows, shared_value, task, whole_block
from cubesep.cube.masks import analysis_masks, own_masks
from cubesep.cube.passes import gathered
from cubesep.cube.resolution import downgrade_of, fwhm_of, is_high_passed
from cubesep.cube.schema import channels_of, common_frame, labels, mask_fields, split_maps, validate
from cubesep.cube.splits import half_difference, pairs_of
from cubesep.errors import InputError, unknown_name
from cubesep.options import HighPass, Listed, Nside
from cubesep.sphere.downgrade import Downgrade
from cubesep.sphere.footprint import cached_extender, extend_all, own_footprints
from cubesep.sphere.healpix import analyse, nside_of
from cubesep.sphere.masks import check_enough_sky, union_of
from cubesep.sphere.resample import pixel_means
from cubesep.sphere.windows import gaussian_transfer
from cubesep.stats.base import Analysis, paired_maps
from cubesep.stats.gaps import Gaps

_PAPERS_NSIDE, _PAPERS_FWHM_ARCMIN, _PAPERS_HIGH_PASS = 256, 60.0, (20, 40)
_NOTABLE_SIGMAS = 3


class Templates(Analysis):
    """Eq. 3 between a map and each template, in T, in P and in high-passed P, with errors from the ensembles.

    `channels` are templates from the sky: a channel, or the difference of two as "K-Ka". With no template at all,
    the differences of the two lowest and of the two highest channels serve.
    """

    analysis: ClassVar[str] = "templates"
    version: ClassVar[int] = 2
    needs: ClassVar[tuple[str, ...]] = ("cmb", "mc_cmb", "mc_noise")
    wants: ClassVar[tuple[str, ...]] = ("sky", "maps")

    channels: Annotated[tuple[str, ...], Listed] = ()
    nside: Nside | None = None
    fwhm_arcmin: float | None = Field(None, ge=0)
    high_pass: HighPass | None = None

    def run(  # type: ignore[override]
        self,
        cmb: xr.Dataset,
        mc_cmb: xr.Dataset,
        mc_noise: xr.Dataset | None = None,
        *,
        mask: Any = None,
        sky: xr.DataTree | None = None,
        maps: Mapping[str, xr.Dataset] | None = None,
    ) -> xr.Dataset:
        """`sky` holds the `channels`. `maps` are more templates, from `cmb_from_arrays`; their masks count too."""
        data, signal, noise = paired_maps(self.analysis, cmb, mc_cmb, mc_noise)
        templates = self._templates(channels_of(sky) if sky else {}, maps or {})
        cubes = [cube for terms in templates.values() for cube in terms]
        common_frame(
            {"the CMB map": cmb.attrs["frame"]} | {name: one[0].attrs["frame"] for name, one in templates.items()}
        )
        polarized = len(data) > 1 and any(_stokes(terms) > 1 for terms in templates.values())
        stokes = 3 if polarized else 1
        steps = self._steps(cmb, cubes, polarized)
        lowered = {
            name: [
                downgrade_of(cube, steps["T"].nside, steps["T"].fwhm_arcmin, who=f"template {name}") for cube in terms
            ]
            for name, terms in templates.items()
        }
        analysed = analysis_masks(cmb, mask, stokes)
        gaps, kept = Gaps(analysed, cmb), [task(Downgrade.masks, steps["T"], analysed)]
        data, skies = gaps.zeroed(data), gaps.zeroed(signal + noise)
        kept += [
            task(Downgrade.masks, lowered[name][0], own_masks(cube, min(stokes, cube.sizes["stokes"])))
            for name, cube in (maps or {}).items()
            if "mask" in cube
        ]
        masks, standard, noise_r = task(check_enough_sky, task(union_of, kept, len(mask_fields(stokes)))), [], []
        for name, terms in templates.items():
            rows = min(stokes, _stokes(terms))
            full = [task(_continued, whole_block(as_lazy(split_maps(cube))[:rows]), analysed) for cube in terms]
            standard.append(task(_unit_vectors, full, lowered[name], steps, masks, name))
            pairs = [pair for pair in pairs_of(cmb) if all(pair in pairs_of(cube) for cube in terms)]
            if pairs and name not in (maps or {}):
                own, *halves = (as_lazy(half_difference(cube, pairs[0]))[:rows] for cube in (cmb, *terms))
                own, halves = (
                    whole_block(gaps.zeroed(own)),
                    [task(_continued, whole_block(h), analysed) for h in halves],
                )
                found = task(
                    _shared_noise, [whole_block(data[:rows]), own], [full, halves], lowered[name], steps, masks
                )
                noise_r.append(da.from_delayed(found, (len(steps),), float))
            else:
                noise_r.append(da.full(len(steps), 0.0 if name in (maps or {}) else np.nan))

        shape, shared = (len(templates), len(steps)), (shared_value(steps), masks, task(list, standard))
        value, members = (
            map_rows(_correlations, shape, float, one[:, :stokes], *shared) for one in (data[None], skies)
        )
        value, members = value[0], gathered(members)
        dims = ("template", "signal")
        variables = {
            "r": (dims, value),
            "noise_r": (dims, da.stack(noise_r)),
            "sigma": (dims, members.std(axis=0, ddof=1)),
            "pte": (dims, da.where(da.isnan(value), np.nan, (abs(members) >= abs(value)).mean(axis=0))),
            "ensemble": (("realization", *dims), members),
        }
        coords = {"template": labels(templates), "signal": labels(steps), "realization": mc_cmb["realization"].values}
        return xr.Dataset(variables, coords, {"nside": steps["T"].nside, "fwhm_arcmin": steps["T"].fwhm_arcmin})

    def summary(self, result: xr.Dataset) -> str:
        noise_r = result["noise_r"].values
        # An estimate of the shared noise can scatter as much as r does.
        sigmas = np.abs(result["r"].values - np.nan_to_num(noise_r)) / result["sigma"].values
        sigmas /= np.where(np.abs(noise_r) > 0, np.sqrt(2), 1)
        notable = [
            f"{result['template'].values[i]} in {result['signal'].values[j]} at {sigmas[i, j]:.1f}σ"
            + " (which may be their shared noise: splits would tell)" * bool(np.isnan(noise_r[i, j]))
            for i, j in np.argwhere(sigmas > _NOTABLE_SIGMAS)
        ]
        return f"the map is correlated with {', '.join(notable)}." if notable else ""

    def _templates(self, sky: Mapping[str, xr.Dataset], maps: Mapping[str, xr.Dataset]) -> dict[str, list[xr.Dataset]]:
        """Each template's cube, and the one to subtract from it if it is a difference."""
        known = {f"{a}-{b}": [sky[a], sky[b]] for a in sky for b in sky if a != b} | {a: [sky[a]] for a in sky}
        names = self.channels or (() if maps else _outer_differences(sky))
        if not sky and (names or not maps):
            raise InputError("templates needs the sky for its `channels`, or templates of its own as `maps`")
        for name in names:
            if name not in known:
                raise unknown_name(
                    "channel of a template", next(n for n in [*name.split("-"), name] if n not in sky), sky
                )
        for name, cube in maps.items():
            validate(cube if isinstance(cube, xr.Dataset) else xr.Dataset(), f"template {name}")
        return {name: known[name] for name in names} | {name: [cube] for name, cube in maps.items()}

    def _steps(self, cmb: xr.Dataset, templates: Sequence[xr.Dataset], polarized: bool) -> dict[str, Downgrade]:
        """How the map becomes each signal. One that is already high-passed has no unfiltered P."""
        nside = self.nside or min(_PAPERS_NSIDE, *(cube.attrs["nside"] for cube in (cmb, *templates)))
        fwhm = self.fwhm_arcmin
        if fwhm is None:
            fwhm = max(
                _PAPERS_FWHM_ARCMIN, downgrade_of(cmb, nside, who=self.analysis).fwhm_arcmin, *map(fwhm_of, templates)
            )
        step = downgrade_of(cmb, nside, fwhm, who=self.analysis)
        if not polarized:
            return {"T": step}
        if is_high_passed(cmb):
            return {"T": step, "P_high_pass": step}
        # Where the beam has removed those multipoles, the filter moves down to the ones that are left.
        end = min(_PAPERS_HIGH_PASS[1], max(4, int(np.count_nonzero(step.transfer[0] > 0.5 * step.transfer[0, 2]))))
        filtered = downgrade_of(cmb, nside, fwhm, self.high_pass or (end // 2, end), self.analysis)
        return {"T": step, "P": step, "P_high_pass": filtered}


def _stokes(cubes: Sequence[xr.Dataset]) -> int:
    return min(cube.sizes["stokes"] for cube in cubes)


def _outer_differences(sky: Mapping[str, xr.Dataset]) -> list[str]:
    """Synchrotron and dust with no CMB, from all the channels and from the polarized ones."""
    every = sorted(sky, key=lambda name: sky[name].attrs["freq_ghz"])
    groups = [names for names in (every, [name for name in every if sky[name].sizes["stokes"] > 1]) if len(names) > 1]
    return list(dict.fromkeys(f"{names[a]}-{names[b]}" for names in groups for a, b in ((0, 1), (-1, -2))))


def _continued(maps: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """A template beyond its footprint, whose edge would be smoothed into a rim. What the masks keep stays as it is."""
    nside, extenders = nside_of(maps.shape[1]), []
    for footprint, mask in zip(own_footprints(maps), kept, strict=False):
        fixed = None if footprint is None else footprint | (pixel_means(mask, nside) > 0)
        extenders.append(None if fixed is None or fixed.all() else cached_extender(fixed))
    return extend_all(maps, extenders)


def _vectors(maps: np.ndarray, steps: Mapping[str, Downgrade], masks: np.ndarray) -> dict[str, np.ndarray]:
    """Each signal's unmasked pixels, with Q and U end to end, less their mean."""
    changing = [step for step in steps.values() if step.changes_maps]
    alm, vectors = analyse(maps, changing[0].lmax) if changing else None, {}
    for signal, step in steps.items():
        rows, kept = (slice(1), masks[0]) if signal == "T" else (slice(1, 3), masks[-1])
        if signal == "T" or len(maps) > 1:
            values = step.maps(maps, alm, rows)[:, kept].astype(float).ravel()
            vectors[signal] = values - values.mean()
    return vectors


def _template_vectors(
    terms: Sequence[np.ndarray], own: Sequence[Downgrade], steps: Mapping[str, Downgrade], masks: np.ndarray
) -> dict[str, np.ndarray]:
    # A template gets the map's beam and filter, but keeps its own monopole and dipole.
    target, parts = gaussian_transfer(steps["T"].fwhm_arcmin, steps["T"].nside, steps["T"].lmax)[0], []
    for maps, step in zip(terms, own, strict=True):
        wanted = {signal: np.array([target, *one.transfer[1 : len(maps)]]) for signal, one in steps.items()}
        parts.append(_vectors(maps, {signal: replace(step, transfer=wanted[signal]) for signal in steps}, masks))
    return {signal: values - sum(part[signal] for part in parts[1:]) for signal, values in parts[0].items()}


def _shared_noise(
    cmb: Sequence[np.ndarray],
    template: Sequence[Sequence[np.ndarray]],
    own: Sequence[Downgrade],
    steps: Mapping[str, Downgrade],
    masks: np.ndarray,
) -> np.ndarray:
    """The part of r that a channel's noise makes by being in the map too. Each is given as (full, half-difference)."""
    x, x_noise = (_vectors(maps, steps, masks) for maps in cmb)
    y, y_noise = (_template_vectors(terms, own, steps, masks) for terms in template)
    found = {
        signal: x_noise[signal] @ y_noise[signal] / np.linalg.norm(x[signal]) / np.linalg.norm(y[signal])
        for signal in y
    }
    return np.array([found.get(signal, np.nan) for signal in steps])


def _unit_vectors(
    terms: Sequence[np.ndarray], own: Sequence[Downgrade], steps: Mapping[str, Downgrade], masks: np.ndarray, name: str
) -> dict[str, np.ndarray]:
    vectors = _template_vectors(terms, own, steps, masks)
    if not all(np.isfinite(values).all() for values in vectors.values()):
        raise InputError(f"template {name} has a large unobserved area: fill it, with zeros if need be")
    # A field that is flat to float32's rounding, such as the I of a polarization template, has no correlation.
    floor = [1e-5 * pixel_means(np.abs(row), steps["T"].nside)[masks[0]].mean() for row in terms[0]]
    vectors = {signal: one for signal, one in vectors.items() if one.std() > floor[0 if signal == "T" else 1]}
    if not vectors:
        raise InputError(f"template {name} is constant on the masked sky: choose another")
    return {signal: (values / np.linalg.norm(values)).astype(np.float32) for signal, values in vectors.items()}


def _correlations(
    batch: np.ndarray, steps: Mapping[str, Downgrade], masks: np.ndarray, templates: Sequence[Mapping[str, np.ndarray]]
) -> np.ndarray:
    result = np.full((len(batch), len(templates), len(steps)), np.nan)
    for row, maps in zip(result, batch, strict=True):
        for column, (signal, values) in zip(row.T, _vectors(maps, steps, masks).items(), strict=True):
            if not (length := np.linalg.norm(values)) > 0:
                raise InputError(
                    f"templates: the map or a realization is blank or has missing pixels in {signal}; check the inputs"
                )
            column[:] = [values @ one[signal] / length if signal in one else np.nan for one in templates]
    return result
