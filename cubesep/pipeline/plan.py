"""From a recipe to its products, in the order of their stages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import xarray as xr

from cubesep.errors import InputError
from cubesep.pipeline.analysed import analysis_products
from cubesep.pipeline.external import external_products
from cubesep.pipeline.files import Headers
from cubesep.pipeline.product import FACTS, Product, keys_behind
from cubesep.pipeline.recipe import Recipe
from cubesep.pipeline.scope import Scope
from cubesep.pipeline.separated import method_products
from cubesep.pipeline.sources import Sources
from cubesep.pipeline.standard import standard_products
from cubesep.store.records import Entry, Part, key_of
from cubesep.store.store import Store

# The observed sky goes all the way first, so that its faults show before the ensembles cost anything.
# A method that borrows another's product is fitted after it, in "refit".
STAGES = (
    "sky", "simulate", "fit", "clean", "refit", "reclean", "halves", "mask", "compare",
    "ensembles", "propagate", "downgrade", "modes", "match", "rescale", "analyse", "extract", "parameters",
)  # fmt: skip


class Plan:
    """Making one checks the recipe, the store and every input header. It computes and writes nothing."""

    def __init__(self, recipe: Recipe, realizations: range | None = None, scope: Scope | None = None) -> None:
        if recipe.store is None:
            raise InputError("the recipe has no `store`: add one, or give --store")
        self.recipe, self.store = recipe, Store(recipe.store, must_exist=False)
        self.realizations, self.scope = realizations, scope
        self.headers = Headers(self.store.known_headers())
        if (recipe.analyses or recipe.rescale.model_fields_set) and not (recipe.methods or recipe.external):
            raise InputError("`rescale` and analyses need a CMB map: add `methods: [nilc]`, or one as `external`")
        sources = Sources(recipe, self.headers, realizations)
        products = sources.products
        by_label = {}
        for label in sorted(recipe.methods, key=lambda label: bool(recipe.separator(label)[0].borrows)):
            made, by_label[label] = method_products(recipe, label, sources, products)
            products = products + made
        cleaned = [one for label in recipe.methods for one in by_label[label]]
        for label in recipe.external:
            one, notes = external_products(recipe, label, self.headers, realizations)
            products, cleaned = [*products, *one.by_kind.values()], [*cleaned, one]
            sources.notes += notes
        for product in products if cleaned and not recipe.output.store_ensembles else ():
            if product.tokens:
                product.unstored()
        products += [product for one in cleaned for product in standard_products(recipe, one)]
        if not (cmbs := [one for one in cleaned if one.target == "cmb"]) and recipe.analyses:
            raise InputError("analyses test the CMB, which none of these methods gives: add one, or remove them")
        products += analysis_products(recipe, cmbs, sources)
        self.products = sorted((one for one in products if one.is_stored), key=lambda one: STAGES.index(one.stage))
        self.regeneration, self.notes = sources.regeneration, sources.notes
        self.recipe, self.borrowed = sources.recipe, sources.borrowed
        self.keys = keys_behind(self.products)
        names = [product.name for product in self.products]
        for product in self.products:
            if names.count(product.name) > 1:
                raise InputError(f"two products would be named {product.name}: rename the method or the channel")
        self.refresh()
        self._check_new_products()
        if scope:
            self.products = scope.products(self.products)

    def _check_new_products(self) -> None:
        """Building a product's graph checks its options, which is not needed for one that a run has listed."""
        listed = {entry.key: entry.metadata for run in self.store.last_runs() for entry in run.products.values()}
        for product in self.products:
            if product.key in listed and not product.share_missing(self.stored_parts(product)):
                product.facts = {name: value for name, value in listed[product.key].items() if name in FACTS}
            else:
                product.preview  # noqa: B018

    def refresh(self) -> None:
        """Learn what the store holds, which other runs may be adding to."""
        self._part_ids: defaultdict[str, list[str]] = defaultdict(list)  # by the product's key
        for part_id in self.store.part_ids():
            self._part_ids[key_of(part_id)].append(part_id)

    def stored_parts(self, product: Product) -> list[Part]:
        return self.store.parts(self._part_ids[product.key])

    def note_finished(self, part: Part) -> None:
        self._part_ids[key_of(part.id)].append(part.id)

    def missing(self, product: Product) -> list[int]:
        """The realizations of an ensemble that are still for this run to compute."""
        missing = product.missing(self.stored_parts(product))
        return sorted(set(missing).intersection(self.scope.numbers(product))) if self.scope else missing

    def share_missing(self, product: Product) -> float:
        if self.scope and product.tokens:
            return len(self.missing(product)) / len(product.tokens)
        return product.share_missing(self.stored_parts(product))

    def entry(self, product: Product, numbers: Sequence[int] | None = None) -> Entry:
        return product.entry(self.stored_parts(product), numbers, run=self.recipe.name)

    def open(self, product: Product, numbers: Sequence[int] | None = None) -> xr.Dataset:
        """A finished product, or some of its realizations, as the input of another."""
        if product.is_regenerated:
            return self.make(product, numbers or list(product.tokens or ()))
        return self.store.open(self.entry(product, numbers))

    def make(self, product: Product, numbers: Sequence[int] | None) -> xr.Dataset:
        return product.make(numbers, *(self.open(one, numbers) for one in product.inputs))

    @property
    def hungriest(self) -> Product | None:
        """Of the products still to be computed, the one whose tasks need the most memory."""
        return max(filter(self.share_missing, self.products), key=lambda product: product.memory_bytes, default=None)
