import numpy as np
import pytest

import cubesep
from cubesep import GNILC
from cubesep.pipeline.recipe import load_recipe
from cubesep.separators.nilc.bands import Channels
from cubesep.separators.nilc.generalized import subspace_weights
from cubesep.sphere.resample import resample
from cubesep.sphere.windows import ratio
from tests.helpers import high_latitude, rms
from tests.skies import planck_like, planck_sky


def seen_as(output, cube):
    rows = output.sizes["stokes"]
    factor = ratio(output["transfer"].values, cube["transfer"].values[:rows, : output.sizes["ell"]])
    return resample(cube["maps"].values[0, :rows], factor, output.attrs["nside"])


@pytest.mark.parametrize("count", [0, 1, 3])
def test_the_weights_are_the_multidimensional_ilc_of_a_known_subspace(count):
    rng = np.random.default_rng(count)
    mixing, nuisance = 30 * rng.normal(size=(7, count)), np.diag(rng.uniform(0.5, 2, 7)) + 5
    covariance = mixing @ mixing.T + nuisance
    weights, dimension = subspace_weights(covariance[None], nuisance[None], np.empty((7, 0)))
    solved = np.linalg.solve(covariance, mixing)
    assert dimension.tolist() == [count]
    np.testing.assert_allclose(weights[0], mixing @ np.linalg.inv(mixing.T @ solved) @ solved.T, atol=1e-8)
    nulling = subspace_weights(covariance[None], nuisance[None], np.ones((7, 1)))[0][0]
    np.testing.assert_allclose(
        nulling @ np.column_stack([mixing, np.ones(7)]), np.pad(mixing, [(0, 0), (0, 1)]), atol=1e-7
    )


@pytest.mark.parametrize(("foregrounds", "expected"), [([], 0), (["free_free"], 1)])
def test_the_dimension_counts_the_foregrounds(foregrounds, expected):
    sky = planck_like(32, seed=5, foregrounds=foregrounds, index_scatter=0, polarization=False).sky("planck2015")
    assert np.median(GNILC().fit(sky)["dimension"]) == expected


def test_each_channels_foregrounds_come_back_with_far_less_cmb_and_noise():
    simulation, sky = planck_sky()
    solution, kept = GNILC().fit(sky), high_latitude(32)
    outputs = solution.apply(sky).compute()
    cmb, noise = (simulation.component(name, "planck2015").compute() for name in ("cmb", "noise"))
    for name in ("030", "100", "353"):
        nuisance = seen_as(outputs[name], cmb[name]) + seen_as(outputs[name], noise[name])
        error = outputs[name]["maps"].values[0] - (seen_as(outputs[name], sky[name]) - nuisance)
        assert rms(error[0, kept]) < 0.15 * rms(nuisance[0, kept])
        # Akaike's criterion drops what has under 3.5 times the nuisance's variance, as much of Q and U has.
        assert rms(error[1:, kept]) < (1 if name == "100" else 3.5**0.5) * rms(nuisance[1:, kept])
    assert cubesep.halves(outputs["353"]).attrs["channel"] == "353"
    assert outputs["857"].sizes["stokes"] == 1
    dimension = solution["dimension"].sel(field="T", band=0).values
    assert dimension[15:17].mean() > dimension[:3].mean()  # the plane is the most complex


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_the_outputs_share_their_needlet_maps_and_match_each_operator_alone(is_ensemble, monkeypatch, synchronous):
    simulation, sky = planck_sky()
    solution, calls = GNILC(outputs=["030", "353", "857"]).fit(sky), []
    maps = simulation.monte_carlo("cmb", "planck2015") if is_ensemble else sky.sel(split=["full"])
    needlet = Channels.needlet
    monkeypatch.setattr(Channels, "needlet", lambda *arguments: calls.append(1) or needlet(*arguments))
    together = solution.apply(maps).compute()
    assert len(calls) == solution["used"].sum() * len(together["353"]["maps"])
    for name in together:
        alone = solution.at(name).apply(maps)["maps"].values
        np.testing.assert_allclose(together[name]["maps"], alone, atol=1e-5 * rms(alone))


def test_the_cmb_can_be_nulled_and_ensembles_go_through():
    simulation, sky = planck_sky()
    solution = GNILC(deproject="cmb", outputs="143").fit(sky)
    ensemble = simulation.monte_carlo("cmb", "planck2015")
    left = solution.apply(ensemble)["143"]["maps"].values
    assert left.shape[0] == 3
    assert rms(left) < 1e-4 * rms(ensemble["143"]["maps"].values)
    with pytest.raises(cubesep.CubesepError, match="unknown output channel"):
        solution.at("100")


def test_the_cosmology_is_the_recipes_unless_it_has_its_own():
    methods = {"gnilc": {}, "own": {"method": "gnilc", "cosmology": {"r": 0.2}}}
    recipe = load_recipe({"cosmology": {"r": 0.1}, "methods": methods})
    assert [recipe.separator(label)[0].cosmology.r for label in methods] == [0.1, 0.2]
