"""The foreground components, by name."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cubesep.sky import extragalactic, galactic
from cubesep.sky.emitters import Emitter, SkyModel
from cubesep.sky.galactic import Galaxy

EXTRAGALACTIC: dict[str, Callable[[SkyModel], list[Emitter]]] = {
    "cib": extragalactic.infrared_background,
    "tsz": extragalactic.thermal_sz,
    "ksz": extragalactic.kinetic_sz,
    "radio_sources": extragalactic.radio_sources,
    "infrared_sources": extragalactic.infrared_sources,
}
FOREGROUNDS = (*galactic.CONTINUA, "co", *EXTRAGALACTIC)


def draw_galactic(name: str, galaxy: Galaxy, template: np.ndarray | None = None, freq_ghz: float = 0) -> list[Emitter]:
    if name == "co":
        return galactic.carbon_monoxide(galaxy)
    if template is None:
        return [galactic.CONTINUA[name](galaxy)]
    return [galactic.from_template(name, galaxy, template, freq_ghz)]
