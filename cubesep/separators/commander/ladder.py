"""The levels of resolution of A.3, and the windows that join them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import numpy as np
import xarray as xr
from pydantic import Field

from cubesep.cube.schema import ROWS
from cubesep.errors import InputError
from cubesep.options import HighPass, Listed, Nside, Options
from cubesep.separators.base import check_known
from cubesep.separators.resolution import Resolution, channel_reach, cmb_channels
from cubesep.sphere.healpix import pixel_arcmin
from cubesep.sphere.windows import cosine_rise, gaussian_transfer, sigma_radians

_ALIKE = 1.1  # a channel this much wider than a level is sharpened to it
_LEAST_STEP, _LARGEST_STEP = 1.4, 5.0
_WIDEST_ARCMIN = 300  # a wider beam spreads the plane, which no model fits, over much of the sky
_PIXELS_PER_BEAM = 2.1
_RAMP_END_TIMES_FWHM = 12_000  # as from ℓ = 200 to 300 at 40′


class LevelOptions(Options):
    """`ramp` is where the next level takes over. With [0, 1], this one only serves the global parameters."""

    fwhm_arcmin: float = Field(gt=0)
    channels: Annotated[tuple[str, ...], Listed] | None = None
    components: Annotated[tuple[str, ...], Listed] | None = None
    nside: Nside | None = None
    ramp: HighPass | None = None
    chi2_threshold: float | None = Field(None, gt=0)


class Level(NamedTuple):
    name: str  # t1, t2, ... and p1, ..., from the widest
    options: LevelOptions  # with the channels and Nside settled
    transfer: np.ndarray  # (ell), to the level's own band limit
    window: np.ndarray  # (ell): its share of the hybrid

    @property
    def group(self) -> int:
        return "tp".index(self.name[0])

    @property
    def rows(self) -> slice:
        return ROWS[self.group]

    @property
    def is_first(self) -> bool:
        return self.name[1:] == "1"

    @property
    def channels(self) -> tuple[str, ...]:
        return self.options.channels or ()

    @property
    def nside(self) -> int:
        return self.options.nside or 0

    @property
    def lmax(self) -> int:
        return self.transfer.size - 1

    def fill_tolerance(self, first: float) -> float:
        """The fill's slowest modes are its largest, which only the first level passes on."""
        return first if self.is_first else 10 * first


def ladder(
    cubes: Mapping[str, xr.Dataset], group: int, resolution: Resolution, given: Sequence[LevelOptions] | None
) -> list[Level]:
    """The levels of T (group 0) or P (1): as given, or else from the beams."""
    cubes = {name: cube for name, cube in cubes.items() if cube.sizes["field"] > group}
    reach = dict(zip(cubes, channel_reach(cubes, group).tolist(), strict=True))
    widths = {n: max(c.attrs["fwhm_arcmin"], 2 * pixel_arcmin(c.attrs["nside"])) for n, c in cubes.items()}
    sharp = sorted(widths[name] for name in cmb_channels(cubes, group))
    wanted = sorted(given or _from_beams(widths, sharp, reach, resolution), key=lambda level: -level.fwhm_arcmin)
    levels, left = [], np.ones(resolution.lmax + 1)
    for index, options in enumerate(wanted):
        name, fwhm, last = f"{'tp'[group]}{index + 1}", options.fwhm_arcmin, index == len(wanted) - 1
        check_known(options.channels or (), cubes)
        names = [n for n in cubes if (n in options.channels if options.channels else widths[n] <= _ALIKE * fwhm)]
        names = [n for n in names if options.channels or not last or reach[n] >= resolution.lmax]
        if len({cubes[n].attrs["freq_ghz"] for n in names}) < 2:
            raise InputError(
                f"too few channels: commander's {fwhm:g}′ level has {', '.join(names) or 'none'}; widen it"
            )
        nside, lmax, usable = (
            options.nside or _nside(resolution.lmax / 2.5),
            resolution.lmax,
            min(reach[n] for n in names),
        )
        if not last:
            nside = options.nside or min(nside, _nside(_PIXELS_PER_BEAM * pixel_arcmin(1) / fwhm))
            lmax = min(lmax, usable, 2 * nside, int(2.8 / sigma_radians(fwhm)) + 2)
        transfer = gaussian_transfer(fwhm, nside, lmax)[group]
        end = max(3, min(_RAMP_END_TIMES_FWHM / fwhm, 0.75 * lmax))
        ramp = options.ramp or (2 * end / 3, end)
        if min(usable, 3 * nside - 1) < lmax or (not last and ramp[1] > lmax) or transfer[-1] < 1e-6:
            raise InputError(
                f"commander's {fwhm:g}′ level of {', '.join(names)} at Nside {nside} cannot reach "
                f"ℓ = {lmax if last else ramp[1]}: add a sharper level, or lower lmax or its ramp"
            )
        if not last:  # a sharp end would ring
            transfer *= 1 - cosine_rise(max(0.65 * lmax, 0.9 * ramp[1]), lmax + 1, lmax)
        passed = 0 * left if last else left * cosine_rise(ramp[0], ramp[1], resolution.lmax)
        settled = options.model_copy(update={"channels": tuple(names), "nside": nside})
        levels.append(Level(name, settled, transfer, (left - passed)[: lmax + 1] * (np.arange(lmax + 1) >= 2)))
        left = passed
    return levels


def _nside(least: float) -> int:
    return 1 << max(1, math.ceil(math.log2(least)))


def _from_beams(
    widths: Mapping[str, float], sharp: Sequence[float], reach: Mapping[str, int], resolution: Resolution
) -> list[LevelOptions]:
    """The output's beam or the sharpest that three channels allow; the next CMB channel's; then steps to the widest."""
    reaching = sorted(width for name, width in widths.items() if reach[name] >= resolution.lmax)
    steps = [max(resolution.fwhm_arcmin, sharp[0], reaching[min(2, len(reaching) - 1)] / _ALIKE)]
    following = next((width for width in sharp if width > _ALIKE * steps[0]), 0)
    if following >= _LEAST_STEP * steps[0]:
        steps.append(following)
    widest = max(_WIDEST_ARCMIN, 2.5 * steps[0])
    while wider := [width for width in widths.values() if _ALIKE * steps[-1] < width <= widest]:
        steps.append(max((width for width in wider if width <= _LARGEST_STEP * steps[-1]), default=min(wider)))
    return [LevelOptions(fwhm_arcmin=width) for width in steps]
