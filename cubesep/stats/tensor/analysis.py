"""The tensor-to-scalar ratio r, from the pure BB spectrum of a cleaned sky."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import xarray as xr
from dask.base import tokenize
from ducc0.healpix import ang2vec
from pydantic import Field
from scipy.integrate import cumulative_trapezoid
from scipy.special import chdtrc

from cubesep.cube.lazy import as_lazy, from_blocks, lazy_cube, lazy_variables, task, whole_block
from cubesep.cube.masks import kept_by_both, own_masks, with_masks
from cubesep.cube.schema import map_cube
from cubesep.cube.splits import pairs_of
from cubesep.errors import InputError
from cubesep.options import Listed
from cubesep.sphere.alm import filtered, white_alm
from cubesep.sphere.healpix import npix_of, ring_base, synthesize
from cubesep.sphere.windows import last_above
from cubesep.stats.base import Analysis, paired_maps
from cubesep.stats.spectra.analysis import NOISE_PAIRS, PowerSpectra, default_lmax
from cubesep.stats.spectra.coupling import dl_per_cl
from cubesep.stats.tensor.likelihood import GRID_POINTS, Likelihood, smooth_distortions
from cubesep.theory.spectra import Cosmology

_HIGHEST_DEFAULT_LMAX = 150  # beyond, there is little of r, and residuals stray from a power law
_FEWEST_REALIZATIONS, _MOST_FOR_VARIANCES = 20, 400
_DRAWN_R, _PIVOT = 0.01, 80
_POOR_FIT = 1e-3
_FAINTEST_GUARD = 1e-3  # the beam at which the band beyond lmax ends early
_GALACTIC_POLE_DEG = {"galactic": (0, 0), "equatorial": (62.872, 192.859), "ecliptic": (60.189, 180.023)}  # θ and φ


class TensorRatio(Analysis):
    """r from the BB bands between `lmin` and `lmax`, with an upper limit at this `confidence`.

    Residual foregrounds are fitted too, as D_ℓ ∝ ℓ^slope: by default of the Galaxy and of point sources. Their sum
    may stray smoothly from that shape, by the fraction `residual_distortion`, which counts in the error.
    Beside any mask, the sky within `galactic_cut_deg` of the Galactic plane is left out.
    The lensing B modes have `lensing_amplitude` times those of `cosmology`, whose own r is not used. `lensing_sigma` is
    the width of a Gaussian prior on that factor. The other options are those of `PowerSpectra`.
    """

    analysis: ClassVar[str] = "r"
    version: ClassVar[int] = 2
    needs: ClassVar[tuple[str, ...]] = ("cmb", "mc_cmb", "mc_noise")
    wants: ClassVar[tuple[str, ...]] = ("weights",)

    lmin: int = Field(2, ge=2)
    lmax: int | None = Field(None, ge=3)
    bin_width: int = Field(10, ge=1)
    galactic_cut_deg: float = Field(20.0, ge=0, le=70)
    noise: Literal["hm", "yr", "hr", "ensemble"] | None = None
    apodization_arcmin: float | None = Field(None, gt=0, le=3600)
    # Sources have a slope of 2 on the sky, but a method lets more of them through as its noise grows with ℓ.
    residual_slopes: Annotated[tuple[Annotated[float, Field(ge=-3, le=4)], ...], Listed] = (-0.4, 2.3)
    residual_distortion: float = Field(0.2, ge=0, le=0.5)
    lensing_amplitude: float = Field(1.0, gt=0, le=10)
    lensing_sigma: float = Field(0.0, ge=0, le=10)
    confidence: float = Field(0.95, ge=0.5, le=0.999)
    cosmology: Cosmology = Cosmology()

    def run(  # type: ignore[override]
        self,
        cmb: xr.Dataset,
        mc_cmb: xr.Dataset,
        mc_noise: xr.Dataset | None = None,
        *,
        mask: Any = None,
        weights: Any = None,
    ) -> xr.Dataset:
        """The errors come from `mc_noise` and skies drawn here, so `mc_cmb` may have any r. It fills `ensemble`."""
        if len(paired_maps(self.analysis, cmb, mc_cmb, mc_noise)[0]) == 1:
            raise InputError("r needs polarization, but the map or its ensemble has no Q and U: give them")
        if mc_noise is None:
            raise InputError("r needs the noise realizations apart from the CMB's: give monte_carlo.noise, or mc_noise")
        if (count := mc_noise.sizes["realization"]) < _FEWEST_REALIZATIONS:
            raise InputError(f"r needs {_FEWEST_REALIZATIONS} or more realizations for its errors, but has {count}")
        if len(set(self.residual_slopes)) < len(self.residual_slopes):
            raise InputError("r: one of residual_slopes is listed twice; keep one")
        lmax = self.lmax or min(default_lmax(cmb), _HIGHEST_DEFAULT_LMAX)
        mc_noise, spectra = lazy_cube(mc_noise), self._spectra(cmb, mc_noise, lmax)
        cut = task(_high_latitudes, cmb.attrs["nside"], cmb.attrs["frame"], self.galactic_cut_deg)
        cmb = with_masks(lazy_cube(cmb), task(kept_by_both, own_masks(cmb, 3), [cut, cut]))

        def bb(analysis: PowerSpectra, *ensembles: xr.Dataset) -> xr.Dataset:
            found = analysis.run(cmb, *ensembles, mask=mask, weights=weights).sel(spectrum="BB", spectrum_2="BB")
            # MASTER puts into its last band whatever leaks in from higher multipoles, so that one is never fitted.
            used = np.flatnonzero(((found["ell_min"] >= self.lmin) & (found["ell"] <= lmax)).values[:-1])
            if used.size < (least := len(self.residual_slopes) + 2):
                raise InputError(
                    f"r needs {least} or more bands from ℓ = {self.lmin} to {lmax}, but has {used.size}: "
                    "use sharper maps, or lower lmin or bin_width"
                )
            return found.isel(ell=used, ell_2=used)

        bands, noise = bb(spectra, mc_cmb, mc_noise), mc_noise.isel(realization=slice(_MOST_FOR_VARIANCES))
        drawn = [
            bb(spectra, self._drawn(noise, 1, 0), noise),
            bb(spectra, self._drawn(noise, 1, _DRAWN_R), noise),
            bb(spectra.model_copy(update={"noise": None}), self._drawn(noise, 0, _DRAWN_R)),
        ]
        dl, members, windows, covariance = (
            whole_block(bands[name].data) for name in ("dl", "ensemble", "windows", "covariance")
        )
        drawn_bands = [whole_block(one["ensemble"].data) for one in drawn]
        found = task(_estimates, self, bands["ell"].values, dl, members, windows, covariance, drawn_bands)
        coords = {name: bands[name].variable for name in ("ell", "ell_min", "ell_max", "realization")}
        attrs = {"lmax": int(bands["ell_max"][-1]), "noise": bands.attrs["noise"], "confidence": self.confidence}
        result = xr.Dataset(coords=coords, attrs=attrs)
        return result.assign(lazy_variables(found, {**result.sizes, "grid": GRID_POINTS}, **_VARIABLES))

    def summary(self, result: xr.Dataset) -> str:
        r, sigma, limit = (result[name].item() for name in ("r", "sigma", "upper_limit"))
        warning = " The model fits badly: foregrounds may be left, so mask more of the Galaxy." * (
            result["pte"].item() < _POOR_FIT
        )
        return f"r = {r:.2g} ± {sigma:.2g}, and below {limit:.2g} at {100 * self.confidence:g}%.{warning}"

    def templates(self, lmax: int) -> np.ndarray:
        """C_ℓ (part, [TT, EE, BB, TE], ell) of the lensed scalar modes, and of the tensor modes for r = 1."""
        scalar, total = (self.cosmology.model_copy(update={"r": r}).spectra(lmax).lensed.astype(float) for r in (0, 1))
        return np.array([scalar * [[1], [1], [self.lensing_amplitude], [1]], total - scalar])

    def _spectra(self, cmb: xr.Dataset, mc_noise: xr.Dataset, lmax: int) -> PowerSpectra:
        """The errors are right only if the realizations' noise is removed as the data's is."""
        usable = [pair for pair in NOISE_PAIRS if pair in pairs_of(cmb) and pair in pairs_of(mc_noise)] + ["ensemble"]
        if self.noise and self.noise not in usable:
            raise InputError(f"r: `noise: {self.noise}` needs those splits of both the map and the noise ensemble")
        return PowerSpectra(
            estimator="master",
            lmax=max(lmax, min(lmax + self.bin_width, last_above(cmb["transfer"].values[0], _FAINTEST_GUARD))),
            bin_width=self.bin_width,
            noise=self.noise or usable[0],
            apodization_arcmin=self.apodization_arcmin,
            purify_b=True,
        )

    def _drawn(self, like: xr.Dataset, scalar: float, r: float) -> xr.Dataset:
        """Gaussian Q and U, one sky for each realization of `like`. Its two parts do not depend on their amounts."""
        numbers, transfer = like["realization"].values, like["transfer"].values
        sizes = as_lazy(like["maps"]).chunks[0]
        groups = np.split(numbers, np.cumsum(sizes)[:-1])
        draw = partial(_draw, self, (scalar, r), transfer, like.attrs["nside"])
        name = f"polarization-{tokenize(repr(self), scalar, r, transfer, like.attrs['nside'], groups)}"
        maps = from_blocks(draw, lambda i, *_: groups[i], (sizes, (3,), (like.sizes["cell"],)), np.float32, name)
        return map_cube(maps, {"realization": list(numbers)}, transfer, like.attrs["frame"])


_BANDS = ("dl", "dl_sigma", "dl_lensing", "dl_tensor", "dl_residual")
_VARIABLES = {
    **dict.fromkeys(("r", "sigma", "upper_limit", "chi2", "pte"), ("", float)),
    **dict.fromkeys(("r_grid", "posterior"), ("grid", float)),
    **dict.fromkeys(("ensemble", "ensemble_sigma"), ("realization", float)),
    **dict.fromkeys(_BANDS, ("ell", float)),
}


def _high_latitudes(nside: int, frame: str, cut_deg: float) -> np.ndarray:
    pole = ang2vec(np.radians(_GALACTIC_POLE_DEG[frame]))
    return np.abs(ring_base(nside).pix2vec(np.arange(npix_of(nside))) @ pole) >= np.sin(np.radians(cut_deg))


def _draw(
    analysis: TensorRatio, amounts: tuple[float, float], transfer: np.ndarray, nside: int, numbers: np.ndarray
) -> np.ndarray:
    lmax, skies = transfer.shape[1] - 1, []
    powers = analysis.templates(lmax)[:, :3].clip(0) * np.multiply.outer(amounts, [0, 1, 1])[..., None]
    for number in numbers:
        rng = np.random.default_rng(number)
        white = np.array([[white_alm(rng, lmax) for _ in part] for part in powers])
        skies.append(synthesize(filtered(white, np.sqrt(powers) * transfer).sum(axis=0), nside))
    return np.array(skies)


def _estimates(
    analysis: TensorRatio,
    centres: np.ndarray,
    dl: np.ndarray,
    members: np.ndarray,
    windows: np.ndarray,
    covariance: np.ndarray,
    drawn: Sequence[np.ndarray],
) -> dict[str, Any]:
    used = np.isfinite(dl)
    dl, members, windows, covariance = dl[used], members[:, used], windows[used], covariance[np.ix_(used, used)]
    if dl.size < len(analysis.residual_slopes) + 2:
        raise InputError(f"r: the high-pass filter leaves {dl.size} bands, which are too few; raise lmax")
    likelihood = _likelihood(analysis, centres[used], windows, covariance, *(one[:, used] for one in drawn))
    peaks = np.array([likelihood.peak(one) for one in (dl, *members)])
    best, *others = (likelihood.fit(one, peak[None]) for one, peak in zip((dl, *members), peaks, strict=True))
    (grid, posterior), slopes = likelihood.posterior(dl), len(analysis.residual_slopes)
    bands = np.full((len(_BANDS), used.size), np.nan)
    bands[:, used] = dl, best.band_sigmas[0], likelihood.scalar, likelihood.tensor, best.residual[0]
    return {
        "r": peaks[0],
        "sigma": best.sigma[0],
        "upper_limit": np.interp(analysis.confidence, cumulative_trapezoid(posterior, grid, initial=0), grid),
        "chi2": best.chi2[0],
        "pte": chdtrc(dl.size - 1 - slopes, best.chi2[0]),
        "r_grid": grid,
        "posterior": posterior,
        "ensemble": peaks[1:],
        "ensemble_sigma": [one.sigma[0] for one in others],
        **dict(zip(_BANDS, bands, strict=True)),
    }


def _likelihood(
    analysis: TensorRatio,
    centres: np.ndarray,
    windows: np.ndarray,
    covariance: np.ndarray,
    without: np.ndarray,
    both: np.ndarray,
    alone: np.ndarray,
) -> Likelihood:
    """The last three are bands (realization, band): of scalars and noise, of those and tensors, and of tensors."""
    ell = np.arange(windows.shape[-1])
    theory = analysis.templates(ell[-1]) * dl_per_cl(ell[-1])
    scalar, tensor = np.tensordot(theory, windows[:, :4], ((1, 2), (1, 2)))
    parts = [without, (both - without - alone) / np.sqrt(_DRAWN_R), alone / _DRAWN_R]
    variances, spread = np.var(parts, axis=1, ddof=3), np.sqrt(np.diag(covariance))  # with an unbiased inverse
    laws = (np.maximum(ell, 1) / _PIVOT) ** np.array(analysis.residual_slopes)[:, None]
    lensing = theory[:1, 2] * analysis.lensing_sigma / analysis.lensing_amplitude
    return Likelihood(
        scalar,
        tensor,
        variances,
        correlation=covariance / np.outer(spread, spread),
        residuals=laws @ windows[:, 2].T,
        distortions=smooth_distortions(centres, analysis.residual_distortion * bool(len(laws))),
        uncertain=lensing[lensing.any(axis=1)] @ windows[:, 2].T,
    )
