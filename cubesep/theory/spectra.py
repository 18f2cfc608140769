"""CMB spectra of a ΛCDM cosmology."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from cubesep.errors import InputError
from cubesep.options import Options
from cubesep.sphere.windows import cut_or_padded

LMAX = 6143
camb_lock = threading.RLock()  # CAMB keeps global state


class Spectra(NamedTuple):
    """C_ℓ from ℓ = 0, with temperatures in µK. The tensor modes are in both `lensed` and `unlensed`."""

    lensed: np.ndarray  # TT, EE, BB, TE
    unlensed: np.ndarray  # TT, EE, BB, TE
    potential: np.ndarray  # φφ, φT, φE


class Cosmology(Options):
    """Flat ΛCDM with scale-invariant tensor modes. The default is the Planck 2018 best fit, which is tabulated.

    >>> Cosmology(r=0.1).spectra(100).unlensed.shape
    (4, 101)
    """

    H0: float = Field(67.32, ge=20, le=120)
    ombh2: float = Field(0.022383, ge=0.005, le=0.1)
    omch2: float = Field(0.12011, ge=0.01, le=0.9)
    tau: float = Field(0.0543, ge=0.01, le=0.5)
    As: float = Field(2.1006e-9, ge=1e-10, le=1e-8)
    ns: float = Field(0.96605, ge=0.5, le=1.5)
    mnu: float = Field(0.06, ge=0, le=5)
    r: float = Field(0.0, ge=0, le=10)

    @property
    def without_tensors(self) -> Cosmology:
        return self.model_copy(update={"r": 0.0})

    def spectra(self, lmax: int) -> Spectra:
        """Zero beyond ℓ = 6143. Any change but `r` costs one CAMB run per process."""
        scalar = self.without_tensors
        with camb_lock:
            table = _tabulated() if scalar == Cosmology() else camb_table(scalar)
        lensed, unlensed, tensor, potential = np.split(cut_or_padded(table, lmax), [4, 8, 12])
        return Spectra(lensed + self.r * tensor, unlensed + self.r * tensor, potential)


@cache
def _tabulated() -> np.ndarray:
    with files(__package__).joinpath("fiducial_spectra.npy").open("rb") as file:
        return np.load(file)


@contextmanager
def running_camb() -> Iterator[Any]:
    """The `camb` module, for one thread at a time."""
    import camb

    try:
        with camb_lock:
            yield camb
    except (camb.CAMBError, ValueError) as error:
        raise InputError(f"cosmology: CAMB cannot compute these parameters ({error}); change them") from None


@cache
def camb_table(cosmology: Cosmology) -> np.ndarray:
    """Rows of lensed and unlensed scalar spectra, of tensor spectra for r = 1, and of the potential's."""
    with running_camb() as camb:
        accuracy = {"lmax": LMAX + 1000, "lens_potential_accuracy": 4, "max_l_tensor": 1500, "max_eta_k_tensor": 3000}
        settings = cosmology.model_dump() | {"r": 1, "nt": 0, "WantTensors": True}
        results = camb.get_results(camb.set_params(**settings, **accuracy))
    kinds = ("lensed_scalar", "unlensed_scalar", "tensor", "lens_potential")
    spectra = results.get_cmb_power_spectra(lmax=LMAX, spectra=kinds, CMB_unit="muK", raw_cl=True)
    return np.concatenate([spectra[kind].T for kind in kinds]).astype(np.float32, order="C")


def fiducial_spectra(lmax: int) -> np.ndarray:
    """Lensed TT, EE, BB and TE of the default cosmology."""
    return cut_or_padded(_tabulated()[:4], lmax)
