"""The analyses that a recipe can name."""

from __future__ import annotations

from cubesep.stats.base import Analysis
from cubesep.stats.common_mask import CommonMask
from cubesep.stats.comparison import Comparison
from cubesep.stats.fnl.analysis import FNL
from cubesep.stats.lensing.analysis import LensingB
from cubesep.stats.mismatch import Mismatch
from cubesep.stats.n_point.analysis import NPoint
from cubesep.stats.one_point import OnePoint
from cubesep.stats.parameters.analysis import Parameters
from cubesep.stats.spectra.analysis import PowerSpectra
from cubesep.stats.templates import Templates
from cubesep.stats.tensor.analysis import TensorRatio

ANALYSES: dict[str, type[Analysis]] = {
    analysis.analysis: analysis
    for analysis in (
        OnePoint,
        NPoint,
        Templates,
        PowerSpectra,
        Parameters,
        Mismatch,
        CommonMask,
        Comparison,
        FNL,
        LensingB,
        TensorRatio,
    )
}
