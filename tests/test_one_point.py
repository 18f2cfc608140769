import dask
import dask.array as da
import numpy as np
import pytest
from scipy import optimize, stats

from cubesep import OnePoint
from cubesep.cube.schema import map_cube
from cubesep.errors import InputError
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.windows import gaussian_transfer
from tests.helpers import draw_cmb, high_latitude, most_bytes_held

NSIDE = 16
TRANSFER = gaussian_transfer(400, NSIDE, 32)
NOISE_RMS = np.array([[25], [0.2], [0.2]]) * np.linspace(0.5, 1.5, 3072)

pytestmark = pytest.mark.usefixtures("synchronous")


def draw(seed, count):
    cmb = synthesize(np.array([draw_cmb(seed, n, TRANSFER) for n in range(count)]), NSIDE)
    return cmb, (np.random.default_rng(seed).normal(size=cmb.shape) * NOISE_RMS).astype(np.float32)


def ensemble(maps, transfer=TRANSFER, numbers=None):
    maps = maps if isinstance(maps, da.Array) else da.from_array(maps, chunks=(8, -1, -1))
    return map_cube(maps, {"realization": numbers or range(len(maps))}, transfer, "galactic")


def analysed(sky, cmb, noise, mask=None, **options):
    return OnePoint(**options).run(map_cube(sky, {}, TRANSFER, "galactic"), ensemble(cmb), ensemble(noise), mask=mask)


def test_the_statistics_match_a_direct_calculation():
    cmb, noise = draw(1, 21)
    sky, cmb, noise, kept = cmb[-1] + noise[-1], cmb[:-1], noise[:-1], high_latitude(NSIDE)
    result = analysed(sky, cmb, noise, mask=kept).sel(nside=NSIDE).compute()

    def direct(maps, left_out):
        others = np.arange(20) != left_out
        noise_variance = (noise[others, 0] ** 2).mean(axis=0)[kept]
        t = maps[0, kept] - maps[0, kept].mean()
        signal = optimize.brentq(lambda s: np.mean(t**2 / (s + noise_variance)) - 1, 1, 1e5)
        t = t / np.sqrt(signal + noise_variance)
        p = np.hypot(*maps[1:, kept]) / np.sqrt(((cmb + noise)[others, 1:] ** 2).sum(axis=1).mean(axis=0)[kept])
        return [[signal, stats.skew(t), stats.kurtosis(t)], [p.var(), stats.skew(p), stats.kurtosis(p)]]

    value, members = np.array(direct(sky, 0)), np.array([direct(cmb[n] + noise[n], n) for n in range(20)])
    np.testing.assert_allclose(result["value"], value, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(result["ensemble"], members, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(result["lower_tail"], (members < value).mean(axis=0))
    np.testing.assert_allclose(result["excess_variance"], value[:, 0] / members[..., 0].mean(axis=0) - 1, atol=1e-4)
    np.testing.assert_allclose(result["f_sky"], kept.mean())


def test_the_noise_variance_is_subtracted_in_temperature():
    cmb, noise = draw(2, 40)
    found = analysed(cmb[0], cmb, noise)["ensemble"].sel(mask_field="T", nside=NSIDE, statistic="variance")
    assert found.values.mean() == pytest.approx(cmb[:, 0].var(), 0.025)
    assert (cmb + noise)[:, 0].var() > 1.2 * cmb[:, 0].var()


def test_probabilities_are_uniform_under_the_null_even_for_a_small_ensemble():
    tails = []
    for seed in range(150):
        cmb, noise = draw(100 + seed, 10)
        tails.append(analysed(cmb[0] + noise[0], cmb[1:], noise[1:], nsides=[16, 8])["lower_tail"].values.ravel())
    for ranks in np.rint(np.array(tails).T * 9).astype(int):
        assert stats.chisquare(np.bincount(ranks, minlength=10)).pvalue > 1e-3


def test_planted_skewness_and_excess_noise_are_detected():
    cmb, noise = draw(3, 41)
    sky = cmb[0] + noise[0] * np.float32([[1], [1 / 0.82], [1 / 0.82]])
    sky[0] += 0.004 * sky[0] ** 2
    result = analysed(sky, cmb[1:], noise[1:]).sel(nside=NSIDE).compute()
    assert result["lower_tail"].sel(mask_field="T", statistic="skewness") == 1
    assert result["lower_tail"].sel(mask_field="P", statistic="variance") == 1
    assert result["excess_variance"].sel(mask_field="P") > 0.2


def test_a_masked_residual_changes_nothing_at_the_maps_own_resolution():
    cmb, noise = draw(4, 6)
    kept = high_latitude(NSIDE)
    clean, dirty = (analysed(cmb[0] + extra * ~kept, cmb, noise, mask={"T": kept}) for extra in (0, 500))
    np.testing.assert_allclose(clean["value"][0, 0], dirty["value"][0, 0])
    assert dirty["value"][1, 0, 0] > 100 * clean["value"][1, 0, 0]


def test_each_pass_reads_the_ensemble_anew_so_that_it_is_never_held():
    cmb, noise = draw(5, 32)
    reads = []

    def counted(block):
        reads.append(len(block))
        return block

    lazy = da.from_array(noise, chunks=(8, -1, -1)).map_blocks(counted, meta=noise[:0])[:, :3]
    analysed(cmb[0], cmb, da.stack([lazy, lazy], axis=1)[:, 0])["ensemble"].compute()
    assert sum(reads) == 2 * 32


def test_workers_hold_no_more_for_a_longer_ensemble(client):
    sky = map_cube(draw(7, 1)[0][0], {}, TRANSFER, "galactic")

    def held(count):
        maps = da.random.default_rng(7).standard_normal((count, 3, 3072), dtype=np.float32, chunks=(2, -1, -1))
        results = [OnePoint(nsides=[NSIDE]).run(sky, ensemble(scale * maps), ensemble(maps)) for scale in (2, 3)]
        return most_bytes_held(client, lambda: dask.compute(results, scheduler=client))

    assert held(320) < 1.5 * held(32)


def test_ensembles_that_cannot_test_the_map_are_refused():
    cmb, noise = draw(6, 4)
    sky = map_cube(cmb[0], {}, TRANSFER, "galactic")
    with pytest.raises(InputError, match="differs from the CMB map"):
        OnePoint().run(sky, ensemble(cmb, TRANSFER**2), ensemble(noise))
    with pytest.raises(InputError, match="cannot be paired"):
        OnePoint().run(sky, ensemble(cmb), ensemble(noise, numbers=[1, 2, 3, 4]))
    with pytest.raises(InputError, match="3 or more"):
        OnePoint().run(sky, ensemble(cmb[:2]), ensemble(noise[:2]))
    with pytest.raises(InputError, match="keeps some sky"):
        analysed(cmb[0], cmb, noise, mask=np.zeros(3072))
    with pytest.raises(InputError, match="mask leaves"):
        analysed(cmb[0], cmb, noise, mask=np.arange(3072) < 20).compute()
