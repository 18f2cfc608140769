"""Requests to S3 that fail for a while, or for good."""

import dataclasses
import itertools
import pickle
import socket

import numpy as np
import pytest

from cubesep.errors import InputError, StoreError
from cubesep.formats.header import read_header
from cubesep.formats.maps import MapFile, reading_of_mask
from cubesep.location import as_location
from cubesep.pipeline.files import Finder
from cubesep.s3 import PatientS3
from cubesep.store.objects import Objects
from tests.faulty_proxy import FAULTS, faulty_proxy
from tests.helpers import command, write_map


@pytest.mark.parametrize("fault", FAULTS)
def test_every_other_request_may_fail(moto, bucket, fault):
    faults = itertools.cycle([fault, None])
    with faulty_proxy(moto, lambda _: next(faults)) as url:
        objects = Objects(as_location({"url": f"{bucket}/store", "endpoint_url": url}))
        objects.create("records/a", b"first")
        assert not objects.create("records/a", b"second")
        assert [objects.get("records/a"), objects.get("records/a"), objects.get("absent")] == [b"first", b"first", None]
        assert objects.sizes("records") == objects.sizes("records") == {"records/a": 5}


def test_an_outage_is_never_taken_for_an_empty_folder(moto, bucket, monkeypatch):
    monkeypatch.setenv("CUBESEP_S3_WAIT_SECONDS", "0")
    with faulty_proxy(moto, lambda _: "503") as url, pytest.raises(StoreError, match="has answered with error 503"):
        Finder().realizations(MapFile(url=f"{bucket}/mc/{{realization}}.fits", endpoint_url=url), "030", "cmb")


@pytest.fixture
def closed(monkeypatch):
    """The URL of a port that is ours, and on which nothing listens. An outage is waited out for a second."""
    monkeypatch.setattr("cubesep.s3._FIRST_CONTACT_SECONDS", 0)
    monkeypatch.setattr("cubesep.s3._DEFAULT_WAIT_SECONDS", 1)
    monkeypatch.setattr("cubesep.s3._LONGEST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(PatientS3, "_reached", set())
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_a_wrong_endpoint_is_not_waited_for_unless_a_wait_is_set(closed, monkeypatch):
    result = command("catalog", "s3://bucket/store", "--endpoint-url", closed)
    assert result.exit_code == 1
    assert result.stderr.startswith(f"Error: s3://bucket: nothing answers at {closed}; check the endpoint's host")
    with pytest.raises(StoreError, match="nothing answers"):
        Finder().realizations(MapFile(url="s3://bucket/{realization}.fits", endpoint_url=closed), "030", "cmb")
    monkeypatch.setenv("CUBESEP_S3_WAIT_SECONDS", "0")
    assert "has not answered for" in command("catalog", "s3://bucket/store", "--endpoint-url", closed).stderr


@pytest.mark.parametrize("key", ["present", "absent"])
def test_a_server_that_has_once_answered_is_waited_for(moto, bucket, closed, key):
    Objects(as_location(bucket)).put_all({"present": b"1"})
    faults = itertools.chain([None], itertools.repeat("cut request"))
    with faulty_proxy(moto, lambda _: next(faults)) as url:
        objects = Objects(as_location({"url": bucket, "endpoint_url": url}))
        objects._filesystem.retries = 1
        objects.get(key)
        with pytest.raises(StoreError, match="has not answered for"):
            objects.get(key)


def test_a_worker_waits_from_its_first_request(closed, tmp_path):
    location = as_location({"url": "s3://bucket/store", "endpoint_url": closed})
    with pytest.raises(StoreError, match="has not answered for"):
        pickle.loads(pickle.dumps(Objects(location))).get("key")
    mask = MapFile(url=str(write_map(tmp_path / "mask.fits", np.ones(48, np.float32))))
    with pytest.raises(StoreError, match="has not answered for"):
        dataclasses.replace(reading_of_mask(mask, read_header(mask)), file=location).read_mask()


def test_a_wait_that_is_no_number(monkeypatch):
    monkeypatch.setenv("CUBESEP_S3_WAIT_SECONDS", "1m")
    with pytest.raises(InputError, match="a whole number of seconds"):
        as_location("s3://bucket").filesystem()
