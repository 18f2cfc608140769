"""The products of one method on one sky."""

from __future__ import annotations

from collections.abc import Sequence

from cubesep.cube.splits import halves, pairs_of
from cubesep.pipeline.method import Method
from cubesep.pipeline.product import Cleaned, Product
from cubesep.pipeline.recipe import Recipe
from cubesep.pipeline.sources import Sources


def method_products(
    recipe: Recipe, label: str, sources: Sources, earlier: Sequence[Product]
) -> tuple[list[Product], list[Cleaned]]:
    """The method on the sky and, if there is one, on the fiducial simulation. Both take the same ensembles.

    It may borrow from the `earlier` products of other methods on the same sky.
    """
    separator = recipe.separator(label)[0]
    skies = {label: sources.sky, **({f"{label}_fiducial": sources.fiducial} if sources.fiducial else {})}
    products: list[Product] = []
    cleaned = []
    for name, sky in skies.items():
        borrowed: dict[tuple[str, ...], Product] = {
            (option,): product
            for option, kind in separator.borrows.items()
            for product in reversed(earlier)
            if product.kind == kind and product.inputs[-1] in sky
        }
        method = Method(name, separator, sky, borrowed | sources.method_arrays[label])
        by_kind = {"solution": method.solution, "cmb": method.applied("cmb", "clean", sky)}
        if pairs_of(by_kind["cmb"].preview):
            by_kind["halves"] = method.product("halves", "halves", lambda _, cmb: halves(cmb), [by_kind["cmb"]])
        by_kind |= {
            f"mc_{kind}": method.applied(f"mc_{kind}", "propagate", cubes) for kind, cubes in sources.ensembles.items()
        }
        products += [*by_kind.values(), *method.own_products().values()]
        known = sources.components if name == list(skies)[-1] else {}  # components are those of the simulation
        components = {one: method.applied("component", "clean", cubes, component=one) for one, cubes in known.items()}
        products += components.values()
        cleaned.append(Cleaned(name, by_kind, components, is_fiducial=name != label))
    return products, cleaned
