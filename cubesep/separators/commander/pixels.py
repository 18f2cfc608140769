"""The likelihood of one pixel, and its maximum under Gaussian and positivity priors.

The amplitudes are solved exactly for each trial of the spectral parameters, which take Gauss-Newton steps.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numba
import numpy as np

from cubesep.separators.commander.model import DEGREE, Model

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "arcp", "nsz"}}
kernel = numba.njit(nogil=True, cache=True, **_OPTIONS)
# Counting references to the twenty arrays of each call would take longer than its arithmetic.
inner = numba.njit(_nrt=False, **_OPTIONS)
_TOLERANCE = 1e-3  # in χ²
_RIDGE = 1e-13


class Scratch(NamedTuple):
    """Room for one pixel at a time."""

    data: np.ndarray  # (channel)
    weight: np.ndarray  # (channel): 1 / variance
    residual: np.ndarray  # (channel)
    jacobian: np.ndarray  # (parameter, channel)
    slopes: np.ndarray  # (parameter, channel): ∂ ln(response), for the spectral parameters
    curvature: np.ndarray  # (parameter, parameter)
    root: np.ndarray  # (parameter, parameter): the Cholesky factor of the free parameters' curvature
    pull: np.ndarray  # (parameter): −∂χ²/2
    step: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    free: np.ndarray  # (parameter): the indices of those that are off their bounds
    horner: np.ndarray  # (4, channel)


def scratch_for(model: Model) -> Scratch:
    count, channels = model.mean.size, model.constant.shape[1]
    shapes = [channels] * 3 + [(count, channels)] * 2 + [(count, count)] * 2 + [count] * 2
    arrays = [np.zeros(shape) for shape in shapes]
    bounds = [model.lower.copy(), model.upper.copy()]
    return Scratch(*arrays, *bounds, *[np.zeros(count, np.int64), np.zeros((4, channels))])


@inner
def set_responses(model: Model, x: np.ndarray, s: Scratch) -> None:
    """Fill the amplitudes' rows of the Jacobian, and the slopes."""
    channels = s.data.size
    value, along_second, row, row_slope = s.horner[0], s.horner[1], s.horner[2], s.horner[3]
    for k in range(len(model.constant)):
        start, count = model.first[k], model.first[k + 1] - model.first[k]
        if count == 0 or s.upper[k] == 0:
            for c in range(channels):
                s.jacobian[k, c] = model.constant[k, c]
            continue
        u, v = x[start], x[start + count - 1]
        for c in range(channels):
            value[c] = along_second[c] = s.slopes[start, c] = 0.0
        for i in range(DEGREE, -1, -1):
            for c in range(channels):
                row[c] = row_slope[c] = 0.0
            for j in range(DEGREE - i if count > 1 else 0, -1, -1):
                for c in range(channels):
                    row_slope[c] = row_slope[c] * v + row[c]
                    row[c] = row[c] * v + model.polynomial[k, i, j, c]
            for c in range(channels):
                s.slopes[start, c] = s.slopes[start, c] * u + value[c]
                value[c] = value[c] * u + row[c]
                along_second[c] = along_second[c] * u + row_slope[c]
        for c in range(channels):
            s.jacobian[k, c] = math.exp(value[c])
            if count > 1:
                s.slopes[start + 1, c] = along_second[c]


@inner
def cost(model: Model, x: np.ndarray, s: Scratch) -> float:
    """χ² with the priors' part. Sets the residuals."""
    total = 0.0
    for c in range(s.data.size):
        residual = s.data[c]
        for k in range(len(model.constant)):
            residual -= x[k] * s.jacobian[k, c]
        s.residual[c] = residual
        total += residual * residual * s.weight[c]
    for i in range(x.size):
        total += model.precision[i] * (x[i] - model.mean[i]) ** 2
    return total


@inner
def set_normal_equations(model: Model, x: np.ndarray, s: Scratch, start: int, count: int) -> None:
    """The curvature's rows from `start`, and the pull, of the first `count` parameters."""
    for k in range(len(model.constant) if count > len(model.constant) else 0):
        for i in range(model.first[k], model.first[k + 1]):
            for c in range(s.data.size):
                s.jacobian[i, c] = x[k] * s.jacobian[k, c] * s.slopes[i, c]
    for i in range(count):
        pull = model.precision[i] * (model.mean[i] - x[i])
        for c in range(s.data.size):
            pull += s.jacobian[i, c] * s.weight[c] * s.residual[c]
        s.pull[i] = pull
    for i in range(start, count):
        for j in range(i + 1):
            total = 0.0
            if s.upper[i] > s.lower[i]:
                for c in range(s.data.size):
                    total += s.jacobian[i, c] * s.weight[c] * s.jacobian[j, c]
            s.curvature[i, j] = s.curvature[j, i] = total
        s.curvature[i, i] = s.curvature[i, i] * (1 + _RIDGE) + model.precision[i]


@inner
def factorize(s: Scratch, free: int) -> None:
    """The diagonal holds reciprocals."""
    for i in range(free):
        for j in range(i + 1):
            total = s.curvature[s.free[i], s.free[j]]
            for k in range(j):
                total -= s.root[i, k] * s.root[j, k]
            s.root[i, j] = total * s.root[j, j] if j < i else 1 / math.sqrt(total) if total > 0 else 0.0


@inner
def solve_forward(s: Scratch, free: int) -> None:
    for i in range(free):
        for k in range(i):
            s.step[i] -= s.root[i, k] * s.step[k]
        s.step[i] *= s.root[i, i]


@inner
def solve_backward(s: Scratch, free: int) -> None:
    for i in range(free - 1, -1, -1):
        for k in range(i + 1, free):
            s.step[i] -= s.root[k, i] * s.step[k]
        s.step[i] *= s.root[i, i]


@inner
def _descend(x: np.ndarray, s: Scratch, count: int) -> tuple[float, int]:
    """Move the first `count` parameters to the quadratic's minimum within their bounds, by active sets.

    Gives the fall in χ² and how many are left free.
    """
    fall, free = 0.0, 0
    for i in range(count):
        if s.lower[i] < x[i] < s.upper[i]:
            s.free[free], free = i, free + 1
    for _ in range(4 * count):
        factorize(s, free)
        for i in range(free):
            s.step[i] = s.pull[s.free[i]]
        solve_forward(s, free)
        solve_backward(s, free)
        share, blocked = 1.0, -1
        for i in range(free):
            p = s.free[i]
            room = (s.upper[p] if s.step[i] > 0 else s.lower[p]) - x[p]
            if abs(s.step[i]) * share > abs(room):
                share, blocked = room / s.step[i], i
        for i in range(free):
            fall += share * (2 - share) * s.step[i] * s.pull[s.free[i]]
        for i in range(free):
            x[s.free[i]] += share * s.step[i]
            for j in range(count):
                s.pull[j] -= share * s.step[i] * s.curvature[s.free[i], j]
        if blocked >= 0:
            p = s.free[blocked]
            x[p] = s.upper[p] if s.step[blocked] > 0 else s.lower[p]
            free -= 1
            for i in range(blocked, free):
                s.free[i] = s.free[i + 1]
            continue
        released, strongest = -1, 1e-12
        for p in range(count):
            inward = (x[p] <= s.lower[p] and s.pull[p] > 0) or (x[p] >= s.upper[p] and s.pull[p] < 0)
            if inward and s.upper[p] > s.lower[p] and s.pull[p] ** 2 > strongest * s.curvature[p, p]:
                released, strongest = p, s.pull[p] ** 2 / s.curvature[p, p]
        if released < 0:
            return fall, free
        s.free[free], free = released, free + 1
    factorize(s, free)
    return fall, free


@inner
def _best_amplitudes(model: Model, x: np.ndarray, s: Scratch) -> tuple[float, int]:
    set_responses(model, x, s)
    cost(model, x, s)
    set_normal_equations(model, x, s, 0, len(model.constant))
    free = _descend(x, s, len(model.constant))[1]
    return cost(model, x, s), free


@inner
def load(model: Model, data: np.ndarray, present: np.ndarray, pixel: int, s: Scratch) -> None:
    """One pixel's data, and its bounds: a component is held at zero outside its regions."""
    for c in range(s.data.size):
        s.data[c] = data[c, pixel]
    for k in range(len(present)):
        s.lower[k], s.upper[k] = (model.lower[k], model.upper[k]) if present[k, pixel] else (0.0, 0.0)


@kernel
def _maximize(
    model: Model,
    data: np.ndarray,
    variance: np.ndarray,
    present: np.ndarray,
    model_error: float,
    iterations: int,
    parameters: np.ndarray,
    weights: np.ndarray,
    figures: np.ndarray,
    s: Scratch,
) -> None:
    amplitudes, count, channels = len(model.constant), model.mean.size, s.data.size
    x, trial, target = np.zeros(count), np.zeros(count), np.zeros(count)
    for pixel in range(data.shape[1]):
        load(model, data, present, pixel, s)
        for i in range(count):
            x[i] = min(max(parameters[i, pixel], s.lower[i]), s.upper[i])
        for c in range(channels):
            s.weight[c] = 1 / (variance[c, pixel] + (model_error * s.data[c]) ** 2)
        least, free = _best_amplitudes(model, x, s)
        if model_error:  # now that the CMB is known roughly, the error can follow the foregrounds alone
            for c in range(channels):
                s.weight[c] = 1 / (variance[c, pixel] + (model_error * (s.data[c] - x[0])) ** 2)
            least, free = _best_amplitudes(model, x, s)

        converged = iterations == 0 or count == amplitudes
        for _ in range(0 if converged else iterations):
            set_normal_equations(model, x, s, amplitudes, count)
            for i in range(count):
                target[i] = x[i]
            promised, free = _descend(target, s, count)
            if promised < _TOLERANCE * (1 + 1e-2 * least):
                converged = True
                break
            share, reached = 1.0, np.inf
            while share > 1e-3 and not reached < least:
                for i in range(count):
                    trial[i] = target[i] if share == 1 else x[i] + share * (target[i] - x[i])
                reached, share = _best_amplitudes(model, trial, s)[0], share / 3
            if reached < least:
                converged = least - reached < _TOLERANCE * (1 + 1e-2 * least)
                least = reached
                for i in range(count):
                    x[i] = trial[i]
            else:
                converged = promised < 0.1
                _best_amplitudes(model, x, s)
            if converged or not reached <= least:
                break
        if count > amplitudes and iterations:
            set_normal_equations(model, x, s, amplitudes, count)
            free = 0
            for i in range(count):
                if s.lower[i] < x[i] < s.upper[i]:
                    s.free[free], free = i, free + 1
            factorize(s, free)

        # The CMB is the first free parameter. Its row of the inverse curvature gives the fit's linear response.
        for i in range(free):
            s.step[i] = 1.0 if i == 0 else 0.0
        solve_forward(s, free)
        solve_backward(s, free)
        total, chi2 = 0.0, 0.0
        for c in range(channels):
            response = 0.0
            for i in range(free):
                response += s.step[i] * s.jacobian[s.free[i], c]
            s.horner[0, c] = response * s.weight[c]
            total += s.horner[0, c]
            chi2 += s.residual[c] ** 2 / variance[c, pixel]
        sound = abs(total - 1) < 0.1 and math.isfinite(least)
        for c in range(channels):
            weights[c, pixel] = s.horner[0, c] / total if sound else 1 / channels
        for i in range(count):
            parameters[i, pixel] = x[i] if sound else 0.0
        figures[0, pixel], figures[1, pixel], figures[2, pixel] = chi2, least, math.sqrt(abs(s.step[0]))
        figures[3, pixel] = converged and sound


class Fit(NamedTuple):
    parameters: np.ndarray  # (parameter, pixel)
    weights: np.ndarray  # (channel, pixel): ∂CMB / ∂data
    chi2: np.ndarray  # of the residuals against the noise alone
    cost: np.ndarray  # with the model's error and the priors
    cmb_error: np.ndarray
    converged: np.ndarray


def maximize(
    model: Model,
    data: np.ndarray,
    variance: np.ndarray,
    *,
    present: np.ndarray | None = None,
    model_error: float = 0.0,
    start: np.ndarray | None = None,
    iterations: int = 30,
) -> Fit:
    """The posterior's maximum in each pixel of data (channel, pixel). With no `iterations`, the amplitudes' alone.

    Each channel's variance gains (`model_error` × its foregrounds)². `present` (component, pixel) confines components.
    """
    pixels = data.shape[1]
    parameters = (
        np.zeros((model.mean.size, pixels), np.float32) if start is None else start.astype(np.float32, order="C")
    )
    weights, figures = np.empty(data.shape, np.float32), np.empty((4, pixels), np.float32)
    arrays = [np.ascontiguousarray(values, np.float32) for values in (data, variance)]
    present = np.empty((0, 0), bool) if present is None else np.ascontiguousarray(present)
    _maximize(model, *arrays, present, float(model_error), iterations, parameters, weights, figures, scratch_for(model))
    return Fit(parameters, weights, *figures[:3], figures[3] > 0)  # type: ignore[call-arg]


@kernel
def _jacobians(model: Model, parameters: np.ndarray, out: np.ndarray, s: Scratch) -> None:
    x = np.zeros(model.mean.size)
    for pixel in range(len(out)):
        for i in range(x.size):
            x[i] = parameters[i, pixel]
        set_responses(model, x, s)
        set_normal_equations(model, x, s, x.size, x.size)
        for i, c in np.ndindex(s.jacobian.shape):
            out[pixel, i, c] = s.jacobian[i, c]


def jacobians(model: Model, parameters: np.ndarray) -> np.ndarray:
    """∂ signal / ∂ parameter, as (pixel, parameter, channel)."""
    out = np.empty((parameters.shape[1], model.mean.size, model.constant.shape[1]))
    _jacobians(model, np.ascontiguousarray(parameters, np.float32), out, scratch_for(model))
    return out


def signal(model: Model, parameters: np.ndarray) -> np.ndarray:
    """What the model puts in each channel (channel, pixel)."""
    blocks = np.array_split(parameters, 1 + parameters.shape[1] // 50_000, axis=1)
    amplitudes = slice(model.amplitudes)
    return np.hstack([np.einsum("pkc,kp->cp", jacobians(model, x)[:, amplitudes], x[amplitudes]) for x in blocks])
