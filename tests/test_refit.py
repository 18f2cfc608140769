import pytest

import cubesep
from cubesep.errors import InputError
from tests.helpers import rms, write_project
from tests.skies import changed_sky, planck_like


def inputs(realizations, channels="planck2015", **options):
    simulation = planck_like(16, seed=41, realizations=realizations, foregrounds=["dust"], **options)
    ensembles = [simulation.monte_carlo(kind, channels).compute() for kind in ("cmb", "noise")]
    return simulation.sky(channels).compute(), simulation.component("dust", channels).compute(), *ensembles


def test_refits_show_the_ilc_bias_of_the_closed_form():
    """An ILC of n channels, fitted to N modes, loses (n − 1) / N of the CMB (Delabrouille et al. 2009)."""
    sky, *parts = inputs(12, polarization=False, splits=[])
    method = cubesep.HILC(
        channels=["100", "143", "217", "353"], bin_width=10, sky_fraction=1, lmax=31, confidence={"t_threshold": 1e9}
    )
    bias = cubesep.refit_bias(cubesep.refit(method, method.fit(sky), *parts).compute()).isel(field=0, ell_bin=0)
    assert float(bias["response"]) == pytest.approx(1 - 3 * 3 / (32**2 - 4), abs=3 * float(bias["sigma"]))
    assert bias["sigma"] < 0.002


def test_a_refit_is_the_fit_of_that_sky():
    sky, dust, cmb, noise = inputs(2, splits=[])
    method = cubesep.SEVEM()
    refits = cubesep.refit(method, method.fit(sky), dust, cmb, noise)
    second = changed_sky(dust, lambda name, maps: maps + cmb[name]["maps"].values[1] + noise[name]["maps"].values[1, 0])
    expected = method.fit(second).apply(second, role="sky")["maps"].values[0]
    assert rms(refits["maps"].values[1] - expected) < 1e-3 * rms(expected)


def test_a_refit_without_a_simulated_sky_is_refused(tmp_path):
    with pytest.raises(InputError, match="refit needs both ensembles, and a simulated sky"):
        cubesep.run(write_project(tmp_path, methods={"nilc": {"refit": True}}))
