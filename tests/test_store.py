"""The promises of docs/store.md, in a folder and on S3."""

import json
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

from cubesep.errors import DamagedProduct, StoreError
from cubesep.store import writing
from cubesep.store.records import Entry, Provenance
from cubesep.store.store import Store
from cubesep.store.verify import verify
from cubesep.store.writing import Writer

PROVENANCE = Provenance(product="thing", recipe="", settings={}, inputs={}, software={})
VALUES = np.random.default_rng(0).normal(size=(5, 3, 48)).astype(np.float32)
VALUES[4] = np.nan  # a chunk that equals the fill value


@pytest.fixture
def store(store_url):
    store = Store(store_url, must_exist=False)
    store.create()
    return store


def dataset(maps=None):
    variables = {
        "maps": (("sample", "stokes", "cell"), da.from_array(VALUES, chunks=(2, 3, 48)) if maps is None else maps),
        "alm": ("lm", da.arange(6, chunks=3).astype(np.complex64)),
        "mask": ("cell", da.zeros(48, dtype=bool)),
        "scalar": ((), da.ones(3).sum()),
        "zeros": ("stokes", np.zeros(3, int)),
    }
    return xr.Dataset(variables, {"stokes": np.array(list("IQU"), object)}, {"nside": 2})


def write(store, data, path="products/thing.zarr"):
    writer = Writer(store.objects, path, data)
    dask.compute(writer.writes(*dask.compute(writer.start())))
    writer.confirm()
    return store.finish("key/whole", writer, None, PROVENANCE)


def read(store):
    return Store(store.url).open(Entry(parts=["key/whole"], metadata={}))


def plain_xarray(store):
    options = store.objects.location.storage_options or None
    return xr.open_zarr(store.objects.url("products/thing.zarr"), consolidated=False, storage_options=options)


def test_a_dataset_comes_back_whole_and_lazy(store, no_compute):
    write(store, dataset())
    with no_compute():
        found = read(store)
    assert found["maps"].chunks[0] == (2, 2, 1)
    xr.testing.assert_identical(found.compute(), dataset().compute())
    np.testing.assert_array_equal(plain_xarray(store)["maps"], VALUES)
    assert verify(store) == {"key/whole": []}


def test_large_blocks_are_split_into_several_chunks(store, monkeypatch):
    monkeypatch.setattr(writing, "_LARGEST_CHUNK_BYTES", 150)
    write(store, dataset())
    assert plain_xarray(store)["maps"].encoding["chunks"] == (2, 1, 16)
    assert plain_xarray(store).chunks["cell"] == (16, 16, 16)
    np.testing.assert_array_equal(read(store)["maps"], VALUES)


@pytest.mark.parametrize(
    "key", ["maps/c/1/0/0", "alm/c/0", "mask/c/0", "zeros/c/0", "stokes/c/0", "crs", "alm/zarr.json", "zarr.json"]
)
@pytest.mark.parametrize("fault", ["missing", "damaged", "emptied"])
def test_a_bad_object_is_named_and_never_read_as_data(store, key, fault):
    write(store, dataset().assign_coords(crs=np.int8(0)))
    path = f"products/thing.zarr/{'crs/c' if key == 'crs' else key}"
    if fault == "missing":
        store.objects.delete(path)
    else:
        content = bytearray(store.objects.get(path))
        content[len(content) // 2] ^= 1
        store.objects.put_all({path: b"" if fault == "emptied" else bytes(content)})
    message = f"{path} is {fault.replace('emptied', 'damaged')}"
    with pytest.raises(DamagedProduct, match=message):
        read(store).compute()
    (reported,) = verify(store)["key/whole"]
    assert message in reported


def test_other_readers_see_nan_for_a_missing_chunk(store):
    write(store, dataset())
    for key in ("maps/c/0/0/0", "alm/c/0"):
        store.objects.delete(f"products/thing.zarr/{key}")
    assert np.isnan(plain_xarray(store)["maps"][:2]).all()
    assert np.isnan(plain_xarray(store)["alm"][:3]).all()


def test_an_unfinished_part_does_not_exist_and_resumes_from_its_chunks(store):
    made = []

    def make(block, fail, block_id=None):
        if fail and block_id[0] == 1:
            raise RuntimeError("stopped")
        made.append(block_id[0])
        return block

    def maps(fail):
        return dataset()["maps"].data.map_blocks(make, fail, meta=VALUES[:0])

    writer = Writer(store.objects, "products/thing.zarr", dataset(maps(True)))
    flags = writer.writes(writer.start())[0]
    flags.blocks[[0, 2]].compute()
    with pytest.raises(RuntimeError):
        flags.blocks[1].compute()
    with pytest.raises(StoreError, match="cannot be seen from here"):
        writer.confirm()
    assert store.part_ids() == []
    made.clear()
    write(store, dataset(maps(False)))
    assert made == [1]
    np.testing.assert_array_equal(read(store)["maps"], VALUES)


def test_a_block_of_the_wrong_type_is_not_cast(store):
    with pytest.raises(ValueError, match="float64"):
        write(store, dataset(dataset()["maps"].data.map_blocks(np.float64, meta=VALUES[:0])))


def test_the_first_record_wins(store):
    write(store, dataset(), "products/first.zarr")
    assert write(Store(store.url), dataset() * 2, "products/second.zarr").path == "products/first.zarr"
    np.testing.assert_array_equal(read(store)["maps"], VALUES)


def test_of_many_writers_in_a_folder_exactly_one_creates_an_object(tmp_path):
    objects = Store(tmp_path, must_exist=False).objects
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: objects.create("record", bytes([n]) * 100_000), range(32)))
    assert objects.get("record") == bytes([won.index(True)]) * 100_000
    assert sum(won) == 1


def test_places_that_are_not_this_kind_of_store_are_refused(store_url):
    with pytest.raises(StoreError, match="holds no cubesep store"):
        Store(store_url)
    objects = Store(store_url, must_exist=False).objects
    objects.put_all({"catalog.yaml": b"someone else's"})
    with pytest.raises(StoreError, match="not cubesep's"):
        Store(store_url, must_exist=False)
    objects.put_all({"cubesep.json": json.dumps({"format": 99}).encode()})
    with pytest.raises(StoreError, match="upgrade cubesep"):
        Store(store_url)


def test_a_missing_bucket_is_told_from_a_missing_store(moto):
    with pytest.raises(StoreError, match="the bucket 'absent' does not exist"):
        Store("s3://absent/store", must_exist=False)
