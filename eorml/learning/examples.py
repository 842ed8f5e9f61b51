"""What networks take and return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eorml.cube import Cube
from eorml.learning.domain import conditions


@dataclass(frozen=True)
class Observations:
    """A batch of filtered cubes of one shape, each with its own cells, redshift and filters."""

    brightness_mk: Tensor
    kept: Tensor
    """The `rfftn` modes that each has."""
    conditions: Tensor

    @classmethod
    def of(cls, cubes: Sequence[Cube]) -> Observations:
        brightness = torch.stack([cube.brightness_mk for cube in cubes]).float()
        kept = torch.stack([cube.geometry.kept_modes() for cube in cubes])
        described = torch.tensor([conditions(cube.geometry) for cube in cubes])
        return cls(brightness, kept, described).to(brightness.device)

    def to(self, device: torch.device) -> Observations:
        return Observations(*(tensor.to(device) for tensor in vars(self).values()))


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
