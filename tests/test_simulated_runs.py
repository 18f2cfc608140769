"""Recipes that simulate: a whole sky, or ensembles and a fiducial sky beside real maps."""

import numpy as np
import pytest
import xarray as xr
import yaml

import cubesep
from tests.helpers import (
    CHANNELS,
    command,
    edit_recipe,
    most_bytes_held,
    rms,
    small_channels,
    small_inputs,
    write_map,
    write_project,
)
from tests.test_pipeline import computed, product

pytestmark = pytest.mark.usefixtures("client")


def simulated(tmp_path, simulate, **more):
    recipe = {"store": "store", "instrument": "wmap9", "simulate": {"nside": 16, "beam_scale": 10, **simulate}, **more}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(recipe | {"report": False}))
    return tmp_path / "job.yaml"


def test_an_ensemble_is_not_stored_but_drawn_again_and_grows_by_what_is_new(tmp_path):
    recipe = simulated(tmp_path, {"realizations": 10}, methods=["nilc"], cosmology={"r": 0.5}, ell_knee=10)
    assert not any(name.startswith("sky_mc") for name in computed(recipe))
    recipe = simulated(tmp_path, {"realizations": 30}, methods=["nilc"], cosmology={"r": 0.5}, ell_knee=10)
    assert command("run", recipe, "--dry-run").stdout.count("compute 20 of 30 realizations") == 2
    assert computed(recipe) == {"mc_cmb_nilc", "mc_noise_nilc"}
    catalog = cubesep.open_catalog(tmp_path / "store")
    direct = cubesep.Simulation(nside=16, beam_scale=10, realizations=30, cosmology={"r": 0.5})
    channels = [channel.changed(ell_knee=10) for channel in cubesep.preset("wmap9").values()]
    for kind in ("cmb", "noise"):
        np.testing.assert_array_equal(
            catalog.monte_carlo(kind)["V"]["maps"], direct.monte_carlo(kind, channels)["V"]["maps"]
        )
        xr.testing.assert_allclose(
            catalog.solution("nilc").apply(catalog.monte_carlo(kind)), catalog[f"mc_{kind}_nilc"].read()
        )


def test_with_no_methods_the_ensembles_are_stored_and_outlive_a_change_of_foregrounds(tmp_path):
    assert "sky_mc_noise_W" in computed(simulated(tmp_path, {"realizations": 3}))
    changed = computed(simulated(tmp_path, {"realizations": 3, "foregrounds": ["dust"]}))
    assert changed == {f"sky_{band}" for band in cubesep.preset("wmap9")}


def test_components_add_up_through_the_solution(tmp_path):
    options = {"components": "all", "foregrounds": ["dust", "radio_sources"], "cmb": "lensed", "splits": []}
    computed(simulated(tmp_path, options, methods=["nilc"]))
    catalog = cubesep.open_catalog(tmp_path / "store")
    parts = [one.read()["maps"].values for one in catalog.search(kind="component").values()]
    assert len(parts) == 4
    np.testing.assert_allclose(sum(parts), catalog["cmb_nilc"].read()["maps"], atol=0.01)
    assert catalog.component("dust")["W"]["maps"].values[0, 0].mean() > 10
    assert catalog["unlensed_cmb"].read()["potential"].values.any()


def test_templates_and_variance_maps_come_from_files(tmp_path):
    write_map(tmp_path / "synch.fits", np.full(768, 2.0), "mK_RJ", ["T"])
    write_map(tmp_path / "variance.fits", np.full(3072, 9e-6), "mK^2", ["VARIANCE"])
    templates = {"synchrotron": {"path": "synch.fits", "freq_ghz": 22.8}}
    recipe = simulated(
        tmp_path, {"templates": templates, "components": ["synchrotron"], "realizations": 4, "store_ensembles": False}
    )
    edit_recipe(recipe, channels={"Q": {"variance": "variance.fits"}})
    computed(recipe)
    catalog = cubesep.open_catalog(tmp_path / "store")
    np.testing.assert_allclose(catalog.component("synchrotron")["K"]["maps"][0, 0], 2000 * 1.01351, rtol=1e-3)
    noise = catalog.monte_carlo("noise")["Q"]["maps"].values[:, 0]
    np.testing.assert_allclose([rms(noise[:, 0]), rms(noise[:, 1:])], [3, 3 * np.sqrt(2)], rtol=0.03)
    searched = catalog.search(kind="sky", channel="Q").monte_carlo("noise")
    assert list(searched.children) == ["Q"]
    np.testing.assert_array_equal(searched["Q"]["maps"][:, 0], noise)
    edit_recipe(recipe, channels={"V": {"variance": "variance.fits"}})
    assert computed(recipe) > {"sky_Q", "sky_V"}


def test_files_beside_a_widened_sky_have_its_beams_and_cosmologies_merge(tmp_path):
    for name in ("V", "W"):
        write_map(tmp_path / f"noise_{name}_0.fits", np.ones((3, 3072)))
    files = {"monte_carlo": {"noise": "noise_{channel}_{realization}.fits"}, "use": ["V", "W"]}
    computed(simulated(tmp_path, {"cosmology": {"H0": 67.32}}, cosmology={"H0": 75, "r": 1}, **files))
    catalog = cubesep.open_catalog(tmp_path / "store")
    np.testing.assert_array_equal(catalog.monte_carlo("noise")["V"]["transfer"], catalog.sky()["V"]["transfer"])
    cosmology = catalog["sky_V"].provenance[0]["settings"]["cosmology"]
    assert (cosmology["H0"], cosmology["r"]) == (67.32, 1)


def test_a_run_says_when_it_has_to_estimate_the_noise(tmp_path):
    recipe = write_project(tmp_path, 0, maps="maps/sky_{channel}_full.fits", simulate={"realizations": 1}, methods=[])
    assert "noise of 030, 100, 143, 353 is a rough estimate" in command("run", recipe).stderr


def test_real_maps_get_a_matching_ensemble_and_a_fiducial_sky_that_shares_it(tmp_path):
    simulate = {"realizations": 5, "fiducial": True, "components": ["cmb"], "seed": 1}
    recipe = write_project(tmp_path, 0, simulate=simulate, analyses=["one_point", "mismatch"])
    made, store = computed(recipe), tmp_path / "store"
    assert made > {"mc_noise_nilc", "mc_noise_nilc_fiducial", "one_point_nilc_fiducial", "component_cmb_nilc_fiducial"}
    catalog = cubesep.open_catalog(store)
    for label in ("nilc", "nilc_fiducial"):
        xr.testing.assert_allclose(
            catalog.solution(label).apply(catalog.monte_carlo("noise")), product(store, f"mc_noise_{label}")
        )
    assert rms(catalog.fiducial()["143"]["maps"] - catalog.sky()["143"]["maps"]) > 10
    true = rms(small_inputs()["noise"]["143"]["maps"][:, 0])
    assert rms(catalog.monte_carlo("noise")["143"]["maps"][:, 0]) == pytest.approx(true, 0.05)
    np.testing.assert_allclose(product(store, "mismatch_nilc")["noise_factor"], 1, atol=0.15)


def test_a_fiducial_sky_and_its_components_come_from_files(tmp_path):
    simulation = cubesep.Simulation(nside=16, seed=6, splits=[])
    trees = {"all": simulation.sky(small_channels()), "dust": simulation.component("dust", small_channels())}
    for part, tree in trees.items():
        for name in CHANNELS:
            write_map(tmp_path / f"ffp/{part}_{name}.fits", tree[name]["maps"].values[0])
    computed(
        write_project(tmp_path, 0, fiducial="ffp/all_{channel}.fits", components={"dust": "ffp/dust_{channel}.fits"})
    )
    expected = cubesep.NILC().fit(trees["all"]).apply(trees["dust"])
    xr.testing.assert_allclose(product(tmp_path / "store", "component_dust_nilc_fiducial"), expected, atol=1e-3)


def test_a_run_reports_the_mismatch_and_rescales_on_request(tmp_path):
    recipe = write_project(
        tmp_path, 0, simulate={"realizations": 8}, depth_uk_arcmin=50, analyses=["mismatch", "one_point"]
    )
    assert "`rescale: {noise: measured}`" in command("run", recipe).stderr
    store = tmp_path / "store"
    before = product(store, "one_point_nilc")["excess_variance"].values[1, 0]
    edit_recipe(recipe, rescale={"noise": "measured", "cmb": 1.013})
    assert computed(recipe) == {"rescaled_noise_nilc", "rescaled_cmb_nilc", "one_point_nilc"}
    np.testing.assert_allclose(
        product(store, "rescaled_cmb_nilc")["maps"], 1.013 * product(store, "mc_cmb_nilc")["maps"], rtol=1e-6
    )
    assert rms(product(store, "rescaled_noise_nilc")["maps"]) / rms(
        product(store, "mc_noise_nilc")["maps"]
    ) == pytest.approx(2, 0.08)
    assert product(store, "one_point_nilc")["excess_variance"].values[1, 0] < before / 2


def test_the_harmonics_that_methods_share_are_not_held_for_every_batch(tmp_path, client):
    recipe = simulated(tmp_path, {"nside": 8, "realizations": 160, "splits": []}, methods=["hilc", "ilc", "smica"])
    cubesep.run(recipe, sky_only=True, quiet=True)
    held = most_bytes_held(client, lambda: cubesep.run(recipe, quiet=True))
    assert 0 < held < 16 * 5 * 3 * 768 * 4  # the maps of one batch
    catalog = cubesep.open_catalog(tmp_path / "store")
    noise = catalog.monte_carlo("noise").isel(realization=[3, 159])
    stored = catalog["mc_noise_smica"].read()["maps"][[3, 159]]
    np.testing.assert_array_equal(stored, catalog.solution("smica").apply(noise)["maps"])
