"""The simulated foregrounds, against real maps, PySM and closed forms."""

import healpy as hp
import numpy as np
import pysm3
import pytest
from astropy import units
from scipy import optimize, stats

import cubesep
from cubesep import Bandpass, Channel, Simulation
from cubesep.formats.tables import BandpassFile, read_bandpass
from cubesep.instrument.units import rj_per_cmb
from cubesep.sky import extragalactic, pysm
from cubesep.sky.emitters import Line, SkyModel
from cubesep.sky.foregrounds import FOREGROUNDS
from cubesep.theory import emission
from tests.helpers import high_latitude, rms

LATITUDE = np.abs(hp.pix2ang(64, np.arange(49152), lonlat=True)[1])
ZONES = [(low <= LATITUDE) & (high > LATITUDE) for low, high in [(0, 10), (10, 40), (40, 90)]]
PYSM_FILES = {"dust": "1therm", "synchrotron": "2synch", "spinning_dust": "3spinn", "free_free": "4freef"}


def seen(name, freq, nside=64, fwhm=60, band=None, templates=None, **options):
    """One component's I, Q, U in µK_CMB."""
    channel = Channel("x", freq, fwhm, bandpass=band, pixel_window=fwhm > 0)
    return Simulation(nside=nside, **options).component(name, [channel], templates=templates)["x"]["maps"].values[0]


def typical(name, freq):
    """In µK_RJ, for four skies, since a few large clouds decide any one."""
    return np.array([seen(name, freq, seed=seed) for seed in range(10, 14)]) * rj_per_cmb(freq)


def assert_alike_by_latitude(ours, theirs, factor):
    ratios = np.array([ours[..., zone].mean() / theirs[zone].mean() for zone in ZONES])
    assert np.abs(np.log(ratios)).max() < np.log(factor), ratios


@pytest.mark.parametrize(
    ("name", "freq"),
    [("dust", 30), ("dust", 100), ("dust", 353), ("synchrotron", 30), ("synchrotron", 353), ("spinning_dust", 30),
     ("spinning_dust", 100), ("free_free", 30), ("free_free", 353)],
)  # fmt: skip
def test_amplitudes_and_spectra_match_pysm(data, name, freq):
    ours, theirs = (
        typical(name, freq),
        hp.read_map(data / f"pysm_n64/check{PYSM_FILES[name]}_{freq}p0_64.fits", field=None),
    )
    assert_alike_by_latitude(ours[:, 0], theirs[0], 1.7)
    if name in ("dust", "synchrotron"):
        assert_alike_by_latitude(np.hypot(ours[:, 1], ours[:, 2]), np.hypot(*theirs[1:]), 1.7)
    else:
        assert not ours[:, 1:].any()


def test_amplitudes_match_planck_and_the_408_mhz_survey(data):
    def real(name):
        return hp.ud_grade(hp.read_map(data / f"templates_n128/{name}_dgsm_128_1deg.fits"), 64)

    for freq in (545, 857):
        ours = (typical("dust", freq) + typical("cib", freq))[:, 0] * units.uK
        mjysr = ours.to_value("MJy/sr", units.brightness_temperature(freq * units.GHz))
        assert_alike_by_latitude(mjysr, real(f"p{freq}"), 1.5)
    assert_alike_by_latitude(typical("synchrotron", 0.408)[:, 0] * 1e-6, real("h408") - 8.9, 1.5)
    kkms = typical("co", 100)[:, 0] / rj_per_cmb(100) / 14.8
    assert 0.5 < kkms[:, ZONES[0]].mean() / real("pCO")[ZONES[0]].mean() < 2
    assert (kkms[:, ZONES[2]] > 0.5).mean() < 0.01


def test_co_lines_convert_as_planck_published_and_only_in_their_bands(data):
    band = read_bandpass(BandpassFile(url=str(data / "planck_instrument/HFI_RIMO_R3.00.fits")), "100")
    line = Line(np.ones((1, 1)), emission.CO_LINES_GHZ[0])
    assert line.maps(band, 1).item() == pytest.approx(14.8, 0.1)
    assert line.maps(Bandpass.single(100), 1).item() == pytest.approx(14.8, 0.1)
    assert [seen("co", freq, 8).any() for freq in (70, 100, 143, 217, 353, 545)] == [0, 1, 0, 1, 1, 0]


def test_the_galaxy_is_non_gaussian_and_its_components_are_correlated():
    kept = (LATITUDE > 30) & (LATITUDE < 50)
    maps = {name: seen(name, 30, seed=1)[0] for name in PYSM_FILES}
    assert min(stats.skew(values[kept]) for values in maps.values()) > 0.8
    correlation = np.corrcoef([np.log(np.maximum(values[kept], 1e-3)) for values in maps.values()])[0, 1:]
    assert (correlation > 0.15).all()
    assert (correlation < 0.97).all()


def test_spectral_indices_vary_as_asked():
    low, high = (seen("synchrotron", freq, index_scatter=0.2)[0] * rj_per_cmb(freq) for freq in (30, 44))
    index = np.log(high / low) / np.log(44 / 30)
    assert (index.mean(), index.std()) == pytest.approx((-3.0, 0.2), abs=0.05)


@pytest.mark.parametrize(("dust", "fits"), [("one_greybody", True), ("two_greybodies", False)])
def test_the_default_dust_is_no_single_greybody(dust, fits):
    freqs = np.array([70, 100, 143, 217, 353, 545, 857])
    spectrum = [seen("dust", freq, 8, dust=dust, index_scatter=0)[0].mean() * rj_per_cmb(freq) for freq in freqs]

    def misfit(p):
        return np.log([p[0] * emission.greybody(freq, 353, p[1], p[2]) for freq in freqs]) - np.log(spectrum)

    assert (np.abs(optimize.least_squares(misfit, [200, 1.5, 20]).fun).max() < 1e-3) == fits


def test_the_sz_effects_have_their_spectra_and_share_their_clusters():
    thermal, kinetic = ({freq: seen(name, freq, 32)[0] for freq in (30, 217.5, 353)} for name in ("tsz", "ksz"))
    assert rms(thermal[217.5]) < 2e-3 * rms(thermal[30])
    np.testing.assert_allclose(thermal[353], thermal[30] * 2.2403 / -1.9536, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(kinetic[353], kinetic[30], atol=1e-4)
    assert np.corrcoef(thermal[30] ** 2, kinetic[30] ** 2)[0, 1] > 0.3


def test_the_infrared_background_decorrelates_with_frequency_and_traces_the_clusters():
    low, high = (seen("cib", freq)[0] for freq in (143, 857))
    assert 0.75 < np.corrcoef(low, high)[0, 1] < 0.97
    assert np.corrcoef(hp.ud_grade(high, 16), hp.ud_grade(seen("tsz", 353)[0], 16))[0, 1] > 0.04


def test_a_radio_source_has_the_peak_and_polarization_that_its_flux_implies():
    (sources,) = extragalactic.radio_sources(SkyModel(0, 256, 0, False))
    jansky = sources.amplitude * 0.0307236 * 30**2
    assert 300 < (jansky[0] > 1).sum() < 500
    brightest, sigma = jansky[0].argmax(), np.radians(1) / 2.3548
    channel = Channel("x", 30, 60, pixel_window=False)
    maps = Simulation(nside=256).component("radio_sources", [channel])["x"]["maps"].values[0]
    peak = (jansky[:, brightest] * units.Jy / (2 * np.pi * sigma**2 * units.sr)).to_value(
        "uK", units.thermodynamic_temperature(30 * units.GHz, 2.7255 * units.K)
    )
    pixel = hp.ang2pix(256, *sources.angles[brightest])
    offset = hp.rotator.angdist(hp.pix2ang(256, pixel), sources.angles[brightest])
    np.testing.assert_allclose(maps[:, pixel], peak * np.exp(-0.5 * (offset / sigma) ** 2), rtol=0.03, atol=2)


def test_bandpass_integration_matches_a_sum_over_single_frequencies():
    freqs = np.linspace(300, 400, 21)
    band = Bandpass.from_transmission(freqs, np.hanning(23)[1:-1], "intensity")
    for name in ("dust", "infrared_sources", "tsz"):
        singles = np.array([seen(name, freq, 8) * rj_per_cmb(freq) for freq in freqs])
        expected = np.tensordot(band.weight, singles, 1) / (band.weight @ rj_per_cmb(freqs))
        assert rms(seen(name, 350, 8, band=band) - expected) < 1e-3 * rms(expected)


def test_the_sky_is_the_sum_of_its_components_with_gains_on_the_signal_only():
    simulation = Simulation(nside=16, beam_scale=20, gains={"100": 1.01}, gain_scatter=0.002)
    assert simulation.component_names == ["cmb", *FOREGROUNDS, "noise"]
    parts = {name: simulation.component(name, "planck2015") for name in simulation.component_names}
    for channel, cube in simulation.sky("planck2015").children.items():
        total = sum(part[channel]["maps"].values for part in parts.values())
        assert rms(cube["maps"].values - total) < 1e-5 * rms(total)
    ideal = Simulation(nside=16, beam_scale=20)
    for name, gain in [("cmb", 1.01), ("noise", 1)]:
        np.testing.assert_allclose(
            parts[name]["100"]["maps"], gain * ideal.component(name, "planck2015")["100"]["maps"], atol=1e-4
        )
    assert 0 < abs(simulation.gain("143") - 1) < 0.008
    np.testing.assert_array_equal(
        *(one.monte_carlo("cmb", "planck2015", [0])["100"]["maps"] for one in (simulation, ideal))
    )


def test_a_finer_sky_has_the_same_large_scales():
    coarse, fine = (seen("dust", 353, nside, 600)[0] for nside in (32, 128))
    assert np.corrcoef(coarse[high_latitude(32)], hp.ud_grade(fine, 32)[high_latitude(32)])[0, 1] > 0.98


def test_a_template_is_the_component_at_its_own_frequency(data):
    real = hp.read_map(data / "templates_n128/p545_dgsm_128_1deg.fits")
    templates = cubesep.sky_from_arrays({"dust": real}, [Channel("dust", 545, 0)], unit="MJy/sr")
    found = seen("dust", 545, fwhm=180, templates=templates)
    expected = hp.ud_grade(hp.smoothing(templates["dust"]["maps"].values[0, 0], np.radians(3)), 64)
    assert rms(found[0] - expected) < 0.01 * rms(expected)
    assert 0.03 < rms(found[1:, high_latitude(64)]) / rms(found[0, high_latitude(64)]) < 0.1


def test_plancks_857_ghz_channel_simulates_the_mjy_per_sr_that_it_reads():
    uniform, channel = np.full(768, 10.0), cubesep.preset("planck2015")["857"]
    templates = cubesep.sky_from_arrays({"dust": uniform}, [Channel("dust", 857, 0)], unit="MJy/sr")
    simulated = Simulation(nside=8).component("dust", [channel], templates=templates)["857"]["maps"].values.mean()
    assert simulated == pytest.approx(10e6 / 2.286, 0.05)  # dust is steeper than the constant νI_ν of the convention


def test_a_pysm_model_takes_the_place_of_the_foregrounds(tmp_path, monkeypatch):
    (tmp_path / "pysm_2").mkdir()
    amplitude = 50 + 20 * np.array(hp.pix2vec(16, np.arange(3072)))[2]
    files = {
        "synch_t_new": amplitude,
        "synch_q_new": 0 * amplitude,
        "synch_u_new": 0 * amplitude,
        "synch_beta": 0 * amplitude - 3,
    }
    for name, values in files.items():
        hp.write_map(tmp_path / f"pysm_2/{name}.fits", values, dtype=float)
    monkeypatch.setenv("PYSM_LOCAL_DATA", str(tmp_path))
    pysm._sky.cache_clear()
    assert Simulation(pysm=["s1"]).component_names == ["cmb", "pysm_s1", "noise"]
    expected = pysm3.Sky(16, preset_strings=["s1"], output_unit="uK_CMB").get_emission(44 * units.GHz).value
    np.testing.assert_allclose(seen("pysm_s1", 44, 16, 0, pysm=["s1"])[0], expected[0], rtol=1e-3)
