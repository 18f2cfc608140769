"""Write cubesep/theory/fiducial_spectra.npy with CAMB (`pip install camb`)."""

from pathlib import Path

import camb
import numpy as np

LMAX = 6143

# Planck 2018 TT,TE,EE+lowE+lensing best fit (Planck 2018 results VI, Table 1).
parameters = camb.set_params(
    H0=67.32, ombh2=0.022383, omch2=0.12011, tau=0.0543, As=np.exp(3.0448) * 1e-10, ns=0.96605, mnu=0.06,
    lmax=LMAX + 1000, lens_potential_accuracy=4,
)  # fmt: skip
spectra = camb.get_results(parameters).get_lensed_scalar_cls(LMAX, CMB_unit="muK", raw_cl=True)
np.save(Path(__file__).parents[1] / "cubesep/theory/fiducial_spectra.npy", spectra.T.astype(np.float32, order="C"))
