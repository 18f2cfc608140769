"""The names and units that figures and tables show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from cubesep.cube.schema import UNIT
from cubesep.errors import InputError

Results = xr.Dataset | Mapping[str, xr.Dataset]
PARAMETER_NAMES = {
    "ombh2": "Ω_b h²",
    "omch2": "Ω_c h²",
    "theta_MC_100": "100 θ_MC",
    "tau": "τ",
    "logA": "ln(10¹⁰ A_s)",
    "ns": "n_s",
    "H0": "H₀, km/s/Mpc",
    "clamp": "10⁹ A_s exp(−2τ)",
    "residual": "residual foreground",
}
_UNIT_NAMES = {UNIT: "µK", "1": ""}


def by_label(results: Results, who: str, *needed: str) -> dict[str, xr.Dataset]:
    """One result or several, by label. Each must hold the `needed` variables."""
    given = {results.attrs.get("method", ""): results} if isinstance(results, xr.Dataset) else results
    if not isinstance(given, Mapping) or not given or not all(isinstance(one, xr.Dataset) for one in given.values()):
        raise InputError(f'{who} takes a product as a Dataset, or several by their labels, as in {{"nilc": product}}')
    for label, result in given.items():
        if lacking := [name for name in needed if name not in result]:
            raise InputError(f"{who} needs `{lacking[0]}`, which {label or 'this Dataset'} lacks: give another product")
    return {str(label): result for label, result in given.items()}


def computed(results: Results, who: str, *needed: str) -> dict[str, xr.Dataset]:
    """Only the `needed` variables of each result, in memory."""
    return {label: result[list(needed)].compute() for label, result in by_label(results, who, *needed).items()}


def all_of(results: Mapping[str, xr.Dataset], dim: str) -> list[Any]:
    """The labels along a dimension, in any of the results."""
    return list(dict.fromkeys(value for result in results.values() for value in result[dim].values.tolist()))


def holding(results: Mapping[str, xr.Dataset], **where: Any) -> dict[str, xr.Dataset]:
    """That selection, of the results that have it."""
    return {
        label: result.sel(where)
        for label, result in results.items()
        if all(value in result.indexes[dim] for dim, value in where.items())
    }


def unit_of(dataset: xr.Dataset, name: str) -> str:
    """Cubes are in µK unless something says otherwise, so any other unit wins."""
    own = dataset[name].attrs
    stated = [unit for unit in (own.get("unit"), own.get("units"), dataset.attrs.get("unit")) if unit]
    unit = min(stated, key=lambda one: one == UNIT, default="")
    return _UNIT_NAMES.get(unit, unit.replace("uK", "µK").replace("^2", "²"))


def resolution_of(dataset: xr.Dataset) -> str:
    fwhm, nside = dataset.attrs.get("fwhm_arcmin"), dataset.attrs.get("nside")
    return joined([fwhm and f"{rounded(fwhm, 4):g}′", nside and f"Nside {nside}"])


def rounded(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")


def difference_name(pair: str) -> str:
    return pair.replace(" - ", " − ")


def joined(parts: Sequence[Any]) -> str:
    return ", ".join(str(part) for part in parts if part)


def number(value: float, form: str = "g") -> str:
    """With a true minus sign.

    >>> number(-1e-6), number(-0.126, ".2f")
    ('−1e−06', '−0.13')
    """
    return format(value, form).replace("-", "−")
