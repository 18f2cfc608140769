"""Six-parameter ΛCDM fits to TT and to EE, each to several ℓmax (Fig. 15)."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field

from cubesep.cube.lazy import lazy_variables, task, whole_block
from cubesep.cube.schema import labels
from cubesep.errors import InputError
from cubesep.options import Listed
from cubesep.stats.base import Analysis
from cubesep.stats.parameters.fitting import TOLERATED_SIGMAS, WALKERS, fit
from cubesep.stats.parameters.likelihood import chosen_bands, has_template, likelihood_parts, whitened
from cubesep.stats.spectra.analysis import PowerSpectra
from cubesep.theory.expansion import LOWER, PARAMETERS, UPPER, expand

_REPORTED = (*PARAMETERS, "residual", "H0", "clamp")
_LATEX = (
    r"\Omega_\mathrm{b} h^2", r"\Omega_\mathrm{c} h^2", r"100\theta_\mathrm{MC}", r"\tau", r"\ln(10^{10} A_\mathrm{s})",
    r"n_\mathrm{s}", r"A_\mathrm{res}", "H_0", r"10^9 A_\mathrm{s} e^{-2\tau}",
)  # fmt: skip
_FEWEST_BANDS = 7
_LAYOUT = {
    **dict.fromkeys(("mean", "sigma", "best_fit"), ("parameter", float)),
    "chain": ("sample parameter", float),
    "minus_log_posterior": ("sample", float),
    **dict.fromkeys(("chi2", "pte", "effective_samples", "expansion_error"), ("", float)),
    "prior_limited": ("", bool),
}
_Multipoles = Annotated[tuple[Annotated[int, Field(ge=2)], ...], Listed]


class Parameters(Analysis):
    """Flat ΛCDM from the band powers between `lmin` and each of `lmax_tt` and `lmax_ee`; by default, from all of them.

    τ has a Gaussian prior, by default Planck 2018's. With `residual`, the amplitude of a foreground is marginalized.
    """

    analysis: ClassVar[str] = "parameters"
    version: ClassVar[int] = 1
    needs: ClassVar[tuple[str, ...]] = ("spectra",)
    wants: ClassVar[tuple[str, ...]] = ("template",)

    lmin: int = Field(50, ge=2)
    lmax_tt: _Multipoles | None = None
    lmax_ee: _Multipoles | None = None
    tau: float = Field(0.0544, ge=0.02, le=0.2)
    tau_sigma: float = Field(0.0073, gt=0, le=0.1)
    residual: bool = True
    samples: int = Field(6400, ge=10 * WALKERS)
    seed: int = Field(0, ge=0, lt=2**32)

    def run(self, spectra: xr.Dataset, *, template: xr.Dataset | None = None) -> xr.Dataset:  # type: ignore[override]
        """`template` holds the spectra of a simulated sky, whose `extragalactic` is the shape of TT's residual."""
        if template is not None and not self.takes_template(template):
            raise InputError("parameters: the template must be the spectra of a sky with extragalactic `components`")
        fits, template = self._fits(spectra), spectra if template is None else template
        samples = -(-self.samples // WALKERS) * WALKERS
        options = {"tau": (self.tau, self.tau_sigma), "residual": self.residual, "samples": samples, "seed": self.seed}
        expansion, found = task(expand, spectra.sizes["multipole"] - 1), []
        for (name, _), bands in fits.items():
            parts = (whole_block(da.asarray(one.data)) for one in likelihood_parts(spectra, name, bands, template))
            result = task(fit, task(whitened, *parts), expansion, **options)
            found.append(lazy_variables(result, {"parameter": len(_REPORTED), "sample": samples}, **_LAYOUT))
        shapes = (
            "none" if not self.residual else "template" if has_template(n, template) else "poisson" for n, _ in fits
        )
        unbounded = np.full(len(_REPORTED) - len(PARAMETERS), np.inf)
        coords: dict[str, Any] = {
            "fit": labels(f"{name}_{lmax}" for name, lmax in fits),
            "spectrum": ("fit", labels(name for name, _ in fits)),
            "lmax": ("fit", [lmax for _, lmax in fits]),
            "bands": ("fit", [bands.size for bands in fits.values()]),
            "residual_shape": ("fit", labels(shapes)),
            "parameter": labels(_REPORTED),
            "latex": ("parameter", labels(_LATEX)),
            "lower": ("parameter", np.append(LOWER, -unbounded)),
            "upper": ("parameter", np.append(UPPER, unbounded)),
        }
        return xr.Dataset({name: xr.Variable.concat([one[name] for one in found], "fit") for name in _LAYOUT}, coords)

    def builds_on(self) -> Analysis:
        return PowerSpectra()

    def takes_template(self, simulated: xr.Dataset) -> bool:
        return "extragalactic" in simulated

    def summary(self, result: xr.Dataset) -> str:
        faults = {
            "too few multipoles to measure all six parameters, so the priors' edges count": result["prior_limited"],
            "the expanded spectra depart from CAMB's; see expansion_error": result["expansion_error"]
            > TOLERATED_SIGMAS,
            "ΛCDM fits badly; look for residuals or a wrong beam": result["pte"] < 1e-4,
        }
        return " ".join(f"{', '.join(at['fit'].values[at])}: {fault}." for fault, at in faults.items() if at.any())

    def _fits(self, spectra: xr.Dataset) -> dict[tuple[str, int], np.ndarray]:
        """The bands of each spectrum and ℓmax."""
        held = spectra["spectrum"].values if "spectrum" in getattr(spectra, "coords", ()) else ["TT"]
        fits = {}
        for name, limits in (("TT", self.lmax_tt), ("EE", self.lmax_ee)):
            for lmax in [None] * (name in held) if limits is None else limits:
                bands, lmax = chosen_bands(spectra, name, self.lmin, lmax), lmax or spectra.attrs["lmax"]
                if bands.size < _FEWEST_BANDS:
                    raise InputError(
                        f"parameters needs {_FEWEST_BANDS} or more bands from ℓ = {self.lmin} to {lmax}, but has "
                        f"{bands.size}: use sharper maps or narrower bands, or lower lmin"
                    )
                fits[name, lmax] = bands
        if not fits:
            raise InputError("parameters has nothing to fit: give lmax_tt or lmax_ee, and that spectrum")
        return fits
