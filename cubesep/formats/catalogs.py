"""Point-source catalogs, from FITS or text tables."""

from __future__ import annotations

import numpy as np
from astropy.io import ascii as text_tables
from astropy.table import Table

from cubesep.errors import InputError
from cubesep.formats.header import open_fits
from cubesep.formats.tables import FITS_NAME
from cubesep.location import Location

_OF_FRAME = {"galactic": [("GLON", "GLAT"), ("L", "B")], "equatorial": [("RA", "DEC")], "ecliptic": [("ELON", "ELAT")]}
_OF_ANY_FRAME = [("LONGITUDE", "LATITUDE"), ("LON", "LAT"), ("COL1", "COL2")]  # the last, of a table with no titles


def read_catalog(file: Location, frame: str) -> np.ndarray:
    """Rows of longitude and latitude in degrees, in the maps' `frame`, and of any radius in arcminutes."""
    try:
        if FITS_NAME.search(file.url):
            with open_fits(file) as stream:
                table = Table.read(stream, format="fits", hdu=1, unit_parse_strict="silent")
        else:
            table = text_tables.read(file.read_text().replace(";", ",").replace("−", "-").splitlines())
        columns = {name.upper().strip(): table[name] for name in table.colnames}
        pairs = _OF_FRAME[frame] + _OF_ANY_FRAME
        if names := next((pair for pair in pairs if set(pair) <= set(columns)), None):
            radius = [name for name in ("RADIUS_ARCMIN", "COL3") if name in columns]
            return np.column_stack([np.ma.filled(columns[name].astype(float), np.nan) for name in (*names, *radius)])
    except InputError:
        raise
    except (ValueError, IndexError) as error:
        raise InputError(f"{file.url} is not a table of sources: {str(error).strip().splitlines()[0]}") from None
    raise InputError(
        f"{file.url} has columns {', '.join(table.colnames[:8])}, but {frame} maps need {' and '.join(pairs[0])}, "
        "in degrees"
    )
