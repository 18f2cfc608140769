"""Array jobs, reruns, logs and the summary of a job's cost."""

import json
import re
import shutil
import time

import dask
import numpy as np
import pytest
import xarray as xr

import cubesep
from cubesep.errors import InputError
from cubesep.pipeline import progress
from cubesep.pipeline.meter import Meter
from cubesep.pipeline.rerun import rerun
from cubesep.pipeline.run import make_plan
from cubesep.pipeline.yaml_text import load_yaml
from cubesep.store.store import Store
from tests.helpers import command, high_latitude, write_map, write_project
from tests.processes import assert_same_numbers, wait_until

pytestmark = pytest.mark.usefixtures("client")
RECIPE = {
    "name": "job",
    "instrument": "wmap9",
    "use": ["K", "W"],
    "simulate": {"nside": 8, "beam_scale": 30, "realizations": 7, "foregrounds": ["dust"]},
    "methods": ["nilc"],
    "rescale": {"noise": "measured"},
    "analyses": ["one_point"],
}


def names(computed):
    return {name for name, was in computed.items() if was}


def usage(store):
    return [json.loads(line) for line in command("usage", store, "--json").stdout.splitlines()]


@pytest.fixture(scope="module")
def whole(client, tmp_path_factory):
    store = tmp_path_factory.mktemp("whole") / "store"
    cubesep.run(RECIPE, store=store, quiet=True)
    return store


def test_an_array_leaves_only_the_statistics_to_the_last_run(whole, tmp_path):
    def run(**options):
        return names(cubesep.run(RECIPE, store=tmp_path, quiet=True, **options))

    assert run(sky_only=True) == {"sky_K", "sky_W", "solution_nilc", "cmb_nilc", "halves_nilc"}
    assert [run(share=share) for share in ("2/3", "0/3", "1/3")] == [{"mc_cmb_nilc", "mc_noise_nilc"}] * 3
    assert run(share="1/3") == set()
    assert not (tmp_path / "catalog.yaml").exists()
    assert run() == {"mismatch_nilc", "rescaled_noise_nilc", "one_point_nilc"}
    assert [job["scope"] for job in usage(tmp_path)] == ["--sky-only", "--share 2/3", "--share 0/3", "--share 1/3", ""]
    found, expected = cubesep.open_catalog(tmp_path), cubesep.open_catalog(whole)
    assert list(found) == list(expected)
    for name in found:  # the shares are smaller than a task's batch, so sums go in another order
        xr.testing.assert_allclose(found[name].read(), expected[name].read(), rtol=1e-6)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_shares_cover_each_realization_once_whatever_their_numbers(tmp_path, count):
    recipe = write_project(tmp_path, 5, use=["030", "143"], analyses=[])
    for path in tmp_path.glob("mc/*_00002.fits"):
        path.unlink()
    plans = [make_plan(recipe, realizations="1:", share=f"{index}/{count}") for index in range(count)]
    shares = [plan.missing(plan.products[-1]) for plan in plans]
    assert [number for share in shares for number in share] == [1, 3, 4]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({}, {"share": "4/4"}, "counting from 0"),
        ({}, {"share": "/4"}, "give I/N"),
        ({}, {"share": "0/2", "sky_only": True}, "give one of them"),
        ({"output": {"store_ensembles": False}}, {"share": "0/2"}, "this recipe stores none"),
    ],
)
def test_a_share_that_makes_no_sense(tmp_path, changes, options, expected):
    with pytest.raises(InputError, match=expected):
        make_plan(RECIPE | changes, store=tmp_path, **options)


def test_a_rerun_goes_into_the_store_as_it_is_named_now_or_into_another(whole, tmp_path):
    moved = shutil.copytree(whole, tmp_path / "moved")
    assert f"is in {moved}: 0 products computed" in command("rerun", moved).stderr
    assert f"more in {tmp_path}/new" in command("rerun", moved, "job", "--store", tmp_path / "new", "--dry-run").stdout
    assert all(rerun(moved, store=tmp_path / "new", quiet=True).values())
    assert_same_numbers(tmp_path / "new", whole)
    assert "did you mean 'job'" in command("rerun", moved, "jbo").stderr


@pytest.mark.parametrize("arguments", [["usage"], ["rerun", "--dry-run"]])
def test_a_store_is_reached_by_the_commands_options(moto, bucket, arguments, monkeypatch):
    Store(bucket, must_exist=False).create()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "mistyped")
    error = command(*arguments, bucket, "--endpoint-url", moto).stderr
    assert re.search("no job has finished|no finished run", error)


def test_a_recorded_recipe_names_the_same_products(tmp_path):
    write_map(tmp_path / "mask.fits", high_latitude(16) * 1.0, None, ["GAL"])
    mask = {"path": "mask.fits", "column": "GAL"}
    recipe = write_project(
        tmp_path,
        mask={"T": mask, "P": "mask.fits"},
        methods={"nilc": {"fit_mask": mask}, "wide": {"method": "nilc", "fwhm_arcmin": 900.5}, "smica": {}},
        external={"theirs": {"maps": "maps/sky_143_full.fits", "fwhm_arcmin": 420}},
        output={"high_pass": [2, 4], "resolutions": [8], "eb": True},
        rescale={"noise": 1.01},
        analyses={"one_point": {"nsides": [8]}},
    )
    plan = make_plan(recipe)
    again = make_plan(load_yaml(plan.recipe.as_yaml(), "recorded"))
    assert {one.name: one.key for one in again.products} == {one.name: one.key for one in plan.products}


def test_a_rerun_keeps_to_the_recorded_realizations(whole, tmp_path):
    store = shutil.copytree(whole, tmp_path / "store")
    cubesep.run(RECIPE | {"name": "few", "rescale": None, "analyses": []}, store=store, realizations="2:5", quiet=True)
    assert "compute 3 of 3 realizations" in command("rerun", store, "--store", tmp_path / "new", "--dry-run").stdout


def test_usage_counts_every_byte_of_the_products(whole):
    [job] = usage(whole)
    stored = sum(path.stat().st_size for path in (whole / "products").rglob("*") if path.is_file())
    assert sum(stage["written_bytes"] for stage in job["stages"]) == stored
    assert {name for stage in job["stages"] for name in stage["products"]} == {
        name.removeprefix("job/") for name in cubesep.open_catalog(whole)
    }
    rows = [line.split()[0] for line in command("usage", whole, "job").stdout.splitlines()[2:]]
    assert rows == [*(stage["stage"] for stage in job["stages"]), "all"]


def test_the_meter_sees_what_a_stage_used_and_not_what_came_before(client):
    def work(cpu_seconds, size):
        held, until = np.ones(size, np.uint8), time.process_time() + cpu_seconds
        while time.process_time() < until:
            held[:1000].sum()
        time.sleep(1.2 * bool(size))  # for Dask's samples, as this process may have been larger before

    def measured(*arguments):
        meter = Meter(client)
        dask.delayed(work)(*arguments).compute()
        return meter.usage("stage", [], 0, 0)

    large, small = measured(0.5, 300 << 20), measured(0, 0)
    threads = sum(client.nthreads().values())
    assert large.worker_cpu_seconds >= 0.5 > small.worker_cpu_seconds
    assert large.wall_seconds >= large.task_seconds * threads >= 1.5 > small.task_seconds * threads
    assert large.peak_worker_bytes - small.peak_worker_bytes > 250 << 20


def test_a_batch_log_goes_on_while_nothing_finishes(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_EVERY_SECONDS", 0.01)
    with progress.Reporter().stage("fit", 5, lambda: 0):
        wait_until(lambda: "Z fit: 0 of 5 blocks, waiting for workers\n" in capsys.readouterr().err)
