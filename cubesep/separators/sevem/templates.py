"""Which channels SEVEM cleans, and with which templates (C.1, C.2)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, model_validator

from cubesep.errors import InputError
from cubesep.options import Listed, Options
from cubesep.separators.base import check_known

_CLEANED_GHZ = (55, 230)
_SAME_FREQUENCY = 1.06
_CMB_IS_NEGLIGIBLE_GHZ = 500

Names = Annotated[tuple[str, ...], Listed]


class Template(Options):
    """One channel, or the first less the second. It serves the channels in `clean`, or else all."""

    channels: Names = Field(min_length=1, max_length=2)
    fwhm_arcmin: float | None = Field(None, ge=0)
    clean: Names | None = None

    @model_validator(mode="before")
    @classmethod
    def _channels_alone(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Template) else {"channels": value}

    @model_validator(mode="after")
    def _distinct(self) -> Template:
        if len(set(self.channels)) < len(self.channels):
            raise ValueError(f"channel {self.channels[0]} less itself is no template")
        return self

    @property
    def label(self) -> str:
        return "-".join(self.channels)


class FieldOptions(Options):
    """What can differ between temperature and polarization."""

    clean: Names | None = Field(None, min_length=1)
    combine: Names | None = Field(None, min_length=1)
    templates: tuple[Template, ...] | None = Field(None, min_length=1)
    masked_share: float | None = Field(None, ge=0, lt=0.9)
    tilt: float | None = Field(None, ge=0, le=1)


class Scheme(NamedTuple):
    cleaned: list[str]
    combined: list[str]
    templates: list[Template]

    @property
    def channels(self) -> set[str]:
        return {*self.cleaned, *(name for template in self.templates for name in template.channels)}

    def serves(self) -> np.ndarray:
        """(cleaned, template)"""
        return np.array([[name in (t.clean or self.cleaned) for t in self.templates] for name in self.cleaned])

    def signs(self, channels: Sequence[str]) -> np.ndarray:
        """(template, channel)"""
        signs = np.zeros((len(self.templates), len(channels)))
        for row, template in zip(signs, self.templates, strict=True):
            row[[channels.index(name) for name in template.channels]] = (1, -1)[: len(template.channels)]
        return signs


def choose_scheme(freq_ghz: Mapping[str, float], options: FieldOptions, *, polarized: bool) -> Scheme:
    """For channels in order of frequency. With Planck's, the defaults are the paper's templates."""
    field, listed = "p" if polarized else "t", ", ".join(freq_ghz)
    templates = list(options.templates or ())
    named = [name for template in templates for name in (*template.channels, *(template.clean or ()))]
    for name in (*named, *(options.clean or ()), *(options.combine or ())):
        if polarized and name not in freq_ghz:
            raise InputError(f"sevem's p options name channel {name}, but only {listed} have Q and U")
        check_known([name], freq_ghz)
    sets = _by_frequency(freq_ghz, list(freq_ghz))
    chosen = _default_cleaned({name: freq_ghz[name] for name in sets}, polarized=polarized)
    wanted = options.clean or options.combine or [name for first in chosen for name in sets[first]]
    cleaned = [name for name in freq_ghz if name in wanted]
    templates = templates or _for_every_set(freq_ghz, cleaned, polarized=polarized)
    if not cleaned or not templates:
        raise InputError(
            f"too few channels for the templates: sevem needs one to clean and two more{' with Q and U' * polarized}, "
            f"but has {listed}; add channels, or give {field}.clean and {field}.templates"
        )
    if len({template.label for template in templates}) < len(templates):
        raise InputError(f"two of sevem's templates have one name, among {', '.join(t.label for t in templates)}")
    scheme = Scheme(cleaned, list(options.combine or cleaned), templates)
    check_known([*scheme.combined, *(name for t in templates for name in t.clean or ())], dict.fromkeys(cleaned))
    signs, labels = scheme.signs(list(freq_ghz)), [template.label for template in templates]
    for name, serves in zip(cleaned, scheme.serves(), strict=True):
        rows = np.vstack([signs[serves], [channel == name for channel in freq_ghz]])
        if np.linalg.matrix_rank(rows) < len(rows) or not serves.any():
            raise InputError(
                f"too few channels for the templates: {', '.join(itertools.compress(labels, serves)) or 'none'} "
                f"cannot clean {name}, as they must differ from one another and not add up to it; "
                f"change {field}.templates"
            )
    return scheme


def _by_frequency(freq_ghz: Mapping[str, float], names: Sequence[str]) -> dict[str, list[str]]:
    """The detector sets of each frequency, under the name of the first."""
    sets: list[list[str]] = []
    for name in names:
        if not sets or freq_ghz[name] > _SAME_FREQUENCY * freq_ghz[sets[-1][0]]:
            sets.append([])
        sets[-1].append(name)
    return {members[0]: members for members in sets}


def _for_every_set(freq_ghz: Mapping[str, float], cleaned: Sequence[str], *, polarized: bool) -> list[Template]:
    """The default templates between frequencies, once for each detector set that those have."""
    targets = _by_frequency(freq_ghz, cleaned)
    sets = targets | _by_frequency(freq_ghz, [name for name in freq_ghz if name not in cleaned])
    firsts = {name: freq for name, freq in freq_ghz.items() if name in sets}
    return [
        Template(
            channels=tuple(sets[first][index % len(sets[first])] for first in template.channels),
            clean=template.clean and tuple(name for first in template.clean for name in sets[first]),
        )
        for template in _default_templates(firsts, list(targets), polarized=polarized)
        for index in range(max(len(sets[first]) for first in template.channels))
    ]


def _default_cleaned(freq_ghz: Mapping[str, float], *, polarized: bool) -> list[str]:
    nearest = sorted(freq_ghz, key=lambda name: abs(math.log(freq_ghz[name] / (120 if polarized else 143))))
    usable = [name for name in nearest if _CLEANED_GHZ[0] <= freq_ghz[name] <= _CLEANED_GHZ[1]] or nearest[:1]
    return usable[: min(4 if polarized else 3, len(freq_ghz) - 2)]


def _default_templates(freq_ghz: Mapping[str, float], cleaned: Sequence[str], *, polarized: bool) -> list[Template]:
    """Differences of neighbours among the other channels. One that stands alone is paired with a cleaned one."""
    if not cleaned:
        return []
    others = [name for name in freq_ghz if name not in cleaned]
    low = [name for name in others if freq_ghz[name] < freq_ghz[cleaned[-1]]]
    high = [name for name in reversed(others) if name not in low]
    dusty = [name for name in high if freq_ghz[name] > _CMB_IS_NEGLIGIBLE_GHZ and not polarized]
    lone = dusty[: 2 if len(high) == 2 else 1]
    high = high[len(lone) :]
    low += cleaned[: len(low) == 1]
    high += cleaned[-1:] if len(high) == 1 or (high and polarized) else []
    templates = [Template(channels=pair) for pair in (*itertools.pairwise(low), *list(itertools.pairwise(high))[::-1])]
    if polarized and high and len(cleaned) > 2:
        # The CMB channels trace dust too, as long as none is cleaned with itself.
        *rest, second, top = cleaned
        templates.append(Template(channels=(top, second), clean=tuple(rest)))
        templates.append(Template(channels=(top, rest[-1]), clean=(second,)))
    return templates + [Template(channels=(name,)) for name in reversed(lone)]
