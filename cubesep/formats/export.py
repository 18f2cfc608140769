"""CMB maps as FITS files in the layout of the Planck archive's COM_CMB_IQU products."""

from __future__ import annotations

import gzip
import io
from typing import Any

import numpy as np
import xarray as xr
from astropy.io import fits

from cubesep.cube.schema import split_maps, validate
from cubesep.errors import InputError, unknown_name
from cubesep.location import as_location
from cubesep.sphere.healpix import ring_to_nested
from cubesep.sphere.windows import pixel_window, ratio

_UNSEEN = -1.6375e30
_HALVES = {"hs": "half_sum", "hd": "half_difference"}


def export_fits(
    product: xr.Dataset, file: Any, *, split: str | None = None, realization: int | None = None, overwrite: bool = False
) -> None:
    """Write one set of maps in K_CMB and NESTED order, with its masks and its beam.

    `split` is "full" by default; for half-sums and half-differences it is "hmhs", "hmhd", "hrhs" and so on.
    """
    location = as_location(file)
    cube = _one_sky(product, split, realization).compute()
    with location.explained():
        filesystem, path = location.filesystem()
        if not overwrite and filesystem.exists(path):
            raise InputError(f"{location.url} exists: choose another name, or ask to overwrite it")
        buffer = io.BytesIO()
        fits.HDUList([fits.PrimaryHDU(), _map_table(cube), _beam_table(cube)]).writeto(buffer, checksum=True)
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
    if "maps" not in product:
        raise InputError("this product holds no maps to export: read it with cubesep.open_catalog")
    validate(product, "the product")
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
    maps = np.nan_to_num(ring_to_nested(cube["maps"].values) * np.float32(1e-6), nan=_UNSEEN, copy=False)
    columns = [fits.Column(f"{name}_STOKES", "E", "K_CMB", array=row) for name, row in zip("IQU", maps, strict=False)]
    if "mask" in cube:
        masks = ring_to_nested(cube["mask"].values.astype(np.uint8))
        columns += [fits.Column(f"{name}MASK", "B", array=row) for name, row in zip("TP", masks, strict=False)]
    table = fits.BinTableHDU.from_columns(columns, name="COMP-MAP")
    table.header.update(
        PIXTYPE="HEALPIX", ORDERING="NESTED", NSIDE=cube.attrs["nside"], FIRSTPIX=0, LASTPIX=maps.shape[1] - 1
    )
    table.header.update(INDXSCHM="IMPLICIT", OBJECT="FULLSKY", COORDSYS=cube.attrs["frame"].upper(), BAD_DATA=_UNSEEN)
    table.header.update(POLAR=len(maps) > 1, POLCCONV="COSMO", RESOLN=(cube.attrs["fwhm_arcmin"], "arcmin"))
    if "method" in cube.attrs:
        table.header["METHOD"] = cube.attrs["method"].upper()
    return table


def _beam_table(cube: xr.Dataset) -> fits.BinTableHDU:
    transfer = cube["transfer"].values[:2]
    beam = ratio(transfer, pixel_window(cube.attrs["nside"], transfer.shape[1] - 1)[: len(transfer)])
    columns = [fits.Column(name, "E", array=row) for name, row in zip(("INT_BEAM", "POL_BEAM"), beam, strict=False)]
    table = fits.BinTableHDU.from_columns(columns, name="BEAMTF")
    table.header.update(LMIN=0, LMAX=transfer.shape[1] - 1)
    table.header["COMMENT"] = "The map carries this beam times the HEALPix pixel window."
    return table
