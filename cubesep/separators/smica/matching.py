"""The spectral-matching fit of Eqs. 18, 19, 24 and 29, for one field or for E and B together.

Given the rest, the best positive P_ℓ has a closed form. Fisher scoring runs over what is left: the span of F, the CMB's
spectra, the noise, and any free entries of a. Rows are (field, channel), flattened.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from cubesep.separators.least_variance import least_variance

GAIN_PRIOR = 0.03
_LOG_PRIOR = 8.0  # e-folds from the first guess: it only stops a power that the data cannot see from drifting
_CORRELATION_PRIOR = 1.0
_LARGEST_STEP = 2.0
_TOLERANCE = 0.01  # in −ln L


@dataclass(frozen=True)
class Data:
    """Sample covariances (bin, row, row), and the modes in each."""

    covariance: np.ndarray
    modes: np.ndarray
    fields: int

    @property
    def channels(self) -> int:
        return self.covariance.shape[-1] // self.fields

    @cached_property
    def root(self) -> np.ndarray:
        return np.linalg.cholesky(self.covariance)

    @cached_property
    def first_guess(self) -> np.ndarray:
        """Local parameters (bin, parameter): the log of the noise of each row, then the CMB's."""
        precision, cmb = np.linalg.inv(self.covariance), cmb_columns(np.ones(self.channels), self.fields)
        unshared = 1 / np.diagonal(precision, axis1=1, axis2=2)
        least = 1 / np.diagonal(cmb.T @ precision @ cmb, axis1=1, axis2=2)
        return np.hstack([np.log(unshared / 2), np.log(least), np.zeros((len(least), self.fields - 1))])

    @cached_property
    def prior_width(self) -> np.ndarray:
        return np.array([_LOG_PRIOR] * (self.channels + 1) * self.fields + [_CORRELATION_PRIOR] * (self.fields - 1))

    def part(self, bins: np.ndarray, channels: np.ndarray | None = None) -> Data:
        rows = (
            np.arange(self.covariance.shape[-1]) if channels is None else np.flatnonzero(np.tile(channels, self.fields))
        )
        return Data(self.covariance[bins][:, rows[:, None], rows], self.modes[bins], self.fields)


def cmb_columns(gain: np.ndarray, fields: int) -> np.ndarray:
    """A of Eq. 21."""
    return np.kron(np.eye(fields), gain[:, None])


@dataclass(frozen=True)
class Model:
    """One point of the fit, with everything that follows from it."""

    data: Data
    gain: np.ndarray  # a: (channel)
    mixing: np.ndarray  # F: (field, channel, rank)
    local: np.ndarray  # as Data.first_guess
    free_mixing: bool = True
    free_gains: tuple[int, ...] = ()
    converged: bool = False
    iterations: int = 0

    @property
    def rank(self) -> int:
        return self.mixing.shape[-1]

    @cached_property
    def noise(self) -> np.ndarray:
        return np.exp(self.local[:, : self.data.covariance.shape[-1]])

    @cached_property
    def cmb(self) -> np.ndarray:
        """C_ℓ (bin, field, field)."""
        rows, fields = self.noise.shape[1], self.data.fields
        rms = np.exp(self.local[:, rows : rows + fields] / 2)
        correlation = np.where(np.eye(fields), 1, np.tanh(self.local[:, -1, None, None]))
        return rms[:, :, None] * correlation * rms[:, None, :]

    @cached_property
    def _diagonalized(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """T with TᵀRT = 1 and its first columns along F; the foregrounds' share of those; and TᵀR̂T."""
        cmb, mixing = cmb_columns(self.gain, self.data.fields), block_diag(*self.mixing)
        rank, rest = mixing.shape[1], cmb @ self.cmb @ cmb.T + self.noise[:, None] * np.eye(len(cmb))
        whitening = np.linalg.inv(np.linalg.cholesky(rest))
        basis = whitening.mT @ np.linalg.qr(whitening @ mixing, mode="complete").Q
        turn, amplitude, _ = np.linalg.svd(basis[..., :rank].mT @ self.data.root, full_matrices=False)
        amplitude = np.maximum(amplitude, 1)
        basis[..., :rank] = basis[..., :rank] @ turn / amplitude[:, None]
        seen = basis.mT @ self.data.root
        return basis, 1 - amplitude**-2, seen @ seen.mT

    @cached_property
    def _to_templates(self) -> np.ndarray:
        basis, share, _ = self._diagonalized
        return np.linalg.inv(basis[..., : share.shape[1]].mT @ block_diag(*self.mixing))

    @property
    def foreground(self) -> np.ndarray:
        """P_ℓ (bin, template, template)."""
        return self._to_templates * self._diagonalized[1][:, None] @ self._to_templates.mT

    @cached_property
    def mismatch(self) -> np.ndarray:
        """Twice the criterion's excess over a perfect match, per bin: a χ² where the model holds."""
        sample = self._diagonalized[2]
        return self.data.modes * (np.trace(sample, axis1=1, axis2=2) - np.linalg.slogdet(sample)[1] - sample.shape[1])

    @cached_property
    def cost(self) -> np.ndarray:
        """−ln of the posterior, per bin."""
        prior = (((self.local - self.data.first_guess) / self.data.prior_width) ** 2).sum(axis=1)
        gains = (((self.gain[list(self.free_gains)] - 1) / GAIN_PRIOR) ** 2).sum() / len(prior)
        return (self.mismatch + prior + gains) / 2

    @property
    def covariance(self) -> np.ndarray:
        """R (bin, row, row)."""
        root = np.linalg.inv(self._diagonalized[0])
        return root.mT @ root

    @cached_property
    def weights(self) -> np.ndarray:
        """Eqs. 16 and 21, as (bin, row, field)."""
        return least_variance(self.covariance, cmb_columns(self.gain, self.data.fields), self.data.fields)

    @cached_property
    def _left_by_p(self) -> np.ndarray:
        """The entries (bin, row, row) of TᵀR̂T that P_ℓ cannot match."""
        share, rows = self._diagonalized[1], self.noise.shape[1]
        along, active = np.arange(rows) < share.shape[1], np.pad(share > 0, [(0, 0), (0, rows - share.shape[1])])
        return ~(along & along[:, None] & (active[:, None, :] | active[:, :, None]))

    @cached_property
    def _derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """Tᵀ ∂R T (bin, parameter, row, row), for the local parameters and for those that all bins share."""
        basis, share, _ = self._diagonalized
        bins, rows, fields, channels = *self.noise.shape, self.data.fields, self.data.channels
        cmb = cmb_columns(self.gain, fields).T @ basis
        weighted = self.cmb @ cmb
        local = [_outer(basis, basis / 2 * self.noise[..., None]), _outer(cmb, weighted / 2)]
        if fields == 2:
            slope = np.sqrt(self.cmb[:, 0, 0] * self.cmb[:, 1, 1]) / np.cosh(self.local[:, -1]) ** 2
            local.append(_outer(cmb[:, :1], cmb[:, 1:] * slope[:, None, None]))
        by_field = basis.reshape(bins, fields, channels, rows)
        shared = [_outer(by_field[:, :, list(self.free_gains)], weighted[:, :, None]).sum(axis=1)]
        if self.free_mixing:
            templates = np.pad(self._to_templates * share[:, None], [(0, 0), (0, 0), (0, rows - share.shape[1])])
            across = self._across.mT @ by_field
            terms = _outer(across[:, :, :, None], templates.reshape(bins, fields, 1, -1, rows))
            shared.append(terms.reshape(bins, -1, rows, rows))
        kept = self._left_by_p[:, None]
        return np.concatenate(local, axis=1) * kept, np.concatenate(shared, axis=1) * kept

    @cached_property
    def _across(self) -> np.ndarray:
        """The directions (field, channel, ...) in which F's span can move."""
        return np.linalg.qr(self.mixing, mode="complete").Q[..., self.rank :]

    @cached_property
    def _scoring(self) -> tuple[np.ndarray, ...]:
        """The Fisher matrix as blocks local (bin), cross (bin) and shared, and the two parts of −∂cost."""
        sample, half = self._diagonalized[2], self.data.modes[:, None, None] / 2
        residual = (sample - np.eye(sample.shape[1])).reshape(len(sample), -1, 1)
        local, shared = (part.reshape(*part.shape[:2], residual.shape[1]) for part in self._derivatives)
        prior, gains = self.data.prior_width**-2, len(self.free_gains)
        gain_prior = np.pad(np.full(gains, GAIN_PRIOR**-2), (0, shared.shape[1] - gains))
        shared_pull = (half * shared @ residual).sum(axis=0)[:, 0]
        shared_pull[:gains] -= (self.gain[list(self.free_gains)] - 1) / GAIN_PRIOR**2
        return (
            half * local @ local.mT + np.diag(prior),
            half * local @ shared.mT,
            (half * shared @ shared.mT).sum(axis=0) + np.diag(gain_prior),
            (half * local @ residual)[..., 0] - prior * (self.local - self.data.first_guess),
            shared_pull,
        )

    def stepped(self, damping: np.ndarray) -> Model:
        """One Levenberg-Marquardt step, with the bins eliminated first."""
        local, cross, shared, local_pull, shared_pull = self._scoring
        # A power that wants to vanish has the curvature of its exponential too, which the Fisher matrix lacks.
        extra = np.maximum(-local_pull, 0) + damping[:, None] * (1 + self.data.modes[:, None] / 100)
        solved = np.linalg.solve(local + extra[:, None] * np.eye(local.shape[1]), np.dstack([local_pull, cross]))
        reduced = shared - (cross.mT @ solved[..., 1:]).sum(axis=0)
        reduced += np.diag(damping[0] * np.diag(reduced) / 100)
        move = _inverse(reduced) @ (shared_pull - (cross.mT @ solved[..., :1]).sum(axis=0)[:, 0])
        step = solved[..., 0] - solved[..., 1:] @ move
        step /= np.maximum(1, np.abs(step).max(axis=1, keepdims=True) / _LARGEST_STEP)
        gain, mixing, gains = self.gain.copy(), self.mixing, len(self.free_gains)
        gain[list(self.free_gains)] += move[:gains]
        if self.free_mixing:
            mixing = np.linalg.qr(mixing + self._across @ move[gains:].reshape(len(mixing), -1, self.rank)).Q
        return replace(self, gain=gain, mixing=mixing, local=self.local + step)

    @cached_property
    def _posterior(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The local covariances at fixed shared parameters, how the local ones follow those, and their covariance."""
        local, cross, shared = self._scoring[:3]
        inverse = np.linalg.inv(local)
        return inverse, inverse @ cross, _inverse(shared - (cross.mT @ inverse @ cross).sum(axis=0))

    @property
    def shared_covariance(self) -> np.ndarray:
        """Of the free gains, then of F's moves."""
        return self._posterior[2]

    @property
    def mixing_error(self) -> np.ndarray:
        """Of F's entries across its span, with F's columns as they are."""
        fields, across, gains = len(self.mixing), self._across, len(self.free_gains)
        covariance = self.shared_covariance[gains:, gains:].reshape((fields, across.shape[2], self.rank) * 2)
        return np.sqrt(np.einsum("fci,fikfjk,fcj->fck", across, covariance, across))

    @property
    def local_error(self) -> np.ndarray:
        inverse, following, shared = self._posterior
        return np.sqrt(np.diagonal(inverse + following @ shared @ following.mT, axis1=1, axis2=2))

    @property
    def degrees_of_freedom(self) -> np.ndarray:
        """What `mismatch` is expected to be."""
        unmatched = (self._left_by_p.sum(axis=(1, 2)) + np.trace(self._left_by_p, axis1=1, axis2=2)) / 2
        fitted = 1 - np.diagonal(self._posterior[0], axis1=1, axis2=2) / self.data.prior_width**2
        return np.maximum(unmatched - fitted.sum(axis=1) - len(self.shared_covariance) / len(unmatched), 0)

    @property
    def error_terms(self) -> np.ndarray:
        """The CMB's error power (term, bin): what the model leaves, and what the scatter of its parameters adds."""
        cmb = self._diagonalized[0].mT @ cmb_columns(self.gain, self.data.fields)
        variance = np.linalg.inv(cmb.mT @ cmb)
        weights = cmb @ variance
        no_cmb = np.eye(cmb.shape[1]) - weights @ cmb.mT
        left = np.trace(variance - self.cmb, axis1=1, axis2=2)

        inverse, following, shared_covariance = self._posterior
        local, shared = (
            (no_cmb[:, None] @ part @ weights[:, None]).reshape(*part.shape[:2], weights[0].size)
            for part in self._derivatives
        )
        shared = shared - following.mT @ local
        chance = (local * (inverse @ local)).sum(axis=(1, 2)) + (shared * (shared_covariance @ shared)).sum(axis=(1, 2))
        chance += np.einsum("bii,bij,bjf->b", no_cmb, ~self._left_by_p, weights**2) / self.data.modes
        return np.array([left, chance])


def _outer(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """uvᵀ + vuᵀ along the last axis."""
    product = first[..., :, None] * second[..., None, :]
    return product + product.mT


def _inverse(fisher: np.ndarray) -> np.ndarray:
    """Parameters that nothing constrains, as of a template with no power, stay where they are."""
    scale = 1 / np.sqrt(np.maximum(np.diag(fisher), 0) + 1)
    return scale * np.linalg.inv(fisher * scale * scale[:, None] + np.diag(1e-12 + 1e-3 * scale**2)) * scale[:, None]


def fit(model: Model, iterations: int) -> Model:
    """Minimize the criterion from `model`. With nothing shared, each bin takes or leaves its own step."""
    damping, together = np.ones(len(model.local)), model.free_mixing or bool(model.free_gains)
    settled = np.zeros(len(damping), int)
    for iteration in range(1, iterations + 1):
        trial = model.stepped(damping)
        gained, size = model.cost - trial.cost, model.cost
        if together:
            gained, size = np.full_like(gained, gained.sum()), size.sum()
        better = gained > 0
        if better.all():
            model = trial
        elif better.any():
            model = replace(model, local=np.where(better[:, None], trial.local, model.local))
        settled = np.where(np.abs(gained) < _TOLERANCE + 1e-4 * size, settled + 1, 0)
        if settled.min() >= 3:
            return replace(model, converged=True, iterations=iteration)
        damping = np.clip(damping * np.where(better, 0.2, 8), 1e-6, 1e12)
    return replace(model, converged=False, iterations=iterations)


def with_one_more_template(model: Model) -> Model:
    """A start for the next rank: F spans the directions in which the data most exceed the CMB and the noise."""
    data, columns = model.data, []
    for field in range(data.fields):
        rows = slice(field * data.channels, (field + 1) * data.channels)
        noise = np.exp(data.first_guess[:, rows])
        scale = np.sqrt(np.exp(np.log(noise).mean(axis=0)))
        precision_cmb = np.linalg.solve(data.covariance[:, rows, rows], model.gain[:, None])[..., 0]
        rest = (
            data.covariance[:, rows, rows]
            - np.outer(model.gain, model.gain) / (precision_cmb @ model.gain)[:, None, None]
        )
        rest = rest / scale / scale[:, None] / (noise / scale**2).mean(axis=1)[:, None, None]
        vectors = np.linalg.eigh(np.tensordot(data.modes, rest, 1)).eigenvectors[:, ::-1]
        columns.append(np.linalg.qr(scale[:, None] * vectors[:, : model.rank + 1]).Q)
    return replace(model, mixing=np.array(columns), local=data.first_guess)
