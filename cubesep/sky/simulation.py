"""Lazy cubes of a simulated sky, of each of its components, and of CMB and noise ensembles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from pydantic import AfterValidator, Field, model_validator

from cubesep.cube.lazy import as_lazy, batch_size, batches, from_blocks, observed_maps, task, whole_block
from cubesep.cube.schema import (
    FIELDS,
    SPLITS,
    as_tree,
    channels_of,
    common_frame,
    labels,
    map_cube,
    split_maps,
    with_observed,
)
from cubesep.errors import InputError, unknown_name
from cubesep.instrument.channel import Channel, Noise
from cubesep.instrument.presets import as_channels
from cubesep.options import Listed, Nside, Options
from cubesep.sky import observer as observers
from cubesep.sky.cmb import draw_gaussian, draw_lensed, draw_unlensed
from cubesep.sky.emitters import SkyModel, observe
from cubesep.sky.foregrounds import EXTRAGALACTIC, FOREGROUNDS, draw_galactic
from cubesep.sky.galactic import CONTINUA, Galaxy
from cubesep.sky.noise import NoiseModel
from cubesep.sky.observer import Observer
from cubesep.sky.pysm import check_model, pysm_model
from cubesep.sky.random import stream
from cubesep.sphere.alm import alm_size, filtered
from cubesep.sphere.healpix import npix_of, synthesize
from cubesep.theory.spectra import LMAX, Cosmology

Channels = str | Iterable[Channel] | Mapping[str, Channel] | xr.DataTree
ENSEMBLES = ("cmb", "noise")
_FIDUCIAL = "sky"  # the fiducial sky's place among the realizations' numbers


def _foreground(name: str) -> str:
    if name not in FOREGROUNDS:
        raise unknown_name("foreground", name, FOREGROUNDS)
    return name


class Simulation(Options):
    """The CMB, foregrounds and noise, as an instrument sees them. See docs/simulator.md.

    `channels` is always a preset's name, `Channel` objects, or a real sky to match.

    >>> Simulation(nside=8, realizations=5).monte_carlo("noise", "wmap9")["W"]["maps"].shape
    (5, 3, 3, 768)
    """

    version: ClassVar[int] = 1

    nside: Nside | None = None
    realizations: int = Field(0, ge=0, le=1_000_000)
    seed: int = 0
    splits: Annotated[tuple[Literal["hm", "hr", "yr"], ...], Listed] = ("hm",)
    polarization: bool = True
    beam_scale: float = Field(1.0, gt=0)
    cmb: Literal["gaussian", "lensed"] = "gaussian"
    cosmology: Cosmology = Cosmology()
    fnl: float = Field(0.0, ge=-1e4, le=1e4)
    ensemble_fnl: float = Field(0.0, ge=-1e4, le=1e4)
    foregrounds: Annotated[tuple[Annotated[str, AfterValidator(_foreground)], ...], Listed] | None = None
    pysm: Annotated[tuple[Annotated[str, AfterValidator(check_model)], ...], Listed] = ()
    dust: Literal["two_greybodies", "one_greybody"] = "two_greybodies"
    index_scatter: float = Field(0.05, ge=0, le=0.5)
    gains: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    gain_scatter: float = Field(0.0, ge=0, le=0.2)

    @model_validator(mode="after")
    def _each_once(self) -> Simulation:
        if len(set(self.component_names)) < len(self.component_names):
            raise ValueError("a foreground or PySM model is listed twice: keep one")
        return self

    @property
    def component_names(self) -> list[str]:
        """What the fiducial sky is the sum of. PySM models replace the built-in foregrounds unless both are listed."""
        foregrounds = self.foregrounds if self.foregrounds is not None else () if self.pysm else FOREGROUNDS
        return ["cmb", *foregrounds, *(f"pysm_{name}" for name in self.pysm), "noise"]

    def gain(self, channel: str) -> float:
        """The factor on the fiducial sky's signal in a channel. Ensembles have none."""
        return self.gains.get(channel, 1 + self.gain_scatter * stream(self.seed, "gain", channel).standard_normal())

    def observing(self, channels: str | Iterable[Channel] | Mapping[str, Channel]) -> list[Channel]:
        """The channels as they are simulated, each with its Nside, beam and Stokes parameters settled."""
        settled = []
        for channel in as_channels(channels).values():
            if not (nside := self.nside or channel.nside):
                raise InputError(f"channel {channel.name} has no resolution to simulate: give simulate.nside")
            channel = channel.widened(self.beam_scale)
            settled.append(channel.changed(nside=nside, polarized=channel.polarized and self.polarization))
        return settled

    def sky(
        self, channels: Channels, *, templates: xr.DataTree | None = None, noise: Mapping[str, Noise] | None = None
    ) -> xr.DataTree:
        """The fiducial sky, with its splits. `templates` is a sky whose channels are named for foregrounds."""
        seeing = self._observers(channels, noise)
        cubes = []
        for one, signal in zip(seeing, self._signals(self.component_names[:-1], seeing, templates), strict=True):
            maps = self._noise(one, [[_FIDUCIAL]])[0] + signal
            observed = da.ones((len(maps), min(2, one.stokes), maps.shape[-1]), dtype=bool, chunks=(1, -1, -1))
            cubes.append(with_observed(one.cube(maps, split=one.splits), observed))
        return as_tree(cube.assign_attrs(lensed=self.cmb == "lensed") for cube in cubes)

    def component(
        self,
        name: str,
        channels: Channels,
        *,
        templates: xr.DataTree | None = None,
        noise: Mapping[str, Noise] | None = None,
    ) -> xr.DataTree:
        """One of the fiducial sky's `component_names`, alone."""
        if name not in self.component_names:
            raise unknown_name("component", name, self.component_names)
        seeing = self._observers(channels, noise)
        if name == "noise":
            cubes = [one.cube(self._noise(one, [[_FIDUCIAL]])[0], split=one.splits) for one in seeing]
        else:
            signals = self._signals([name], seeing, templates)
            cubes = [one.cube(signal[None], split=["full"]) for one, signal in zip(seeing, signals, strict=True)]
        return as_tree(cube.assign_attrs(component=name) for cube in cubes)

    def monte_carlo(
        self,
        kind: str,
        channels: Channels,
        realizations: Iterable[int] | None = None,
        *,
        noise: Mapping[str, Noise] | None = None,
    ) -> xr.DataTree:
        """An ensemble of "cmb" or of "noise", independent of the fiducial sky."""
        if kind not in ENSEMBLES:
            raise unknown_name("ensemble", kind, ENSEMBLES)
        numbers = [int(number) for number in (range(self.realizations) if realizations is None else realizations)]
        if not numbers:
            raise InputError("an ensemble needs realizations: give Simulation(realizations=N)")
        seeing = self._observers(channels, noise)
        groups = batches(numbers, batch_size(one.stokes * npix_of(one.nside) for one in seeing))
        if kind == "noise":
            return as_tree(one.cube(self._noise(one, groups), realization=numbers, split=one.splits) for one in seeing)
        alm = self._cmb(groups, _lmax(seeing), max(one.stokes for one in seeing))
        return as_tree(one.cube(observed_maps(alm, one.transfer, one.nside), realization=numbers) for one in seeing)

    def true_cmb(self, like: xr.Dataset) -> xr.Dataset:
        """The fiducial sky's CMB, through the transfer function and on the pixels of the cube `like`."""
        transfer = like["transfer"].values
        alm = self._cmb([[_FIDUCIAL]], transfer.shape[1] - 1, len(transfer))[0]
        return map_cube(observed_maps(alm, transfer, like.attrs["nside"]), {}, transfer, like.attrs["frame"])

    def unlensed(self, lmax: int, realizations: Iterable[int] | None = None) -> xr.Dataset:
        """Harmonics of the `unlensed` CMB and the `potential` that lenses it: the fiducial sky's, or the ensemble's."""
        if self.cmb != "lensed":
            raise InputError("a Gaussian CMB has no lensing potential: set cmb: lensed")
        numbers: Sequence[int | str] = [_FIDUCIAL] if realizations is None else [int(n) for n in realizations]
        alm = self._drawn(draw_unlensed, batches(numbers, 1), 4, lmax)
        variables = {
            "unlensed": (("realization", "field", "lm"), alm[:, :3]),
            "potential": (("realization", "lm"), alm[:, 3]),
        }
        dataset = xr.Dataset(variables, {"field": labels(FIELDS)}, {"lmax": lmax})
        return dataset.isel(realization=0) if realizations is None else dataset.assign_coords(realization=numbers)

    def _observers(self, channels: Channels, noise: Mapping[str, Noise] | None) -> list[Observer]:
        for name, stated in (noise or {}).items():
            stated.check(name)
        if isinstance(channels, xr.DataTree):
            seeing = observers.matching(channels, self.polarization, noise or {})
            if self.beam_scale != 1 or any(self.nside not in (None, one.nside) for one in seeing):
                raise InputError("simulate: a simulation must match the real maps, so remove its nside and beam_scale")
        else:
            splits = [split for split in SPLITS if split == "full" or split[:-1] in self.splits]
            seeing = [
                observers.described(
                    one, one.nside or 0, 1 + 2 * one.polarized, splits, (noise or {}).get(one.name, one.noise)
                )
                for one in self.observing(channels)
            ]
        known = [one.channel.name for one in seeing]
        for name in (*self.gains, *(noise or ())):
            if name not in known:
                raise unknown_name("channel", name, known)
        return seeing

    def _cmb(self, groups: Sequence[Sequence[int | str]], lmax: int, fields: int) -> da.Array:
        draw = draw_lensed if self.cmb == "lensed" else draw_gaussian
        return self._drawn(draw, groups, fields, lmax, fields=fields)

    def _drawn(self, kind: Any, groups: Sequence[Sequence[int | str]], rows: int, lmax: int, **more: int) -> da.Array:
        fnl = self.fnl if groups[0][0] == _FIDUCIAL else self.ensemble_fnl
        draw = partial(kind, self.seed, cosmology=self.cosmology, lmax=lmax, fnl=fnl, **more)
        chunks = (tuple(map(len, groups)), (rows,), (alm_size(lmax),))
        name = f"cmb-{tokenize(kind, repr((draw.args, draw.keywords, groups)))}"
        return from_blocks(partial(_draw_each, draw), lambda i, *_: groups[i], chunks, np.complex64, name)

    def _signals(
        self, names: Sequence[str], seeing: Sequence[Observer], templates: xr.DataTree | None
    ) -> list[da.Array]:
        """The sum of some components in each channel. Each is drawn once for all the channels."""
        cmb = (
            whole_block(self._cmb([[_FIDUCIAL]], _lmax(seeing), max(one.stokes for one in seeing)))
            if "cmb" in names
            else None
        )
        given = {} if templates is None else channels_of(templates)
        for name in given:
            if name not in CONTINUA or name not in self.component_names:
                raise unknown_name("template", name, [one for one in CONTINUA if one in self.component_names])
        model = SkyModel(self.seed, max(one.nside for one in seeing), self.index_scatter, self.dust == "one_greybody")
        if set(names) - {"cmb", *EXTRAGALACTIC}:
            frames = {f"the {name} template": cube.attrs["frame"] for name, cube in given.items()}
            common_frame({"the simulated Galaxy": "galactic", "the sky": seeing[0].frame, **frames})
        drawn = [_foreground_task(name, model, given.get(name)) for name in names if name != "cmb"]
        signals = []
        for one in seeing:
            maps = task(_observe, cmb, drawn, one.channel.band, one.transfer * self.gain(one.channel.name), one.nside)
            signals.append(da.from_delayed(maps, (one.stokes, npix_of(one.nside)), np.float32))
        return signals

    def _noise(self, one: Observer, groups: Sequence[Sequence[int | str]]) -> da.Array:
        draw, splits = partial(_draw_noise, self.seed, one.channel.name), one.splits
        chunks = (tuple(map(len, groups)), (1,) * len(splits), (one.stokes,), (npix_of(one.nside),))
        name = f"noise-{tokenize(draw, repr(groups), splits, one.noise_model())}"
        return from_blocks(draw, lambda i, j, *_: (groups[i], splits[j]), chunks, np.float32, name, one.noise_model())


def _lmax(seeing: Sequence[Observer]) -> int:
    return min(LMAX, 3 * max(one.nside for one in seeing) - 1)


def _draw_each(draw: partial, numbers: Sequence[int | str]) -> np.ndarray:
    return np.stack([draw(number) for number in numbers])


def _draw_noise(seed: int, channel: str, block: tuple[Sequence[int | str], str], model: NoiseModel) -> np.ndarray:
    maps = [model.draw(seed, channel, number, block[1]) for number in block[0]]
    return (np.stack(maps) if len(maps) > 1 else maps[0][None])[:, None]


def _foreground_task(name: str, model: SkyModel, template: xr.Dataset | None) -> Any:
    if name in EXTRAGALACTIC:
        return task(EXTRAGALACTIC[name], model)
    if name not in FOREGROUNDS:
        return task(pysm_model, name.removeprefix("pysm_"), model.nside)
    own = () if template is None else (whole_block(as_lazy(split_maps(template))), template.attrs["freq_ghz"])
    return task(draw_galactic, name, task(Galaxy, model), *own)


def _observe(
    cmb: np.ndarray | None, foregrounds: Sequence[Any], band: Any, transfer: np.ndarray, nside: int
) -> np.ndarray:
    alm = observe(foregrounds, band, transfer)
    if cmb is not None:
        alm += filtered(cmb[0, : len(transfer)], transfer)
    return synthesize(alm, nside)
