"""Which HEALPix pixel lies under each point of a picture. Longitude rises to the left, as on the sky."""

from __future__ import annotations

from functools import lru_cache

import dask
import dask.array as da
import numpy as np
import xarray as xr

from cubesep.sphere.healpix import nside_of, ring_base

Patch = tuple[float, float, float]  # the centre's longitude and latitude, and the width, in degrees
_ROWS = 400


def mollweide(nside: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixel under each point of the image, and whether that point is on the sky."""
    y, x = (np.mgrid[:_ROWS, : 2 * _ROWS] + 0.5) / _ROWS
    auxiliary = np.arcsin(1 - 2 * y)
    longitude = np.pi * (1 - x) / np.cos(auxiliary)
    colatitude = np.arccos((2 * auxiliary + np.sin(2 * auxiliary)) / np.pi)
    angles = np.stack([colatitude, longitude.clip(-np.pi, np.pi) % (2 * np.pi)], axis=-1)
    return ring_base(nside).ang2pix(angles), np.abs(longitude) <= np.pi


def gnomonic(nside: int, patch: Patch) -> np.ndarray:
    """The pixel under each point of a square that touches the sphere, with north up."""
    longitude, latitude, width = np.radians(patch)
    y, x = (1 - (np.mgrid[:_ROWS, :_ROWS, :1][:2] + 0.5) * 2 / _ROWS) * np.tan(width / 2)
    centre = np.array([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)])
    east = np.array([-np.sin(longitude), np.cos(longitude), 0])
    return ring_base(nside).vec2pix(centre + x * east + y * np.cross(centre, east))


@lru_cache(maxsize=8)
def _lookup(nside: int, patch: Patch | None) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that the picture needs, in order, and each point's place among them."""
    return np.unique(mollweide(nside)[0] if patch is None else gnomonic(nside, patch), return_inverse=True)


def pictures(maps: xr.DataArray, patch: Patch | None = None) -> np.ndarray:
    """Maps (..., cell) as images (..., row, column). Of a lazy map, one block at a time is in memory."""
    pixels, places = _lookup(nside_of(maps.sizes["cell"]), patch)
    maps = maps.transpose(..., "cell")
    if maps.chunks is None:
        return maps.values[..., pixels][..., places].astype(np.float32, copy=False)
    starts = np.cumsum([0, *maps.chunks[-1]])
    pieces = []
    for index, wanted in enumerate(np.split(pixels, np.searchsorted(pixels, starts[1:-1]))):
        if wanted.size:
            blocks, own = maps.data.blocks[..., index], dask.delayed(wanted - starts[index])
            chunks = (*blocks.chunks[:-1], wanted.shape)
            pieces.append(blocks.map_blocks(np.take, own, axis=-1, chunks=chunks, meta=blocks._meta))
    return da.concatenate(pieces, axis=-1).compute().astype(np.float32, copy=False)[..., places]
