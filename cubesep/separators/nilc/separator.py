"""NILC's options, and the graph that fits it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field, field_validator

from cubesep.cube.lazy import lazy_mask, shared_value, task, whole_block
from cubesep.cube.schema import FIELDS, labels
from cubesep.errors import InputError
from cubesep.options import Listed
from cubesep.separators.base import Separator, cleaned_noise, fit_weight, observed_pixels, with_mask
from cubesep.separators.confidence import Confidence, confidence_masks
from cubesep.separators.nilc.bands import cell_rows, default_peaks, domain_modes, domain_sigma
from cubesep.separators.nilc.cells import cell_centres
from cubesep.separators.nilc.solution import Layout, NILCSolution, layout_of
from cubesep.separators.nilc.weights import PRIOR_LIMITS, BandFit, cleaned_spectrum, fit_band
from cubesep.separators.resolution import FAINTEST_BEAM, Resolution, channel_reach
from cubesep.separators.solution import Solution, channel_harmonics, fitted_key, full_maps
from cubesep.sphere.alm import alm_size
from cubesep.sphere.needlets import band_limit, cosine_windows
from cubesep.sphere.windows import gaussian_beam, sigma_radians
from cubesep.theory.spectra import fiducial_spectra

_STRESSED_BELOW_ELL = 12


class NILC(Separator):
    """The needlet ILC of Appendix B, for T, E and B.

    `covariance="local"` is the paper's estimator. The default, "pooled", is more accurate: see docs/nilc.md.

    >>> from cubesep import Simulation
    >>> sky = Simulation(nside=16, beam_scale=30).sky("planck2015")
    >>> NILC(fwhm_arcmin=480).fit(sky).apply(sky)["maps"].sizes
    Frozen({'split': 3, 'stokes': 3, 'cell': 3072})
    """

    method: ClassVar[str] = "nilc"
    version: ClassVar[int] = 1
    solution_type: ClassVar[type[Solution]] = NILCSolution

    ell_peaks: Annotated[tuple[int, ...], Listed] | None = None
    covariance: Literal["pooled", "local"] = "pooled"
    domain_modes: float | None = Field(None, ge=50)
    confidence: Confidence = Confidence()

    @field_validator("ell_peaks")
    @classmethod
    def _rising(cls, peaks: tuple[int, ...]) -> tuple[int, ...]:
        if not peaks or peaks[0] < 0 or any(low >= high for low, high in itertools.pairwise(peaks)):
            raise ValueError("the peaks must rise from 0 or more, as in [0, 100, 200]")
        return peaks

    @property
    def pooled(self) -> bool:
        return self.covariance == "pooled"

    def build(self, cubes: Mapping[str, xr.Dataset], resolution: Resolution, fields: int) -> Solution:
        dataset = self.described(self._bands(cubes, resolution.lmax, fields), cubes, resolution)
        cubes = {name: cubes[name] for name in dataset["channel"].values}
        alms, deconvolution = channel_harmonics(dataset["channel_lmax"], full_maps(cubes), cubes)
        dataset, cleaned = self._with_weights(dataset, alms, layout_of(dataset, deconvolution), observed_pixels(cubes))
        noise = cleaned_noise(NILCSolution(dataset), cubes)
        masks = task(
            confidence_masks, whole_block(cleaned), noise, self.confidence, resolution.fwhm_arcmin, resolution.nside
        )
        return NILCSolution(with_mask(dataset, masks, cubes), {fitted_key(alms, deconvolution): cleaned})

    def _bands(self, cubes: Mapping[str, xr.Dataset], lmax: int, fields: int) -> xr.Dataset:
        """The windows, and the channels whose beams reach the end of each."""
        peaks = np.array(self.ell_peaks or default_peaks(lmax, pooled=self.pooled))
        windows = cosine_windows(peaks.tolist(), lmax) * (np.arange(lmax + 1) >= 2)
        peaks, windows = peaks[windows.any(axis=1)], windows[windows.any(axis=1)]
        limits = np.array([band_limit(window) for window in windows])
        reach = np.minimum([channel_reach(cubes, field) for field in range(fields)], lmax)
        used = reach[:, None, :] >= limits[None, :, None]
        read = np.where(used, limits[:, None], -1).max(axis=1)
        if self.pooled:
            read = np.where(read < 0, -1, np.maximum(read, np.minimum(reach, PRIOR_LIMITS[0] - 1)))
        modes = [self.domain_modes or domain_modes(window, pooled=self.pooled) for window in windows]
        widths = [domain_sigma(window, n) / sigma_radians(60) for window, n in zip(windows, modes, strict=True)]
        variables = {
            "window": (("band", "ell"), windows),
            "used": (("field", "band", "channel"), used),
            "channel_lmax": (("field", "channel"), read),
            "domain_modes": ("band", np.array(modes, float)),
            "domain_fwhm_deg": ("band", widths),
        }
        coords = {"field": labels(FIELDS[:fields]), "band": np.arange(len(peaks)), "channel": labels(cubes)}
        return xr.Dataset(variables, {**coords, "ell_peak": ("band", peaks)}).isel(channel=used.any(axis=(0, 1)))

    def _with_weights(
        self, dataset: xr.Dataset, alms: Sequence[da.Array], layout: Layout, observed: Sequence[Any]
    ) -> tuple[xr.Dataset, da.Array]:
        """The dataset with one task's weights per field and band, and the cleaned harmonics of the fitted sky."""
        fields, bands, count = layout.used.shape
        lmax, modes = dataset.attrs["lmax"], dataset["domain_modes"].values
        rows = cell_rows(min(map(domain_sigma, layout.windows, modes)))
        shared, channels = shared_value(layout), [whole_block(alm) for alm in alms]
        beam = None if self.pooled else gaussian_beam(dataset.attrs["fwhm_arcmin"], lmax)[:fields]
        scale = task(_scale, shared, channels, dataset["channel"].values.tolist(), beam)
        fit_weights = [
            task(fit_weight, observed, lazy_mask(self.fit_mask, "fit_mask"), row) for row in range(min(2, fields))
        ]
        fits = [
            [
                task(
                    _fit,
                    shared,
                    channels,
                    scale,
                    f,
                    b,
                    self.pooled,
                    modes=modes[b],
                    rows=rows,
                    fit_weight=fit_weights[f > 0],
                )
                for b in range(bands)
            ]
            for f in range(fields)
        ]

        def gathered(part: str, shape: tuple[int, ...], dtype: type) -> da.Array:
            blocks = [[da.from_delayed(task(getattr, fit, part), shape, dtype) for fit in row] for row in fits]
            return da.stack([da.stack(row) for row in blocks]).rechunk({0: -1})

        theta, phi = cell_centres(rows)
        weights = gathered("weights", (count, rows, 2 * rows), np.float32)
        area = (np.sin(theta) / np.sin(theta).sum())[:, None] / phi.size
        dataset = dataset.assign_coords(theta=theta, phi=phi).assign(
            weights=(("field", "band", "channel", "theta", "phi"), weights),
            mean_weight=(("field", "band", "channel"), (weights * area).sum(axis=(-2, -1))),
            prior_lmax=(("field", "band"), gathered("prior_lmax", (), np.int64)),
            scale=(("field", "ell"), da.from_delayed(scale, (fields, lmax + 1), np.float64)),
        )
        cleaned = task(Layout.joined, shared, [[task(getattr, fit, "cleaned") for fit in row] for row in fits], scale)
        return dataset, da.from_delayed(cleaned, (fields, alm_size(lmax)), np.complex64)


def _scale(layout: Layout, alms: Sequence[np.ndarray], names: Sequence[str], beam: np.ndarray | None) -> np.ndarray:
    """The filter (field, ell) through which all channels are seen: the common `beam` of the paper, if given.

    Otherwise 1/√C_ℓ, so that all modes count alike in a covariance, and not just the lowest few.
    """
    for name, alm, used in zip(names, alms, layout.used.max(axis=1).T, strict=True):
        for field in np.flatnonzero(used):
            if not np.abs(alm[field, 2:64]).max() > 1e-5 * abs(alm[field, 0]):
                fix = "set its polarized: false" if field else "leave it out"
                raise InputError(f"channel {name} is blank in {FIELDS[field]}, so the ILC would be blank too: {fix}")
    if beam is not None:
        return np.maximum(beam, FAINTEST_BEAM**2)
    lmax = layout.windows.shape[1] - 1
    spectra = [cleaned_spectrum(layout.channels(alms, f, 0), lmax, falling=f == 0) for f in range(len(layout.used))]
    # What the plane leaves at the lowest multipoles comes back as an offset over the clean sky, so they count more.
    spectra[0] *= np.clip(np.arange(lmax + 1), 2, _STRESSED_BELOW_ELL) / _STRESSED_BELOW_ELL
    return np.array(spectra) ** -0.5


def _fit(
    layout: Layout, alms: Sequence[np.ndarray], scale: np.ndarray, field: int, band: int, pooled: bool, **options: Any
) -> BandFit:
    cmb_share = np.minimum(1, fiducial_spectra(scale.shape[1] - 1)[field] * scale[field] ** 2) if pooled else None
    fit = fit_band(
        layout.channels(alms, field, band), layout.windows[band], scale[field], cmb_share=cmb_share, **options
    )
    weights = np.zeros((len(alms), *fit.weights.shape[1:]), np.float32)
    weights[layout.used[field, band]] = fit.weights
    return fit._replace(weights=weights)
