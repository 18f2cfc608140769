import healpy as hp
import numpy as np
import pytest

import cubesep
from cubesep import CommonMask, Comparison, OnePoint, Templates, cmb_from_arrays
from cubesep.errors import InputError
from cubesep.sphere.alm import filtered
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.points import point_harmonics
from cubesep.sphere.windows import gaussian_transfer
from tests.helpers import as_cubes, high_latitude, null_skies, rms

pytestmark = pytest.mark.usefixtures("synchronous")
X, Y, Z = hp.pix2vec(16, np.arange(3072))
DUST = (np.exp(-((Z / 0.5) ** 2)) * (1.5 + np.array([X, np.sin(9 * Y), np.cos(11 * X)]))).astype(np.float32)


def correlated(sky, cmb, noise, template=DUST, **options):
    cubes = as_cubes(sky, cmb, noise, mask=high_latitude(16), **options)
    return (
        Templates(high_pass=(5, 10))
        .run(*cubes, maps={"dust": cmb_from_arrays(template, 640)})
        .sel(template="dust")
        .compute()
    )


def test_correlations_are_pearsons_with_errors_from_the_ensemble():
    cmb, noise = null_skies(1, 21)
    skies, kept = cmb + noise, high_latitude(16)
    result = correlated(skies[0], cmb[1:], noise[1:])

    def pearson(maps, template):
        return [np.corrcoef(maps[rows, kept].ravel(), template[rows, kept].ravel())[0, 1] for rows in (0, slice(1, 3))]

    def high_passed(maps):
        eq_2 = (1 - np.cos(np.pi * np.clip((np.arange(48) - 5) / 5, 0, 1))) / 2
        return hp.alm2map([hp.almxfl(alm, eq_2) for alm in hp.map2alm(maps, use_weights=True)], 16)

    direct = np.array([[*pearson(one, DUST), pearson(high_passed(one), high_passed(DUST))[1]] for one in skies])
    assert result["signal"].values.tolist() == ["T", "P", "P_high_pass"]
    np.testing.assert_allclose(result["r"][:2], direct[0, :2], atol=1e-5)
    np.testing.assert_allclose(result["r"][2], direct[0, 2], atol=1e-3)
    np.testing.assert_allclose(result["sigma"], direct[1:].std(axis=0, ddof=1), rtol=0.01)


def test_a_planted_residual_is_detected_by_its_template_and_by_the_one_point_statistics():
    cmb, noise = null_skies(2, 41)
    sky = cmb[0] + noise[0] + DUST * np.float32([[150], [1.5], [1.5]])
    clean, dirty = (correlated(one, cmb[1:], noise[1:]) for one in (cmb[0] + noise[0], sky))
    assert (abs(clean["r"]) < 3 * clean["sigma"]).all() and (dirty["r"] > 3 * dirty["sigma"]).all()
    assert (dirty["pte"] == 0).all()
    tails = OnePoint().run(*as_cubes(sky, cmb[1:], noise[1:]), mask=high_latitude(16))["lower_tail"]
    assert (tails.sel(nside=16) > 0.95).all()


def test_a_template_gets_the_filter_that_the_map_carries():
    cmb, noise = null_skies(3, 4)
    filtered_dust = cubesep.downgrade(cmb_from_arrays(DUST, 640), 16, high_pass=(5, 10))["maps"].values[0]
    result = correlated(filtered_dust, cmb, noise, high_pass=(5, 10))
    assert result["signal"].values.tolist() == ["T", "P_high_pass"] and (result["r"] > 0.999).all()


def test_a_difference_of_channels_holds_no_cmb_whatever_their_beams():
    channels = [cubesep.Channel("K", 23, 600), cubesep.Channel("Ka-band", 33, 400)]
    seen = cubesep.Simulation(nside=32, foregrounds=[]).component(
        "cmb", [one.changed(depth_uk_arcmin=1) for one in channels]
    )
    cmb = {one.name: seen[one.name]["maps"].values[0] for one in channels}
    dust = cubesep.downgrade(cmb_from_arrays(hp.ud_grade(DUST, 32), 0), 32, 600)["maps"].values[0]
    sky = cubesep.sky_from_arrays({**cmb, "K": cmb["K"] + dust}, channels)
    cubes = [cmb_from_arrays(cmb["Ka-band"], 400)]
    cubes += [cubesep.cmb_ensemble_from_arrays(null_skies(4, 3, 32)[0], cubes[0])]
    r = (
        Templates(channels=["K-Ka-band", "Ka-band"])
        .run(*cubes, sky=sky, maps={"dust": cmb_from_arrays(dust, 600)})["r"]
        .compute()
    )
    np.testing.assert_allclose(r.sel(template="K-Ka-band"), r.sel(template="dust"), atol=2e-3)
    np.testing.assert_allclose(r.sel(template="Ka-band"), 1, atol=1e-4)
    with pytest.raises(InputError, match="unknown channel of a template 'Q'"):
        Templates(channels="K-Q").run(*cubes, sky=sky)
    with pytest.raises(InputError, match="is constant"):
        Templates().run(*cubes, maps={"flat": cmb_from_arrays(np.ones(12288), 400)}).compute()


def test_one_point_statistics_by_component_are_those_of_each_sum():
    cmb, noise = null_skies(5, 21)
    spikes = 400 * (np.arange(3072) % 300 == 0).astype(np.float32)
    parts = {"cmb": cmb[0], "noise": noise[0], "dust": DUST, "radio": spikes}
    ensembles = as_cubes(cmb[0], cmb[1:], noise[1:])[1:]
    components = {name: cmb_from_arrays(maps, 640) for name, maps in parts.items()}
    sky = cmb[0] + noise[0] + DUST + np.array([spikes, 0 * spikes, 0 * spikes])
    result = OnePoint().run(cmb_from_arrays(sky, 640), *ensembles, components=components).compute()
    dusty = OnePoint().run(cmb_from_arrays(cmb[0] + noise[0] + DUST, 640), *ensembles)
    np.testing.assert_allclose(result["component_value"].sel(component="dust"), dusty["value"], rtol=1e-4)
    np.testing.assert_allclose(result["component_value"].sel(component="all"), result["value"], rtol=1e-3)
    kurtosis = result["component_lower_tail"].sel(mask_field="T", nside=16, statistic="kurtosis")
    assert (kurtosis == 1).values.tolist() == [False, False, True, True]


def test_the_table_and_the_differences_match_a_direct_calculation():
    cmb, noise = null_skies(6, 3)
    north, offset = Z > -0.5, np.array([30 + 10 * X, 0 * X, 0 * X])
    splits = {"full": cmb[0] + noise[0], "hm1": cmb[0] + noise[0] + noise[1], "hm2": cmb[0] + noise[0] - noise[1]}
    cmbs = {
        "a": cmb_from_arrays(splits, 640, mask={"T": north, "P": X > 0}),
        "b": cmb_from_arrays(cmb[0] + noise[2] + offset, 640, mask=high_latitude(16)),
        "old": cmb_from_arrays(cmb[0, 0], 640),
    }
    result = Comparison().run(cmbs, truth=cmb_from_arrays(cmb[0], 640)).compute()
    common, row = north & high_latitude(16), result.sel(label="a", table_nside=16)
    np.testing.assert_allclose(row["f_sky"][:, 0], [north.mean(), common.mean()])
    np.testing.assert_allclose(row["std"][:, 0], [splits["full"][0, one].std(ddof=1) for one in (north, common)], 1e-5)
    np.testing.assert_allclose(row["half_difference_std"][0, 1:], noise[1][1:, X > 0].std(axis=1, ddof=1), 1e-4)
    assert result["half_difference_std"].sel(label="b").isnull().all()
    assert (result["std"].sel(label="a", table_nside=8) < row["std"]).all()
    for pair, expected in {"a - b": noise[0] - noise[2], "b - input": noise[2]}.items():
        found = result.sel(pair=pair)
        temperature = hp.remove_dipole(np.where(common, expected[0], hp.UNSEEN))[common]
        np.testing.assert_allclose(found["difference"].values[0, common], temperature, atol=1e-3)
        np.testing.assert_allclose(found["difference"][1:], expected[1:], atol=1e-5)
        assert found["difference_rms"][0] == pytest.approx(rms(temperature), 1e-4)
    assert result["difference_rms"].sel(pair="a - old").isnull().values.tolist() == [False, True, True]


def test_the_common_mask_is_the_union_extended_by_scatter_and_by_polarized_sources():
    cmb, noise = null_skies(7, 1, 64)[0], np.random.default_rng(7).normal(size=(4, 3, 49152)) * [[3], [1], [1]]
    x, _, z = hp.pix2vec(64, np.arange(49152))
    noise[1, 0, 1000], noise[2, 1:, 2000] = 100, 40
    own = [np.abs(z) > 0.2, x < 0.9, z < 0.5]
    cmbs = {
        name: cmb_from_arrays(cmb[0] + noise[n] + 50 * (n == 1) * np.eye(3, 1), 160, mask=own[n])
        for n, name in enumerate("abc")
    }
    place = np.array([[2.4, 1.0]])
    source = filtered(point_harmonics(place, np.array([[0], [0.03], [0.02]]), 191), gaussian_transfer(160, 64, 191))
    sky = cubesep.sky_from_arrays({"30": cmb[0] + noise[3] + synthesize(source, 64)}, [cubesep.Channel("30", 30, 160)])
    result = CommonMask(methods="a, b").run(cmbs, sky=sky).compute()
    union, scatter, sources, both = result["masks"].values
    assert (union == own[0] & own[1]).all() and np.array_equal(result["mask"], sources)
    assert not scatter[0, 1000] and not scatter[1, 2000] and (union & ~scatter).sum() < 7
    hole = np.array(hp.pix2ang(64, np.flatnonzero(union[1] & ~sources[1])))
    assert hole.shape[1] > 10 and np.degrees(hp.rotator.angdist(hole, place[0])).max() < 5
    assert np.array_equal(sources[0], union[0]) and np.array_equal(both, scatter & sources)
    np.testing.assert_allclose(result["f_sky"], result["masks"].mean("cell"))
    assert np.array_equal(result["apodized"] > 0, result["mask"])

    given = CommonMask(variant="scatter", t_scatter=5).run(cmbs)["mask"].values[0]
    kept = own[0] & own[1] & own[2]
    spread = (noise[:3, 0] - noise[:3, 0, kept].mean(axis=1, keepdims=True)).std(axis=0, ddof=1)
    assert (given != kept & (spread <= 5)).sum() <= 1  # to rounding
    with pytest.raises(InputError, match="mask leaves 0 pixels"):
        CommonMask().run(cmbs, mask=z > 0.6).compute()


def test_a_map_or_a_template_of_part_of_the_sky_is_analysed_where_it_has_values():
    cmb, noise = null_skies(8, 9)
    skies, north = cmb + noise, Z > 0
    whole, cut = (
        as_cubes(skies[0], skies[1:], mask=north),
        as_cubes(*(np.where(north, one, np.nan) for one in (skies[0], skies[1:]))),
    )
    dust = {"dust": cmb_from_arrays(DUST[0], 640)}
    expected = Templates().run(*whole, maps=dust)["r"].values
    assert Templates().run(*cut, maps=dust)["r"].values == pytest.approx(expected, abs=1e-5)
    dust = {"dust": cmb_from_arrays(np.where(north, DUST[0], np.nan), 640)}
    assert Templates().run(*as_cubes(skies[0], skies[1:]), maps=dust)["r"].values == pytest.approx(expected, abs=1e-5)
    assert np.isfinite(OnePoint().run(*cut)["value"]).all()


def test_the_noise_that_a_channel_shares_with_the_map_is_measured_from_the_splits():
    cmb, noise = null_skies(9, 44)
    splits = {"full": 0, "hm1": 1, "hm2": -1}
    a, b = ({split: cmb[0] + noise[n] + sign * noise[n + 2] for split, sign in splits.items()} for n in (0, 1))
    sky = cubesep.sky_from_arrays({"a": a, "b": b}, [cubesep.Channel(name, 30, 640) for name in "ab"])
    cube = cmb_from_arrays(a, 640)
    ensemble, analysis = cubesep.cmb_ensemble_from_arrays((cmb + noise)[4:], cube), Templates(channels="a-b")
    result = analysis.run(cube, ensemble, sky=sky).compute()
    assert (result["r"] > 10 * result["sigma"]).all()
    assert (abs(result["r"] - result["noise_r"]) < 0.15 * result["r"]).all() and not analysis.summary(result)
    unsplit = analysis.run(cube.sel(split=["full"]), ensemble, sky=sky).compute()
    assert "may be their shared noise" in analysis.summary(unsplit)


@pytest.mark.parametrize("outside", [np.nan, 0])
def test_the_common_mask_finds_the_polarized_source_of_a_partial_sky_and_no_other(outside):
    north, place = hp.pix2vec(32, np.arange(12288))[2] > 0.3, np.array([[0.5, 1.0]])
    source = filtered(point_harmonics(place, np.array([[0], [0.2], [0.1]]), 95), gaussian_transfer(320, 32, 95))
    maps = np.random.default_rng(10).normal(size=(3, 12288)) + synthesize(source, 32)
    sky = cubesep.sky_from_arrays({"30": np.where(north, maps, outside)}, [cubesep.Channel("30", 30, 320)])
    mask = CommonMask().run({"a": cmb_from_arrays(maps * north, 320, mask=north)}, sky=sky)["mask"].values
    hole = np.array(hp.pix2ang(32, np.flatnonzero(north & ~mask[1])))
    assert hole.shape[1] > 10 and np.degrees(hp.rotator.angdist(hole, place[0])).max() < 10


@pytest.mark.parametrize("outside", [np.nan, 0])
def test_the_edge_of_a_partial_template_does_not_hide_a_residual(outside):
    cmb, noise = null_skies(11, 4)
    clouds, north = cmb[3, 0], Z > 0
    cubes = as_cubes(cmb[0, :1] + clouds, cmb[1:, :1] + noise[1:, :1], mask=north)

    def correlation(template):
        return Templates(fwhm_arcmin=900).run(*cubes, maps={"dust": cmb_from_arrays(template, 640)})["r"].values.item()

    expected = correlation(clouds)
    assert expected > 0.4
    assert correlation(np.where(north, clouds + 5000, outside)) == pytest.approx(expected, abs=0.02)
