"""The needlet bands of NILC and GNILC, as options."""

from __future__ import annotations

import itertools
import math
from typing import Annotated, Any, Literal

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field, field_validator, model_validator

from cubesep.cube.lazy import task
from cubesep.cube.schema import FIELDS, labels
from cubesep.options import Listed
from cubesep.separators.constrained import Constrained
from cubesep.separators.nilc.bands import cell_rows, default_peaks, domain_modes, domain_sigma
from cubesep.separators.nilc.cells import cell_centres
from cubesep.separators.resolution import Resolution, channel_reach
from cubesep.separators.solution import Cubes
from cubesep.sphere.bins import Band
from cubesep.sphere.needlets import band_limit, cosine_windows, gaussian_windows, mexican_windows
from cubesep.sphere.windows import sigma_radians

_OPTIONS_OF = {"needlet_fwhm_arcmin": "gaussian", "needlet_base": "mexican", "needlet_groups": "mexican"}


class Needlets(Constrained):
    needlets: Literal["cosine", "gaussian", "mexican"] = "cosine"
    ell_peaks: Annotated[tuple[int, ...], Listed] | None = None
    needlet_fwhm_arcmin: Annotated[tuple[Annotated[float, Field(gt=0)], ...], Listed] | None = Field(
        None, max_length=40
    )
    needlet_base: float | None = Field(None, ge=1.05, le=4)
    needlet_groups: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Listed] | None = None
    domain_modes: Annotated[tuple[Annotated[float, Field(ge=50)], ...], Listed] | None = Field(None, min_length=1)

    @field_validator("ell_peaks")
    @classmethod
    def _rising(cls, peaks: tuple[int, ...]) -> tuple[int, ...]:
        if not peaks or peaks[0] < 0 or any(low >= high for low, high in itertools.pairwise(peaks)):
            raise ValueError("the peaks must rise from 0 or more, as in [0, 100, 200]")
        return peaks

    @model_validator(mode="after")
    def _of_one_family(self) -> Needlets:
        for option, family in _OPTIONS_OF.items():
            if getattr(self, option) is not None and self.needlets != family:
                raise ValueError(f"{option} shapes {family} needlets: add `needlets: {family}`")
        return self

    @property
    def pooled(self) -> bool:
        return False

    def _windows(self, lmax: int) -> tuple[np.ndarray, np.ndarray]:
        """The windows and their peaks. By default those of every family cross where the cosine ones do."""
        peaks = np.array(self.ell_peaks or default_peaks(lmax, pooled=self.pooled))
        crossings, base = (peaks[1:] + peaks[:-1]) / 2, self.needlet_base or 1.3
        if self.needlets == "cosine":
            return cosine_windows(peaks.tolist(), lmax), peaks
        if self.needlets == "gaussian":
            fwhms = self.needlet_fwhm_arcmin or math.sqrt(math.log(2)) / crossings / sigma_radians(1)
            windows = gaussian_windows(sorted(fwhms, reverse=True), lmax)
        else:
            groups = self.needlet_groups or [max(0, round(math.log(ell, base))) for ell in crossings]
            windows = mexican_windows(base, groups, lmax)
        return windows, windows.argmax(axis=1)

    def layout(self, cubes: Cubes, resolution: Resolution, fields: int, read_to: int = 0) -> xr.Dataset:
        """The windows, the channels whose beams reach the end of each, their laws, and the cells of the weights."""
        lmax = resolution.lmax
        windows, peaks = self._windows(lmax)
        windows = windows * (np.arange(lmax + 1) >= 2)
        peaks, windows = peaks[windows.any(axis=1)], windows[windows.any(axis=1)]
        limits = np.array([band_limit(window) for window in windows])
        reach = np.minimum([channel_reach(cubes, field) for field in range(fields)], lmax)
        used = reach[:, None, :] >= limits[None, :, None]
        read = np.where(used, limits[:, None], -1).max(axis=1)
        given = self.domain_modes or ()
        modes = [
            given[min(band, len(given) - 1)] if given else domain_modes(window, pooled=self.pooled)
            for band, window in enumerate(windows)
        ]
        sigmas = np.array(list(map(domain_sigma, windows, modes)))
        variables = {
            "window": (("band", "ell"), windows),
            "used": (("field", "band", "channel"), used),
            "channel_lmax": (
                ("field", "channel"),
                np.where(read < 0, -1, np.maximum(read, np.minimum(reach, read_to))),
            ),
            "domain_modes": ("band", np.array(modes, float)),
            "domain_fwhm_deg": ("band", sigmas / sigma_radians(60)),
        }
        theta, phi = cell_centres(cell_rows(sigmas.min()))
        coords = {"field": labels(FIELDS[:fields]), "band": np.arange(len(peaks)), "channel": labels(cubes)}
        bands = [Band(band, *np.flatnonzero(window)[[0, -1]].tolist()) for band, window in enumerate(windows)]
        dataset = self.laws(cubes, bands, used).assign(variables)
        dataset = dataset.assign_coords(coords).assign_coords(ell_peak=("band", peaks), theta=theta, phi=phi)
        return self.described(dataset.isel(channel=used.any(axis=(0, 1))), cubes, resolution)


def by_field_and_band(fits: list[list[Any]], part: str, shape: tuple[int, ...], dtype: type) -> da.Array:
    """One part of each delayed fit, as an array (field, band, *shape)."""
    blocks = [[da.from_delayed(task(getattr, fit, part), shape, dtype) for fit in row] for row in fits]
    return da.stack([da.stack(row) for row in blocks]).rechunk({0: -1})
