"""Runs that take their input cubes from another store."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import s3fs
import xarray as xr
import yaml

import cubesep
from cubesep.errors import CubesepError
from cubesep.store.store import Store
from tests.helpers import command, high_latitude, write_map, write_project

pytestmark = pytest.mark.usefixtures("client")
JOB = {"methods": ["nilc"], "analyses": ["one_point"]}


def run(store, realizations=None, **recipe):
    cubesep.run({"store": str(store), "report": False, **recipe}, realizations=realizations, quiet=True)
    return cubesep.open_catalog(store)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def assert_same(one, other, *names):
    for name in names:
        xr.testing.assert_allclose(one[name].read(), other[name].read(), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def project(tmp_path_factory, client):
    folder = tmp_path_factory.mktemp("project")
    write_map(folder / "mask.fits", high_latitude(16).astype(np.float32))
    cubesep.run(write_project(folder, mask="mask.fits"), quiet=True)
    return folder


@pytest.fixture(scope="module")
def second(project, tmp_path_factory):
    before = snapshot(project / "store")
    catalog = run(tmp_path_factory.mktemp("second"), source=str(project / "store"), **JOB)
    assert snapshot(project / "store") == before
    return catalog


def test_the_results_are_those_of_the_files_and_no_input_is_copied(project, second):
    first = cubesep.open_catalog(project / "store")
    assert_same(first, second, "cmb_nilc", "mc_noise_nilc", "one_point_nilc")
    assert not [path for path in Path(second.url).glob("products/*") if path.name.startswith(("sky", "mask"))]
    xr.testing.assert_identical(second.sky().compute(), first.sky().compute())
    assert list(second.search(channel="100").monte_carlo("cmb")) == ["100"]


def test_the_stored_recipe_names_the_run_and_a_repeat_changes_nothing(second, tmp_path):
    assert yaml.safe_load(second.recipe())["source"]["run"] == "job"
    (tmp_path / "again.yaml").write_text(second.recipe())
    assert not any(cubesep.run(tmp_path / "again.yaml", quiet=True).values())
    assert len(Store(second.url).objects.keys("runs")) == 1


def test_a_lineage_goes_on_into_the_source(project, second):
    found = {one.name: one for one in second["one_point_nilc"].lineage().walk()}
    assert found["solution_nilc"].store == second.url
    assert found["sky_mc_cmb_100"].store == str(project / "store")
    assert found["sky_mc_cmb_100"].files == [str(project / f"mc/cmb_100_{n:05d}.fits") for n in range(4)]


def test_a_source_of_a_source_with_some_channels_and_realizations(project, second, tmp_path):
    job = {"use": ["030", "100", "353"], "methods": ["nilc"]}
    third = run(tmp_path / "third", "1:3", source=second.url, **job)
    assert third.solution("nilc")["channel"].values.tolist() == job["use"] == list(third.sky())
    cleaned = third.solution("nilc").apply(cubesep.open_catalog(project / "store").monte_carlo("cmb"))
    xr.testing.assert_allclose(third["mc_cmb_nilc"].read()["maps"], cleaned["maps"].sel(realization=[1, 2]), atol=1e-3)


def test_an_ensemble_that_the_source_only_drew_is_drawn_alike(tmp_path):
    simulated = {"instrument": "wmap9", "simulate": {"nside": 8, "beam_scale": 20, "realizations": 2}, "ell_knee": 9}
    first = run(tmp_path / "first", **simulated, methods=["nilc"])
    second = run(tmp_path / "second", source=first.url, instrument="wmap9", methods=["nilc"])
    assert_same(first, second, "mc_cmb_nilc", "mc_noise_nilc")
    xr.testing.assert_allclose(second.monte_carlo("noise").compute(), first.monte_carlo("noise").compute())
    own = run(tmp_path / "own", source=first.url, use=["V"], simulate={"realizations": 3, "seed": 7})
    assert own.monte_carlo("noise")["V"].sizes["realization"] == 3


def test_ensembles_from_files_beside_the_sky_of_a_source(project, tmp_path):
    files = {kind: str(project / f"mc/{kind}_{{channel}}_{{realization}}.fits") for kind in ("cmb", "noise")}
    catalog = run(tmp_path, source=str(project / "store"), use=["143"], monte_carlo=files)
    first = cubesep.open_catalog(project / "store")
    assert_same(first, catalog, "sky_mc_cmb_143", "sky_mc_noise_143")
    write_map(tmp_path / "cmb_0.fits", np.ones((3, 768), np.float32))
    with pytest.raises(CubesepError, match="has Nside 8, but the source's channel 143 has 16"):
        run(tmp_path, source=first.url, use=["143"], monte_carlo={"cmb": str(tmp_path / "cmb_{realization}.fits")})


def test_an_anonymous_source_is_only_read(project, bucket, tmp_path, monkeypatch):
    s3, name = s3fs.S3FileSystem(use_listings_cache=False), bucket.removeprefix("s3://")
    files = [path for path in (project / "store").rglob("*") if path.is_file() and "/sky_mc" not in str(path)]
    s3.pipe({f"{name}/{path.relative_to(project)}": path.read_bytes() for path in files})
    public = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:HeadObject", "s3:ListBucket"]}
    policy = {"Statement": [public | {"Resource": [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]}]}
    s3.call_s3("put_bucket_policy", Bucket=name, Policy=json.dumps(policy))
    before = s3.find(name, detail=True)
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        source = {"url": f"{bucket}/store", "anon": True, "take": ["maps"]}
        catalog = run(tmp_path, source=source, methods=["nilc"])
        assert_same(catalog, cubesep.open_catalog(project / "store"), "cmb_nilc")
        assert "job/cmb_nilc" in command("catalog", f"{bucket}/store", "--anon").stdout
        assert np.isfinite(catalog.sky()["100"]["maps"]).all()
    assert s3.find(name, detail=True) == before


def test_a_moved_source_costs_no_computing_and_a_lost_one_loses_no_product(project, second, tmp_path):
    moved, store = (
        shutil.copytree(one, tmp_path / name) for name, one in {"a": project / "store", "b": second.url}.items()
    )
    assert not any(cubesep.run({"store": store, "source": moved, **JOB}, quiet=True).values())
    shutil.rmtree(moved)
    assert np.isfinite(cubesep.open_catalog(store)["cmb_nilc"].read()["maps"]).all()
    assert "holds no cubesep store" in command("lineage", store, "cmb_nilc").stdout


@pytest.mark.parametrize(
    ("source", "changes", "expected"),
    [
        ({"url": "nowhere"}, {}, "holds no cubesep store"),
        ({"run": "jab"}, {}, "did you mean 'job'"),
        ({"take": ["maps", "fiducial"]}, {}, "source.take lists fiducial, but run 'job' of .* has none"),
        ({"secret": "x"}, {}, "keys are refused"),
        ({}, {"use": ["030", "090"]}, "unknown channel in `use` '090'"),
        ({}, {"channels": {"100": {"fwhm_arcmin": 5}}}, "channels.100.fwhm_arcmin cannot change the maps"),
        ({}, {"unit": "K_CMB"}, "unit cannot change the maps"),
        ({}, {"channels": {"090": {"depth_uk_arcmin": 3}}}, "unknown channel of the source '090'"),
        ({}, {"realizations": "7:9"}, "selects none of the 0 to 3"),
        ({}, {"instrument": "wmap9", "maps": "{channel}.fits"}, "has no sky_mc_cmb for channel K"),
    ],
)
def test_a_source_that_cannot_serve_gets_one_line(project, tmp_path, source, changes, expected):
    with pytest.raises(CubesepError, match=expected):
        run(tmp_path / "out", source={"url": str(project / "store"), **source}, methods=["nilc"], **changes)
    assert not (tmp_path / "out").exists()
