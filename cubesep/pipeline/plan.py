"""From a recipe to its products, in the order of their stages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import xarray as xr

from cubesep.cube.schema import as_tree
from cubesep.cube.splits import halves, pairs_of
from cubesep.errors import InputError
from cubesep.pipeline.files import Headers
from cubesep.pipeline.product import Product
from cubesep.pipeline.recipe import Recipe
from cubesep.pipeline.sources import Sources
from cubesep.separators.base import Separator
from cubesep.stats.base import Analysis
from cubesep.store.records import Entry, Part, digest
from cubesep.store.store import Store

# The observed sky goes all the way first, so that its faults show before the ensembles cost anything.
STAGES = ("sky", "fit", "clean", "halves", "ensembles", "propagate", "analyse")


class Plan:
    """Making one checks the recipe, the store and every input header. It computes and writes nothing."""

    def __init__(self, recipe: Recipe, realizations: range | None = None) -> None:
        if recipe.store is None:
            raise InputError("the recipe has no `store`: add one, or give --store")
        self.recipe, self.store = recipe, Store(recipe.store, must_exist=False)
        self.headers = Headers(self.store.known_headers())
        self.products = sorted(_products(recipe, self.headers, realizations), key=lambda one: STAGES.index(one.stage))
        names = [product.name for product in self.products]
        for product in self.products:
            if names.count(product.name) > 1:
                raise InputError(f"two products would be named {product.name}: rename the method or the channel")
            product.preview  # noqa: B018
        self._part_ids = self.store.part_ids()

    def stored_parts(self, product: Product) -> list[Part]:
        return self.store.parts(part for part in self._part_ids if part.startswith(f"{product.key}/"))

    def note_finished(self, part: Part) -> None:
        self._part_ids.append(part.id)

    def share_missing(self, product: Product) -> float:
        return product.share_missing(self.stored_parts(product))

    def entry(self, product: Product, numbers: Sequence[int] | None = None) -> Entry:
        return product.entry(self.stored_parts(product), numbers, run=self.recipe.name)

    @property
    def hungriest(self) -> Product | None:
        """Of the products still to be computed, the one whose tasks need the most memory."""
        return max(filter(self.share_missing, self.products), key=lambda product: product.memory_bytes, default=None)


def _products(recipe: Recipe, headers: Headers, realizations: range | None) -> Iterator[Product]:
    if recipe.analyses and not recipe.methods:
        raise InputError("analyses need a CMB map: add `methods: [nilc]`")
    sources = Sources(recipe, headers, realizations)
    yield from (*sources.sky, *sources.masks.values(), *sources.fit_masks.values())
    for ensemble in sources.ensembles.values():
        yield from ensemble
    for label in recipe.methods:
        separated = _separated(label, recipe.separator(label)[0], sources)
        yield from separated.values()
        for name in recipe.analyses:
            yield _analysed(label, recipe.analysis(name), separated, sources.masks)


def _separated(label: str, separator: Separator, sources: Sources) -> dict[str, Product]:
    """One method's products, by kind."""
    described = {"method": separator.method, "label": label}
    fit_mask = [sources.fit_masks[label]] if label in sources.fit_masks else []

    def fit(_: None, *inputs: xr.Dataset) -> xr.Dataset:
        masked = separator.model_copy(update={"fit_mask": inputs[-1]["mask"]}) if fit_mask else separator
        return masked.fit(as_tree(inputs[: len(sources.sky)]), compute=False).dataset

    def apply(_: Any, solution: xr.Dataset, *cubes: xr.Dataset) -> xr.Dataset:
        return separator.solution_type(solution).apply(as_tree(cubes))

    def product(kind: str, stage: str, make: Any, inputs: Sequence[Product], **more: Any) -> Product:
        settings = {"method": separator.method, "version": separator.version, **separator.model_dump(mode="json")}
        return Product(f"{kind}_{label}", kind, stage, make, settings, inputs, described=described, **more)

    by_name = sorted(sources.sky, key=lambda one: one.name)  # the order of the channels changes nothing
    solution = product("solution", "fit", fit, [*by_name, *fit_mask], is_fit=True)
    products = [solution, product("cmb", "clean", apply, [solution, *by_name])]
    if pairs_of(products[-1].preview):
        products.append(product("halves", "halves", lambda _, cmb: halves(cmb), products[-1:]))
    for kind, cubes in sources.ensembles.items():
        cubes = sorted(cubes, key=lambda one: one.name)
        tokens = {number: digest([(cube.tokens or {})[number] for cube in cubes]) for number in cubes[0].tokens or ()}
        products.append(product(f"mc_{kind}", "propagate", apply, [solution, *cubes], tokens=tokens))
    return {one.kind: one for one in products}


def _analysed(
    label: str, analysis: Analysis, separated: Mapping[str, Product], masks: Mapping[str, Product]
) -> Product:
    if lacking := [kind for kind in analysis.needs if kind not in separated]:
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
        "analyse",
        run,
        {"version": analysis.version, "masks": list(masks), **analysis.model_dump(mode="json")},
        [*(separated[kind] for kind in analysis.needs), *masks.values()],
        described=separated["cmb"].described,
    )
