import healpy as hp
import numpy as np
import pytest

import cubesep
from cubesep import NILC, Mismatch, OnePoint, Simulation, rescale
from cubesep.errors import InputError
from tests.helpers import high_latitude

SIMULATION = Simulation(nside=64, beam_scale=8, realizations=12, seed=9)
MASK = high_latitude(64)


@pytest.fixture(scope="module")
def cleaned():
    sky = SIMULATION.sky("planck2015")
    solution = NILC(lmax=128).fit(sky)
    ensembles = (SIMULATION.monte_carlo(kind, "planck2015") for kind in ("cmb", "noise"))
    return [solution.apply(maps).compute() for maps in (sky, *ensembles)]


def test_a_matching_ensemble_needs_no_rescaling(cleaned):
    found = Mismatch().run(*cleaned, mask=MASK).compute()
    for kind in ("noise", "cmb"):
        assert (abs(found[f"{kind}_factor"] - 1) < 3.5 * found[f"{kind}_sigma"]).all()
        assert (found[f"{kind}_sigma"] < 0.015).all()
    pulls = (found["noise_factor_by_ell"] - 1) / found["noise_sigma_by_ell"]
    assert 0.5 < pulls.std() < 1.7


@pytest.mark.parametrize("splits", [["full", "hm1", "hm2"], ["full"]])
def test_an_18_percent_deficit_is_measured_and_removed(cleaned, splits):
    cmb, mc_cmb, mc_noise = cleaned
    weak = rescale(mc_noise.sel(split=splits), 0.82)
    found = Mismatch().run(cmb, mc_cmb, weak, mask=MASK).compute()
    np.testing.assert_allclose(found["noise_deficit"], 0.18, atol=0.02)
    matched = rescale(weak, found, kind="noise").compute()
    np.testing.assert_allclose(Mismatch().run(cmb, mc_cmb, matched, mask=MASK)["noise_deficit"], 0, atol=0.005)
    before, after = (
        OnePoint(nsides=[64]).run(cmb, mc_cmb, noise, mask=MASK)["excess_variance"][1, 0] for noise in (weak, matched)
    )
    assert before > 0.2
    assert abs(after) < 0.08


def test_a_mismatch_that_depends_on_scale_is_followed(cleaned):
    cmb, mc_cmb, mc_noise = cleaned
    tilt = np.interp(np.arange(129), [0, 128], [0.6, 1.0])
    full = mc_noise.sel(split=["full"])
    tilted = [
        hp.alm2map([hp.almxfl(alm, tilt) for alm in hp.map2alm(maps[0], 128)], 64) for maps in full["maps"].values
    ]
    weak = full.assign(maps=full["maps"].copy(data=np.float32(tilted)[:, None]))
    found = Mismatch().run(cmb, mc_cmb, weak, mask=MASK).compute()
    np.testing.assert_allclose(
        1 / found["noise_factor_by_ell"], [np.interp(found["ell"], np.arange(129), tilt)] * 3, atol=0.07
    )
    np.testing.assert_allclose(
        Mismatch().run(cmb, mc_cmb, rescale(weak, found, kind="noise"), mask=MASK)["noise_factor_by_ell"], 1, atol=0.05
    )


def test_the_cmbs_amplitude_is_measured_and_matched(cleaned):
    cmb, mc_cmb, mc_noise = cleaned
    weak = rescale(mc_cmb, 0.9, kind="cmb")
    found = Mismatch().run(cmb, weak, mc_noise, mask=MASK)
    assert found["cmb_factor"].values == pytest.approx(1 / 0.9, abs=0.03)
    assert Mismatch().run(cmb, rescale(weak, found, kind="cmb"), mc_noise, mask=MASK)[
        "cmb_factor"
    ].values == pytest.approx(1, abs=1e-3)
    with pytest.raises(InputError, match="needs a half-difference"):
        cubesep.Mismatch().run(cmb.sel(split=["full"]), mc_cmb, mc_noise)


def test_a_monopole_and_a_dipole_do_not_count_as_power(cleaned):
    cmb, *ensembles = cleaned[0], *(one.isel(realization=slice(4)) for one in cleaned[1:])
    offsets = np.zeros(cmb["maps"].shape, np.float32)
    offsets[:, 0] = np.outer([1, 3, -1], 100 + 100 * hp.pix2vec(64, np.arange(MASK.size))[0])
    shifted = cmb.assign(maps=cmb["maps"].copy(data=cmb["maps"].values + offsets))
    plain, found = (Mismatch().run(one, *ensembles, mask=MASK).compute() for one in (cmb, shifted))
    for name in ("cmb_factor", "noise_factor_by_ell"):
        np.testing.assert_allclose(found[name], plain[name], rtol=1e-3)


def test_rescaled_noise_stays_zero_outside_a_footprint(cleaned):
    cmb, mc_cmb, mc_noise = cleaned[0], *(one.isel(realization=slice(3)) for one in cleaned[1:])
    cut = mc_noise.assign(maps=mc_noise["maps"].copy(data=mc_noise["maps"].values * MASK))
    matched = rescale(cut, Mismatch().run(cmb, mc_cmb, cut, mask=MASK), kind="noise")["maps"].values
    assert matched[..., MASK].all() and not matched[..., ~MASK].any()
