"""Searching, joining and showing catalogs, and tracing a product's lineage."""

from html.parser import HTMLParser

import pytest
import xarray as xr

import cubesep
from cubesep.errors import CubesepError
from tests.helpers import CHANNELS, command, write_project

ODD_NAME = '<script>alert("$x$")<&amp;'


@pytest.fixture(scope="module")
def stores(tmp_path_factory, client):
    """Two folders of one name. The first has a run from files; both have one that is simulated."""
    folder = tmp_path_factory.mktemp("stores")
    recipe = write_project(folder, realizations=2, store="a/out", analyses=[])
    cubesep.run(recipe, realizations="0:1", quiet=True)
    cubesep.run(recipe, quiet=True)
    simulated = {"instrument": "wmap9", "use": ["V"], "simulate": {"nside": 4, "splits": ["hr"], "foregrounds": []}}
    cubesep.run({"name": "small", "store": folder / "a/out", **simulated}, quiet=True)
    for name in ("small", ODD_NAME):
        cubesep.run({"name": name, "store": folder / "b/out", **simulated}, quiet=True)
    return [folder / "a/out", folder / "b/out"]


def listed(*arguments):
    return [line.split()[0] for line in command("catalog", *arguments).stdout.splitlines()[1:]]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({"kind": "cmb"}, ["job/cmb_nilc"]),
        ({"method": "NILC", "split": "hm2"}, ["job/cmb_nilc"]),
        ({"nside": 4}, ["small/sky_V"]),
        ({"split": "hr1"}, ["small/sky_V"]),
        ({"run": "job", "channel": "030", "kind": "sky"}, ["job/sky_030"]),
        ({"run": "small", "method": "nilc"}, []),
    ],
)
def test_python_and_the_command_find_the_same(stores, wanted, expected):
    assert list(cubesep.open_catalog(stores[0]).search(**wanted)) == expected
    assert listed(stores[0], *(f"{key}={value}" for key, value in wanted.items())) == expected


def test_several_stores_keep_runs_of_one_name_apart(stores):
    both = cubesep.open_catalog(stores)
    names = ["a/out:small/sky_V", "b/out:small/sky_V"]
    assert list(both.search(run="small")) == list(cubesep.open_catalog(stores, run="small")) == names
    assert listed(*stores, "run=small") == names
    assert listed(*stores, "run=small", "store=b/out") == list(both.search(run="small", store=stores[1])) == names[1:]
    xr.testing.assert_identical(both["cmb_nilc"].read(), both.stores["a/out"]["job/cmb_nilc"].read())
    assert both["b/out:sky_V"].metadata["run"] == ODD_NAME
    with pytest.raises(CubesepError, match="write a/out:sky_V or b/out:sky_V"):
        both["sky_V"]
    with pytest.raises(CubesepError, match="named twice"):
        cubesep.open_catalog([stores[0], f"{stores[0]}/"])
    assert "'cmb' is not a search term or a store" in command("catalog", stores[0], "cmb").stderr


def test_names_stay_text_in_the_notebook_table(stores):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(cubesep.open_catalog(stores[1])._repr_html_())
    assert tags == {"div", "table", "caption", "thead", "tbody", "tr", "th", "td"}
    assert texts[0] == "2 products"
    assert texts[-5:] == [f"{ODD_NAME}/sky_V", "sky", "4", "I,Q,U", "full,hr1,hr2"]


def test_a_lineage_reaches_every_file_and_no_other(stores):
    folder = stores[0].parents[1]
    lineage = cubesep.open_catalog(stores[0])["mc_noise_nilc"].lineage()
    assert [one.name for one in lineage.inputs] == ["solution_nilc", *(f"sky_mc_noise_{name}" for name in CHANNELS)]
    assert lineage.inputs[0].settings["method"] == "nilc"
    files = sorted(file for one in lineage.walk() for file in one.files)
    assert files == sorted(map(str, [*folder.glob("maps/*"), *folder.glob("mc/noise_*")]))
    lines = command("lineage", stores[0], "cmb_nilc").stdout.splitlines()
    assert lines[:4] == ["cmb_nilc", "  solution_nilc", "    sky_030", f"      {folder}/maps/sky_030_full.fits"]
    assert lines[-1] == "  sky_353  (see above)"


def test_a_lineage_leaves_out_the_realizations_that_its_run_left_out(client, tmp_path):
    recipe = write_project(tmp_path, realizations=3, use=["100"], methods=[], analyses=[])
    cubesep.run(recipe, quiet=True)
    for path in tmp_path.glob("mc/*_00001.fits"):
        path.unlink()
    cubesep.run(recipe, quiet=True)
    files = cubesep.open_catalog(tmp_path / "store")["sky_mc_cmb_100"].lineage().files
    assert files == [str(tmp_path / f"mc/cmb_100_0000{number}.fits") for number in (0, 2)]
