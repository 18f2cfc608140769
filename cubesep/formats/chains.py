"""Chains as the text files that GetDist reads."""

from __future__ import annotations

import io

import numpy as np
import xarray as xr

from cubesep.errors import InputError
from cubesep.location import as_location

_DERIVED = ("H0", "clamp")


def export_chains(parameters: xr.Dataset, folder: object, *, overwrite: bool = False) -> None:
    """Write `<fit>.txt`, `.paramnames` and `.ranges` for each fit: `getdist.loadMCSamples("FOLDER/TT_1000")`."""
    if "chain" not in parameters:
        raise InputError("export_chains takes the result of `parameters`, which holds a chain")
    location, parameters = as_location(folder), parameters.compute()
    files = {}
    for name in parameters["fit"].values:
        one = parameters.sel(fit=name)
        one = one.isel(parameter=one["sigma"].values > 0)
        names, table = one["parameter"].values, io.StringIO()
        np.savetxt(
            table, np.column_stack([np.ones(one.sizes["sample"]), one["minus_log_posterior"], one["chain"]]), "%.9g"
        )
        labelled = zip(names, one["latex"].values, strict=True)
        bounded = zip(names, one["lower"].values, one["upper"].values, strict=True)
        files[f"{name}.txt"] = table.getvalue()
        files[f"{name}.paramnames"] = "".join(f"{key}{'*' * (key in _DERIVED)} {latex}\n" for key, latex in labelled)
        files[f"{name}.ranges"] = "".join(f"{key} {low} {high}\n" for key, low, high in bounded if np.isfinite(low))
    with location.explained():
        filesystem, path = location.filesystem()
        if not overwrite and any(filesystem.exists(f"{path}/{name}") for name in files):
            raise InputError(f"{location.url} holds these chains already: choose another folder, or ask to overwrite")
        if location.is_local:
            filesystem.makedirs(path, exist_ok=True)
        for name, text in files.items():
            filesystem.pipe_file(f"{path}/{name}", text.encode())
