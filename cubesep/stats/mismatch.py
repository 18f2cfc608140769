"""How far the ensembles' amplitudes are from the data's, and their rescaling (Sections 2.2.4 and 7.2)."""

from __future__ import annotations

from typing import Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import as_lazy, lazy_variables, map_rows, task, whole_block
from cubesep.cube.masks import analysis_masks
from cubesep.cube.passes import gathered
from cubesep.cube.schema import FIELDS, labels, split_maps, validate
from cubesep.cube.splits import half_difference, pairs_of
from cubesep.errors import InputError
from cubesep.sphere.alm import multipole_block, power_spectrum
from cubesep.sphere.bins import bin_centres, bin_edges, bin_limits, binned, interpolated
from cubesep.sphere.dipole import dipole_map
from cubesep.sphere.healpix import analyse, nside_of
from cubesep.sphere.resample import resample
from cubesep.sphere.windows import last_above, ratio
from cubesep.stats.base import Analysis, check_alike, check_size
from cubesep.stats.missing import check_observed

_MODES_PER_BIN, _RELATIVE_WIDTH = 600, 0.3
_FLOAT32_NOISE = 1e-6
_FAINTEST_BEAM = 0.05  # beyond, a masked map's spectrum is mostly leakage from lower ℓ


class Mismatch(Analysis):
    """The factors by which the ensembles' amplitudes must be multiplied to match the data.

    The noise's come from a half-difference, for each field and bin in ℓ. The CMB's comes from TT less that noise.
    """

    analysis: ClassVar[str] = "mismatch"
    version: ClassVar[int] = 2
    needs: ClassVar[tuple[str, ...]] = ("cmb", "mc_cmb", "mc_noise")

    def run(self, cmb: xr.Dataset, mc_cmb: xr.Dataset, mc_noise: xr.Dataset, *, mask: Any = None) -> xr.Dataset:  # type: ignore[override]
        check_alike(cmb, mc_cmb=mc_cmb, mc_noise=mc_noise)
        check_size(self.analysis, mc_cmb, mc_noise)
        if not pairs_of(cmb):
            raise InputError("mismatch needs a half-difference: give the maps a pair of splits, such as hm1 and hm2")
        pair = next((pair for pair in pairs_of(cmb) if pair in pairs_of(mc_noise)), pairs_of(cmb)[0])
        noise = half_difference(mc_noise, pair) if pair in pairs_of(mc_noise) else split_maps(mc_noise)
        stokes = min(cmb.sizes["stokes"], mc_noise.sizes["stokes"])
        lmax = min(2 * cmb.attrs["nside"], last_above(cmb["transfer"].values[0], _FAINTEST_BEAM))
        edges = bin_edges(lmax, _MODES_PER_BIN, _RELATIVE_WIDTH)
        masks = task(_Masks, analysis_masks(cmb, mask, stokes), lmax)

        def power(maps: xr.DataArray, fields: int) -> Any:
            shape = (fields, edges.size - 1)
            powers = map_rows(_masked_power, shape, float, as_lazy(maps), masks, fields=fields, edges=edges)
            return whole_block(gathered(powers))

        data_noise = power(half_difference(cmb, pair), stokes)
        found = task(
            _compare, data_noise, power(noise, stokes), power(split_maps(cmb), 1), power(split_maps(mc_cmb), 1)
        )
        variables = lazy_variables(found, {"field": stokes, "bin": edges.size - 1}, **_VARIABLES)
        coords = {"field": labels(FIELDS[:stokes]), "ell": ("bin", bin_centres(edges)), **bin_limits("bin", edges)}
        result = xr.Dataset(variables, coords)
        return result.assign(noise_deficit=1 - 1 / result["noise_factor"]).assign_attrs(pair=pair)

    def summary(self, result: xr.Dataset) -> str:
        fields = zip(result["field"].values, result["noise_factor"].values, result["noise_sigma"].values, strict=True)
        noise = ", ".join(f"{factor:.3f} ± {sigma:.3f} in {field}" for field, factor, sigma in fields)
        cmb = f"{result['cmb_factor'].item():.3f} ± {result['cmb_sigma'].item():.3f}"
        return (
            f"the data's noise amplitude is the ensemble's times {noise}, "
            f"and its CMB's, with any residuals, times {cmb}. "
            "The recipe's `rescale: {noise: measured}` matches the noise."
        )


_VARIABLES = {
    **dict.fromkeys(("noise_factor_by_ell", "noise_sigma_by_ell"), ("field bin", float)),
    **dict.fromkeys(("noise_factor", "noise_sigma"), ("field", float)),
    **dict.fromkeys(("cmb_factor", "cmb_sigma"), ("", float)),
}


class _Masks:
    """They would spread T's monopole and dipole, which no method measures, to other multipoles. So those are fitted."""

    def __init__(self, kept: np.ndarray, lmax: int) -> None:
        self._kept, self._lmax, nside = kept, lmax, nside_of(kept.shape[1])
        self._dipoles = np.vstack([analyse(dipole_map(unit, nside) * kept[:1], lmax) for unit in np.eye(4)])
        self._solver = np.linalg.pinv([_moments(alm) for alm in self._dipoles], _FLOAT32_NOISE)

    def harmonics(self, maps: np.ndarray) -> np.ndarray:
        masked = np.where(self._kept[[0, -1, -1][: len(maps)]], maps, 0)
        check_observed(masked)
        alm = analyse(masked, self._lmax)
        alm[0] -= (_moments(alm[0]) @ self._solver).astype(np.float32) @ self._dipoles
        return alm


def _moments(alm: np.ndarray) -> np.ndarray:
    return np.concatenate([multipole_block(alm, ell) for ell in (0, 1)])


def _masked_power(maps: np.ndarray, masks: _Masks, *, fields: int, edges: np.ndarray) -> np.ndarray:
    """Binned pseudo-spectra. The data and the ensembles have one mask, so its coupling cancels in their ratio."""
    skies = maps.reshape(-1, *maps.shape[-2:])[:, :fields]
    power = np.array([power_spectrum(masks.harmonics(sky)) for sky in skies])
    return binned(power, edges).reshape(*maps.shape[:-2], fields, -1)


def _compare(data_noise: np.ndarray, noise: np.ndarray, data: np.ndarray, cmb: np.ndarray) -> dict[str, np.ndarray]:
    if not (noise.mean(axis=0).all() and cmb.mean(axis=0).all() and data_noise.all()):
        raise InputError("mismatch: an ensemble or the half-difference is zero on the masked sky; check the inputs")
    # In power, relative to the ensemble's mean. Errors come from the ensemble's scatter, and grow with the mismatch.
    members, measured = noise / noise.mean(axis=0), data_noise / noise.mean(axis=0)
    scatter = _smoothed_scatter(members)
    weight = scatter**-2 / (scatter**-2).sum(axis=-1, keepdims=True)
    overall = (weight * measured).sum(axis=-1)
    overall_scatter = (weight * members).sum(axis=-1).std(axis=0, ddof=1) * np.sqrt(1 + 1 / len(noise))

    signal = cmb.mean(axis=0)[0]
    precision = (_smoothed_scatter(cmb / signal)[0] * (1 + data_noise[0] / signal)) ** -2
    cmb_power = max(np.average((data[0] - data_noise[0]) / signal, weights=precision), 1e-12)
    return {
        "noise_factor_by_ell": np.sqrt(measured),
        "noise_sigma_by_ell": np.sqrt(measured) * scatter / 2,
        "noise_factor": np.sqrt(overall),
        "noise_sigma": np.sqrt(overall) * overall_scatter / 2,
        "cmb_factor": np.sqrt(cmb_power),
        "cmb_sigma": np.sqrt(cmb_power / precision.sum()) / 2,
    }


def _smoothed_scatter(members: np.ndarray) -> np.ndarray:
    """Each bin's scatter about the mean of a finite ensemble, averaged with its neighbours' to steady the weights."""
    variance = np.pad(members.var(axis=0, ddof=1), ((0, 0), (1, 1)), mode="edge")
    return np.sqrt((variance[:, :-2] + 2 * variance[:, 1:-1] + variance[:, 2:]) / 4 * (1 + 1 / len(members)))


def rescale(ensemble: xr.Dataset, by: float | xr.Dataset, *, kind: str | None = None) -> xr.Dataset:
    """A cleaned ensemble times a number, or times what `Mismatch` measured for its `kind`: "noise" or "cmb".

    The noise's factor follows ℓ only as far as the bins differ by more than chance.
    """
    validate(ensemble, "the ensemble")
    if isinstance(by, xr.Dataset) and kind not in ("cmb", "noise"):
        raise InputError('say which ensemble this is, with kind="noise" or kind="cmb"')
    if not isinstance(by, xr.Dataset) and not 0 < by < np.inf:
        raise InputError(f"an ensemble's factor must be a positive number, not {by}")
    maps = as_lazy(ensemble["maps"])
    if not isinstance(by, xr.Dataset) or kind == "cmb":
        factor = by["cmb_factor"].data if isinstance(by, xr.Dataset) else np.array(by)
        scaled = maps * factor.astype(np.float32)
    else:
        measured = (
            whole_block(da.asarray(by[f"noise_{name}"].data)) for name in ("factor", "factor_by_ell", "sigma_by_ell")
        )
        window = task(_noise_window, *measured, by["ell"].values, ensemble.sizes["ell"] - 1)
        scaled = map_rows(_filtered_maps, maps.shape[-2:], np.float32, maps, window)
    return ensemble.assign(maps=ensemble["maps"].copy(data=scaled))


def _noise_window(
    overall: np.ndarray, by_ell: np.ndarray, sigma: np.ndarray, centres: np.ndarray, lmax: int
) -> np.ndarray:
    departure = by_ell - overall[:, None]
    chi2 = ((departure / sigma) ** 2).sum(axis=1, keepdims=True)
    shrunk = overall[:, None] + departure * np.maximum(0, 1 - ratio(np.array(centres.size + 1.0), chi2))
    return interpolated(shrunk, centres, lmax)


def _filtered_maps(maps: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Only the window's departure from a constant goes through harmonics, and so bears their small errors."""
    window = window[: maps.shape[-2]]
    level = np.array([window[0, -1], *[window[1:, -1].sum() / 2] * 2], np.float32)[: len(window), None]
    departure = resample(np.nan_to_num(maps), window - level, nside_of(maps.shape[-1]))
    return maps * level + departure * (maps != 0)  # a footprint is known by the zeros outside it
