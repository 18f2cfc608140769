"""The real sky into a real S3 server, on two worker processes."""

import json
import os
import secrets
import socket
import subprocess
import time

import intake
import pytest
import s3fs
import yaml

import cubesep
from cubesep.store.store import Store
from tests.helpers import command_process, real_sky_score, wmap_recipe

pytestmark = pytest.mark.seaweedfs


def free_ports(count):
    """SeaweedFS also takes each port plus 10000."""
    ports = []
    for port in range(19000 + os.getpid() % 1000, 22000):
        with socket.socket() as plain, socket.socket() as grpc:
            try:
                plain.bind(("127.0.0.1", port))
                grpc.bind(("127.0.0.1", port + 10000))
            except OSError:
                continue
        ports.append(port)
        if len(ports) == count:
            break
    return ports


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    folder, secret = tmp_path_factory.mktemp("weed"), secrets.token_hex(16)
    credentials = [{"accessKey": "tester", "secretKey": secret}]
    identity = {"name": "tester", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    s3, master, volume, filer = free_ports(4)
    options = (
        f"-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.port={master} -volume.port={volume} "
        f"-filer.port={filer} -s3 -s3.port={s3} -s3.port.iceberg=0 -s3.config=s3.json -master.volumeSizeLimitMB=1024 "
        "-volume.max=100 -volume.preStopSeconds=0 -filer.localSocket=f.sock -s3.localSocket=s.sock"
    )
    with (folder / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
        server = subprocess.Popen(["weed", "server", *options.split()], cwd=folder, stdout=log, stderr=log)
        try:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3}")
            patch.setenv("AWS_ACCESS_KEY_ID", "tester")
            patch.setenv("AWS_SECRET_ACCESS_KEY", secret)
            for _ in range(600):
                assert server.poll() is None, (folder / "log").read_text()[-2000:]
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", s3)) == 0:
                        break
                time.sleep(0.1)
            s3fs.S3FileSystem().mkdir("cmb")
            yield secret
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def recipe(data, tmp_path):
    (tmp_path / "wmap.yaml").write_text(yaml.safe_dump({"store": "s3://cmb/wmap", **wmap_recipe(data)}))
    return tmp_path / "wmap.yaml"


def test_wmap_through_nilc_scores_7_microkelvin_or_less(seaweedfs, recipe, data):
    result = command_process("run", recipe, "--workers", 2)
    assert result.returncode == 0, result.stderr
    assert "(2 workers)" in result.stderr
    cmb = intake.open_catalog("s3://cmb/wmap/catalog.yaml")["cmb_nilc"].read()
    score = real_sky_score(cmb["maps"].values[0, 0], data)
    print(f"real-sky score: {score:.2f} µK")
    assert score <= 7.0
    assert list(cubesep.open_catalog("s3://cmb/wmap").search(kind="cmb")) == ["wmap/cmb_nilc"]
    assert "0 products computed" in command_process("run", recipe).stderr
    assert command_process("verify", "s3://cmb/wmap").returncode == 0
    s3 = s3fs.S3FileSystem(use_listings_cache=False)
    assert not any(seaweedfs.encode() in content for content in s3.cat(s3.find("cmb/wmap")).values())


def test_records_are_create_only(seaweedfs):
    objects = Store("s3://cmb/race", must_exist=False).objects
    assert [objects.create("record", content) for content in (b"first", b"second")] == [True, False]
    assert objects.get("record") == b"first"


@pytest.mark.parametrize(
    ("store", "environment", "expected"),
    [
        ("s3://cmb/wmap", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "a wrong key or secret"),
        ("s3://cmb/wmap", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials were found"),
        ("s3://absent/wmap", {}, "the bucket 'absent' does not exist"),
    ],
)
def test_a_store_that_refuses_gets_one_line(seaweedfs, recipe, store, environment, expected):
    result = command_process("run", recipe, "--store", store, env=os.environ | environment)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert expected in line
