"""Standard products, joint analyses and external maps, from recipes."""

import healpy as hp
import numpy as np
import pytest
import xarray as xr
import yaml

import cubesep
from cubesep.errors import InputError
from cubesep.pipeline.run import make_plan
from tests.helpers import CHANNELS, high_latitude, null_skies, write_map

ANALYSES = {"one_point": {}, "n_point": {"nside": 4}, "templates": {}}


def simulated(folder, **changes):
    channels = {name: {"freq_ghz": freq, "fwhm_arcmin": fwhm} for name, (freq, fwhm) in CHANNELS.items()}
    return {
        "store": str(folder / "store"),
        "channels": channels,
        "depth_uk_arcmin": 100,
        "simulate": {"nside": 16, "realizations": 8, "foregrounds": ["dust"], "components": "all"},
        "methods": ["nilc"],
        **changes,
    }


def test_a_run_makes_the_standard_products_and_every_analysis_as_python_does(tmp_path, client):
    write_map(tmp_path / "haslam.fits", np.float32(1 + high_latitude(16) * np.arange(3072)), unit="K km/s")
    write_map(tmp_path / "weights.fits", np.linspace(0.2, 1, 3072), unit=None)
    own = {
        "templates": {"channels": ["353-143"], "maps": {"haslam": {"path": "haslam.fits", "fwhm_arcmin": 60}}},
        "n_point": {"nside": 4, "weights": "weights.fits"},
    }
    recipe = simulated(
        tmp_path,
        methods={"nilc": {}, "plain": {"method": "nilc", "covariance": "local"}},
        output={"high_pass": [3, 6], "polarization": {"nside": 8, "fwhm_arcmin": 1000}, "resolutions": [4], "eb": True},
        analyses={**ANALYSES, **own, "comparison": {}, "common_mask": {}},
    )
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(recipe))
    cubesep.run(tmp_path / "job.yaml", quiet=True)
    catalog = cubesep.open_catalog(tmp_path / "store")

    def read(*names):
        return [catalog[name].read().compute(scheduler="synchronous") for name in names]

    def same(name, expected, variable):
        np.testing.assert_allclose(
            read(name)[0][variable], expected[variable].compute(scheduler="synchronous"), 1e-3, 1e-5
        )

    cubes, (common, haslam) = read("cmb_nilc", "mc_cmb_nilc", "mc_noise_nilc"), read("common_mask", "correlated_haslam")
    for kind, cube in zip(("cmb", "mc_cmb", "mc_noise"), cubes, strict=True):
        polarized = cubesep.downgrade(cube, 8, 1000)
        same(f"{kind}_pol_nilc", polarized, "maps")
        same(f"{kind}_n4_nilc", cubesep.downgrade(cube, 4), "maps")
        same(f"{kind}_eb_n4_nilc".removeprefix("cmb_"), cubesep.eb_maps(cube, 4), "maps")
    assert not read("eb_nilc")[0]["transfer"][:, :4].any()
    same("n_point_nilc", cubesep.NPoint(nside=4).run(*cubes, mask=common, weights=np.linspace(0.2, 1, 3072)), "value")
    templates = cubesep.Templates(channels="353-143").run(
        *cubes, mask=common, sky=catalog.sky(), maps={"haslam": haslam}
    )
    same("templates_nilc", templates, "r")
    one_point, comparison = read("one_point_plain", "comparison")
    assert one_point["component"].values.tolist() == ["none", "dust", "all"]
    np.testing.assert_allclose(one_point["component_value"].sel(component="all"), one_point["value"], 1e-3, 1e-3)
    np.testing.assert_allclose(one_point["f_sky"][:, 0], common["f_sky"].sel(variant="sources"))
    assert comparison["pair"].values.tolist() == ["nilc - plain", "nilc - input", "plain - input"]
    assert 0 < comparison["difference_rms"].sel(pair="nilc - input", stokes="I") < 0.2 * comparison["std"][0, 0, 0, 0]

    (tmp_path / "again.yaml").write_text(catalog.recipe())
    assert not any(cubesep.run(tmp_path / "again.yaml", quiet=True).values())

    old = {"store": str(tmp_path / "store"), "product": "job/cmb_plain"}
    cubesep.run(
        simulated(tmp_path, output={"high_pass": [3, 6]}, external={"old": old}, analyses=["comparison", "one_point"])
        | {"report": False},
        quiet=True,
    )
    against = cubesep.open_catalog(tmp_path / "store")["comparison"].read()
    np.testing.assert_allclose(
        against["difference"].sel(pair="nilc - old")[1:], comparison["difference"][0, 1:], atol=1e-5
    )


def test_analyses_give_the_same_without_storing_the_ensembles(tmp_path, client):
    recipe = simulated(tmp_path, analyses=ANALYSES, rescale={"noise": 1.1}, report=False)
    lean = recipe | {"store": str(tmp_path / "lean"), "output": {"store_ensembles": False, "resolutions": [4]}}
    for one in (recipe, lean):
        cubesep.run(one, quiet=True)
    stored, streamed = (cubesep.open_catalog(one["store"]) for one in (recipe, lean))
    assert {one.metadata["nside"] for one in streamed.search(realizations=8).values() if "stokes" in one.metadata} == {
        4
    }
    assert not list((tmp_path / "lean/products").glob("mc_noise-*"))
    for name in ANALYSES:
        found = [catalog[f"{name}_nilc"].read()["ensemble"].compute() for catalog in (stored, streamed)]
        xr.testing.assert_allclose(*found, rtol=1e-3, atol=1e-6)


def write_external(folder):
    cmb, noise = null_skies(1, 9, 8)
    write_map(folder / "cmb.fits", (cmb[0] + noise[0]) * 1e-6, unit="K_CMB", nested=True)
    write_map(folder / "mask.fits", high_latitude(8).astype(np.float32), unit=None)
    for n in range(1, 9):
        write_map(folder / f"sim_{n}.fits", cmb[n] + noise[n])
    files = {"maps": str(folder / "cmb.fits"), "mask": str(folder / "mask.fits"), "fwhm_arcmin": 1280}
    return cmb + noise, files | {"monte_carlo": {"cmb": str(folder / "sim_{realization}.fits")}}


def test_someone_elses_map_and_ensemble_are_analysed_from_files(tmp_path, client):
    skies, files = write_external(tmp_path)
    bare = {key: files[key] for key in ("maps", "fwhm_arcmin")} | {"depth_uk_arcmin": 100, "high_pass": [3, 6]}
    recipe = {
        "store": str(tmp_path / "store"),
        "external": {"theirs": files, "bare": bare},
        "analyses": {"n_point": {"bins": 5}},
    }
    cubesep.run(recipe | {"simulate": {"realizations": 8}}, quiet=True)
    catalog = cubesep.open_catalog(tmp_path / "store")
    cmb = cubesep.cmb_from_arrays(skies[0], 1280, mask=high_latitude(8))
    expected = cubesep.NPoint(bins=5).run(cmb, cubesep.cmb_ensemble_from_arrays(skies[1:], cmb)).compute()
    np.testing.assert_allclose(catalog["n_point_theirs"].read()["chi2"], expected["chi2"], 1e-2)
    assert "run/mc_noise_theirs" not in catalog.keys()  # noqa: SIM118
    for kind in ("cmb", "noise"):
        maps = catalog[f"mc_{kind}_bare"].read()["maps"].values.reshape(-1, 3, 768)[0]
        power = hp.anafast(maps, lmax=12)[1]
        assert power[2:4].max() < 1e-3 * power[6:].mean()


@pytest.mark.parametrize(
    ("changes", "own", "message"),
    [
        ({}, {"fwhm_arcmin": None}, "give `maps` and `fwhm_arcmin`"),
        ({}, {"monte_carlo": None}, "needs mc_cmb_theirs"),
        ({}, {"store": "elsewhere"}, "no other key"),
        ({"analyses": ["n_point"]}, {}, "needs 10 or more realizations"),
        ({"analyses": ["templates"]}, {}, "templates needs the sky"),
        ({"analyses": {"one_point": {"weights": "mask.fits"}}}, {}, "unknown key 'weights'"),
        ({"analyses": {"common_mask": {"methods": "their"}}}, {}, "did you mean 'theirs'"),
        ({"output": {"polarization": 16}}, {}, "up to the map's 8"),
    ],
)
def test_a_faulty_recipe_is_refused_before_anything_runs(tmp_path, no_compute, changes, own, message):
    external = {"theirs": write_external(tmp_path)[1] | own}
    with no_compute(), pytest.raises(InputError, match=message):
        make_plan({"store": str(tmp_path / "store"), "external": external, "analyses": ["one_point"]} | changes)


def test_an_external_ensemble_at_another_nside_is_refused(tmp_path):
    files = write_external(tmp_path)[1]
    write_map(tmp_path / "cmb.fits", np.ones((3, 3072), np.float32))
    with pytest.raises(InputError, match="differs from the CMB map in Nside"):
        make_plan({"store": str(tmp_path / "store"), "external": {"theirs": files}, "analyses": ["one_point"]})


def planck_2018(data, folder, realizations, analyses):
    maps = data / "planck2018_cmb_n128"
    mask = {"path": str(maps / "com_mask_cutoff_0.9_nside_128.fits")}
    methods = ("commander", "nilc", "sevem", "smica")
    form = {"fwhm_arcmin": 60, "unit": "uK_CMB", "mask": mask}
    external = {name: {"maps": str(maps / f"map_{name}_nside_128.fits"), **form} for name in methods}
    recipe = {"store": str(folder), "external": external, "simulate": {"realizations": realizations}}
    cubesep.run(recipe | {"analyses": analyses, "output": {"store_ensembles": False}}, quiet=True)
    catalog = cubesep.open_catalog(folder)
    return catalog, lambda name: xr.concat(
        [catalog[f"{name}_{method}"].read() for method in methods], "method", data_vars="all"
    ).compute()


@pytest.mark.validation
def test_the_official_planck_maps_agree_and_have_a_low_variance(data, tmp_path, client):
    haslam = {"path": str(data / "templates_n128/h408_dgsm_128_1deg.fits"), "fwhm_arcmin": 60}
    analyses = {
        "one_point": {"nsides": [64, 32, 16]},
        "n_point": {"nside": 16},
        "templates": {"maps": {"haslam": haslam}},
    }
    catalog, of_all = planck_2018(data, tmp_path, 1000, analyses | {"comparison": {}})
    one_point, n_point, templates = map(of_all, analyses)
    tails = one_point["lower_tail"].sel(statistic="variance")
    apart = [
        ((one[name].max("method") - one[name].min("method")) / one["ensemble"][0].std("realization")).max().item()
        for one, name in ((one_point, "value"), (n_point, "value"), (templates, "r"))
    ]
    rms = catalog["comparison"].read()["difference_rms"].compute()
    print(f"lower tails {tails.min().item()} to {tails.max().item()}; apart by at most {np.round(apart, 2)} σ")
    assert (tails < 0.05).all() and max(apart) < 1 and np.ptp(n_point["pte"].values, axis=0).max() < 0.15
    assert (abs(templates["r"]) < 2 * templates["sigma"]).all()
    with_smica = [pair for pair in rms["pair"].values if "smica" in pair]
    np.testing.assert_allclose(rms.sel(pair=with_smica), 1.6, atol=0.15)  # as `real_sky_score` gives
