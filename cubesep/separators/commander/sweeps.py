"""Markov steps in each pixel, on the likelihood whose maximum `pixels` finds.

Amplitudes are held as deviations from their unconstrained best values, in units of their covariance. The spectral
parameters then move with the amplitudes following them, under Jeffreys's prior, and positivity is an interval for each
deviation.
"""

from __future__ import annotations

import math

import numpy as np

from cubesep.separators.commander.model import Model
from cubesep.separators.commander.pixels import (
    Scratch,
    cost,
    factorize,
    inner,
    kernel,
    load,
    scratch_for,
    set_normal_equations,
    set_responses,
    solve_backward,
    solve_forward,
)


@inner
def _list_movable(s: Scratch, count: int) -> int:
    free = 0
    for i in range(count):
        if s.upper[i] > s.lower[i]:
            s.free[free], free = i, free + 1
    return free


@inner
def _profile(model: Model, x: np.ndarray, s: Scratch) -> float:
    """χ² at the best unconstrained amplitudes. Leaves the Cholesky factor, and in `step` those less x's, whitened."""
    set_responses(model, x, s)
    total = cost(model, x, s)
    set_normal_equations(model, x, s, 0, len(model.constant))
    free = _list_movable(s, len(model.constant))
    factorize(s, free)
    for i in range(free):
        s.step[i] = s.pull[s.free[i]]
    solve_forward(s, free)
    for i in range(free):
        total -= s.step[i] ** 2
    return total


@kernel
def _move_amplitudes(x: np.ndarray, s: Scratch, free: int, rng: np.random.Generator, deviation: np.ndarray) -> None:
    """A draw of each deviation within the interval that keeps the amplitudes in bounds."""
    for j in range(free):
        s.step[:free] = 0
        s.step[j] = 1
        solve_backward(s, free)
        low, high = -np.inf, np.inf
        for i in range(j + 1):
            if s.step[i]:
                edge = deviation[j] + (s.lower[s.free[i]] - x[s.free[i]]) / s.step[i]
                low, high = (max(low, edge), high) if s.step[i] > 0 else (low, min(high, edge))
        drawn = rng.standard_normal()
        if not low <= drawn <= high:  # a slice step is exact however far the interval lies in the tail
            half_width = math.sqrt(deviation[j] ** 2 + 2 * rng.standard_exponential())
            low, high = max(low, -half_width), min(high, half_width)
            drawn = low + (high - low) * rng.random() if high > low else deviation[j]
        for i in range(j + 1):
            x[s.free[i]] = max(x[s.free[i]] + (drawn - deviation[j]) * s.step[i], s.lower[s.free[i]])
        deviation[j] = drawn


@kernel
def _sweep(
    model: Model,
    data: np.ndarray,
    variance: np.ndarray,
    present: np.ndarray,
    model_error: float,
    maximum: np.ndarray,
    state: np.ndarray,
    sweeps: int,
    rng: np.random.Generator,
    s: Scratch,
) -> float:
    amplitudes, count = len(model.constant), model.mean.size
    x, trial, deviation, root = np.zeros(count), np.zeros(count), np.zeros(count), np.zeros((count, count))
    spectral, accepted = np.array([i for i in range(amplitudes, count) if s.upper[i] > s.lower[i]]), 0
    for pixel in range(data.shape[1]):
        load(model, data, present, pixel, s)
        for c in range(s.data.size):
            s.weight[c] = 1 / (variance[c, pixel] + (model_error * (s.data[c] - maximum[0, pixel])) ** 2)
        # Proposals take the shape of the spectral parameters' marginal at the maximum: the factor's last block.
        x[:] = maximum[:, pixel]
        set_responses(model, x, s)
        set_normal_equations(model, x, s, 0, count)
        free = _list_movable(s, count)
        factorize(s, free)
        free -= spectral.size
        for i in range(spectral.size):
            for j in range(i + 1):
                root[i, j] = s.root[free + i, free + j]

        for i in range(count):
            x[i] = min(max(state[i, pixel], s.lower[i]), s.upper[i])
        for _ in range(sweeps):
            least = _profile(model, x, s)
            for i in range(free):
                deviation[i] = -s.step[i]
            _move_amplitudes(x, s, free, rng, deviation)
            if not spectral.size:
                continue
            # Crank-Nicolson about the maximum: always accepted if the marginal is Gaussian. Short steps mend the rest.
            turn, before, after = 1.0 if rng.random() < 0.7 else 0.4, 0.0, 0.0
            trial[:] = x
            for i in range(spectral.size - 1, -1, -1):
                now = (x[spectral[i]] - maximum[spectral[i], pixel]) / root[i, i]
                known = 0.0
                for j in range(i + 1, spectral.size):
                    now += root[j, i] * (x[spectral[j]] - maximum[spectral[j], pixel])
                    known += root[j, i] * (trial[spectral[j]] - maximum[spectral[j], pixel])
                new = math.sqrt(1 - turn**2) * now + turn * rng.standard_normal()
                trial[spectral[i]] = maximum[spectral[i], pixel] + (new - known) * root[i, i]
                before, after = before + now**2, after + new**2
            if np.abs(trial[amplitudes:]).max() > 1:
                continue
            reached = _profile(model, trial, s)
            for i in range(free):
                s.step[i] += deviation[i]
            solve_backward(s, free)
            inside = True
            for i in range(free):
                trial[s.free[i]] += s.step[i]
                inside = inside and trial[s.free[i]] >= s.lower[s.free[i]]
            if inside and (reached - after) - (least - before) < 2 * rng.standard_exponential():
                x[:] = trial
                accepted += 1
        state[:, pixel] = x
    return accepted / (sweeps * data.shape[1])


def sweep_pixels(
    model: Model,
    data: np.ndarray,
    variance: np.ndarray,
    present: np.ndarray | None,
    model_error: float,
    maximum: np.ndarray,
    state: np.ndarray,
    sweeps: int,
    rng: np.random.Generator,
) -> float:
    """Advance `state` (parameter, pixel) in place, and give the share of the spectral moves that were accepted."""
    arrays = [np.ascontiguousarray(values, np.float32) for values in (data, variance)]
    present = np.empty((0, 0), bool) if present is None else present
    return _sweep(model, *arrays, present, float(model_error), maximum, state, sweeps, rng, scratch_for(model))
