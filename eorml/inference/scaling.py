"""Bringing summaries that span decades, or change sign, to a scale that networks can learn."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Scaling:
    """asinh(x / softness), standardised: linear near zero, logarithmic far from it."""

    softness: Tensor
    centre: Tensor
    width: Tensor

    @classmethod
    def fit(cls, x: Tensor) -> Scaling:
        """From (simulations, entries) training summaries."""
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

    def __call__(self, x: Tensor) -> Tensor:
        return (((x.double().cpu() / self.softness).asinh() - self.centre) / self.width).float()
