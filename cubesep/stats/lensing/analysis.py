"""The lensing B modes of a cleaned sky, by their cross-spectrum with a template (Section 8, Fig. 19)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field
from scipy.special import chdtrc, ndtri, stdtr

from cubesep.cube.lazy import lazy_variables, map_rows, maps_of, task, whole_block
from cubesep.cube.masks import analysis_masks
from cubesep.cube.passes import Tally, gathered, summed_and_listed
from cubesep.cube.schema import map_cube, on_healpix
from cubesep.errors import InputError
from cubesep.sphere.alm import alm_size
from cubesep.sphere.bins import bin_limits, bin_middles, binned
from cubesep.stats.base import paired_maps
from cubesep.stats.filtered import FilteredAnalysis, measured_powers
from cubesep.stats.lensing.estimators import Lensing, Window


class LensingB(FilteredAnalysis):
    """The amplitude of the lensing B modes relative to the model, from `bins` equal bins between `lmin` and `lmax`.

    The common mask is apodized by a cosine over `apodization_deg`.
    """

    analysis: ClassVar[str] = "lensing_b"
    version: ClassVar[int] = 1
    bytes_per_mode: ClassVar[int] = 160
    bytes_per_cell: ClassVar[int] = 80

    lmin: int = Field(10, ge=2)
    bins: int = Field(8, ge=1)
    apodization_deg: float = Field(3.0, ge=0, le=30)

    def run(  # type: ignore[override]
        self, cmb: xr.Dataset, mc_cmb: xr.Dataset, mc_noise: xr.Dataset | None = None, *, mask: Any = None
    ) -> xr.Dataset:
        data, signal, noise = paired_maps(self.analysis, cmb, mc_cmb, mc_noise)
        if len(data) == 1:
            raise InputError("lensing_b needs polarization, but the map or its ensemble has no Q and U: give them")
        transfer = self.transfer(cmb, len(data))
        lmin, lmax = max(self.lmin, int(np.argmax(transfer[2] > 0))), transfer.shape[1] - 1
        if lmax + 1 - lmin < self.bins:
            raise InputError(f"lensing_b: ℓ = {lmin} to {lmax} cannot hold {self.bins} bins; lower its bins or lmin")
        edges, skies = np.linspace(lmin, lmax + 1, self.bins + 1).astype(int), signal + noise
        window = task(Window, analysis_masks(cmb, mask, len(data)), lmax, self.apodization_deg)
        lensing = task(Lensing, window, transfer, measured_powers(window, signal, noise, lmax), self.cosmology)

        tally = summed_and_listed(_potential, skies, lensing)
        members = gathered(map_rows(_member_crosses, (1, self.bins), float, skies, lensing, tally, edges=edges))
        found = task(_estimates, whole_block(data), lensing, tally, whole_block(members), edges)
        coords = {
            "ell": bin_middles(edges),
            **bin_limits("ell", edges),
            "multipole": np.arange(lmax + 1),
            "realization": mc_cmb["realization"].values,
        }
        attrs = {"lmax": lmax, "nside": cmb.attrs["nside"], "frame": cmb.attrs["frame"]}
        result = xr.Dataset(coords=coords, attrs=attrs)
        return result.assign(lazy_variables(found, {**result.sizes, "lm": alm_size(lmax)}, **_VARIABLES))

    def by_products(self) -> dict[str, Callable[[xr.Dataset], xr.Dataset]]:
        return {"potential": _potential_map, "b_template": _template_maps}

    def summary(self, result: xr.Dataset) -> str:
        amplitude, sigma, chi2, pte = (result[name].item() for name in ("amplitude", "sigma", "chi2", "pte"))
        return (
            f"the amplitude is {amplitude:.2f} ± {sigma:.2f}; χ² = {chi2:.1f} is exceeded with probability {pte:.0%}."
        )


_VARIABLES = {
    **dict.fromkeys(("amplitude", "sigma", "fisher_sigma", "chi2", "pte", "f_sky"), ("", float)),
    **dict.fromkeys(("cl", "cl_sigma", "cl_model"), ("ell", float)),
    **dict.fromkeys(("potential", "template"), ("lm", np.complex64)),
    "potential_noise": ("multipole", float),
    "ensemble": ("realization", float),
    "ensemble_cl": ("realization ell", float),
}


def _potential_map(result: xr.Dataset) -> xr.Dataset:
    values = maps_of(da.asarray(result["potential"].data).rechunk(-1)[None], result.attrs["nside"])[0]
    dataset = xr.Dataset({"potential": ("cell", values, {"units": "1"})}, attrs={"lmax": result.attrs["lmax"]})
    return on_healpix(dataset, result.attrs["frame"])


def _template_maps(result: xr.Dataset) -> xr.Dataset:
    """Q and U with no beam, and an empty I."""
    b_modes, lmax = da.asarray(result["template"].data), result.attrs["lmax"]
    maps = maps_of(da.stack([0 * b_modes, 0 * b_modes, b_modes]).rechunk(-1), result.attrs["nside"])
    return map_cube(maps, {}, np.ones((3, lmax + 1)), result.attrs["frame"], fwhm_arcmin=0.0, lmax=lmax)


def _potential(maps: np.ndarray, lensing: Lensing) -> tuple[np.ndarray, None]:
    return lensing.potential(maps), None


def _member_crosses(skies: np.ndarray, lensing: Lensing, tally: Tally, *, edges: np.ndarray) -> np.ndarray:
    """Each member takes its mean field from the others."""
    crosses = []
    for maps in skies:
        own = lensing.potential(maps)
        crosses.append(lensing.template_and_cross(maps, own - (tally[0] - own) / (len(tally[1]) - 1))[1])
    return binned(np.array(crosses), edges)[:, None]


def _estimates(
    maps: np.ndarray, lensing: Lensing, tally: Tally, crosses: np.ndarray, edges: np.ndarray
) -> dict[str, Any]:
    count = len(crosses)
    potential = lensing.potential(maps) - tally[0] / count
    template, cross = lensing.template_and_cross(maps, potential)
    expected = binned(lensing.template_power * lensing.precision[2], edges)
    value, members = binned(cross, edges) / expected, crosses[:, 0] / expected
    information = expected * np.diff(edges**2) * lensing.window.share_of_modes
    weights, scatter = information / information.sum(), members.std(axis=0, ddof=1)
    # Each bin's error comes from the ensemble, so its deviation is Student's: take the normal one that is as likely.
    chi2 = np.square(ndtri(stdtr(count - 1, -np.abs(value - 1) / scatter))).sum()
    model = binned(lensing.signal[2], edges)
    return {
        "amplitude": value @ weights,
        "sigma": (members @ weights).std(ddof=1),
        "fisher_sigma": information.sum() ** -0.5,
        "chi2": chi2,
        "pte": chdtrc(value.size, chi2),
        "f_sky": lensing.window.f_sky,
        "cl": value * model,
        "cl_sigma": scatter * model,
        "cl_model": model,
        "potential": potential,
        "template": template,
        "potential_noise": lensing.potential_noise,
        "ensemble": members @ weights,
        "ensemble_cl": members * model,
    }
