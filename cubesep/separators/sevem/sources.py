"""SEVEM's source catalogs, and the holes that they make."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cubesep.errors import InputError
from cubesep.sphere.detection import Detections, find_sources, height_of, hole_radii, measure_sources
from cubesep.sphere.healpix import npix_of
from cubesep.sphere.points import angles_of, outside_discs, pixel_values
from cubesep.sphere.resample import pixel_means

COLUMNS = {
    "longitude": "deg",
    "latitude": "deg",
    "amplitude": "uK_CMB sr",
    "significance": "1",
    "radius_arcmin": "arcmin",
}


class Holes(NamedTuple):
    """Sources as rows of `COLUMNS`, and a user's mask in their place."""

    table: np.ndarray
    mask: np.ndarray | None = None

    def kept(self, nside: int) -> np.ndarray:
        longitude, latitude, _, _, radius = self.table.T
        kept = outside_discs(angles_of(longitude, latitude), np.radians(radius / 60), nside)
        return kept if self.mask is None else kept & (pixel_means(self.mask, nside) > 0.5)


def _holes(found: Detections, radii: np.ndarray) -> Holes:
    theta, phi = np.degrees(found.angles.T)
    amplitude = height_of(found.integrals)
    return Holes(np.column_stack([phi, 90 - theta, amplitude, found.significance, np.degrees(radii) * 60]))


def detected(alm: np.ndarray, rows: slice, transfer: np.ndarray, threshold: float, inside: np.ndarray | None) -> Holes:
    found = find_sources(alm[rows], transfer, threshold, inside)
    return _holes(found, hole_radii(found.significance, transfer))


def masked_by_user(mask: np.ndarray | None) -> Holes:
    return Holes(np.empty((0, len(COLUMNS))), mask)


def checked_catalog(catalog: Any, source: str) -> np.ndarray:
    """Rows of longitude and latitude in degrees and a radius in arcminutes, which is NaN if not given."""
    try:
        table = np.array(catalog, float, ndmin=2)
    except (TypeError, ValueError):
        table = np.empty(0)
    if table.ndim == 2 and not table.size:
        return np.empty((0, 3))
    if table.ndim != 2 or table.shape[1] not in (2, 3) or not np.isfinite(table[:, :2]).all():
        raise InputError(
            f"{source}: a catalog is rows of longitude and latitude in degrees, and a radius in arcminutes"
        )
    if np.abs(table[:, 1]).max() > 90 or (table[:, 2:] < 0).any() or (table[:, 2:] > 1200).any():
        raise InputError(f"{source}: latitudes run from −90° to 90°, and radii from 0′ to 1200′; check the columns")
    return np.column_stack([table, np.full((len(table), 3 - table.shape[1]), np.nan)])


def listed_by_user(
    catalog: np.ndarray, alm: np.ndarray, rows: slice, transfer: np.ndarray, inside: np.ndarray | None
) -> Holes:
    """Holes with no radius are sized by the flux that the map has there."""
    found = measure_sources(alm[rows], transfer, angles_of(catalog[:, 0], catalog[:, 1]), inside)
    given = np.radians(catalog[:, 2] / 60)
    return _holes(found, np.where(np.isnan(given), hole_radii(found.significance, transfer), given))


def kept_by_all(holes: Sequence[Holes], nside: int) -> np.ndarray:
    return functools.reduce(operator.iand, (one.kept(nside) for one in holes), np.ones(npix_of(nside), bool))


def left_after_cleaning(
    alm: np.ndarray, transfer: np.ndarray, threshold: float, kept: np.ndarray, inside: np.ndarray | None
) -> Holes:
    """The sources of a cleaned map that lie outside the holes that it has."""
    found = find_sources(alm, transfer, threshold, inside)
    new = pixel_values(kept, found.angles)
    return Holes(_holes(found, hole_radii(found.significance, transfer)).table[new])


def catalog(found: Sequence[Holes], origins: Sequence[tuple[int, int, int]], length: int) -> np.ndarray:
    """The most significant `length` sources, as rows of `COLUMNS` and their `origins`, padded with NaN."""
    tables = [
        np.column_stack([one.table, np.tile(at, (len(one.table), 1))]) for one, at in zip(found, origins, strict=True)
    ]
    table = np.concatenate([*tables, np.full((length, len(COLUMNS) + 3), np.nan)])
    return table[np.argsort(-table[:, list(COLUMNS).index("significance")], kind="stable")[:length]]
