"""Named quantities that a simulator knows beside the brightness, such as the neutral history."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.plumbing.errors import InputError, unknown


@dataclass(frozen=True, eq=False)
class Observable:
    """A number, a history or a table for each sky of a batch.

    >>> history = Observable(torch.tensor([0.2, 0.6]), {"redshift": (7.0, 8.0)})
    >>> round(float(history.at(redshift=7.5)), 2)
    0.4
    """

    values: Tensor
    """The batch's axes, and then one for each of `axes`."""
    axes: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """The rising coordinates along each axis, such as `redshift`."""

    def at(self, **coordinates: Any) -> Tensor:
        """The values, interpolated linearly. An array of coordinates keeps its axis."""
        for name in coordinates.keys() - self.axes.keys():
            raise unknown("axis", name, self.axes)
        values, first_axis = self.values, self.values.ndim - len(self.axes)
        for position, (name, grid) in reversed(list(enumerate(self.axes.items()))):
            if name in coordinates:
                values = _interpolated(values, first_axis + position, name, grid, coordinates[name])
        return values


def _interpolated(
    values: Tensor, axis: int, name: str, grid: tuple[float, ...], coordinates: Any
) -> Tensor:
    wanted = np.asarray(coordinates, dtype=float)
    if not ((wanted >= grid[0] - 1e-6) & (wanted <= grid[-1] + 1e-6)).all():
        raise InputError(
            f"{name} = {wanted.tolist()} lies outside the simulated {grid[0]:g} to {grid[-1]:g}"
        )
    position = np.interp(wanted.ravel(), grid, np.arange(len(grid)))
    values = values.movedim(axis, -1)
    below, above = (values[..., edge(position).astype(int)] for edge in (np.floor, np.ceil))
    result = below.lerp(above, torch.from_numpy(position % 1).to(values))
    return result.movedim(-1, axis) if wanted.ndim else result[..., 0]
