"""Figures and tables of products, and the page that holds a run's. See docs/report.md.

Each `plot_` call returns a matplotlib Figure, and leaves pyplot alone.
"""

_FIGURES = {
    "maps": ("channels", "differences", "level", "maps", "masks", "product"),
    "solutions": ("bands", "weights"),
    "spectra": ("half_spectra", "lensing_b", "parameters", "residuals", "spectra"),
    "statistics": ("bias", "fnl", "mismatch", "n_point", "one_point", "one_point_components", "templates"),
}
FIGURE_HOMES = {f"plot_{name}": f"report.{module}" for module, names in _FIGURES.items() for name in names}
