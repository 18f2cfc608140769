"""The analyses of a run's CMB maps: of all the maps of one sky together, and of each against its ensembles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import xarray as xr

from cubesep.cube.schema import as_tree
from cubesep.errors import InputError
from cubesep.pipeline.product import Cleaned, Product
from cubesep.pipeline.recipe import Recipe
from cubesep.pipeline.sources import Sources
from cubesep.stats.base import Analysis, JointAnalysis
from cubesep.stats.common_mask import CommonMask
from cubesep.stats.mismatch import Mismatch, rescale

Keywords = Mapping[str, Mapping[str, Product]]
# How the opened products of each keyword become its argument.
_AS_ARGUMENT: dict[str, Any] = {
    "sky": lambda cubes: as_tree(cubes.values()),
    "truth": lambda cubes: cubes["cmb"],
    "mask": lambda masks: masks.get("common") or {name: one["mask"] for name, one in masks.items()},
    "weights": lambda masks: {name: one["mask"] for name, one in masks.items()},
    **{kind: itemgetter(kind) for kind in ("mc_cmb", "mc_noise", "template")},
}


def analysis_products(recipe: Recipe, cleaned: Sequence[Cleaned], sources: Sources) -> list[Product]:
    analyses = [recipe.analysis(name) for name in sorted(recipe.analyses, key=lambda name: name != CommonMask.analysis)]
    for analysis in analyses:
        if (base := analysis.builds_on()) and all(one.analysis != base.analysis for one in analyses):
            analyses.append(base)
    products: list[Product] = []
    for suffix, sky in (("", sources.sky), ("_fiducial", sources.fiducial)):
        group = [one for one in cleaned if one.is_fiducial == bool(suffix)]
        known = sources.components if suffix or not sources.fiducial else {}
        given = {"mask": sources.masks, "sky": {one.name: one for one in sorted(sky, key=lambda one: one.name)}}
        if "cmb" in known:
            given["truth"] = {"cmb": max(known["cmb"], key=_sharpness)}
        for analysis in analyses if group else ():
            if isinstance(analysis, JointAnalysis):
                cmbs = {one.label.removesuffix(suffix): one.by_kind["cmb"] for one in group}
                products.append(_joint(analysis, suffix, cmbs, given))
                if isinstance(analysis, CommonMask):
                    given = {**given, "mask": {"common": products[-1]}}
        separate = [one for one in analyses if not (isinstance(one, JointAnalysis) or one.builds_on())]
        for one in group:
            # A map that comes only to be compared needs no ensemble, so long as another map has one.
            if not (one.is_external and "mc_cmb" not in one.by_kind and any("mc_cmb" in o.by_kind for o in group)):
                products += _separate(recipe, separate, one, given, sources)
    return products + [made for one in analyses if (base := one.builds_on()) for made in _built(one, base, products)]


def _built(analysis: Analysis, base: Analysis, products: Sequence[Product]) -> Iterator[Product]:
    """One product for each of `base`'s. A real sky's template is that of the same method on the fiducial simulation."""
    by_label = {one.name.removeprefix(f"{base.analysis}_"): one for one in products if one.kind == base.analysis}
    for label, own in by_label.items():
        simulated = by_label.get(f"{label}_fiducial") if "template" in analysis.wants else None
        given = (
            {"template": {"template": simulated}} if simulated and analysis.takes_template(simulated.preview) else {}
        )
        yield _analysed(f"{analysis.analysis}_{label}", analysis, "parameters", given, [own], own.described)


def _sharpness(channel: Product) -> tuple[float, ...]:
    cube = channel.preview
    return cube.sizes["stokes"], cube.attrs["nside"], -cube.attrs["fwhm_arcmin"], cube.attrs["freq_ghz"]


def _joint(analysis: JointAnalysis, suffix: str, cmbs: Mapping[str, Product], given: Keywords) -> Product:
    stage = "mask" if isinstance(analysis, CommonMask) else "compare"
    return _analysed(analysis.analysis + suffix, analysis, stage, {"cmbs": cmbs, **_wanted(analysis, given)}, [], {})


def _separate(
    recipe: Recipe, analyses: Sequence[Analysis], cleaned: Cleaned, given: Keywords, sources: Sources
) -> list[Product]:
    """The mismatch is measured first, and the other analyses take the ensembles after any rescaling."""
    label, products, tested = cleaned.label, [], dict(cleaned.by_kind)

    def analysed(analysis: Analysis, stage: str) -> Product:
        # Someone else's ensemble may hold its noise already.
        excused = ["mc_noise"] * (cleaned.is_external and not isinstance(analysis, Mismatch))
        if lacking := [kind for kind in analysis.needs if kind not in (*tested, *excused)]:
            raise InputError(
                f"analyses.{analysis.analysis} needs {lacking[0]}_{label}: give monte_carlo.cmb and monte_carlo.noise, "
                "or `simulate: {realizations: 100}`"
            )
        own: dict[str, Mapping[str, Product]] = {kind: {kind: product} for kind, product in tested.items()}
        if analysis.takes_components(cleaned.components):
            own["components"] = cleaned.components
        keywords = _wanted(analysis, {**given, **own, **sources.analysis_files.get(analysis.analysis, {})})
        needed = [tested[kind] for kind in analysis.needs if kind in tested]
        return _analysed(f"{analysis.analysis}_{label}", analysis, stage, keywords, needed, tested["cmb"].described)

    # The ensembles are rescaled to the data, not to a simulation that they already match.
    factors = {kind: factor for kind, factor in recipe.rescale if factor is not None and not cleaned.is_fiducial}
    if Mismatch.analysis in recipe.analyses or "measured" in factors.values():
        products.append(analysed(Mismatch(), "match"))
    for kind, factor in factors.items():
        if f"mc_{kind}" not in tested:
            raise InputError(f"rescale.{kind} needs that ensemble: give monte_carlo.{kind}, or simulate it")
        settings = {"version": Mismatch.version, "factor": factor}
        scaling, measured = partial(_rescaled, kind, factor), products[: factor == "measured"]
        rescaled = tested[f"mc_{kind}"].derived(f"rescaled_{kind}", label, "rescale", scaling, settings, *measured)
        tested[f"mc_{kind}"] = rescaled if recipe.output.store_ensembles else rescaled.unstored()
        products.append(rescaled)
    for one in (one for one in analyses if not isinstance(one, Mismatch)):
        products.append(result := analysed(one, "analyse"))
        products += [result.derived(kind, label, "extract", make, None) for kind, make in one.by_products().items()]
    return products


def _rescaled(kind: str, factor: Any, ensemble: xr.Dataset, *measured: xr.Dataset) -> xr.Dataset:
    return rescale(ensemble, measured[0] if measured else factor, kind=kind)


def _wanted(analysis: Analysis, given: Keywords) -> Keywords:
    return {keyword: given[keyword] for keyword in ("mask", *analysis.wants) if given.get(keyword)}


def _analysed(
    name: str,
    analysis: Analysis,
    stage: str,
    keywords: Keywords,
    needed: Sequence[Product],
    described: Mapping[str, Any],
) -> Product:
    def run(_: None, *inputs: xr.Dataset) -> xr.Dataset:
        rest = iter(inputs[len(needed) :])
        opened = {keyword: {key: next(rest) for key in products} for keyword, products in keywords.items()}
        arguments = {keyword: _AS_ARGUMENT.get(keyword, dict)(values) for keyword, values in opened.items()}
        return analysis.run(*inputs[: len(needed)], **arguments)

    given = {keyword: list(products) for keyword, products in keywords.items()}
    return Product(
        name,
        analysis.analysis,
        stage,
        run,
        {"version": analysis.version, "given": given, **analysis.model_dump(mode="json")},
        [*needed, *(one for products in keywords.values() for one in products.values())],
        described=described,
        reading_bytes=analysis.working_bytes(needed[0].preview) if needed else 0,
        summary=lambda result: analysis.summary(result.drop_dims("cell", errors="ignore").compute()),
    )
