"""Requests to S3 that fail for a while, or for good."""

import itertools

import pytest

from cubesep.errors import InputError, StoreError
from cubesep.formats.maps import MapFile
from cubesep.location import as_location
from cubesep.pipeline.files import Finder
from cubesep.store.objects import Objects
from tests.faulty_proxy import FAULTS, faulty_proxy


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


def test_a_wait_that_is_no_number(monkeypatch):
    monkeypatch.setenv("CUBESEP_S3_WAIT_SECONDS", "1m")
    with pytest.raises(InputError, match="a whole number of seconds"):
        as_location("s3://bucket").filesystem()
