"""Bringing summaries that span decades, or change sign, to a scale that networks can learn."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eorml.plumbing.errors import InputError

RARE = 0.01


@dataclass(frozen=True)
class Scaling:
    """asinh(x / softness), standardised: linear near zero, logarithmic far from it."""

    softness: Tensor
    centre: Tensor
    width: Tensor

    @classmethod
    def fit(cls, x: Tensor, map_shape: tuple[int, ...] | None = None) -> Scaling:
        """From (simulations, entries) training summaries, the first of which may be maps.

        All voxels of the maps share one linear scale, as convolutions need. A few wild values
        have no effect on the result.
        """
        if map_shape:
            return cls._with_maps(x, math.prod(map_shape))
        x = x.double().cpu()
        sizes = x.abs().where(x != 0, torch.nan).numpy()
        sizes[0, np.isnan(sizes).all(0)] = 1
        low, middle = torch.from_numpy(np.nanquantile(sizes, [0.1, 0.5], axis=0))
        # Squeezing both sides of zero would split one peak in two, so signed entries stay linear.
        signed = ((x > 0).double().mean(0) > RARE) & ((x < 0).double().mean(0) > RARE)
        softness = torch.where(signed, 3 * middle, low)
        squeezed = _squeezed(x, softness)
        squeezed = squeezed.where(_ordinary(squeezed), torch.nan)
        centre, count = squeezed.nanmean(0), squeezed.isfinite().sum(0)
        width = ((squeezed - centre).square().nansum(0) / (count - 1)).sqrt()
        # A constant entry taught the network nothing, so it must not act on it later.
        return cls(softness, centre, width.where((x != x[0]).any(0), torch.inf))

    @classmethod
    def _with_maps(cls, x: Tensor, voxels: int) -> Scaling:
        if voxels > x.shape[1]:
            raise InputError(f"maps of {voxels} voxels need more than the {x.shape[1]} entries")
        maps = x[:, :voxels]
        peaks = torch.maximum(maps.amax(1), -maps.amin(1)).double().cpu()
        parts = [cls.linear(maps[_ordinary(peaks)].reshape(-1, 1))]
        if voxels < x.shape[1]:
            parts.append(cls.fit(x[:, voxels:]))
        table = torch.cat([torch.stack([p.softness, p.centre, p.width]) for p in parts], 1)
        return cls(*torch.cat([table[:, :1].expand(-1, voxels), table[:, 1:]], 1))

    @classmethod
    def linear(cls, x: Tensor) -> Scaling:
        """Standardising alone, by a softness so large that asinh changes nothing."""
        spread, mean = (one.double().cpu() for one in torch.std_mean(x, 0))
        softness = 1e8 * (spread + mean.abs()).clamp(min=1e-100)
        return cls(softness, mean / softness, (spread / softness).where(spread > 0, torch.inf))

    @property
    def varies(self) -> Tensor:
        return self.width.isfinite()

    def __call__(self, x: Tensor) -> Tensor:
        return (self.offset(x) / self.width.to(x.device)).float()

    def offset(self, x: Tensor) -> Tensor:
        """Before standardising, so that it shows changes in constant entries too."""
        return _squeezed(x.double(), self.softness.to(x.device)) - self.centre.to(x.device)

    def log_jacobian(self, x: Tensor, used: Tensor) -> Tensor:
        """ln |d scaled / dx| for each row, over the entries that are used."""
        return -(x.double().cpu().hypot(self.softness) * self.width)[..., used].log().sum(-1)


def _squeezed(x: Tensor, softness: Tensor) -> Tensor:
    return (x / softness).clamp(-1e150, 1e150).asinh()


def _ordinary(values: Tensor) -> Tensor:
    """Whether each value is near the central 90% of its column: within 5σ, if that is Gaussian."""
    levels = np.quantile(values.numpy(), [0.05, 0.25, 0.75, 0.95], axis=0)
    low, first, third, high = torch.as_tensor(levels)
    # A column that mostly has one value has no spread by which to judge the rest.
    return ((values - (low + high) / 2).abs() <= 1.5 * (high - low)) | (first == third)
