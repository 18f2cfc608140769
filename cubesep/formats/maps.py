"""How to read a HEALPix FITS file, settled from its header and the recipe; and the reading itself."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from astropy.io import fits
from pydantic import AfterValidator, BeforeValidator, Field

from cubesep.cube.standard import standard_mask, standardize, with_nan_for_missing
from cubesep.errors import InputError, unknown_name
from cubesep.formats.header import MapHeader, open_fits
from cubesep.instrument.channel import Channel
from cubesep.instrument.units import Unit, parse_unit
from cubesep.location import Location
from cubesep.options import Listed
from cubesep.sphere.healpix import checked_nside, nested_to_ring, npix_of

STOKES_PAIRS = ("II", "IQ", "IU", "QQ", "QU", "UU")
_STOKES_NAME = re.compile(r"([IQU])[_ -]?(?:STOKES|POLARI[SZ]ATION|POL|MAP)?|STOKES[_ -]?([IQU])")
_NAMES_Q = re.compile(r"(^|[^A-Z])Q($|[^A-Z])")
_HITS_NAMES = ("HITS", "N_OBS")
_INTENSITY_NAMES = ("T", "TEMPERATURE", "TEMP", "INTENSITY", "SIGNAL")
_FRAMES = {"G": "galactic", "C": "equatorial", "Q": "equatorial", "EQ": "equatorial", "ICRS": "equatorial"}
_FRAMES |= {"FK5": "equatorial", "E": "ecliptic"}


def _known_unit(text: str) -> str:
    parse_unit(text)
    return text


UnitName = Annotated[str, AfterValidator(_known_unit)]
_Upper = BeforeValidator(lambda text: str(text).upper())


class MapFile(Location):
    """A file of maps. Each key given here overrules the file's header."""

    column: Annotated[tuple[str, ...], Listed] | None = None
    unit: UnitName | None = None
    ordering: Annotated[Literal["RING", "NESTED"], _Upper] | None = None
    convention: Annotated[Literal["COSMO", "IAU"], _Upper] | None = None


class DefaultUnitDiffers(InputError):
    """A header contradicts the unit given for all channels. That is no fault if other files need that unit."""


class TemplateFile(MapFile):
    """A foreground's maps at one frequency."""

    freq_ghz: float = Field(gt=0)


@dataclass(frozen=True)
class Reading:
    """Everything needed to turn one file into a cube's values."""

    file: Location
    hdu: int
    data_bytes: int
    nside: int
    nested: bool
    explicit: bool
    bad_data: float | None
    frame: str | None
    columns: tuple[int, ...]
    microkelvin: tuple[float, ...] = ()
    iau: bool = False
    variance_columns: tuple[int, ...] = ()
    variance_scales: tuple[float, ...] = ()
    hits_column: int | None = None

    def read_maps(self) -> tuple[np.ndarray, ...]:
        """Maps (stokes, cell) in the cube's conventions, and which pixels (mask_field, cell) were observed.

        With `variance_columns`, also the noise covariances (stokes_pair, cell) in µK², NaN where there are none.
        """
        values, variance = np.split(self._read(self.columns + self.variance_columns), [len(self.columns)])
        standard = standardize(values, np.array(self.microkelvin), nested=self.nested, iau=self.iau)
        return (*standard, self._scaled_variance(variance)) if self.variance_columns else standard

    def read_variance(self) -> np.ndarray:
        return self._scaled_variance(self._read(self.variance_columns))

    def _scaled_variance(self, values: np.ndarray) -> np.ndarray:
        variance = with_nan_for_missing(values, np.array(self.variance_scales)[:, None])
        return nested_to_ring(variance) if self.nested else variance

    @property
    def memory_bytes(self) -> int:
        """The table, and three copies of the columns that are kept."""
        return self.data_bytes + 3 * 4 * npix_of(self.nside) * len(self.columns + self.variance_columns)

    def read_mask(self) -> np.ndarray:
        mask = standard_mask(self._read(self.columns)[0], self.file.url)
        return nested_to_ring(mask) if self.nested else mask

    def _read(self, columns: Sequence[int]) -> np.ndarray:
        values = np.full((len(columns), npix_of(self.nside)), np.nan, np.float32)
        with (
            open_fits(self.file, is_known=True) as file,
            fits.open(file, memmap=False) as hdus,
            np.errstate(over="ignore"),
        ):
            table = hdus[self.hdu].data
            pixels = table.field(0).ravel() if self.explicit else slice(None)
            if isinstance(pixels, np.ndarray) and not 0 <= pixels.min() <= pixels.max() < values.shape[1]:
                raise InputError(f"{self.file.url} lists pixels that Nside {self.nside} does not have: fix its NSIDE")
            for row, column in zip(values, columns, strict=True):
                row[pixels] = table.field(column).ravel()
            if self.hits_column is not None:  # some map-makers leave zero, not UNSEEN, where they saw nothing
                unseen = np.zeros(values.shape[1], bool)
                unseen[pixels] = table.field(self.hits_column).ravel() == 0
                values[:, unseen & (values[0] == 0)] = np.nan
            if self.bad_data is not None:
                values[values == np.float32(self.bad_data)] = np.nan
        return values


def reading_of_maps(
    file: MapFile,
    header: MapHeader,
    channel: Channel,
    channel_unit: str | None,
    default_unit: str | None,
    *,
    with_variance: bool,
) -> Reading:
    """Settle the columns, units and conventions of one channel's maps, or say what is missing."""
    columns = _stokes_columns(file, header, channel.polarized)[: 3 if channel.polarized else 1]
    stated = [header.units[column] or header.units[columns[0]] for column in columns]
    units = [_unit(file, text, channel, channel_unit, default_unit) for text in stated]
    microkelvin = tuple(channel.microkelvin_per(unit) for unit in units)
    iau = _is_iau(file, header)
    names = [name.upper() for name in header.columns]
    pairs: tuple[str, ...] = STOKES_PAIRS if len(columns) == 3 else STOKES_PAIRS[:1]
    pairs = pairs if "QU_COV" in names else tuple(pair for pair in pairs if pair[0] == pair[1])
    variance = [names.index(f"{pair}_COV") for pair in pairs if f"{pair}_COV" in names and not file.column]
    variance = variance if with_variance and len(variance) == len(pairs) else []
    scales = [
        _sign(pair, iau)
        * (_variance_scale(None if file.unit else header.units[column], channel) or microkelvin[0] ** 2)
        for pair, column in zip(pairs, variance, strict=False)
    ]
    return Reading(
        **_grid(file, header),
        columns=columns,
        microkelvin=microkelvin,
        iau=iau,
        variance_columns=tuple(variance),
        variance_scales=tuple(scales),
        hits_column=next((column for column, name in enumerate(names) if name in _HITS_NAMES), None),
    )


def reading_of_variance(file: MapFile, header: MapHeader, channel: Channel, map_unit: str | None) -> Reading:
    """A file of II; of II, QQ, UU; or of all six covariances. With no unit of its own it has the maps' squared."""
    names = [name.upper() for name in header.columns]
    named = tuple(names.index(f"{pair}_COV") for pair in STOKES_PAIRS if f"{pair}_COV" in names)
    columns = _chosen_columns(file, header) or named or tuple(range(header.explicit, len(names)))
    if len(columns) not in (1, 3, 6):
        raise InputError(f"{file.url}: name its II, or II, QQ and UU, with {{path: ..., column: [II, QQ, UU]}}")
    scales = []
    for pair, column in zip(STOKES_PAIRS if len(columns) == 6 else ("II", "QQ", "UU"), columns, strict=False):
        if not (scale := _variance_scale(file.unit or header.units[column] or map_unit, channel)):
            raise InputError(f"{file.url} states no unit of variance: give {{path: ..., unit: K_CMB}} for K_CMB²")
        scales.append(_sign(pair, _is_iau(file, header)) * scale)
    return Reading(**_grid(file, header), columns=(), variance_columns=columns, variance_scales=tuple(scales))


def reading_of_mask(file: MapFile, header: MapHeader) -> Reading:
    columns = _chosen_columns(file, header) or tuple(range(header.explicit, len(header.columns)))
    if len(columns) != 1:
        names = ", ".join(header.columns[header.explicit :])
        raise InputError(f"{file.url} has several columns ({names}): pick the mask with {{path: ..., column: NAME}}")
    return Reading(**_grid(file, header), columns=columns)


def _grid(file: MapFile, header: MapHeader) -> dict[str, Any]:
    ordering = (file.ordering or header.ordering or "").upper()
    if not ordering.startswith(("RING", "NEST")):
        raise InputError(f"{file.url} does not state its ORDERING: give {{path: ..., ordering: RING}} or NESTED")
    try:
        stated = None if header.nside is None else int(float(header.nside))
        bad_data = None if header.bad_data is None else float(header.bad_data)
    except ValueError:
        raise InputError(f"{file.url}: NSIDE and BAD_DATA must be numbers; fix its header") from None
    if header.explicit and not (stated and header.values):
        raise InputError(f"{file.url} is a list of pixels, so it needs an NSIDE and some rows: fix the file")
    nside = checked_nside(npix_of(stated) if stated else header.values, file.url)
    if not header.explicit and header.values != npix_of(nside):
        raise InputError(
            f"{file.url} has {header.values} pixels, but its NSIDE of {nside} needs {npix_of(nside)}: fix the file"
        )
    return {
        "file": Location.model_construct(**{name: getattr(file, name) for name in Location.model_fields}),
        "hdu": header.hdu,
        "data_bytes": header.data_bytes,
        "nside": nside,
        "nested": ordering.startswith("NEST"),
        "explicit": header.explicit,
        "bad_data": bad_data,
        "frame": _frame(file, header.frame),
    }


def _frame(file: MapFile, stated: str | None) -> str | None:
    if stated is None:
        return None
    for prefix, frame in (("GAL", "galactic"), ("ECL", "ecliptic"), ("EQU", "equatorial"), ("CEL", "equatorial")):
        if stated.upper().startswith(prefix):
            return frame
    if stated.upper() not in _FRAMES:
        raise InputError(f"{file.url}: unknown frame '{stated}'; set its COORDSYS to G, C or E")
    return _FRAMES[stated.upper()]


def _chosen_columns(file: MapFile, header: MapHeader) -> tuple[int, ...]:
    names = [name.upper() for name in header.columns]
    for wanted in file.column or ():
        if wanted.upper() not in names:
            raise unknown_name(f"column of {file.url}", wanted, header.columns)
    return tuple(names.index(wanted.upper()) for wanted in file.column or ())


def _stokes_columns(file: MapFile, header: MapHeader, polarized: bool) -> tuple[int, ...]:
    """The columns of I, or of I, Q and U. They go by name: the second column of a file is not always Q."""
    found: dict[str, int] = {}
    for column, name in enumerate(header.columns):
        match = _STOKES_NAME.fullmatch("I" if name.upper() in _INTENSITY_NAMES else name.upper())
        if match:
            found.setdefault(match[1] or match[2], column)
    if not found and len(header.columns) == 1 + header.explicit:
        found["I"] = int(header.explicit)
    columns = _chosen_columns(file, header) or tuple(found[name] for name in sorted(found) if "I" in found)
    # A name such as POL_Q may or may not be Stokes Q: that is for the user to say.
    doubtful = polarized and not file.column and any(_NAMES_Q.search(name.upper()) for name in header.columns)
    if len(columns) not in ((3,) if doubtful else (1, 3)):
        raise InputError(
            f"{file.url}: cannot tell which of {', '.join(header.columns)} are I, or I, Q and U; "
            "name them with {path: ..., column: [I, Q, U]}"
        )
    return columns


def _unit(
    file: MapFile, stated: str | None, channel: Channel, channel_unit: str | None, default_unit: str | None
) -> Unit:
    if file.unit:
        return parse_unit(file.unit)
    given = channel_unit or default_unit
    if stated is None:
        if given is None:
            raise InputError(
                f"{file.url} states no unit: add `unit: K_CMB` (or whichever it is) to channel {channel.name}"
            )
        return parse_unit(given)
    overrule = "give {path: ..., unit: ...} to overrule the header"
    try:
        unit = parse_unit(stated)
    except InputError as error:
        if channel_unit is None:
            raise InputError(f"{file.url}: {error}; {overrule}") from None
        return parse_unit(channel_unit)
    if given and parse_unit(given) != unit:
        says = f"channel {channel.name}" if channel_unit else "the recipe's `unit`"
        conflict = f"{file.url} is in {stated}, but {says} says {given}: drop that, or {overrule}"
        raise (
            InputError if channel_unit or (parse_unit(given).kind, unit.kind) == ("rj", "cmb") else DefaultUnitDiffers
        )(conflict)
    return unit


def _is_iau(file: MapFile, header: MapHeader) -> bool:
    convention = (file.convention or header.convention or "COSMO").upper()
    if convention not in ("COSMO", "IAU"):
        raise InputError(f"{file.url}: POLCCONV is '{convention}'; give {{path: ..., convention: COSMO}} or IAU")
    return convention == "IAU"


def _sign(pair: str, iau: bool) -> int:
    return -1 if iau and pair.count("U") == 1 else 1


def _variance_scale(stated: str | None, channel: Channel) -> float | None:
    """µK² per unit of a variance, named as a map's unit with or without the square."""
    try:
        return channel.microkelvin_per(parse_unit(re.sub(r"(\^|\*\*)?\s*[2²]\s*$", "", stated or ""))) ** 2
    except InputError:
        return None
