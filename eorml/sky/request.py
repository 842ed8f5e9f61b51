"""What a `Simulator` asks of an engine, with the layout of a light cone that both share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from astropy import units
from astropy.cosmology import FLRW
from torch import Tensor

from eorml.cosmology import distance_mpc, planck, redshifts_at, slice_redshifts
from eorml.cube import Cube
from eorml.plumbing.errors import RangeError
from eorml.sky.parameters import Physics

LOWEST_BOX_NODE = 5.5  # Where 21cmFAST ends the nodes of a coeval box.
HISTORY_REACH = (5.0, 35.0)
"""The redshifts that a history spans when it is asked for, unless Z_HEAT_MAX is changed."""
LATE_STEP, LAST_NODE = 1.1, 0.1
"""For the optical depth, nodes go on in these longer steps until reionisation ends."""
IONISED = 1e-3
"""The mean neutral fraction below which reionisation has ended."""
MARGIN_MPC = 60.0
"""Five times the rms redshift-space displacement is less than this over 1 + z."""
UV_REDSHIFTS = tuple(np.arange(4.0, 15.5).tolist())
MAGNITUDES = tuple(np.arange(-24.0, -9.9, 0.25).tolist())
LEAST_LOG10_DENSITY = -30.0

Values = Mapping[str, Any]
"""Inputs under their canonical names, each with one value."""
Columns = Mapping[str, np.ndarray]
"""Inputs under their canonical names, each with a value for every row of a batch."""


class Engine(Protocol):
    """What makes a `Simulator`'s skies: 21cmFAST, or our version of it in torch."""

    @property
    def can_crash(self) -> bool:
        """Whether it calls C code, which may kill or hang its process."""

    def device(self) -> torch.device:
        """Where the skies are made."""

    def default_physics_version(self) -> str:
        """The release of 21cmFAST whose physics it follows, unless it is told another."""

    def physics(self, request: Request, values: Values) -> Physics:
        """The switches that these inputs set."""

    def resolved(self, request: Request, values: Values) -> dict[str, Any]:
        """Every input that it reads, with the template's values filled in.

        It refuses inputs that the engine cannot simulate.
        """

    def versions(self, request: Request) -> dict[str, str]:
        """What else decides its skies."""

    def require_variable(self, request: Request, names: Sequence[str]) -> None:
        """Refuse inputs that cannot change from one sky to the next."""

    def batches(self, request: Request, names: Sequence[str]) -> bool:
        """Whether a batch that varies these inputs is quicker than a call for each row."""

    def peak_bytes(self, request: Request, values: Values, rows: int, seeds: int) -> float:
        """Roughly the memory that a batch takes."""

    def distinct_seed(self, request: Request, values: Values, seed: int, pool: int) -> int:
        """As `Sky.distinct_seed`."""

    def simulate(
        self, request: Request, values: Values, columns: Columns, seeds: Sequence[int]
    ) -> Cube:
        """A sky for each seed. Rows that share a seed are consecutive.

        Gas with a memory comes with the means of its box at every node, as observables.
        """

    def luminosity_function(
        self, request: Request, values: Values, columns: Columns, rows: int
    ) -> Tensor:
        """(rows, `UV_REDSHIFTS`, `MAGNITUDES`): log₁₀ of galaxies per magnitude and Mpc³."""


@dataclass(frozen=True)
class Request:
    """A box and what is wanted from it, without astrophysics or seed."""

    template: str
    cells: int
    box_mpc: float
    redshift: float
    """Of a coeval box, or of a light cone's first slice."""
    slices: int | None
    """The length of a light cone; None for a coeval box."""
    dvdr: bool
    rsd: bool = False
    physics_version: str = "4.1"
    observables: tuple[str, ...] = ()

    @property
    def history(self) -> bool:
        """Whether the nodes must span `HISTORY_REACH`."""
        return any(name != "uv_luminosity_function" for name in self.observables)

    @property
    def cell_mpc(self) -> float:
        return self.box_mpc / self.cells

    @property
    def margin(self) -> int:
        """Slices beyond each end of a light cone, from which gas can move into it."""
        if not (self.rsd and self.slices):
            return 0
        return math.ceil(MARGIN_MPC / (1 + self.redshift) / self.cell_mpc) + 1

    def cone(self, cosmology: FLRW) -> Cone:
        """The light cone to fill, with its margins."""
        assert self.slices
        return Cone(self.redshift, self.slices, self.cell_mpc, cosmology, self.margin)

    def nodes(self, cosmology: FLRW, step: float, reach: float) -> tuple[float, ...]:
        """The falling redshifts at which gas with a memory is evolved, from beyond `reach`.

        A coeval box is one more step from the node above it, and no later node depends on it.
        """
        if self.slices:
            nodes = list(self.cone(cosmology).nodes(step, reach))
        else:
            nodes = [min(self.redshift, LOWEST_BOX_NODE)]
            while nodes[0] < reach:
                nodes.insert(0, stepped(nodes[0], step))
        while self.history and nodes[-1] > HISTORY_REACH[0]:
            nodes.append(stepped(nodes[-1], 1 / step))
        while "optical_depth" in self.observables and stepped(nodes[-1], 1 / LATE_STEP) > LAST_NODE:
            nodes.append(stepped(nodes[-1], 1 / LATE_STEP))
        return tuple(nodes)

    def is_over(self, redshift: float, neutral_fraction: float) -> bool:
        """Whether the nodes below this one, with this mean neutral fraction, may be left out."""
        below_the_sky = stepped(redshift, LATE_STEP) < self.redshift
        return below_the_sky and redshift <= HISTORY_REACH[0] and neutral_fraction < IONISED

    def too_small(self, radius_mpc: float) -> RangeError:
        """The refusal of a box under three times the largest bubble radius."""
        return RangeError(
            f"box_mpc = {self.box_mpc:g} is too small for template '{self.template}' with "
            f"R_BUBBLE_MAX = {radius_mpc:g} Mpc; use box_mpc of {3 * radius_mpc:g} or more, "
            f"or fix R_BUBBLE_MAX at {self.box_mpc // 3:g} or less"
        )


def cosmology_of(inputs: Values) -> FLRW:
    """The cosmology among an engine's resolved inputs."""
    return planck(inputs["hlittle"], inputs["OMm"], inputs["OMb"])


def stepped(redshift: float, factor: float) -> float:
    """The redshift at which 1 + z is `factor` times greater."""
    return (redshift + 1.0) * factor - 1.0


@dataclass(frozen=True)
class Cone:
    """A light cone's slices, and the coeval boxes ("nodes") that are interpolated to fill them."""

    lowest: float
    slices: int
    cell_mpc: float
    cosmology: FLRW = field(hash=False)
    margin: int = 0
    """Extra slices at each end, which all the arrays below include."""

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
        return self.slices + self.margin - (pixels.max() - pixels + 1).astype(int)

    def nodes(self, step: float, reach: float = 0.0) -> tuple[float, ...]:
        """Falling redshifts, `step` apart in 1 + z, from beyond `reach` and the last slice."""
        nodes = [self.lowest]
        while nodes[0] <= self.redshifts[-1] or nodes[0] < reach:
            nodes.insert(0, stepped(nodes[0], step))
        while self.margin and nodes[-1] > self.redshifts[0]:
            nodes.append(stepped(nodes[-1], 1 / step))
        return tuple(nodes)


@lru_cache(maxsize=8)
def _layout(cone: Cone) -> tuple[np.ndarray, np.ndarray]:
    start = float(distance_mpc(cone.cosmology, cone.lowest))
    redshifts = slice_redshifts(cone.lowest, cone.slices, cone.cell_mpc, cone.cosmology)
    if not cone.margin:
        # Spelt as 21cmFAST spaces its slices, so that even the rounding is the same.
        distances = np.arange(start, start + (cone.slices + 1) * cone.cell_mpc, cone.cell_mpc)
        return redshifts, distances[: cone.slices]
    distances = start + np.arange(-cone.margin, cone.slices + cone.margin) * cone.cell_mpc
    distances[-1] += 1e-6  # Slices are counted from the last, so now rounding cannot skip one.
    padded = redshifts_at(cone.cosmology, distances)
    padded[cone.margin : -cone.margin] = redshifts
    return padded, distances


def count_slices(redshift_range: tuple[float, float], cell_mpc: float, cosmology: FLRW) -> int:
    """How many slices reach from the low redshift to the high one or just past it."""
    near, far = distance_mpc(cosmology, redshift_range)
    return math.ceil((far - near) / cell_mpc) + 1
