"""Runs on SeaweedFS and a TLS cluster of processes, disturbed midway. Each ends as an undisturbed local run does."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
import uuid
from collections import Counter

import intake
import pytest
import s3fs
import yaml
from dask.distributed import Client, Security

import cubesep
from cubesep.store.store import Store
from cubesep.store.usage import stored_usage
from tests.faulty_proxy import FAULTS, faulty_proxy
from tests.helpers import command_process
from tests.processes import assert_same_numbers, started, wait_until

pytestmark = pytest.mark.seaweedfs

# The channels' names are as hostile as they come, in every scenario.
CHANNELS = {"../x": 30, "<script>": 100, "../../../y": 143, "353": 353}
RECIPE = {
    "channels": {name: {"freq_ghz": freq, "fwhm_arcmin": 500} for name, freq in CHANNELS.items()},
    "depth_uk_arcmin": 100,
    "simulate": {"nside": 16, "realizations": 32, "store_ensembles": True},
    "methods": ["nilc"],
    "analyses": ["one_point"],
}
OTHER = RECIPE | {"output": {"fwhm_arcmin": 900}}


class Bench:
    """Runs the recipe `job` or `other`, and keeps each log beside the stack's own."""

    def __init__(self, stack, folder):
        self.stack, self.folder, self.undisturbed = stack, folder, folder / "undisturbed"
        self.address, self.logs = stack.dask_settings["DASK_SCHEDULER_ADDRESS"], stack.folder / "logs"

    @contextlib.contextmanager
    def running(self, store, *options, recipe="job", **environment):
        """On the stack's cluster, unless other options are given."""
        settings = {} if options else self.stack.dask_settings
        arguments = (self.folder / f"{recipe}.yaml", "--store", store, *(options or ("--scheduler", self.address)))
        log = self.logs / f"run-{time.monotonic_ns()}.log"
        with (
            log.open("w") as file,
            started("run", *arguments, stderr=file, env=os.environ | settings | environment) as process,
        ):
            process.log = log
            yield process

    def finish(self, store, *options, **more):
        with self.running(store, *options, **more) as process:
            return ended(process)

    def client(self):
        cert, key = (str(self.stack.folder / f"tls/tls.{kind}") for kind in ("crt", "key"))
        security = Security(tls_ca_file=cert, tls_client_cert=cert, tls_client_key=key, require_encryption=True)
        return Client(self.address, security=security, set_as_default=False)

    def start_cluster(self):
        self.stack.start_scheduler()
        for name in ("worker-a", "worker-b"):
            self.stack.start_workers(name, 1)
        with self.client() as client:
            client.wait_for_workers(2, timeout=120)

    def check(self, store, run="job"):
        assert_same_numbers(store, self.undisturbed, run)


def ended(process, status=0):
    assert process.wait(300) == status, process.log.read_text()
    log = process.log.read_text()
    assert "Traceback" not in log, log
    assert "Unclosed" not in log, log
    return log


def wait_for_chunk(store, kind, process):
    """Until the run is in the midst of writing an ensemble."""
    objects = Store(store, must_exist=False).objects
    wait_until(lambda: any(f"/{kind}-" in key and "/maps/c/" in key for key in objects.keys("products")), process)
    assert objects.get("catalog.yaml") is None


@pytest.fixture(scope="module")
def bench(seaweedfs, tmp_path_factory):
    bench = Bench(seaweedfs, tmp_path_factory.mktemp("faults"))
    for name, recipe in {"job": RECIPE, "other": OTHER}.items():
        (bench.folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
        bench.finish(bench.undisturbed, "--workers", 1, recipe=name)
    bench.start_cluster()
    return bench


@pytest.fixture
def store(bench):
    """Afterwards, no object or log holds the secret key, and the run has written nothing outside its store."""
    s3, prefix = s3fs.S3FileSystem(use_listings_cache=False), f"cubesep/{uuid.uuid4().hex}/deep/store"
    before = set(s3.find("cubesep"))
    yield f"s3://{prefix}"
    new = sorted(set(s3.find("cubesep")) - before)
    assert [key for key in new if not key.startswith(f"{prefix}/") or "/../" in key or "<" in key] == []
    contents = [*s3.cat(new).values(), *(log.read_bytes() for log in bench.logs.iterdir())]
    assert not any(os.environ["AWS_SECRET_ACCESS_KEY"].encode() in content for content in contents)
    assert {path.name for path in bench.folder.iterdir()} == {"job.yaml", "other.yaml", "undisturbed"}


def test_a_worker_is_killed_and_another_added(bench, store):
    with bench.client() as client, bench.running(store) as process:
        first = set(client.nthreads())
        wait_for_chunk(store, "sky_mc_cmb", process)
        bench.stack.stop("worker-a", signal.SIGKILL)
        process.send_signal(signal.SIGSTOP)  # so that the later stages are still to come when the new worker joins
        bench.stack.start_workers("worker-a", 1)
        wait_until(lambda: set(client.nthreads()) - first, process)
        process.send_signal(signal.SIGCONT)
        ended(process)
        tasks = client.run(lambda dask_worker: dask_worker.state.executed_count)
    [added] = set(tasks) - first
    assert len(tasks) == 2
    assert tasks[added] > 0
    bench.check(store)


def test_the_scheduler_is_killed_and_the_run_started_again(bench, store):
    with bench.running(store) as process:
        wait_for_chunk(store, "sky_mc_cmb", process)
        bench.stack.stop("scheduler", signal.SIGKILL)
        assert ended(process, 1).endswith("the scheduler was lost: start it again, then run again to resume\n")
    for name in ("worker-a", "worker-b"):
        bench.stack.stop(name, signal.SIGKILL)
    bench.start_cluster()
    assert "fit:" not in bench.finish(store)
    bench.check(store)


def test_the_store_is_down_for_20_seconds(bench, store):
    with bench.running(store) as process:
        wait_for_chunk(store, "sky_mc_cmb", process)
        bench.stack.stop("s3", signal.SIGKILL)
        time.sleep(20)
        assert process.poll() is None
        bench.stack.start_s3()
        ended(process)
    bench.check(store)


def test_a_store_that_stays_down_ends_the_run_which_then_resumes(bench, store):
    with bench.running(store, CUBESEP_S3_WAIT_SECONDS="3") as process:
        wait_for_chunk(store, "sky_mc_cmb", process)
        bench.stack.stop("s3", signal.SIGKILL)
        error = ended(process, 1).splitlines()[-1]
    bench.stack.start_s3()
    assert error.startswith(f"Error: s3://cubesep: {os.environ['AWS_ENDPOINT_URL']} has not answered for")
    assert "run again to resume" in error
    assert "fit:" not in bench.finish(store)
    bench.check(store)


def test_a_tenth_of_the_requests_get_503_or_are_cut_off(bench, store):
    chosen, dice = [], random.Random(1)

    def choose_fault(_):
        chosen.append(fault := dice.choice(FAULTS) if dice.random() < 0.1 else None)
        return fault

    with faulty_proxy(os.environ["AWS_ENDPOINT_URL"], choose_fault) as url:
        bench.finish(store, "--workers", 2, AWS_ENDPOINT_URL=url)
    print(Counter(chosen))
    assert min(map(chosen.count, FAULTS)) >= 10
    bench.check(store)


@pytest.mark.parametrize("second", ["job", "other"])
def test_two_runs_at_once_lose_no_catalog_entry(bench, store, second):
    with bench.running(store) as one, bench.running(store, recipe=second) as two:
        ended(one), ended(two)
    jobs = stored_usage(Store(store).objects)
    assert (jobs[1].started - jobs[0].started).total_seconds() < jobs[0].wall_seconds
    expected = {name for run in ("job", second) for name in cubesep.open_catalog(bench.undisturbed, run=run)}
    assert set(intake.open_catalog(f"{store}/catalog.yaml").entries) == expected
    for run in {"job", second}:
        bench.check(store, run)


def test_jobs_that_share_no_scheduler_all_start_at_once(bench, store):
    with contextlib.ExitStack() as jobs:
        for process in [
            jobs.enter_context(bench.running(store, "--workers", 1, "--share", f"{n}/3")) for n in range(3)
        ]:
            ended(process)
    assert not cubesep.open_catalog(store)
    bench.finish(store)
    assert [one.stage for one in stored_usage(Store(store).objects)[-1].stages] == ["clean", "halves", "analyse"]
    bench.check(store)


def test_sigterm_ends_a_run_and_its_workers(bench, store):
    with bench.running(store, "--workers", 1) as process:
        wait_for_chunk(store, "sky_mc_cmb", process)
        process.terminate()
        assert ended(process, 143).endswith("Stopped by SIGTERM: run again to resume\n")
        wait_until(lambda: not living_in_group(process.pid))
    bench.finish(store)
    bench.check(store)


def living_in_group(group):
    listed = subprocess.check_output(["ps", "-A", "-o", "pgid=,stat="], text=True)
    return [line for line in listed.splitlines() if line.split()[0] == str(group) and "Z" not in line]


def test_a_full_disk_ends_the_run_which_then_resumes(bench, tmp_path):
    """The disk is a small tmpfs, in a mount namespace of the test's own."""
    script = """
        mkdir disk && mount -t tmpfs -o size=6m tmpfs disk || exit
        "$@" 2>full.log
        echo $? >status
        mount -o remount,size=200m disk && "$@" 2>resumed.log && cp -r disk/store store
    """
    run = [sys.executable, "-m", "cubesep", "run", bench.folder / "job.yaml", "--store", "disk/store", "--workers", "1"]
    line = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *run]
    subprocess.run(line, cwd=tmp_path, check=True, timeout=300)
    assert (tmp_path / "status").read_text() == "1\n"
    assert (
        (tmp_path / "full.log").read_text().endswith("No space left on device; make room, then run again to resume\n")
    )
    assert "Traceback" not in (tmp_path / "full.log").read_text()
    assert "fit:" not in (tmp_path / "resumed.log").read_text()
    bench.check(tmp_path / "store")


@pytest.mark.parametrize("certificate", ["none", "another"])
def test_the_scheduler_admits_only_its_own_certificate(bench, tmp_path, certificate):
    settings = {}
    if certificate == "another":
        subprocess.run(["bash", "deploy/credentials.sh", tmp_path], check=True)
        files = {
            "CA_FILE": bench.stack.folder / "tls/tls.crt",
            "CLIENT__CERT": tmp_path / "tls/tls.crt",
            "CLIENT__KEY": tmp_path / "tls/tls.key",
        }
        settings = {f"DASK_DISTRIBUTED__COMM__TLS__{name}": str(path) for name, path in files.items()}
    options = ("--store", tmp_path / "store", "--scheduler", bench.address)
    result = command_process("run", bench.folder / "job.yaml", *options, env=os.environ | settings)
    assert result.stderr.startswith(f"Error: no Dask scheduler accepts TLS from here at {bench.address}")
    assert not (tmp_path / "store").exists()
