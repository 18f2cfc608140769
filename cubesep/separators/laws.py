"""The emission laws that a linear combination keeps or nulls. See docs/constraints.md."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from pydantic import BeforeValidator, Field, model_validator

from cubesep.cube.schema import FIELDS, UNIT, labels
from cubesep.errors import InputError, unknown_name
from cubesep.instrument.bandpass import Bandpass
from cubesep.options import Listed, Options, as_list
from cubesep.separators.components import BUILT_IN, Component
from cubesep.sphere.bins import Band

_KNOWN = {"cmb": Component(), "tsz": BUILT_IN["thermal_sz"]} | {
    name: one for name, one in BUILT_IN.items() if name != "thermal_sz"
}
_POLARIZED = ("cmb", "dust", "synchrotron", "radio")
_UNITS = {"cmb": UNIT, "tsz": "Compton y"}
_PARAMETERS = ("index", "temperature", "peak")
_STEP = 1e-3  # of a parameter, relative, in its central differences
_NEAREST_TARGET, _NEAREST_CONSTRAINT = 1e-6, 1e-10  # distances from the span of the other laws


def _moments_of(base: str) -> list[tuple[str, ...]]:
    """The parameters of a law's derivatives: of none, then of the first and second."""
    parameters = [name for name in _PARAMETERS if name in (_KNOWN[base].parameters or ())]
    return [one for order in range(3) for one in itertools.combinations_with_replacement(parameters, order)]


_BY_NAME = {"_".join((base, *moment)): (base, moment) for base in _KNOWN for moment in _moments_of(base)}


def bandpasses(cubes: Mapping[str, xr.Dataset]) -> list[Bandpass]:
    return [Bandpass(cube["bandpass_ghz"].values, cube["bandpass"].values) for cube in cubes.values()]


class Law(Options):
    """A built-in law or a moment of it, by name; or any name, with `values` in µK_CMB per unit in each channel."""

    law: str = Field("custom", pattern=r"^[A-Za-z][A-Za-z0-9_]*$")
    index: float | None = Field(None, ge=-10, le=10)
    temperature: float | None = Field(None, ge=3, le=1000)
    peak: float | None = Field(None, ge=1, le=1000)
    reference_ghz: float | None = Field(None, gt=0, le=3000)
    values: dict[str, float] | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"law": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_defined(self) -> Law:
        if self.values is None and self.law == "ksz":
            raise ValueError("the kinetic SZ effect has the CMB's spectrum: write cmb")
        if self.values is None and self.law not in _BY_NAME:
            raise unknown_name("law", self.law, sorted(_BY_NAME, key=lambda name: name not in _KNOWN))
        if self.values is not None and self.law in _BY_NAME:
            raise ValueError(f"{self.law} is built in: give your `values` another name")
        own = _KNOWN.get(self.base, Component())
        if idle := set(self.settings) - {*(own.parameters or ()), *["reference_ghz"] * bool(own.reference_ghz)}:
            raise ValueError(f"{self.law} has no {min(idle)}: remove it")
        return self

    @property
    def base(self) -> str:
        return _BY_NAME.get(self.law, (self.law,))[0]

    @property
    def settings(self) -> dict[str, float]:
        return self.model_dump(include={*_PARAMETERS, "reference_ghz"}, exclude_none=True)

    @property
    def is_polarized(self) -> bool:
        return self.values is not None or self.base in _POLARIZED

    @property
    def unit(self) -> str:
        return "1" if self.values is not None else _UNITS.get(self.law) or self._component.unit

    @property
    def _component(self) -> Component:
        return Component(reference_ghz=self.reference_ghz).over(_KNOWN[self.base])

    def response(self, cubes: Mapping[str, xr.Dataset]) -> np.ndarray:
        """µK_CMB per unit of amplitude in each channel, through its bandpass."""
        if self.values is not None:
            if lacking := [name for name in cubes if name not in self.values]:
                raise InputError(f"the `values` of {self.law} lack channel {lacking[0]}: give one for every channel")
            return np.array([self.values[name] for name in cubes])
        if self.law == "cmb":
            return np.ones(len(cubes))
        bands = bandpasses(cubes)

        def derivative(moment: Sequence[str], at: dict[str, Any]) -> np.ndarray:
            if not moment:
                return np.array([self._component.response(band, **at) for band in bands], float)
            step = _STEP * max(1, abs(at[moment[0]]))
            above, below = (derivative(moment[1:], at | {moment[0]: at[moment[0]] + side * step}) for side in (1, -1))
            return (above - below) / (2 * step)

        means = {
            name: self.settings.get(name, prior.mean) for name, prior in (self._component.parameters or {}).items()
        }
        return derivative(_BY_NAME[self.law][1], means)


class Constraint(Law):
    """A law to null, with its `moments` up to that order. By default in every band, and in P if it is polarized."""

    moments: int = Field(0, ge=0, le=2)
    bands: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Listed] | None = None
    ell_min: int = Field(0, ge=0)
    ell_max: int | None = Field(None, ge=2)
    fields: Annotated[tuple[Literal["T", "E", "B"], ...], Listed] | None = None

    @model_validator(mode="after")
    def _has_its_moments(self) -> Constraint:
        if self.ell_min > (self.ell_max or self.ell_min):
            raise ValueError(f"the ell_min of {self.law} is above its ell_max: swap them")
        if self.moments and (self.law not in _KNOWN or len(_moments_of(self.law)) == 1):
            raise ValueError(f"{self.law} has no moments, as it is no law with a spectral parameter: remove them")
        return self

    def holds_in(self, field: int, band: Band) -> bool:
        in_field = FIELDS[field] in self.fields if self.fields else self.is_polarized or not field
        in_range = band.last >= self.ell_min and band.first <= (self.ell_max or band.first)
        return in_field and in_range and (self.bands is None or band.number in self.bands)


Constraints = Annotated[
    tuple[Constraint, ...], BeforeValidator(lambda value: [value] if isinstance(value, dict) else as_list(value))
]


def law_variables(
    target: Law | None,
    constraints: Sequence[Constraint],
    cubes: Mapping[str, xr.Dataset],
    bands: Sequence[Band],
    used: np.ndarray,
    band_dim: str,
) -> xr.Dataset:
    """Each law's response, the target first, and where it is `constrained`. `used` is (field, band, channel)."""
    numbers = [band.number for band in bands]
    for one in constraints:
        if one.bands is not None and not set(one.bands) <= set(numbers):
            known = "no needlet bands: use ell_min and ell_max" if None in numbers else f"bands 0 to {numbers[-1]}"
            raise InputError(f"deproject: {one.law} names band {max(one.bands)}, but this method has {known}")
    laws = _with_moments([*([Constraint(**target.model_dump(), fields=FIELDS)] if target else []), *constraints])
    response = np.reshape([one.response(cubes) for one in laws], (len(laws), len(cubes))).T
    holds = np.array([[[one.holds_in(f, band) for one in laws] for band in bands] for f in range(len(used))], bool)
    names = np.array([one.law for one in laws])
    if not holds.any(axis=(0, 1)).all():
        raise InputError(
            f"deproject: {names[~holds.any(axis=(0, 1))][0]} would hold in no band of {', '.join(FIELDS[: len(used)])} "
            f"up to ℓ = {bands[-1].last}: check its `fields`, `ell_min` and `ell_max`"
        )
    for (field, band), _ in np.ndenumerate(used[..., 0]):
        members, chosen = used[field, band], holds[field, band]
        where = f"{bands[band]} of {FIELDS[field]}, with channels {', '.join(np.array(list(cubes))[members])}"
        _check(response[members][:, chosen], names[chosen].tolist(), where, has_target=bool(target))
    variables = {"law_response": (("channel", "law"), response), "constrained": (("field", band_dim, "law"), holds)}
    return xr.Dataset(variables, {"law_name": ("law", labels(names.tolist()))} if laws else {})


def _with_moments(constraints: Sequence[Constraint]) -> list[Constraint]:
    """A moment that is listed by its name is taken around the parameters given to its law."""
    laws = []
    for one in constraints:
        parent = next((other for other in constraints if other.law == one.base != one.law), None)
        one = one.model_copy(update=(parent.settings if parent else {}) | one.settings)
        moments = [moment for moment in _moments_of(one.law) if len(moment) <= one.moments] if one.moments else [()]
        laws += [one.model_copy(update={"law": "_".join((one.law, *moment))}) for moment in moments]
    return laws


def _check(response: np.ndarray, names: list[str], where: str, *, has_target: bool) -> None:
    fix = "drop one, or confine it with `bands`, `ell_max` or `fields`"
    if len(names) > len(response):
        raise InputError(f"{where}, has too few channels for {len(names)} constraints ({', '.join(names)}): {fix}")
    if absent := [name for name, column in zip(names, response.T, strict=True) if not column.any()]:
        raise InputError(f"{where}, sees no {absent[0]}: give the channels their bandpasses, or drop it")
    if len(names) < 2:
        return
    for _ in range(20):  # neither the channels' scales nor the laws' units may count
        response = response / np.maximum(np.linalg.norm(response, axis=1, keepdims=True), 1e-300)
        response = response / np.linalg.norm(response, axis=0)
    _, amplitudes, directions = np.linalg.svd(response)
    with_target = has_target and amplitudes[-1] < _NEAREST_TARGET * abs(directions[-1, 0])
    if with_target or amplitudes[-1] < _NEAREST_CONSTRAINT:
        alike = [name for name, part in zip(names, directions[-1], strict=True) if abs(part) > 1e-3]
        raise InputError(f"{where}, cannot tell {' from '.join(alike)}, as these constraints are degenerate: {fix}")


def laws_of(dataset: xr.Dataset) -> list[list[np.ndarray]]:
    """The matrix (channel, law) of each field and band of a solution."""
    response = dataset["law_response"].values
    return [[response[:, holds] for holds in field] for field in dataset["constrained"].values]
