"""One fit: the best point, a chain, and a check of the expanded spectra against CAMB."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.optimize import least_squares
from scipy.special import chdtrc

from cubesep.stats.parameters.likelihood import Likelihood
from cubesep.theory.expansion import LOWER, STEPS, UPPER, Expansion, camb_spectra, expand, expand_widely, on_nodes

WALKERS = 64
TOLERATED_SIGMAS = 0.2
_BURN_IN, _THINNING = 300, 10
_STRANDED = 12  # in log density below the median: one sample in 10,000 by chance
_MOST_EXPANSIONS = 3
_TAU, _LOG_A = 3, 4
_LOWER, _UPPER = np.append(LOWER, -np.inf), np.append(UPPER, np.inf)  # with the residual's amplitude


class Posterior:
    """Of points (point, [six parameters, residual amplitude]). Without a `residual`, its amplitude has no effect."""

    def __init__(self, likelihood: Likelihood, expansion: Expansion, tau: tuple[float, float], residual: bool) -> None:
        self.expansion, self.tau = expansion, tau
        self.is_free = residual and bool(likelihood.template.any())
        windows = on_nodes(likelihood.windows, expansion.nodes)
        self.likelihood = Likelihood(likelihood.data, windows, likelihood.template * self.is_free)

    def residuals(self, points: np.ndarray) -> np.ndarray:
        """Of the bands and then of the priors, each with unit variance."""
        bands = self.likelihood.residuals(self.expansion.spectra(points[:, :-1]), points[:, -1])
        return np.column_stack(
            [bands, (points[:, _TAU] - self.tau[0]) / self.tau[1], points[:, -1] * (not self.is_free)]
        )

    def log_density(self, points: np.ndarray) -> np.ndarray:
        inside = points.clip(_LOWER, _UPPER)
        return np.where((inside == points).all(axis=1), -0.5 * (self.residuals(inside) ** 2).sum(axis=1), -np.inf)

    def best(self) -> tuple[np.ndarray, np.ndarray]:
        """The peak and the covariance about it. The priors' box bounds the directions that the data leave open."""
        start = np.append(self.expansion.centre, 0)
        found = least_squares(lambda x: self.residuals(x[None])[0], start, bounds=(_LOWER, _UPPER), x_scale="jac")
        return found.x, np.linalg.inv(found.jac.T @ found.jac + np.diag(12 / (_UPPER - _LOWER) ** 2))

    def chain(self, best: np.ndarray, covariance: np.ndarray, samples: int, seed: int) -> tuple[np.ndarray, float]:
        """The samples, and how many independent ones they are worth."""
        import emcee

        rng, sigma = np.random.default_rng(seed), np.sqrt(np.diag(covariance))
        start = best + sigma * rng.multivariate_normal(0 * best, covariance / np.outer(sigma, sigma), WALKERS)
        start = np.where(start == start.clip(_LOWER, _UPPER), start, 2 * start.clip(_LOWER, _UPPER) - start)
        # The short steps keep walkers moving where a wide posterior is curved.
        moves = [(emcee.moves.DEMove(), 0.7), (emcee.moves.DEMove(gamma0=0.2), 0.3)]
        sampler = emcee.EnsembleSampler(WALKERS, best.size, self.log_density, moves=moves, vectorize=True)
        state = emcee.State(start.clip(_LOWER, _UPPER), random_state=np.random.RandomState(seed).get_state())
        for _ in range(3):  # of burn-in, after each of which any stranded walker joins one of the best
            state = sampler.run_mcmc(state, _BURN_IN // 3, store=False)
            order, lost = np.argsort(state.log_prob), np.sum(state.log_prob < np.median(state.log_prob) - _STRANDED)
            for values in (state.coords, state.log_prob):
                values[order[:lost]] = values[order[::-1][:lost]]
        sampler.run_mcmc(state, samples // WALKERS, thin_by=_THINNING)
        chain = sampler.get_chain()
        return chain.reshape(-1, best.size), samples / max(1, emcee.autocorr.integrated_time(chain, tol=0).max())


def fit(
    likelihood: Likelihood, expansion: Expansion, *, tau: tuple[float, float], residual: bool, samples: int, seed: int
) -> dict[str, Any]:
    """The shared `expansion` is made exact at the best fit. If it then fails its check, a new one is made there."""
    lmax = likelihood.windows.shape[-1] - 1
    for remaining in reversed(range(_MOST_EXPANSIONS)):
        near = Posterior(likelihood, expansion, tau, residual).best()[0]
        posterior = Posterior(likelihood, expansion.exact_at(near[:-1]), tau, residual)
        best, covariance = posterior.best()
        chain, independent = posterior.chain(best, covariance, samples, seed)
        error, spread = _expansion_error(likelihood, posterior, chain), chain.std(axis=0)[:-1]
        if error < TOLERATED_SIGMAS or not remaining:
            break
        is_far = np.abs(best[:-1] - expansion.centre) > np.maximum(2 * STEPS, 4 * spread)
        expansion = expand(lmax, tuple(best[:-1])) if is_far.any() else expand_widely(lmax, chain[:, :-1])
    least, free = np.sum(posterior.residuals(best[None]) ** 2), likelihood.data.size - 5 - posterior.is_free
    reported = _with_derived(posterior, chain)
    return {
        "mean": reported.mean(axis=0),
        "sigma": reported.std(axis=0),
        "best_fit": _with_derived(posterior, best[None])[0],
        "chain": reported,
        "minus_log_posterior": -posterior.log_density(chain),
        "chi2": least,
        "pte": chdtrc(free, max(0, least)),
        "effective_samples": independent,
        "expansion_error": error,
        "prior_limited": (np.minimum(chain - _LOWER, _UPPER - chain).min(axis=0)[:-1] < 0.02 * spread).any(),
    }


def _expansion_error(likelihood: Likelihood, posterior: Posterior, chain: np.ndarray) -> float:
    """√Δχ² between CAMB's band powers and the expansion's, as the rms at two typical samples of the chain."""
    points = chain[np.argsort(posterior.log_density(chain))[len(chain) // 2 :][:2], :-1]
    exact = camb_spectra(points, int(posterior.expansion.nodes[-1]))[0][..., : likelihood.windows.shape[-1]]
    apart = likelihood.residuals(exact, 0) - posterior.likelihood.residuals(posterior.expansion.spectra(points), 0)
    return float(np.sqrt((apart**2).sum(axis=1).mean()))


def _with_derived(posterior: Posterior, points: np.ndarray) -> np.ndarray:
    damped = 0.1 * np.exp(points[:, _LOG_A] - 2 * points[:, _TAU])
    hubble = posterior.expansion.hubble(points[:, :-1])
    return np.column_stack([points[:, :-1], points[:, -1] * posterior.is_free, hubble, damped])
