"""Boxes and light cones from the pieces, reusing what a seed's skies share."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from eorml.cube import Cube
from eorml.plumbing.arrays import require_finite, slabs, zeros
from eorml.sky import redshift_space
from eorml.sky.fast import collapse, density, ionisation
from eorml.sky.fast.initial import InitialConditions
from eorml.sky.fast.nodes import Node, layout
from eorml.sky.fast.settings import Settings
from eorml.sky.request import Request

VERSION = "1"
"""Raise this whenever a seed's sky changes, so that old and new skies never share a campaign."""

GPU_SEED_BYTES = 4e9
"""A GPU makes as many seeds together as fit in this. A CPU makes one at a time."""


@dataclass(frozen=True)
class _Matter:
    """One node of some seeds, rolled so that its first slice is the first that the sky takes."""

    smoothed: ionisation.Smoothed
    neutral_mk: Tensor
    """The brightness if the gas were wholly neutral."""
    flow: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.smoothed.levels.nbytes + self.neutral_mk.nbytes * 2


@dataclass(frozen=True)
class _Motion:
    """The velocities of some seeds, on the grid of the sky."""

    flow: Tensor
    stretch: Tensor | None
    """|1 + (dv/dr) / H|, which divides the brightness."""


@dataclass
class _Memory:
    """What is kept of the latest seed."""

    key: Hashable = None
    initial: InitialConditions | None = None
    request: Request | None = None
    matter: list[_Matter] = field(default_factory=list)
    motion: _Motion | None = None


_latest = _Memory()


def simulate(
    request: Request,
    settings: Settings,
    parameters: Tensor,
    seeds: Sequence[int],
    *,
    device: torch.device,
    cache_bytes: int,
    borrowed: bool,
) -> Cube:
    """A sky for each row of `parameters`, on the seed of that row.

    Consecutive rows with the same seed share its matter fields.
    """
    runs = [(seed, len(list(rows))) for seed, rows in groupby(seeds)]
    geometry = layout(request, settings, device).geometry
    shape = (len(parameters), *geometry.shape)
    brightness, neutral = zeros(shape, device), zeros(shape, device)
    whole = Cube.on(geometry, brightness, neutral)
    together = _seeds_together(request, settings, device)
    starts = [0, *accumulate(count for _, count in runs)]
    moved = []
    for first in range(0, len(runs), together):
        distinct, counts = zip(*runs[first : first + together], strict=True)
        rows = slice(starts[first], starts[first + len(distinct)])
        room = cache_bytes if len(distinct) == 1 else 0
        universes = _Universes(request, settings, distinct, device, room, borrowed)
        boxes = torch.from_numpy(np.repeat(np.arange(len(counts)), counts)).to(device)
        skies = whole[rows]
        motion = universes.fill(brightness[rows], neutral[rows], parameters[rows], boxes)
        if motion and motion.stretch is not None:
            skies.brightness_mk.div_(_of_rows(motion.stretch, boxes))
        if motion and request.rsd:
            moved.append(redshift_space.moved(skies, _of_rows(motion.flow, boxes), request))
    require_finite(brightness, "the simulated brightness")
    return Cube.concatenate(moved) if request.rsd else whole


def peak_bytes(
    request: Request,
    settings: Settings,
    rows: int = 0,
    seeds: int = 1,
    device: torch.device | None = None,
) -> float:
    """Roughly the most memory that `simulate` takes, with its result but without its cache."""
    cpu = torch.device("cpu")
    grid, device = layout(request, settings, cpu), device or cpu
    together = min(seeds, _seeds_together(request, settings, device))
    slab = 2e7 if device.type == "cpu" else 2e9
    skies = rows * (8 * grid.geometry.voxels + 1e5)
    return skies + together * _seed_bytes(request, settings) + 3e6 * len(grid.nodes) + slab


def _seed_bytes(request: Request, settings: Settings) -> float:
    """Six copies of the particle grid; or one node's fields, and the velocities of the sky."""
    radii = len(collapse.scales(settings, request.cell_mpc).radii_mpc)
    node = (4 * radii + 12 * settings.refinement + 80) * request.cells**3
    velocities = 16 * request.cells**2 * (request.slices or request.cells)
    return max(24 * (settings.refinement * request.cells) ** 3, node + velocities)


def _seeds_together(request: Request, settings: Settings, device: torch.device) -> int:
    if device.type == "cpu":
        return 1  # So a seed's skies cannot depend, even in rounding, on the other seeds.
    return max(1, int(GPU_SEED_BYTES // _seed_bytes(request, settings)))


def _of_rows(fields: Tensor, boxes: Tensor) -> Tensor:
    """Each row's field. A lone seed's is broadcast, which saves copying it."""
    return fields if len(fields) == 1 else fields[boxes]


@lru_cache(maxsize=4)
def _haloes(
    request: Request, settings: Settings, device: torch.device
) -> tuple[list[collapse.Haloes], Tensor]:
    """Each node's mass function, and the ranges of all their tables as (nodes, radii, 2)."""
    nodes = layout(request, settings, device).nodes
    tables = [collapse.haloes(settings, request.cell_mpc, node.redshift, device) for node in nodes]
    ranges = np.array([np.column_stack([table.lowest, table.span]) for table in tables])
    return tables, torch.from_numpy(ranges).to(device, torch.float32)


@dataclass(frozen=True)
class _Universes:
    """The matter fields of the seeds that are made together."""

    request: Request
    settings: Settings
    seeds: tuple[int, ...]
    device: torch.device
    cache_bytes: int
    borrowed: bool

    def fill(
        self, brightness: Tensor, neutral: Tensor, parameters: Tensor, boxes: Tensor
    ) -> _Motion | None:
        """Make the skies of gas at rest. `boxes` says which of the seeds each row takes."""
        request, settings, device = self.request, self.settings, self.device
        memory, grid = self._memory(), layout(request, settings, device)
        flow = None
        if (request.dvdr or request.rsd) and not memory.motion:
            flow = zeros((len(self.seeds), *grid.geometry.shape), device)
        tables, _ = _haloes(request, settings, device)
        each_node = zip(
            grid.nodes, tables, self._sources(parameters), self._matter(memory), strict=True
        )
        for node, table, sources, matter in each_node:
            for part in slabs(len(boxes), matter.smoothed.levels[0].numel() // 64, device):
                fraction = ionisation.neutral_fraction(
                    matter.smoothed, boxes[part], sources[part], table
                )
                node.add(neutral[part], fraction)
                node.add(brightness[part], fraction.mul_(_of_rows(matter.neutral_mk, boxes[part])))
            if flow is not None and matter.flow is not None:
                node.add(flow, matter.flow)
        if flow is None:
            return memory.motion
        stretch, limit = None, settings.max_dvdr
        if request.dvdr:
            stretch = density.slope(flow, request.cell_mpc, periodic=not request.slices)
            stretch.div_(grid.hubble_per_mpc).clamp_(-limit, limit).add_(1).abs_()
        if len(memory.matter) == len(grid.nodes):
            memory.motion = _Motion(flow, stretch)
        return _Motion(flow, stretch)

    def _sources(self, parameters: Tensor) -> Iterator[collapse.Sources]:
        """Each node's sources. They are all the same, unless the turnover mass has a floor."""
        scales, previous = collapse.scales(self.settings, self.request.cell_mpc), None
        parameters = parameters.to(self.device)
        for node in layout(self.request, self.settings, self.device).nodes:
            floor = self.settings.log10_turnover_floor(node.redshift)
            if floor != previous:
                sources, previous = collapse.Sources.of(parameters, scales, floor), floor
            yield sources

    def _memory(self) -> _Memory:
        """What is kept of these seeds. Whatever was kept of others is dropped."""
        global _latest
        box = (self.request.cells, self.request.box_mpc)
        key = (box, self.settings, self.seeds, self.device, self.borrowed, self.cache_bytes)
        if _latest.key != key:
            _latest = _Memory(key)
        if _latest.request != self.request:
            _latest = _Memory(key, _latest.initial, self.request)
        return _latest

    def _matter(self, memory: _Memory) -> Iterator[_Matter]:
        """Each node's matter fields: those in memory, then new ones, kept while there is room."""
        remembered = list(memory.matter)
        yield from remembered
        nodes = layout(self.request, self.settings, self.device).nodes
        if len(remembered) == len(nodes):
            return
        initial = memory.initial or self._initial_conditions()
        room = self.cache_bytes - initial.nbytes
        if room >= 0:
            memory.initial = initial
        room -= sum(matter.nbytes for matter in remembered)
        _, ranges = _haloes(self.request, self.settings, self.device)
        # Small boxes are made several nodes at a time, and kept or dropped together.
        for part in slabs(len(nodes), len(self.seeds) * self.request.cells**3, self.device):
            if part.start >= len(remembered):
                made = self._evolved(initial, nodes[part], ranges[part])
                room -= sum(matter.nbytes for matter in made)
                if room >= 0:
                    memory.matter += made
                yield from made

    def _initial_conditions(self) -> InitialConditions:
        request, settings, tables = self.request, self.settings, self.settings.tables
        if not self.borrowed:
            return InitialConditions.draw(
                request.cells, settings.refinement, request.box_mpc, tables, self.seeds, self.device
            )
        values = tables.inputs | {
            "HIRES_TO_LOWRES_FACTOR": settings.refinement,
            "R_BUBBLE_MAX": settings.largest_radius_mpc,
        }
        reference = import_module("eorml.sky.reference")
        each = [reference.initial_conditions(request, values, seed) for seed in self.seeds]
        linear, first, second = (
            torch.from_numpy(np.stack(arrays)).to(self.device) for arrays in zip(*each, strict=True)
        )
        return InitialConditions.from_fields(linear, first, second, tables)

    def _evolved(
        self, initial: InitialConditions, nodes: list[Node], ranges: Tensor
    ) -> list[_Matter]:
        request, tables, boxes = self.request, self.settings.tables, len(self.seeds)
        cell_mpc, slices = request.cell_mpc, max(node.slices for node in nodes)
        deltas = [
            density.evolve(initial, node.redshift, cell_mpc, tables).roll(-node.start, -1)
            for node in nodes
        ]
        scales = collapse.scales(self.settings, cell_mpc)
        ranges = ranges[:, None].expand(-1, boxes, -1, -1).flatten(0, 1)
        smoothed = ionisation.smooth(torch.cat(deltas), slices, request.box_mpc, scales, ranges)
        h2, omega_m = tables.inputs["hlittle"] ** 2, tables.inputs["OMm"]
        today_mk = 27 * (tables.inputs["OMb"] * h2 / 0.023) * math.sqrt(0.015 / (omega_m * h2))
        made = []
        for index, (node, delta) in enumerate(zip(nodes, deltas, strict=True)):
            neutral_mk = (delta[..., :slices] + 1).clamp_(min=1e-7)
            neutral_mk *= today_mk * math.sqrt(1 + node.redshift)
            flow = None
            if request.dvdr or request.rsd:
                flow = density.flow(delta, node.redshift, cell_mpc, tables)
                flow = flow[..., :slices].contiguous()
            made.append(_Matter(smoothed[index * boxes : (index + 1) * boxes], neutral_mk, flow))
        return made
