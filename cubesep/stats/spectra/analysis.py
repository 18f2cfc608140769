"""The power spectra of a cleaned sky, of its splits, of its ensembles and of its residuals (Figs. 13, 14, 35, 36)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import dask.array as da
import numpy as np
import xarray as xr
from pydantic import Field

from cubesep.cube.lazy import lazy_cube, lazy_variables, map_rows, task, whole_block
from cubesep.cube.masks import analysis_masks, given_masks
from cubesep.cube.passes import ensemble_sum, gathered
from cubesep.cube.schema import labels, mask_fields
from cubesep.cube.splits import pairs_of
from cubesep.errors import InputError
from cubesep.options import Listed
from cubesep.sphere.windows import last_above
from cubesep.stats.base import Analysis, check_alike, component_maps
from cubesep.stats.spectra.bands import BAND, BAND_BY_BAND, NOISE_INCLUDED, WINDOW, band_dataset
from cubesep.stats.spectra.coupling import Coupling
from cubesep.stats.spectra.estimate import estimated, with_measured_errors
from cubesep.stats.spectra.estimators import band_powers, master
from cubesep.stats.spectra.masked_maps import MaskedMaps
from cubesep.stats.spectra.pseudo import SPECTRA, MaskedSky, pairs_of_fields, pixel_weights
from cubesep.theory.spectra import LMAX

_DEFAULT_BEAM, _FAINTEST_BEAM = 0.05, 1e-4
_ENOUGH_FOR_ERRORS = 100
_TAPER_ARCMIN_TIMES_LMAX = 3 * 180 * 60  # three half-wavelengths at ℓmax
_PURE_TAPER_ARCMIN = 600
# The halves of a ring share noise that their difference misses, so they come last (Section 2.2.4).
NOISE_PAIRS = ("hm", "yr", "hr")


def default_lmax(cmb: xr.Dataset) -> int:
    return min(LMAX, 2 * cmb.attrs["nside"], last_above(cmb["transfer"].values[0], _DEFAULT_BEAM))


class PowerSpectra(Analysis):
    """TT, EE, BB, TE, TB and EB band powers, corrected for the mask, the beam, the pixel window and any filter.

    `edges` are the first multipole of each band and the one after the last, in place of `lmax` and `bin_width`.
    `noise` is a pair of splits or "ensemble"; by default the first that there is of hm, yr, hr and the ensemble.
    """

    analysis: ClassVar[str] = "spectra"
    version: ClassVar[int] = 2
    needs: ClassVar[tuple[str, ...]] = ("cmb",)
    wants: ClassVar[tuple[str, ...]] = ("mc_cmb", "mc_noise", "components", "weights")

    estimator: Literal["xfaster", "master"] = "xfaster"
    lmax: int | None = Field(None, ge=3)
    bin_width: int | None = Field(None, ge=1)
    edges: Annotated[tuple[Annotated[int, Field(ge=2)], ...], Listed] | None = None
    noise: Literal["hm", "yr", "hr", "ensemble"] | None = None
    apodization_arcmin: float | None = Field(None, ge=0, le=3600)
    purify_b: bool = False
    remove_dipole: bool = True
    extragalactic: Annotated[tuple[str, ...], Listed] = ("cib", "tsz", "ksz", "radio_sources", "infrared_sources")

    def run(  # type: ignore[override]
        self,
        cmb: xr.Dataset,
        mc_cmb: xr.Dataset | None = None,
        mc_noise: xr.Dataset | None = None,
        *,
        mask: Any = None,
        weights: Any = None,
        components: Mapping[str, xr.Dataset] | None = None,
    ) -> xr.Dataset:
        """`weights` multiply the apodized mask. `components` are those of a simulated sky, after cleaning."""
        ensembles = {name: one for name, one in (("mc_cmb", mc_cmb), ("mc_noise", mc_noise)) if one is not None}
        check_alike(cmb, **ensembles)
        stokes = min(cube.sizes["stokes"] for cube in (cmb, *ensembles.values()))
        cmb, (edges, reach), source = lazy_cube(cmb), self._bands(cmb), self._noise_source(cmb, mc_noise)
        lmax, count = int(edges[-1]) - 1, len(pairs_of_fields(stokes))
        masked = MaskedMaps(self._masked_sky(cmb, mask, weights, stokes, lmax), stokes, (count, lmax + 1))
        coupling = task(Coupling, masked.sky, cmb["transfer"].values[:stokes, : reach + 1])

        halves = {pair: masked.halves(cmb, pair) for pair in pairs_of(cmb)}
        mean_noise, noise_estimates = np.zeros(masked.shape), 1
        if source in halves:
            total, noise = (whole_block(masked.spectra(maps)) for maps in halves[source])
            noise_map = whole_block(halves[source][1])
        else:
            total, noise, noise_map = whole_block(masked.spectra(masked.maps(cmb))), None, None
        if mc_noise is not None and source not in set(halves) & set(pairs_of(mc_noise)):
            summed = ensemble_sum(masked.spectra(masked.maps(mc_noise)))
            mean_noise = task(np.divide, summed, mc_noise.sizes["realization"])
            if source == "ensemble":
                noise, noise_estimates = mean_noise, mc_noise.sizes["realization"]
                noise_map = whole_block(masked.maps(mc_noise)[0])

        plain = task(master, coupling, edges)
        found = task(
            estimated, self.estimator, masked.sky, coupling, edges, plain, total, noise, noise_map, noise_estimates
        )
        estimator = task(dict.get, found, "estimator")
        sizes = {"ell": edges.size - 1, "ell_2": edges.size - 1, "multipole": reach + 1, "mask_field": min(stokes, 2)}
        sizes |= dict.fromkeys(("spectrum", "spectrum_2", "true_spectrum"), count)
        variables: dict[str, Any] = lazy_variables(
            found,
            sizes,
            dl=(BAND, float),
            sigma=(BAND, float),
            covariance=(BAND_BY_BAND, float),
            windows=(WINDOW, np.float32),
            f_sky=("mask_field", float),
            **({"fisher": (BAND_BY_BAND, float), "converged": ("", bool)} if self.estimator == "xfaster" else {}),
        )
        coords: dict[str, Any] = {"mask_field": labels(mask_fields(stokes))}

        def powers(operator: Any, pseudo: da.Array, less: Any = 0.0) -> da.Array:
            return map_rows(band_powers, (count, edges.size - 1), float, pseudo, operator, less)

        band = ("spectrum", "ell")
        if halves:
            sums, differences = (
                powers(plain, da.stack([masked.spectra(maps) for maps in half]))
                for half in zip(*halves.values(), strict=True)
            )
            by_pair = {"half_sum": sums, "half_difference": differences, "cross": sums - differences}
            variables |= {name: (("pair", *band), values) for name, values in by_pair.items()}
            coords["pair"] = labels(halves)
        if mc_cmb is not None:
            members = powers(estimator, masked.simulated(mc_cmb, mc_noise, source), mean_noise)
            variables["ensemble"] = (("realization", *band), gathered(members))
            coords["realization"] = mc_cmb["realization"].values
            if mc_noise is not None and mc_cmb.sizes["realization"] >= _ENOUGH_FOR_ERRORS:
                errors = task(with_measured_errors, found, whole_block(variables["ensemble"][1]), edges)
                variables |= lazy_variables(errors, sizes, sigma=(BAND, float), covariance=(BAND_BY_BAND, float))
        if components:
            maps = {name: component_maps(cmb, name, cube, stokes) for name, cube in components.items()}
            variables["residual"] = (
                ("component", *band),
                powers(plain, da.stack(list(map(masked.spectra, maps.values())))),
            )
            coords["component"] = labels(maps)
            if distant := [one for name, one in maps.items() if name in self.extragalactic]:
                variables["extragalactic"] = (band, powers(estimator, masked.spectra(sum(distant[1:], distant[0]))))
        result = band_dataset(variables, SPECTRA[:count], edges, noise=source, estimator=self.estimator)
        return result.assign_coords(coords)

    def summary(self, result: xr.Dataset) -> str:
        notes = []
        if result.attrs["noise"] == NOISE_INCLUDED:
            notes.append("these spectra include noise, as there are no splits and no noise ensemble to measure it.")
        if not result.get("converged", True):
            notes.append("XFaster did not converge: its band powers are unbiased, but their Fisher matrix is rough.")
        return " ".join(notes)

    def _bands(self, cmb: xr.Dataset) -> tuple[np.ndarray, int]:
        """The edges, and the highest multipole whose leakage into the bands is followed."""
        limit = min(last_above(cmb["transfer"].values[0], _FAINTEST_BEAM), LMAX)
        if self.edges is None:
            lmax = self.lmax or default_lmax(cmb)
            width = self.bin_width or (25 if lmax >= 500 else 10 if lmax >= 100 else 5)
            edges = [*range(width, min(lmax, limit) + 2 - (width + 1) // 2, width), lmax + 1]
        elif self.lmax or self.bin_width or len(self.edges) < 2 or min(np.diff(self.edges)) < 1:
            raise InputError("spectra: edges must be two or more rising multipoles, without lmax or bin_width")
        else:
            edges, lmax = list(self.edges), self.edges[-1] - 1
        if lmax > limit:
            raise InputError(f"spectra: ℓ = {lmax} is beyond the map's band limit, ℓ = {limit}; lower lmax or edges")
        return np.array([2, *(edge for edge in edges if edge > 2)]), min(limit, lmax + 32 + lmax // 4)

    def _noise_source(self, cmb: xr.Dataset, mc_noise: xr.Dataset | None) -> str:
        sources = [pair for pair in NOISE_PAIRS if pair in pairs_of(cmb)] + ["ensemble"] * (mc_noise is not None)
        if self.noise and self.noise not in sources:
            lacking = "a noise ensemble" if self.noise == "ensemble" else f"the splits {self.noise}1 and {self.noise}2"
            raise InputError(f"spectra: `noise: {self.noise}` needs {lacking}")
        return self.noise or next(iter(sources), NOISE_INCLUDED)

    def _masked_sky(self, cmb: xr.Dataset, mask: Any, weights: Any, stokes: int, lmax: int) -> Any:
        if self.purify_b and (stokes == 1 or (self.apodization_arcmin == 0 and weights is None)):
            raise InputError("spectra: purify_b needs Q and U, and a mask that is apodized")
        usual = _TAPER_ARCMIN_TIMES_LMAX / lmax
        defaults = (usual, max(2 * usual, _PURE_TAPER_ARCMIN) if self.purify_b else usual)
        widths = defaults if self.apodization_arcmin is None else (self.apodization_arcmin,) * 2
        given = given_masks(weights, stokes, "weights")
        tapered = task(pixel_weights, analysis_masks(cmb, mask, stokes), given, widths, lmax, self.purify_b)
        return task(MaskedSky, tapered, lmax, pure=self.purify_b, remove_dipole=self.remove_dipole)
