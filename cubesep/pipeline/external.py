"""CMB maps and ensembles that were made elsewhere: in files, or by another run."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import xarray as xr

from cubesep.cube.arrays import CMB_GHZ, as_cmb
from cubesep.cube.resolution import downgrade
from cubesep.cube.schema import validate
from cubesep.cube.splits import pairs_of
from cubesep.errors import InputError, unknown_name
from cubesep.pipeline.files import Headers
from cubesep.pipeline.product import Cleaned, Product
from cubesep.pipeline.recipe import ChannelSettings, External, Recipe, SimulateSettings
from cubesep.pipeline.sources import Sources
from cubesep.store.intake_catalog import entries_of
from cubesep.store.store import Store

_VERSION = 1
_OF_THE_ENSEMBLES = {"realizations", "seed", "cmb", "cosmology", "ensemble_fnl", "splits"}


def external_products(recipe: Recipe, label: str, headers: Headers, wanted: range | None) -> tuple[Cleaned, list[str]]:
    """The map with its ensembles, and what a user must know of them."""
    external, described = recipe.external[label], {"method": "external", "label": label}
    try:
        if external.store:
            return Cleaned(label, {"cmb": _stored(external, label, described)}, is_external=True), []
        sources = Sources(_as_one_channel(recipe, label), headers, wanted)
    except InputError as error:
        raise InputError(f"external.{label}: {error}") from None

    def adopted(kind: str, stage: str, cube: Product, function: Any, *more: Product) -> Product:
        settings = {"version": _VERSION, "high_pass": external.high_pass, "masks": list(sources.masks) * len(more)}
        product = cube.unstored().derived(kind, label, stage, function, settings, *(one.unstored() for one in more))
        product.described, product.files = described, cube.files
        return product

    high_pass, [sky], notes = external.high_pass or (), sources.sky, []
    by_kind = {
        "cmb": adopted("cmb", "clean", sky, partial(_masked, high_pass, list(sources.masks)), *sources.masks.values())
    }
    noise_is_known = pairs_of(sky.preview) or external.variance or external.depth_uk_arcmin or "variance" in sky.preview
    for kind, [ensemble] in sources.ensembles.items():
        if kind not in sources.regeneration:
            by_kind[f"mc_{kind}"] = adopted(f"mc_{kind}", "propagate", ensemble, partial(as_cmb, high_pass=high_pass))
        elif kind == "cmb" or noise_is_known:
            by_kind[f"mc_{kind}"] = adopted(f"mc_{kind}", "propagate", ensemble, partial(_filtered, high_pass))
        else:
            notes.append(
                f"No noise is simulated for {label}: give it splits, `variance` or `depth_uk_arcmin` for that."
            )
    for product in sources.others:
        product.unstored()
    return Cleaned(label, by_kind, is_external=True), notes


def _as_one_channel(recipe: Recipe, label: str) -> Recipe:
    """Files are found, checked, read and matched by simulations just as a channel's are."""
    external = recipe.external[label]
    own = {name: getattr(external, name) for name in external.model_fields_set & set(ChannelSettings.model_fields)}
    simulate = recipe.simulate and SimulateSettings.model_construct(
        **{name: getattr(recipe.simulate, name) for name in recipe.simulate.model_fields_set & _OF_THE_ENSEMBLES}
    )
    channels = {label: ChannelSettings.model_construct(**{**own, "freq_ghz": CMB_GHZ})}
    return Recipe.model_construct(channels=channels, mask=external.mask, simulate=simulate, cosmology=recipe.cosmology)


def _masked(high_pass: tuple[int, ...], fields: list[str], sky: xr.Dataset, *masks: xr.Dataset) -> xr.Dataset:
    return as_cmb(sky, high_pass, {name: one["mask"] for name, one in zip(fields, masks, strict=True)})


def _filtered(high_pass: tuple[int, ...], simulated: xr.Dataset) -> xr.Dataset:
    return downgrade(as_cmb(simulated), simulated.attrs["nside"], high_pass=high_pass)


def _stored(external: External, label: str, described: Mapping[str, str]) -> Product:
    store = Store(external.store)
    entries, aliases = entries_of(store.runs())
    name = external.product or ""
    if (entry := entries.get(aliases.get(name, name))) is None:
        raise unknown_name("product", name, entries if "/" in name else aliases)
    validate(cube := store.open(entry), name)
    if "realization" in cube.dims:
        raise InputError(f"{name} is an ensemble: name a CMB map, such as cmb_nilc")
    settings = {"version": _VERSION, "store": store.url, "parts": entry.parts}
    return Product(f"cmb_{label}", "cmb", "clean", lambda _: cube, settings, described=described)
