"""Each feature as a recipe, as a Python call on a catalog, and as a peer's work on the same maps."""

import io
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace

import healpy as hp
import numpy as np

import cubesep
from benchmarks.n_point import treecorr_two_point
from benchmarks.runs import METHODS, one_thread_client
from benchmarks.skies import Case
from benchmarks.spectra import namaster
from benchmarks.speed import cpu_seconds
from cubesep.sphere.masks import apodized

REALIZATIONS = 20
_LEAST_NSIDE_FOR_PARAMETERS = 256


@dataclass(frozen=True)
class Feature:
    """`command` is a recipe that asks for this one thing more than the store holds, or the words after `cubesep`.

    `python` and `peer` take the store's catalog. A peer gives its own CPU seconds.
    """

    name: str
    command: dict | list
    python: Callable | None
    peer: tuple[str, Callable] | None = None


def timed(work):
    return lambda cat: cpu_seconds(work(cat))[0]


def _sky_maps(cat):
    return {name: cube["maps"].values[0] for name, cube in cat.sky().children.items()}


def _cleaned(cat):
    return [cat[f"{kind}_nilc"].read() for kind in ("cmb", "mc_cmb", "mc_noise")]


def _skies(cat):
    return [cat["cmb_nilc"].read()["maps"].values[0]] * (1 + 2 * REALIZATIONS)


def _cmbs(cat):
    return {method: cat[f"cmb_{method}"].read() for method in METHODS}


def separations(nside):
    def separation(label, kind, peer=None, **options):
        def python(cat):
            return kind(**options).fit(cat.sky()).apply(cat.sky())

        return Feature(label, {"methods": {label: {"method": kind.method, **options}}}, python, peer)

    def broom(label, fields, **options):
        def seconds(cat):
            fitted, channels = cat.solution(label).dataset, simulation(nside).observing("planck2015")
            lmax, fwhm = fitted.attrs["lmax"], fitted.attrs["fwhm_arcmin"]
            case, peaks = Case(channels, _sky_maps(cat), nside, lmax, fwhm, 0), fitted["ell_peak"].values.tolist()
            return sum(case.broom(field, [*peaks, lmax], 0.001, **options)[1] for field in fields)

        return "BROOM", seconds

    nulled = {"polarization": False, "deproject": ["tsz"]}
    return [
        separation("constrained", cubesep.NILC, broom("constrained", ["T"], deproject=["tsz"]), **nulled),
        separation("hilc", cubesep.HILC),
        separation("ilc", cubesep.ILC),
        separation("gnilc", cubesep.GNILC),
        separation("nilc", cubesep.NILC, broom("nilc", ["T", "QU"])),
        separation("smica", cubesep.SMICA),
        separation("commander", cubesep.Commander),
        # Beside Commander, SEVEM takes its CO, and would otherwise be fitted again for the comparisons.
        replace(separation("sevem", cubesep.SEVEM), command={"methods": ["commander", "sevem"]}),
    ]


def simulation(nside):
    return cubesep.Simulation(nside=nside, beam_scale=512 / nside, splits=[], seed=211)


def ensembles_and_products(nside):
    def ensembles(cat):
        drawn = [simulation(nside).monte_carlo(kind, "planck2015", range(REALIZATIONS)) for kind in ("cmb", "noise")]
        return [cat.solution("nilc").apply(one) for one in drawn]

    def healpy_downgrade(cat):
        skies, coarse = _skies(cat), nside // 4
        return lambda: [hp.alm2map(hp.map2alm(one, 3 * coarse - 1), coarse) for one in skies]

    def healpy_eb(cat):
        skies, lmax = _skies(cat), cat["cmb_nilc"].read().attrs["lmax"]
        return lambda: [hp.alm2map(hp.map2alm(one, lmax)[1:], nside, pol=False) for one in skies]

    return [
        Feature("ensembles through NILC", {}, ensembles),
        Feature(
            "downgrade",
            {"output": {"resolutions": [nside // 4]}},
            lambda cat: [cubesep.downgrade(one, nside // 4) for one in _cleaned(cat)],
            ("healpy", timed(healpy_downgrade)),
        ),
        Feature(
            "E and B maps",
            {"output": {"eb": True}},
            lambda cat: [cubesep.eb_maps(one) for one in _cleaned(cat)],
            ("healpy", timed(healpy_eb)),
        ),
    ]


def with_splits(nside):
    def halves(cat):
        sky = simulation(nside).model_copy(update={"splits": ("hm",)}).sky("planck2015")
        return cubesep.halves(cubesep.NILC().fit(sky).apply(sky))

    simulate = simulation(nside).model_dump(mode="json", exclude_unset=True) | {"splits": ["hm"]}
    recipe = {"simulate": simulate, "methods": ["nilc"]}
    drawn = recipe | {"simulate": simulate | {"realizations": 3}, "analyses": ["mismatch"]}

    def mismatch(cat):
        ensembles = (cat.solution("nilc").apply(cat.monte_carlo(kind)) for kind in ("cmb", "noise"))
        return cubesep.Mismatch().run(cat["cmb_nilc"].read(), *ensembles)

    return [
        Feature("simulate, NILC and halves", recipe, halves),
        Feature("3 realizations and mismatch", drawn, mismatch),
    ]


def comparisons():
    return [
        Feature(
            "common_mask",
            {"analyses": ["common_mask"]},
            lambda cat: cubesep.CommonMask().run(_cmbs(cat), sky=cat.sky()),
        ),
        Feature(
            "comparison", {"analyses": ["common_mask", "comparison"]}, lambda cat: cubesep.Comparison().run(_cmbs(cat))
        ),
    ]


def analyses(nside, namaster_python):
    def analysis(kind, peer=None, name=None, keywords=lambda _: {}, **options):
        def python(cat):
            return kind(**options).run(*_cleaned(cat), **keywords(cat))

        return Feature(name or kind.analysis, {"analyses": {kind.analysis: options}}, python, peer)

    def treecorr(cat):
        cmb = cubesep.downgrade(_cleaned(cat)[0], coarse).compute()
        maps, kept = cmb["maps"].values[0], cmb["mask"].values[0]
        return (1 + REALIZATIONS) * cpu_seconds(lambda: treecorr_two_point(maps, kept, 60 * coarse // 64))[0]

    def namaster_seconds(cat):
        cmb = _cleaned(cat)[0].compute()
        weights = np.array([apodized(mask, 6 * cmb.attrs["fwhm_arcmin"]) for mask in cmb["mask"].values])
        found = namaster(namaster_python, cmb, weights, cat["spectra_nilc"].read())
        return float(found["first_seconds"] + REALIZATIONS * found["further_seconds"])

    coarse, only_tt = min(16, nside // 4), {"lmax_ee": []}
    parameters = Feature(
        "parameters",
        {"analyses": {"spectra": {}, "parameters": only_tt}},
        lambda cat: cubesep.Parameters(**only_tt).run(cat["spectra_nilc"].read()),
    )
    return [
        analysis(cubesep.OnePoint),
        analysis(cubesep.NPoint, ("TreeCorr", treecorr), "two-point", nside=coarse, shapes=["two_point"]),
        analysis(cubesep.NPoint, nside=coarse),
        analysis(cubesep.Templates, keywords=lambda cat: {"sky": cat.sky()}, channels=["857"]),
        analysis(cubesep.PowerSpectra, ("NaMaster", namaster_seconds)),
        *[parameters] * (nside >= _LEAST_NSIDE_FOR_PARAMETERS),
        analysis(cubesep.TensorRatio),
        analysis(cubesep.FNL, fields=["TE"], lmax=nside),
        analysis(cubesep.LensingB),
    ]


def skies(nside, folder):
    """The first makes the sky that all the others take. The second, which reads FITS files, has a store of its own."""
    files = {name: folder / f"sky_{name}.fits" for name in cubesep.preset("planck2015")}
    for name, cube in simulation(nside).sky("planck2015").compute().children.items():
        hp.write_map(files[name], cube["maps"].values[0].squeeze(), column_units="uK_CMB", dtype=np.float32)
    recipe = {"instrument": "planck2015", "maps": str(folder / "sky_{channel}.fits"), "report": False}

    def ingest(cat):
        with one_thread_client(processes=False, protocol="tcp://"):
            cubesep.run(recipe, store=f"{cat.url}-{uuid.uuid4().hex}", quiet=True)

    def read(_):
        return lambda: [hp.read_map(file, None) for file in files.values()]

    drawn = Feature("simulate", {}, lambda _: simulation(nside).sky("planck2015"))
    return drawn, Feature("ingest", recipe, ingest, ("healpy", timed(read)))


def commands(folder):
    def export(cat):
        cubesep.export_fits(_cleaned(cat)[0], folder / "python.fits", overwrite=True)

    def write(cat):
        maps = _skies(cat)[0]
        return lambda: hp.write_map(
            folder / "healpy.fits", hp.reorder(maps, r2n=True), nest=True, dtype=np.float32, overwrite=True
        )

    file = folder / "command.fits"
    return [
        Feature("export", ["export", "STORE", "cmb_nilc", file, "--overwrite"], export, ("healpy", timed(write))),
        Feature("catalog", ["catalog", "STORE"], lambda cat: repr(cubesep.open_catalog(cat.url))),
        Feature("verify", ["verify", "STORE"], None),
        Feature("a rerun with nothing to do", ["rerun", "STORE"], lambda cat: cubesep.rerun(cat.url, quiet=True)),
        Feature("--help", ["--help"], None),
    ]


def in_order(nside, folder, namaster_python):
    """Every feature, each with its whole recipe."""
    simulate = simulation(nside).model_dump(mode="json", exclude_unset=True)
    sky = {"instrument": "planck2015", "simulate": simulate, "report": False}
    four = sky | {"methods": METHODS}
    drawn = sky | {"methods": ["nilc"], "simulate": simulate | {"realizations": REALIZATIONS}}
    report = Feature("report", {"analyses": ["common_mask", "comparison"], "report": True}, _figures)
    simulated, ingest = skies(nside, folder)
    for context, features in (
        ({}, [ingest]),
        (sky, [*with_splits(nside), simulated, *separations(nside)]),
        (four, [*comparisons(), report]),
        (drawn, [*ensembles_and_products(nside), *analyses(nside, namaster_python)]),
    ):
        yield from (replace(one, command=context | one.command) for one in features)
    yield from commands(folder)


def _figures(cat):
    for figure in (cubesep.plot_maps(_cmbs(cat)), cubesep.plot_differences(cat["comparison"].read())):
        figure.savefig(io.BytesIO())
