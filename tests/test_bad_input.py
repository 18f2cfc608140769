"""Each fault gets one line that names it, before anything is computed or written."""

import socket

import numpy as np
import pytest

from cubesep.pipeline import cluster
from tests.helpers import cluster_in_process, command, edit_recipe, write_map, write_project

ONES = np.ones((3, 3072), np.float32)


def refusal(*arguments):
    result = command(*arguments)
    assert result.exit_code == 1
    assert len(result.output.splitlines()) == 1
    return result.output


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"metods": ["nilc"]}, "unknown key 'metods': did you mean 'methods'?"),
        ({"output": {"fwhm": 5}}, "output: unknown key 'fwhm': did you mean 'fwhm_arcmin'?"),
        (
            {"methods": {"nilc": {"covarience": "local"}}},
            "methods.nilc: unknown key 'covarience': did you mean 'covariance'?",
        ),
        ({"methods": {"nilc": {"covariance": "x"}}}, "methods.nilc.covariance: must be 'pooled' or 'local', not 'x'"),
        ({"methods": {"nilc": {"ell_peaks": [9, 3]}}}, "ell_peaks: the peaks must rise"),
        ({"methods": {"../x": {"method": "nilc"}}}, "the label '../x' names products"),
        ({"methods": ["nlic"]}, "unknown method 'nlic': did you mean 'nilc'?"),
        ({"methods": []}, "analyses need a CMB map"),
        ({"analyses": ["onepoint"]}, "did you mean 'one_point'?"),
        ({"analyses": {"one_point": {"nsides": [64]}}}, "but the map has Nside 16"),
        ({"instrument": "planck"}, "did you mean 'planck2015'?"),
        ({"instrument": "planck2015", "channels": {"30": {}}}, "channels.30: a new channel needs freq_ghz"),
        ({"channels": {"143": {"freq_ghz": 143}}}, "channel 143 has no beam"),
        (
            {"channels": {"143": {"freq_ghz": "143 GHz"}}},
            "channels.143.freq_ghz: must be a valid number, not '143 GHz'",
        ),
        ({"use": ["143"]}, "too few channels"),
        ({"use": ["143", "30"]}, "did you mean '030'?"),
        ({"store": None}, "no `store`"),
        ({"store": "job.yaml"}, "job.yaml: Not a directory"),
        ({"store": "ftp2://x"}, "cannot be a store"),
        ({"output": {"nside": 16384}}, "output.nside: Nside 16384 is above the limit of 8192"),
        ({"output": {"nside": 100}}, "power of two"),
        ({"lmax": 100}, "lmax 100 is more than maps of Nside 16 hold"),
        ({"unit": "Jy/beam"}, "unit: unknown unit 'Jy/beam'"),
        ({"maps": "maps"}, "is a folder"),
        ({"maps": "maps/sky_143_full.fits"}, "put {channel} in the pattern"),
        ({"maps": {"full": "maps/sky_{channel}_full.fits", "hm1": "x"}}, "both hm1 and hm2"),
        ({"maps": None}, "the recipe has no sky"),
        ({"mask": "absent.fits"}, "absent.fits: no such file"),
        ({"monte_carlo": {"cmb": "mc/cmb_{channel}_00000.fits"}}, "needs {realization}"),
        ({"monte_carlo": {"cmb": "mc/x_{channel}_{realization}.fits"}}, "monte_carlo.cmb: no file matches"),
        ({"monte_carlo": None}, "analyses.one_point needs mc_cmb_nilc"),
        ({"maps": None, "simulate": {"nside": 16}}, "has no noise to simulate: give depth_uk_arcmin"),
        ({"unit": "K"}, "is in uK_CMB, but the recipe's `unit` says K"),
        ({"unit": "uK_RJ"}, "is in uK_CMB, but the recipe's `unit` says uK_RJ"),
        ({"methods": ["nilc", {"nilc": {"lmax": 9}}]}, "methods: a name appears twice"),
        ({"monte_carlo": dict.fromkeys(["cmb", "noise"], "mc/cmb_{channel}_{realization}.fits")}, "both CMB and noise"),
        ({"store": "s3:/bucket/x"}, "a URL has two slashes"),
        ({"store": "$SCRATCH/x"}, "are not expanded"),
        ({"store": {"url": "s3://b/x", "endpoint_url": "127.0.0.1:9"}}, "store.endpoint_url: must be a URL"),
        ({"channels": {"143": {"freq_ghz": 143, "beam": "maps/sky_143_full.fits"}}}, "is a map, not a beam"),
        ({"depth_uk_arcmin": -1}, "depth_uk_arcmin: must be greater than or equal to 0"),
        ({"simulate": {"foregrounds": ["dsut"]}}, "unknown foreground 'dsut': did you mean 'dust'?"),
        ({"simulate": {"pysm": ["dd1"]}}, "unknown PySM model 'dd1'"),
        ({"simulate": {"fiducial": True, "components": ["sz"]}}, "unknown component in simulate.components 'sz'"),
        ({"simulate": {"components": ["cmb"]}}, "add `fiducial: true`"),
        ({"simulate": {"fiducial": True, "nside": 32}}, "must match the real maps"),
        ({"cosmology": {"h0": 70}}, "cosmology: unknown key 'h0'"),
        ({"rescale": {"noise": "yes"}}, "rescale.noise: must be a positive number or `measured`"),
    ],
)
def test_bad_recipes(tmp_path, changes, expected):
    assert expected in refusal("run", write_project(tmp_path, **changes))
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"store: a\nstore: b\n", "line 2: the key 'store' appears twice"),
        (b"maps:\n\tfull: x\n", "line 2"),
        (b"maps:\n  full: {channel}.fits\n", "quote a pattern"),
        (b"", "is not a recipe"),
        (b"a: &a [*a]", "refers to itself"),
        ("store: out".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_bad_yaml(tmp_path, text, expected):
    (tmp_path / "job.yaml").write_bytes(text)
    assert expected in refusal("run", tmp_path / "job.yaml")


@pytest.mark.parametrize(
    "store",
    [
        {"url": "s3://b/p", "secret": "hunter2"},
        "s3://me:hunter2@b/p",
        {"url": "s3://b", "endpoint_url": "http://a:hunter2@127.0.0.1"},
    ],
)
def test_keys_in_a_recipe_are_refused_and_not_repeated(tmp_path, store):
    message = refusal("run", write_project(tmp_path, store=store))
    assert "AWS_SECRET_ACCESS_KEY" in message
    assert "hunter2" not in message


def unlink(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


def truncate(folder):
    path = folder / "mc/noise_353_00003.fits"
    path.write_bytes(path.read_bytes()[:20000])


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (unlink("maps/sky_100_hm2.fits"), "sky_100_hm2.fits: no such file"),
        (unlink("mc/noise_143_00002.fits"), "monte_carlo.noise: realization 2 lacks channel 143"),
        (unlink("mc/noise_*_00003.fits"), "cannot be paired: realization 3 (1 in all) has CMB but no noise"),
        (truncate, "noise_353_00003.fits is truncated"),
        (lambda at: write_map(at / "mc/cmb_030_00001.fits", ONES, None), "cmb_030_00001.fits states no unit"),
        (lambda at: write_map(at / "mc/cmb_030_1.fits", ONES), "are both realization 1"),
        (lambda at: write_map(at / "maps/sky_143_hm1.fits", ONES, COORDSYS="C"), "sky_143_hm1.fits is equatorial"),
        (lambda at: write_map(at / "maps/sky_143_hm1.fits", ONES[:, :768]), "sky_143_hm1.fits has Nside 8"),
        (lambda at: [write_map(path, ONES[0]) for path in at.glob("mc/cmb_030*")], "channel 030 has no Q and U"),
    ],
)
def test_bad_files(tmp_path, damage, expected):
    recipe = write_project(tmp_path)
    damage(tmp_path)
    assert expected in refusal("run", recipe)
    assert not (tmp_path / "store").exists()


def test_a_template_without_a_unit(tmp_path):
    write_map(tmp_path / "dust.fits", ONES, None)
    simulate = {"fiducial": True, "templates": {"dust": {"path": "dust.fits", "freq_ghz": 353}}}
    assert "dust.fits states no unit" in refusal("run", write_project(tmp_path, 0, simulate=simulate, unit="K"))


def test_bad_arguments(tmp_path):
    recipe = write_project(tmp_path)
    assert "A below B" in refusal("run", recipe, "--realizations", "5:2")
    assert "within --realizations" in refusal("run", recipe, "--realizations", "50:60")
    assert "no such file" in refusal("run", tmp_path / "absent.yaml")
    assert "holds no cubesep store" in refusal("catalog", tmp_path)
    assert "did you mean 'wmap9'" in refusal("init", "wmap")


def test_an_absent_bucket(tmp_path, moto):
    assert "the bucket 'absent' does not exist" in refusal("run", write_project(tmp_path, store="s3://absent/x"))


def test_an_unreachable_scheduler(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert f"no Dask scheduler answers at {address}" in refusal(
            "run", write_project(tmp_path), "--scheduler", address
        )


def test_a_job_that_cannot_fit_in_memory(tmp_path, monkeypatch):
    recipe = write_project(tmp_path, 0, maps=None, depth_uk_arcmin=30, simulate={"nside": 8192})
    monkeypatch.setattr(cluster, "MEMORY_LIMIT", 16 << 30)
    assert "of memory for one task, but a worker has 16.00 GiB" in refusal("run", recipe)
    edit_recipe(recipe, simulate={"nside": 2048})
    with cluster_in_process(memory_limit="2GB") as small:
        assert "more memory per thread" in refusal("run", recipe, "--scheduler", small.scheduler_address)
