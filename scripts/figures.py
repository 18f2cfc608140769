"""Draw the figures of docs/: `python -m scripts.figures DATA_FOLDER`."""

import itertools
import sys
import tempfile
from pathlib import Path

import healpy as hp
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import cubesep
from cubesep.instrument.units import MJYSR_PER_KELVIN_GHZ2, rj_per_cmb
from cubesep.report.projection import mollweide
from tests.helpers import high_latitude, real_sky_score, wmap_recipe
from tests.skies import real_sky

FIGURES = Path(__file__).parents[1] / "docs/figures"


PYSM = {"synchrotron": "2synch", "free_free": "4freef", "spinning_dust": "3spinn", "dust": "1therm"}


def real_maps(data):
    """(component, GHz): PySM's and Planck's maps at Nside 64, in µK_RJ."""
    maps = {
        (name, freq): hp.read_map(data / f"pysm_n64/check{file}_{freq}p0_64.fits", field=None)
        for name, file in PYSM.items()
        for freq in (30, 100, 353)
    }
    for freq, mjysr_of_cib in ((545, 0.35), (857, 0.64)):
        mjysr = hp.ud_grade(hp.read_map(data / f"templates_n128/p{freq}_dgsm_128_1deg.fits"), 64) - mjysr_of_cib
        maps["dust", freq] = mjysr[None] * 1e6 / (MJYSR_PER_KELVIN_GHZ2 * freq**2)
    maps["co", 100] = hp.ud_grade(hp.read_map(data / "templates_n128/pCO_dgsm_128_1deg.fits"), 64)[None] * 11.7
    return maps


def simulated(name, freqs):
    channels = [cubesep.Channel(str(freq), freq, 55) for freq in freqs]
    tree = cubesep.Simulation(nside=64).component(name, channels).compute()
    return [tree[str(freq)]["maps"].values[0] * rj_per_cmb(freq) for freq in freqs]


def component_spectra(real):
    kept, freqs = high_latitude(64), np.geomspace(15, 900, 36).round(1).tolist()
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True)
    for number, name in enumerate(cubesep.Simulation().component_names[:-1]):
        at = [100, 217, 353] if name == "co" else freqs
        ours, colour = simulated(name, at), "k" if name == "cmb" else f"C{number - 1}"
        for panel, rows in zip(panels, (slice(0, 1), slice(1, 3)), strict=True):
            if ours[0][rows].any():
                panel.loglog(
                    at, [maps[rows, kept].std() for maps in ours], "s" if name == "co" else "-", c=colour, label=name
                )
                for (component, freq), maps in real.items():
                    if component == name and maps[rows].any():
                        panel.plot(
                            freq, maps[rows, kept].std(), "o", color=colour, markerfacecolor="none", markersize=8
                        )
    for panel, title, limits in zip(panels, ("I", "Q and U"), ((0.01, 500), (0.001, 50)), strict=True):
        panel.set(xlabel="frequency, GHz", ylabel=f"rms of {title} at 1° and |b| > 20°, µK_RJ", ylim=limits)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside right center", title="simulated\n(circles: real)"
    )
    return figure


def component_maps(real):
    shown = [("synchrotron", 30), ("free_free", 30), ("spinning_dust", 30), ("co", 100), ("dust", 545), ("dust", 353)]
    pixels, inside = mollweide(64)
    figure = Figure(figsize=(8, 11), layout="constrained")
    for panels, (name, freq) in zip(figure.subplots(len(shown), 2), shown, strict=True):
        stokes = "P" if freq == 353 else "I"
        pair = [
            np.hypot(*maps[1:]) if stokes == "P" else maps[0] for maps in (simulated(name, [freq])[0], real[name, freq])
        ]
        high = np.percentile(pair[1], 99.7)
        norm = LogNorm(max(np.percentile(pair[1], 2), high / 2000), high, clip=True)
        for panel, values, origin in zip(
            panels, pair, ("simulated", "Planck" if freq in (100, 545) else "PySM"), strict=True
        ):
            image = panel.imshow(
                np.where(inside, np.maximum(values, norm.vmin)[pixels], np.nan), norm=norm, cmap="magma"
            )
            panel.set_title(f"{name}, {stokes} at {freq} GHz: {origin}", fontsize=9)
            panel.set_axis_off()
        figure.colorbar(image, ax=panels, label="µK_RJ", shrink=0.85, aspect=10).minorticks_off()
    return figure


def other_methods(data):
    for method, external in itertools.product((cubesep.SEVEM, cubesep.SMICA), ((), ("545", "857"))):
        sky = real_sky(data, external)
        score = real_sky_score(method().fit(sky).apply(sky)["maps"].values[0, 0], data)
        print(f"Real-sky score of {method.method} with {external}: {score:.2f} µK")
    sky = real_sky(data, ("408", "545", "857"))
    solution = cubesep.Commander().fit(sky)
    print(f"Real-sky score of commander: {real_sky_score(solution.apply(sky)['maps'].values[0, 0], data):.2f} µK")
    cubesep.plot_level(solution.product("level_t1", sky)).savefig(FIGURES / "commander.png", dpi=75)
    sky = cubesep.Simulation(nside=256, beam_scale=2, splits=[]).sky("planck2015")
    cubesep.plot_weights(cubesep.SMICA(fwhm_arcmin=30).fit(sky)).savefig(FIGURES / "smica_weights.png", dpi=90)


def main(data):
    other_methods(data)
    real = real_maps(data)
    component_spectra(real).savefig(FIGURES / "component_spectra.png", dpi=90)
    component_maps(real).savefig(FIGURES / "component_maps.png", dpi=80)

    with tempfile.TemporaryDirectory() as store:
        cubesep.run(wmap_recipe(data), store=store)
        cmb = cubesep.open_catalog(store)["cmb_nilc"].read().compute()
    print(f"Real-sky score: {real_sky_score(cmb['maps'].values[0, 0], data):.2f} µK")
    cubesep.plot_maps(cmb).savefig(FIGURES / "wmap_cmb.png", dpi=130)

    sky = cubesep.Simulation(nside=256, beam_scale=2, splits=[]).sky("planck2015")
    cubesep.plot_weights(cubesep.NILC(fwhm_arcmin=30).fit(sky)).savefig(FIGURES / "weights.png", dpi=90)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
