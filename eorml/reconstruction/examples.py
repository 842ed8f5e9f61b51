"""What networks take and return."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from eorml import fourier
from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.instrument.telescope import Telescope
from eorml.reconstruction.domain import conditions

TYPICAL_POWER_MK2 = 15.0  # Δ² in mid-reionisation, which varies little with k.


@dataclass(frozen=True)
class Observations:
    """A batch of filtered cubes of one shape, each with its own cells, redshift and filters."""

    brightness_mk: Tensor
    trust: Tensor
    """Of each `rfftn` mode: 0 if it was removed, else the share of its power that is signal."""
    conditions: Tensor

    @classmethod
    def of(cls, cubes: Sequence[Cube]) -> Observations:
        brightness = torch.stack([cube.brightness_mk for cube in cubes]).float()
        trust = torch.stack([_trust(cube.geometry) for cube in cubes])
        described = torch.tensor([conditions(cube.geometry) for cube in cubes])
        return cls(brightness, trust, described).to(brightness.device)

    def to(self, device: torch.device) -> Observations:
        return Observations(*(tensor.to(device) for tensor in vars(self).values()))


@lru_cache(maxsize=16)  # The tiles of a light cone each have their own.
def _trust(geometry: Geometry) -> Tensor:
    """A Wiener weight. Without it, noise at high k drowns the few modes that hold signal."""
    trust = geometry.kept_modes().float()
    for step in geometry.filters:
        if isinstance(step, Telescope):
            noise = step.noise_power(geometry).mean(-1, keepdim=True)
            trust /= 1 + noise * fourier.magnitude(geometry).float() ** 3 / (
                2 * math.pi**2 * TYPICAL_POWER_MK2
            )
    return trust


@dataclass(frozen=True)
class Examples:
    observed: Observations
    brightness_mk: Tensor
    """Of the clean skies."""
    ionised: Tensor
    """1 where they are wholly ionised, else 0."""

    def to(self, device: torch.device) -> Examples:
        return Examples(*(part.to(device) for part in vars(self).values()))


@dataclass(frozen=True)
class Prediction:
    logits: Tensor
    """ln of the odds that each voxel is ionised."""
    brightness_mk: Tensor | None
