"""A set of components through a set of bandpasses, as the arrays that the pixel kernels take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from cubesep.errors import InputError
from cubesep.instrument.bandpass import Bandpass
from cubesep.separators.components import Component

DEGREE = 6
_NODES = np.cos(np.pi * (np.arange(2 * DEGREE) + 0.5) / (2 * DEGREE))
_LARGEST_TABLE_ERROR = 0.01
_SHIFT = 1e-3
_DEGENERATE = 1e-7


class Model(NamedTuple):
    """A pixel's parameters are the amplitudes, the CMB's first, and then the free spectral ones, scaled to [−1, 1].

    A channel's response to a component is `constant` times the exponential of a polynomial in those. That takes the
    place of the integral over its band.
    """

    constant: np.ndarray  # (component, channel)
    polynomial: np.ndarray  # (component, power of the first, power of the second, channel)
    first: np.ndarray  # (component + 1): where each one's spectral parameters start
    mean: np.ndarray  # (parameter), like the rest
    precision: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @property
    def amplitudes(self) -> int:
        return len(self.constant)

    @property
    def typical(self) -> np.ndarray:
        """The responses (component, channel) at the priors' means."""
        return self.constant * np.exp(self.polynomial[:, 0, 0])

    @property
    def owner(self) -> np.ndarray:
        """The component of each parameter."""
        return np.r_[: self.amplitudes, np.repeat(np.arange(self.amplitudes), np.diff(self.first))]

    def without(self, unused: np.ndarray) -> Model:
        """With some components (a flag for each) held at zero."""
        held = unused[self.owner]
        return self._replace(lower=np.where(held, 0, self.lower), upper=np.where(held, 0, self.upper))


def parameter_names(components: Mapping[str, Component]) -> list[str]:
    return ["cmb", *components, *(f"{name}_{key}" for name, one in components.items() for key in one.free)]


def to_physical(components: Mapping[str, Component]) -> np.ndarray:
    """The offset and the factor that give each parameter its unit."""
    priors = [prior for one in components.values() for prior in one.free.values()]
    amplitudes = len(components) + 1
    return np.array([[0, 1]] * amplitudes + [[prior.mean, prior.half_range] for prior in priors], np.float32).T


def build_model(components: Mapping[str, Component], bands: Sequence[Bandpass]) -> Model:
    constant = np.ones((len(components) + 1, len(bands)))
    polynomial = np.zeros((len(constant), DEGREE + 1, DEGREE + 1, len(bands)))
    for row, (name, component) in enumerate(components.items(), 1):
        if component.free:
            polynomial[row] = _fitted_polynomial(name, component, bands)
        else:
            constant[row] = [component.response(band) for band in bands]
    priors = [prior for one in components.values() for prior in one.free.values()]
    amplitude = [one.amplitude for one in components.values()]
    mean = [0, *(prior.mean if prior else 0 for prior in amplitude), *(0 for _ in priors)]
    precision = [0, *(p.sigma**-2 if p else 0 for p in amplitude), *((p.half_range / p.sigma) ** 2 for p in priors)]
    lower = [-np.inf, *(0 if one.positive else -np.inf for one in components.values())]
    first = len(constant) + np.cumsum([0, 0, *(len(one.free) for one in components.values())])
    bounds = ([*lower, *(-1 for _ in priors)], [*(np.inf for _ in lower), *(1 for _ in priors)])
    return Model(constant, polynomial, first, *(np.array(values, float) for values in (mean, precision, *bounds)))


def _fitted_polynomial(name: str, component: Component, bands: Sequence[Bandpass]) -> np.ndarray:
    points = np.array(np.meshgrid(_NODES, _NODES if len(component.free) > 1 else 0.0)).reshape(2, -1)
    values = {key: p.mean + p.half_range * x for (key, p), x in zip(component.free.items(), points, strict=False)}
    responses = np.array([component.response(band, **values) * np.ones(points.shape[1]) for band in bands]).T
    if not (np.isfinite(responses) & (responses >= 0)).all():
        raise InputError(f"component {name}: a law with free parameters must be positive within 5σ of their priors")
    powers = np.array([(i, j) for i in range(DEGREE + 1) for j in range(DEGREE + 1 - i if points[1].any() else 1)])
    design = (points[None] ** powers[..., None]).prod(axis=1).T
    logs = np.log(responses + 1e-300)
    polynomial = np.zeros((DEGREE + 1, DEGREE + 1, len(bands)))
    polynomial[*powers.T] = coefficients = np.linalg.lstsq(design, logs)[0]
    if (np.abs(design @ coefficients - logs) * (responses > 1e-9 * responses.max())).max() > _LARGEST_TABLE_ERROR:
        raise InputError(f"component {name}: its law changes too abruptly within 5σ of its priors; narrow them")
    return polynomial


def unfixed(model: Model) -> np.ndarray:
    """The components whose amplitudes neither the channels nor a prior can tell from the others'."""
    free = model.precision[: model.amplitudes] == 0
    mixing = model.typical[free]
    mixing = mixing / np.maximum(np.linalg.norm(mixing, axis=1, keepdims=True), 1e-300)
    scale = np.linalg.norm(mixing, axis=0)
    mixing = mixing / np.where(scale > 0, scale, 1)
    mixing /= np.maximum(np.linalg.norm(mixing, axis=1, keepdims=True), 1e-300)
    return np.flatnonzero(free)[np.linalg.norm(null_space(mixing.T, _DEGENERATE), axis=1) > 1e-3]


class Tables(NamedTuple):
    """A model at the nominal bandpasses, and how it changes per unit of relative shift."""

    model: Model
    constant_slope: np.ndarray
    polynomial_slope: np.ndarray

    def shifted(self, shift: np.ndarray) -> Model:
        constant, polynomial = self.model[:2]
        return self.model._replace(
            constant=constant + shift * self.constant_slope, polynomial=polynomial + shift * self.polynomial_slope
        )

    def part(self, components: np.ndarray, channels: np.ndarray, *, signed: bool = False) -> Tables:
        """For some components and channels, by their flags. With `signed`, for Q and U, amplitudes have no priors."""
        constant, polynomial, first, *priors = self.model
        mean, precision, lower, upper = (values[components[self.model.owner]] for values in priors)
        amplitudes = int(components.sum())
        if signed:
            precision[:amplitudes], lower[:amplitudes] = 0, -np.inf
        first = amplitudes + np.cumsum([0, *np.diff(first)[components]])
        tables = [np.ascontiguousarray(t[components][..., channels]) for t in (constant, polynomial, *self[1:])]
        return Tables(Model(tables[0], tables[1], first, mean, precision, lower, upper), *tables[2:])


def build_tables(components: Mapping[str, Component], bands: Sequence[Bandpass]) -> Tables:
    model, below, above = (
        build_model(components, [Bandpass(band.freq_ghz * (1 + shift), band.weight) for band in bands])
        for shift in (0, -_SHIFT, _SHIFT)
    )
    return Tables(model, *((above[i] - below[i]) / (2 * _SHIFT) for i in range(2)))
