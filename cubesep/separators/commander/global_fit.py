"""What is decided for a whole level from a sample of its pixels: the components, and the global parameters."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import qr

from cubesep.separators.commander.pixels import Fit, jacobians, signal
from cubesep.separators.commander.setting import GAIN, GLOBALS, NOMINAL, SHIFT, Setting
from cubesep.separators.gains import judged_gains
from cubesep.sphere.dipole import dipole_basis

_SIGMAS = 2
_MODEL_ERRORS = (0.003, 0.01, 0.03, 0.1)
_RECENTRINGS = 8
_GAIN_BIAS = 0.001  # from a wrong model, alike over the sky: it grows with the misfit, and with the foregrounds
_SPECTRAL_FREEDOM = 0.02
_GLOBAL_PIXELS = 10_000
_OFFSET_PRIOR = 1e4  # times the channel's scatter over the sample: it only keeps the equations regular
_MOST_STEPS = 20
_PIXEL_SLACK = 0.003  # in χ², by which a pixel may miss its maximum


class Sample(NamedTuple):
    """Pixels of the fainter sky."""

    pixels: np.ndarray
    data: np.ndarray  # (channel, stokes, pixel)
    band: np.ndarray  # the same, as they enter the output: through the level's window
    band_variance: np.ndarray  # (channel): the noise's
    oversampling: float  # pixels per independent value of the noise

    def thinned(self, most: int) -> Sample:
        step = 1 + self.pixels.size // most
        fewer = {"pixels": self.pixels[::step], "data": self.data[..., ::step], "band": self.band[..., ::step]}
        return self._replace(oversampling=max(1, self.oversampling / step), **fewer)


def _excess(setting: Setting, fit: Fit) -> float:
    """How many times the noise's variance the residuals are. What the model misses acts as more noise."""
    from scipy.stats import trim_mean  # slow to load, and no plan needs it

    return max(1.0, float(trim_mean(fit.cost, 0.02)) / setting.degrees_of_freedom)


def best_components(setting: Setting, sample: Sample, start: np.ndarray | None, free: np.ndarray) -> dict[str, Any]:
    """The `setting` with the least predicted CMB error, among those that add or drop `free` components, one by one.

    Every model passes the CMB whole, so their errors differ as the variances of their maps do, but for chance. A change
    must gain more than chance could give it.
    """
    band = (sample.band - sample.band.mean(axis=2, keepdims=True)) / setting.instrument[:, GAIN, None, None]
    patches = setting.patches(sample.pixels, 4)
    squares: dict[tuple[bytes, float], np.ndarray] = {}

    def square(trial: Setting) -> np.ndarray:
        if (key := (trial.used.tobytes(), trial.model_error)) not in squares:
            weights = trial.fit(sample.data[:, 0], sample.pixels, start).weights
            squares[key] = (np.einsum("cp,csp->sp", weights, band) ** 2).mean(axis=0)
        return squares[key]

    def loss(trial: Setting) -> float:
        change = square(trial) - square(chosen)
        return float(change.sum() + _SIGMAS * np.linalg.norm(np.bincount(patches, change - change.mean())))

    chosen, is_polarized = setting, band.shape[1] > 1
    for _ in range(2 * free.sum() + 1):
        trials = [replace(chosen, used=chosen.used ^ (np.arange(free.size) == k)) for k in np.flatnonzero(free)]
        # In Q and U the CMB is faint enough to show whether the laws should be trusted less.
        trials += [
            replace(chosen, model_error=error) for error in _MODEL_ERRORS if is_polarized and not setting.model_error
        ]
        if not trials or loss(best := min(trials, key=loss)) >= 0:
            break
        chosen = best
    fit = chosen.fit(sample.data[:, 0], sample.pixels, start)
    error = np.mean(sample.band_variance @ fit.weights**2) * _excess(chosen, fit)
    return {"setting": chosen, "predicted_error": error**0.5}


def with_positive_floor(setting: Setting, sample: Sample) -> Setting:
    """With monopoles that lift the main foregrounds if they are widely negative, as once the means are removed."""
    signed = setting.tables.model._replace(lower=np.where(setting.model.lower == 0, -np.inf, setting.model.lower))
    linear = replace(setting, tables=setting.tables._replace(model=signed), iterations=0)
    amplitudes, instrument = linear.fit(sample.data[:, 0], sample.pixels).parameters, setting.instrument.copy()
    for amplitude, response in list(zip(amplitudes, setting.model.typical, strict=False))[1:3]:
        if (amplitude < 0).mean() > 0.7:
            instrument[:, 0] += np.quantile(amplitude, 0.01) * response
    return replace(setting, instrument=instrument)


def recentred(setting: Setting, sample: Sample, movable: np.ndarray) -> Setting:
    """With the `movable` priors centred on what their components show where they are brightest."""
    sample, owner = sample.thinned(_GLOBAL_PIXELS), setting.model.owner
    for _ in range(_RECENTRINGS if movable.any() else 0):
        parameters, mean = setting.fit(sample.data[:, 0], sample.pixels).parameters, setting.model.mean.copy()
        for index in np.flatnonzero(movable & setting.used[owner]):
            amplitude = parameters[owner[index]]
            mean[index] = np.median(parameters[index, amplitude >= np.quantile(amplitude, 0.9)]).clip(-0.6, 0.6)
        setting = setting.with_prior_means(mean)
    return setting


def default_references(setting: Setting, first: int) -> list[int]:
    """A channel for each amplitude, whose global parameters are taken as known: `first`, and the most unlike it."""
    everywhere = setting.used & np.array([not len(discs) for discs in setting.regions])
    mixing = setting.model.typical[everywhere] / np.sqrt(setting.variance)
    mixing /= np.linalg.norm(mixing, axis=1, keepdims=True)
    mixing[:, first] *= 1e6
    return sorted(qr(mixing, pivoting=True)[2][: len(mixing)].tolist())


class Priors(NamedTuple):
    """Widths of the global parameters' priors, and the channels in which each kind is fixed."""

    offsets: bool
    gain: float
    shift: float
    offset_references: list[int] | None
    references: list[int] | None
    movable: np.ndarray  # (parameter): the spectral priors that the user has left to the data
    main: int  # the channel that is always among the default references


def fit_globals(setting: Setting, sample: Sample, priors: Priors) -> dict[str, Any]:
    """The maximum of the posterior of monopoles, dipoles, gains and shifts, with every pixel's parameters free.

    The gains come first, with the bandpasses free to move: they then follow the CMB, and not the faults of the emission
    laws. Those that the data cannot fix stay at one, and so do the others unless they differ from it beyond chance.
    """
    sample = sample.thinned(_GLOBAL_PIXELS)
    width, scatter = np.zeros_like(setting.instrument), sample.data[:, 0].std(axis=1) + np.sqrt(setting.variance)
    width[:, :GAIN] = priors.offsets * _OFFSET_PRIOR * scatter[:, None]
    width[:, GAIN], width[:, SHIFT] = priors.gain, priors.shift
    default = default_references(setting, priors.main)
    width[priors.references or default, GAIN:] = width[priors.offset_references or default, :GAIN] = 0
    start, gains, gain_covariance = setting.instrument.copy(), np.ones(len(width)), np.zeros((len(width),) * 2)
    if width[:, GAIN].any():
        loose = width.copy()
        loose[:, SHIFT] = np.where(width[:, GAIN] > 0, max(priors.shift, _SPECTRAL_FREEDOM), 0)
        fitted, covariance, *_ = _maximum(setting, sample, loose)
        gains, gain_covariance = fitted.instrument[:, GAIN], covariance[GAIN :: len(GLOBALS), GAIN :: len(GLOBALS)]
        fit = fitted.fit(sample.data[:, 0], sample.pixels)
        dilution = (sample.data[:, 0] - fit.parameters[0]).var(axis=1) / fit.parameters[0].var()
        bias = _GAIN_BIAS**2 * (4 * (_excess(fitted, fit) - 1) + dilution)
        gain_covariance = gain_covariance + np.diag((width[:, GAIN] > 0) * bias)
    known, differ = judged_gains(gains, gain_covariance)
    known &= differ & ((gains - 1) ** 2 > _SIGMAS**2 * np.diag(gain_covariance))
    start[:, GAIN] = np.where(known, gains, 1)
    width[:, GAIN] = 0
    fitted, covariance, following, converged = _maximum(replace(setting, instrument=start), sample, width)
    with_gains = following[:, GAIN :: len(GLOBALS)] * known
    covariance += with_gains @ gain_covariance @ with_gains.T
    found, error = fitted.instrument.copy(), np.sqrt(np.diag(covariance)).reshape(width.shape)
    found[:, GAIN], error[:, GAIN] = gains, np.sqrt(np.diag(gain_covariance))
    result = {"instrument": fitted.instrument, "covariance": covariance, "converged": converged}
    return result | {"instrument_fitted": found, "instrument_error": error}


def _maximum(setting: Setting, sample: Sample, width: np.ndarray) -> tuple[Setting, np.ndarray, np.ndarray, bool]:
    """Also the covariance of the flattened parameters, how they follow the fixed ones, and whether it converged."""
    free, centre = np.flatnonzero(width), np.tile(NOMINAL, len(width))
    covariance, data, scale = np.zeros((width.size, width.size)), sample.data[:, 0], width.ravel()[free]
    if not free.size:
        return setting, covariance, np.eye(width.size), True
    fit = setting.fit(data, sample.pixels)

    def total(setting: Setting, fit: Fit) -> float:
        return float(weight @ fit.cost + (((setting.instrument.ravel() - centre)[free] / scale) ** 2).sum())

    for _ in range(_MOST_STEPS):
        # Sources and clusters are outliers, which would pull the parameters far more than they inform them.
        limit = 4 * np.median(fit.cost) + 20
        weight = 1 / np.maximum(fit.cost / limit, 1) ** 2 / (sample.oversampling * _excess(setting, fit))
        fisher, scores = _scoring(setting, data, sample.pixels, fit, weight)
        inverse = np.linalg.inv(fisher[np.ix_(free, free)] * scale * scale[:, None] + np.eye(free.size))
        pull = scores.sum(axis=0)[free] * scale - (setting.instrument.ravel() - centre)[free] / scale
        step, before = inverse @ pull, total(setting, fit)
        if converged := bool(step @ pull < 0.05 * free.size):
            break
        slack = _PIXEL_SLACK * weight.sum()
        for share in (1, 0.3, 0.1):
            instrument = setting.instrument.copy()
            instrument.ravel()[free] += share * step * scale
            trial = replace(setting, instrument=instrument)
            if total(trial, trial_fit := trial.fit(data, sample.pixels, fit.parameters)) < before + slack:
                setting, fit = trial, trial_fit
                break
        else:
            converged = bool(step @ pull < free.size)
            break

    # What the model misses is alike over whole patches of sky, so their scatter may give the larger error.
    following = np.eye(width.size)
    following[free] -= inverse * scale * scale[:, None] @ fisher[free]
    variance, moves = np.diag(inverse), (scores[:, free] - scores[:, free].mean(axis=0)) * scale @ inverse
    for nside in (1, 4):
        patches = setting.patches(sample.pixels, nside)
        variance = np.maximum(variance, [(np.bincount(patches, column) ** 2).sum() for column in moves.T])
    scale = scale * np.sqrt(variance / np.diag(inverse))
    covariance[np.ix_(free, free)] = inverse * scale * scale[:, None]
    return setting, covariance, following, converged


def _scoring(
    setting: Setting, data: np.ndarray, pixels: np.ndarray, fit: Fit, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The Fisher matrix of the flattened global parameters, and each pixel's −∂χ²/2."""
    model, gain = setting.model, setting.instrument[:, GAIN, None]
    calibrated, variance = setting.calibrated(data, pixels)
    sky = signal(model, fit.parameters)
    shifted = signal(setting.tables.shifted(setting.instrument[:, SHIFT] + 1e-3), fit.parameters)
    rms = np.sqrt(variance + (setting.model_error * (calibrated - fit.parameters[0])) ** 2)
    changes = [*(row / gain for row in dipole_basis(setting.nside, pixels).T), sky / gain, (shifted - sky) / 1e-3]
    effects = np.transpose(changes / rms, (2, 1, 0))  # (pixel, channel, global)

    # What is left of a change in the data once the pixel's own parameters have followed it.
    movable = (model.lower < fit.parameters.T) & (model.upper > fit.parameters.T)
    jacobian = jacobians(model, fit.parameters) * movable[..., None] / rms.T[:, None]
    curvature = jacobian @ jacobian.mT
    diagonal = np.einsum("pii->pi", curvature)
    diagonal += model.precision + 1e-12 * diagonal + ~movable
    following = np.linalg.solve(curvature, jacobian)
    left = np.eye(len(gain)) - jacobian.mT @ following
    # The pixels stop a little short of their maxima, and all on the same side.
    residual = ((calibrated - sky) / rms).T[..., None]
    unfinished = jacobian @ residual - (model.precision * (fit.parameters.T - model.mean) * movable)[..., None]
    residual = (residual - following.mT @ unfinished)[..., 0]
    flat = effects.reshape(pixels.size, -1)
    fisher = np.vstack(
        [
            effects[:, c].T @ (flat * np.repeat(left[:, c] * weight[:, None], len(GLOBALS), axis=1))
            for c in range(len(gain))
        ]
    )
    return fisher, flat * np.repeat(residual * weight[:, None], len(GLOBALS), axis=1)
