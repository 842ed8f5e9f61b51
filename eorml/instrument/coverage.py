"""How many baselines lie in each uv cell of a cube, on average over an observation.

Tracks are gridded once, in metres, with each baseline spread over an aperture's width. The cells
of any box at any frequency are then rectangles on that one grid. So a cell coarser than an
aperture adds up the baselines inside it, and finer cells share each baseline.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from eorml import fourier
from eorml.instrument.layouts import Array
from eorml.plumbing.errors import InputError

MINUTES_PER_SAMPLE = 2
MOST_PIXELS = 8192  # Along a side of the grid of tracks.


@dataclass(frozen=True)
class Tracks:
    """One night's observation, centred on the field's transit."""

    array: Array
    declination_deg: float
    hours: float
    shortest_m: float
    longest_m: float

    def hour_angles(self) -> np.ndarray:
        samples = math.ceil(self.hours * 60 / MINUTES_PER_SAMPLE)
        return ((np.arange(samples) + 0.5) / samples - 0.5) * self.hours * np.pi / 12

    def projections(self) -> np.ndarray:
        """(samples, 3, 3) matrices from east, north, up to u, v, w."""
        lat, dec = np.radians([self.array.latitude_deg, self.declination_deg])
        hour = self.hour_angles()
        # In equatorial axes: towards the meridian, east, and the pole.
        source = np.stack(
            [
                np.cos(dec) * np.cos(hour),
                -np.cos(dec) * np.sin(hour),
                np.full_like(hour, np.sin(dec)),
            ],
            -1,
        )
        u = np.stack([np.sin(hour), np.cos(hour), np.zeros_like(hour)], -1)
        equatorial = np.array(
            [[0, -np.sin(lat), np.cos(lat)], [1, 0, 0], [0, np.cos(lat), np.sin(lat)]]
        )
        return np.stack([u, np.cross(source, u), source], 1) @ equatorial

    def lowest_elevation_deg(self) -> float:
        return float(np.degrees(np.arcsin(self.projections()[:, 2, 2].min().clip(-1, 1))))

    def baselines_per_cell(
        self, shape: tuple[int, int], cell_m: np.ndarray
    ) -> tuple[Tensor, float]:
        """(channels, x, y) in FFT order, counting ±u, for uv cells of (channels, 2) metres.

        Also the highest density of baselines anywhere, per square metre.
        """
        pixel_m = self.array.aperture_m / 2
        extent_m = np.linalg.norm(np.ptp(self.array.east_north_up_m, axis=0))
        needed = min((cell_m * (np.array(shape) + 1) / 2).max(), extent_m, self.longest_m) / pixel_m
        # A power of two, so that nearby redshifts and boxes share a grid.
        reach = 2 ** math.ceil(math.log2(needed + 3))
        if 2 * reach > MOST_PIXELS:
            raise InputError(
                f"these cells resolve baselines of {needed * pixel_m:.0f} m, too many apertures to "
                f"grid; set max_baseline_m below {(MOST_PIXELS // 2 - 3) * pixel_m:.0f}"
            )
        summed = _summed_area(self, reach)
        peak = float(summed.diff(dim=0).diff(dim=1).max()) / pixel_m**2
        counts = torch.empty(len(cell_m), *shape, dtype=torch.float64)
        for channel, sides in zip(counts, cell_m / pixel_m, strict=True):
            table = summed
            for size, side in zip(shape, sides, strict=True):
                edges = (torch.arange(size + 1).double() - size // 2 - 0.5) * side + reach + 0.5
                index = edges.clamp_(0, 2 * reach + 1).floor().clamp_(max=2 * reach).long()
                table = table[index].lerp(table[index + 1], (edges - index)[:, None]).diff(dim=0).T
            channel.copy_(torch.fft.ifftshift(table))
        # An even grid's Nyquist cells stand for both signs of u.
        return (counts + fourier.mirrored(counts, (1, 2))).clamp_(min=0) / 2, peak


@lru_cache(maxsize=4)
def _summed_area(tracks: Tracks, reach: int) -> Tensor:
    """The running sum, along both axes, of baselines on pixels −reach to +reach."""
    pixel_m, size = tracks.array.aperture_m / 2, 2 * reach + 1
    positions = torch.from_numpy(tracks.array.east_north_up_m / pixel_m)
    first, second = torch.triu_indices(len(positions), len(positions), 1)
    baselines = positions[first] - positions[second]
    # Projection shortens a baseline on the ground by the sine of the elevation at most.
    shortening = math.sin(math.radians(tracks.lowest_elevation_deg()))
    baselines = baselines[baselines.norm(dim=1) * shortening < 1.5 * reach].T.float().contiguous()
    projections = torch.from_numpy(tracks.projections()[:, :2]).float()
    # One pixel beyond each edge collects the samples that miss the grid.
    counts = torch.zeros((size + 2) ** 2, dtype=torch.float64)
    for projection in projections:
        u, v = uv = projection @ baselines
        length = (u * u + v * v).sqrt_().mul_(pixel_m)
        used = (length >= tracks.shortest_m) & (length <= tracks.longest_m)
        u, v = uv.round_().clamp_(-reach - 1, reach + 1).add_(reach + 1).long()
        counts.scatter_add_(0, u.mul_(size + 2).add_(v), used.double())
    grid = counts.view(size + 2, size + 2)[1:-1, 1:-1] / len(projections)
    grid = torch.nn.functional.pad(grid + grid.flip(0, 1), (1, 0, 1, 0))
    for axis in (0, 1):
        grid = (grid / 2 + (grid.roll(1, axis) + grid.roll(-1, axis)) / 4).cumsum(axis)
    return grid
