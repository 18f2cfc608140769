"""CMB component separation on Zarr cubes and Dask clusters."""

from importlib import import_module
from typing import Any

from cubesep.report import FIGURE_HOMES

# Each part loads on first use, so that `cubesep --help` does not wait for xarray.
_HOMES = {
    "Bandpass": "instrument.bandpass",
    "Catalog": "catalog",
    "Channel": "instrument.channel",
    "Commander": "separators.commander.separator",
    "CommonMask": "stats.common_mask",
    "Comparison": "stats.comparison",
    "Component": "separators.components",
    "Cosmology": "theory.spectra",
    "CubesepError": "errors",
    "FNL": "stats.fnl.analysis",
    "GNILC": "separators.nilc.generalized",
    "HILC": "separators.ilc",
    "ILC": "separators.ilc",
    "LensingB": "stats.lensing.analysis",
    "Mismatch": "stats.mismatch",
    "NILC": "separators.nilc.separator",
    "NPoint": "stats.n_point.analysis",
    "Noise": "instrument.channel",
    "OnePoint": "stats.one_point",
    "Parameters": "stats.parameters.analysis",
    "PowerSpectra": "stats.spectra.analysis",
    "SEVEM": "separators.sevem.separator",
    "SMICA": "separators.smica.separator",
    "Simulation": "sky.simulation",
    "Templates": "stats.templates",
    "TensorRatio": "stats.tensor.analysis",
    "cmb_ensemble_from_arrays": "cube.arrays",
    "cmb_from_arrays": "cube.arrays",
    "downgrade": "cube.resolution",
    "eb_maps": "cube.modes",
    "ensemble_from_arrays": "cube.arrays",
    "export_chains": "formats.chains",
    "export_fits": "formats.export",
    "halves": "cube.splits",
    "open_catalog": "catalog",
    **FIGURE_HOMES,
    "preset": "instrument.presets",
    "refit": "separators.refit",
    "refit_bias": "separators.refit",
    "rerun": "pipeline.rerun",
    "rescale": "stats.mismatch",
    "run": "pipeline.run",
    "sky_from_arrays": "cube.arrays",
    "spectra_from_arrays": "stats.spectra.bands",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'cubesep' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
