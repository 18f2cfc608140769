"""The main job on a small simulated sky."""

from __future__ import annotations

import shlex
from typing import Any

import numpy as np

from cubesep.catalog import open_catalog
from cubesep.pipeline.run import run
from cubesep.sky.simulation import Simulation
from cubesep.sphere.healpix import pixel_angles
from cubesep.stats.one_point import OnePoint

_SIMULATION: dict[str, Any] = {"nside": 64, "realizations": 40, "seed": 1, "beam_scale": 8}
_RECIPE = {
    "name": "demo",
    "instrument": "planck2015",
    "simulate": _SIMULATION,
    "methods": ["nilc"],
    "output": {"fwhm_arcmin": 120},
    "analyses": ["one_point"],
}


def demo(store: str) -> str:
    """Run it, and say what it made, how close that is to the truth, and what to try next."""
    run(_RECIPE, store=store)
    catalog = open_catalog(store, run="demo")
    cmb = catalog["cmb_nilc"].read()
    truth = Simulation(**_SIMULATION).true_cmb(cmb)["maps"].values
    residual = cmb["maps"].sel(split="full").values - truth
    noise = catalog["halves_nilc"].read()["half_difference"].values[0]
    high_latitude = np.abs(np.cos(pixel_angles(cmb.attrs["nside"])[0])) > np.sin(np.radians(20))
    lines = ["", f"Made in {store}, beside the input cubes of 9 channels:", repr(catalog.search(method="nilc")), ""]
    lines.append("How close to the true CMB, as rms in µK at 120′ and |b| > 20°:")
    for name, rows in (("I", slice(0, 1)), ("Q, U", slice(1, 3))):
        true, error, noisy = (np.sqrt(np.mean(maps[rows, high_latitude] ** 2)) for maps in (truth, residual, noise))
        lines.append(f"  {name:4}  true CMB {true:5.2f}   residual {error:4.2f}   noise alone {noisy:4.2f}")
    ensembles = (catalog[f"mc_{kind}_nilc"].read() for kind in ("cmb", "noise"))
    statistics = {
        "in NILC's own mask, which keeps some of the plane": catalog["one_point_nilc"].read(),
        "at |b| > 20°": OnePoint(nsides=(cmb.attrs["nside"],)).run(cmb, *ensembles, mask=high_latitude),
    }
    for where, result in statistics.items():
        lines += ["", f"Lower-tail probabilities among {_SIMULATION['realizations']} realizations, {where}:"]
        for row in result["lower_tail"].isel(nside=0).load():
            values = "   ".join(f"{one['statistic'].item()} {one.item():4.0%}" for one in row)
            lines.append(f"  {row['mask_field'].item()}  {values}")
    quoted = shlex.quote(store)
    lines += [
        "",
        "Try next:",
        f"  cubesep catalog {quoted}",
        f"  cubesep export {quoted} cmb_nilc cmb.fits",
        "  cubesep init > recipe.yaml    # point it at your maps, then: cubesep run recipe.yaml",
        f"  In Python: cubesep.open_catalog({store!r})['cmb_nilc'].read()",
    ]
    return "\n".join(lines)
