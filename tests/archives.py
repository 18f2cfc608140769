"""Small simulated skies in files that are named and laid out as the archives' are."""

import healpy as hp
import numpy as np
from astropy.io import fits

import cubesep
from tests.helpers import STOKES_COLUMNS, write_map

LFI, SUBMILLIMETRE = ("030", "044", "070"), {"545": 58.03, "857": 2.286}  # MJy/sr per K_CMB
COVARIANCES = ("II_COV", "IQ_COV", "IU_COV", "QQ_COV", "QU_COV", "UU_COV")
RELEASES = {2015: ("R2.01", "R2.02"), 2018: ("R3.00", "R3.01")}


def planck_name(year, channel, split):
    half = split[-1]
    if channel in LFI:
        part = {"fu": "full", "hr": f"full-ringhalf-{half}", "hm": "year-1-2" if half == "1" else "year-3-4"}
        return f"LFI_SkyMap_{channel}_1024_{RELEASES[year][0]}_{part[split[:2]]}.fits"
    part = {"fu": "full", "hr": f"full-ringhalf-{half}", "hm": f"halfmission-{half}"}
    detectors = "-psb" * ((year, channel) == (2018, "353"))
    return f"HFI_SkyMap_{channel}{detectors}_2048_{RELEASES[year][1]}_{part[split[:2]]}.fits"


def in_archive_unit(channel, microkelvin):
    return (microkelvin * 1e-6 * SUBMILLIMETRE.get(channel, 1)).astype(np.float32)


def write_planck_sky(folder, year, sky):
    for channel, cube in sky.children.items():
        unit = "MJy/sr" if channel in SUBMILLIMETRE else "K_CMB" if channel in LFI else "Kcmb"
        names = ("I_Stokes", "Q_Stokes", "U_Stokes") if channel in LFI else STOKES_COLUMNS
        by_split = dict(zip(cube["split"].values, in_archive_unit(channel, cube["maps"].values), strict=True))
        variance = np.var((by_split["hm1"] - by_split["hm2"]) / 2, axis=1)
        levels = variance if len(variance) == 1 else [variance[0], 0, 0, variance[1], 0, variance[2]]
        npix = cube.sizes["cell"]
        extra = {"HITS": np.full(npix, 900, np.int32)}
        extra |= {name: np.full(npix, level, np.float32) for name, level in zip(COVARIANCES, levels, strict=False)}
        units = dict.fromkeys(names, unit) | dict.fromkeys(COVARIANCES, f"({unit})^2")
        header = {"COORDSYS": "GALACTIC", "POLCCONV": "COSMO", "BAD_DATA": hp.UNSEEN}
        for split, maps in by_split.items():
            if split == "hm2":  # the halves of the mission miss some pixels
                maps[:, npix // 5] = hp.UNSEEN
            write_map(folder / planck_name(year, channel, split), maps, units, names, True, extra, **header)


def ffp_name(version, kind, channel, number):
    if kind == "noise":
        detectors = "_psb" * ((version, channel) == (10, "353"))
        return f"ffp{version}_noise_{channel}{detectors}_full_map_mc_{number:05d}.fits"
    if version == 8:
        return f"ffp8_cmb_scl_{channel}_full_map_mc_{number:05d}.fits"
    return f"febecop_ffp10_lensed_scl_cmb_{channel}_mc_{number:04d}.fits"


def write_ffp(folder, version, kind, ensemble):
    """With no unit in the header, where the recipes supply one."""
    names = ("TEMPERATURE", "Q_POLARISATION", "U_POLARISATION")
    for channel, cube in ensemble.children.items():
        maps = cube["maps"].sel(split="full") if kind == "noise" else cube["maps"]
        for number, one in enumerate(in_archive_unit(channel, maps.values)):
            unit = "MJy/sr" if channel in SUBMILLIMETRE else None
            write_map(folder / ffp_name(version, kind, channel, number), one, unit, names, nested=True)


def write_hollow(path, channel):
    """A full-size map of zeros, as a sparse file that takes no room."""
    unit, npix = "MJy/sr" if channel.name in SUBMILLIMETRE else "K_CMB", 12 * channel.nside**2
    columns = [fits.Column(name, "E", unit) for name in STOKES_COLUMNS[: 1 + 2 * channel.polarized]]
    header = fits.BinTableHDU.from_columns(columns).header
    header.update(NAXIS2=npix, NSIDE=channel.nside, ORDERING="NESTED")
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write((fits.PrimaryHDU().header.tostring() + header.tostring()).encode())
        file.truncate(file.tell() + 4 * npix * len(columns))


def small_planck(nside, beam_scale=1):
    """LFI has half the Nside of HFI, as in the archive."""
    return [
        channel.widened(beam_scale).changed(nside=nside // (1 + (name in LFI)))
        for name, channel in cubesep.preset("planck2015").items()
    ]
