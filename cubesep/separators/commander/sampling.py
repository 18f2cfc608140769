"""Gibbs sampling of the first level's posterior, and its summaries."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field

from cubesep.cube.lazy import task, whole_block
from cubesep.cube.schema import labels
from cubesep.options import Options
from cubesep.separators.commander.levels import LevelGraph
from cubesep.separators.commander.setting import GLOBALS, Setting
from cubesep.separators.commander.sweeps import sweep_pixels
from cubesep.sphere.alm import power_spectrum
from cubesep.sphere.constrained import constrained_realization
from cubesep.sphere.windows import ratio
from cubesep.theory.spectra import fiducial_spectra

_DIPOLE_POWER = 1e6  # µK²: the monopole and dipole are all but free
_LEAST_SIGNAL_TO_NOISE = 10  # below it, C_ℓ mixes slowly, and depends on the colour of the noise


class Sampling(Options):
    chains: int = Field(2, ge=1, le=64)
    draws: int = Field(40, ge=4, le=100_000)
    burn_in: int = Field(5, ge=0, le=100_000)
    sweeps: int = Field(3, ge=1, le=1000)
    seed: int = Field(0, ge=0)


def sampled(solution: Any, graph: LevelGraph, covariance: Any, kept: Any, options: Sampling) -> xr.Dataset:
    """One task for each chain."""
    level, count = graph.level, len(graph.parameters)
    maximum = whole_block(graph.fitted[0])
    chains = [
        task(
            run_chain,
            graph.setting,
            level.transfer,
            graph.noise_modes,
            graph.maps,
            maximum,
            covariance,
            kept,
            options,
            chain,
        )
        for chain in range(options.chains)
    ]

    def part(index: int, shape: tuple[int, ...], dtype: type) -> da.Array:
        shape = (options.draws, *shape)
        return da.stack([da.from_delayed(task(operator.getitem, one, index), shape, dtype) for one in chains])

    maps = solution.physical(graph, part(0, (count, graph.fitted.shape[2]), np.float32))
    draws = {
        name: xr.DataArray(values, dims=("chain", "draw", "cell"), attrs=attrs)
        for name, (values, attrs) in maps.items()
    }
    draws["globals"] = xr.DataArray(
        part(1, (len(graph.maps), len(GLOBALS)), float), dims=("chain", "draw", "channel", "global_parameter")
    )
    draws["cl"] = xr.DataArray(
        part(2, (level.lmax + 1,), float), dims=("chain", "draw", "ell"), attrs={"units": "uK_CMB^2"}
    )
    variables = dict(draws)
    for name, values in draws.items():
        moments: dict[str, Any] = {"dim": ("chain", "draw"), "skipna": False, "keep_attrs": True}
        variables |= {f"{name}_mean": values.mean(**moments), f"{name}_rms": values.std(ddof=1, **moments)}
        variables[f"{name}_rhat"] = split_rhat(values)
    variables["acceptance"] = xr.DataArray(part(3, (), float), dims=("chain", "draw"))
    coords = {"chain": np.arange(options.chains), "draw": np.arange(options.draws), "global_parameter": labels(GLOBALS)}
    return solution.described(graph, variables, **coords)


def split_rhat(draws: xr.DataArray) -> xr.DataArray:
    """Gelman and Rubin's ratio, between the chains' halves: near one once they have mixed; NaN if fixed."""
    half = draws.sizes["draw"] // 2
    halves = xr.concat([draws.isel(draw=slice(half)), draws.isel(draw=slice(half, 2 * half))], "chain")
    within = halves.var("draw", ddof=1, skipna=False).mean("chain", skipna=False)
    between = halves.mean("draw", skipna=False).var("chain", ddof=1, skipna=False)
    return ((half - 1) / half + between / within.where(within > 0)) ** 0.5


def run_chain(
    setting: Setting,
    transfer: np.ndarray,
    noise_modes: float,
    maps: list[np.ndarray],
    maximum: np.ndarray,
    covariance: np.ndarray,
    kept: np.ndarray,
    options: Sampling,
    chain: int,
) -> tuple[np.ndarray, ...]:
    """Draws of the pixels' parameters, of the global ones and of C_ℓ, and the share of spectral moves accepted.

    The global parameters are drawn with the pixels' marginalized: one conditional on them could hardly move.
    """
    rng, data = np.random.default_rng([options.seed, chain]), np.concatenate(maps)
    pixels, count = np.arange(data.shape[1]), setting.model.mean.size
    variances, axes = np.linalg.eigh(covariance / np.outer(*[np.sqrt(np.diag(covariance)) + 1e-300**0.5] * 2))
    root = np.sqrt(np.diag(covariance))[:, None] * axes * np.sqrt(np.maximum(variances, 0))
    fiducial = fiducial_spectra(transfer.size - 1)[0]
    spectrum = fiducial * rng.uniform(0.7, 1.3)
    state, previous, draws = maximum[:count].copy(), maximum[:count], []
    for step in range(options.burn_in + options.draws):
        drawn = replace(
            setting, instrument=setting.instrument + (root @ rng.standard_normal(len(root))).reshape(-1, len(GLOBALS))
        )
        fit = drawn.fit(data, pixels, previous)
        state += fit.parameters - previous  # the pixels follow the global parameters
        previous = fit.parameters
        accepted = sweep_pixels(
            drawn.model,
            *drawn.calibrated(data, pixels),
            drawn.present(pixels),
            drawn.model_error,
            previous,
            state,
            options.sweeps,
            rng,
        )
        # Smoothed noise is alike in neighbouring pixels. White noise of this variance has its power at low ℓ.
        variance = pixels.size / noise_modes * fit.cmb_error**2
        weight = ratio(kept != 0, variance)
        spectrum = _drawn_spectrum(fit.parameters[:1], weight, spectrum, transfer, rng)
        if not step:
            measured = fiducial * transfer**2 > _LEAST_SIGNAL_TO_NOISE * np.median(variance) * 4 * np.pi / pixels.size
            unmeasured = np.where(measured, 0, np.nan)
        if step >= options.burn_in:
            draws.append((state.copy(), drawn.instrument, spectrum + unmeasured, accepted))
    return tuple(np.array(part) for part in zip(*draws, strict=True))


def _drawn_spectrum(
    cmb: np.ndarray, weight: np.ndarray, spectrum: np.ndarray, transfer: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The sky given C_ℓ, and then C_ℓ given the sky, under a flat prior."""
    seen = np.r_[_DIPOLE_POWER, _DIPOLE_POWER, (spectrum * transfer**2)[2:]]
    sky = constrained_realization(cmb - np.float32(np.average(cmb[0], weights=weight + 1e-30)), weight, seen[None], rng)
    modes = 2 * np.arange(transfer.size) + 1
    return ratio(modes * power_spectrum(sky.alm)[0] / rng.chisquare(np.maximum(modes - 2, 1)), transfer**2) * (
        modes > 3
    )
