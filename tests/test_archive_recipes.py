"""The recipes of catalog/, run on small files in the archives' layouts."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import yaml

import cubesep
from cubesep.pipeline.channels import channels_in
from cubesep.pipeline.recipe import load_recipe
from cubesep.pipeline.yaml_text import load_yaml
from tests.archives import LFI, ffp_name, planck_name, small_planck, write_ffp, write_hollow, write_planck_sky
from tests.helpers import WMAP_BANDS, command, high_latitude, rms, write_map

CATALOG = Path(__file__).parents[1] / "catalog"
METHODS = ("commander", "nilc", "sevem", "smica")
MULTIPOLES = re.compile(r"lm(ax|in)|^ramp$|ell_(peaks?|width)")
pytestmark = pytest.mark.usefixtures("client")


def printed(name, whole=False):
    """`whole` adds the settings that the last paragraph offers."""
    text = command("init", name).stdout
    head, _, tail = text.rpartition("\n\n")
    settings = [line.removeprefix("# ") for line in tail.splitlines() if re.match(r"# (\w+:| )", line)]
    return "\n".join([head, *settings]) if whole else text


def run(folder, name, text):
    (folder / f"{name}.yaml").write_text(text)
    cubesep.run(folder / f"{name}.yaml", quiet=True)
    return cubesep.open_catalog(folder / "out" / name)


def shrunk(value, factor, key=""):
    """The same settings for a sky whose every angle is `factor` times as large, and for a few realizations."""
    if isinstance(value, dict):
        absolute = ("t_threshold", "p_threshold")  # in µK², for Planck's own resolution
        return {name: shrunk(one, factor, name) for name, one in value.items() if name not in absolute}
    if key == "high_pass":
        return [int(value[0]) // factor, int(value[1]) // factor + 2]
    if key in ("nsides", "resolutions"):
        return list(dict.fromkeys(shrunk(one, factor, "nside") for one in value))
    if isinstance(value, list):
        return [shrunk(one, factor, key) for one in value]
    if key == "bins":
        return 4
    if key.endswith("_arcmin"):
        return float(value) * factor
    if key == "nside":
        return max(4, int(value) // factor)
    return -(-int(value) // factor) if MULTIPOLES.search(key) else value


def write_planck(folder, year, channels, splits, realizations):
    simulation = cubesep.Simulation(splits=splits, realizations=realizations, seed=3)
    inputs = {kind: simulation.monte_carlo(kind, channels).compute() for kind in ("cmb", "noise")}
    version = 8 if year == 2015 else 10
    for kind, ensemble in inputs.items():
        write_ffp(folder / f"ffp{version}", version, kind, ensemble)
    inputs["sky"] = simulation.sky(channels).compute()
    write_planck_sky(folder / "maps", year, inputs["sky"])
    return simulation, inputs


def assert_read_back(catalog, inputs):
    for kind, tree in inputs.items():
        found = catalog.sky() if kind == "sky" else catalog.monte_carlo(kind)
        assert list(found) == list(tree)
        for name, cube in tree.children.items():
            written, read = (
                one["maps"].sel(split="full") if kind != "cmb" else one["maps"] for one in (cube, found[name])
            )
            np.testing.assert_allclose(read, written, rtol=1e-3, err_msg=f"{kind} {name}")


def the_papers_run(folder, factor, realizations, methods, analyses):
    channels = small_planck(2048 // factor, factor)
    simulation, inputs = write_planck(folder, 2015, channels, ["hm", "hr"], realizations)
    for name in ("ffp8", "planck2015"):
        recipe = shrunk(load_yaml(printed(name, whole=name == "planck2015"), name), factor)
        for one in channels:
            recipe["channels"].setdefault(one.name, {})["fwhm_arcmin"] = one.fwhm_arcmin
        if name == "planck2015":
            recipe["analyses"]["spectra"]["bin_width"] = 5
            recipe["methods"] = {method: recipe["methods"][method] for method in methods}
            recipe["analyses"] = {
                key: one for key, one in recipe["analyses"].items() if analyses is None or key in analyses
            }
        catalog = run(folder, name, yaml.safe_dump(recipe))
    assert_read_back(catalog, inputs)
    errors = {}
    for method in methods:
        cmb = catalog[f"cmb_{method}"].read()
        assert cmb["split"].values.tolist() == ["full", "hm1", "hm2", "hr1", "hr2"]
        true, kept = simulation.true_cmb(cmb)["maps"].values, high_latitude(cmb.attrs["nside"])
        residual = cmb["maps"].values[0] - true
        errors[method] = [rms(residual[rows, kept]) / rms(true[rows, kept]) for rows in (slice(1), slice(1, 3))]
        assert cmb["mask"].values.mean(axis=1).min() > 0.3, method
    print(errors)
    return catalog, errors


@pytest.mark.slow
def test_the_papers_run_at_a_thirty_second_of_its_resolution(tmp_path):
    """With SEVEM, as the paper's needlet bands hold too few modes at this size."""
    catalog, errors = the_papers_run(tmp_path, 32, 1, ["sevem"], [])
    assert errors["sevem"][0] < 0.2
    assert catalog["eb_sevem"].metadata["nside"] == 32
    assert not catalog.search(kind=["sky_mc_cmb", "sky_mc_noise"])


@pytest.mark.validation
def test_the_papers_whole_run_at_a_sixteenth_of_its_resolution(tmp_path):
    catalog, errors = the_papers_run(tmp_path, 16, 8, METHODS, None)
    assert max(temperature for temperature, _ in errors.values()) < 0.2
    for kind in ("one_point", "n_point", "templates", "spectra", "parameters", "fnl", "lensing_b"):
        assert len(catalog.search(kind=kind)) == 4


@pytest.mark.validation
def test_the_papers_whole_run_can_be_planned_unchanged(tmp_path):
    for name, channel in cubesep.preset("planck2015").items():
        paths = [f"maps/{planck_name(2015, name, split)}" for split in ("full", "hm1", "hm2", "hr1", "hr2")]
        paths += [f"ffp8/{ffp_name(8, kind, name, number)}" for kind in ("cmb", "noise") for number in range(64)]
        for path in paths:
            write_hollow(tmp_path / path, channel)
    recipe = load_yaml(printed("planck2015", whole=True), "")
    recipe |= {"source": None, "monte_carlo": load_yaml(printed("ffp8"), "")["monte_carlo"]}
    (tmp_path / "paper.yaml").write_text(yaml.safe_dump(recipe))
    result = command("run", tmp_path / "paper.yaml", "--dry-run")
    print(result.output[-200:])
    assert all(f"fnl_{method} " in result.stdout for method in METHODS), result.stderr


def planck_2018(folder, data, nside, realizations, **changes):
    (folder / "instrument").symlink_to(data / "planck_instrument")
    (folder / "ffp10.yaml").write_text(printed("ffp10"))
    measured = channels_in(load_recipe(folder / "ffp10.yaml"))
    channels = [measured[one.name].changed(nside=one.nside) for one in small_planck(nside)]
    simulation, inputs = write_planck(folder, 2018, channels, ["hm"], realizations)
    for name in ("Int", "Pol"):
        mask = high_latitude(nside).astype(np.float32)
        write_map(folder / f"maps/COM_Mask_CMB-common-Mask-{name}_2048_R3.00.fits", mask, None, ["TMASK"], True)
    run(folder, "ffp10", printed("ffp10"))
    catalog = run(folder, "planck2018", yaml.safe_dump(load_yaml(printed("planck2018", whole=True), "") | changes))
    assert_read_back(catalog, inputs)
    return simulation, catalog


def test_planck_2018_and_ffp10_have_the_measured_beams(tmp_path, data):
    _, catalog = planck_2018(tmp_path, data, 8, 1, methods=None, analyses=None)
    for name, cube in catalog.sky().children.items():
        assert cube.attrs["fwhm_arcmin"] == pytest.approx(cubesep.preset("planck2015")[name].fwhm_arcmin, rel=0.1)
        assert cube.sizes["bandpass_ghz"] > 3
        assert cube.attrs["nside"] == (4 if name in LFI else 8)
        np.testing.assert_array_equal(cube["transfer"], catalog.monte_carlo("cmb")[name]["transfer"])


@pytest.mark.validation
def test_the_whole_planck_2018_run(tmp_path, data):
    simulation, catalog = planck_2018(tmp_path, data, 32, 4)
    for method in METHODS:
        cmb = catalog[f"cmb_{method}"].read()
        true, kept = simulation.true_cmb(cmb)["maps"].values[0], high_latitude(32)
        print(method, error := rms((cmb["maps"].values[0, 0] - true)[kept]) / rms(true[kept]))
        assert error < 0.2
    assert len(catalog.search(kind=["one_point", "spectra"])) == 8


def test_wmap_and_the_example_queries(tmp_path, capsys, monkeypatch):
    simulation = cubesep.Simulation(nside=8, splits=[], seed=2)
    sky, hits = simulation.sky("wmap9").compute(), {"N_OBS": np.full(768, 500, np.float32)}
    names = ("TEMPERATURE", "Q_POLARISATION", "U_POLARISATION")
    for band in WMAP_BANDS:
        path = tmp_path / f"maps/wmap_band_iqumap_r9_9yr_{band}_v5.fits"
        write_map(path, sky[band]["maps"].values[0] / 1000, "mK, thermodynamic", names, True, hits)
    path = tmp_path / "maps/wmap_temperature_kq85_analysis_mask_r9_9yr_v5.fits"
    write_map(path, high_latitude(8).astype(np.float32), None, names, True, hits)
    text = printed("wmap9").replace("# mask", "mask").replace("# analyses", "analyses")
    catalog = run(tmp_path, "wmap9", text.replace("# simulate: {realizations: 100}", "simulate: {realizations: 4}"))
    assert_read_back(catalog, {"sky": sky})

    monkeypatch.setattr("sys.argv", ["queries.py", catalog.url])
    runpy.run_path(CATALOG / "queries.py", run_name="__main__")
    output = capsys.readouterr().out
    assert "wmap9/cmb_nilc" in output
    assert "wmap_band_iqumap_r9_9yr_Ka_v5.fits" in output


def test_each_recipe_of_the_folder_is_the_one_that_init_prints():
    recipes = {path.stem: path.read_text() for path in CATALOG.glob("*.yaml")}
    assert set(recipes) == {"planck2015", "planck2018", "ffp8", "ffp10", "wmap9"}
    assert {name: printed(name) for name in recipes} == recipes


def test_a_linked_recipe_looks_for_its_files_beside_the_link():
    assert f"{CATALOG.resolve()}/maps/wmap_band" in command("run", CATALOG / "wmap9.yaml", "--dry-run").stderr
