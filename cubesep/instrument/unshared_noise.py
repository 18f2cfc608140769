"""Noise estimated from the maps alone."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from cubesep.sphere.alm import filtered
from cubesep.sphere.footprint import Extender, core_of, has_data
from cubesep.sphere.gauss_grid import gauss_grid
from cubesep.sphere.healpix import analyse, nside_of
from cubesep.sphere.needlets import mode_count
from cubesep.sphere.resample import pixel_means, wholly_inside
from cubesep.sphere.windows import last_above, ratio

_BANDS = 4
_FAINTEST_BEAM = 0.02
_LARGEST_CHI2 = 5


def unshared_spectra(maps: Sequence[np.ndarray], transfers: Sequence[np.ndarray]) -> list[np.ndarray]:
    """N_ℓ (field, ell) of channels in order of frequency: the power that each shares with no other on the clean sky.

    It is white, or white and then smoothed by a Gaussian, as in maps that were smoothed after observation.
    """
    nsides = [nside_of(one.shape[1]) for one in maps]
    lmax = min(2 * min(nsides), *(last_above(transfer[0], _FAINTEST_BEAM) for transfer in transfers))
    common = np.logical_and.reduce([wholly_inside(has_data(one[:1]), min(nsides)) for one in maps])
    if not common.all():  # each from the same footprint, or their differences would pass for noise
        extenders = {nside: Extender(wholly_inside(common, nside)) for nside in set(nsides)}
        maps = [
            np.concatenate([extenders[nside].extended(np.nan_to_num(part)) for part in (one[:1], one[1:]) if len(part)])
            for one, nside in zip(maps, nsides, strict=True)
        ]
    alms = [analyse(np.nan_to_num(one), lmax) for one in maps]
    brightness = np.max([pixel_means(maps[end][0], 4).argsort().argsort() for end in (0, -1)], axis=0)
    grid = gauss_grid(lmax)
    inside = grid.sample(common if common.all() else core_of(common, 3 * 10800 / lmax))
    brightness = grid.sample(brightness)
    area = (inside & (brightness <= np.median(brightness[inside]))) * grid.cell_area[:, None]
    edges, ell = np.linspace(0.4 * lmax, lmax, _BANDS + 1), np.arange(lmax + 1)
    windows = [np.sin(np.pi * ((ell - low) / (high - low)).clip(0, 1)) for low, high in itertools.pairwise(edges)]

    spectra: list[list[np.ndarray]] = [[] for _ in maps]
    for field in range(max(map(len, maps))):
        members = [c for c, one in enumerate(maps) if field < len(one)]
        gains = [[ratio(window, transfers[c][field, : lmax + 1]) for c in members] for window in windows]
        variances = []
        for band, window in zip(gains, windows, strict=True):
            values = [
                grid.synthesize(filtered(alms[c][field], gain)[None])[0] for c, gain in zip(members, band, strict=True)
            ]
            weighted = (np.array(values) * np.sqrt(area / area.sum())).reshape(len(members), -1)
            variances.append(_unshared_variances(weighted @ weighted.T, mode_count(window) * area.sum() / (4 * np.pi)))
        for row, c in enumerate(members):
            responses = np.array([(2 * ell + 1) / (4 * np.pi) * band[row] ** 2 for band in gains])
            spectra[c].append(_smoothed_white(responses, np.array(variances)[:, row], 3 * nsides[c] - 1))
    return [np.array(spectrum) for spectrum in spectra]


def _unshared_variances(covariance: np.ndarray, modes: float) -> np.ndarray:
    """The diagonal N of the likeliest covariance that is CMB, plus N, plus as few foregrounds as will fit."""
    from scipy.linalg import null_space
    from scipy.optimize import minimize

    count, scale = len(covariance), np.sqrt(np.diag(covariance)) + 1e-30
    ceiling = scale**2 / np.diag(np.linalg.inv(covariance / np.outer(scale, scale) + 1e-13 * np.eye(count)))

    def mismatch(log_share: np.ndarray, rank: int) -> float:
        """χ² per mode, among the count − 1 combinations that hold no CMB."""
        whitening = (ceiling * np.exp(log_share)) ** -0.5
        basis = null_space(whitening[None]) * whitening[:, None]
        values = np.maximum(np.linalg.eigvalsh(basis.T @ covariance @ basis), 1e-12)
        values[count - 1 - rank :] = np.minimum(values[count - 1 - rank :], 1)
        # The weak pull toward the ceiling settles a channel whose noise no other constrains.
        return float((values - np.log(values) - 1).sum() + ((log_share + 0.3) ** 2).sum() / modes)

    for rank in range(count):
        fit = minimize(mismatch, np.full(count, -0.3), (rank,), method="L-BFGS-B", bounds=[(-8, 0)] * count)
        spare = (count - 1 - rank) * (count - rank) // 2 - count  # numbers left over once N is fixed
        if modes * fit.fun < _LARGEST_CHI2 * (max(spare, 0) + count) or spare < count - 1 - rank:
            break
    return ceiling * np.exp(fit.x)


def _smoothed_white(responses: np.ndarray, variances: np.ndarray, lmax: int) -> np.ndarray:
    """The N_ℓ = A exp[−ℓ(ℓ+1)σ²] for which `responses @ N_ℓ` best gives each band's variance."""
    ell, top = np.arange(lmax + 1), responses.shape[1] - 1
    # A fall of less than a fifth by the last band is taken for none.
    shapes = np.exp(-np.r_[0, np.arange(0.2, 12, 0.05)][:, None] * ell * (ell + 1) / top**2)
    logs = np.log(variances / (shapes[:, : top + 1] @ responses.T))
    best = int(np.average((logs - logs.mean(axis=1, keepdims=True)) ** 2, axis=1).argmin())
    return np.exp(logs[best].mean()) * shapes[best] * (ell >= 2)
