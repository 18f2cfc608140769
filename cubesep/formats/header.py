"""What a HEALPix FITS file holds, from its headers alone."""

from __future__ import annotations

import math
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from astropy.io import fits

from cubesep.errors import InputError
from cubesep.location import Location

_BLOCK = 2880


class MapHeader(NamedTuple):
    """The facts as the file states them; None where it is silent."""

    hdu: int
    data_bytes: int
    values: int  # per column
    columns: tuple[str, ...]
    units: tuple[str | None, ...]
    nside: str | None
    ordering: str | None
    frame: str | None
    convention: str | None
    bad_data: str | None
    explicit: bool


@contextmanager
def open_fits(location: Location, *, is_known: bool = False) -> Iterator[IO[bytes]]:
    """A file's bytes, with any sign that it is cut short or no FITS file turned into one line."""
    with (
        location.open(is_known=is_known) as file,
        warnings.catch_warnings(action="ignore", category=fits.verify.VerifyWarning),
    ):
        try:
            if file.read(6) != b"SIMPLE":
                raise InputError(f"{location.url} is not a FITS file: fetch it again, or fix the path")
            file.seek(0)
            yield file
        except InputError:
            raise
        except (EOFError, zlib.error, ValueError, LookupError, TypeError, OSError, fits.VerifyError) as error:
            if isinstance(error, OSError) and (error.errno or error.__cause__):
                raise  # the disk's or the network's fault, not the file's
            raise InputError(f"{location.url} is truncated or damaged ({error}): fetch it again") from None


def read_header(location: Location) -> MapHeader:
    """The first binary table's header. Also checks that the file reaches the end of that table."""
    with open_fits(location) as file:
        headers: list[fits.Header] = []
        while not headers or headers[-1].get("XTENSION") != "BINTABLE":
            start = file.tell()
            if not file.read(1):
                raise InputError(f"{location.url} holds no table: it is truncated, or no HEALPix map; fetch it again")
            file.seek(start)
            headers.append(fits.Header.fromfile(file))
            start, size = file.tell(), _data_bytes(headers[-1])
            file.seek(start + size - 1)
            if not file.read(1):
                raise InputError(f"{location.url} is truncated, short of the {size} bytes of its table: fetch it again")
            file.seek(start + -(-size // _BLOCK) * _BLOCK)
        return _facts(headers[-1], headers[0], len(headers) - 1)


def _data_bytes(header: fits.Header) -> int:
    sizes = [header[f"NAXIS{axis + 1}"] for axis in range(header["NAXIS"])]
    return abs(header["BITPIX"]) // 8 * (math.prod(sizes) + header.get("PCOUNT", 0)) if sizes else 0


def _facts(table: fits.Header, primary: fits.Header, hdu: int) -> MapHeader:
    def stated(*keys: str) -> str | None:
        texts = (str(header.get(key) or "").strip() for key in keys for header in (table, primary))
        return next((text for text in texts if text.lower() not in ("", "unknown", "none", "n/a", "undefined")), None)

    numbers = range(1, table["TFIELDS"] + 1)
    columns = tuple(stated(f"TTYPE{number}") or f"COLUMN{number}" for number in numbers)
    repeat = re.match(r"\s*(\d+)", table[f"TFORM{numbers[-1]}"])
    return MapHeader(
        hdu=hdu,
        data_bytes=_data_bytes(table),
        values=table["NAXIS2"] * (int(repeat[1]) if repeat else 1),
        columns=columns,
        units=tuple(stated(f"TUNIT{number}", "BUNIT") for number in numbers),
        nside=stated("NSIDE"),
        ordering=stated("ORDERING"),
        frame=stated("COORDSYS", "SKYCOORD"),
        convention=stated("POLCCONV", "POLCONV"),
        bad_data=stated("BAD_DATA"),
        explicit=(stated("INDXSCHM") or "").upper() == "EXPLICIT" or columns[0].upper() == "PIXEL",
    )
