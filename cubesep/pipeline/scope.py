"""The part of a plan that one job of an array takes. Such a job computes no statistics and lists nothing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cubesep.errors import InputError
from cubesep.pipeline.product import Product


@dataclass(frozen=True)
class SkyOnly:
    """Whatever needs no realization, the fits above all: done first, it spares each job of the array a fit."""

    def __str__(self) -> str:
        return "--sky-only"

    def products(self, planned: Sequence[Product]) -> list[Product]:
        return [product for product in planned if not any(one.tokens for one in _with_inputs([product]))]

    def numbers(self, product: Product) -> list[int]:
        return []


@dataclass(frozen=True)
class Share:
    """One of `count` runs of consecutive realizations, as equal as they can be."""

    index: int
    count: int

    def __str__(self) -> str:
        return f"--share {self.index}/{self.count}"

    def products(self, planned: Sequence[Product]) -> list[Product]:
        ensembles = [one for one in planned if one.tokens and not any(map(_is_statistic, _with_inputs([one])))]
        if not ensembles:
            raise InputError(
                "--share divides the stored ensembles among jobs, but this recipe stores none: "
                "give it realizations, and leave out `store_ensembles: false`"
            )
        needed = _with_inputs(ensembles)
        return [product for product in planned if product in needed]

    def numbers(self, product: Product) -> list[int]:
        every = sorted(product.tokens or ())
        return every[self.index * len(every) // self.count : (self.index + 1) * len(every) // self.count]


Scope = SkyOnly | Share


def scope_of(share: str | None, *, sky_only: bool) -> Scope | None:
    if share is None:
        return SkyOnly() if sky_only else None
    if sky_only:
        raise InputError("--sky-only is a job of its own, before those that take a --share: give one of them")
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", str(share))
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--share {share}: give I/N for job I of N, counting from 0, as in 0/4 to 3/4")
    return Share(int(match[1]), int(match[2]))


def _is_statistic(product: Product) -> bool:
    return product.tokens is None and any(one.tokens for one in product.inputs)


def _with_inputs(products: Iterable[Product]) -> set[Product]:
    found, new = set(), set(products)
    while new:
        found |= new
        new = {one for product in new for one in product.inputs} - found
    return found
