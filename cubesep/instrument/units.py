"""Map units, as headers and people spell them."""

from __future__ import annotations

import re
import unicodedata
from typing import Literal, NamedTuple

import numpy as np

from cubesep.errors import InputError

T_CMB = 2.7255
KELVIN_PER_GHZ = 0.04799243073  # h / k
MJYSR_PER_KELVIN_GHZ2 = 0.03072358374  # 2k / c²

_PREFIXES = {"": 1.0, "m": 1e-3, "milli": 1e-3, "u": 1e-6, "μ": 1e-6, "mu": 1e-6, "micro": 1e-6, "n": 1e-9}
_TEMPERATURE = re.compile(
    r"(|m|milli|u|μ|mu|micro|n)(?:k|kelvin)(?:(|cmb|thermo|thermodynamic|td)|(rj|antenna|ant|rayleighjeans))"
)
_INTENSITY = re.compile(r"(|k|m)jy(?:/sr|sr-1|/steradian)")


class Unit(NamedTuple):
    """`scale` of K_CMB, of K_RJ or of MJy/sr."""

    kind: Literal["cmb", "rj", "intensity"]
    scale: float


def parse_unit(text: str) -> Unit:
    """Read a unit. A bare K, mK or µK is thermodynamic.

    >>> parse_unit("mK, thermodynamic"), parse_unit("MJY/SR")
    (Unit(kind='cmb', scale=0.001), Unit(kind='intensity', scale=1.0))
    """
    compact = re.sub(r"[\s_,(){}\[\]$\\^.]|-(?!1)", "", unicodedata.normalize("NFKC", text))
    if match := _TEMPERATURE.fullmatch(compact.lower()):
        return Unit("rj" if match[3] else "cmb", _PREFIXES[match[1]])
    # A lower-case m would be milli, or a careless mega: a factor of 1e9 is not for guessing.
    if (match := _INTENSITY.fullmatch(compact.lower())) and not compact.startswith("m"):
        return Unit("intensity", {"": 1e-6, "k": 1e-3, "m": 1.0}[match[1]])
    raise InputError(f"unknown unit '{text}': use K, mK or uK with _CMB or _RJ, or MJy/sr")


def rj_per_cmb(freq_ghz: np.ndarray | float) -> np.ndarray:
    """dT_RJ / dT_CMB at one frequency."""
    x = np.asarray(freq_ghz) * KELVIN_PER_GHZ / T_CMB
    return x**2 * np.exp(-x) / np.expm1(-x) ** 2
