"""The shapes of bright and dark regions, and the moments of the brightness.

Boxes are periodic. Along a light cone's line of sight nothing wraps round, except smoothing.
"""

from functools import lru_cache
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from eorml import fourier
from eorml.geometry import Geometry
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Edges, NonNegative, Numbers, Sizes
from eorml.protocols import Bins
from eorml.summaries.base import Statistic, grid_of, ratio


def smoothed(brightness: Tensor, geometry: Geometry, sigma_mpc: float) -> Tensor:
    """Convolved with a 3D Gaussian of this standard deviation."""
    if not sigma_mpc:
        return brightness
    modes = torch.fft.rfftn(brightness, dim=fourier.SPACE)
    kernel = _gaussian(geometry, sigma_mpc, brightness.device, brightness.dtype)
    return torch.fft.irfftn(modes * kernel, geometry.shape, dim=fourier.SPACE)


@lru_cache(maxsize=32)
def _gaussian(geometry: Geometry, sigma: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    exponent = -0.5 * (fourier.magnitude(geometry) * sigma) ** 2
    return exponent.exp().where(exponent > -30, 0).to(device, dtype)


def _centred(brightness: Tensor) -> tuple[Tensor, Tensor]:
    """(batch, voxels) fluctuations and their (batch,) variance."""
    flat = brightness.flatten(1)
    # Measuring from one voxel first makes a uniform cube's fluctuations exactly zero.
    flat = flat - flat[:, :1]
    flat -= flat.mean(1, keepdim=True)
    return flat, flat.square().mean(1)


class MinkowskiFunctionals(Statistic):
    """V₀ to V₃, per unit volume, of the regions brighter than each threshold.

    They are the volume fraction, area / 6, integrated mean curvature / 3π and Euler characteristic,
    in Mpc⁰ to Mpc⁻³, by Crofton's formula (Schmalzing & Buchert 1997). Voxels that touch at a
    corner are connected. Bins: `functional` (0 to 3) and `threshold`, which varies fastest.
    """

    kind: ClassVar[str] = "minkowski"
    thresholds: Annotated[Numbers, Field(max_length=255)] = (-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2)
    """In `unit`."""
    unit: Literal["sigma", "mk"] = "sigma"
    """Either "sigma", standard deviations from the section's mean, or "mk"."""
    smoothing_mpc: NonNegative = 0.0
    """The standard deviation of a 3D Gaussian that is applied first."""

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        brightness = smoothed(fields[0], geometry, self.smoothing_mpc)
        if self.unit == "sigma":
            flat, variance = _centred(brightness)
            brightness = ratio(flat, variance.sqrt()[:, None]).view(brightness.shape)
        thresholds = sorted(self.thresholds)
        values = [_functionals(one, thresholds, geometry) for one in brightness]
        return torch.stack(values).flatten(1), grid_of(functional=range(4), threshold=thresholds)


def _functionals(field: Tensor, thresholds: list[float], geometry: Geometry) -> Tensor:
    # A face, edge or corner belongs to the region if any voxel that shares it does. So one
    # histogram of the highest level around each kind serves every threshold.
    level = torch.zeros_like(field, dtype=torch.uint8)
    for threshold in thresholds:
        level += (field > threshold).view(torch.uint8)
    elements = [(0, level)]
    for axis in range(3):
        for shared, levels in list(elements):
            if axis == 2 and geometry.is_light_cone:
                elements.append((shared + 1, torch.maximum(levels[..., 1:], levels[..., :-1])))
            else:
                elements.append((shared + 1, torch.maximum(levels, levels.roll(1, axis))))
    density = field.new_zeros(4, len(thresholds), dtype=torch.float64)
    for shared, levels in elements:
        below = levels.flatten().bincount(minlength=len(thresholds) + 1).cumsum(0)[:-1]
        density[shared] += 1 - below.double() / levels.numel()
    cubes, faces, edges, corners = density
    cell = geometry.cell_mpc
    return torch.stack(
        [
            cubes,
            2 * (faces - 3 * cubes) / (9 * cell),
            2 * (edges - 2 * faces + 3 * cubes) / (9 * cell**2),
            (corners - edges + faces - cubes) / cell**3,
        ]
    )


class BubbleSizes(Statistic):
    """dP/d ln R of the distance R from a point in a dark region to its edge.

    This is the mean-free-path measure of Mesinger & Furlanetto 2007, from every point rather than
    a random few, with rays along the grid's axes (across the sky only, in a light cone). Rays
    that never leave count in the total but in no bin. Bins: `radius_mpc`, the geometric centre.
    """

    kind: ClassVar[str] = "bubble-sizes"
    edges_mpc: Edges
    """Bins of the distance to the edge."""
    threshold_mk: float = 0.0
    """Dark is at or below this: ionised in a clean sky, below the mean in an observed one."""
    smoothing_mpc: NonNegative = 0.0
    """The standard deviation of a 3D Gaussian that is applied first."""

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        edges, axes = np.array(self.edges_mpc), (1, 2) if geometry.is_light_cone else (1, 2, 3)
        side = min(geometry.shape[axis - 1] for axis in axes) * geometry.cell_mpc
        if edges[0] <= 0 or edges[-1] > side:
            raise InputError(f"edges_mpc must lie above 0 and within the box, {side:g} Mpc")
        dark = smoothed(fields[0], geometry, self.smoothing_mpc) <= self.threshold_mk
        # A ray outlasts n cells if the next n voxels are dark; between whole n, that is linear.
        whole, part = np.divmod(edges / geometry.cell_mpc, 1)
        steps = sorted({0, *whole.astype(int).tolist(), *(whole + 1).astype(int).tolist()})
        outlasting = torch.stack([_runs(dark, axis, steps) for axis in axes]).sum(0).double()
        at = torch.tensor([steps.index(step) for step in whole], device=dark.device)
        beyond = outlasting[:, at].lerp(outlasting[:, at + 1], outlasting.new_tensor(part))
        density = -beyond.diff() / outlasting.new_tensor(np.diff(np.log(edges)))
        return ratio(density, outlasting[:, :1]), grid_of(
            radius_mpc=np.sqrt(edges[1:] * edges[:-1])
        )


def _runs(dark: Tensor, axis: int, steps: list[int]) -> Tensor:
    """(batch, steps): how many dark voxels are followed by at least so many more."""
    counts, run, length = [], dark.view(torch.uint8), 1
    for step in steps:
        while length <= step:
            stride = min(length, step + 1 - length)
            run, length = run & run.roll(stride, axis), length + stride
        counts.append(torch.stack([one.count_nonzero() for one in run]))
    return torch.stack(counts, -1)


class Moments(Statistic):
    """The variance in mK², skewness and excess kurtosis, after each Gaussian smoothing.

    Bins: `smoothing_mpc`, and `order` (2, 3, 4), which varies fastest.
    """

    kind: ClassVar[str] = "moments"
    smoothing_mpc: Sizes = (0.0,)
    """Standard deviations of 3D Gaussians, each of which gives its own moments."""

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        values = []
        for sigma in self.smoothing_mpc:
            flat, variance = _centred(smoothed(fields[0], geometry, sigma))
            square, variance = flat.square(), variance.double()
            third, fourth = (flat.mul_(square).mean(1), square.square_().mean(1))
            values += [
                variance,
                ratio(third, variance**1.5),
                ratio(fourth - 3 * variance**2, variance**2),
            ]
        return torch.stack(values, -1), grid_of(smoothing_mpc=self.smoothing_mpc, order=(2, 3, 4))
