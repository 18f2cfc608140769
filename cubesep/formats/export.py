"""CMB maps as FITS files in the layout of the Planck archive's COM_CMB_IQU products."""

from __future__ import annotations

import gzip
import io
import re
from typing import Any
from urllib.parse import quote

import numpy as np
import xarray as xr
from astropy.io import fits

from cubesep.cube.schema import UNIT, as_cube, split_maps, validate
from cubesep.errors import InputError, unknown_name
from cubesep.location import as_location
from cubesep.sphere.healpix import ring_to_nested
from cubesep.sphere.windows import pixel_window, ratio

_UNSEEN = -1.6375e30
_MOST_COLUMNS = 200
_HALVES = {"hs": "half_sum", "hd": "half_difference"}


def export_fits(
    product: xr.Dataset, file: Any, *, split: str | None = None, realization: int | None = None, overwrite: bool = False
) -> None:
    """Write one set of maps in K_CMB (another target's in its own unit) and NESTED order, with its masks and its beam.

    `split` is "full" by default; for half-sums and half-differences it is "hmhs", "hmhd", "hrhs" and so on.
    """
    location, product = as_location(file), as_cube(product)
    if "half_sum" in product or ("maps" in product and "stokes" in product["maps"].dims):
        cube = _one_sky(product, split, realization).compute()
        tables = [_map_table(cube), _beam_table(cube)]
    else:
        tables = [_table_of_variables(product)]
    with location.explained():
        filesystem, path = location.filesystem()
        if not overwrite and filesystem.exists(path):
            raise InputError(f"{location.url} exists: choose another name, or ask to overwrite it")
        buffer = io.BytesIO()
        fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(buffer, checksum=True)
        if not filesystem.isdir(folder := filesystem._parent(path)) and location.is_local:
            raise InputError(f"there is no folder {folder}: create it first")
        filesystem.pipe_file(path, gzip.compress(buffer.getbuffer(), 1) if path.endswith(".gz") else buffer.getvalue())


def _one_sky(product: xr.Dataset, split: str | None, realization: int | None) -> xr.Dataset:
    if "half_sum" in product:
        choices = {pair + half: (name, pair) for pair in product["pair"].values for half, name in _HALVES.items()}
        if split not in choices:
            raise InputError(f"this product holds several maps: choose one with split {', '.join(choices)}")
        name, pair = choices[split]
        product = product.sel(pair=pair).drop_vars(set(_HALVES.values()) - {name}).rename({name: "maps"})
    elif split not in (None, "full") and "split" not in product.dims:
        raise unknown_name("split", str(split), ["full"])
    validate(product, "the product", any_unit=True)
    if "realization" in product.dims or realization is not None:
        numbers = product["realization"].values.tolist() if "realization" in product.dims else []
        if realization not in numbers:
            held = f"{min(numbers)} to {max(numbers)}" if numbers else "none"
            raise InputError(f"choose a realization that the product has: it holds {held}")
        product = product.sel(realization=realization)
    maps = split_maps(product, split or "full")
    if "observed" in product:  # filled pixels are not data
        observed = product["observed"].sel(split=split or "full", drop=True)
        maps = maps.where(observed.isel(mask_field=xr.Variable("stokes", [0, 1, 1][: maps.sizes["stokes"]]), drop=True))
    return product.drop_vars(set(product.data_vars) - {"mask"}).assign(maps=maps)


def _map_table(cube: xr.Dataset) -> fits.BinTableHDU:
    factor, unit = (1e-6, "K_CMB") if cube.attrs["unit"] == UNIT else (1, cube.attrs["unit"])
    maps = np.nan_to_num(ring_to_nested(cube["maps"].values) * np.float32(factor), nan=_UNSEEN, copy=False)
    columns = [fits.Column(f"{name}_STOKES", "E", unit, array=row) for name, row in zip("IQU", maps, strict=False)]
    if "mask" in cube:
        masks = ring_to_nested(cube["mask"].values.astype(np.uint8))
        columns += [fits.Column(f"{name}MASK", "B", array=row) for name, row in zip("TP", masks, strict=False)]
    table = _healpix_table(columns, cube)
    table.header["POLAR"] = len(maps) > 1
    return table


def _table_of_variables(product: xr.Dataset) -> fits.BinTableHDU:
    """A column for each map of a product such as Commander's, named as in DUST_Q, and in its own unit. No draws."""
    names = [name for name, one in product.items() if one.dims[-1:] == ("cell",) and "draw" not in one.dims]
    if not names or "nside" not in product.attrs:
        raise InputError("this product holds no maps to export: read it with cubesep.open_catalog")
    if sum(product[name].size for name in names) > _MOST_COLUMNS * product.sizes["cell"]:
        raise InputError(f"this product has over {_MOST_COLUMNS} maps: select some in Python, and export those")
    columns = []
    for name, variable in product[names].compute().items():
        for index in np.ndindex(variable.shape[:-1]):
            parts = [name, *(variable[dim].values[i] for dim, i in zip(variable.dims, index, strict=False))]
            title = re.sub(r"[^A-Z0-9]", "_", quote("_".join(map(str, parts)), safe="").upper())
            values = np.nan_to_num(ring_to_nested(variable.values[index].astype(np.float32)), nan=_UNSEEN)
            columns.append(fits.Column(title, "E", variable.attrs.get("units"), array=values))
    return _healpix_table(columns, product)


def _healpix_table(columns: list[fits.Column], product: xr.Dataset) -> fits.BinTableHDU:
    table, attrs = fits.BinTableHDU.from_columns(columns, name="COMP-MAP"), product.attrs
    table.header.update(
        PIXTYPE="HEALPIX", ORDERING="NESTED", NSIDE=attrs["nside"], FIRSTPIX=0, LASTPIX=product.sizes["cell"] - 1
    )
    table.header.update(INDXSCHM="IMPLICIT", OBJECT="FULLSKY", COORDSYS=attrs["frame"].upper(), BAD_DATA=_UNSEEN)
    table.header["POLCCONV"] = "COSMO"
    if "fwhm_arcmin" in attrs:
        table.header["RESOLN"] = (attrs["fwhm_arcmin"], "arcmin")
    if "method" in attrs:
        table.header["METHOD"] = attrs["method"].upper()
    return table


def _beam_table(cube: xr.Dataset) -> fits.BinTableHDU:
    transfer = cube["transfer"].values[:2]
    beam = ratio(transfer, pixel_window(cube.attrs["nside"], transfer.shape[1] - 1)[: len(transfer)])
    columns = [fits.Column(name, "E", array=row) for name, row in zip(("INT_BEAM", "POL_BEAM"), beam, strict=False)]
    table = fits.BinTableHDU.from_columns(columns, name="BEAMTF")
    table.header.update(LMIN=0, LMAX=transfer.shape[1] - 1)
    table.header["COMMENT"] = "The map carries this beam times the HEALPix pixel window."
    return table
