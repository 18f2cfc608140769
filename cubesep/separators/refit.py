"""Fitting a method anew to each realization, for the bias that frozen weights cannot show. See docs/methods.md."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, map_rows, shared_value, task, whole_block
from cubesep.cube.masks import analysis_masks
from cubesep.cube.schema import ROWS, as_tree, split_maps
from cubesep.errors import InputError
from cubesep.separators.base import Separator
from cubesep.separators.covariances import apodized, masked
from cubesep.separators.solution import Solution
from cubesep.sphere.alm import power_spectrum
from cubesep.sphere.bins import bin_centres, bin_edges, bin_limits, binned
from cubesep.sphere.gauss_grid import gauss_grid
from cubesep.sphere.healpix import analyse, npix_of, nside_of
from cubesep.sphere.resample import wholly_inside
from cubesep.sphere.windows import reciprocal
from cubesep.theory.spectra import fiducial_spectra

_MODES_PER_BIN, _RELATIVE_WIDTH = 1000, 0.3
_APODIZATION_ARCMIN = 120
_SPECTRA = ("cmb_power", "cross_power", "residual_power")


class _Fixed(NamedTuple):
    separator: Separator
    cubes: Sequence[xr.Dataset]  # with no maps
    foregrounds: Sequence[np.ndarray]
    footprint: np.ndarray


def refit(
    separator: Separator,
    solution: Solution,
    foregrounds: xr.DataTree,
    mc_cmb: xr.DataTree,
    mc_noise: xr.DataTree,
    *,
    mask: Any = None,
) -> xr.Dataset:
    """An ensemble of `foregrounds` plus CMB plus noise, each sky cleaned by a fit of its own. Lazy.

    Beside `maps` are each one's band powers within the masks of the `solution` and the user. `refit_bias` sums them up.
    """
    if solution.target != "cmb":
        raise InputError(f"refit measures the bias of the CMB, but this method gives {solution.target}: remove it")
    fixed, cmb, noise = (solution.matching_cubes(tree) for tree in (foregrounds, mc_cmb, mc_noise))
    numbers = [
        next(iter(cubes.values())).get("realization", xr.DataArray([])).values.tolist() for cubes in (cmb, noise)
    ]
    if not numbers[0] or numbers[0] != numbers[1]:
        raise InputError("refit needs ensembles of the CMB and of the noise, with the same realizations")
    for name, cube in fixed.items():
        if len({one["maps"].shape[-2:] for one in (cube, cmb[name], noise[name])}) > 1:
            raise InputError(f"refit adds up the maps of channel {name}, so give them one Nside and the same Stokes")
    split = [one if "split" in one.dims else one.expand_dims(split=["full"], axis=1) for one in noise.values()]
    empty = [one.drop_vars(["maps", "realization"]) for one in split]
    fields, attrs = solution.dataset.sizes["field"], solution.dataset.attrs
    frozen = task(
        _Fixed,
        shared_value(separator),
        shared_value(empty),
        [whole_block(as_lazy(split_maps(cube))) for cube in fixed.values()],
        solution.frozen("footprint"),
    )
    arrays = [as_lazy(cube["maps"]) for cube in cmb.values()]
    arrays += [da.concatenate(list(as_lazy(one["maps"]).swapaxes(0, 1)), axis=1) for one in split]
    pairs = map_rows(_refitted, (2 * fields, npix_of(attrs["nside"])), np.float32, *arrays, frozen)

    transfer, edges = solution["transfer"].values, bin_edges(attrs["lmax"], _MODES_PER_BIN, _RELATIVE_WIDTH)
    level = reciprocal(transfer * np.sqrt(fiducial_spectra(attrs["lmax"])[:fields])) * (transfer > 1e-3)
    weights = task(_weights, analysis_masks(solution.dataset, mask, fields), attrs["lmax"])
    shape = (len(_SPECTRA) * fields, edges.size - 1)
    spectra = map_rows(_band_powers, shape, float, pairs, weights, level=level, edges=edges)
    result = solution.cube(pairs[:, :fields], {"realization": numbers[0]}, transfer)
    for index, name in enumerate(_SPECTRA):
        result[name] = ("realization", "field", "ell_bin"), spectra[:, index * fields : (index + 1) * fields]
    return result.assign_coords({"ell_bin": bin_centres(edges), **bin_limits("ell_bin", edges)})


def refit_bias(refits: xr.Dataset) -> xr.Dataset:
    """The `response` to the CMB in each band, with its `sigma`, and the `residual` power as a share of the CMB's.

    Frozen weights have a response of one. A spectrum that was calibrated with them is off by 2 (response − 1).
    """
    cmb = refits["cmb_power"].mean("realization")
    excess = (refits["cross_power"] - refits["cmb_power"]) / cmb.where(cmb > 0)
    variables = {
        "response": 1 + excess.mean("realization", skipna=False),
        "sigma": excess.std("realization", ddof=1, skipna=False) / np.sqrt(refits.sizes["realization"]),
        "residual": refits["residual_power"].mean("realization") / cmb.where(cmb > 0),
    }
    return xr.Dataset(variables).drop_vars("crs").assign_attrs(method=refits.attrs["method"])


def _refitted(*arguments: Any) -> np.ndarray:
    """The cleaned sky and, after it, the CMB alone through the same solution."""
    *arrays, fixed = arguments
    results = []
    for maps in zip(*arrays, strict=True):
        skies, cmbs = [], []
        for cube, foreground, cmb, noise in zip(
            fixed.cubes, fixed.foregrounds, maps, maps[len(fixed.cubes) :], strict=False
        ):
            seen = wholly_inside(fixed.footprint != 0, nside_of(cmb.shape[1]))[[0, -1, -1][: len(cmb)]]
            sky = np.where(seen, noise.reshape(-1, *cmb.shape) + cmb + foreground, np.float32("nan"))
            skies.append(cube.assign(maps=(("split", "stokes", "cell"), sky)))
            cmbs.append(cube.drop_dims("split").assign(maps=(("stokes", "cell"), cmb)))
        solution = fixed.separator.fit(as_tree(skies), compute=False)
        cleaned = split_maps(solution.apply(as_tree(skies), role="sky")).data
        alone = solution.apply(as_tree(cmbs), role="simulation")["maps"].data
        results.append(np.concatenate(da.compute(cleaned, alone, scheduler="synchronous")))
    return np.array(results)


def _weights(masks: np.ndarray, lmax: int) -> list[np.ndarray]:
    return [apodized(mask, _APODIZATION_ARCMIN, gauss_grid(lmax)) for mask in masks]


def _band_powers(
    pairs: np.ndarray, weights: Sequence[np.ndarray], *, level: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    """`_SPECTRA` of T, E and B as scalar maps, in units of the fiducial C_ℓ."""
    results, ones = [], np.ones(edges[-1])
    for pair in pairs:
        cleaned, cmb = (
            np.concatenate([masked(alm[rows], level[rows], ones, w) for rows, w in zip(ROWS, weights, strict=False)])
            for alm in analyse(pair.reshape(2, len(level), -1), edges[-1] - 1)
        )
        spectra = [power_spectrum(cmb), power_spectrum(cleaned, cmb), power_spectrum(cleaned - cmb)]
        results.append(binned(np.concatenate(spectra), edges))
    return np.array(results)
