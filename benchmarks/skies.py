"""Skies that cubesep and BROOM can both take: nine Planck channels, Gaussian beams, no pixel window."""

import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

import cubesep
from cubesep.sphere.healpix import pixel_angles, synthesize
from cubesep.sphere.resample import resample
from cubesep.sphere.windows import gaussian_beam, pixel_window
from tests.helpers import draw_cmb


@dataclass
class Case:
    channels: list
    maps: dict
    nside: int
    lmax: int
    fwhm_arcmin: float
    seed: int

    @classmethod
    def simulated(cls, nside, fwhm_arcmin, **options):
        # BROOM would download its pixel windows.
        simulation = cubesep.Simulation(nside=nside, splits=[], **options)
        planck = [channel.changed(pixel_window=False) for channel in cubesep.preset("planck2015").values()]
        maps = {name: cube["maps"].values[0] for name, cube in simulation.sky(planck).compute().children.items()}
        return cls(simulation.observing(planck), maps, nside, 2 * nside, fwhm_arcmin, simulation.seed)

    def sky(self):
        return cubesep.sky_from_arrays(self.maps, self.channels)

    def nilc(self, **options):
        return cubesep.NILC(fwhm_arcmin=self.fwhm_arcmin, lmax=self.lmax, **options)

    def without_pixel_window(self, cmb):
        """Our maps as BROOM gives its own, so that the pixel window does not smooth our residual alone."""
        return resample(
            cmb["maps"].values[0], 1 / pixel_window(self.nside, self.lmax)[: cmb.sizes["stokes"]], self.nside
        )

    def residual(self, maps, rows):
        """The rms error at |b| > 20°."""
        true = synthesize(draw_cmb(self.seed, "sky", gaussian_beam(self.fwhm_arcmin, self.lmax)), self.nside)[rows]
        kept = np.abs(np.cos(pixel_angles(self.nside)[0])) > np.sin(np.radians(20))
        return float(np.sqrt(np.mean((maps - true)[:, kept] ** 2)))

    def broom(self, field, ell_peaks, ilc_bias, adapt_nside=True, deproject=()):
        """BROOM's NILC maps for "T" or "QU", and the seconds that it took."""
        from broom import component_separation
        from broom.configurations import Configs

        channels = [channel for channel in self.channels if field == "T" or channel.polarized]
        maps = np.array([self.maps[channel.name][0 if field == "T" else slice(1, 3)] for channel in channels], float)
        windows = [{"needlet_windows": "cosine"}, {"ell_peaks": ell_peaks}]
        method = {"method": "ilc", "domain": "needlet", "ilc_bias": ilc_bias, "adapt_nside": adapt_nside}
        if deproject:
            method |= {"method": "cilc", "constraints": [{"components": list(deproject)}]}
        settings = {
            "nside": self.nside,
            "lmin": 2,
            "lmax": self.lmax,
            "fwhm_out": self.fwhm_arcmin,
            "data_type": "maps",
            "field_in": field,
            "field_out": field,
            "instrument": {"frequency": [c.freq_ghz for c in channels], "fwhm": [c.fwhm_arcmin for c in channels]},
            "compsep": [{**method, "needlet_config": windows}],
            "save_compsep_products": False,
            "return_compsep_products": True,
        }
        started = time.process_time()
        output = component_separation(Configs(config=settings), SimpleNamespace(total=maps))
        return np.atleast_2d(output.total[0]), time.process_time() - started
