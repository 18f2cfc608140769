"""Lazy cubes of input files. The task that needs a file's pixels is the one that reads them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

import dask
import dask.array as da
import numpy as np
import xarray as xr

from cubesep.cube.lazy import batches, from_blocks, task
from cubesep.cube.schema import channel_cube, labels, mask_fields, on_healpix, with_observed
from cubesep.formats.maps import STOKES_PAIRS, Reading
from cubesep.instrument.channel import Channel
from cubesep.pipeline.inputs import Source
from cubesep.sphere.healpix import npix_of
from cubesep.store.records import digest

_PAIRS_BY_COUNT = {1: ("II",), 3: ("II", "QQ", "UU"), 6: STOKES_PAIRS}


def sky_cube(channel: Channel, sources: Mapping[str, Source], frame: str) -> xr.Dataset:
    full = sources["full"].reading
    stokes, npix = len(full.columns), npix_of(full.nside)
    read = {
        split: dask.delayed(source.reading.read_maps)(dask_key_name=f"read-fits-{source.token}")
        for split, source in sources.items()
    }

    def part(split: str, index: int, rows: int, dtype: type) -> da.Array:
        return da.from_delayed(task(operator.getitem, read[split], index), (rows, npix), dtype)

    maps = da.stack([part(split, 0, stokes, np.float32) for split in sources])
    observed = da.stack([part(split, 1, len(mask_fields(stokes)), bool) for split in sources])
    cube = with_observed(channel_cube(channel, maps, {"split": list(sources)}, frame), observed)
    if pairs := len(full.variance_columns):
        cube["variance"] = (("stokes_pair", "cell"), part("full", 2, pairs, np.float32), {"units": "uK_CMB^2"})
        cube = cube.assign_coords(stokes_pair=labels(_PAIRS_BY_COUNT[pairs]))
    return cube


def ensemble_cube(
    kind: str,
    channel: Channel,
    sources: Mapping[int, Mapping[str, Source]],
    numbers: Sequence[int],
    batch: int,
    frame: str,
) -> xr.Dataset:
    """Some realizations of one channel. Noise has a `split` dimension; the CMB is the same in every split."""
    splits, groups = list(sources[numbers[0]]), batches(numbers, batch)
    first = sources[numbers[0]][splits[0]].reading
    leading = {"realization": numbers, **({"split": splits} if kind == "noise" else {})}
    chunks = (
        tuple(map(len, groups)),
        *[(1,) * len(splits)] * (kind == "noise"),
        (len(first.columns),),
        (npix_of(first.nside),),
    )

    def readings(group: int, split: int, *_: int) -> list[Reading]:
        return [sources[number][splits[split]].reading for number in groups[group]]

    tokens = [[source.token for source in sources[number].values()] for number in numbers]
    name = f"read-fits-{digest(tokens, batch, kind)}"
    maps = from_blocks(_read_noise if kind == "noise" else _read_batch, readings, chunks, np.float32, name)
    return channel_cube(channel, maps, leading, frame)


def _read_batch(readings: Sequence[Reading]) -> np.ndarray:
    return np.stack([reading.read_maps()[0] for reading in readings])


def _read_noise(readings: Sequence[Reading]) -> np.ndarray:
    return _read_batch(readings)[:, None]


def mask_dataset(source: Source, frame: str) -> xr.Dataset:
    mask = dask.delayed(source.reading.read_mask)(dask_key_name=f"read-mask-{source.token}")
    return on_healpix(
        xr.Dataset({"mask": ("cell", da.from_delayed(mask, (npix_of(source.reading.nside),), np.float32))}), frame
    )


def variance_dataset(source: Source, frame: str) -> xr.Dataset:
    reading = source.reading
    pairs = _PAIRS_BY_COUNT[len(reading.variance_columns)]
    values = dask.delayed(reading.read_variance)(dask_key_name=f"read-variance-{source.token}")
    variance = da.from_delayed(values, (len(pairs), npix_of(reading.nside)), np.float32)
    variables = {"variance": (("stokes_pair", "cell"), variance, {"units": "uK_CMB^2"})}
    return on_healpix(xr.Dataset(variables, {"stokes_pair": labels(pairs)}), frame)
