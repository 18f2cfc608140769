"""Tabulate the default cosmology's spectra with CAMB."""

from pathlib import Path

import numpy as np

from cubesep.theory.spectra import Cosmology, camb_table

np.save(Path(__file__).parents[1] / "cubesep/theory/fiducial_spectra.npy", camb_table(Cosmology()))
