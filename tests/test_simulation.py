import healpy as hp
import numpy as np
import pytest

from cubesep import Channel, Simulation, halves, preset
from cubesep.instrument.bandpass import Bandpass
from cubesep.instrument.units import rj_per_cmb
from cubesep.sky.foregrounds import draw_foregrounds
from cubesep.theory.spectra import fiducial_spectra
from tests.helpers import high_latitude, rms

CHANNEL = Channel("143", 143, 240, depth_uk_arcmin=33, pol_depth_uk_arcmin=70)


def test_the_cmb_has_the_fiducial_spectra_through_the_beam():
    cube = Simulation(nside=32, realizations=100).monte_carlo("cmb", [CHANNEL])["143"]
    measured = np.mean([hp.anafast(maps, lmax=95)[:4, 20:60] for maps in cube["maps"].values], axis=0)
    expected = (fiducial_spectra(95) * cube["transfer"].values[0] ** 2)[:, 20:60]
    np.testing.assert_allclose((measured[:3] / expected[:3]).mean(axis=1), 1, atol=0.012)
    assert measured[3] @ expected[3] / (expected[3] @ expected[3]) == pytest.approx(1, abs=0.03)


def test_noise_has_its_depth_and_its_splits_average_to_the_full_map():
    cube = Simulation(nside=32, realizations=4, splits=["hm", "yr"]).monte_carlo("noise", [CHANNEL])["143"].to_dataset()
    full, both = cube["maps"].sel(split="full").values, halves(cube).compute()
    pixel = hp.nside2resol(32, arcmin=True)
    np.testing.assert_allclose([rms(full[:, row]) * pixel for row in range(3)], [33, 70, 70], rtol=0.015)
    np.testing.assert_allclose(both["half_sum"], [full, full], atol=1e-5)
    assert rms(both["half_difference"]) == pytest.approx(rms(full), 0.01)
    correlation = np.corrcoef([full.ravel(), *both["half_difference"].values.reshape(2, -1)])
    np.testing.assert_allclose(correlation, np.eye(3), atol=0.015)


@pytest.mark.parametrize("kind", ["cmb", "noise"])
def test_a_realization_does_not_depend_on_what_else_is_asked_for(kind):
    simulation = Simulation(nside=8, realizations=12, seed=3)
    among = simulation.monte_carlo(kind, "planck2015")["100"]["maps"]
    alone = simulation.monte_carlo(kind, [preset("planck2015")["100"]], [9])["100"]["maps"]
    np.testing.assert_array_equal(among.sel(realization=[9]), alone)
    assert abs(np.corrcoef(among[9].values.ravel(), among[8].values.ravel())[0, 1]) < 0.4


@pytest.mark.parametrize(("freq", "file"), [(353, "check1therm_353p0_64"), (30, "check2synch_30p0_64")])
def test_foregrounds_are_as_bright_as_pysm_at_high_latitude(data, freq, file):
    ours = draw_foregrounds(1, 64, 0.05).seen_through(Bandpass.single(freq)) * rj_per_cmb(freq)
    theirs, kept = hp.read_map(data / f"pysm_n64/{file}.fits", field=None), high_latitude(64)
    for rows in (slice(0, 1), slice(1, 3)):
        assert 0.65 < rms(ours[rows, kept]) / rms(theirs[rows, kept]) < 1.5
