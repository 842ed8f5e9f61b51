"""The sizes of ionised regions, whether the neutral gas round them emits or absorbs."""

from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from eorml.geometry import Geometry
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import NonNegative
from eorml.protocols import Bins
from eorml.summaries.base import BinEdges, Statistic, grid_of, ratio
from eorml.summaries.blocks import smoothed

# Hot, neutral gas at z = 9 emits 27 mK. Half of it ionised has an rms of half that, and density
# fluctuations add a little, so no emitting sky varies by more than this.
EMISSION_RMS_MK = 16.0
PIXEL_MPC = 6.0  # The rms is measured in pixels this wide, as most noise is on smaller scales.
WINDOW = 17  # Slices of a lightcone over which the rms is measured.


class BubbleSizes(Statistic):
    """dP/d ln R of the distance R from a point in an ionised region to its edge.

    This is the mean-free-path measure of Mesinger & Furlanetto 2007, from every point rather than
    a random few, with rays along the grid's axes (across the sky only, in a lightcone). Rays
    that never leave count in the total but in no bin. Bins: `radius_mpc`, the geometric centre.

    In a clean sky, gas is ionised where |T| ≤ `threshold_mk`, so absorbing gas counts as neutral.
    An interferometer loses the mean, which leaves ionised gas below zero if the neutral gas emits
    and above zero if it absorbs. There the ionised side is T ≤ `threshold_mk`, or
    −T ≤ `threshold_mk` at redshifts where the sky varies more than any emitting sky can. A weaker
    signal does not show its sign, and is taken as emission unless `ionised` says otherwise.
    """

    kind: ClassVar[str] = "bubble-sizes"
    version: ClassVar[int] = 2
    edges_mpc: BinEdges
    """Bins of the distance to the edge."""
    threshold_mk: float = 0.0
    """The brightness that divides ionised gas from neutral."""
    smoothing_mpc: NonNegative = 0.0
    """The standard deviation of a 3D Gaussian that is applied first."""
    ionised: Literal["auto", "dark", "bright"] = "auto"
    """Or "dark" to take T ≤ threshold as ionised in every cube, or "bright" for −T ≤ threshold."""

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        edges, axes = np.array(self.edges_mpc), (1, 2) if geometry.is_light_cone else (1, 2, 3)
        side = min(geometry.shape[axis - 1] for axis in axes) * geometry.cell_mpc
        if edges[0] <= 0 or edges[-1] > side:
            raise InputError(f"edges_mpc must lie above 0 and within the box, {side:g} Mpc")
        inside = self._ionised(geometry, fields[0])
        # A ray outlasts n cells if the next n voxels are inside; between whole n, that is linear.
        whole, part = np.divmod(edges / geometry.cell_mpc, 1)
        steps = sorted({0, *whole.astype(int).tolist(), *(whole + 1).astype(int).tolist()})
        outlasting = torch.stack([_runs(inside, axis, steps) for axis in axes]).sum(0).double()
        at = torch.tensor([steps.index(step) for step in whole], device=inside.device)
        beyond = outlasting[:, at].lerp(outlasting[:, at + 1], outlasting.new_tensor(part))
        density = -beyond.diff() / outlasting.new_tensor(np.diff(np.log(edges)))
        bins = grid_of(radius_mpc=np.sqrt(edges[1:] * edges[:-1]))
        return ratio(density, outlasting[:, :1]), bins

    def _ionised(self, geometry: Geometry, brightness: Tensor) -> Tensor:
        field = smoothed(brightness, geometry, self.smoothing_mpc)
        if self.ionised != "auto":
            return (field if self.ionised == "dark" else -field) <= self.threshold_mk
        if geometry.filters or self.threshold_mk < 0:
            return field * _signs(brightness, geometry) <= self.threshold_mk
        size = brightness.abs()
        # Only a sky without noise has voxels that are exactly zero.
        clean = _each(size.flatten(1).amin(1) == 0)
        mean, scale = (_each(one.flatten(1).mean(1)) for one in (brightness, size))
        # A cube without a mean has been observed, even if its filters were not declared.
        observed = ~clean & (mean.abs() < 1e-4 * scale)
        if not self.smoothing_mpc:
            level = size
        elif self.threshold_mk:
            # Smoothing |T| keeps emission from cancelling the absorption beside it.
            level = smoothed(size, geometry, self.smoothing_mpc).where(clean, field.abs())
        else:
            # Smoothing leaves no zero, so a voxel is ionised if most of its surroundings are.
            level = smoothed(size.sign(), geometry, self.smoothing_mpc) - 0.5
        if observed.any():
            level = (field * _signs(brightness, geometry)).where(observed, level)
        return level <= self.threshold_mk


def _each(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _signs(brightness: Tensor, geometry: Geometry) -> Tensor:
    """(batch, 1, 1, slices): −1 where the neutral gas of an observed sky must absorb, and else 1.

    Emission saturates and absorption does not, so a strong signal is absorption. Its variance is
    taken between neighbouring slices, whose noise is independent, less four standard errors.
    """
    slices = geometry.shape[2]
    width = min(max(1, round(PIXEL_MPC / geometry.cell_mpc)), *geometry.shape[:2])
    pixels = brightness.unfold(1, width, width).sum(4).unfold(2, width, width).sum(4) / width**2
    pixels = pixels - pixels.mean((1, 2), keepdim=True)
    products = (pixels * pixels.roll(1, 3)).mean((1, 2))
    count = min(WINDOW, slices) if geometry.is_light_cone else slices
    windows = products.unfold(1, count, 1)
    least = windows.mean(2) - 4 * windows.std(2, correction=0) / count**0.5
    nearest = (torch.arange(slices) - count // 2).clamp(0, slices - count)
    most = EMISSION_RMS_MK**2 * (1 + brightness.new_tensor(geometry.redshifts)) / 10
    return (1 - 2 * (least[:, nearest] > most).to(brightness.dtype))[:, None, None]


def _runs(inside: Tensor, axis: int, steps: list[int]) -> Tensor:
    """(batch, steps): how many voxels of the region are followed by at least so many more."""
    counts, run, length = [], inside.contiguous().view(torch.uint8), 1
    for step in steps:
        while length <= step:
            stride = min(length, step + 1 - length)
            run, length = run & run.roll(stride, axis), length + stride
        # Up to 255 planes can be added up in bytes, which is several times faster.
        planes = [part.sum(1, dtype=torch.uint8) for part in run.split(255, 1)]
        counts.append(torch.stack(planes, 1).flatten(1).sum(1))
    return torch.stack(counts, -1)
