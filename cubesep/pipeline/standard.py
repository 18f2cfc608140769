"""A CMB map and its ensembles at other resolutions, and as E and B maps (Section 3.2)."""

from __future__ import annotations

from functools import partial
from typing import Any

from cubesep.cube.modes import eb_maps
from cubesep.cube.resolution import downgrade
from cubesep.errors import InputError
from cubesep.pipeline.product import Cleaned, Product
from cubesep.pipeline.recipe import Recipe

_VERSION = 2


def standard_products(recipe: Recipe, cleaned: Cleaned) -> list[Product]:
    kinds = [kind for kind in (cleaned.target, "mc_cmb", "mc_noise") if kind in cleaned.by_kind]
    return [product for kind in kinds for product in _of_one_cube(recipe, cleaned, kind)]


def _of_one_cube(recipe: Recipe, cleaned: Cleaned, kind: str) -> list[Product]:
    output, cube = recipe.output, cleaned.by_kind[kind]

    def made(of: Product, new_kind: str, function: Any, **options: Any) -> Product:
        stage, settings = "modes" if function is eb_maps else "downgrade", [_VERSION, repr(options)]
        return of.derived(new_kind, cleaned.label, stage, partial(function, **options), settings)

    lower = [made(cube, f"{kind}_n{one.nside}", downgrade, **one.model_dump()) for one in output.resolutions]
    if cube.preview.sizes["stokes"] == 1:
        if (output.polarization or output.eb) and not cleaned.is_external and cleaned.target == "cmb":
            raise InputError(f"output.polarization and output.eb need Q and U, which {cube.name} lacks: remove them")
        return lower
    polarization = output.polarization.model_dump() if output.polarization else {}
    full_size = [made(cube, f"{kind}_pol", downgrade, **polarization)] if polarization else []
    if output.eb:  # from the cleaned map itself: smoothing it first would turn E into B along a footprint's edge
        eb = f"{kind}_eb".removeprefix("cmb_")
        full_size.append(made(cube, eb, eb_maps, cosmology=recipe.cosmology, **polarization))
        lower += [
            made(cube, f"{eb}_n{one.nside}", eb_maps, cosmology=recipe.cosmology, **one.model_dump())
            for one in output.resolutions
            if one.nside <= full_size[-1].preview.attrs["nside"]
        ]
    return lower + [one if kind == cleaned.target or output.store_ensembles else one.unstored() for one in full_size]
