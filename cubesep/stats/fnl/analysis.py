"""f_NL of a cleaned sky, and the amplitude of its ISW-lensing bispectrum (Section 7.3, Table 5)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import xarray as xr
from pydantic import Field

from cubesep.cube.lazy import lazy_variables, map_rows, task, whole_block
from cubesep.cube.masks import analysis_masks
from cubesep.cube.passes import Tally, gathered, summed_and_listed
from cubesep.cube.schema import labels
from cubesep.errors import InputError
from cubesep.options import Listed
from cubesep.sphere.alm import inner_product
from cubesep.stats.base import paired_maps
from cubesep.stats.filtered import FilteredAnalysis, measured_powers
from cubesep.stats.filtering import Filler, noise_power
from cubesep.stats.fnl.ksw import KSW
from cubesep.stats.fnl.response import PROBES, measured_response, probe
from cubesep.stats.fnl.shapes import SHAPES
from cubesep.theory.spectra import Cosmology

Fields = Literal["T", "E", "TE"]
Estimators = Sequence[tuple[Filler, KSW]]
_RADIAL_BYTES = 512 << 20  # CAMB's transfer functions, and the shapes at every radius


class FNL(FilteredAnalysis):
    """The KSW estimate of local, equilateral and orthogonal f_NL, from each of `fields`: by default all there are.

    The radial nodes lose no more than `fisher_loss` of any shape's information. The lensing bias is subtracted by
    default, unless the map is of a simulated sky that was not lensed.
    """

    analysis: ClassVar[str] = "fnl"
    version: ClassVar[int] = 3
    bytes_per_mode: ClassVar[int] = 500
    bytes_per_cell: ClassVar[int] = 70

    fields: Annotated[tuple[Fields, ...], Listed] | None = Field(None, min_length=1)
    fisher_loss: float = Field(0.01, ge=1e-4, le=0.2)
    subtract_lensing: bool | None = None

    def run(  # type: ignore[override]
        self, cmb: xr.Dataset, mc_cmb: xr.Dataset, mc_noise: xr.Dataset | None = None, *, mask: Any = None
    ) -> xr.Dataset:
        data, signal, noise = paired_maps(self.analysis, cmb, mc_cmb, mc_noise)
        stokes = len(data)
        fields = list(dict.fromkeys(self.fields or ("T", "E", "TE")[:stokes]))
        if stokes == 1 and fields != ["T"]:
            raise InputError("fnl from E needs polarization, but the map or its ensemble has no Q and U: use fields: T")
        transfer = self.transfer(cmb, 1 if fields == ["T"] else stokes)
        masks, lmax, estimators = analysis_masks(cmb, mask, stokes), transfer.shape[1] - 1, []
        for name in fields:
            filler = task(Filler, masks, name, lmax)
            powers = measured_powers(filler, signal, noise, lmax)
            estimators.append(task(_estimator, filler, name, transfer, powers, self.cosmology, self.fisher_loss))
        shared, skies = task(tuple, estimators), signal + noise

        tally = summed_and_listed(_gradient_and_cubic, skies, shared)
        linear = gathered(map_rows(_linear_terms, (len(fields), len(SHAPES) + 1), float, skies, shared, tally))
        observed = (
            task(cubic_terms, whole_block(data), shared),
            task(_linear_terms, whole_block(data[None]), shared, tally),
        )
        probes = [[task(probe, one, number) for number in range(PROBES)] for one in estimators]
        is_lensed = cmb.attrs.get("lensed", True) if self.subtract_lensing is None else self.subtract_lensing
        found = task(_estimates, shared, probes, *observed, tally, whole_block(linear), is_lensed)
        coords = {"fields": labels(fields), "shape": labels(SHAPES), "realization": mc_cmb["realization"].values}
        result = xr.Dataset(coords=coords, attrs={"lmax": lmax})
        return result.assign(lazy_variables(found, result.sizes, **_VARIABLES))

    def working_bytes(self, first: xr.Dataset) -> int:
        return _RADIAL_BYTES + super().working_bytes(first)

    def summary(self, result: xr.Dataset) -> str:
        last = result.isel(fields=-1)
        rows = zip(SHAPES, last["fnl"].values, last["sigma"].values, strict=True)
        return f"from {last['fields'].item()}, " + ", ".join(f"{n} {f:.0f} ± {s:.0f}" for n, f, s in rows) + "."


_VARIABLES = {
    **dict.fromkeys(("fnl", "sigma", "fisher_sigma", "lensing_bias", "fisher_loss"), ("fields shape", float)),
    **dict.fromkeys(("isw_lensing", "isw_lensing_sigma", "isw_lensing_fisher_sigma", "f_sky"), ("fields", float)),
    **dict.fromkeys(("mask_response", "mask_response_sigma"), ("fields shape", float)),
    "nodes": ("fields", int),
    "ensemble": ("realization fields shape", float),
    "isw_lensing_ensemble": ("realization fields", float),
}


def _estimator(
    filler: Filler, fields: str, transfer: np.ndarray, powers: np.ndarray, cosmology: Cosmology, loss: float
) -> tuple[Filler, KSW]:
    noise = noise_power(powers, cosmology.spectra(filler.lmax).lensed[:3] * transfer**2)
    return filler, KSW(fields, transfer, noise, cosmology, loss)


def cubic_terms(maps: np.ndarray, estimators: Estimators) -> np.ndarray:
    return np.array([ksw.cubic(ksw.whitened(filler.harmonics(maps))) for filler, ksw in estimators])


def _gradient_and_cubic(maps: np.ndarray, estimators: Estimators) -> tuple[np.ndarray, np.ndarray]:
    """The gradients (bispectrum, whitened fields of all the estimators, lm). They give the cubic terms for nothing."""
    whitened = [ksw.whitened(filler.harmonics(maps)) for filler, ksw in estimators]
    gradients = np.concatenate([ksw.gradient(one) for one, (_, ksw) in zip(whitened, estimators, strict=True)], axis=1)
    return gradients, _along(gradients, whitened) / 3


def _linear_terms(skies: np.ndarray, estimators: Estimators, tally: Tally) -> np.ndarray:
    return np.array([_along(tally[0], [ksw.whitened(f.harmonics(maps)) for f, ksw in estimators]) for maps in skies])


def _along(gradients: np.ndarray, whitened: Sequence[np.ndarray]) -> np.ndarray:
    starts = np.cumsum([0, *map(len, whitened[:-1])])
    return np.add.reduceat(inner_product(gradients, np.concatenate(whitened)).T, starts)


def _estimates(
    estimators: Estimators,
    probes: Any,
    cubic: np.ndarray,
    linear: np.ndarray,
    tally: Tally,
    linears: np.ndarray,
    subtract: bool,
) -> dict[str, Any]:
    def each(name: str) -> np.ndarray:
        return np.array([getattr(ksw, name) for _, ksw in estimators])

    f_sky, cubics = np.array([[filler.f_sky] for filler, _ in estimators]), np.array(tally[1])
    responses = [measured_response(ksw, own) for (_, ksw), own in zip(estimators, probes, strict=True)]
    factor, factor_sigma, lensing_bias = map(np.array, zip(*responses, strict=True))
    response = f_sky * factor * each("response")
    value = (cubic - linear[0] / len(cubics)) / response
    # A member's own gradient is taken out of its linear term, which would otherwise cancel part of its scatter.
    members = (cubics - (linears - 3 * cubics) / (len(cubics) - 1)) / response
    sigma, fisher_sigma = members.std(axis=0, ddof=1), (f_sky * each("fisher")) ** -0.5
    return {
        "fnl": value[:, :-1] - subtract * lensing_bias,
        "sigma": sigma[:, :-1],
        "fisher_sigma": fisher_sigma[:, :-1],
        "ensemble": members[..., :-1],
        "isw_lensing": value[:, -1],
        "isw_lensing_sigma": sigma[:, -1],
        "isw_lensing_fisher_sigma": fisher_sigma[:, -1],
        "isw_lensing_ensemble": members[..., -1],
        "lensing_bias": lensing_bias,
        "mask_response": factor[:, :-1],
        "mask_response_sigma": factor_sigma[:, :-1],
        "fisher_loss": each("loss"),
        "nodes": [ksw.radii.size for _, ksw in estimators],
        "f_sky": f_sky[:, 0],
    }
