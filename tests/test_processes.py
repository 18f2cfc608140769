"""The command line as its own process, with its own cluster."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import yaml

from tests.helpers import command_process, write_map, write_project
from tests.processes import assert_same_numbers, listening_addresses, started, wait_until

RECIPE = {
    "instrument": "planck2015",
    "use": ["030", "100", "143", "353"],
    "simulate": {"nside": 32, "beam_scale": 16, "realizations": 48, "store_ensembles": True},
    "methods": ["nilc"],
    "analyses": ["one_point"],
}


def wait_for(store, pattern, process):
    wait_until(lambda: any(store.glob(pattern)), process, every=0.005)


def map_chunks(store):
    chunks = store.glob("products/*/*/maps/c/**/*")
    return {path: path.stat().st_mtime_ns for path in chunks if path.is_file() and path.suffix != ".partial"}


@pytest.mark.slow
def test_after_kill_9_a_rerun_finishes_only_what_is_missing(tmp_path):
    recipe, killed, whole = tmp_path / "job.yaml", tmp_path / "killed", tmp_path / "whole"
    recipe.write_text(yaml.safe_dump(RECIPE))
    for moment in ("sky-*/*/zarr.json", "solution-*/*/weights/c", "sky_mc_cmb-*/*/maps/c/2", "mc_cmb-*/*/maps/c/2"):
        with started("run", recipe, "--store", killed) as process:
            wait_for(killed, f"products/{moment}", process)
        assert not (killed / "catalog.yaml").exists()
    before = map_chunks(killed)
    assert command_process("run", recipe, "--store", killed).returncode == 0
    assert command_process("run", recipe, "--store", whole, "--workers", 1).returncode == 0

    assert any("/mc_cmb-" in str(path) for path in before)
    assert map_chunks(killed).items() > before.items()
    assert_same_numbers(killed, whole)


def test_the_local_cluster_listens_on_loopback_only(tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(RECIPE))
    with started("run", tmp_path / "job.yaml", "--store", tmp_path / "store", "--workers", 2) as process:
        wait_for(tmp_path / "store", "products/*", process)
        listening = listening_addresses(process.pid)
    assert len(listening) >= 4
    assert set(listening) == {"127.0.0.1"}


def test_ctrl_c_ends_a_run_without_a_traceback(tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(RECIPE))
    with started("run", tmp_path / "job.yaml", "--store", tmp_path / "store", stderr=subprocess.PIPE) as process:
        wait_for(tmp_path / "store", "products/mc_cmb-*", process)
        os.killpg(process.pid, signal.SIGINT)
        printed = process.communicate(timeout=60)[1].decode()
    assert printed.endswith("Aborted!\n")
    assert "Traceback" not in printed


def test_a_fault_on_a_worker_is_one_line_and_loses_nothing(tmp_path):
    recipe = write_project(tmp_path, 0, maps="maps/sky_{channel}_full.fits")
    write_map(tmp_path / "maps/sky_100_full.fits", np.ones((3, 3072)))
    result = command_process("run", recipe)
    dashboard, sky, error = result.stderr.splitlines()
    assert result.returncode == 1
    assert re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ Dashboard: http://127\.0\.0\.1:", dashboard)
    assert sky.partition(" ")[2].startswith("sky: wrote")
    assert error.startswith("Error: channel 100 is blank")
    assert command_process("run", recipe, "--dry-run").stdout.count("reuse") == 4


@pytest.mark.slow
def test_the_demo_says_what_it_made_and_how_well(tmp_path):
    result = command_process("demo", cwd=tmp_path)
    assert result.returncode == 0
    assert "demo/one_point_nilc" in result.stdout
    assert "cubesep export cubesep-demo cmb_nilc cmb.fits" in result.stdout
    words = next(line for line in result.stdout.splitlines() if line.startswith("  I ")).split()
    assert float(words[words.index("residual") + 1]) < 0.03 * float(words[words.index("CMB") + 1])


@pytest.mark.parametrize("module", ["cubesep", "cubesep.cli"])
def test_importing_loads_nothing_heavy(module):
    script = f"import sys, {module}; print([m for m in ('numpy', 'xarray', 'dask', 'pydantic') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
