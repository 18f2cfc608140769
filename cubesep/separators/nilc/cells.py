"""The coarse grid of equal steps in θ and φ on which local covariances and weights live."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numba
import numpy as np

from cubesep.sphere.gauss_grid import GaussGrid
from cubesep.sphere.healpix import nside_of, ring_base


def cell_centres(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Colatitudes and longitudes of a grid of `rows` by 2 `rows` cells."""
    angles = (np.arange(2 * rows) + 0.5) * np.pi / rows
    return angles[:rows], angles


def at_centres(values: np.ndarray, rows: int) -> np.ndarray:
    """A HEALPix map at the cells' centres."""
    angles = np.stack(np.meshgrid(*cell_centres(rows), indexing="ij"), axis=-1)
    return values[ring_base(nside_of(values.size)).ang2pix(angles)]


@dataclass(frozen=True)
class CellSums:
    """Integrals over each cell (theta, phi): of the products of channels, of the fit's weight, and of one."""

    products: np.ndarray
    covered: np.ndarray
    area: np.ndarray

    def local(self, sigma: float) -> np.ndarray:
        """Covariances around each cell. Sky that the fit leaves out counts as empty."""
        return smooth(self.products, sigma) / smooth(self.area, sigma)[..., None, None]

    def mean(self, cell_weight: np.ndarray) -> np.ndarray:
        return np.tensordot(cell_weight, self.products, 2) / (cell_weight * self.covered).sum()


def cell_sums(needlets: np.ndarray, grid: GaussGrid, rows: int, fit_weight: np.ndarray | None) -> CellSums:
    """Sum the products of needlet maps (channel, theta, phi) in float64, with optional weights on their grid."""
    ring_edges = np.searchsorted(grid.theta, np.arange(rows + 1) * np.pi / rows)
    column_edges = -(-np.arange(2 * rows + 1) * grid.nphi // (2 * rows))
    root_weight = np.ones((1, grid.nphi), np.float32) if fit_weight is None else np.sqrt(fit_weight)
    return CellSums(*_cell_sums(needlets, root_weight, np.sqrt(grid.cell_area), ring_edges, column_edges))


@numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _cell_sums(
    needlets: np.ndarray,
    root_weight: np.ndarray,
    root_area: np.ndarray,
    ring_edges: np.ndarray,
    column_edges: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    channels, rows, columns = len(needlets), len(ring_edges) - 1, len(column_edges) - 1
    products = np.zeros((rows, columns, channels, channels))
    covered, area = np.zeros((rows, columns)), np.zeros((rows, columns))
    # One cell's values, side by side, so that each product is one long vector loop.
    values = np.empty((channels, np.diff(ring_edges).max() * np.diff(column_edges).max()))
    for row in range(rows):
        for column in range(columns):
            start, stop = column_edges[column], column_edges[column + 1]
            width, count = stop - start, 0
            for ring in range(ring_edges[row], ring_edges[row + 1]):
                weight, scale = root_weight[ring % len(root_weight), start:stop], root_area[ring]
                for channel in range(channels):
                    source, target = needlets[channel, ring, start:stop], values[channel, count:]
                    for point in range(width):
                        target[point] = source[point] * (weight[point] * scale)
                seen = 0.0
                for point in range(width):
                    seen += weight[point] ** 2
                covered[row, column] += seen * scale**2
                area[row, column] += width * scale**2
                count += width
            for first in range(channels):
                for second in range(first + 1):
                    total = 0.0
                    for point in range(count):
                        total += values[first, point] * values[second, point]
                    products[row, column, first, second] = products[row, column, second, first] = total
    return products, covered, area


def smooth(values: np.ndarray, sigma: float) -> np.ndarray:
    """Sum values (theta, phi, ...) under a Gaussian kernel of `sigma` radians around each cell.

    The kernel is positive everywhere. One cut off in ℓ would ring, and near the plane make covariances indefinite.
    """
    rows = len(values)
    spectrum = np.fft.rfft(values.reshape(rows, 2 * rows, -1).swapaxes(0, 1), axis=0)
    smoothed = (_kernel(rows, sigma) @ np.ascontiguousarray(spectrum).view(np.float64)).view(np.complex128)
    return np.fft.irfft(smoothed, axis=0).swapaxes(0, 1).reshape(values.shape)


@lru_cache(maxsize=16)
def _kernel(rows: int, sigma: float) -> np.ndarray:
    """exp[(cos γ − 1)/σ²] between two rows of cells, for each Fourier mode in φ."""
    theta, phi = cell_centres(rows)
    cosine = np.outer(np.cos(theta), np.cos(theta)) + np.multiply.outer(
        np.cos(phi - phi[0]), np.outer(np.sin(theta), np.sin(theta))
    )
    return np.ascontiguousarray(np.fft.rfft(np.exp((cosine - 1) / sigma**2), axis=0).real)


def add_weighted(total: np.ndarray, needlet: np.ndarray, weights: np.ndarray, grid: GaussGrid) -> None:
    """Add one channel's needlet map times its weights, which are interpolated bilinearly between cell centres.

    That makes each point's weights an average of its neighbours', so they still sum to one.
    """
    rows = len(weights)
    row_position = np.clip(grid.theta * rows / np.pi - 0.5, 0, rows - 1)
    column_position = np.arange(grid.nphi) * (2 * rows / grid.nphi) + 0.5
    edges = np.searchsorted(column_position, np.arange(2 * rows + 2))
    wrapped = np.concatenate([weights[:, -1:], weights, weights[:, :1]], axis=1, dtype=np.float32)
    _add_weighted(total, needlet, wrapped, row_position, (column_position % 1).astype(np.float32), edges)


@numba.njit(nogil=True, cache=True, fastmath={"contract"})
def _add_weighted(
    total: np.ndarray,
    needlet: np.ndarray,
    nodes: np.ndarray,
    row_position: np.ndarray,
    step: np.ndarray,
    edges: np.ndarray,
) -> None:
    weight = np.empty_like(step)
    for ring in range(len(total)):
        row = min(int(row_position[ring]), len(nodes) - 2)
        along = nodes[row] + np.float32(row_position[ring] - row) * (nodes[row + 1] - nodes[row])
        for node in range(len(edges) - 1):
            left, slope = along[node], along[node + 1] - along[node]
            steps, target = step[edges[node] : edges[node + 1]], weight[edges[node] : edges[node + 1]]
            for point in range(len(steps)):
                target[point] = left + slope * steps[point]
        source, target = needlet[ring], total[ring]
        for point in range(len(weight)):
            target[point] += weight[point] * source[point]
