"""PySM 3 models as foregrounds. PySM downloads its own templates, or reads them from PYSM_LOCAL_DATA."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import numpy as np

from cubesep.errors import InputError, unknown_name
from cubesep.sky.emitters import Diffuse, Emitter


def check_model(name: str) -> str:
    try:
        from pysm3.sky import PRESET_MODELS
    except ImportError:
        raise InputError(
            "PySM models need the pysm3 package: install cubesep with its extra, as cubesep[pysm]"
        ) from None
    if name not in PRESET_MODELS:
        raise unknown_name("PySM model", name, PRESET_MODELS)
    return name


def pysm_model(name: str, nside: int) -> list[Emitter]:
    return [Diffuse(np.ones((1, 1), np.float32), partial(_emission, name, nside))]


def _emission(name: str, nside: int, freq: float) -> np.ndarray:
    from astropy import units

    return np.asarray(_sky(name, nside).get_emission(freq * units.GHz).value, np.float32)


@lru_cache(maxsize=8)
def _sky(name: str, nside: int) -> Any:
    import pysm3

    try:
        return pysm3.Sky(nside=nside, preset_strings=[name])
    except OSError as error:
        raise InputError(f"PySM cannot get the templates of {name} ({error}): set PYSM_LOCAL_DATA to a copy") from None
