"""Beams and bandpasses, from the archives' FITS files or from text."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from astropy.io import fits

from cubesep.errors import InputError, unknown_name
from cubesep.formats.header import open_fits
from cubesep.instrument.bandpass import Bandpass, Convention
from cubesep.location import Location

FITS_NAME = re.compile(r"\.(fits?|fts)(\.gz)?$", re.IGNORECASE)
_GHZ_PER = {"1/cm": 29.9792458, "cm-1": 29.9792458, "cm^-1": 29.9792458, "ghz": 1.0, "mhz": 1e-3, "hz": 1e-9}


class TableFile(Location):
    """A beam or bandpass file. `hdu` names the extension, where the channel's name does not."""

    hdu: str | None = None


class BandpassFile(TableFile):
    """`convention` says whether the transmission multiplies intensity or Rayleigh-Jeans temperature."""

    convention: Convention | None = None


def read_beam(file: TableFile, channel: str) -> np.ndarray:
    """b_ℓ from ℓ = 0, as rows T, E, B. It is taken as it stands: LFI's starts at 0.99, as its calibration needs."""
    beam = _fits_beam(file, channel) if FITS_NAME.search(file.url) else _text_beam(file)
    if beam.shape[1] < 3 or not np.isfinite(beam).all() or not 0.5 < beam[0, 2] < 1.5:
        raise InputError(f"{file.url}: a beam is a column of b_ℓ from ℓ = 0 that starts near 1; fix the file")
    return np.array(np.broadcast_to(beam, (3, beam.shape[1])), float)


def _fits_beam(file: TableFile, channel: str) -> np.ndarray:
    with open_fits(file) as stream, fits.open(stream, memmap=False) as hdus:
        names = [hdu.name for hdu in hdus]
        if not any(name.startswith("BEAM") for name in names) and any("ORDERING" in hdu.header for hdu in hdus):
            raise InputError(f"{file.url} is a map, not a beam: give a table of b_ℓ")
        if "TT" in names and not file.hdu:  # a window matrix holds the squared beam
            spectra = ("TT", "EE", "BB") if "BB" in names else ("TT",)
            return np.sqrt(np.maximum([hdus[name].data[f"{name}_2_{name}"].ravel() for name in spectra], 0))
        columns = _columns(_extension(file, hdus, "BEAM", channel))
        for wanted in (("T", "E", "B"), ("TEMPERATURE", "GRADIENT", "CURL"), ("INT_BEAM", "POL_BEAM", "POL_BEAM")):
            if set(wanted) <= set(columns):
                return np.array([columns[name] for name in wanted])
        values = [column for name, column in columns.items() if name not in ("L", "ELL")]
        ells = columns.get("L", columns.get("ELL"))
        return values[0][None] if ells is None else _from_zero(file, ells, values[0])


def _text_beam(file: TableFile) -> np.ndarray:
    table = read_numbers(file)
    return table.T if table.shape[1] == 1 else _from_zero(file, table[:, 0], table[:, 1])


def _from_zero(file: Location, ells: np.ndarray, beam: np.ndarray) -> np.ndarray:
    order = np.argsort(ells)
    ells, beam = ells[order], beam[order]
    if not 0 <= ells[0] <= 2 or ells[-1] > 1e6 or (ells % 1).any() or not np.diff(ells).all():
        raise InputError(
            f"{file.url}: the first column must be ℓ, each once, from 0, 1 or 2, and the second b_ℓ; fix the file"
        )
    return np.interp(np.arange(int(ells[-1]) + 1), ells, beam)[None]


def read_bandpass(file: BandpassFile, channel: str) -> Bandpass:
    """An archive's table for this channel, or text with columns of GHz and transmission."""
    convention: Convention = "intensity"
    if FITS_NAME.search(file.url):
        with open_fits(file) as stream, fits.open(stream, memmap=False) as hdus:
            table = _extension(file, hdus, "BANDPASS", channel)
            axis, columns = table.columns[0], list(_columns(table).values())
            ghz_per = _GHZ_PER.get((axis.unit or "").replace(" ", "").lower())
            if ghz_per is None or len(columns) < 2:
                raise InputError(
                    f"{file.url}: a bandpass needs a column in GHz or 1/cm, then the transmission; fix the file"
                )
            if axis.name.upper() == "WAVENUMBER" and ghz_per == 1:  # LFI's tables, which are for radiometers
                convention = "rj"
            freq, transmission = columns[0] * ghz_per, columns[1]
    else:
        numbers = read_numbers(file)
        if numbers.shape[1] < 2:
            raise InputError(f"{file.url}: a bandpass needs two columns, GHz and transmission; fix the file")
        freq, transmission = numbers.T[:2]
    try:
        return Bandpass.from_transmission(freq, transmission, file.convention or convention)
    except InputError as error:
        raise InputError(f"{file.url}: {error}") from None


def _columns(table: Any) -> dict[str, np.ndarray]:
    numeric = [name for name in table.columns.names if table.data[name].dtype.kind in "fiu"]
    return {name.upper(): np.array(table.data[name], float).ravel() for name in numeric}


def _extension(file: TableFile, hdus: Any, kind: str, channel: str) -> Any:
    """The table that the recipe names, or this channel's (BANDPASS_F100, BEAMWF_030X030), or the only one."""
    tables = [hdu for hdu in hdus if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)]
    candidates = [hdu for hdu in tables if hdu.name.startswith(kind)] or tables
    number = re.escape(channel.upper().lstrip("0"))
    pattern = re.escape(file.hdu.upper()) if file.hdu else rf"{kind}[A-Z]*_F?0*{number}(X0*{number})?"
    for hdu in tables:
        if re.fullmatch(pattern, hdu.name):
            return hdu
    if file.hdu:
        raise unknown_name(f"hdu of {file.url}", file.hdu, dict.fromkeys(hdu.name for hdu in tables))
    if len(candidates) != 1:
        raise InputError(
            f"{file.url} has no {kind.lower()} named for channel {channel}: pick one with {{path: ..., hdu: NAME}}"
        )
    return candidates[0]


def read_numbers(file: Location) -> np.ndarray:
    """A table (row, column) split by spaces, commas or semicolons. Comments, and titles above it, are passed over."""
    rows: list[list[float]] = []
    for number, line in enumerate(file.read_text().splitlines(), 1):
        text = line.partition("#")[0].replace('"', "").replace("−", "-").strip()
        # Beside another separator, a comma between digits is a decimal mark.
        if re.search(r"[^,;\s][;\s]+[^,;\s]", text) and "." not in text:
            text = re.sub(r"(?<=\d),(?=\d)", ".", text)
        cells = [cell for cell in re.split(r"[,;\s]+", text) if cell]
        try:
            values = [float(cell.upper().replace("D", "E")) for cell in cells]
        except ValueError:
            values = []
        if cells and rows and len(values) != len(rows[0]):
            raise InputError(
                f"{file.url}, line {number}: expected {len(rows[0])} numbers, not '{line.strip()[:60]}'; fix it"
            )
        if values:
            rows.append(values)
    if not rows:
        raise InputError(f"{file.url} holds no table of numbers: give text columns, or a file named .fits")
    return np.array(rows)
