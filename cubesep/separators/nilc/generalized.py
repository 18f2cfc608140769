"""GNILC: each channel's foregrounds, from the subspace in which the sky locally exceeds the CMB and the noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import xarray as xr

from cubesep.cube.lazy import shared_value, task, whole_block
from cubesep.cube.schema import as_tree, labels
from cubesep.errors import InputError, unknown_name
from cubesep.options import Listed
from cubesep.separators.base import check_known, with_mask
from cubesep.separators.coverage import Coverage
from cubesep.separators.distinct import if_distinct
from cubesep.separators.laws import laws_of
from cubesep.separators.least_variance import least_variance
from cubesep.separators.nilc.bands import domain_sigma
from cubesep.separators.nilc.cells import at_centres, smooth
from cubesep.separators.nilc.needlets import Needlets, by_field_and_band
from cubesep.separators.nilc.outputs import SharedOutput
from cubesep.separators.nilc.solution import Layout, NILCSolution, layout_of
from cubesep.separators.nilc.weights import band_sums
from cubesep.separators.noise import ChannelNoise, channel_noise, variance_through
from cubesep.separators.resolution import FAINTEST_BEAM, Resolution
from cubesep.separators.solution import Cubes, Role, Solution, channel_harmonics, full_maps
from cubesep.sphere.needlets import band_limit
from cubesep.sphere.windows import cut_or_padded, gaussian_beam
from cubesep.theory.spectra import Cosmology

_LEAKED_SHARE = 0.1


class GNILCSolution(NILCSolution):
    """`weights` (field, band, output, channel, theta, phi), and the foregrounds' `dimension` in each cell."""

    def outputs(self) -> dict[str, Solution]:
        names = self["output"].values
        datasets = [self.at(name).dataset for name in names]
        return {name: SharedOutput(self, datasets, index) for index, name in enumerate(names)}

    def at(self, name: str) -> NILCSolution:
        """The operator that gives one channel's foregrounds, and does no work for the others."""
        if name not in self["output"].values:
            raise unknown_name("output channel", name, self["output"].values)
        one, own = self.dataset.sel(output=name, drop=True), self["used"].sel(channel=name, drop=True)
        one = one.assign(used=one["used"] & own, transfer=one["output_transfer"])
        one = one if own[1:].any() else one.isel(field=[0], mask_field=[0])
        described = {"channel": name, "freq_ghz": float(self["freq_ghz"].sel(channel=name))}
        return NILCSolution(one.assign_attrs(described, fwhm_arcmin=float(one["output_fwhm_arcmin"])))

    def apply(self, maps: xr.DataTree, *, role: Role | None = None) -> xr.DataTree:  # type: ignore[override]
        """A cube for each output channel."""
        return as_tree(one.apply(maps, role=role) for one in self.outputs().values())


class GNILC(Needlets):
    """The generalized needlet ILC of Remazeilles, Delabrouille and Cardoso (2011). See docs/gnilc.md.

    >>> from cubesep import Simulation
    >>> sky = Simulation(nside=16, beam_scale=15).sky("planck2015")
    >>> list(GNILC(outputs=["030", "353"]).fit(sky).apply(sky))
    ['030', '353']
    """

    method: ClassVar[str] = "gnilc"
    version: ClassVar[int] = 1
    solution_type: ClassVar[type[Solution]] = GNILCSolution

    outputs: Annotated[tuple[str, ...], Listed] | None = None
    cosmology: Cosmology = Cosmology()

    @property
    def kept_law(self) -> None:
        return None

    @property
    def pooled(self) -> bool:
        return True  # its bands and domains: a subspace needs fewer modes than an ILC

    def build(self, cubes: Cubes, resolution: Resolution, fields: int, coverage: Coverage) -> Solution:
        check_known(self.outputs or (), cubes)
        dataset = self.layout(cubes, resolution, fields).assign_attrs(target="foreground")
        names, laws = dataset["channel"].values.tolist(), laws_of(dataset)
        if unused := set(self.outputs or ()) - set(names):
            raise InputError(f"the beam of channel {min(unused)} reaches the end of no band: add lower ell_peaks")
        cubes, outputs = {name: cubes[name] for name in names}, [n for n in names if n in (self.outputs or names)]
        lazy, deconvolution = channel_harmonics(dataset["channel_lmax"], full_maps(cubes), cubes)
        alms = if_distinct(map(whole_block, lazy), cubes, fields)
        scale = np.maximum(gaussian_beam(resolution.fwhm_arcmin, resolution.lmax)[:fields], FAINTEST_BEAM**2)
        scale[0] *= np.sqrt(np.arange(resolution.lmax + 1) + 0.5)  # else a band's lowest multipoles would decide
        cmb = task(_with_leak, self.cosmology.spectra(resolution.lmax).lensed[:fields], coverage.share(fields > 1))
        sky = task(
            _Sky,
            shared_value(layout_of(dataset, deconvolution)),
            alms,
            channel_noise(dataset["channel_lmax"], alms, coverage),
            cmb,
        )

        def fit(field: int, band: int) -> Any:
            domain = (float(dataset["domain_modes"][band]), dataset.sizes["theta"], coverage.weight(field > 0, names))
            return task(_fit, sky, field, band, scale[field], laws[field][band], np.isin(names, outputs), *domain)

        fits = [[fit(field, band) for band in range(dataset.sizes["band"])] for field in range(fields)]
        cells = (dataset.sizes["theta"], dataset.sizes["phi"])
        weights = by_field_and_band(fits, "weights", (len(outputs), len(names), *cells), np.float32)
        dataset = dataset.assign_coords(output=labels(outputs)).assign(
            weights=(("field", "band", "output", "channel", "theta", "phi"), weights.rechunk({2: 1})),
            dimension=(("field", "band", "theta", "phi"), by_field_and_band(fits, "dimension", cells, np.int8)),
            scale=(("field", "ell"), scale),
            output_transfer=(("output", "field", "ell"), [_transfer(dataset, cubes[name]) for name in outputs]),
            output_fwhm_arcmin=(
                "output",
                [max(cubes[n].attrs["fwhm_arcmin"], resolution.fwhm_arcmin) for n in outputs],
            ),
        )
        return GNILCSolution(with_mask(dataset, None, coverage))


def _transfer(dataset: xr.Dataset, cube: xr.Dataset) -> np.ndarray:
    """The wider of a channel's and the output's beams, fading with the last band that the channel reaches."""
    own = cut_or_padded(cube["transfer"].values, dataset.attrs["lmax"])[[0, -1, -1]][: dataset.sizes["field"]]
    reached = dataset["used"].sel(channel=cube.attrs["channel"]).values @ dataset["window"].values ** 2
    return np.minimum(own, dataset["transfer"].values) * reached


def _with_leak(cmb: np.ndarray, sky_share: float) -> np.ndarray:
    """Near the edge of a footprint, B holds some of the CMB's E modes, which are no foreground."""
    return np.vstack([cmb[:2], cmb[2:] + _LEAKED_SHARE * (sky_share < 1) * cmb[1:2]])


class _Sky(NamedTuple):
    layout: Layout
    alms: Sequence[np.ndarray]
    noise: Sequence[ChannelNoise]
    cmb: np.ndarray


class _BandFit(NamedTuple):
    weights: np.ndarray
    dimension: np.ndarray


def _fit(
    sky: _Sky, field: int, band: int, scale: np.ndarray, laws: np.ndarray, outputs: np.ndarray, *domain: Any
) -> _BandFit:
    modes, rows, fit_weight = domain
    used, window, channels = (
        sky.layout.used[field, band],
        sky.layout.windows[band],
        sky.layout.channels(sky.alms, field, band),
    )
    sums, sigma = band_sums(channels, window, scale, rows, fit_weight)[0], domain_sigma(window, modes)
    through = (window * scale)[: band_limit(window) + 1]
    noise = [
        variance_through(one.spectrum[int(field > 0)], through * undone[: through.size])
        * at_centres(one.pattern[int(field > 0)], rows)
        for one, undone in zip(
            [sky.noise[c] for c in np.flatnonzero(used).tolist()], channels.deconvolution, strict=True
        )
    ]
    covered = smooth(sums.covered, sigma)
    covered = np.maximum(covered, 1e-6 * covered.max())[..., None]
    noise = np.maximum(
        smooth(np.stack(noise, axis=-1) * sums.covered[..., None], sigma) / covered, 1e-3 * np.min(noise, (1, 2))
    )
    nuisance = noise[..., None] * np.eye(used.sum()) + variance_through(sky.cmb[field], through)
    own, dimension = subspace_weights(smooth(sums.products, sigma) / covered[..., None], nuisance, laws[used])
    weights = np.zeros((used.size, used.size, rows, 2 * rows), np.float32)
    weights[np.ix_(used, used)] = own.transpose(2, 3, 0, 1)
    return _BandFit(weights[outputs], dimension.astype(np.int8))


def subspace_weights(covariance: np.ndarray, nuisance: np.ndarray, laws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights (..., output, channel) that keep the foregrounds' subspace and null the `laws`; and its dimension.

    In units of the nuisance, a direction with variance µ is kept if that lowers Akaike's criterion: µ − ln µ − 1 > 2.
    """
    root = np.linalg.cholesky(nuisance)
    whitening = np.linalg.inv(root)
    values, vectors = (part[..., ::-1] for part in np.linalg.eigh(whitening @ covariance @ whitening.mT))
    values = np.maximum(values, 1)
    dimension = np.minimum((values - np.log(values) - 1 > 2).sum(axis=-1), len(laws) - laws.shape[1])
    weights = np.zeros(covariance.shape)
    for size in np.unique(dimension[dimension > 0]).tolist():
        at = dimension == size
        basis = vectors[at].mT @ whitening[at]  # here the covariance is diagonal, and the subspace the first axes
        kept = np.broadcast_to(np.eye(len(laws), size), (*basis.shape[:-1], size))
        found = least_variance(
            values[at][..., None] * np.eye(len(laws)), np.concatenate([kept, basis @ laws], -1), size
        )
        weights[at] = root[at] @ vectors[at][..., :size] @ found.mT @ basis
    return weights, dimension
