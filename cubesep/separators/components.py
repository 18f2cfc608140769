"""The components that Commander can fit and an ILC can keep or null, with their priors (A.1)."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PlainSerializer, field_validator, model_validator

from cubesep.errors import InputError, unknown_name
from cubesep.instrument.bandpass import Bandpass
from cubesep.options import Options
from cubesep.theory import emission

MOST_PARAMETERS = 2
_REACH_IN_SIGMAS = 5
LAWS: dict[str, Callable[..., Any]] = {
    "power_law": emission.power_law,
    "greybody": emission.greybody,
    "free_free": emission.free_free,
    "spinning_dust": emission.spinning_dust,
    "thermal_sz": lambda freq, _: emission.thermal_sz(freq),
    "mu_distortion": lambda freq, _: emission.mu_distortion(freq),
}


class Prior(Options):
    """A Gaussian. A number alone, or no `sigma`, fixes the value."""

    mean: float
    sigma: float = Field(0.0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, value: Any) -> Any:
        if isinstance(value, dict | Prior):
            return value
        return (
            dict(zip(("mean", "sigma", "third"), value, strict=False))
            if isinstance(value, list | tuple)
            else {"mean": value}
        )

    @property
    def half_range(self) -> float:
        """How far the fit may go from the mean. A positive parameter stays well above zero."""
        reach = _REACH_IN_SIGMAS * self.sigma
        return min(reach, 0.7 * self.mean) if self.mean > 2 * self.sigma else reach


def _law_name(law: Any) -> str | None:
    return law if law is None or isinstance(law, str) else getattr(law, "__qualname__", type(law).__name__)


class Component(Options):
    """An amplitude map times an emission law, or times spectral `lines` of {GHz: share}.

    `law(freq_ghz, reference_ghz, **parameters)` gives Rayleigh-Jeans temperature per unit of amplitude, for arrays of
    the parameters. `regions` are discs of longitude, latitude and radius in degrees, outside which there is none.
    """

    law: Annotated[Callable[..., Any] | str | None, PlainSerializer(_law_name)] = None
    lines: dict[float, float] | None = None
    reference_ghz: float | None = Field(None, gt=0)
    parameters: dict[str, Prior] | None = None
    positive: bool | None = None
    amplitude: Prior | None = None
    regions: tuple[tuple[float, float, float], ...] | None = None

    @field_validator("law")
    @classmethod
    def _known(cls, law: Any) -> Any:
        if isinstance(law, str) and law not in LAWS:
            raise unknown_name("law", law, LAWS)
        return law

    @property
    def free(self) -> dict[str, Prior]:
        return {name: prior for name, prior in (self.parameters or {}).items() if prior.sigma}

    @property
    def unit(self) -> str:
        """The amplitude's."""
        return "K_RJ km/s" if self.lines else f"uK_RJ at {self.reference_ghz:g} GHz" if self.reference_ghz else "1"

    def response(self, band: Bandpass, **free: np.ndarray) -> Any:
        """µK_CMB per unit of amplitude."""
        if self.lines:
            return sum(share * emission.line_through_band(freq, band) for freq, share in self.lines.items())
        law: Any = LAWS[self.law] if isinstance(self.law, str) else self.law
        values = {name: prior.mean for name, prior in (self.parameters or {}).items()} | free
        return emission.through_band(partial(_called, law, self.reference_ghz, values), band)


def _called(law: Any, reference_ghz: float | None, values: Mapping[str, Any], freq: float) -> Any:
    return law(freq, reference_ghz, **values)


_CO = dict(zip(emission.CO_LINES_GHZ, emission.CO_RATIOS, strict=True))
BUILT_IN = {
    "synchrotron": Component(law="power_law", reference_ghz=30, parameters={"index": (-3.0, 0.2)}, positive=False),
    "free_free": Component(law="free_free", reference_ghz=30, parameters={"electron_kelvin": 7000}),
    "spinning_dust": Component(law="spinning_dust", reference_ghz=30, parameters={"peak": (22, 2), "width": 0.46}),
    "dust": Component(
        law="greybody", reference_ghz=353, parameters={"index": (1.6, 0.1), "temperature": (20, 3)}, positive=False
    ),
    "cib": Component(law="greybody", reference_ghz=353, parameters={"index": 1.5, "temperature": 12}),
    "radio": Component(law="power_law", reference_ghz=150, parameters={"index": -2.5}),
    "mu": Component(law="mu_distortion", positive=False),
    "co": Component(lines=_CO),
    **{f"co{level}{level - 1}": Component(lines={freq: 1}) for level, freq in enumerate(_CO, 1)},
    "hcn": Component(lines={emission.HCN_GHZ: 1}),
    "thermal_sz": Component(law="thermal_sz", regions=((58.08, 87.96, 2.0), (283.78, 74.49, 4.0))),  # Coma and Virgo
}
MAIN = ("dust", "synchrotron")
CANDIDATES = ((*MAIN, "free_free", "co", "spinning_dust"), MAIN)  # for T, and P


def resolved(name: str, given: Component) -> Component:
    """The user's settings over those of the built-in component of that name."""
    base = BUILT_IN.get(name, Component()) if given.law is None and not given.lines else Component()
    for parameter in given.parameters or ():
        if base.law and parameter not in (base.parameters or ()):
            raise unknown_name(f"parameter of {name}", parameter, base.parameters or ())
    component = given.over(base).model_copy(update={"parameters": (base.parameters or {}) | (given.parameters or {})})
    if name == "cmb" or not name.isidentifier():
        raise InputError(f"'{name}' cannot name a foreground: use letters, digits and '_'; the CMB is always fitted")
    if not (component.law or component.lines):
        raise unknown_name("component", name, BUILT_IN)
    if len(component.free) > (0 if component.lines else MOST_PARAMETERS):
        raise InputError(f"component {name}: a law has at most {MOST_PARAMETERS} free parameters, and a line none")
    if component.amplitude and not component.amplitude.sigma:
        raise InputError(f"component {name}: the amplitude's prior needs a mean and a sigma, as in [0, 10]")
    try:
        response = float(component.response(Bandpass.single(100.0)))
    except TypeError as error:
        raise InputError(f"component {name}: its law needs reference_ghz and each parameter: {error}") from None
    if not math.isfinite(response):
        raise InputError(f"component {name}: its law is not finite at the priors' means")
    return component.model_copy(update={"positive": component.positive is not False})
