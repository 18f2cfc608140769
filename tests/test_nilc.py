import dask
import healpy as hp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import RegularGridInterpolator
from scipy.optimize import minimize

import cubesep
from cubesep import NILC, Channel, Simulation
from cubesep.errors import InputError
from cubesep.formats.tables import TableFile, read_beam
from cubesep.separators.confidence import Confidence, confidence_masks, local_power
from cubesep.separators.least_variance import least_variance_of
from cubesep.separators.nilc.cells import add_weighted, cell_centres, cell_sums
from cubesep.sphere.gauss_grid import gauss_grid
from cubesep.sphere.healpix import analyse, synthesize
from cubesep.sphere.windows import gaussian_beam
from tests.helpers import WMAP_BANDS, draw_cmb, high_latitude, real_sky_score, rms, small_channels, small_inputs

PLANCK = Simulation(nside=128, beam_scale=4, seed=101)


@pytest.fixture(scope="module")
def sky():
    return PLANCK.sky("planck2015").compute()


@pytest.fixture(scope="module")
def solution(sky):
    return NILC(fwhm_arcmin=60).fit(sky)


def small_maps():
    return {name: cube["maps"].values[0].copy() for name, cube in small_inputs()["sky"].children.items()}


def cleaned(maps, channels=None, unit="uK", **options):
    sky = cubesep.sky_from_arrays(maps, channels or small_channels(), unit=unit)
    return NILC(**options).fit(sky).apply(sky).compute()


def wmap_sky(data):
    maps = {band: hp.read_map(data / f"wmap9_n128/wmap_band_smth_imap_r7_9yr_{band}_v5.fits") for band in WMAP_BANDS}
    channels = [channel.changed(fwhm_arcmin=60) for channel in cubesep.preset("wmap9").values()]
    return cubesep.sky_from_arrays(maps, channels, unit="mK")


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(2, 6))
def test_weights_give_the_least_variance_at_unit_response(seed, count):
    covariance = np.cov(np.random.default_rng(seed).normal(size=(count, 20)))
    unit_sum = {"type": "eq", "fun": lambda w: w.sum() - 1}
    best = minimize(lambda w: w @ covariance @ w, np.ones(count) / count, constraints=unit_sum, tol=1e-14)
    np.testing.assert_allclose(least_variance_of(covariance, np.ones((len(covariance), 1))), best.x, atol=1e-5)


def test_local_covariances_match_a_direct_sum():
    rng, grid, sigma = np.random.default_rng(0), gauss_grid(200), 0.4
    theta, phi = np.meshgrid(grid.theta, np.arange(grid.nphi) * 2 * np.pi / grid.nphi, indexing="ij")
    points = hp.ang2vec(theta.ravel(), phi.ravel())
    needlets = (rng.normal(size=(3, theta.size)) * np.exp(points.T)).astype(np.float32)
    fit_weight = rng.random(grid.shape, np.float32)
    local = cell_sums(needlets.reshape(3, *grid.shape), grid, 32, fit_weight).local(sigma)
    for row, column in [(0, 0), (9, 63), (16, 20)]:
        centre = hp.ang2vec(cell_centres(32)[0][row], cell_centres(32)[1][column])
        kernel = np.exp((points @ centre - 1) / sigma**2) * np.repeat(grid.cell_area, grid.nphi)
        direct = (needlets * kernel * fit_weight.ravel()) @ needlets.T / kernel.sum()
        np.testing.assert_allclose(local[row, column], direct, rtol=0.015, atol=0.005)


def test_weights_are_interpolated_bilinearly():
    rng, grid = np.random.default_rng(0), gauss_grid(70)
    weights, needlet = rng.normal(size=(32, 64)).astype("f4"), rng.normal(size=grid.shape).astype("f4")
    total = np.ones(grid.shape, np.float32)
    add_weighted(total, needlet, weights, grid)
    theta, phi = cell_centres(32)
    scipy = RegularGridInterpolator((theta, np.r_[phi - 2 * np.pi, phi, phi + 2 * np.pi]), np.tile(weights, 3))
    at = np.meshgrid(grid.theta.clip(theta[0], theta[-1]), np.arange(grid.nphi) * 2 * np.pi / grid.nphi, indexing="ij")
    np.testing.assert_allclose(total, 1 + scipy(tuple(at)) * needlet, atol=1e-5)


def test_one_wide_band_and_domain_give_the_textbook_ilc():
    maps = {name: values[0] for name, values in small_maps().items()}
    channels = [channel.changed(fwhm_arcmin=0, pixel_window=False) for channel in small_channels()]
    options = {"covariance": "local", "ell_peaks": [0], "domain_modes": 1e12, "fwhm_arcmin": 0, "lmax": 24}
    found = NILC(**options).fit(cubesep.sky_from_arrays(maps, channels))["mean_weight"].values[0, 0]
    alms = [hp.map2alm(values.astype(float), lmax=24, iter=9) for values in maps.values()]
    covariance = [[hp.alm2cl(a, b)[2:] @ (2 * np.arange(2, 25) + 1) for a in alms] for b in alms]
    expected = np.linalg.solve(covariance, np.ones(4))
    np.testing.assert_allclose(found, expected / expected.sum(), atol=2e-3)


def test_a_cmb_alone_comes_through_with_unit_response(data, solution):
    """The CMB, its beams and its pixel windows are healpy's."""
    alm = draw_cmb(7, 0, np.ones((3, 257))).astype(complex)
    pixel = np.array(hp.pixwin(128, pol=True, lmax=256, datapath=data / "healpix"))[[0, 1, 1]]

    def seen(fwhm):
        beam = hp.gauss_beam(np.radians(fwhm / 60), 256, pol=True).T[:3]
        return np.array([hp.almxfl(field, window) for field, window in zip(alm, beam * pixel, strict=True)])

    channels = PLANCK.observing("planck2015")
    maps = {channel.name: hp.alm2map(seen(channel.fwhm_arcmin), 128) for channel in channels}
    output = solution.apply(cubesep.sky_from_arrays(maps, channels))["maps"].values[0]
    errors = hp.map2alm(output - hp.alm2map(seen(60), 128), lmax=330)
    for error, true in zip(errors, seen(60), strict=True):
        assert np.linalg.norm(error) < 1e-3 * np.linalg.norm(true)


def global_ilc_residual(sky):
    """Temperature weights that are the same over the whole sky, by healpy and numpy alone."""
    beam = hp.gauss_beam(np.radians(1), 256) * (np.arange(257) >= 2)
    transfers = [cube["transfer"].values[0, :257] for cube in sky.children.values()]
    alms = [hp.map2alm(cube["maps"].values[0, 0].astype(float), 256, iter=1) for cube in sky.children.values()]
    # The widest beams join at a coarser resolution, or their noise would be amplified without bound.
    low = hp.gauss_beam(np.radians(3), 256)
    output = 0
    for window, first in ((low, 0), (1 - low, 2)):
        maps = np.array(
            [hp.alm2map(hp.almxfl(alm, window * beam / b), 128) for alm, b in zip(alms, transfers, strict=True)]
        )[first:]
        weights = np.linalg.solve(np.cov(maps), np.ones(len(maps)))
        output = output + weights @ maps / weights.sum()
    return (output - hp.alm2map(draw_cmb(PLANCK.seed, "sky", beam[None])[0].astype(complex), 128))[high_latitude(128)]


def test_the_simulated_cmb_is_recovered_better_than_by_the_papers_covariances(sky, solution):
    def residual(fitted):
        cmb = fitted.apply(sky)
        return (cmb["maps"].values[0] - PLANCK.true_cmb(cmb)["maps"].values)[:, high_latitude(128)]

    pooled, local = residual(solution), residual(NILC(fwhm_arcmin=60, covariance="local").fit(sky))
    assert rms(pooled[0]) < 0.8 * rms(global_ilc_residual(sky))
    assert rms(pooled[0]) < 0.6 * rms(local[0])
    assert rms(local[0]) < 5
    noise = cubesep.halves(solution.apply(sky))["half_difference"].values[0, 1:, high_latitude(128)]
    assert rms(pooled[1:]) < 1.07 * rms(noise)


def test_the_real_sky_score(data):
    sky = wmap_sky(data)
    assert real_sky_score(NILC().fit(sky).apply(sky)["maps"].values[0, 0], data) <= 7.0


def test_a_prior_from_high_multipoles_does_not_silence_wide_beams():
    simulation = Simulation(nside=128, beam_scale=3, seed=4, polarization=False, splits=[])
    sky = simulation.sky("wmap9")
    cmb = NILC(fwhm_arcmin=120).fit(sky).apply(sky)
    assert rms((cmb["maps"][0] - simulation.true_cmb(cmb)["maps"]).values[:, high_latitude(128)]) < 6


def test_mean_weights_sum_to_one_and_leave_out_faded_or_unpolarized_channels(solution):
    weights = solution["mean_weight"].compute()
    np.testing.assert_allclose(weights.sum("channel"), 1, atol=1e-5)
    assert not weights.sel(channel="030").isel(band=-1).any()
    assert not weights.sel(channel=["545", "857"], field=["E", "B"]).any()
    assert set(weights.isel(band=-1).idxmax("channel").values) <= {"143", "217"}


def test_apply_is_linear_and_treats_ensembles_as_it_treats_the_sky():
    inputs = small_inputs()
    fitted = NILC().fit(inputs["sky"])
    sky, cmb = fitted.apply(inputs["sky"])["maps"].values, fitted.apply(inputs["cmb"])["maps"].values
    mixed = {name: 2 * maps + inputs["cmb"][name]["maps"].values for name, maps in small_maps().items()}
    found = fitted.apply(cubesep.ensemble_from_arrays(mixed, like=inputs["sky"]))
    np.testing.assert_allclose(found["maps"], 2 * sky[0] + cmb, atol=5e-3)
    np.testing.assert_allclose((sky[1] + sky[2]) / 2, sky[0], atol=2e-3)


def test_the_fitted_sky_is_reused_only_while_its_values_and_beams_are_the_same():
    sky = cubesep.sky_from_arrays(small_maps(), small_channels())
    fitted = NILC().fit(sky)
    before = fitted.apply(sky)["maps"].values
    np.testing.assert_allclose(type(fitted)(fitted.dataset).apply(sky)["maps"], before, atol=1e-4)
    for cube in sky.children.values():
        cube["maps"].values *= 2
    np.testing.assert_allclose(fitted.apply(sky)["maps"], 2 * before, atol=1e-3)
    for cube in sky.children.values():
        cube["transfer"].values *= 2
    np.testing.assert_allclose(fitted.apply(sky)["maps"], before, atol=1e-3)


def test_the_result_ignores_units_order_offsets_and_the_scheduler():
    maps = small_maps()
    expected = cleaned(maps)["maps"]
    dipole = np.array([[1], [0], [0]]) * (1 + hp.pix2vec(16, np.arange(3072))[0])
    other = {name: 1e-6 * (maps[name] + 100 * n * dipole) for n, name in enumerate(reversed(maps))}
    with dask.config.set(scheduler="synchronous"):
        np.testing.assert_allclose(cleaned(other, unit="K")["maps"], expected, atol=0.02)


def test_channels_keep_their_own_nside():
    def residual(lfi_nside):
        planck = cubesep.preset("planck2015").values()
        sky = simulation.sky([one.changed(nside=lfi_nside if one.freq_ghz < 80 else 64) for one in planck])
        cmb = NILC(fwhm_arcmin=150).fit(sky).apply(sky)
        return rms((cmb["maps"][0] - simulation.true_cmb(cmb)["maps"]).values[0, high_latitude(64)])

    simulation = Simulation(beam_scale=10, seed=2, splits=[])
    assert residual(32) < 1.5 * residual(64) < 4


@pytest.mark.parametrize(
    ("names", "finer"),
    [("030 100 143 857", "857"), ("030 044 070 353", "353"), ("030 070 100 143 217 545 857", "545 857")],
)
def test_finer_dust_channels_never_stand_in_for_the_cmb(names, finer):
    def residual(finer):
        planck = cubesep.preset("planck2015")
        sky = simulation.sky([planck[name].changed(nside=64 if name in finer else 32) for name in names.split()])
        cmb = NILC().fit(sky).apply(sky)
        assert cmb.attrs["nside"] == 32
        return rms((cmb["maps"][0] - simulation.true_cmb(cmb)["maps"]).values[0, high_latitude(32)])

    simulation = Simulation(beam_scale=16, polarization=False, splits=[], foregrounds=["dust", "synchrotron"])
    assert residual(finer) < 2 * residual("") < 12


def test_a_map_sharper_than_the_channels_can_separate_is_refused():
    simulation, planck = Simulation(nside=32, polarization=False), cubesep.preset("planck2015")
    wide = [planck["030"].widened(30), planck["044"].widened(30), planck["857"]]
    with pytest.raises(InputError, match="widen fwhm_arcmin"):
        NILC(fwhm_arcmin=240).fit(simulation.sky(wide))
    short = [planck["030"].changed(beam=np.ones(20)), planck["100"].changed(beam=np.ones(20)), planck["353"]]
    with pytest.raises(InputError, match="set lmax to 19 or less"):
        NILC().fit(simulation.sky(short))
    assert NILC(lmax=19).fit(simulation.sky(short))["used"].all()


def test_adding_and_scaling_cubes_changes_their_maps_only():
    inputs = small_inputs()
    fitted, noise = NILC().fit(inputs["sky"]), inputs["noise"].sel(split="full", drop=True)
    apart = fitted.apply(inputs["cmb"])["maps"] + fitted.apply(noise)["maps"]
    np.testing.assert_allclose(fitted.apply(inputs["cmb"] + noise)["maps"], apart, atol=1e-3)
    doubled = fitted.apply(2 * inputs["sky"])
    np.testing.assert_allclose(doubled["maps"], 2 * fitted.apply(inputs["sky"])["maps"], atol=1e-3)


def test_temperature_is_the_same_with_or_without_polarization():
    maps = small_maps()
    alone = cleaned(maps, polarization=False)
    assert (alone.sizes["stokes"], alone.sizes["mask_field"]) == (1, 1)
    np.testing.assert_allclose(alone["maps"], cleaned(maps)["maps"][:, :1], atol=1e-4)
    only_i = cubesep.sky_from_arrays({name: values[0] for name, values in maps.items()}, small_channels())
    np.testing.assert_allclose(NILC().fit(small_inputs()["sky"]).apply(only_i)["maps"], alone["maps"], atol=1e-4)


def test_the_papers_bands_and_measured_beams_plan_at_full_size(data, no_compute):
    def beam(name):
        hfi = f"BeamWf_HFI_R3.01/Bl_T_R3.01_fullsky_{name}x{name}.fits"
        return read_beam(
            TableFile(url=str(data / "planck_instrument" / (hfi if name >= "100" else "LFI_RIMO_R3.31.fits"))), name
        )

    channels = [one.changed(beam=beam(name), fwhm_arcmin=None) for name, one in cubesep.preset("planck2015").items()]
    peaks = [0, 100, 200, 300, 400, 600, 800, 1000, 1400, 1800, 2200, 2800, 3400]
    with no_compute():
        sky = Simulation().sky(channels)
        paper, default = (
            NILC(fwhm_arcmin=5, **options).fit(sky, compute=False)
            for options in ({"ell_peaks": peaks, "lmax": 4000}, {})
        )
    assert (paper.dataset.attrs["lmax"], default.dataset.attrs["lmax"], paper["weights"].sizes["band"]) == (
        4000,
        4000,
        13,
    )
    last = paper["used"].sel(field="T").isel(band=-1)
    assert last["channel"].values[last.values].tolist() == ["143", "217", "353", "545", "857"]


def test_bad_options_are_one_line():
    with pytest.raises(cubesep.CubesepError, match=r"^NILC: unknown key 'fwhm': did you mean 'fwhm_arcmin'\?.*$"):
        NILC(fwhm=10)


def test_singular_skies_give_the_cmb_back():
    cmb = small_inputs()["cmb"]
    alone = cleaned({name: cube["maps"].values[0] for name, cube in cmb.children.items()}, lmax=20)
    true = synthesize(draw_cmb(5, 0, alone["transfer"].values), 16)
    assert rms(alone["maps"].values[0, 0] - true[0]) < np.sqrt(3 / 437) * rms(true[0])  # chance: 3 weights, 437 modes
    maps = small_maps()
    twice = cleaned(maps | {"copy": maps["143"]}, [*small_channels(), Channel("copy", 143, 420)])
    assert rms(twice["maps"] - cleaned(maps)["maps"]) < 0.5


def test_missing_pixels_are_masked_and_do_not_spread():
    simulation = Simulation(nside=64, beam_scale=8, seed=6, splits=[])
    channels = simulation.observing("planck2015")
    maps = {name: cube["maps"].values[0] for name, cube in simulation.sky("planck2015").children.items()}
    whole = cleaned(maps, channels, fwhm_arcmin=120)
    holes = np.r_[np.random.default_rng(0).choice(49152, 30), hp.query_disc(64, [0, 0.6, 0.8], 0.04)]
    maps["143"][:, holes] = hp.UNSEEN
    holed = cleaned(maps, channels, fwhm_arcmin=120)
    assert not holed["mask"].values[:, holes].any()
    kept = holed["mask"].values[0] & high_latitude(64)
    assert rms((holed["maps"] - whole["maps"]).values[0, 0, kept]) < 1.0


def test_a_fit_mask_keeps_its_area_out_of_the_weights():
    maps = {name: values[0] for name, values in small_maps().items()}
    fit_mask = np.ones(3072)
    fit_mask[hp.query_disc(16, [0, 0, 1], 0.9)] = 0
    spot = np.zeros(3072)
    spot[:60] = np.random.default_rng(0).normal(0, 100, 60)

    def weights(extra, **options):
        sky = cubesep.sky_from_arrays(maps | {"143": maps["143"] + extra}, small_channels())
        return NILC(covariance="local", **options).fit(sky)["mean_weight"].values

    masked = np.abs(weights(spot, fit_mask=fit_mask) - weights(0, fit_mask=fit_mask)).max()
    assert masked < 0.3 * np.abs(weights(spot) - weights(0)).max()


def test_local_power_follows_b1():
    alm, window = draw_cmb(1, 0, gaussian_beam(0, 64)), gaussian_beam(400, 64)[0]
    maps = hp.alm2map(np.array([hp.almxfl(field, window) for field in alm], complex), 128)
    for rows, square in [(slice(0, 1), maps[0] ** 2), (slice(1, 3), maps[1] ** 2 + maps[2] ** 2)]:
        expected = hp.smoothing(square, np.radians(15), lmax=128)
        found = synthesize(local_power(alm[rows], window, 900)[None], 128)[0]
        assert rms(found - expected) < 2e-3 * rms(expected)


def test_confidence_masks_cut_a_planted_residual_but_not_deep_noise():
    rng, beam = np.random.default_rng(0), gaussian_beam(60, 256)
    residual, noisy = hp.query_disc(128, [1, 0, 0], 0.1), hp.query_disc(128, [0, 0, 1], 0.5)
    signal, noise = np.zeros((3, 196608)), np.zeros((3, 196608))
    signal[:, residual] = rng.normal(size=(3, residual.size)) * [[500], [8], [8]]
    noise[:, noisy] = rng.normal(size=(3, noisy.size)) * [[500], [8], [8]]
    sky = draw_cmb(1, 0, beam) + analyse(signal + noise, 256)
    masks = confidence_masks(sky, analyse(noise, 256), Confidence(), 60, 128)
    assert masks[:, residual].mean() < 0.1
    assert masks[1, noisy].mean() > 0.75
    assert masks.mean() > 0.95
    assert confidence_masks(sky, None, Confidence(), 60, 128)[:, noisy].mean() < 0.1
    assert confidence_masks(sky, None, Confidence(t_threshold=1e9, p_threshold=1e9), 60, 128).all()


def test_fit_apply_and_analysis_are_lazy(no_compute):
    simulation = Simulation(nside=16, realizations=40, beam_scale=30)
    with no_compute():
        sky = simulation.sky("planck2015")
        unrun = NILC().fit(sky, compute=False)
        ensembles = [unrun.apply(simulation.monte_carlo(kind, "planck2015")) for kind in ("cmb", "noise")]
        statistics = cubesep.OnePoint().run(unrun.apply(sky), *ensembles)
    assert set(unrun["weights"].chunksizes["band"]) == {1}
    np.testing.assert_allclose(unrun["weights"], NILC().fit(sky)["weights"], atol=1e-6)
    assert np.isfinite(statistics["value"]).all()


def test_an_ensemble_takes_one_task_per_batch():
    fitted = NILC().fit(small_inputs()["sky"])
    maps = fitted.apply(Simulation(nside=16, realizations=10_000).monte_carlo("cmb", small_channels()))["maps"]
    assert len(dask.optimize(maps.data)[0].dask) < maps.data.npartitions + 20 < 1300


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda maps: {"143": maps["143"]}, "too few channels"),
        (lambda maps: {"030": maps["030"][0], "143": maps["143"]}, "only 143 has Q and U"),
        (lambda maps: maps | {"353": maps["353"] * [[1], [0], [0]]}, "353 is blank in E"),
        (lambda maps: maps | {"100": np.full((3, 3072), 7.0)}, "100 is blank in T"),
        (lambda maps: maps | {"100": maps["100"][:, :100]}, "not a whole HEALPix sky"),
        (lambda maps: maps | {"100": maps["100"][1:]}, "neither I nor I, Q, U"),
    ],
)
def test_skies_that_cannot_be_separated_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        cleaned(change(small_maps()))


def test_maps_that_do_not_match_the_solution_are_refused():
    fitted, maps = NILC().fit(small_inputs()["sky"]), small_maps()
    with pytest.raises(InputError, match="needs channel 030"):
        fitted.apply(cubesep.sky_from_arrays({"143": maps["143"]}, small_channels()))
    with pytest.raises(InputError, match="mixed frames"):
        fitted.apply(cubesep.sky_from_arrays(maps, small_channels(), frame="ecliptic"))
    with pytest.raises(InputError, match="100 must reach"):
        fitted.apply(cubesep.sky_from_arrays(maps | {"100": hp.ud_grade(maps["100"], 4)}, small_channels()))
    with pytest.raises(InputError, match="100 has no Q and U"):
        fitted.apply(cubesep.sky_from_arrays(maps | {"100": maps["100"][0]}, small_channels()))


def test_figures_show_every_field_and_channel(sky, solution):
    weights, maps = cubesep.plot_weights(solution), cubesep.plot_maps(solution.apply(sky))
    line = weights.axes[1].lines[4]
    assert line.get_label() == "143"
    np.testing.assert_allclose(line.get_ydata(), solution["mean_weight"].sel(field="E", channel="143"))
    assert [axes.get_xlabel() for axes in maps.axes[3:]] == ["I, µK", "Q, µK", "U, µK"]


def test_a_sky_from_arrays_is_changed_neither_by_those_arrays_nor_by_its_computed_maps():
    given = np.arange(48, dtype=np.float32)
    sky = cubesep.sky_from_arrays({"V": given}, "wmap9")
    given += 1
    sky["V"]["maps"].compute().values[...] = 0
    np.testing.assert_array_equal(sky["V"]["maps"][0, 0], np.arange(48))
