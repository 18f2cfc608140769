"""The real sky into a real S3 server, on two worker processes."""

import os

import intake
import pytest
import s3fs
import yaml

import cubesep
from cubesep.errors import StoreError
from cubesep.store.store import Store
from tests.helpers import command_process, real_sky_score, wmap_recipe

pytestmark = pytest.mark.seaweedfs


@pytest.fixture
def recipe(data, tmp_path):
    (tmp_path / "wmap.yaml").write_text(yaml.safe_dump({"store": "s3://cubesep/wmap", **wmap_recipe(data)}))
    return tmp_path / "wmap.yaml"


def test_wmap_through_nilc_scores_7_microkelvin_or_less(seaweedfs, recipe, data):
    result = command_process("run", recipe, "--workers", 2)
    assert result.returncode == 0, result.stderr
    assert "(2 workers)" in result.stderr
    cmb = intake.open_catalog("s3://cubesep/wmap/catalog.yaml")["cmb_nilc"].read()
    score = real_sky_score(cmb["maps"].values[0, 0], data)
    print(f"real-sky score: {score:.2f} µK")
    assert score <= 7.0
    assert list(cubesep.open_catalog("s3://cubesep/wmap").search(kind="cmb")) == ["wmap/cmb_nilc"]
    assert "0 products computed" in command_process("run", recipe).stderr
    assert command_process("verify", "s3://cubesep/wmap").returncode == 0
    s3 = s3fs.S3FileSystem(use_listings_cache=False)
    secret = seaweedfs.s3_settings["AWS_SECRET_ACCESS_KEY"]
    assert not any(secret.encode() in content for content in s3.cat(s3.find("cubesep/wmap")).values())


def test_records_are_create_only(seaweedfs):
    objects = Store("s3://cubesep/race", must_exist=False).objects
    assert [objects.create("record", content) for content in (b"first", b"second")] == [True, False]
    assert objects.get("record") == b"first"


@pytest.mark.parametrize(
    ("store", "environment", "expected"),
    [
        ("s3://cubesep/wmap", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "a wrong key or secret"),
        ("s3://cubesep/wmap", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials were found"),
        ("s3://absent/wmap", {}, "the bucket 'absent' does not exist"),
    ],
)
def test_a_store_that_refuses_gets_one_line(seaweedfs, recipe, store, environment, expected):
    result = command_process("run", recipe, "--store", store, env=os.environ | environment)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert expected in line


def test_the_server_refuses_anonymous_clients(seaweedfs):
    Store("s3://cubesep/private", must_exist=False).create()
    with pytest.raises(StoreError, match="access was denied"):
        Store({"url": "s3://cubesep/private", "anon": True})
