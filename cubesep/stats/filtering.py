"""Filling a map's masked areas, and the variance by which its multipoles are then weighted."""

from __future__ import annotations

import numpy as np

from cubesep.errors import InputError
from cubesep.sphere.alm import alm_size, power_spectrum
from cubesep.sphere.bins import bin_centres, bin_edges, binned, interpolated
from cubesep.sphere.healpix import analyse, nside_of, synthesize
from cubesep.sphere.inpaint import Inpainter
from cubesep.sphere.windows import ratio
from cubesep.stats.missing import check_observed

_SWEEPS = 40
_MODES_PER_BIN, _BIN_WIDTH = 100, 0.03
_STOKES = {"T": slice(0, 1), "E": slice(1, 3), "TE": slice(0, 3)}


class Filler:
    """Diffusive inpainting of I for "T", of Q and U for "E", or of all three where either mask cuts, for "TE"."""

    def __init__(self, masks: np.ndarray, fields: str, lmax: int) -> None:
        self.kept = np.logical_and.reduce(masks[["TE".index(field) for field in fields]])
        if not self.kept.any():
            raise InputError("the T and P masks leave no sky in common: keep more of it, or analyse T and E apart")
        self.f_sky, self.lmax, self._rows = float(self.kept.mean()), lmax, _STOKES[fields]
        self._inpainter = Inpainter(self.kept, _SWEEPS)

    def filled(self, maps: np.ndarray) -> np.ndarray:
        maps = maps[self._rows].copy()
        self._inpainter.fill(maps)
        check_observed(maps)
        return maps

    def harmonics(self, maps: np.ndarray) -> np.ndarray:
        """T, E and B (3, lm) of the filled maps; zero for a field that is not read."""
        return self._analysed(self.filled(maps))

    def refilled(self, alm: np.ndarray) -> np.ndarray:
        """The `harmonics` of a sky that has these T and E, and no B."""
        maps = synthesize(np.pad(alm, ((0, 1), (0, 0)))[self._rows], nside_of(self.kept.size))
        self._inpainter.fill(maps)
        return self._analysed(maps)

    def powers(self, signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """C_ℓ (2, field, ell) per unit of sky, of one realization as it is analysed, and of its noise alone."""
        alms = [self.harmonics(signal + noise), self._analysed(np.where(self.kept, noise[self._rows], 0))]
        return power_spectrum(np.array(alms)) / self.f_sky

    def _analysed(self, maps: np.ndarray) -> np.ndarray:
        alm = np.zeros((3, alm_size(self.lmax)), np.complex64)
        alm[self._rows] = analyse(maps, self.lmax)
        return alm


def noise_power(powers: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """The smooth power (field, ell) that maps hold beside their `signal`, from some realizations' `Filler.powers`.

    It is that of the noise, and any significant excess: what the mask's edges leak, or noise that was not given apart.
    """
    lmax, (total, noise) = signal.shape[1] - 1, powers.mean(axis=0)
    edges = bin_edges(lmax, _MODES_PER_BIN, _BIN_WIDTH)
    expected = signal + interpolated(binned(noise, edges), bin_centres(edges), lmax)
    scatter = np.sqrt(2 / (len(powers) * np.diff(edges**2)))
    excess = np.maximum(binned(ratio(total, expected), edges) * (1 - 3 * np.minimum(scatter, 0.3)), 1)
    return expected * interpolated(excess, bin_centres(edges), lmax) - signal
