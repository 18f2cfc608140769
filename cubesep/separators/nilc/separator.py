"""NILC's options, and the graph that fits it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import dask.array as da
import numpy as np

from cubesep.cube.lazy import shared_value, task
from cubesep.cube.schema import FIELDS
from cubesep.errors import InputError
from cubesep.separators.constrained import Targeted
from cubesep.separators.coverage import Coverage
from cubesep.separators.laws import laws_of
from cubesep.separators.nilc.needlets import Needlets, by_field_and_band
from cubesep.separators.nilc.solution import Layout, NILCSolution, layout_of
from cubesep.separators.nilc.weights import PRIOR_LIMITS, BandFit, cleaned_spectrum, fit_band
from cubesep.separators.resolution import FAINTEST_BEAM, Resolution
from cubesep.separators.solution import Cubes, Solution
from cubesep.sphere.alm import alm_size
from cubesep.sphere.windows import gaussian_beam
from cubesep.theory.spectra import fiducial_spectra

_STRESSED_BELOW_ELL = 12
_OTHER_TARGETS_SHARE = 0.3  # of the cleaned power, for want of their spectra


class NILC(Needlets, Targeted):
    """The needlet ILC of Appendix B, for T, E and B.

    `covariance="local"` is the paper's estimator. The default, "pooled", is more accurate: see docs/nilc.md.

    >>> from cubesep import Simulation
    >>> sky = Simulation(nside=16, beam_scale=30).sky("planck2015")
    >>> NILC(fwhm_arcmin=480).fit(sky).apply(sky)["maps"].sizes
    Frozen({'split': 3, 'stokes': 3, 'cell': 3072})
    """

    method: ClassVar[str] = "nilc"
    version: ClassVar[int] = 2
    solution_type: ClassVar[type[Solution]] = NILCSolution

    covariance: Literal["pooled", "local"] = "pooled"

    @property
    def pooled(self) -> bool:
        return self.covariance == "pooled"

    def build(self, cubes: Cubes, resolution: Resolution, fields: int, coverage: Coverage) -> Solution:
        """One task's weights per field and band, which also cleans that band of the fitted sky."""
        dataset, lmax = self.layout(cubes, resolution, fields, (PRIOR_LIMITS[0] - 1) * self.pooled), resolution.lmax
        names, laws = dataset["channel"].values.tolist(), laws_of(dataset)
        cubes = {name: cubes[name] for name in names}
        alms, deconvolution = self.fitted_harmonics(dataset["channel_lmax"], cubes)
        layout = shared_value(layout_of(dataset, deconvolution))
        beam = None if self.pooled else gaussian_beam(resolution.fwhm_arcmin, lmax)[:fields]
        scale = task(_scale, layout, alms[0], names, laws[0][0][:, :1], beam)

        def fit(field: int, band: int) -> Any:
            share = None
            if self.pooled:
                share = task(_target_share, scale, field, coverage.share(field > 0), self.component.law == "cmb")
            options: dict[str, Any] = {"modes": float(dataset["domain_modes"][band]), "rows": dataset.sizes["theta"]}
            options |= {"fit_weight": coverage.weight(field > 0, names), "target_share": share}
            return task(_fit, layout, alms, scale, field, band, laws[field][band], **options)

        fits = [[fit(field, band) for band in range(dataset.sizes["band"])] for field in range(fields)]
        dims = ("field", "band", "channel", "theta", "phi")
        weights = by_field_and_band(fits, "weights", tuple(dataset.sizes[dim] for dim in dims[2:]), np.float32)
        area = np.sin(dataset["theta"].values)[:, None]
        dataset = dataset.assign(
            weights=(dims, weights),
            mean_weight=(dims[:3], (weights * (area / area.sum())).sum(axis=-2).mean(axis=-1)),
            prior_lmax=(dims[:2], by_field_and_band(fits, "prior_lmax", (), np.int64)),
            scale=(("field", "ell"), da.from_delayed(scale, (fields, lmax + 1), np.float64)),
        )
        if self.cross_splits:
            return self.finished(dataset, cubes, coverage)
        joined = task(Layout.joined, layout, [[task(getattr, one, "cleaned") for one in row] for row in fits], scale)
        return self.finished(dataset, cubes, coverage, da.from_delayed(joined, (fields, alm_size(lmax)), np.complex64))


def _scale(
    layout: Layout, alms: Sequence[np.ndarray], names: Sequence[str], target: np.ndarray, beam: np.ndarray | None
) -> np.ndarray:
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
    spectra = [
        cleaned_spectrum(layout.channels(alms, field, 0), target[used[0]], lmax, falling=field == 0)
        for field, used in enumerate(layout.used)
    ]
    # What the plane leaves at the lowest multipoles comes back as an offset over the clean sky, so they count more.
    spectra[0] *= np.clip(np.arange(lmax + 1), 2, _STRESSED_BELOW_ELL) / _STRESSED_BELOW_ELL
    return np.array(spectra) ** -0.5


def _target_share(scale: np.ndarray, field: int, sky_share: float, is_cmb: bool) -> np.ndarray:
    if not is_cmb:
        return np.full(scale.shape[1], _OTHER_TARGETS_SHARE)
    return np.minimum(1, sky_share * fiducial_spectra(scale.shape[1] - 1)[field] * scale[field] ** 2)


def _fit(
    layout: Layout, sets: Sequence[Any], scale: np.ndarray, field: int, band: int, laws: np.ndarray, **options: Any
) -> BandFit:
    used, channels = layout.used[field, band], [layout.channels(alms, field, band) for alms in sets]
    fit = fit_band(channels, layout.windows[band], scale[field], laws[used], **options)
    weights = np.zeros((used.size, *fit.weights.shape[1:]), np.float32)
    weights[used] = fit.weights
    return fit._replace(weights=weights)
