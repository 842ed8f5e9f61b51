"""Bringing summaries that span decades, or change sign, to a scale that networks can learn."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eorml.plumbing.errors import InputError


@dataclass(frozen=True)
class Scaling:
    """asinh(x / softness), standardised: linear near zero, logarithmic far from it."""

    softness: Tensor
    centre: Tensor
    width: Tensor

    @classmethod
    def fit(cls, x: Tensor, map_shape: tuple[int, ...] | None = None) -> Scaling:
        """From (simulations, entries) training summaries, the first of which may be maps.

        All voxels of the maps share one linear scale, as convolutions need.
        """
        if map_shape:
            voxels = math.prod(map_shape)
            if voxels > x.shape[1]:
                raise InputError(f"map_shape {map_shape} needs more than the {x.shape[1]} entries")
            shared, rest = cls.linear(x[:, :voxels].reshape(-1, 1)), cls.fit(x[:, voxels:])
            pairs = zip(vars(shared).values(), vars(rest).values(), strict=True)
            return cls(*(torch.cat([one.expand(voxels), others]) for one, others in pairs))
        if not x.shape[1]:
            return cls(*torch.zeros(3, 0, dtype=torch.float64))
        x = x.double().cpu()
        sizes = x.abs().where(x != 0, torch.nan).numpy()
        sizes[0, np.isnan(sizes).all(0)] = 1
        low, middle = torch.from_numpy(np.nanquantile(sizes, [0.1, 0.5], axis=0))
        # Squeezing both sides of zero would split one peak in two, so signed entries stay linear.
        softness = torch.where((x > 0).any(0) & (x < 0).any(0), 3 * middle, low)
        squeezed = (x / softness).asinh()
        varies = (x != x[0]).any(0)
        # A constant entry taught the network nothing, so it must not act on it later.
        return cls(softness, squeezed.mean(0), squeezed.std(0).where(varies, torch.inf))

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
        return (self.offset(x) / self.width).float()

    def offset(self, x: Tensor) -> Tensor:
        """Before standardising, so that it shows changes in constant entries too."""
        return (x.double().cpu() / self.softness).clamp(-1e150, 1e150).asinh() - self.centre

    def log_jacobian(self, x: Tensor, used: Tensor) -> Tensor:
        """ln |d scaled / dx| for each row, over the entries that are used."""
        return -(x.double().cpu().hypot(self.softness) * self.width)[..., used].log().sum(-1)
