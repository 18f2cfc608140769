"""Every analysis takes cleaned maps that are NaN outside their footprint."""

from functools import cache

import healpy as hp
import numpy as np
import pytest
import xarray as xr

import cubesep
from cubesep.cube.schema import map_cube
from cubesep.errors import InputError
from cubesep.stats.base import JointAnalysis
from cubesep.stats.registry import ANALYSES
from tests.helpers import as_cubes, null_skies

pytestmark = pytest.mark.usefixtures("synchronous")
SPLITS, SEEN = ("full", "hm1", "hm2"), hp.pix2vec(16, np.arange(3072))[2] > -0.1
OPTIONS = {
    "one_point": {"nsides": [16, 8]},
    "n_point": {"nside": 8, "bins": 4, "shapes": "two_point"},
    "fnl": {"fields": "TE", "lmax": 12},
    "lensing_b": {"lmin": 2, "bins": 2},
    "r": {"residual_slopes": []},
    "spectra": {"purify_b": True, "bin_width": 10},
}
ON_MAPS = [name for name, kind in ANALYSES.items() if not kind().builds_on()]


@cache
def whole_sky():
    cmb, first = null_skies(1, 21)
    second = null_skies(2, 21)[1]
    noise = np.stack([(first + second) / 2, first, second], axis=1)
    sky, mc_cmb = as_cubes(cmb[0], cmb[1:], mask=SEEN)
    sky = cubesep.cmb_from_arrays(dict(zip(SPLITS, cmb[0] + noise[0], strict=True)), 640, mask=SEEN)
    mc_noise = map_cube(noise[1:], {"realization": range(20), "split": SPLITS}, sky["transfer"].values, "galactic")
    return sky, mc_cmb.compute(), mc_noise


def only(cube, seen, outside):
    return cube.assign(maps=cube["maps"].copy(data=np.where(seen, cube["maps"], np.float32(outside))).chunk())


def analysed(name, sky, *ensembles):
    analysis = ANALYSES[name](**OPTIONS.get(name, {}))
    if isinstance(analysis, JointAnalysis):
        other = sky.assign(maps=sky["maps"].copy(data=sky["maps"].data[::-1]))
        return analysis.run({"one": sky, "other": other}).compute()
    channel = sky.drop_vars("mask").assign_attrs(channel="353", freq_ghz=353)
    given = {"maps": {"dust": channel}} if name == "templates" else {}
    return analysis.run(sky, *ensembles, **given).compute()


@pytest.mark.parametrize("name", ON_MAPS)
def test_what_lies_outside_a_footprint_never_enters(name):
    sky, *ensembles = whole_sky()
    blank = analysed(name, *(only(cube, SEEN, np.nan) for cube in whole_sky()))
    assert all(np.isfinite(variable).all() for variable in blank.data_vars.values())
    # An ensemble of the whole sky must lose the same pixels as the data, or the two would differ near the edge.
    others = ensembles if "mc_cmb" in ANALYSES[name].needs + ANALYSES[name].wants else None
    expected = analysed(name, only(sky, SEEN, np.nan), *others) if others else analysed(name, only(sky, SEEN, 0))
    xr.testing.assert_allclose(blank, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("name", [name for name in ON_MAPS if not issubclass(ANALYSES[name], JointAnalysis)])
def test_a_missing_pixel_on_the_unmasked_sky_is_refused(name):
    sky, *ensembles = whole_sky()
    with pytest.raises(InputError, match=r"missing pixels|unobserved area"):
        analysed(name, only(sky, np.arange(3072) != 50, np.nan), *ensembles)


def test_a_footprint_is_compared_with_a_whole_sky_as_if_both_ended_there():
    sky = whole_sky()[0]
    result = cubesep.Comparison(nside=8).run({"part": only(sky, SEEN, np.nan), "whole": sky.drop_vars("mask")})
    assert result["difference_rms"].max() < 1e-3 and np.isfinite(result["std"]).all()


def test_rescaled_noise_keeps_its_footprint():
    cubes = [only(cube, SEEN, np.nan) for cube in whole_sky()]
    rescaled = cubesep.rescale(cubes[2], cubesep.Mismatch().run(*cubes).compute(), kind="noise")
    assert (np.isfinite(rescaled["maps"].values) == SEEN).all()
