"""The methods that a recipe can name."""

from __future__ import annotations

from cubesep.separators.base import Separator
from cubesep.separators.commander.separator import Commander
from cubesep.separators.ilc import HILC, ILC
from cubesep.separators.nilc.generalized import GNILC
from cubesep.separators.nilc.separator import NILC
from cubesep.separators.sevem.separator import SEVEM
from cubesep.separators.smica.separator import SMICA

SEPARATORS: dict[str, type[Separator]] = {one.method: one for one in (Commander, NILC, SEVEM, SMICA, HILC, ILC, GNILC)}
