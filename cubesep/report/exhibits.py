"""The captioned figures and tables of each kind of product."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from cubesep.cube.schema import as_tree
from cubesep.report import maps, solutions, spectra, statistics, tables
from cubesep.report.labels import all_of, resolution_of, unit_of
from cubesep.theory.spectra import Cosmology

Datasets = Mapping[str, xr.Dataset]
FIDUCIAL = "fiducial"
_ECLIPTIC_POLE, _PATCH_FROM_NSIDE = (96.0, 30.0, 20.0), 256


@dataclass(frozen=True)
class Item:
    """A product that is no ensemble of maps."""

    name: str
    kind: str
    label: str  # its method's, if it has one
    open: Callable[[], xr.Dataset]


@dataclass(frozen=True)
class Exhibit:
    caption: str
    make: Callable[[], Figure | pd.DataFrame]


@dataclass(frozen=True)
class Group:
    """The products of one kind, of the sky or of the fiducial simulation."""

    kind: str
    cosmology: Cosmology
    items: list[Item] = field(default_factory=list)

    @cached_property
    def by_name(self) -> dict[str, xr.Dataset]:
        return {item.name: item.open() for item in self.items}

    @property
    def by_label(self) -> dict[str, xr.Dataset]:
        return {_short(item): self.by_name[item.name] for item in self.items}

    def having(self, variable: str) -> dict[str, xr.Dataset]:
        return {label: one for label, one in self.by_label.items() if variable in one}


def _short(item: Item) -> str:
    return item.name.removeprefix(f"{item.kind}_").removesuffix(f"_{FIDUCIAL}")


def _exhibit(
    caption: str, make: Callable[..., Figure | pd.DataFrame], *arguments: object, **options: object
) -> Exhibit:
    return Exhibit(caption, partial(make, *arguments, **options))


def _frame(datasets: Datasets) -> str:
    return f"{next(iter(datasets.values())).attrs.get('frame', 'galactic').capitalize()} coordinates"


def of_sky(group: Group) -> Iterator[Exhibit]:
    caption = f"The channels, in {_frame(group.by_name)}. Bright emission is on a logarithmic scale."
    yield _exhibit(caption, maps.plot_channels, as_tree(group.by_name.values()))


def of_cmb(group: Group) -> Iterator[Exhibit]:
    cubes = group.by_label
    caption = f"The cleaned maps, in {_frame(cubes)}; grey where a map's own mask leaves it out (Figs. 2, 6 and 7)."
    yield _exhibit(caption, maps.plot_maps, cubes)
    if max(cube.attrs["nside"] for cube in cubes.values()) >= _PATCH_FROM_NSIDE:
        caption = "20° × 20° around longitude 96° and latitude 30° (Fig. 8)."
        yield _exhibit(caption, maps.plot_maps, cubes, patch=_ECLIPTIC_POLE)
    if masked := group.having("mask"):
        yield _exhibit("Each map's confidence mask (Figs. 25, 26 and 28).", maps.plot_masks, masked)


def of_halves(group: Group) -> Iterator[Exhibit]:
    cubes = {
        label: one.isel(pair=0).rename(half_difference="maps").drop_vars("half_sum")
        for label, one in group.by_label.items()
    }
    pairs = " or ".join(sorted({"({0}1 − {0}2) / 2".format(one["pair"].item()) for one in cubes.values()}))
    if cmbs := {label: one for label, one in cubes.items() if one.attrs.get("target", "cmb") == "cmb"}:
        yield _exhibit(f"The noise, as the half-difference {pairs}.", maps.plot_maps, cmbs)
    if others := {f"{one.attrs['target']}, {label}": one for label, one in cubes.items() if label not in cmbs}:
        yield _exhibit(f"The noise of the other components, as {pairs}.", maps.plot_product, others)


def of_given_masks(group: Group) -> Iterator[Exhibit]:
    yield _exhibit("The masks and weights that the recipe gives.", maps.plot_masks, group.by_name)


def of_common_mask(group: Group) -> Iterator[Exhibit]:
    for result in group.by_name.values():
        caption = f"The common mask, in its variant “{result.attrs['variant']}” (Fig. 1)."
        yield _exhibit(caption, maps.plot_masks, {"common": result})
        yield _exhibit("The variants of the common mask.", tables.common_mask, result)


def of_comparison(group: Group) -> Iterator[Exhibit]:
    for result in group.by_name.values():
        yield _exhibit("Masks and statistics of the maps (Table 1).", tables.comparison, result)
        if "pair" not in result.dims:
            continue
        of_input = result["pair"].str.endswith(" - input").values
        for chosen, words in (
            (~of_input, "Differences between the maps at {} (Figs. 4, 9 and 10)."),
            (of_input, "Each map less the simulation's input CMB, at {} (Figs. 5, 11 and 12)."),
        ):
            if chosen.any():
                caption = f"{words.format(resolution_of(result))} I has lost its monopole and dipole."
                yield _exhibit(caption, maps.plot_differences, result.isel(pair=chosen))
        yield _exhibit("The size of the differences, in the common mask.", tables.differences, result)


def of_solution(group: Group) -> Iterator[Exhibit]:
    for label, dataset in group.by_label.items():
        if solutions.windows_of(dataset) is not None:
            yield _exhibit(f"{label}: the windows in ℓ (Figs. 21 and 23).", solutions.plot_bands, dataset)
        if solutions.weights_of(dataset) is not None:
            caption = f"{label}: the weights of the channels, in µK_CMB and at one resolution (Figs. 24 and 27)."
            yield _exhibit(caption, solutions.plot_weights, dataset)


def of_coefficients(group: Group) -> Iterator[Exhibit]:
    for label, result in group.by_label.items():
        yield _exhibit(f"{label}: the templates' coefficients (Tables 7 to 9).", tables.coefficients, result)


def of_globals(group: Group) -> Iterator[Exhibit]:
    for label, result in group.by_label.items():
        yield _exhibit(
            f"{label}: the channels' offsets in µK_CMB, gains and relative bandpass shifts.",
            tables.global_parameters,
            result,
        )


def of_level(group: Group) -> Iterator[Exhibit]:
    for name, level in group.by_name.items():
        yield _exhibit(f"{name}: the fitted components, at {resolution_of(level)}.", maps.plot_level, level)


def of_components(group: Group) -> Iterator[Exhibit]:
    for label in dict.fromkeys(item.label for item in group.items):
        own = {item.name: group.by_name[item.name] for item in group.items if item.label == label}
        if set(own) != {f"component_cmb_{label}"}:
            yield _exhibit(f"{label}: what is left of each known component.", maps.plot_product, own)


def of_bias(group: Group) -> Iterator[Exhibit]:
    caption = "The response to the CMB when the method is fitted again to each realization. Frozen weights have 1."
    yield _exhibit(caption, statistics.plot_bias, group.by_label)


def of_spectra(group: Group) -> Iterator[Exhibit]:
    noisy = [label for label, one in group.by_label.items() if one.attrs.get("noise") == "included"]
    caption = "Band powers, and their differences from the fiducial model (Fig. 14)."
    caption += f" Those of {', '.join(noisy)} include the noise." * bool(noisy)
    yield _exhibit(caption, spectra.plot_spectra, group.by_label, cosmology=group.cosmology)
    if halved := group.having("half_sum"):
        caption = "Signal with noise in the half-sums, and noise alone in the half-differences (Fig. 13)."
        yield _exhibit(caption, spectra.plot_half_spectra, halved, cosmology=group.cosmology)
    if set(all_of(known := group.having("residual"), "component")) - {"cmb"}:
        yield _exhibit("What is left of each known component (Figs. 35 and 36).", spectra.plot_residuals, known)


def of_parameters(group: Group) -> Iterator[Exhibit]:
    caption = "ΛCDM parameters, with 1σ errors (Fig. 15). τ has a prior."
    yield _exhibit(caption, spectra.plot_parameters, group.by_label, cosmology=group.cosmology)
    yield _exhibit("The fits.", tables.parameters, group.by_label)


def of_one_point(group: Group) -> Iterator[Exhibit]:
    for name in all_of(group.by_label, "mask_field"):
        caption = f"Moments of {name} among {_among(group.by_label)} (Fig. 17)."
        yield _exhibit(caption, statistics.plot_one_point, group.by_label, field=name)
    caption = "The share of the realizations with a lower value than the map's (Tables 3 and 10)."
    yield _exhibit(caption, tables.one_point, group.by_label)
    for name in all_of(known := group.having("component_value"), "mask_field"):
        caption = f"Moments of {name} with each known foreground (Fig. 16)."
        yield _exhibit(caption, statistics.plot_one_point_components, known, field=name)


def figure_and_table(
    figure: Callable[..., Figure], above: str, table: Callable[..., pd.DataFrame], below: str
) -> Callable[[Group], Iterator[Exhibit]]:
    """`{among}` in a caption becomes the number of realizations."""

    def exhibits(group: Group) -> Iterator[Exhibit]:
        for make, caption in ((figure, above), (table, below)):
            yield _exhibit(caption.format(among=_among(group.by_label)), make, group.by_label)

    return exhibits


def of_any(group: Group, words: str = "") -> Iterator[Exhibit]:
    """A kind with no figure of its own: its maps, and its scalars."""
    words, one_each = words or group.kind, len({item.label for item in group.items}) == len(group.items)
    datasets = group.by_label if one_each else group.by_name
    if one_each and _are_alike(datasets):
        caption = f"{words}, in {_frame(datasets)}; grey where masked or unobserved."
        yield _exhibit(caption, maps.plot_maps, datasets)
    else:
        galleries: dict[str, dict[str, xr.Dataset]] = {}
        for item, (name, dataset) in zip(group.items, datasets.items(), strict=True):
            if maps.map_names(dataset):
                galleries.setdefault("" if one_each else f"{item.label}: ", {})[name] = dataset
        for label, own in galleries.items():
            yield _exhibit(f"{label}{words}, each map on its own scale.", maps.plot_product, own)
    if listed := {name: one for name, one in datasets.items() if tables.scalar_names(one)}:
        yield _exhibit(f"{words}: the values.", tables.scalars, listed)


def _are_alike(cubes: Datasets) -> bool:
    """Whether each is one sky, in one unit, so that all can share a colour scale."""
    dims = {"split", "stokes", "field", "cell"}
    skies = all("maps" in cube and set(cube["maps"].dims) <= dims for cube in cubes.values())
    return skies and len({unit_of(cube, "maps") for cube in cubes.values()}) == 1


def _among(results: Datasets) -> str:
    """How many realizations there are, which says how fine a probability can be."""
    counts = sorted({one.sizes["realization"] for one in results.values() if "realization" in one.dims})
    return f"{' or '.join(map(str, counts))} realizations"
