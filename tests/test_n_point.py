import healpy as hp
import numpy as np
import pytest
from scipy import special, stats

import cubesep
from benchmarks.n_point import skies, treecorr_two_point
from cubesep import NPoint
from cubesep.errors import InputError
from cubesep.sphere.alm import filtered, white_alm
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.windows import gaussian_transfer
from cubesep.stats.n_point.functions import counting_maps, partial_sums, product_averages, weighted
from cubesep.stats.probability import chi_squared
from cubesep.theory.spectra import fiducial_spectra
from tests.helpers import as_cubes, high_latitude, null_skies
from tests.polygons import brute_force

pytestmark = pytest.mark.usefixtures("synchronous")


def functions(maps, mask=None, weights=None, **options):
    """The result for the first of some maps, with the others as its ensemble."""
    return NPoint(**options).run(*as_cubes(maps[0], maps[1:]), mask=mask, weights=weights).compute()


@pytest.mark.parametrize(("bins", "uneven"), [(12, False), (7, True)])
def test_every_function_matches_a_sum_over_all_tuples_of_pixels(bins, uneven):
    rng = np.random.default_rng(bins)
    maps = rng.exponential(size=(20, 3, 768)).astype(np.float32) - 0.7
    weights = rng.uniform(0.1, 1, (2, 768)) * (rng.random((2, 768)) > 0.3) if uneven else np.ones((2, 768))
    result = functions(maps, weights=dict(zip("TP", weights, strict=True)), bins=bins, remove_dipole=False)
    expected = brute_force(maps[0].astype(float), weights, bins)
    side, two_point = np.radians(result["theta"].values), expected["two_point_TT"]
    diagonal = np.arccos(np.clip(4 * np.cos(side) ** 2 / (1 + np.cos(side)) - 1, -1, 1))
    expected["rhombic_TTTT"] -= 2 * two_point**2 + two_point * np.interp(diagonal, side, two_point)
    assert set(expected) == set(result["function"].values) and len(expected) == 27
    for name, values in expected.items():
        np.testing.assert_allclose(result["value"].sel(function=name), values, atol=2e-6, err_msg=name)


def test_temperature_alone_pairs_alone_and_the_batching_change_nothing(monkeypatch):
    maps = sum(null_skies(1, 40, 8))
    whole = functions(maps, high_latitude(8))
    monkeypatch.setattr("cubesep.stats.n_point.analysis._MAPS_PER_SEARCH", 16)
    scalar, pairs = functions(maps[:, :1], high_latitude(8)), functions(maps, high_latitude(8), shapes="two_point")
    assert (scalar.sizes["function"], pairs.sizes["function"]) == (4, 6)
    for part in (scalar, pairs):
        same = whole["ensemble"].sel(function=part["function"])
        assert np.nanmax(np.abs(part["ensemble"] - same) / same.std("realization")) < 1e-3


def test_masked_pixels_a_monopole_and_a_dipole_change_nothing():
    maps, kept = sum(null_skies(2, 20, 8)), high_latitude(8)
    clean = functions(maps, kept)
    maps[0] += 1e4 * ~kept
    maps[0, 0] += 100 + 300 * hp.pix2vec(8, np.arange(768))[0]
    assert np.nanmax(np.abs(functions(maps, kept)["value"] - clean["value"]) / clean["ensemble"].std(axis=0)) < 1e-3


def test_two_point_functions_match_treecorr():
    maps, kept = sum(null_skies(3, 20)), high_latitude(16)
    result = functions(maps, kept, shapes="two_point", bins=13, remove_dipole=False)
    for name, values in treecorr_two_point(maps[0], kept, 13, bin_slop=0, angle_slop=0).items():
        own = result.sel(function=f"two_point_{name}")
        assert (np.abs(own["value"] - values) < 0.01 * own["ensemble"].std("realization")).all(), name


def test_two_point_functions_match_the_legendre_sums_of_the_input_spectra():
    result = functions(null_skies(4, 400)[0], shapes="two_point", remove_dipole=False)["ensemble"]
    beams, ell = gaussian_transfer(640, 16, 47)[:, 2:], np.arange(2, 48)[:, None]
    spectra = fiducial_spectra(47)[:, 2:] * beams[[0, 1, 2, 0]] * beams[[0, 1, 2, 1]] * (2 * ell.T + 1) / (4 * np.pi)
    tt, ee, bb, te = spectra
    angle = (np.arange(1500) + 0.5) * np.pi / 1500
    x = np.cos(angle)
    plus = (ee + bb) @ (special.eval_jacobi(ell - 2, 0, 4, x) * ((1 + x) / 2) ** 2)  # Wigner's d_22
    minus = (ee - bb) @ (special.eval_jacobi(ell - 2, 4, 0, x) * ((1 - x) / 2) ** 2)
    cross = -te @ (special.lpmv(2, ell, x) / np.sqrt((ell - 1.0) * ell * (ell + 1) * (ell + 2)))
    theory = [tt @ special.eval_legendre(ell, x), cross, 0 * x, (plus + minus) / 2, 0 * x, (plus - minus) / 2]
    vectors = np.array(hp.pix2vec(16, np.arange(3072))).T
    separations = np.arccos(np.clip(vectors @ vectors.T, -1, 1)).ravel() + 1e-7
    pairs = np.histogram(separations, 1500, (0, np.pi))[0] * (angle > 0.01) * (angle < 3.13)
    expected = (np.array(theory) * pairs).reshape(6, 15, 100).sum(axis=-1) / pairs.reshape(15, 100).sum(axis=-1)
    error = result.std("realization").values / 20
    assert np.abs((result.mean("realization").values - expected) / error).max() < 3.5
    assert (np.abs(expected / error).max(axis=1)[[0, 1, 3, 5]] > 10).all()


def test_rotating_the_sky_and_the_mask_together_changes_only_the_pixels():
    rng, rotator = np.random.default_rng(5), hp.Rotator(rot=(40, 55, 20))
    alms = filtered(np.array([[white_alm(rng, 5) for _ in "TEB"] for _ in range(11)]), np.arange(6) >= 2)
    turned = np.array([rotator.rotate_alm(alm.astype(complex)) for alm in alms])

    def change(nside):
        vectors = np.array(hp.pix2vec(nside, np.arange(12 * nside**2)))
        first, second = (
            functions(synthesize(one, nside), np.abs(axes[2]) > 0.25, bins=7)["ensemble"]
            for one, axes in ((alms, vectors), (turned, rotator.I(vectors)))
        )
        return np.sqrt((((first - second) / first.std("realization")) ** 2).mean(("realization", "theta"))).values

    coarse, fine = change(8), change(16)
    assert (fine < 0.7 * coarse).all() and np.median(fine) < 0.1  # the change falls with the pixels' size


def test_chi_squared_is_that_against_all_the_other_skies():
    values = np.random.default_rng(6).normal(size=(30, 5)) @ np.random.default_rng(7).normal(size=(5, 5))
    chi2, freedom = chi_squared(np.column_stack([values, values[:, 0]]))
    residual = values[0] - values[1:].mean(axis=0)
    direct = residual @ np.linalg.solve(np.cov(values[1:].T), residual)
    assert (chi2[0], freedom) == (pytest.approx(direct * (29 - 5 - 2) / 28 * 29 / 30), 5)


def test_probabilities_are_uniform_under_the_null_even_for_a_small_ensemble():
    found = [functions(sum(null_skies(100 + seed, 10, 4)), high_latitude(4))["pte"].values for seed in range(100)]
    ranks = np.rint(np.array(found).T * 9).astype(int)
    chances = [stats.chisquare(np.bincount(one, minlength=10)).pvalue for one in ranks]
    assert min(chances) > 0.01 / len(chances)


def test_the_differences_and_bands_are_those_of_the_ensemble():
    result = functions(sum(null_skies(8, 201, 4))).sel(function="two_point_QQ")
    members = result["ensemble"] - result["ensemble"].mean("realization")
    np.testing.assert_allclose(result["difference"], result["value"] - result["ensemble"].mean("realization"))
    for (low, high), share in (((0.16, 0.84), 0.68), ((0.025, 0.975), 0.95)):
        inside = (members > result["band"].sel(quantile=low)) & (members < result["band"].sel(quantile=high))
        np.testing.assert_allclose(inside.mean("realization"), share, atol=0.006)


@pytest.mark.parametrize(
    ("planted", "detected_by"),
    [
        ("residual", ["two_point_TT", "two_point_QQ"]),
        ("skewness", ["collapsed_TTT", "equilateral_TTT"]),
        ("noise", ["two_point_QQ", "collapsed_QQQ", "equilateral_UUU"]),
    ],
)
def test_what_is_planted_is_detected(planted, detected_by):
    cmb, noise = null_skies(9, 60, 16, noise_rms=(5, 4, 4))
    sky, height = cmb[0] + noise[0], hp.pix2vec(16, np.arange(3072))[2]
    if planted == "residual":
        sky += np.float32([[200], [2], [0]]) * np.exp(-((height / 0.3) ** 2))
    elif planted == "skewness":
        sky[0] += 0.015 * sky[0] ** 2
    else:
        sky = cmb[0] + noise[0] / 0.82
    result = NPoint(bins=15).run(*as_cubes(sky, cmb[1:], noise[1:]), mask=np.abs(height) > 0.15).compute()
    assert (result["pte"].sel(function=detected_by) == 0).all()


def test_what_cannot_give_a_probability_is_refused(no_compute):
    maps = sum(null_skies(10, 12, 8))
    cmb, ensemble = as_cubes(maps[0], maps[1:])
    with no_compute():
        NPoint().run(cmb, ensemble)
        with pytest.raises(InputError, match="12 or more realizations for the covariance of 9 bins"):
            NPoint(bins=9).run(cmb, ensemble)
        with pytest.raises(InputError, match="up to the map's 8"):
            NPoint(nside=16).run(cmb, ensemble)
        for fault, other in {
            "Nside": cubesep.downgrade(ensemble, 4),
            "beam": cubesep.downgrade(ensemble, 8, 2000),
            "filter": cubesep.downgrade(ensemble, 8, high_pass=(4, 8)),
        }.items():
            with pytest.raises(InputError, match=f"differs from the CMB map in (its )?{fault}"):
                NPoint().run(cmb, other)
        with pytest.raises(InputError, match="keeps some sky"):
            NPoint().run(cmb, ensemble, mask=np.zeros(768))
    with pytest.raises(InputError, match="T mask leaves 0 pixels"):
        NPoint().run(cmb.assign(mask=cmb["mask"] & False), ensemble).compute()
    with pytest.raises(InputError, match="no scatter"):
        functions(maps[[0] * 12])


@pytest.mark.validation
def test_bundled_turns_stay_within_a_tenth_of_the_scatter_at_nside_64():
    sky, cmb, noise = skies(28)
    weights = sky["mask"].values.astype(np.float32)
    # With the paper's filter, as the large scales would otherwise widen the scatter.
    maps = sum(cubesep.downgrade(cube, 64, high_pass=(20, 40))["maps"].values for cube in (cmb, noise))
    batches = [counting_maps(weights, 3), weighted(maps, weights, True)]
    bundled, literal = (
        product_averages([partial_sums(batches, weights, 60, False, exact, 0, 1)]) for exact in (False, True)
    )
    error = np.nan_to_num(np.abs(bundled - literal) / literal.std(axis=0, ddof=1))
    print(f"largest error {error.max():.3f} σ; the worst bin's rms {np.sqrt((error**2).mean(axis=0)).max():.3f} σ")
    assert 0 < error.max() < 0.1
