"""Skies and checks that the tests of every method share."""

from functools import cache

import healpy as hp

import cubesep
from cubesep.cube.schema import as_tree
from cubesep.sphere.bins import bin_edges, binned
from cubesep.sphere.healpix import synthesize
from tests.helpers import WMAP_BANDS, draw_cmb, high_latitude, rms

EXTERNAL = {"408": ("h408", 1e6), "545": ("p545", 1e6 / 58.03), "857": ("p857", 1e6 / 2.286)}


def planck_like(nside, **options):
    """A simulation whose beams suit its Nside."""
    return cubesep.Simulation(nside=nside, beam_scale=512 / nside, **options)


@cache
def planck_sky(nside=32, seed=11):
    simulation = planck_like(nside, seed=seed, realizations=3)
    return simulation, simulation.sky("planck2015").compute()


def real_sky(data, external=()):
    """The five WMAP bands at 1°, and some of 408 MHz, 545 and 857 GHz."""
    known = {**cubesep.preset("wmap9"), **cubesep.preset("planck2015"), "408": cubesep.Channel("408", 0.408, 60)}
    maps = {b: 1e3 * hp.read_map(data / f"wmap9_n128/wmap_band_smth_imap_r7_9yr_{b}_v5.fits") for b in WMAP_BANDS}
    for name in external:
        prefix, microkelvin = EXTERNAL[name]
        maps[name] = microkelvin * hp.read_map(data / f"templates_n128/{prefix}_dgsm_128_1deg.fits")
    return cubesep.sky_from_arrays(maps, [known[name].changed(fwhm_arcmin=60) for name in maps])


def changed_sky(sky, change):
    """The full-mission maps, after `change(name, maps)`; with their channels' beams."""
    cubes = {name: node.to_dataset().sel(split=["full"]) for name, node in sky.children.items()}
    maps = {name: change(name, cube["maps"].values[0].copy())[None] for name, cube in cubes.items()}
    return as_tree(cube.assign(maps=cube["maps"].copy(data=maps[n])) for n, cube in cubes.items())


def residuals(simulation, cmb):
    """The rms error at high latitude in I and in Q and U, and the CMB's own rms."""
    true = simulation.true_cmb(cmb)["maps"].values[:, high_latitude(cmb.attrs["nside"])]
    error = cmb["maps"].values[0][:, high_latitude(cmb.attrs["nside"])] - true
    return [(rms(error[rows]), rms(true[rows])) for rows in (slice(0, 1), slice(1, 3))[: len(true)]]


def response(solution, sky, seed=1):
    """Binned TT, EE and BB outside the mask, of a CMB alone through a solution, over those of that CMB.

    The CMB ends at the solution's band limit: what lies beyond would be aliased by the pixels, whatever the method.
    """
    lmax, nside = solution.dataset.attrs["lmax"], solution.dataset.attrs["nside"]

    def alone(name, maps):
        return synthesize(draw_cmb(seed, 0, sky[name]["transfer"].values[:, : lmax + 1]), sky[name].attrs["nside"])

    cmb = solution.apply(changed_sky(sky, alone)).compute()
    pair = (cmb["maps"].values[0], synthesize(draw_cmb(seed, 0, cmb["transfer"].values), nside))
    masks, edges = cmb["mask"].values[[0, -1, -1]], bin_edges(lmax, 200, 0.1)
    output, true = (binned(hp.anafast(maps * masks, lmax=lmax, iter=0)[:3], edges) for maps in pair)
    return output / true
