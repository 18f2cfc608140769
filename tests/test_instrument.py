import healpy as hp
import numpy as np
import pytest
from astropy import units
from astropy.io import fits
from astropy.modeling.physical_models import BlackBody

from cubesep import Bandpass, Channel, preset
from cubesep.errors import InputError
from cubesep.formats.tables import BandpassFile, TableFile, read_bandpass, read_beam
from cubesep.instrument.units import parse_unit
from cubesep.theory.emission import greybody

SPELLINGS = {
    ("cmb", 1): ["K", "Kcmb", "K_CMB", "k_cmb", "K CMB", "K_{CMB}", "Kelvin", "(K_CMB)"],
    ("cmb", 1e-3): ["mK", "mK,thermodynamic", "mK, thermodynamic", "mK_CMB", "MK_CMB"],
    ("cmb", 1e-6): ["uK", "µK", "μK_CMB", "muK", "microK_CMB", r"$\mu$K"],
    ("rj", 1e-6): ["uK_RJ", "µK RJ", "uKrj"],
    ("rj", 1e-3): ["mK, antenna", "mK_RJ"],
    ("intensity", 1): ["MJy/sr", "MJY/SR", "Mjy/sr", "MJy sr-1", "MJy / sr", "MJy sr^-1"],
    ("intensity", 1e-6): ["Jy/sr"],
}


def test_units_as_people_spell_them():
    for unit, spellings in SPELLINGS.items():
        assert {parse_unit(text) for text in spellings} == {unit}


@pytest.mark.parametrize("text", ["K km/s", "counts", "mJy/sr", "Kcmb^2", "Jy/beam", ""])
def test_other_units_are_refused(text):
    with pytest.raises(InputError, match="unknown unit"):
        parse_unit(text)


@pytest.mark.parametrize("freq", [0.408, 30, 217, 857])
def test_single_frequency_conversions_match_astropy(freq):
    channel, nu = Channel("x", freq, 0), freq * units.GHz
    to_cmb = units.thermodynamic_temperature(nu, 2.7255 * units.K)
    per_kelvin_rj = (1 * units.K).to(units.MJy / units.sr, units.brightness_temperature(nu))
    for text, quantity in {"MJy/sr": 1 * units.MJy / units.sr, "K_RJ": per_kelvin_rj}.items():
        assert channel.microkelvin_per(parse_unit(text)) == pytest.approx(quantity.to_value(units.uK, to_cmb), 1e-6)


def test_a_greybody_matches_astropy():
    planck = BlackBody(19.6 * units.K)
    expected = (planck(100 * units.GHz) / planck(353 * units.GHz)).value * (100 / 353) ** (1.5 - 2)
    assert greybody(100, 353, 1.5, 19.6) == pytest.approx(expected, 1e-6)


@pytest.mark.parametrize(("name", "published"), [("545", 58.03), ("857", 2.286)])
def test_hfi_bandpasses_give_the_published_conversions(data, name, published):
    band = read_bandpass(BandpassFile(url=str(data / "planck_instrument/HFI_RIMO_R3.00.fits")), name)
    assert band.mjysr_per_kcmb(float(name)) == pytest.approx(published, 1e-3)
    assert preset("planck2015")[name].microkelvin_per(parse_unit("MJy/sr")) == pytest.approx(1e6 / published, 1e-4)
    assert Channel(name, float(name), 0, bandpass=band).microkelvin_per(parse_unit("K_CMB")) == 1e6


@pytest.mark.parametrize("rimo", ["LFI_RIMO_R2.50.fits", "LFI_RIMO_R3.31.fits"])
@pytest.mark.parametrize("name", ["030", "044", "070"])
def test_lfi_tables_give_the_published_centres_and_widths(data, rimo, name):
    url, published = str(data / "planck_instrument" / rimo), preset("planck2015")[name]
    assert read_bandpass(BandpassFile(url=url), name).centre_ghz == pytest.approx(published.freq_ghz, abs=0.1)
    beam = read_beam(TableFile(url=url), name)
    assert beam[0, 0] == pytest.approx(0.99, abs=0.01)
    assert Channel(name, 1, beam=beam).width_arcmin == pytest.approx(published.fwhm_arcmin, 0.04)


def test_hfi_beam_files_agree_with_one_another(data):
    def beam(kind):
        return read_beam(TableFile(url=str(folder / f"{kind}_R3.01_fullsky_143x143.fits")), "143")[:, 2:2000]

    folder = data / "planck_instrument/BeamWf_HFI_R3.01"
    np.testing.assert_allclose(beam("Bl_T")[0], beam("Bl_TEB")[0], rtol=1e-3)
    np.testing.assert_allclose(beam("Wl"), beam("Bl_TEB"), rtol=3e-3)
    np.testing.assert_allclose(
        beam("Bl_TEB")[1], fits.getdata(folder / "Bl_TEB_R3.01_fullsky_143x143.fits")["E"][2:2000]
    )


def test_a_wmap_beam_is_read_and_ends_with_its_table(data):
    path = data / "wmap9_beams/wmap_ampl_bl_K1_9yr_v5p1.txt"
    table = np.loadtxt(path)[:, 1]
    transfer = Channel("K", 22.8, beam=read_beam(TableFile(url=str(path)), "K"), pixel_window=False).transfer(512, 1000)
    np.testing.assert_array_equal(transfer[0, : table.size], table)
    assert not transfer[:, table.size :].any()


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 1\n2 1\n3 0.75\n4 0.5\n",
        "1\n1\n1\n0.75\n0.5",
        "\ufeffell,b_ell\r\n2,1.0\r\n3,0.75\r\n4,0.5\r\n\r\n",
        'Beam of 2027\n\n"l";"b"\n2;1,0\n3;0,75\n;\n4;0,5\n',
        "# l b\n2\t1.0D0 # first\n4\t5.0E-1\n",
        "4, 0.5\n3, 0.75\n2, 1\n",
    ],
)
def test_text_beams_as_people_save_them(tmp_path, text):
    (tmp_path / "beam.txt").write_bytes(text.encode())
    np.testing.assert_array_equal(read_beam(TableFile(url=str(tmp_path / "beam.txt")), "x")[0], [1, 1, 1, 0.75, 0.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1\n1 1\n2 x\n", "line 3"),
        ("50 1\n51 1\n52 1\n", "first column"),
        ("0 9\n1 9\n2 9\n", "near 1"),
        ("", "no table"),
    ],
)
def test_bad_text_beams_are_refused(tmp_path, text, message):
    (tmp_path / "beam.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_beam(TableFile(url=str(tmp_path / "beam.txt")), "x")


def test_a_beam_written_by_healpy_is_read(tmp_path):
    beam = hp.gauss_beam(np.radians(1), 100, pol=True).T[:3]
    hp.write_cl(tmp_path / "beam.fits", list(beam))
    np.testing.assert_allclose(read_beam(TableFile(url=str(tmp_path / "beam.fits")), "x"), beam)


def test_a_coarsened_band_integrates_a_power_law_alike():
    freq = np.linspace(80, 120, 400)
    band = Bandpass.from_transmission(freq, np.ones(400), "rj")
    coarse = band.coarsened(16)
    assert coarse.weight @ coarse.freq_ghz**-3.0 == pytest.approx((80**-2 - 120**-2) / 2 / 40, 1e-3)
