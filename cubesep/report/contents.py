"""What the report shows of a run's products, and in what order."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from cubesep.report import exhibits, spectra, statistics, tables
from cubesep.report.exhibits import FIDUCIAL, Exhibit, Group, Item, figure_and_table, of_any
from cubesep.theory.spectra import Cosmology

# Inputs and working data, which the page only lists. So are lower resolutions of what it shows.
_UNDRAWN = ("sky_component", "variance", "unlensed", "template", "correlated", "samples", "sources")
_LOWER_RESOLUTION = r"_n[0-9]+$"
_OTHER = "Other products"
_SECTIONS: dict[str, dict[str, Callable[[Group], Iterator[Exhibit]]]] = {
    "CMB maps": {
        "cmb": exhibits.of_cmb,
        "cmb_pol": partial(of_any, words="Polarization at its own resolution"),
        "eb": partial(of_any, words="E and B"),
        "halves": exhibits.of_halves,
    },
    "Masks": {"common_mask": exhibits.of_common_mask, "mask": exhibits.of_given_masks},
    "Comparison": {"comparison": exhibits.of_comparison},
    "Power spectra": {"spectra": exhibits.of_spectra},
    "Parameters": {"parameters": exhibits.of_parameters},
    "Templates": {
        "templates": figure_and_table(
            statistics.plot_templates,
            "Correlations with foreground templates, with the 1σ scatter of {among}.",
            tables.templates,
            "The correlations, and the part of each that a channel's noise makes (Table 2).",
        )
    },
    "Mismatch": {
        "mismatch": figure_and_table(
            statistics.plot_mismatch,
            "The noise of the data against that of the ensembles, with 1σ errors.",
            tables.mismatch,
            "The factors on the ensembles' amplitudes that would match the data.",
        )
    },
    "One-point statistics": {"one_point": exhibits.of_one_point},
    "N-point functions": {
        "n_point": figure_and_table(
            statistics.plot_n_point,
            "Each function less the mean of its ensemble (Figs. 18, 32 and 33).",
            tables.n_point,
            "The probability to exceed each function's χ², among {among} (Tables 4 and 11).",
        )
    },
    "Non-Gaussianity": {
        "fnl": figure_and_table(
            statistics.plot_fnl,
            "f_NL from each set of fields, with the 1σ scatter of {among}.",
            tables.fnl,
            "The KSW estimates (Table 5).",
        )
    },
    "Lensing": {
        "lensing_b": figure_and_table(
            spectra.plot_lensing_b,
            "The cross-spectrum of the observed B modes with the lensing template (Fig. 19).",
            tables.lensing_b,
            "The amplitude of the lensing B modes, where the model's is 1.",
        ),
        "potential": partial(of_any, words="The lensing potential, unfiltered"),
        "b_template": partial(of_any, words="The template of the lensing B modes"),
    },
    "Tensor modes": {"r": partial(of_any, words="The tensor-to-scalar ratio")},
    _OTHER: {},
    "Methods": {
        "solution": exhibits.of_solution,
        "bias": exhibits.of_bias,
        "coefficients": exhibits.of_coefficients,
        "globals": exhibits.of_globals,
        "level": exhibits.of_level,
        "cleaned": partial(of_any, words="the cleaned channels"),
        "foreground": partial(of_any, words="the foregrounds in each channel"),
        "component": exhibits.of_components,
    },
    "Inputs": {"sky": exhibits.of_sky, FIDUCIAL: exhibits.of_sky},
}


def sections(items: Sequence[Item], cosmology: Cosmology) -> dict[str, Iterator[Exhibit]]:
    """The exhibits under each heading, if any. A product is opened only when its turn comes."""
    groups: dict[tuple[bool, str], Group] = {}
    for item in items:
        if item.kind not in _UNDRAWN and not re.search(_LOWER_RESOLUTION, item.kind):
            is_fiducial = item.kind == FIDUCIAL or item.name.endswith(f"_{FIDUCIAL}")
            groups.setdefault((is_fiducial, item.kind), Group(item.kind, cosmology)).items.append(item)
    known = {kind for kinds in _SECTIONS.values() for kind in kinds}
    headings = _SECTIONS | {_OTHER: {kind: of_any for _, kind in groups if kind not in known}}
    return {
        heading + " of the fiducial simulation" * is_fiducial: itertools.chain(
            *(of_kind(groups[is_fiducial, kind]) for kind, of_kind in kinds.items() if (is_fiducial, kind) in groups)
        )
        for is_fiducial in (False, True)
        for heading, kinds in headings.items()
    }
