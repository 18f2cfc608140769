"""Commander, SEVEM and SMICA through recipes, and what they have in common."""

import healpy as hp
import numpy as np
import pytest
from astropy.table import Table

import cubesep
from cubesep.errors import InputError
from cubesep.formats.catalogs import read_catalog
from cubesep.location import as_location
from cubesep.pipeline.recipe import load_recipe
from cubesep.sphere.resample import pixel_means
from tests.helpers import command, edit_recipe, high_latitude, rms, write_map, write_project
from tests.skies import changed_sky, planck_like, residuals

METHODS = [cubesep.Commander, cubesep.SEVEM, cubesep.SMICA]


@pytest.fixture(scope="module")
def sky():
    return planck_like(16, seed=6, splits=[]).sky("planck2015").compute()


def test_a_run_stores_every_methods_products_and_gives_what_python_does(tmp_path, client):
    simulate = {"nside": 16, "beam_scale": 32, "realizations": 2, "components": ["cmb"], "gains": {"100": 1.02}}
    sampling = {"mode": "gibbs", "sampling": {"draws": 4, "burn_in": 0}, "components": ["dust", "synchrotron", "co"]}
    methods = {"sevem": {}, "smica": {}, "commander": sampling}
    recipe = {"store": str(tmp_path), "instrument": "planck2015", "simulate": simulate, "methods": methods}
    cubesep.run(recipe, quiet=True)
    catalog = cubesep.open_catalog(tmp_path)
    own = ["foreground_857_smica", "cleaned_143_sevem", "coefficients_sevem", "sources_sevem", "globals_commander"]
    for name in (*own, "level_t1_commander", "level_p2_commander", "samples_commander"):
        assert all(variable.size for variable in catalog[name].read().compute().values())
    for label in methods:
        stored, solution = catalog[f"cmb_{label}"].read()["maps"].values, catalog.solution(label)
        assert np.allclose(solution.apply(catalog.sky())["maps"], stored, atol=0.02)
        assert np.allclose(
            solution.apply(catalog.monte_carlo("noise"))["maps"], catalog[f"mc_noise_{label}"].read()["maps"], atol=1e-3
        )
    fitted = cubesep.SMICA().fit(catalog.sky()).apply(catalog.sky())
    assert np.allclose(fitted["maps"], catalog["cmb_smica"].read()["maps"], atol=0.1)
    assert np.allclose(catalog["mc_cmb_commander"].read()["maps"], catalog["mc_cmb_smica"].read()["maps"], atol=0.5)
    carbon = pixel_means(catalog["co_commander"].read()["co"].values > 0.5, 16) == 1
    assert carbon.any()
    assert not catalog["cmb_sevem"].read()["mask"].values[1, carbon].any()
    assert not any(cubesep.run(recipe, quiet=True).values())


def test_a_recipe_gives_sevem_its_files_and_reports_a_fit_that_did_not_converge(tmp_path, client):
    recipe = write_project(tmp_path, 0)
    for name in ("030", "100", "143", "353"):
        (tmp_path / f"pccs_{name}.csv").write_text(f"NAME,GLON,GLAT,radius_arcmin\nPKS 1,{int(name) / 2},60,400\n")
    write_map(tmp_path / "holes.fits", high_latitude(16).astype(np.float32), unit=None)
    sevem = {"source_catalogs": {"T": "pccs_{channel}.csv"}, "source_masks": {"P": {"353": "holes.fits"}}}
    edit_recipe(recipe, methods={"sevem": sevem, "smica": {"iterations": 1}})
    result = command("run", recipe)
    assert "solution_smica: the fit of calibration in T" in result.output
    solution = cubesep.open_catalog(tmp_path / "store").solution("sevem")
    listed = solution.catalog().query("not polarized and not after_cleaning")
    assert dict(listed[["channel", "longitude"]].round(3).values) == {"030": 15, "100": 50, "143": 71.5, "353": 176.5}
    assert not solution["kept_3"].values[1, ~high_latitude(16)].any()

    (tmp_path / "pccs_100.csv").write_text("GLON,GLAT\n10,10\n")
    assert cubesep.run(recipe, quiet=True)["solution_sevem"]


@pytest.mark.parametrize(
    "text",
    [
        "GLON,GLAT\n10.5,-20\n30,40\n",
        "\ufeffname;glon;glat\r\nA 1;10.5;−20\r\nB;30;40\r\n",
        "# l b\n10.5 -20\n\n30 40",
        "10.5\t-20\n30\t40\n",
        '"GLAT","GLON","FLUX"\n-20,10.5,3\n40,30,1\n',
    ],
)
def test_catalogs_as_people_save_them(tmp_path, text):
    (tmp_path / "sources.txt").write_bytes(text.encode())
    assert read_catalog(as_location(tmp_path / "sources.txt"), "galactic").tolist() == [[10.5, -20], [30, 40]]


def test_a_catalog_in_another_frame_is_refused(tmp_path):
    Table({"RA": [1.0], "DEC": [2.0]}).write(tmp_path / "sources.fits")
    assert read_catalog(as_location(tmp_path / "sources.fits"), "equatorial").tolist() == [[1, 2]]
    with pytest.raises(InputError, match="has columns RA, DEC, but galactic maps need GLON and GLAT"):
        read_catalog(as_location(tmp_path / "sources.fits"), "galactic")


@pytest.mark.parametrize("method", METHODS)
def test_a_duplicated_channel_is_named(method, sky):
    copied = changed_sky(sky, lambda name, maps: sky["100"]["maps"].values[0] if name == "143" else maps)
    with pytest.raises(InputError, match="covariance of channels 100, 143 is singular"):
        method().fit(copied)


@pytest.mark.parametrize("method", METHODS)
def test_fitting_and_applying_build_graphs_without_computing(method, sky, no_compute):
    with no_compute():
        solution = method(high_pass=[4, 8]).fit(sky, compute=False)
        assert solution.apply(planck_like(16, realizations=3).monte_carlo("noise", "planck2015"))["maps"].chunks
        assert all(solution.product(name, sky).data_vars for name in solution.product_kinds())


@pytest.mark.parametrize("method", [cubesep.NILC, *METHODS])
def test_the_high_pass_filter_is_in_the_maps_and_their_transfer_function(method, sky):
    simulation = planck_like(16, seed=6, splits=[])
    options = {"filter_filled_share": 0, "source_threshold": 1e6} if method is cubesep.SEVEM else {}
    solution = method(high_pass=[6, 12], lmax=24, **options).fit(sky)
    cmb = solution.apply(simulation.component("cmb", "planck2015"), role="simulation")
    assert cmb["transfer"].values[1, 9] == pytest.approx(cmb["transfer"].values[0, 9] / 2, rel=0.05)
    true = simulation.true_cmb(cmb)["maps"].values[1:]
    assert rms((cmb["maps"].values[0, 1:] - true)[:, cmb["mask"].values[1]]) < 0.05 * rms(true)


def test_the_papers_recipe_can_be_planned_for_all_four_methods(tmp_path):
    recipe = tmp_path / "paper.yaml"
    recipe.write_text(command("init", "planck2015").output)
    loaded = load_recipe(recipe)
    sky = cubesep.Simulation(splits=["hr"]).sky("planck2015")
    for label in ("commander", "sevem", "smica"):
        assert loaded.separator(label)[0].fit(sky, compute=False).apply(sky)["maps"].shape == (3, 3, 12 * 2048**2)


def t_error(method, sky, simulation):
    return residuals(simulation, method.fit(sky).apply(sky))[0][0]


@pytest.mark.parametrize("method", METHODS)
def test_the_monopole_and_the_solar_dipole_do_no_harm(method):
    simulation = planck_like(32, seed=3, splits=[], polarization=False)
    sky, dipole = (
        simulation.sky("planck2015").compute(),
        3362 * hp.ang2vec(264, 48, lonlat=True) @ hp.pix2vec(32, range(12288)),
    )
    moving = changed_sky(sky, lambda _, maps: maps + (2.7255e6 + dipole).astype(np.float32))
    assert t_error(method(), moving, simulation) < 1.3 * t_error(method(), sky, simulation)


@pytest.mark.parametrize("method", METHODS)
def test_the_splits_of_a_sky_that_was_fitted_without_them_get_its_offsets(method):
    sky = planck_like(16, seed=3, gains={"100": 1.02}, polarization=False).sky("planck2015").compute()
    solution = method().fit(sky.sel(split=["full"]))
    full, *halves = solution.apply(sky)["maps"].values
    assert rms(np.mean(halves, axis=0) - full) < 0.01
    edited = changed_sky(sky, lambda name, maps: maps + 0.01)
    assert rms(solution.apply(edited)["maps"].values[0] - full) < 0.01


@pytest.mark.parametrize(
    ("method", "channels", "options", "allowed"),
    [
        (cubesep.SMICA, ["100", "143"], {}, 2),
        (cubesep.SMICA, ["070", "143", "353"], {}, 1.5),
        (cubesep.SEVEM, None, {"foregrounds": []}, 5),
    ],
)
def test_few_channels_and_few_foregrounds(method, channels, options, allowed):
    simulation = planck_like(32, seed=3, splits=[], polarization=False, **options)
    sky = simulation.sky("planck2015").compute()
    ours, nilc = (t_error(one(channels=channels), sky, simulation) for one in (method, cubesep.NILC))
    assert ours < allowed * nilc


def test_sevem_gains_from_detector_sets():
    simulation, planck = planck_like(32, seed=3, splits=[], polarization=False), cubesep.preset("planck2015")
    doubled = [one.changed(name=name + part) for name, one in planck.items() for part in "ab"[: 1 + (name[0] in "12")]]
    whole, in_sets = (t_error(cubesep.SEVEM(), simulation.sky(one).compute(), simulation) for one in (planck, doubled))
    assert in_sets < 1.3 * whole


@pytest.mark.parametrize(
    ("preset", "nside", "scale", "row"), [("simons_observatory", 64, 3, 0), ("litebird", 32, 6, 1)]
)
def test_commander_on_other_instruments(preset, nside, scale, row):
    simulation = cubesep.Simulation(nside=nside, beam_scale=scale, seed=3, splits=[], polarization=row > 0)
    sky = simulation.sky(preset).compute()
    ours, nilc = (residuals(simulation, one().fit(sky).apply(sky))[row][0] for one in (cubesep.Commander, cubesep.NILC))
    assert ours < 2.5 * nilc


def test_commander_takes_maps_whose_means_were_removed():
    simulation = planck_like(32, seed=4, splits=[], polarization=False)
    sky = simulation.sky("planck2015").compute()
    centred = changed_sky(sky, lambda _, maps: maps - maps.mean())
    assert t_error(cubesep.Commander(), centred, simulation) < 1.3 * t_error(cubesep.Commander(), sky, simulation)
