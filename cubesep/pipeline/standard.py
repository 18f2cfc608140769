"""A CMB map and its ensembles at other resolutions, and as E and B maps (Section 3.2)."""

from __future__ import annotations

from functools import partial
from typing import Any

from cubesep.cube.modes import eb_maps
from cubesep.cube.resolution import downgrade
from cubesep.errors import InputError
from cubesep.pipeline.product import Cleaned, Product
from cubesep.pipeline.recipe import Recipe

_VERSION = 1


def standard_products(recipe: Recipe, cleaned: Cleaned) -> list[Product]:
    output, products = recipe.output, []
    for kind in [kind for kind in ("cmb", "mc_cmb", "mc_noise") if kind in cleaned.by_kind]:
        native = source = cleaned.by_kind[kind]
        polarized, full_size = native.preview.sizes["stokes"] > 1, []
        if (output.polarization or output.eb) and not polarized and not cleaned.is_external:
            raise InputError(f"output.polarization and output.eb need Q and U, which {native.name} lacks: remove them")

        def made(of: Product, suffix: str, stage: str, function: Any, kind: str = kind, **options: Any) -> Product:
            settings = {"version": _VERSION, **options}
            if function is eb_maps:
                options["cosmology"], settings["cosmology"] = recipe.cosmology, recipe.cosmology.model_dump()
            name = f"{kind}_{suffix}".replace("cmb_eb", "eb" if kind == "cmb" else "cmb_eb")
            return of.derived(name, cleaned.label, stage, partial(function, **options), settings)

        if output.polarization and polarized:
            source = made(native, "pol", "downgrade", downgrade, **output.polarization.model_dump())
            full_size.append(source)
        products += [
            made(native, f"n{one.nside}", "downgrade", downgrade, **one.model_dump()) for one in output.resolutions
        ]
        if output.eb and polarized:
            full_size.append(made(source, "eb", "modes", eb_maps))
            lower = [one for one in output.resolutions if one.nside <= source.preview.attrs["nside"]]
            products += [made(source, f"eb_n{one.nside}", "modes", eb_maps, **one.model_dump()) for one in lower]
        products += [one if kind == "cmb" or output.store_ensembles else one.unstored() for one in full_size]
    return products
