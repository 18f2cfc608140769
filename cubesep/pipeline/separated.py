"""The products of one method on one sky."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cubesep.cube.splits import halves, pairs_of
from cubesep.errors import InputError
from cubesep.pipeline.method import Method
from cubesep.pipeline.product import Cleaned, Product
from cubesep.pipeline.recipe import Recipe
from cubesep.pipeline.sources import Sources

_TAKEN_KINDS = ("sky", "fiducial", "mc", "solution", "halves", "component", "mask", "variance", "spectra")


def method_products(
    recipe: Recipe, label: str, sources: Sources, earlier: Sequence[Product]
) -> tuple[list[Product], list[Cleaned]]:
    """The method on the sky and, if there is one, on the fiducial simulation. Both take the same ensembles.

    It may borrow from the `earlier` products of other methods on the same sky.
    """
    separator = recipe.separator(label)[0]
    skies = {label: sources.sky, **({f"{label}_fiducial": sources.fiducial} if sources.fiducial else {})}
    lent = {kind for other in recipe.methods for kind in recipe.separator(other)[0].borrows.values()}
    products: list[Product] = []
    cleaned = []
    observed: dict[tuple[str, ...], Product] = {}
    for name, sky in skies.items():
        borrowed: dict[tuple[str, ...], Product] = {
            (option,): product
            for option, kind in separator.borrows.items()
            for product in reversed(earlier)
            if product.kind == kind and "product" in product.settings and product.inputs[-1] in sky
        }
        method = Method(name, separator, sky, borrowed | sources.method_arrays[label] | observed)
        if name == label and sources.fiducial:  # that is cut as the real sky is
            observed = {("footprint",): method.footprint()}
        own = [one for one in method.own_products().values() if recipe.output.method_products or one.kind in lent]
        products += [method.solution, *own]
        known = sources.components if name == list(skies)[-1] else {}  # components are those of the simulation
        for output in method.unrun.outputs():
            one = _cleaned(method, output, sky, sources, known)
            products += [*one.by_kind.values(), *one.components.values()]
            cleaned.append(replace(one, label="_".join(filter(None, (output, name))), is_fiducial=name != label))
        if separator.refit and name == list(skies)[-1]:
            if not {"cmb", "noise"} <= set(known) & set(sources.ensembles):
                raise InputError(
                    f"methods.{label}.refit needs both ensembles, and a simulated sky with its cmb and noise: "
                    "add `simulate: {realizations: 20}`, with `fiducial: true` beside real maps"
                )
            parts = [group[kind] for group in (known, sources.ensembles) for kind in ("cmb", "noise")]
            products += method.refits(sky, parts, sources.masks)
    return products, cleaned


def _cleaned(
    method: Method, output: str, sky: Sequence[Product], sources: Sources, known: Mapping[str, Sequence[Product]]
) -> Cleaned:
    target = method.unrun.target
    if target.partition("_")[0] in _TAKEN_KINDS:
        raise InputError(f"a component named {target} would name products of another kind: rename it")
    by_kind = {target: method.applied(target, "clean", sky, output)}
    if pairs_of(by_kind[target].preview):
        by_kind["halves"] = method.product(
            "halves", "halves", lambda _, one: halves(one), [by_kind[target]], "", output
        )
    for kind, cubes in sources.ensembles.items():
        by_kind[f"mc_{kind}"] = method.applied(f"mc_{kind}", "propagate", cubes, output)
    components = {name: method.applied("component", "clean", cubes, output, name) for name, cubes in known.items()}
    return Cleaned("", by_kind, components, target=target)
