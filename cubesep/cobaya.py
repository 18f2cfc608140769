"""Stored band powers as a Cobaya likelihood: `likelihood: {cubesep.cobaya.BandPowers: {store: ..., product: ...}}`."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from cobaya.likelihood import Likelihood

from cubesep.catalog import open_catalog
from cubesep.errors import InputError
from cubesep.stats.parameters.likelihood import THEORY, chosen_bands, likelihood_parts, whitened


class BandPowers(Likelihood):
    """The likelihood of `Parameters`, for one spectrum.

    `product` and `template` are names in `store`; or Datasets, if Cobaya is given an instance: `BandPowers({...})`.
    """

    store: Any = None
    product: Any = None
    template: Any = None
    spectrum: str = "TT"
    lmin: int = 50
    lmax: int | None = None
    params: ClassVar[dict[str, Any]] = {"residual": None}

    def initialize(self) -> None:
        if self.product is None or (isinstance(self.product, str) and self.store is None):
            raise InputError("BandPowers needs a `store` and a `product`, such as spectra_nilc")
        spectra, template = (
            open_catalog(self.store)[one].read() if isinstance(one, str) else one
            for one in (self.product, self.product if self.template is None else self.template)
        )
        bands = chosen_bands(spectra, self.spectrum, self.lmin, self.lmax)
        self._bands = whitened(*(one.values for one in likelihood_parts(spectra, self.spectrum, bands, template)))
        self._size = spectra.sizes["multipole"]

    def get_requirements(self) -> dict[str, Any]:
        return {"Cl": {name.lower(): self._size - 1 for name in THEORY}}

    def logp(self, **values: float) -> float:
        theory = self.provider.get_Cl(ell_factor=True, units="FIRASmuK2")
        spectra = np.array([theory[name.lower()][: self._size] for name in THEORY])
        return -0.5 * float(np.sum(self._bands.residuals(spectra, values["residual"]) ** 2))
