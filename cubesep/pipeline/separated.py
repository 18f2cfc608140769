"""The products of one method on one sky, and the analyses of them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import xarray as xr

from cubesep.cube.splits import halves, pairs_of
from cubesep.errors import InputError
from cubesep.pipeline.method import Method
from cubesep.pipeline.product import Product
from cubesep.pipeline.recipe import Recipe
from cubesep.pipeline.sources import Sources
from cubesep.stats.base import Analysis
from cubesep.stats.mismatch import Mismatch, rescale


def method_products(recipe: Recipe, label: str, sources: Sources) -> list[Product]:
    """The method on the sky and, if there is one, on the fiducial simulation. Both take the same ensembles."""
    separator = recipe.separator(label)[0]
    skies = {label: sources.sky, **({f"{label}_fiducial": sources.fiducial} if sources.fiducial else {})}
    products: list[Product] = []
    for name, sky in skies.items():
        method = Method(name, separator, sky, sources.method_arrays[label])
        by_kind = {"solution": method.solution, "cmb": method.applied("cmb", "clean", sky)}
        if pairs_of(by_kind["cmb"].preview):
            by_kind["halves"] = method.product("halves", "halves", lambda _, cmb: halves(cmb), [by_kind["cmb"]])
        by_kind |= {
            f"mc_{kind}": method.applied(f"mc_{kind}", "propagate", cubes) for kind, cubes in sources.ensembles.items()
        }
        products += [*by_kind.values(), *method.own_products().values()]
        if name == list(skies)[-1]:  # components are those of the simulation
            products += [
                method.applied("component", "clean", cubes, component=one) for one, cubes in sources.components.items()
            ]
        # The ensembles are rescaled to the data, not to a simulation that they already match.
        factors = {kind: factor for kind, factor in recipe.rescale if factor is not None and name == label}
        products += _analyses(recipe, name, by_kind, factors, sources.masks)
    return products


def _analyses(
    recipe: Recipe, label: str, by_kind: Mapping[str, Product], factors: Mapping[str, Any], masks: Mapping[str, Product]
) -> list[Product]:
    """The mismatch is measured first, and the other analyses take the ensembles after any rescaling."""
    products, tested = [], dict(by_kind)
    if Mismatch.analysis in recipe.analyses or "measured" in factors.values():
        products.append(_analysed(label, Mismatch(), "match", by_kind, masks))
    for kind, factor in factors.items():
        if f"mc_{kind}" not in by_kind:
            raise InputError(f"rescale.{kind} needs that ensemble: give monte_carlo.{kind}, or simulate it")
        ensemble = by_kind[f"mc_{kind}"]
        tested[f"mc_{kind}"] = Product(
            f"rescaled_{kind}_{label}",
            f"rescaled_{kind}",
            "rescale",
            partial(_rescaled, kind, factor),
            {"version": Mismatch.version, "factor": factor},
            [ensemble, *products[: factor == "measured"]],
            tokens=ensemble.tokens,
            described=ensemble.described,
        )
        products.append(tested[f"mc_{kind}"])
    others = [recipe.analysis(name) for name in recipe.analyses if name != Mismatch.analysis]
    return products + [_analysed(label, analysis, "analyse", tested, masks) for analysis in others]


def _rescaled(kind: str, factor: Any, _: Any, ensemble: xr.Dataset, *measured: xr.Dataset) -> xr.Dataset:
    return rescale(ensemble, measured[0] if measured else factor, kind=kind)


def _analysed(
    label: str, analysis: Analysis, stage: str, by_kind: Mapping[str, Product], masks: Mapping[str, Product]
) -> Product:
    if lacking := [kind for kind in analysis.needs if kind not in by_kind]:
        raise InputError(
            f"analyses.{analysis.analysis} needs {lacking[0]}_{label}: give monte_carlo.cmb and monte_carlo.noise, "
            "or `simulate: {realizations: 100}`"
        )

    def run(_: None, *inputs: xr.Dataset) -> xr.Dataset:
        needed, given = inputs[: len(analysis.needs)], inputs[len(analysis.needs) :]
        return analysis.run(*needed, mask={name: mask["mask"] for name, mask in zip(masks, given, strict=True)})

    return Product(
        f"{analysis.analysis}_{label}",
        analysis.analysis,
        stage,
        run,
        {"version": analysis.version, "masks": list(masks), **analysis.model_dump(mode="json")},
        [*(by_kind[kind] for kind in analysis.needs), *masks.values()],
        described=by_kind["cmb"].described,
        summary=lambda result: analysis.summary(result.compute()),
    )
