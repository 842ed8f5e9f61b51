"""What a `Simulator` asks of an engine, with the layout of a light cone that both share."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from astropy import units
from astropy.cosmology import FLRW

from eorml.cosmology import distance_mpc, slice_redshifts
from eorml.plumbing.errors import InputError


@dataclass(frozen=True)
class Request:
    """A box and the redshifts wanted from it, without astrophysics or seed."""

    template: str
    cells: int
    box_mpc: float
    redshift: float
    """Of a coeval box, or of a light cone's first slice."""
    slices: int | None
    """The length of a light cone; None for a coeval box."""
    dvdr: bool

    @property
    def cell_mpc(self) -> float:
        return self.box_mpc / self.cells

    def too_small(self, radius_mpc: float) -> InputError:
        """The refusal of a box under three times the largest bubble radius."""
        return InputError(
            f"box_mpc = {self.box_mpc:g} is too small for template '{self.template}' with "
            f"R_BUBBLE_MAX = {radius_mpc:g} Mpc; use box_mpc of {3 * radius_mpc:g} or more, "
            f"or fix R_BUBBLE_MAX at {self.box_mpc // 3:g} or less"
        )


@dataclass(frozen=True)
class Cone:
    """A light cone's slices, and the coeval boxes ("nodes") that are interpolated to fill them."""

    lowest: float
    slices: int
    cell_mpc: float
    cosmology: FLRW = field(hash=False)

    @property
    def redshifts(self) -> np.ndarray:
        return _layout(self)[0]

    @property
    def distances_mpc(self) -> np.ndarray:
        return _layout(self)[1]

    @property
    def box_slices(self) -> np.ndarray:
        """Which slice of the endlessly repeated box fills each slice of the cone.

        This is 0, 1, 2, ... except that 21cmFAST truncates a rounded distance, and so for some
        cell sizes skips or repeats a slice. The engines agree only if both do.
        """
        scale = units.pixel_scale(self.cell_mpc * units.Mpc / units.pixel)
        pixels = (self.distances_mpc * units.Mpc).to_value(units.pixel, scale)
        return self.slices - (pixels.max() - pixels + 1).astype(int)

    def nodes(self, step: float, reach: float = 0.0) -> tuple[float, ...]:
        """Falling redshifts, `step` apart in 1 + z, from beyond `reach` and the last slice."""
        nodes = [self.lowest]
        while nodes[-1] <= self.redshifts[-1] or nodes[-1] < reach:
            nodes.append((nodes[-1] + 1.0) * step - 1.0)
        return tuple(reversed(nodes))


@lru_cache(maxsize=8)
def _layout(cone: Cone) -> tuple[np.ndarray, np.ndarray]:
    start = float(distance_mpc(cone.cosmology, cone.lowest))
    # Spelt as 21cmFAST spaces its slices, so that even the rounding is the same.
    distances = np.arange(start, start + (cone.slices + 1) * cone.cell_mpc, cone.cell_mpc)
    redshifts = slice_redshifts(cone.lowest, cone.slices, cone.cell_mpc, cone.cosmology)
    return redshifts, distances[: cone.slices]


def count_slices(redshift_range: tuple[float, float], cell_mpc: float, cosmology: FLRW) -> int:
    """How many slices reach from the low redshift to the high one or just past it."""
    near, far = distance_mpc(cosmology, redshift_range)
    return math.ceil((far - near) / cell_mpc) + 1
