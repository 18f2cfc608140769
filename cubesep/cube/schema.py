"""What a map cube holds. See docs/conventions.md.

A cube is a Dataset with `maps` (..., stokes, cell) and `transfer` (field, ell). A sky or an input ensemble is a
DataTree with one cube per channel.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
import xarray as xr

from cubesep.errors import InputError
from cubesep.instrument.bandpass import Bandpass
from cubesep.instrument.channel import Channel
from cubesep.sphere.healpix import nside_of

STOKES = ("I", "Q", "U")
FIELDS = ("T", "E", "B")
MASK_FIELDS = ("T", "P")
ROWS = (slice(0, 1), slice(1, 3))  # of T and of P, among the fields or the Stokes parameters
PAIRS = ("hr", "hm", "yr")  # in order of preference as an estimate of the noise
SPLITS = ("full", "hm1", "hm2", "hr1", "hr2", "yr1", "yr2")
FRAMES = ("galactic", "equatorial", "ecliptic")
UNIT = "uK_CMB"

_DGGS_CONVENTION = {"name": "dggs", "uuid": "7b255807-140c-42ca-97f6-7a1cfecdbc38"}


def labels(names: Iterable[str]) -> np.ndarray:
    """Text coordinates, in the one dtype that Zarr 3 specifies."""
    return np.array(list(names), dtype=object)


def mask_fields(stokes: int) -> tuple[str, ...]:
    return MASK_FIELDS[: 1 + (stokes > 1)]


def on_healpix(dataset: xr.Dataset, frame: str) -> xr.Dataset:
    """Describe the `cell` dimension by the Zarr DGGS and CF conventions, with no coordinate to store."""
    nside = nside_of(dataset.sizes["cell"])
    grid = {"refinement_level": nside.bit_length() - 1, "indexing_scheme": "ring"}
    dataset = dataset.assign_coords(crs=((), np.int8(0), {"grid_mapping_name": "healpix", **grid}))
    for variable in dataset.data_vars.values():
        if "cell" in variable.dims:
            variable.attrs["grid_mapping"] = "crs"
    dggs = {"name": "healpix", "spatial_dimension": "cell", **grid}
    return dataset.assign_attrs(
        nside=nside, ordering="RING", frame=frame, zarr_conventions=[_DGGS_CONVENTION], dggs=dggs
    )


def map_cube(
    maps: Any, leading: Mapping[str, Sequence[Any]], transfer: np.ndarray, frame: str, **attrs: Any
) -> xr.Dataset:
    """A cube of maps (*leading, stokes, cell), where `leading` labels the realizations and splits."""
    count = maps.shape[-2]
    coords: dict[str, Any] = {
        dim: labels(values) if dim == "split" else np.asarray(values, np.int64) for dim, values in leading.items()
    }
    coords |= {"stokes": labels(STOKES[:count]), "field": labels(FIELDS[:count]), "ell": np.arange(transfer.shape[-1])}
    # A coordinate, so that adding or scaling cubes changes their maps and not their beams.
    coords["transfer"] = xr.Variable(("field", "ell"), transfer[:count], {"long_name": "beam times pixel window"})
    variables = {"maps": ((*leading, "stokes", "cell"), maps, {"units": attrs.get("unit", UNIT)})}
    return on_healpix(xr.Dataset(variables, coords, {"unit": UNIT, "polarization_convention": "COSMO", **attrs}), frame)


def channel_cube(channel: Channel, maps: Any, leading: Mapping[str, Sequence[Any]], frame: str) -> xr.Dataset:
    """One channel's cube, carrying its transfer function and bandpass."""
    nside = nside_of(maps.shape[-1])
    described: dict[str, Any] = {
        "channel": channel.name,
        "freq_ghz": channel.freq_ghz,
        "fwhm_arcmin": channel.width_arcmin,
    }
    depths = {"depth_uk_arcmin": channel.depth_uk_arcmin, "pol_depth_uk_arcmin": channel.pol_depth_uk_arcmin}
    described |= {name: depth for name, depth in depths.items() if depth is not None}
    cube = map_cube(maps, leading, channel.transfer(nside, 3 * nside - 1), frame, **described)
    return cube.assign_coords(bandpass=("bandpass_ghz", channel.band.weight), bandpass_ghz=channel.band.freq_ghz)


def channel_of(cube: xr.Dataset) -> Channel:
    """The channel that a cube describes. Its beam includes the pixel window."""
    band = Bandpass(cube["bandpass_ghz"].values, cube["bandpass"].values)
    beam = cube["transfer"].values[[0, -1, -1] if cube.sizes["field"] == 1 else slice(None)]
    name, freq_ghz, fwhm_arcmin = (cube.attrs[key] for key in ("channel", "freq_ghz", "fwhm_arcmin"))
    return Channel(name, freq_ghz, fwhm_arcmin, beam, band, pixel_window=False)


def with_observed(cube: xr.Dataset, observed: Any) -> xr.Dataset:
    """Record which pixels (split, mask_field, cell) were in the input, and not filled."""
    cube = cube.assign_coords(mask_field=labels(mask_fields(cube.sizes["stokes"])))
    return cube.assign(observed=(("split", "mask_field", "cell"), observed))


def as_tree(cubes: Iterable[xr.Dataset]) -> xr.DataTree:
    """Channels' cubes as the nodes of one tree. A name that would be a path is percent-encoded."""

    def node_name(name: str) -> str:
        return name if "/" not in name and name.strip(".") else quote(name, safe="").replace(".", "%2E")

    return xr.DataTree(children={node_name(cube.attrs["channel"]): xr.DataTree(cube) for cube in cubes})


def channels_of(tree: xr.DataTree) -> dict[str, xr.Dataset]:
    """The validated cube of each channel, by name."""
    if not isinstance(tree, xr.DataTree) or not tree.children:
        raise InputError("expected a DataTree with a node per channel, as catalog.sky() or sky_from_arrays() gives")
    cubes = {}
    for name, node in tree.children.items():
        cube = node.to_dataset()
        validate(cube, f"channel {name}")
        cubes[cube.attrs["channel"]] = cube
    common_frame({f"channel {name}": cube.attrs["frame"] for name, cube in cubes.items()})
    return cubes


def as_cube(cube: xr.Dataset | xr.DataTree) -> xr.Dataset:
    """One cube, also if it is a node of a tree."""
    if isinstance(cube, xr.DataTree) and cube.children:
        raise InputError(f"this needs one cube, not a tree of them: pick one of {', '.join(cube.children)}")
    return cube.to_dataset() if isinstance(cube, xr.DataTree) else cube


def validate(cube: xr.Dataset, source: str, *, any_unit: bool = False) -> None:
    if "maps" not in cube or "transfer" not in cube.coords or cube["maps"].dims[-2:] != ("stokes", "cell"):
        raise InputError(f"{source} is not a map cube: it needs `transfer`, and `maps` (..., stokes, cell)")
    if tuple(cube["stokes"].values) not in (STOKES, STOKES[:1]):
        raise InputError(f"{source} must hold Stokes I, or I, Q and U in that order")
    if cube.attrs.get("target", "cmb") != "cmb" and not any_unit:
        raise InputError(f"{source} must be of the CMB, but is a map of {cube.attrs['target']}")
    if (cube.attrs.get("unit") != UNIT and not any_unit) or cube.sizes["cell"] != 12 * cube.attrs.get("nside", 0) ** 2:
        raise InputError(
            f"{source} must be a whole sky in {UNIT}, with its attributes: build it with sky_from_arrays()"
        )


def common_frame(frames: Mapping[str, str | None]) -> str:
    """The one frame of the sources that state theirs; Galactic if none does."""
    first_in = {frame: source for source, frame in reversed(list(frames.items())) if frame}
    if len(first_in) > 1:
        found = ", but ".join(f"{source} is {frame}" for frame, source in first_in.items())
        raise InputError(f"mixed frames: {found}; rotate the maps to one frame")
    return next(iter(first_in), FRAMES[0])


def leading_labels(cube: xr.Dataset) -> dict[str, list[Any]]:
    """The labels of the dimensions before (stokes, cell)."""
    return {str(dim): cube[dim].values.tolist() for dim in cube["maps"].dims[:-2]}


def split_maps(cube: xr.Dataset, split: str = "full") -> xr.DataArray:
    """One split's maps. A cube with no `split` dimension is the full mission."""
    if "split" not in cube.dims:
        return cube["maps"]
    if split not in cube.indexes["split"]:
        raise InputError(f"the '{split}' split is needed, but these maps hold only {', '.join(cube['split'].values)}")
    return cube["maps"].isel(split=cube.indexes["split"].get_loc(split), drop=True)
