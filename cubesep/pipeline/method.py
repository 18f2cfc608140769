"""One method fitted to one sky, as products."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import xarray as xr

from cubesep.cube.schema import as_tree, split_maps
from cubesep.pipeline.product import Product
from cubesep.separators.base import Separator
from cubesep.separators.refit import refit, refit_bias
from cubesep.separators.solution import Role
from cubesep.store.records import digest


class Method:
    """`arrays` holds the product behind each array option, by its keys. Each product has one variable."""

    def __init__(
        self, label: str, separator: Separator, sky: Sequence[Product], arrays: Mapping[tuple[str, ...], Product]
    ) -> None:
        self._label, self._separator, self._sky, self._arrays = label, separator, _by_name(sky), arrays

        def fit(_: None, *inputs: xr.Dataset) -> xr.Dataset:
            return self._with_arrays(inputs[len(sky) :]).fit(as_tree(inputs[: len(sky)]), compute=False).to_store()

        stage = "refit" if any(one.stage == "clean" for one in arrays.values()) else "fit"
        self.solution = self.product("solution", stage, fit, [*self._sky, *arrays.values()], is_fit=True)
        self.solution.settings["arrays"] = [list(keys) for keys in arrays]
        self.solution.summary = lambda dataset: separator.solution_type(dataset).summary()
        self.unrun = separator.solution_type(self.solution.preview)

    def footprint(self) -> Product:
        """Where this sky has data. It is known before any fit, and is made anew by the fits that take it."""
        given = [product for keys, product in self._arrays.items() if keys == ("footprint",)]

        def make(_: None, *opened: xr.Dataset) -> xr.Dataset:
            own = {"footprint": opened[-1]["mask"]} if given else {}
            unrun = self._separator.model_copy(update=own).fit(as_tree(opened[: len(self._sky)]), compute=False)
            return unrun.dataset[["footprint"]]

        return self.product("footprint", "sky", make, [*self._sky, *given]).unstored()

    def _with_arrays(self, opened: Sequence[xr.Dataset]) -> Separator:
        options: dict[str, Any] = {}
        for (*parents, key), dataset in zip(self._arrays, opened, strict=True):
            place = options
            for parent in parents:
                place = place.setdefault(parent, {})
            [place[key]] = dataset.data_vars.values()
        return self._separator.model_copy(update=options)

    def product(
        self,
        kind: str,
        stage: str,
        make: Any,
        inputs: Sequence[Product],
        component: str = "",
        output: str = "",
        **more: Any,
    ) -> Product:
        separator = self._separator
        options = separator.model_dump(mode="json", exclude={"refit"}) | ({"output": output} if output else {})
        settings = {"method": separator.method, "version": separator.version, **options}
        described = {
            "method": separator.method,
            "label": self._label,
            **({"component": component} if component else {}),
        }
        name = "_".join(filter(None, (kind, component, output, self._label)))
        late = stage == "clean" and self.solution.stage == "refit"
        return Product(name, kind, "reclean" if late else stage, make, settings, inputs, described=described, **more)

    def applied(self, kind: str, stage: str, cubes: Sequence[Product], output: str, component: str = "") -> Product:
        role: Role = "component" if component else "simulation" if cubes[0].tokens else "sky"

        def apply(_: Any, solution: xr.Dataset, *opened: xr.Dataset) -> xr.Dataset:
            kind, maps = self._separator.solution_type, as_tree(opened)
            fitted = kind.from_store(solution, maps) if role == "sky" else kind(solution)
            return fitted.outputs()[output].apply(maps, role=role)

        cubes = _by_name(cubes)
        return self.product(kind, stage, apply, [self.solution, *cubes], component, output, tokens=_tokens(cubes))

    def refits(
        self, sky: Sequence[Product], parts: Sequence[Sequence[Product]], masks: Mapping[str, Product]
    ) -> list[Product]:
        """`parts` are the CMB and the noise of a simulated `sky`, which leave its foregrounds, and their ensembles."""
        groups = [*map(_by_name, (sky, *parts)), list(self._arrays.values()), list(masks.values())]

        def make(_: Any, solution: xr.Dataset, *opened: xr.Dataset) -> xr.Dataset:
            rest = iter(opened)
            whole, cmb, noise, mc_cmb, mc_noise, arrays, given = ([next(rest) for _ in group] for group in groups)
            foregrounds = [
                one.drop_dims("split").assign(maps=split_maps(one) - split_maps(signal) - split_maps(own))
                for one, signal, own in zip(whole, cmb, noise, strict=True)
            ]
            mask = {name: one["mask"] for name, one in zip(masks, given, strict=True)}
            trees = map(as_tree, (foregrounds, mc_cmb, mc_noise))
            return refit(self._with_arrays(arrays), self._separator.solution_type(solution), *trees, mask=mask)

        inputs, tokens = [self.solution, *itertools.chain(*groups)], _tokens([*groups[3], *groups[4]])
        refits = self.product("mc_refit", "propagate", make, inputs, tokens=tokens)
        refits.settings["masks"], refits.reading_bytes = list(masks), self.solution.memory_bytes
        return [refits, self.product("bias", "analyse", lambda _, one: refit_bias(one), [refits])]

    def own_products(self) -> dict[str, Product]:
        """What only this method makes."""

        def make(name: str, _: None, solution: xr.Dataset, *sky: xr.Dataset) -> xr.Dataset:
            return self._separator.solution_type.from_store(solution, as_tree(sky)).product(name, as_tree(sky))

        products = {}
        for name, kind in self.unrun.product_kinds().items():
            product = products[name] = self.product(kind, "clean", partial(make, name), [self.solution, *self._sky])
            product.name, product.settings["product"] = f"{name}_{self._label}", name
        return products


def _tokens(cubes: Sequence[Product]) -> Mapping[int, str] | None:
    return cubes[0].tokens and {n: digest([(cube.tokens or {})[n] for cube in cubes]) for n in cubes[0].tokens}


def _by_name(cubes: Sequence[Product]) -> list[Product]:
    """So that the order of the channels changes no key."""
    return sorted(cubes, key=lambda cube: cube.name)
