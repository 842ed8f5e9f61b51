"""Boxes and light cones of the templates without memory, in which each node stands alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from eorml.cube import Cube
from eorml.plumbing.arrays import require_finite, slabs, zeros
from eorml.sky import redshift_space
from eorml.sky.fast import collapse, ionisation
from eorml.sky.fast.matter import Motion, Universes
from eorml.sky.fast.nodes import layout
from eorml.sky.fast.settings import Settings
from eorml.sky.fast.sources import Sources
from eorml.sky.request import Request

VERSION = "1"
"""Raise this whenever a seed's sky changes, so that old and new skies never share a campaign."""

GPU_SEED_BYTES = 4e9
"""A GPU makes as many seeds together as fit in this. A CPU makes one at a time."""


@dataclass(frozen=True)
class ExcursionSet:
    """The `templates.Integrator` for one model of the sources."""

    model: type[Sources]

    @property
    def VERSION(self) -> str:
        return VERSION

    def simulate(
        self,
        request: Request,
        settings: Settings,
        parameters: Tensor,
        seeds: Sequence[int],
        *,
        device: torch.device,
        cache_bytes: int,
        borrowed: bool,
    ) -> Cube:
        """A sky for each row of `parameters`. Consecutive rows with one seed share its fields."""
        sources = _sources(self.model, request, settings, device)
        geometry = layout(request, settings, device).geometry
        shape = (len(parameters), *geometry.shape)
        brightness, neutral = zeros(shape, device), zeros(shape, device)
        runs = [(seed, len(list(rows))) for seed, rows in groupby(seeds)]
        starts = [0, *accumulate(count for _, count in runs)]
        together, moved = _seeds_together(request, settings, device), []
        for first in range(0, len(runs), together):
            distinct, counts = zip(*runs[first : first + together], strict=True)
            rows = slice(starts[first], starts[first + len(distinct)])
            boxes = torch.from_numpy(np.repeat(np.arange(len(counts)), counts)).to(device)
            room = cache_bytes if len(distinct) == 1 else 0
            universes = Universes(request, settings, distinct, device, room, borrowed)
            _fill(brightness[rows], neutral[rows], universes, boxes, sources, parameters[rows])
            if universes.motion:
                at_rest = Cube.on(geometry, brightness[rows], neutral[rows])
                moved += _in_motion(at_rest, universes.motion, boxes, request)
        require_finite(brightness, "the simulated brightness")
        return Cube.concatenate(moved) if request.rsd else Cube.on(geometry, brightness, neutral)

    def peak_bytes(
        self, request: Request, settings: Settings, rows: int, seeds: int, device: torch.device
    ) -> float:
        """Roughly the most memory that `simulate` takes, with its result but without its cache."""
        grid = layout(request, settings, torch.device("cpu"))
        together = min(seeds, _seeds_together(request, settings, device))
        shared = together * _seed_bytes(request, settings)
        # Temporary arrays grow with the work, until they fill a slab.
        slab = 2e7 if device.type == "cpu" else 2e9
        skies = rows * ((28 if request.rsd else 8) * grid.geometry.voxels + 2e5)
        scratch = min(slab, 2 * (shared + skies))
        return skies + shared + scratch + 3e6 * len(grid.nodes)


def _fill(
    brightness: Tensor,
    neutral: Tensor,
    universes: Universes,
    boxes: Tensor,
    sources: Sources,
    parameters: Tensor,
) -> None:
    """Make the skies of gas at rest. `boxes` says which of the seeds each row takes."""
    nodes, budgets = universes.nodes(sources.ranges), sources.budgets(parameters)
    for (node, matter), budget in zip(nodes, budgets, strict=True):
        levels, histograms = matter.smoothed.levels, matter.smoothed.histograms
        log_budget = ionisation.normalised(
            budget.log_regional, budget.log_average, histograms, boxes, budget.least_mean
        )
        for part in slabs(len(boxes), levels[0, 0].numel() // 2, boxes.device):
            fraction = ionisation.neutral_fraction(log_budget[:, part], levels, boxes[part])
            node.add(neutral[part], fraction)
            node.add(brightness[part], fraction.mul_(_of_rows(matter.neutral_mk, boxes[part])))


def _in_motion(skies: Cube, motion: Motion, boxes: Tensor, request: Request) -> list[Cube]:
    """Apply dv/dr in place. With `rsd`, also return the skies in redshift space, in parts."""
    copied, moved = 1 if len(motion.flow) == 1 else skies.geometry.voxels, []
    for part in slabs(len(boxes), copied, boxes.device):
        if motion.stretch is not None:
            skies.brightness_mk[part].div_(_of_rows(motion.stretch, boxes[part]))
        if request.rsd:
            flow = _of_rows(motion.flow, boxes[part])
            moved.append(redshift_space.moved(skies[part], flow, request))
    return moved


def _of_rows(fields: Tensor, boxes: Tensor) -> Tensor:
    """Each row's field. A lone seed's is broadcast, which saves copying it."""
    return fields if len(fields) == 1 else fields[boxes]


@lru_cache(maxsize=4)
def _sources(
    model: type[Sources], request: Request, settings: Settings, device: torch.device
) -> Sources:
    redshifts = [node.redshift for node in layout(request, settings, device).nodes]
    return model(settings, request.cell_mpc, redshifts, device)


def _seed_bytes(request: Request, settings: Settings) -> float:
    """Six copies of the particle grid; or one node's fields, and the velocities of the sky."""
    radii = len(collapse.scales(settings, request.cell_mpc).radii_mpc)
    node = (4 * radii + 12 * settings.refinement + 80) * request.cells**3
    velocities = (100 if request.rsd else 16) * request.cells**2 * (request.slices or request.cells)
    return max(24 * (settings.refinement * request.cells) ** 3, node + velocities)


def _seeds_together(request: Request, settings: Settings, device: torch.device) -> int:
    if device.type == "cpu":
        return 1  # So a seed's skies cannot depend, even in rounding, on the other seeds.
    return max(1, int(GPU_SEED_BYTES // _seed_bytes(request, settings)))
