"""Recipes run to the end, and run again."""

import asyncio
import gc
import os
import pickle
import shutil
import subprocess
import sys

import fsspec
import healpy as hp
import intake
import numpy as np
import pytest
import xarray as xr
from astropy.io import fits

import cubesep
from cubesep.instrument.presets import PRESETS
from cubesep.pipeline import files
from cubesep.pipeline.recipe import load_recipe
from tests.helpers import (
    CHANNELS,
    command,
    edit_recipe,
    high_latitude,
    small_inputs,
    write_map,
    write_project,
    write_realizations,
)

pytestmark = pytest.mark.usefixtures("client")
NILC_PRODUCTS = {f"{kind}_nilc" for kind in ("solution", "cmb", "halves", "mc_cmb", "mc_noise", "one_point")}


def computed(recipe, **options):
    return {name for name, was in cubesep.run(recipe, quiet=True, **options).items() if was}


def snapshot(store):
    return {path: path.stat().st_mtime_ns for path in store.rglob("*") if path.is_file()}


def product(store, name):
    return cubesep.open_catalog(store)[name].read()


@pytest.fixture(scope="module")
def finished(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    write_map(folder / "mask.fits", hp.ud_grade(high_latitude(16) * 1.0, 32), None, ["T"])
    computed(write_project(folder, mask="mask.fits"))
    return folder / "store"


def test_files_through_a_store_give_what_python_gives_in_memory(finished):
    inputs, first_four = small_inputs(), {"realization": slice(4)}
    solution = cubesep.NILC().fit(inputs["sky"])
    cmb, mc_cmb, mc_noise = (solution.apply(inputs[kind]) for kind in ("sky", "cmb", "noise"))
    mc_cmb, mc_noise = mc_cmb.isel(first_four), mc_noise.isel(first_four).sel(split=["full"])
    statistics = cubesep.OnePoint().run(cmb, mc_cmb, mc_noise, mask=high_latitude(16))
    expected = {
        "cmb": cmb,
        "halves": cubesep.halves(cmb),
        "mc_cmb": mc_cmb,
        "mc_noise": mc_noise,
        "one_point": statistics,
    }
    for kind, dataset in expected.items():
        xr.testing.assert_allclose(product(finished, f"{kind}_nilc"), dataset, atol=1e-4)
    assert product(finished, "cmb_nilc")["maps"].dims == ("split", "stokes", "cell")


def test_a_lazy_result_keeps_its_solution_on_the_cluster(client):
    lazy = (
        cubesep.NILC(lmax=30).fit(small_inputs()["sky"]).apply(small_inputs()["noise"].isel(realization=0, drop=True))
    )
    gc.collect()
    client.sync(asyncio.sleep, 0.5)
    assert np.isfinite(lazy["maps"].values).all()


def test_the_python_catalog(finished):
    catalog = cubesep.open_catalog(finished, run="job")
    assert list(catalog.search(kind="cmb", method="nilc")) == ["job/cmb_nilc"]
    assert list(catalog.search(split="hm1", channel=["030", "143"])) == ["job/sky_030", "job/sky_143"]
    again = catalog.solution("nilc").apply(catalog.monte_carlo("noise"))
    xr.testing.assert_allclose(again, catalog["mc_noise_nilc"].read())
    np.testing.assert_allclose(
        cubesep.NILC().fit(catalog.sky())["weights"], catalog.solution("nilc")["weights"], atol=1e-6
    )
    (record,) = catalog["sky_143"].provenance
    assert record["inputs"]["files"][0]["hm2"].endswith("maps/sky_143_hm2.fits")
    assert record["software"]["numpy"] == np.__version__
    assert record["recipe"] == catalog.recipe()
    with pytest.raises(KeyError, match="did you mean 'cmb_nilc'"):
        catalog["cmb_nlic"]


def test_plain_intake_opens_a_moved_store_without_cubesep(finished, tmp_path):
    shutil.copytree(finished, tmp_path / "moved")
    script = (
        "import sys, intake; sys.modules['cubesep'] = None;"
        "cat = intake.open_catalog('moved/catalog.yaml');"
        "assert all(cat[name].read().chunks for name in cat.entries);"
        "print(float(cat['cmb_nilc'].read()['maps'][0, 0, 7]))"
    )
    printed = subprocess.check_output([sys.executable, "-W", "error::UserWarning", "-c", script], cwd=tmp_path)
    assert float(printed) == product(finished, "cmb_nilc")["maps"].values[0, 0, 7]


def test_the_catalog_and_recipe_commands(finished, tmp_path):
    listing = command("catalog", finished, "kind=mc_cmb,cmb", "nside=16").stdout.splitlines()
    assert [line.split()[0] for line in listing] == ["product", "job/cmb_nilc", "job/mc_cmb_nilc"]
    (tmp_path / "again.yaml").write_text(command("recipe", finished, "job").stdout)
    before = snapshot(finished)
    assert computed(tmp_path / "again.yaml") == set()
    assert snapshot(finished) == before


def test_export_has_the_archives_layout(finished, tmp_path):
    path, cmb = tmp_path / "cmb.fits", product(finished, "cmb_nilc")
    assert command("export", finished, "cmb_nilc", path).exit_code == 0
    with fits.open(path, checksum=True) as hdus:
        assert [hdu.name for hdu in hdus[1:]] == ["COMP-MAP", "BEAMTF"]
        assert hdus[1].columns.names == ["I_STOKES", "Q_STOKES", "U_STOKES", "TMASK", "PMASK"]
        assert [hdus[1].header[key] for key in ("ORDERING", "METHOD", "TUNIT1", "TFORM4")] == [
            "NESTED",
            "NILC",
            "K_CMB",
            "B",
        ]
        beam = hp.gauss_beam(np.radians(hdus[1].header["RESOLN"] / 60), cmb.attrs["lmax"], pol=True)
        np.testing.assert_allclose(
            [hdus[2].data["INT_BEAM"][2:], hdus[2].data["POL_BEAM"][2:]], beam.T[:2, 2:], rtol=1e-6
        )
    read = hp.read_map(path, field=None)
    np.testing.assert_allclose(read[:3] * 1e6, cmb["maps"][0], rtol=1e-6)
    np.testing.assert_array_equal(read[3:], cmb["mask"])
    assert "exists" in command("export", finished, "cmb_nilc", path).stderr
    choices = {
        ("halves_nilc", "--split", "hmhd"): (cmb["maps"][1] - cmb["maps"][2]) / 2,
        ("mc_noise_nilc", "--realization", 2): product(finished, "mc_noise_nilc")["maps"][2, 0],
        ("sky_143", "--split", "hm2"): small_inputs()["sky"]["143"]["maps"][2],
    }
    for (name, *choice), expected in choices.items():
        assert command("export", finished, name, path, "--overwrite", *choice).exit_code == 0
        np.testing.assert_allclose(hp.read_map(path, field=(0, 1, 2)) * 1e6, expected, rtol=1e-5)


def test_the_same_sky_in_other_forms_gives_the_same_answer(finished, tmp_path):
    recipe = write_project(tmp_path, realizations=0, maps="other/{channel}.fits.gz", use=["353", "143", "030", "100"])
    forms = {"030": ("mK_RJ", 1e-3 * 0.979409), "100": ("K", 1e-6), "143": (None, 1e-3), "353": ("MJy/sr", 296.6514e-6)}
    for name, (unit, scale) in forms.items():
        maps = small_inputs()["sky"][name]["maps"].values[0] * scale * np.array([[1], [1], [-1]])
        write_map(tmp_path / f"other/{name}.fits.gz", maps, unit, nested=True, POLCCONV="IAU")
    channels = {name: {"freq_ghz": freq, "fwhm_arcmin": fwhm} for name, (freq, fwhm) in reversed(CHANNELS.items())}
    hp.write_cl(tmp_path / "beam.fits", list(hp.gauss_beam(np.radians(8), 60, pol=True).T[:3]))
    edit_recipe(recipe, unit="mK", channels=channels | {"100": {"freq_ghz": 100, "beam": "beam.fits"}})
    computed(recipe)
    expected = product(finished, "cmb_nilc")["maps"][:1]
    np.testing.assert_allclose(product(tmp_path / "store", "cmb_nilc")["maps"], expected, atol=0.01)


def test_reruns_compute_only_what_changed(tmp_path, monkeypatch):
    recipe, store = write_project(tmp_path), tmp_path / "store"
    assert "compute 4 of 4 realizations" in command("run", recipe, "--dry-run").stdout
    assert not store.exists()
    assert computed(recipe) > NILC_PRODUCTS
    before, first = snapshot(store), product(store, "mc_cmb_nilc").compute()

    with monkeypatch.context() as patch:
        patch.setattr(files, "read_header", pytest.fail)
        assert computed(recipe) == set()
    assert snapshot(store) == before

    # Same size and same modification time, as after a copy that preserves it.
    changed = tmp_path / "mc/cmb_143_00002.fits"
    status = changed.stat()
    write_map(changed, small_inputs()["cmb"]["143"]["maps"].values[5])
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    plan = command("run", recipe, "--dry-run").stdout
    assert plan.count("compute 1 of 4 realizations") == 2
    assert "Storage: " in plan
    assert "Memory: " in plan
    assert computed(recipe) == {"sky_mc_cmb_143", "mc_cmb_nilc", "one_point_nilc"}
    differs = (product(store, "mc_cmb_nilc")["maps"] != first["maps"]).any(["stokes", "cell"])
    assert differs.values.tolist() == [False, False, True, False]
    plain = intake.open_catalog(str(store / "catalog.yaml"))["mc_cmb_nilc"].read()
    assert plain["maps"].chunks
    np.testing.assert_array_equal(plain["maps"], product(store, "mc_cmb_nilc")["maps"])

    edit_recipe(recipe, analyses={"one_point": {"nsides": [8]}})
    assert computed(recipe) == {"one_point_nilc"}
    edit_recipe(recipe, output={"fwhm_arcmin": 600})
    assert computed(recipe) == NILC_PRODUCTS
    (tmp_path / "maps/sky_030_hm1.fits").touch()
    assert computed(recipe) == NILC_PRODUCTS | {"sky_030"}
    del before[store / "catalog.yaml"]
    assert snapshot(store).items() >= before.items()


def test_an_ensemble_grows_and_shrinks_without_recomputing(tmp_path, store_url):
    recipe = write_project(tmp_path, store=store_url)
    computed(recipe, realizations=range(1, 4))
    write_realizations(tmp_path, [4, 5])
    assert command("run", recipe, "--dry-run").stdout.count("compute 3 of 6 realizations") == 10
    computed(recipe)
    catalog = cubesep.open_catalog(store_url)
    expected = catalog.solution("nilc").apply(small_inputs()["cmb"])["maps"]
    for name, span, numbers in [("job", "2:5", range(6)), ("part", "2:5", range(2, 5)), ("part", "3:", range(2, 6))]:
        edit_recipe(recipe, name=name)
        assert computed(recipe, realizations=span) <= {"one_point_nilc"}
        plain = intake.open_catalog(f"{store_url}/catalog.yaml")[f"{name}/mc_cmb_nilc"].read()
        for found in (product(store_url, "mc_cmb_nilc"), plain):
            assert found["realization"].values.tolist() == list(numbers)
            assert found["transfer"].dims == ("field", "ell")
            np.testing.assert_allclose(found["maps"], expected.sel(realization=list(numbers)), atol=1e-4)


@pytest.mark.slow
def test_inputs_on_s3_are_found_and_no_secret_is_stored(tmp_path, bucket, moto, finished):
    recipe, s3 = (
        write_project(tmp_path, store={"url": f"{bucket}/store", "endpoint_url": moto}),
        fsspec.filesystem("s3"),
    )
    s3.put(str(tmp_path), f"{bucket}/in", recursive=True)
    remote = f"{bucket}/in/{recipe.name}"
    computed(remote)
    xr.testing.assert_allclose(
        product(f"{bucket}/store", "mc_noise_nilc"), product(finished, "mc_noise_nilc"), atol=1e-4
    )
    assert computed(remote) == set()
    s3.copy(f"{bucket}/in/mc/noise_100_00001.fits", f"{bucket}/in/mc/noise_100_00000.fits")
    assert computed(remote) == {"sky_mc_noise_100", "mc_noise_nilc", "one_point_nilc"}
    contents = [*s3.cat(s3.find(f"{bucket}/store")).values(), pickle.dumps(product(f"{bucket}/store", "cmb_nilc"))]
    assert not any(os.environ["AWS_SECRET_ACCESS_KEY"].encode() in content for content in contents)


def test_runs_share_a_store_and_plain_names_follow_the_last(tmp_path):
    recipe, store = write_project(tmp_path, realizations=0, methods=[]), tmp_path / "store"
    assert computed(recipe) == {f"sky_{name}" for name in CHANNELS}
    write_map(tmp_path / "fit.fits", high_latitude(16) * 1.0, None, ["T"])
    methods = {"nilc": {}, "plain": {"method": "nilc", "covariance": "local", "nside": 8, "fit_mask": "fit.fits"}}
    for name, fwhm in [("wide", 900), ("narrow", 500), ("wide", 900)]:
        edit_recipe(recipe, name=name, methods=methods, output={"fwhm_arcmin": fwhm})
        assert not any(made.startswith("sky") for made in computed(recipe))
        assert product(store, "cmb_nilc").attrs["fwhm_arcmin"] == fwhm
    assert cubesep.open_catalog(store).runs == ["job", "narrow", "wide"]
    plain = cubesep.NILC(covariance="local", nside=8, fwhm_arcmin=500, fit_mask=high_latitude(16)).fit(
        small_inputs()["sky"]
    )
    xr.testing.assert_allclose(product(store, "narrow/cmb_plain"), plain.apply(small_inputs()["sky"]), atol=1e-4)


def test_plain_names_never_mix_two_solutions(finished, tmp_path):
    shutil.copytree(finished, tmp_path / "store")
    computed(write_project(tmp_path, 0, name="fewer", use=[100, 143], maps="maps/sky_{channel}_full.fits"))
    catalog = cubesep.open_catalog(tmp_path / "store")
    assert "job/mc_cmb_nilc" in catalog
    assert "mc_cmb_nilc" not in catalog
    assert "mc_cmb_nilc" not in intake.open_catalog(str(tmp_path / "store/catalog.yaml")).aliases
    with pytest.raises(KeyError, match="last run has no cmb ensemble"):
        catalog.monte_carlo("cmb")


def test_damage_is_reported_and_repaired_chunk_by_chunk(tmp_path):
    recipe, store = write_project(tmp_path), tmp_path / "store"
    computed(recipe)
    expected = product(store, "cmb_nilc").compute()
    assert command("verify", store).exit_code == 0
    (chunk,) = store.glob("products/cmb-*/*/maps/c/1/0/0")
    chunk.unlink()
    before, result = snapshot(chunk.parents[2]), command("verify", store)
    assert (result.exit_code, result.stdout) == (1, f"cmb_nilc: {chunk} is missing\n")
    assert f"{chunk} is missing" in command("export", store, "cmb_nilc", tmp_path / "x.fits", "--split", "hm1").stderr
    command("verify", store, "--forget-damaged")
    assert "cmb_nilc" not in intake.open_catalog(str(store / "catalog.yaml")).aliases
    assert computed(recipe) == {"cmb_nilc"}
    xr.testing.assert_identical(product(store, "cmb_nilc").compute(), expected)
    assert snapshot(chunk.parents[2]).items() > before.items()

    shutil.rmtree(chunk.parents[4])
    assert "zarr.json is missing" in command("export", store, "cmb_nilc", tmp_path / "x.fits").stderr
    assert command("verify", store, "--forget-damaged").exit_code == 1
    assert computed(recipe) == {"cmb_nilc"}
    xr.testing.assert_identical(product(store, "cmb_nilc").compute(), expected)


def test_ensembles_are_simulated_beside_real_maps(tmp_path, finished):
    computed(write_project(tmp_path, 0, simulate={"realizations": 4, "seed": 5}, depth_uk_arcmin=100))
    for name in ("mc_cmb_nilc", "mc_noise_nilc"):
        simulated, from_files = product(tmp_path / "store", name), product(finished, name)
        xr.testing.assert_allclose(
            *xr.align(simulated, from_files), atol=1e-4 if "noise" in name else 1
        )  # aliasing in maps


def test_odd_channel_names_stay_text_inside_the_store(tmp_path):
    names = ["../x", "<script>", "{CATALOG_DIR}"]
    channels = {name: {"freq_ghz": 70 * (n + 1), "fwhm_arcmin": 900} for n, name in enumerate(names)}
    recipe = {"channels": channels, "depth_uk_arcmin": 50, "simulate": {"nside": 8}, "methods": "nilc"}
    computed(recipe, store=tmp_path / "store")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert cubesep.open_catalog(tmp_path / "store").solution("nilc")["channel"].values.tolist() == names
    plain = intake.open_catalog(str(tmp_path / "store/catalog.yaml"))
    assert [plain[f"sky_{name}"].read().attrs["channel"] for name in names] == names


def test_the_starting_recipes(tmp_path):
    for preset in ("default", *PRESETS):
        (tmp_path / f"{preset}.yaml").write_text(command("init", preset).stdout)
    for preset, channel in {"default": "857", "litebird": "402", "simons_observatory": "280"}.items():
        assert f"sky_{channel}" in command("run", tmp_path / f"{preset}.yaml", "--dry-run").stdout
    planck = load_recipe(tmp_path / "planck2015.yaml")
    assert planck.channels["044"].maps.hr2.url.endswith("LFI_SkyMap_{channel}_1024_R2.01_full-ringhalf-2.fits")
    assert planck.separator("nilc")[0].confidence.t_threshold == 73.5
    assert "wmap_band_iqumap_r9_9yr_K_v5.fits: no such file" in command("run", tmp_path / "wmap9.yaml").stderr


def test_a_recipe_saved_on_windows_with_unquoted_numbers(tmp_path):
    text = "\ufeffstore: out\r\ninstrument: planck2015\r\nchannels:\r\n  030:\r\n    fwhm_arcmin: 32\r\n"
    text += "use: [030, 044]\r\nmask:\r\n"
    (tmp_path / "my run.yaml").write_bytes(text.encode())
    recipe = load_recipe(tmp_path / "my run.yaml")
    assert (recipe.name, recipe.use, list(recipe.channels)) == ("my run", ["030", "044"], ["030"])
    assert recipe.store.url == str(tmp_path / "out")
