"""Putting a finished run into the catalog."""

from __future__ import annotations

from cubesep.pipeline.plan import Plan
from cubesep.pipeline.product import ensemble_entry

_LIMITED = "# This run was limited by --realizations "


def record(plan: Plan) -> None:
    """A run of only some realizations keeps the others that its name already lists, if they are of the same kind."""
    entries = {product.name: plan.entry(product) for product in plan.products}
    recipe, regeneration, span = plan.recipe.as_yaml(), dict(plan.regeneration), plan.realizations
    if span is not None:
        recipe += f"{_LIMITED}{span.start}:{span.stop}\n"
    for earlier in plan.store.runs() if span is not None else ():
        if earlier.name != plan.recipe.name:
            continue
        for product in plan.products:
            before, now = earlier.products.get(product.name), entries[product.name]
            if product.tokens and before and before.parts[0].startswith(f"{product.key}/"):
                holders = dict(sorted((plan.store.holders(before) | plan.store.holders(now)).items()))
                entries[product.name] = ensemble_entry(holders, {**now.metadata, "realizations": len(holders)})
        for kind, drawn in plan.regeneration.items():
            if {**earlier.regeneration.get(kind, {}), "realizations": drawn["realizations"]} == drawn:
                numbers = sorted({*earlier.regeneration[kind]["realizations"], *drawn["realizations"]})
                regeneration[kind] = {**drawn, "realizations": numbers}
    plan.store.record_run(plan.recipe.name, recipe, entries, regeneration, plan.borrowed)


def recorded_span(recipe: str) -> str | None:
    """The realizations, as A:B, to which the run of a stored recipe was limited."""
    last = recipe.splitlines()[-1]
    return last.removeprefix(_LIMITED) if last.startswith(_LIMITED) else None
