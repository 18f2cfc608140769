"""Each file of deploy/, run where that needs no Docker, Kubernetes, Slurm or AWS, and else held to its schema."""

import json
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import botocore.session
import pytest
import yaml
from botocore.stub import Stubber
from botocore.validate import validate_parameters
from click.testing import CliRunner
from distributed.cli import dask_scheduler, dask_worker

import cubesep
from cubesep.cli import runs
from deploy.stack import busy_ports
from tests.helpers import command_process
from tests.processes import free_stack_port, listening_addresses

pytestmark = pytest.mark.deploy
ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
RECIPE = {
    "instrument": "wmap9",
    "use": ["K", "W"],
    "simulate": {"nside": 8, "beam_scale": 30, "realizations": 4, "foregrounds": ["dust"]},
    "methods": ["nilc"],
    "analyses": ["one_point"],
}


def output(*line, **options):
    result = subprocess.run([*map(str, line)], capture_output=True, text=True, timeout=300, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def instructions(name):
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    return [line.split()[1:] for line in lines if line.startswith(f"{name} ")]


def assert_is_a_command_of_the_image(line):
    """Its own parser must accept every option."""
    parsers = {"dask scheduler": dask_scheduler.main, "dask worker": dask_worker.main, "cubesep run": runs.run}
    parsers[" ".join(line[:2])].make_context(line[1], line[2:])


def test_the_image_is_pinned_and_is_not_root():
    [[base]] = instructions("FROM")
    assert re.fullmatch(r"python:3\.11\.\d+-slim-\w+", base)
    assert int(instructions("USER")[-1][0]) > 0
    pins = [line for line in (DEPLOY / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", pin) for pin in pins)


def test_what_the_image_copies_builds_the_package_and_holds_no_secret(tmp_path):
    admitted = {line[1:] for line in (DEPLOY / "Dockerfile.dockerignore").read_text().split() if line[0] == "!"}
    assert {source for *sources, _ in instructions("COPY") for source in sources} == admitted
    for *sources, target in instructions("COPY"):
        for source in sources:
            place = tmp_path / target[1:] / (Path(source).name if target.endswith("/") else "")
            place.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, place)
    output(sys.executable, "-m", "pip", "wheel", "--no-deps", tmp_path / "opt/cubesep/source", cwd=tmp_path)
    assert list(tmp_path.glob("cubesep-*.whl"))
    assert not list(tmp_path.rglob("*.key"))
    for file in DEPLOY.glob("[!.]*/*.*"), DEPLOY.glob("*.yaml"):
        for used in (path for one in file for path in re.findall(r"/(opt/cubesep/[\w.-]+)", one.read_text())):
            assert (tmp_path / used).is_file()


def test_shell_scripts():
    output("shellcheck", *DEPLOY.glob("*.sh"), *DEPLOY.glob("slurm/*.sh"), *ROOT.glob("scripts/*.sh"), ROOT / ".ci/run")


def test_compose_needs_its_own_secrets_and_publishes_on_loopback_only(tmp_path):
    shutil.copy(DEPLOY / "compose.yaml", tmp_path)
    assert subprocess.run(["docker-compose", "config", "-q"], cwd=tmp_path, capture_output=True).returncode != 0
    for folder in (".secrets", "other"):
        output("bash", DEPLOY / "credentials.sh", tmp_path / folder)
    for name in ("s3.env", "jupyter.env", "tls/tls.key"):
        assert (tmp_path / ".secrets" / name).read_text() != (tmp_path / "other" / name).read_text()
    assert (tmp_path / ".secrets").stat().st_mode & 0o077 == 0
    services = json.loads(output("docker-compose", "config", "--format", "json", cwd=tmp_path))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert services["s3"]["environment"]["AWS_SECRET_ACCESS_KEY"]
    assert services["jupyter"]["environment"]["JUPYTER_TOKEN"]
    for name in ("scheduler", "worker"):
        assert services[name]["environment"]["DASK_CONFIG"] == "/opt/cubesep/tls.yaml"
        assert_is_a_command_of_the_image(services[name]["command"])


def closed(schema):
    """Kubernetes drops a key that it does not know; here that is to be an error."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    return {"additionalProperties": False} | inner if "properties" in schema and "type" in schema else inner


def test_kubernetes_manifests():
    import jsonschema
    import kubernetes_validate

    manifests = {path.stem: yaml.safe_load(path.read_text()) for path in DEPLOY.glob("kubernetes/*.yaml")}
    cluster = manifests.pop("cluster")["spec"]
    [definition] = Path(sys.prefix, "operator").rglob("crds/daskcluster.yaml")
    [version] = yaml.safe_load(definition.read_text())["spec"]["versions"]
    jsonschema.validate(cluster, closed(version["schema"]["openAPIV3Schema"]["properties"]["spec"]))
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    assert cluster["scheduler"]["service"]["type"] == "ClusterIP"
    for pod in (cluster["scheduler"]["spec"], cluster["worker"]["spec"], manifests["job"]["spec"]["template"]["spec"]):
        [container] = pod["containers"]
        assert pod["securityContext"]["runAsNonRoot"]
        assert {"name": "DASK_CONFIG", "value": "/opt/cubesep/tls.yaml"} in container["env"]
        assert_is_a_command_of_the_image(container["args"])


def test_the_jobs_submitted_to_aws_batch_finish_a_run(tmp_path, monkeypatch):
    """botocore checks each request, and sends none. The definition's command then runs here, as Batch would run it."""
    batch, submitted = botocore.session.Session().create_client("batch"), []
    definition = json.loads((DEPLOY / "aws-batch/job-definition.json").read_text())
    validate_parameters(definition, batch.meta.service_model.operation_model("RegisterJobDefinition").input_shape)
    batch.meta.events.register("provide-client-params.batch.SubmitJob", lambda params, **_: submitted.append(params))
    monkeypatch.setattr(botocore.session.Session, "create_client", lambda *_: batch)
    with Stubber(batch) as stubber:
        for number in range(3):
            stubber.add_response("submit_job", {"jobName": "name", "jobId": f"id-{number}"})
        main = runpy.run_path(str(DEPLOY / "aws-batch/submit_array.py"))["main"]
        assert CliRunner().invoke(main, ["s3://bucket/job.yaml", "2", "--queue", "queue"]).exit_code == 0
    assert [job["dependsOn"] for job in submitted] == [[], [{"jobId": "id-0"}], [{"jobId": "id-1"}]]

    (tmp_path / "job.yaml").write_text(yaml.safe_dump(RECIPE | {"store": "store"}))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for job in submitted:
        values = definition["parameters"] | job["parameters"] | {"recipe": tmp_path / "job.yaml", "workers": 1}
        words = [word.replace("/opt/cubesep", str(DEPLOY)) for word in definition["containerProperties"]["command"]]
        line = [values[word[5:]] if word.startswith("Ref::") else word for word in words]
        for index in range(job["arrayProperties"]["size"]) if "arrayProperties" in job else [None]:
            output(*line, env=os.environ | ({} if index is None else {"AWS_BATCH_JOB_ARRAY_INDEX": str(index)}))
    jobs = command_process("usage", tmp_path / "store", "--json").stdout.splitlines()
    assert [json.loads(job)["scope"] for job in jobs] == ["--sky-only", "--share 0/2", "--share 1/2", ""]
    assert "one_point_nilc" in cubesep.open_catalog(tmp_path / "store")


def test_the_slurm_cluster_loads():
    assert "--walltime" in output(sys.executable, DEPLOY / "slurm/run_on_jobqueue.py", "--help")


def test_the_stack_runs_a_recipe_on_loopback_and_asks_for_its_secrets(tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(RECIPE))
    port, folder = free_stack_port(), tmp_path / "a stack"
    line = [sys.executable, DEPLOY / "stack.py", "--folder", folder, "--port", str(port), "--workers", "1"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as stack:
        try:
            printed = [stack.stdout.readline() for _ in range(6)]
            assert printed[-1].startswith("The stack is up")
            output("bash", "-ec", "".join(printed[3:5]).replace("RECIPE", shlex.quote(str(tmp_path / "job.yaml"))))
            listening = listening_addresses(stack.pid)
            token = (folder / "jupyter.env").read_text().strip().partition("=")[2]
            direct, kernels = urllib.request.build_opener(urllib.request.ProxyHandler({})), "api/kernels"
            assert direct.open(f"http://127.0.0.1:{port + 3}/{kernels}?token={token}").read() == b"[]"
            for place in (f"{port + 3}/{kernels}", f"{port}/cubesep/NAME/catalog.yaml"):
                with pytest.raises(urllib.error.HTTPError, match="403"):
                    direct.open(f"http://127.0.0.1:{place}")
        finally:
            stack.send_signal(signal.SIGINT)
    assert stack.returncode == 0
    assert len(listening) >= 12
    assert set(listening) == {"127.0.0.1"}
    assert not busy_ports(port)
    secret = (folder / "s3.env").read_text().split()[1].partition("=")[2]
    for text in ("".join(printed), *(log.read_text() for log in folder.glob("logs/*"))):
        assert secret not in text
        assert token not in text
