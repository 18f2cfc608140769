"""Tables of products, as pandas DataFrames of text. Each takes one result, or several by their labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from cubesep.report.labels import PARAMETER_NAMES, Results, by_label, computed, difference_name, joined, number, unit_of

Rows = dict[tuple[str, str], str]  # the text of each cell, by its row's two headings
_ABSENT = "—"
_MOST_VALUES = 12  # of a variable, in a table of whatever a product holds


def with_error(value: float, sigma: float) -> str:
    """To two digits of the error.

    >>> with_error(0.022383, 0.00015), with_error(-1234.5, 310)
    ('0.02238 ± 0.00015', '−1230 ± 310')
    """
    if not 0 < sigma < math.inf:
        return number(value, ".4g")
    places = 1 - math.floor(math.log10(sigma))
    return " ± ".join(number(round(one, places) + 0.0, f".{max(places, 0)}f") for one in (value, sigma))


def _percent(share: float) -> str:
    return number(share, ".1%")


def _digits(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return number(value, "g" if value.is_integer() else "#.4g").rstrip(".")


def _rows(name: str, form: Callable[..., str], *arrays: xr.DataArray) -> Rows:
    """A row for each element of the first array that is not NaN, keyed by `name` and the element's labels."""
    arrays, rows = xr.broadcast(*arrays), {}
    for index in np.ndindex(arrays[0].shape):
        values = [array.values.item(index) for array in arrays]
        labels = (arrays[0][dim].values[at] for dim, at in zip(arrays[0].dims, index, strict=True))
        if not pd.isna(values[0]):
            rows[name, ", ".join(map(str, labels))] = form(*values)
    return rows


def _table(columns: Mapping[str, Rows]) -> pd.DataFrame:
    keys = list(dict.fromkeys(key for column in columns.values() for key in column))
    names = list(dict.fromkeys(name for name, _ in keys))
    keys.sort(key=lambda key: names.index(key[0]))
    cells = {label: [column.get(key, _ABSENT) for key in keys] for label, column in columns.items()}
    table = pd.DataFrame(cells, pd.MultiIndex.from_tuples(keys, names=[None, None]))
    return table if any(place for _, place in keys) else table.droplevel(1)


def _of_each(results: Results, who: str, needed: str, rows: Callable[[xr.Dataset], Any]) -> pd.DataFrame:
    """A column for each result, of the `rows` that its variables `needed` give."""
    return _table({label or "value": rows(one) for label, one in computed(results, who, *needed.split()).items()})


def _named(values: xr.DataArray, dim: str, form: str) -> xr.DataArray:
    return values.assign_coords({dim: [form.format(one) for one in values[dim].values]})


def comparison(result: xr.Dataset) -> pd.DataFrame:
    """Sky fractions, and standard deviations in each map's own mask and in the common one (Table 1)."""

    def rows(one: xr.Dataset) -> Rows:
        found = _rows("sky kept", _percent, _named(one["f_sky"], "region", "{} mask"))
        for step in one["table_nside"].values:
            at = one.sel(table_nside=step)
            for name, words in (("std", "maps"), ("half_difference_std", "half-differences")):
                title = f"σ of the {words} at Nside {step} and {at['table_fwhm_arcmin'].item():.4g}′, µK"
                found |= _rows(title, _digits, _named(at[name], "region", "{} mask"))
        return found

    (result,) = computed(result, "comparison", "f_sky", "std", "half_difference_std").values()
    return _table({label: rows(result.sel(label=label)) for label in result["label"].values})


def differences(result: xr.Dataset) -> pd.DataFrame:
    """The rms in µK of each pair's difference, in the common mask."""
    (result,) = computed(result, "differences", "difference_rms").values()
    rms = result["difference_rms"].assign_coords(pair=list(map(difference_name, result["pair"].values)))
    columns = {f"{one}, µK": _rows("rms", _digits, rms.sel(stokes=one)) for one in rms["stokes"].values}
    return _table(columns).droplevel(0)


def common_mask(result: xr.Dataset) -> pd.DataFrame:
    """The share of the sky that each variant keeps."""
    (result,) = computed(result, "common_mask", "f_sky").values()
    return _table({one["mask_field"].item(): _rows("sky kept", _percent, one) for one in result["f_sky"].T})


def coefficients(result: xr.Dataset) -> pd.DataFrame:
    """SEVEM's coefficient of each template, with a column for each cleaned channel (Tables 7 to 9)."""
    (result,) = computed(result, "coefficients", "coefficient").values()
    return _table(
        {
            f"channel {one['cleaned'].item()}": {
                key: text for row in one for key, text in _rows(row["stokes"].item(), _digits, row).items()
            }
            for one in result["coefficient"].transpose("cleaned", "stokes", ...)
        }
    ).sort_index(level=0, sort_remaining=False)


def global_parameters(result: xr.Dataset) -> pd.DataFrame:
    """The value that Commander adopts for each channel's global parameters."""
    (result,) = computed(result, "global_parameters", "value").values()
    columns = {one["global_parameter"].item(): _rows("channel", _digits, one) for one in result["value"].T}
    return _table(columns)


def one_point(results: Results) -> pd.DataFrame:
    """Lower-tail probabilities, and the excess of the data's variance (Tables 3 and 10)."""

    def rows(one: xr.Dataset) -> Rows:
        found: Rows = {}
        for tails in _named(one["lower_tail"], "nside", "Nside {}").transpose("statistic", ...):
            found |= _rows(f"lower tail of the {tails['statistic'].item()}", _percent, tails)
        return found | _rows("excess variance", _percent, _named(one["excess_variance"], "nside", "Nside {}"))

    return _of_each(results, "one_point", "lower_tail excess_variance", rows)


def n_point(results: Results) -> pd.DataFrame:
    """The probability to exceed each function's χ² (Tables 4 and 11)."""

    def rows(one: xr.Dataset) -> Rows:
        pairs = zip(one["function"].values, one["pte"].values, strict=True)
        return {name.replace("two_", "two-").rpartition("_")[::2]: _percent(pte) for name, pte in pairs}

    return _of_each(results, "n_point", "pte", rows)


def templates(results: Results) -> pd.DataFrame:
    """Correlations with the templates, and the part of each that noise shared with the map makes (Table 2)."""

    def rows(one: xr.Dataset) -> Rows:
        shared = one["noise_r"].where(one["noise_r"] != 0)
        return _rows("r", with_error, one["r"], one["sigma"]) | _rows(
            "shared noise", lambda r: number(r, ".2g"), shared
        )

    return _of_each(results, "templates", "r sigma noise_r", rows)


def mismatch(results: Results) -> pd.DataFrame:
    """The factors on the ensembles' amplitudes that would match the data."""

    def rows(one: xr.Dataset) -> Rows:
        noise = _rows("noise", with_error, one["noise_factor"], one["noise_sigma"])
        return noise | {("CMB, with any residuals", "T"): with_error(one["cmb_factor"].item(), one["cmb_sigma"].item())}

    return _of_each(results, "mismatch", "noise_factor noise_sigma cmb_factor cmb_sigma", rows)


def parameters(results: Results) -> pd.DataFrame:
    """Each fit's means and σ, and its goodness."""

    def rows(one: xr.Dataset) -> Rows:
        found: Rows = {}
        one = one.assign_coords(parameter=[PARAMETER_NAMES.get(name, name) for name in one["parameter"].values])
        for name in one["fit"].values:
            fit, title = one.sel(fit=name), name.replace("_", " to ℓ = ")
            found |= _rows(title, with_error, fit["mean"], fit["sigma"])
            found[title, f"χ² of {fit['bands'].item()} bands"] = f"{fit['chi2'].item():.1f}"
            found[title, "probability to exceed"] = _percent(fit["pte"].item())
        return found

    return _of_each(results, "parameters", "mean sigma chi2 pte", rows)


def fnl(results: Results) -> pd.DataFrame:
    """f_NL, and the amplitude of the ISW-lensing bispectrum (Table 5)."""

    def rows(one: xr.Dataset) -> Rows:
        found: Rows = {}
        for shape in one["shape"].values:
            found |= _rows(f"{shape} f_NL", with_error, *one[["fnl", "sigma"]].sel(shape=shape).values())
        return found | _rows("ISW-lensing amplitude", with_error, one["isw_lensing"], one["isw_lensing_sigma"])

    return _of_each(results, "fnl", "fnl sigma isw_lensing isw_lensing_sigma", rows)


def lensing_b(results: Results) -> pd.DataFrame:
    """The lensing B modes' amplitude relative to the model's, and the goodness of that model."""

    def rows(one: xr.Dataset) -> Rows:
        amplitude = _rows("amplitude", with_error, one["amplitude"], one["sigma"])
        return (
            amplitude | _rows("χ²", "{:.1f}".format, one["chi2"]) | _rows("probability to exceed", _percent, one["pte"])
        )

    return _of_each(results, "lensing_b", "amplitude sigma chi2 pte", rows)


def scalar_names(product: xr.Dataset) -> list[str]:
    """The variables that `scalars` lists: single numbers, or a few with names."""
    return [
        str(name)
        for name, variable in product.data_vars.items()
        if variable.size <= _MOST_VALUES and all(product[dim].dtype.kind in "OU" for dim in variable.dims)
    ]


def scalars(results: Results) -> pd.DataFrame:
    """The few numbers that any products hold."""

    def rows(product: xr.Dataset) -> Rows:
        small = product[scalar_names(product)].compute()
        named = ((joined([name, unit_of(small, str(name))]), values) for name, values in small.items())
        return {key: text for name, values in named for key, text in _rows(name, _digits, values).items()}

    return _table({label or "value": rows(one) for label, one in by_label(results, "scalars").items()})
