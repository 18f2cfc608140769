"""What `cubesep prune` deletes, and above all what it does not."""

from pathlib import Path

import intake
import pytest

import cubesep
from cubesep.errors import CubesepError
from cubesep.pipeline import execute
from cubesep.store import prune
from cubesep.store.claims import claims_in, pruning
from cubesep.store.objects import Objects
from cubesep.store.prune import Pruner
from cubesep.store.store import Store
from cubesep.store.verify import verify
from tests.helpers import command, write_project, write_realizations

pytestmark = pytest.mark.usefixtures("client")


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path / "store [1]")


def run(store, seed=1, count=0, realizations=None, **changes):
    """One channel and its two ensembles: the fewest products that show each rule."""
    simulate = {"nside": 2, "foregrounds": [], "splits": [], "polarization": False, "seed": seed, "realizations": count}
    recipe = {"store": store, "instrument": "wmap9", "use": ["V"], "simulate": simulate, "report": False, **changes}
    return cubesep.run(recipe, realizations=realizations, quiet=True)


def everything(store):
    return Store(store).objects.keys("")


def pruned(store, **options):
    """The kinds that a prune deletes, input cubes included. What is listed must be sound afterwards."""
    listed = list(cubesep.open_catalog(store))
    kinds = sorted(group.kind for group in Pruner(Store(store), inputs=True, **options).delete().superseded)
    assert list(cubesep.open_catalog(store)) == listed
    assert not any(verify(Store(store)).values())
    return kinds


def test_it_shows_first_and_deletes_only_what_is_superseded(store_url):
    job = {"use": ["V", "W"], "simulate": {"nside": 4, "polarization": False, "splits": [], "foregrounds": ["dust"]}}
    run(store_url, **job, methods={"nilc": {"lmax": 6}})
    run(store_url, **job, methods={"nilc": {"lmax": 7}})
    Store(store_url).objects.put_all({"report.html": b"kept", "products/notes.txt": b"kept"})
    before = set(everything(store_url))
    *rows, advice = command("prune", store_url).stdout.splitlines()
    assert [row.split()[0] for row in rows] == ["cmb_nilc", "solution_nilc"]
    assert advice.startswith("Nothing was deleted")
    assert set(everything(store_url)) == before

    assert command("prune", store_url, "--delete").stdout.splitlines()[:-1] == rows
    keys = [row.split("-")[-1].partition("/")[0] for row in rows]
    assert set(everything(store_url)) == {name for name in before if not any(key in name for key in keys)}
    assert intake.open_catalog(f"{store_url}/catalog.yaml")["cmb_nilc"].read().load().attrs["lmax"] == 7
    assert not any(run(store_url, **job, methods={"nilc": {"lmax": 7}}).values())


def test_input_cubes_go_only_when_asked_and_never_another_runs(folder):
    run(folder, seed=1, name="kept")
    for seed in (1, 2, 3):
        run(folder, seed)
    before = everything(folder)
    assert "Kept 1 superseded part " in command("prune", folder, "--delete").stdout
    assert everything(folder) == before
    assert pruned(folder) == ["sky"]
    assert [len(list(Path(folder, name).iterdir())) for name in ("products", "records")] == [2, 2]
    assert [run(folder, seed)["sky_V"] for seed in (1, 2, 3)] == [False, True, False]


def test_the_jobs_of_an_array_are_kept_until_their_whole_run_has_finished(store_url):
    for span in ("0:1", "1:2"):
        run(store_url, count=2, realizations=span)
    run(store_url, seed=2)  # takes their name, so that the catalog lists none of their work
    assert pruned(store_url) == []
    assert "Kept what the unfinished run 'run' needs" in command("prune", store_url).stdout
    assert not any(run(store_url, count=2).values())
    assert not claims_in(Store(store_url).objects)


def test_a_prune_after_every_part_of_a_run_takes_nothing_from_it(store_url, monkeypatch):
    """The run has new parts that no run lists yet, and reuses a sky that was superseded."""
    run(store_url, seed=1)
    run(store_url, seed=2)
    finish, deleted = execute._finish, []

    def finish_between_prunes(*arguments):
        deleted.extend(Pruner(Store(store_url), inputs=True).delete().superseded)
        return finish(*arguments)

    monkeypatch.setattr(execute, "_finish", finish_between_prunes)
    assert run(store_url, seed=1, count=1) == {"sky_V": False, "sky_mc_cmb_V": True, "sky_mc_noise_V": True}
    assert not deleted
    assert pruned(store_url) == ["sky"]


def test_a_run_that_died_is_kept_until_it_is_called_abandoned(folder, monkeypatch):
    run(folder, seed=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(execute, "_finish", lambda *_: 1 / 0)
        run(folder, seed=2)
    assert pruned(folder) == pruned(folder, abandoned_days=1) == []
    assert "sky (no record)" in command("prune", folder, "--inputs", "--abandoned-after", 0).stdout
    assert pruned(folder, abandoned_days=0) == ["sky"]
    assert not claims_in(Store(folder).objects)


def test_a_run_that_comes_between_the_survey_and_the_deleting_keeps_its_products(folder, monkeypatch):
    run(folder, seed=1)
    run(folder, seed=2)

    def after_a_run(*arguments):
        assert not any(run(folder, seed=1).values())
        return pruning(*arguments)

    monkeypatch.setattr(prune, "pruning", after_a_run)
    assert pruned(folder) == []


def test_a_run_does_not_start_on_products_that_are_being_deleted(store_url, monkeypatch):
    run(store_url, seed=1)
    run(store_url, seed=2)
    forget = Store.forget

    def forget_beside_runs(store, part_id):
        with pytest.raises(CubesepError, match="are being pruned"):
            run(store_url, seed=1)
        assert "being pruned already" in command("prune", store_url, "--delete").stderr
        assert not any(run(store_url, seed=2).values())
        forget(store, part_id)

    monkeypatch.setattr(Store, "forget", forget_beside_runs)
    assert pruned(store_url) == ["sky"]
    assert not claims_in(Store(store_url).objects)


def test_a_run_that_was_planned_before_a_prune_lists_nothing_that_is_gone(folder, monkeypatch):
    run(folder, seed=1)
    run(folder, seed=2)
    monkeypatch.setattr(Store, "create", lambda _: pruned(folder))
    with pytest.raises(CubesepError, match="while this run was starting: run it again"):
        run(folder, seed=1)
    assert list(cubesep.open_catalog(folder)) == ["run/sky_V"]


def test_a_prune_that_is_cut_short_leaves_no_product_with_holes(folder, monkeypatch):
    run(folder, seed=1)
    run(folder, seed=2)
    delete = Objects.delete
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Objects, "delete", lambda objects, key: 1 / 0 if "/observed/" in key else delete(objects, key))
        pruned(folder)
    assert not any(verify(Store(folder)).values())
    assert pruned(folder) == ["sky"]


def test_realizations_beyond_the_listed_ones_stay_and_replaced_ones_go(tmp_path):
    recipe, store = write_project(tmp_path, realizations=1, use=["100"], methods=[], analyses=[]), tmp_path / "store"
    cubesep.run(recipe, quiet=True)
    write_realizations(tmp_path, [1])
    cubesep.run(recipe, quiet=True)
    for path in tmp_path.glob("mc/*_00001.fits"):
        path.unlink()
    (tmp_path / "mc/cmb_100_00000.fits").touch()
    cubesep.run(recipe, quiet=True)
    assert pruned(store) == ["sky_mc_cmb"]
    kept = [part for part in Store(store).parts(Store(store).part_ids()) if part.tokens]
    assert sorted(number for part in kept for number in part.tokens) == [0, 0, 1, 1]


def test_a_damaged_product_keeps_its_chunks_for_the_repair(folder):
    run(folder)
    Store(folder).forget(*Store(folder).part_ids())
    assert pruned(folder) == []


def test_a_stored_ancestor_stays_though_no_run_lists_it(folder):
    simulate = {"nside": 4, "polarization": False, "splits": [], "foregrounds": ["dust"], "realizations": 1}
    for stored in (True, False):
        run(folder, use=["V", "W"], methods=["nilc"], simulate=simulate | {"store_ensembles": stored})
    assert not cubesep.open_catalog(folder).search(kind="sky_mc_cmb")
    assert pruned(folder) == []
    assert all(one.store for one in cubesep.open_catalog(folder)["mc_cmb_nilc"].lineage().walk())


def test_what_a_run_takes_as_its_source_stays(folder, tmp_path):
    run(folder, seed=1)
    taking = {"source": folder, "simulate": {"realizations": 1}, "depth_uk_arcmin": 10}
    cubesep.run({"store": tmp_path / "other", **taking}, quiet=True)
    run(folder, seed=2)
    cubesep.run({"store": folder, "name": "within", **taking}, quiet=True)
    run(folder, seed=3)
    assert command("prune", folder, "--inputs", "--used-by", tmp_path / "other").stdout == "Nothing to delete.\n"
    assert pruned(folder) == ["sky"]
    assert cubesep.open_catalog(folder, run="within").sky()["V"]["maps"].notnull().all()
    with pytest.raises(CubesepError, match="has been pruned"):
        cubesep.open_catalog(tmp_path / "other").sky()
