"""The shapes of bright and dark regions, and the moments of the brightness.

Boxes are periodic. Along a light cone's line of sight nothing wraps round, except smoothing.
"""

from functools import lru_cache
from typing import Annotated, ClassVar, Literal

import torch
from torch import Tensor

from eorml.geometry import Geometry
from eorml.plumbing.record import NonNegative, Numbers, Sizes
from eorml.protocols import Bins
from eorml.summaries.base import Statistic, at_most, grid_of, ratio
from eorml.summaries.blocks import smoothed


def _centred(brightness: Tensor) -> Tensor:
    """(batch, voxels) fluctuations."""
    # Measuring from one voxel first makes a uniform cube's fluctuations exactly zero.
    flat = (brightness - brightness[:, :1, :1, :1]).flatten(1)
    return flat.sub_(flat.mean(1, keepdim=True))


class MinkowskiFunctionals(Statistic):
    """V₀ to V₃, per unit volume, of the regions brighter than each threshold.

    They are the volume fraction, area / 6, integrated mean curvature / 3π and Euler characteristic,
    in Mpc⁰ to Mpc⁻³, by Crofton's formula (Schmalzing & Buchert 1997). Voxels that touch at a
    corner are connected. Bins: `functional` (0 to 3) and `threshold`, which varies fastest.
    """

    kind: ClassVar[str] = "minkowski"
    thresholds: Annotated[Numbers, at_most(255)] = (-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2)
    """In `unit`."""
    unit: Literal["sigma", "mk"] = "sigma"
    """Either "sigma", standard deviations from the section's mean, or "mk"."""
    smoothing_mpc: NonNegative = 0.0
    """The standard deviation of a 3D Gaussian that is applied first."""

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        brightness = smoothed(fields[0], geometry, self.smoothing_mpc)
        if self.unit == "sigma":
            flat = _centred(brightness)
            deviation = flat.square().mean(1, keepdim=True).sqrt()
            brightness = ratio(flat, deviation).view(brightness.shape)
        thresholds = sorted(self.thresholds)
        values = _functionals(brightness, thresholds, geometry)
        return values.flatten(1), grid_of(functional=range(4), threshold=thresholds)


def _functionals(field: Tensor, thresholds: list[float], geometry: Geometry) -> Tensor:
    # A face, edge or corner belongs to the region if any voxel that shares it does. So one
    # histogram of the highest level around each kind serves every threshold.
    level = torch.zeros_like(field, dtype=torch.uint8)
    for threshold in thresholds:
        level += (field > threshold).view(torch.uint8)
    elements = [(0, level)]
    for axis in (1, 2, 3):
        for shared, levels in list(elements):
            if axis == 3 and geometry.is_light_cone:
                elements.append((shared + 1, torch.maximum(levels[..., 1:], levels[..., :-1])))
            else:
                elements.append((shared + 1, torch.maximum(levels, levels.roll(1, axis))))
    batch, bins = len(field), len(thresholds) + 1
    # Each member of the batch counts into its own stretch of one histogram.
    index_type = torch.uint8 if batch * bins <= 256 else torch.int32
    offsets = (torch.arange(batch, device=field.device)[:, None] * bins).to(index_type)
    density = field.new_zeros(4, batch, len(thresholds), dtype=torch.float64)
    for shared, levels in elements:
        counts = (levels.flatten(1) + offsets).flatten().bincount(minlength=batch * bins)
        below = counts.view(batch, bins).cumsum(1)[:, :-1]
        density[shared] += 1 - below.double() / levels[0].numel()
    cubes, faces, edges, corners = density
    cell = geometry.cell_mpc
    return torch.stack(
        [
            cubes,
            2 * (faces - 3 * cubes) / (9 * cell),
            2 * (edges - 2 * faces + 3 * cubes) / (9 * cell**2),
            (corners - edges + faces - cubes) / cell**3,
        ],
        1,
    )


class Moments(Statistic):
    """The variance in mK², skewness and excess kurtosis, after each Gaussian smoothing.

    Bins: `smoothing_mpc`, and `order` (2, 3, 4), which varies fastest.
    """

    kind: ClassVar[str] = "moments"
    smoothing_mpc: Annotated[Sizes, at_most(100)] = (0.0,)
    """Standard deviations of 3D Gaussians, each of which gives its own moments."""

    def _copies(self) -> int:
        return 2

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        sums = []
        for sigma in self.smoothing_mpc:
            flat = _centred(smoothed(fields[0], geometry, sigma))
            square = flat.square()
            sums += [square.sum(1), flat.mul_(square).sum(1), square.square_().sum(1)]
        means = torch.stack(sums, 1).double().view(len(flat), -1, 3) / geometry.voxels
        variance, third, fourth = means.unbind(2)
        squared = variance.square()
        skewness = ratio(third, variance * variance.sqrt())
        values = torch.stack([variance, skewness, ratio(fourth - 3 * squared, squared)], 2)
        return values.flatten(1), _moment_bins(self.smoothing_mpc)


@lru_cache(maxsize=16)
def _moment_bins(smoothing_mpc: tuple[float, ...]) -> Bins:
    return grid_of(smoothing_mpc=smoothing_mpc, order=(2, 3, 4))
