"""Band powers against closed forms, ensembles, Planck's published spectrum and NaMaster."""

import os
from functools import cache

import healpy as hp
import numpy as np
import pytest

import cubesep
from benchmarks.spectra import masked_sky, namaster
from cubesep import PowerSpectra
from cubesep.cube.schema import map_cube
from cubesep.errors import InputError
from cubesep.sky.foregrounds import EXTRAGALACTIC
from cubesep.sphere.healpix import analyse_masked, occupied_rings, synthesize
from cubesep.sphere.windows import gaussian_transfer, high_pass
from cubesep.stats.spectra.coupling import dl_per_cl
from cubesep.stats.spectra.estimators import band_means
from tests.helpers import draw_cmb

pytestmark = pytest.mark.usefixtures("synchronous")
SPLITS = ("full", "hm1", "hm2")


def cut_sky(nside):
    x, _, z = hp.pix2vec(nside, np.arange(12 * nside**2))
    return (np.abs(z) > 0.25) & (x < 0.98)


@cache
def cubes(count, nside=32, noise=(40, 0.5, 0.5), ells=(), seed=1):
    """A masked sky and its ensembles, with half-missions whose noise varies fourfold over the sky."""
    fwhm, rng = 5120 / nside, np.random.default_rng(seed)
    transfer = gaussian_transfer(fwhm, nside, 3 * nside - 1) * high_pass(ells, 3 * nside - 1)
    cmb = synthesize(np.array([draw_cmb(seed, n, transfer) for n in range(count + 1)]), nside)
    depth = np.array(noise)[:, None] * (1 + 0.6 * hp.pix2vec(nside, np.arange(cmb.shape[-1]))[1])
    halves = rng.standard_normal((count + 1, 2, *cmb.shape[1:]), np.float32) * np.float32(depth)
    noises = np.concatenate([halves.mean(axis=1, keepdims=True), halves], axis=1)
    maps = dict(zip(SPLITS, cmb[0] + noises[0], strict=True))
    sky = cubesep.cmb_from_arrays(maps, fwhm, mask=cut_sky(nside), high_pass=ells)
    mc_noise = map_cube(noises[1:], {"realization": range(count), "split": SPLITS}, transfer, "galactic")
    return (
        sky,
        cubesep.cmb_ensemble_from_arrays(cmb[1:], sky),
        mc_noise.assign(maps=mc_noise["maps"].variable.chunk({"realization": 8})),
    )


def theory(result):
    """The fiducial D_ℓ (spectrum, multipole)."""
    reach = result.sizes["multipole"] - 1
    return np.pad(cubesep.Cosmology().spectra(reach).lensed * dl_per_cl(reach), ((0, 2), (0, 0)))


def edges_of(result):
    return np.append(result["ell_min"], result["ell_max"][-1] + 1)


def white_tt(result, sky):
    """The TT bands of white noise of 1 µK in each pixel."""
    size = result.sizes["multipole"]
    deconvolved = hp.nside2pixarea(sky.attrs["nside"]) * dl_per_cl(size - 1) / sky["transfer"].values[0, :size] ** 2
    return result["windows"].values[0, :, 0] @ deconvolved


def bias_and_errors(result):
    """The ensemble's mean less the windowed theory, in errors of that mean; and σ over the scatter."""
    members = result["ensemble"].values
    bias = members.mean(axis=0) - np.tensordot(result["windows"].values, theory(result), 2)
    return bias / members.std(axis=0) * np.sqrt(len(members)), result["sigma"].values / members.std(axis=0)


def test_on_the_whole_sky_bands_are_healpys_spectra_with_knoxs_errors():
    transfer = gaussian_transfer(160, 32, 48)
    maps = synthesize(draw_cmb(2, 0, transfer), 32)
    noiseless = cubesep.cmb_from_arrays(dict.fromkeys(SPLITS, maps), 160)
    result = PowerSpectra(estimator="master", lmax=48, bin_width=1).run(noiseless).compute()
    tt, ee, bb, te, eb, tb = hp.anafast(maps, lmax=48) * dl_per_cl(48)
    t, p = transfer[0, 2:], transfer[1, 2:]
    expected = np.array([tt, ee, bb, te, tb, eb])[:, 2:] / [t * t, p * p, p * p, t * p, t * p, p * p]
    assert np.abs((result["dl"] - expected) / result["sigma"]).max() < 0.02
    knox = theory(result)[0, 2:49] * np.sqrt(2 / (2 * result["ell"] + 1))
    np.testing.assert_allclose(result["sigma"][0], knox, 0.08)


@pytest.mark.parametrize("spin", [0, 2])
def test_a_masked_maps_harmonics_are_the_least_squares_ones(spin):
    maps = np.random.default_rng(3).standard_normal((3, 12 * 64**2), np.float32) * cut_sky(64)
    rows = slice(1, 3) if spin else slice(1)
    found = analyse_masked(maps[rows], 100, spin, occupied_rings(cut_sky(64)))
    exact = hp.map2alm(maps, lmax=100, iter=6)[rows]
    assert np.abs(found - exact)[:, 2:].std() < 3e-4 * exact.std()


@pytest.mark.parametrize("options", [{}, {"estimator": "master", "noise": "ensemble"}])
def test_bands_are_unbiased_and_their_errors_match_the_scatter(options):
    result = PowerSpectra(edges=[10, 20, 35, 50, 65], **options).run(*cubes(300)).compute()
    bias, errors = bias_and_errors(result)
    assert np.abs(bias).max() < 3.5 and np.abs(errors[:, 1:].mean(axis=1) - 1).max() < 0.1
    pulls = (result["dl"] - np.tensordot(result["windows"], theory(result), 2)) / result["sigma"]
    assert 0.6 < pulls.std() < 1.4 and result.attrs["noise"] == options.get("noise", "hm")


def test_xfaster_converges_to_the_peak_of_its_likelihood_and_has_the_fisher_matrix_of_its_modes():
    sky = cubes(3, noise=(4, 0.05, 0.05))[0]
    result = PowerSpectra(edges=[20, 30, 40, 50]).run(sky).compute()
    plain = band_means(theory(result), edges_of(result))
    np.testing.assert_allclose(np.tensordot(result["windows"], theory(result), 2)[:2, 1:], plain[:2, 1:], 5e-3)
    fisher = np.sqrt(np.diag(np.linalg.inv(result["fisher"].values.reshape(24, 24))))[1:4]
    modes = np.diff(edges_of(result) ** 2)[1:] * result["f_sky"].values[0]
    assert result["converged"]
    np.testing.assert_allclose(fisher, result["dl"][0, 1:] * np.sqrt(2 / modes), 0.12)

    # On the whole sky, with T alone and no noise, the peak is the mean of Ĉ_ℓ over its shape, by modes.
    maps, ell = sky["maps"].values[0, 0], np.arange(20, 50)
    whole = PowerSpectra(edges=[20, 50]).run(cubesep.cmb_from_arrays(maps, 160)).compute()
    shape = theory(whole)[0]
    over = hp.anafast(maps, lmax=49)[ell] * dl_per_cl(49)[ell] / sky["transfer"].values[0, ell] ** 2 / shape[ell]
    np.testing.assert_allclose(whole["dl"][0, 1], np.average(over, weights=2 * ell + 1) * shape[ell].mean(), 1e-4)


def test_halves_give_the_noise_and_the_cross_spectrum():
    sky = cubes(3)[0].drop_vars("mask")
    result = PowerSpectra(estimator="master", edges=[20, 21, 50]).run(sky).compute().sel(pair="hm")
    cross = hp.anafast(*sky["maps"].values[1:], lmax=49)[:2, 20] * dl_per_cl(20)[20] / sky["transfer"][:2, 20] ** 2
    np.testing.assert_allclose(result["cross"][:2, 1], cross, 2e-3)
    np.testing.assert_allclose(result["dl"], result["half_sum"] - result["half_difference"], atol=1e-8)
    np.testing.assert_allclose(result["half_difference"][0, 2], 40**2 / 2 * 1.12 * white_tt(result, sky)[2], 0.1)


def test_the_high_pass_filter_is_undone_and_what_it_removed_is_missing():
    result = PowerSpectra(edges=[10, 20, 35, 50]).run(*cubes(40, noise=(4, 0.05, 0.05), ells=(10, 24))).compute()
    assert np.isnan(result["dl"][1:, 0]).all() and np.isfinite(result["dl"][0]).all()
    mean, plain = result["ensemble"].mean("realization")[1, 1:], band_means(theory(result), edges_of(result))[1, 1:]
    assert (np.abs(mean - plain) < 3.5 * result["sigma"][1, 1:] / np.sqrt(40)).all()


def test_purification_keeps_e_out_of_b_and_recovers_b():
    sky, mc_cmb, _ = cubes(40, noise=(1, 0.002, 0.002))
    plain, pure = (
        PowerSpectra(edges=[10, 20, 30, 40, 50], estimator="master", purify_b=flag).run(sky, mc_cmb).compute()
        for flag in (False, True)
    )
    scatter = [one["ensemble"][:, 2, 1:].std("realization") for one in (plain, pure)]
    bias, errors = bias_and_errors(pure)
    assert (scatter[1] < 0.7 * scatter[0]).all() and np.abs(bias).max() < 3.5
    assert 0.8 < errors[2, 1:].mean() < 1.2


def test_pure_b_holds_no_e_even_in_the_lowest_band():
    sky = cubes(3, noise=(1, 0.002, 0.002))[0]
    e_modes = np.array([draw_cmb(4, n, sky["transfer"].values) for n in range(6)]) * np.float32([[0], [1], [0]])
    analysis = PowerSpectra(edges=[10, 20, 30, 40, 50], estimator="master", purify_b=True)
    result = analysis.run(sky, cubesep.cmb_ensemble_from_arrays(synthesize(e_modes, 32), sky)).compute()
    lensing = np.tensordot(result["windows"].values, theory(result), 2)[2]
    assert np.abs(result["ensemble"][:, 2].mean("realization") / lensing).max() < 0.05


@pytest.mark.parametrize("purify_b", [False, True])
def test_neither_a_dipole_nor_what_the_mask_hides_changes_anything(purify_b):
    sky = cubes(3)[0]
    maps = sky["maps"].values.copy()
    maps[:, 0] += 1000 + np.array([2000, -900, 1500]) @ hp.pix2vec(32, np.arange(maps.shape[-1]))
    maps[..., ~cut_sky(32)] = [[[np.nan], [1e6], [-1e6]]]
    before, after = (
        PowerSpectra(purify_b=purify_b).run(one).compute()
        for one in (sky, sky.assign(maps=sky["maps"].copy(data=maps)))
    )
    assert np.abs((after["dl"] - before["dl"]) / before["sigma"]).max() < 1e-3


def test_components_give_their_residuals_and_the_extragalactic_template():
    sky, rng = cubes(3)[0], np.random.default_rng(5)
    maps = {name: rng.normal(0, rms, sky.sizes["cell"]) for name, rms in {"dust": 9, "cib": 3, "tsz": 4}.items()}
    components = {name: cubesep.cmb_from_arrays(one, 160) for name, one in maps.items()}
    result = PowerSpectra(estimator="master", edges=[20, 50, 60]).run(sky, components=components).compute()
    white = white_tt(result, sky)[1]
    np.testing.assert_allclose(result["residual"][:, 0, 1], white * np.array([81, 9, 16]), 0.12)
    np.testing.assert_allclose(result["extragalactic"][0, 1], white * 25, 0.12)
    assert not result["residual"][:, 1:].any() and set(PowerSpectra().extragalactic) == set(EXTRAGALACTIC)


def test_spectra_are_lazy_and_say_when_they_include_noise(no_compute):
    sky, mc_cmb, mc_noise = cubes(3)
    with no_compute():
        bare, full = PowerSpectra().run(sky.sel(split=["full"])), PowerSpectra().run(sky, mc_cmb, mc_noise)
        by_ensemble = PowerSpectra().run(sky.sel(split=["full"]), mc_noise=mc_noise)
    assert [one.attrs["noise"] for one in (bare, full, by_ensemble)] == ["included", "hm", "ensemble"]
    assert "include noise" in PowerSpectra().summary(bare.compute()) and not PowerSpectra().summary(full.compute())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lmax": 96}, "beyond the map's band limit, ℓ = 95"),
        ({"edges": [2, 50, 200]}, "beyond the map's band limit, ℓ = 95"),
        ({"edges": [30, 20]}, "rising"),
        ({"edges": [10, 20], "lmax": 30}, "without lmax"),
        ({"noise": "hr"}, "needs the splits hr1 and hr2"),
        ({"noise": "ensemble"}, "needs a noise ensemble"),
        ({"purify_b": True, "apodization_arcmin": 0}, "apodized"),
    ],
)
def test_faulty_options_are_refused_at_once(no_compute, options, message):
    with no_compute(), pytest.raises(InputError, match=message):
        PowerSpectra(**options).run(cubes(3)[0])


def test_empty_polarization_has_no_power_and_leaves_tt_alone():
    sky = cubes(3)[0]
    empty = PowerSpectra().run(sky.assign(maps=sky["maps"].where(sky["stokes"] == "I", 0))).compute()
    alone = PowerSpectra().run(sky.isel(stokes=[0], field=[0], mask_field=[0])).compute()
    assert np.abs(empty["dl"][1:3]).max() < 1e-4 and alone["spectrum"].values.tolist() == ["TT"]
    assert np.abs((empty["dl"][0] - alone["dl"][0]) / alone["sigma"][0]).max() < 0.3


def test_spectra_that_include_noise_hold_all_of_it():
    sky = cubes(3, noise=(40, 5, 5))[0].sel(split=["full"])
    iterated, plain = (PowerSpectra(estimator=name).run(sky).compute() for name in ("xfaster", "master"))
    assert np.abs((iterated["dl"] - plain["dl"]) / plain["sigma"])[:3, 2:-1].max() < 1


def test_bands_too_narrow_for_the_mask_and_missing_pixels_are_refused():
    sky = cubes(3)[0]
    with pytest.raises(InputError, match="raise bin_width"):
        PowerSpectra(bin_width=1).run(sky, mask=hp.pix2vec(32, np.arange(12288))[2] > 0.9).compute()
    with pytest.raises(InputError, match="missing pixels"):
        PowerSpectra().run(sky.assign(maps=sky["maps"].where(sky["cell"] != 5))).compute()


def test_the_official_smica_map_has_plancks_published_spectrum(data):
    folder = data / "planck2018_cmb_n128"
    kept = hp.read_map(folder / "com_mask_cutoff_0.9_nside_128.fits")
    cmb = cubesep.cmb_from_arrays(hp.read_map(folder / "map_smica_nside_128.fits"), 60, mask=kept)
    result = PowerSpectra(edges=range(30, 271, 30)).run(cmb).compute().sel(spectrum="TT").isel(ell=slice(1, None))
    ell, dl, sigma = np.loadtxt(data / "spectra/COM_PowerSpect_CMB-TT-binned_R3.01.txt")[:8, :3].T
    # Planck's bands are the plain means of D_ℓ times a factor, which its effective multipoles give.
    factor = cubesep.spectra_from_arrays("TT", edges_of(result), dl, sigma, ell=ell)["windows"].sum(axis=-1)[0, :, 0]
    apart = (result["dl"].values * factor.values - dl) / sigma
    print(
        f"SMICA less Planck, in σ: {apart.round(2)}; errors over Planck's: {(result['sigma'].values / sigma).round(2)}"
    )
    assert np.abs(apart).max() < 1


@pytest.mark.validation
@pytest.mark.parametrize("options", [{}, {"estimator": "master"}, {"noise": "ensemble"}, {"purify_b": True}])
def test_each_band_of_a_large_ensemble_is_unbiased_and_has_the_right_error(options):
    result = PowerSpectra(edges=range(20, 129, 18), **options).run(*cubes(1500, 64, (80, 1, 1), seed=2)).compute()
    bias, errors = bias_and_errors(result)
    print(f"{options}: bias at most {np.abs(bias).max():.1f} σ of the mean; σ over the scatter\n{errors.round(2)}")
    assert np.abs(bias).max() < 4 and np.abs(errors[:, 1:] - 1).max() < 0.1


@pytest.mark.validation
def test_the_lowest_band_has_the_error_of_other_skies():
    cmb, *ensembles = cubes(1500, 32, (80, 1, 1), seed=3)
    own, other = (
        PowerSpectra(edges=[20, 40]).run(cmb, *(one.isel(realization=part) for one in ensembles)).compute()
        for part in (slice(750), slice(750, None))
    )
    errors = (own["sigma"] / other["ensemble"].std("realization")).values[:, 0]
    print(f"σ over the scatter of other skies {errors.round(2)}")
    assert np.abs(errors - 1).max() < 0.1
    assert np.allclose(np.einsum("sbsb->sb", own["covariance"]), own["sigma"] ** 2)


@pytest.mark.validation
@pytest.mark.skipif("NAMASTER_PYTHON" not in os.environ, reason="set NAMASTER_PYTHON to a Python that has NaMaster")
@pytest.mark.parametrize("nside", [128, 512])
def test_decoupled_spectra_are_namasters(nside):
    cmb, weights = masked_sky(nside, seed=4)
    analysis = PowerSpectra(estimator="master", lmax=2 * nside, remove_dipole=False)
    result = analysis.run(cmb, weights=dict(zip("TP", weights, strict=True))).compute()
    apart = (
        np.abs(result["dl"] - namaster(os.environ["NAMASTER_PYTHON"], cmb, weights, result)["first"]) / result["sigma"]
    )
    print(f"Nside {nside}: at most {apart.max().item():.1e} σ from NaMaster")
    assert apart.max() < 1e-3
