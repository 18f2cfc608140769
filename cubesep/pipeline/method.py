"""One method fitted to one sky, as products."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import xarray as xr

from cubesep.cube.schema import as_tree
from cubesep.pipeline.product import Product
from cubesep.separators.base import Separator
from cubesep.separators.solution import Role
from cubesep.store.records import digest


class Method:
    """`arrays` holds the product behind each array option, by its keys. Each product has one variable."""

    def __init__(
        self, label: str, separator: Separator, sky: Sequence[Product], arrays: Mapping[tuple[str, ...], Product]
    ) -> None:
        self._label, self._separator, self._sky = label, separator, _by_name(sky)

        def fit(_: None, *inputs: xr.Dataset) -> xr.Dataset:
            options: dict[str, Any] = {}
            for (*parents, key), dataset in zip(arrays, inputs[len(sky) :], strict=True):
                place = options
                for parent in parents:
                    place = place.setdefault(parent, {})
                [place[key]] = dataset.data_vars.values()
            return separator.model_copy(update=options).fit(as_tree(inputs[: len(sky)]), compute=False).dataset

        stage = "refit" if any(one.stage == "clean" for one in arrays.values()) else "fit"
        self.solution = self.product("solution", stage, fit, [*self._sky, *arrays.values()], is_fit=True)
        self.solution.settings["arrays"] = [list(keys) for keys in arrays]
        self.solution.summary = lambda dataset: separator.solution_type(dataset).summary()

    def product(
        self, kind: str, stage: str, make: Any, inputs: Sequence[Product], component: str = "", **more: Any
    ) -> Product:
        separator = self._separator
        settings = {"method": separator.method, "version": separator.version, **separator.model_dump(mode="json")}
        described = {
            "method": separator.method,
            "label": self._label,
            **({"component": component} if component else {}),
        }
        name = "_".join(filter(None, (kind, component, self._label)))
        late = stage == "clean" and self.solution.stage == "refit"
        return Product(name, kind, "reclean" if late else stage, make, settings, inputs, described=described, **more)

    def applied(self, kind: str, stage: str, cubes: Sequence[Product], component: str = "") -> Product:
        role: Role = "component" if component else "simulation" if cubes[0].tokens else "sky"

        def apply(_: Any, solution: xr.Dataset, *opened: xr.Dataset) -> xr.Dataset:
            return self._separator.solution_type(solution).apply(as_tree(opened), role=role)

        cubes = _by_name(cubes)
        tokens = cubes[0].tokens and {n: digest([(cube.tokens or {})[n] for cube in cubes]) for n in cubes[0].tokens}
        return self.product(kind, stage, apply, [self.solution, *cubes], component, tokens=tokens)

    def own_products(self) -> dict[str, Product]:
        """What only this method makes."""

        def make(name: str, _: None, solution: xr.Dataset, *sky: xr.Dataset) -> xr.Dataset:
            return self._separator.solution_type(solution).product(name, as_tree(sky))

        products = {}
        for name, kind in self._separator.solution_type(self.solution.preview).product_kinds().items():
            product = products[name] = self.product(kind, "clean", partial(make, name), [self.solution, *self._sky])
            product.name, product.settings["product"] = f"{name}_{self._label}", name
        return products


def _by_name(cubes: Sequence[Product]) -> list[Product]:
    """So that the order of the channels changes no key."""
    return sorted(cubes, key=lambda cube: cube.name)
