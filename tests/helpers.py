"""Input files written with astropy and healpy alone, and small measures."""

import subprocess
import sys
from functools import cache

import healpy as hp
import numpy as np
import yaml
from astropy.io import fits
from click.testing import CliRunner
from dask.distributed import LocalCluster, SchedulerPlugin

import cubesep
from cubesep.cli import main
from cubesep.sky.cmb import draw_gaussian
from cubesep.sphere.alm import filtered
from cubesep.sphere.healpix import synthesize
from cubesep.sphere.windows import gaussian_transfer

CHANNELS = {"030": (28.4, 600.0), "100": (100.0, 480.0), "143": (143.0, 420.0), "353": (353.0, 400.0)}
STOKES_COLUMNS = ("I_STOKES", "Q_STOKES", "U_STOKES")
WMAP_BANDS = ("K", "Ka", "Q", "V", "W")


def rms(values):
    return float(np.sqrt(np.mean(np.square(values, dtype=float))))


def is_near(members, expected):
    """Whether the mean is within three of its standard errors."""
    mean, error = np.mean(members, axis=0), np.std(members, axis=0, ddof=1) / np.sqrt(len(members))
    print(f"mean {np.round(mean, 3).tolist()} ± {np.round(error, 3).tolist()}")
    return (np.abs(mean - expected) < 3 * error).all()


def high_latitude(nside):
    return np.abs(hp.pix2vec(nside, np.arange(12 * nside**2))[2]) > np.sin(np.radians(20))


def write_table(path, columns, units=None, per_row=1, **header):
    """A FITS table of named columns. A header key given as None is left out."""
    formats = {"f": "E", "d": "D", "B": "B", "l": "K", "q": "K", "i": "J"}
    units = units if isinstance(units, dict) else dict.fromkeys(columns, units)
    described = [
        fits.Column(name, f"{per_row}{formats[values.dtype.char]}", units.get(name), array=values.reshape(-1, per_row))
        for name, values in columns.items()
    ]
    table = fits.BinTableHDU.from_columns(described)
    table.header.update({key: value for key, value in header.items() if value is not None})
    path.parent.mkdir(parents=True, exist_ok=True)
    table.writeto(path, overwrite=True)
    return path


def write_map(path, maps, unit="uK_CMB", names=STOKES_COLUMNS, nested=False, extra=None, **header):
    columns = {**dict(zip(names, np.atleast_2d(maps), strict=False)), **(extra or {})}
    if nested:
        columns = {name: hp.reorder(values, r2n=True).astype(values.dtype) for name, values in columns.items()}
    standard = {"ORDERING": "NESTED" if nested else "RING", "NSIDE": hp.npix2nside(np.shape(maps)[-1])}
    return write_table(path, columns, unit, **{**standard, **header})


def small_channels():
    return [cubesep.Channel(name, freq, fwhm, depth_uk_arcmin=100) for name, (freq, fwhm) in CHANNELS.items()]


@cache
def small_inputs():
    """A sky and six realizations of each ensemble, at Nside 16."""
    simulation = cubesep.Simulation(nside=16, realizations=6, seed=5)
    ensembles = {kind: simulation.monte_carlo(kind, small_channels()).compute() for kind in ("cmb", "noise")}
    return {"sky": simulation.sky(small_channels()).compute(), **ensembles}


def write_realizations(folder, numbers):
    for name in CHANNELS:
        for number in numbers:
            for kind in ("cmb", "noise"):
                maps = small_inputs()[kind][name]["maps"].values[number]
                write_map(folder / f"mc/{kind}_{name}_{number:05d}.fits", maps[0] if kind == "noise" else maps)


def write_project(folder, realizations=4, **changes):
    """The small inputs as files, with a recipe for the main job."""
    for name in CHANNELS:
        for split, maps in zip(("full", "hm1", "hm2"), small_inputs()["sky"][name]["maps"].values, strict=True):
            write_map(folder / f"maps/sky_{name}_{split}.fits", maps, COORDSYS="G")
    write_realizations(folder, range(realizations))
    recipe = {
        "store": "store",
        "channels": {name: {"freq_ghz": freq, "fwhm_arcmin": fwhm} for name, (freq, fwhm) in CHANNELS.items()},
        "maps": {split: f"maps/sky_{{channel}}_{split}.fits" for split in ("full", "hm1", "hm2")},
        "methods": ["nilc"],
        "report": False,
    }
    if realizations:
        patterns = {kind: f"mc/{kind}_{{channel}}_{{realization}}.fits" for kind in ("cmb", "noise")}
        recipe |= {"monte_carlo": patterns, "analyses": ["one_point"]}
    (folder / "job.yaml").write_text(yaml.safe_dump(recipe | changes))
    return folder / "job.yaml"


def edit_recipe(path, **changes):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))


def cluster_in_process(**options):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    return LocalCluster(processes=False, protocol="tcp://", silence_logs=50, **loopback, **options)


def most_bytes_held(client, work):
    """By the workers together, between tasks."""
    scheduler, held = client.cluster.scheduler, [0]

    class Watch(SchedulerPlugin):
        def transition(self, *_, **__):
            held.append(sum(worker.nbytes for worker in scheduler.workers.values()))

    scheduler.add_plugin(Watch(), name="held")
    work()
    scheduler.remove_plugin("held")
    return max(held)


def command(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def command_process(*arguments, **options):
    line = [sys.executable, "-m", "cubesep", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, check=False, **options)


def wmap_recipe(data):
    return {
        "instrument": "wmap9",
        "channels": {band: {"fwhm_arcmin": 60} for band in WMAP_BANDS},
        "maps": str(data / "wmap9_n128/wmap_band_smth_imap_r7_9yr_{channel}_v5.fits"),
        "methods": ["nilc"],
        "output": {"nside": 128, "fwhm_arcmin": 60},
    }


def real_sky_score(temperature, data):
    """The rms difference from Planck's 2018 SMICA map in the common mask, less its monopole and dipole."""
    folder = data / "planck2018_cmb_n128"
    kept = hp.read_map(folder / "com_mask_cutoff_0.9_nside_128.fits") > 0.5
    difference = (temperature - hp.read_map(folder / "map_smica_nside_128.fits"))[kept]
    dipoles = np.array([np.ones(kept.sum()), *hp.pix2vec(128, np.flatnonzero(kept))]).T
    return rms(difference - dipoles @ np.linalg.lstsq(dipoles, difference)[0])


def draw_cmb(seed, index, transfer):
    """Harmonics of a Gaussian CMB through a transfer function (field, ell)."""
    return filtered(draw_gaussian(seed, index, cubesep.Cosmology(), transfer.shape[1] - 1, len(transfer)), transfer)


def null_skies(seed, count, nside=16, noise_rms=(25, 0.2, 0.2)):
    """Maps (realization, stokes, cell) of a Gaussian CMB with the standard beam, and of uneven white noise."""
    transfer = gaussian_transfer(10240 / nside, nside, 3 * nside - 1)
    cmb = synthesize(np.array([draw_cmb(seed, n, transfer) for n in range(count)]), nside)
    depth = np.array(noise_rms)[:, None] * np.linspace(0.5, 1.5, cmb.shape[-1])
    return cmb, (np.random.default_rng(seed).normal(size=cmb.shape) * depth).astype(np.float32)


def as_cubes(sky, *ensembles, **options):
    """A sky and its ensembles, with the standard beam, as the analyses take them."""
    cmb = cubesep.cmb_from_arrays(sky, 10240 / hp.npix2nside(sky.shape[-1]), **options)
    return cmb, *(cubesep.cmb_ensemble_from_arrays(one, cmb) for one in ensembles)
