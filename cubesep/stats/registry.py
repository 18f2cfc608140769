"""The analyses that a recipe can name."""

from __future__ import annotations

from cubesep.stats.base import Analysis
from cubesep.stats.mismatch import Mismatch
from cubesep.stats.one_point import OnePoint

ANALYSES: dict[str, type[Analysis]] = {analysis.analysis: analysis for analysis in (OnePoint, Mismatch)}
