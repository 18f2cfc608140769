"""The methods that a recipe can name."""

from __future__ import annotations

from cubesep.separators.base import Separator
from cubesep.separators.nilc.separator import NILC

SEPARATORS: dict[str, type[Separator]] = {separator.method: separator for separator in (NILC,)}
