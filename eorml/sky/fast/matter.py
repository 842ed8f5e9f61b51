"""The fields that a seed's skies share, and a cache of those of the latest seed."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from eorml.plumbing.arrays import slabs, zeros
from eorml.sky.fast import collapse, density, ionisation
from eorml.sky.fast.initial import InitialConditions
from eorml.sky.fast.nodes import Node, layout
from eorml.sky.fast.settings import Settings
from eorml.sky.request import Request


def initial_conditions(
    request: Request, settings: Settings, seeds: Sequence[int], device: torch.device, borrowed: bool
) -> InitialConditions:
    """A batch with the realisation of each seed: our own, or if `borrowed` 21cmFAST's."""
    tables = settings.tables
    if not borrowed:
        return InitialConditions.draw(
            request.cells, settings.refinement, request.box_mpc, tables, seeds, device
        )
    values = tables.inputs | {
        "HIRES_TO_LOWRES_FACTOR": settings.refinement,
        "R_BUBBLE_MAX": settings.largest_radius_mpc,
    }
    reference = import_module("eorml.sky.reference")
    each = [reference.initial_conditions(request, values, seed) for seed in seeds]
    linear, first, second = (
        torch.from_numpy(np.stack(arrays)).to(device) for arrays in zip(*each, strict=True)
    )
    return InitialConditions.from_fields(linear, first, second, tables)


@dataclass(frozen=True)
class Matter:
    """One node of some seeds, rolled so that its first slice is the first that the sky takes."""

    smoothed: ionisation.Smoothed
    neutral_mk: Tensor
    """The brightness if the gas were wholly neutral."""
    flow: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.smoothed.levels.nbytes + self.neutral_mk.nbytes * 2


@dataclass(frozen=True)
class Motion:
    """The velocities of some seeds, on the grid of the sky."""

    flow: Tensor
    stretch: Tensor | None
    """|1 + (dv/dr) / H|, which divides the brightness."""


@dataclass
class _Kept:
    """What is kept of the latest seed."""

    key: Hashable = None
    initial: InitialConditions | None = None
    request: Request | None = None
    matter: list[Matter] = field(default_factory=list)
    motion: Motion | None = None


_latest = _Kept()


@dataclass
class Universes:
    """The seeds that are made together. At most `cache_bytes` of their fields outlive them."""

    request: Request
    settings: Settings
    seeds: tuple[int, ...]
    device: torch.device
    cache_bytes: int
    borrowed: bool
    motion: Motion | None = None
    """Known once `nodes` has run to its end, if the request needs velocities."""

    def nodes(self, ranges: Tensor) -> Iterator[tuple[Node, Matter]]:
        """Each node with its fields, whose levels span the `ranges` of the `Sources`."""
        request, kept = self.request, self._kept()
        grid, flow = layout(request, self.settings, self.device), None
        if (request.dvdr or request.rsd) and not kept.motion:
            flow = zeros((len(self.seeds), *grid.geometry.shape), self.device)
        for node, matter in zip(grid.nodes, self._matter(grid.nodes, ranges, kept), strict=True):
            if flow is not None and matter.flow is not None:
                node.add(flow, matter.flow)
            yield node, matter
        self.motion = kept.motion
        if flow is not None:
            stretch, limit = None, self.settings.max_dvdr
            if request.dvdr:
                stretch = density.slope(flow, request.cell_mpc, periodic=not request.slices)
                stretch.div_(grid.hubble_per_mpc).clamp_(-limit, limit).add_(1).abs_()
            self.motion = Motion(flow, stretch)
            if len(kept.matter) == len(grid.nodes):
                kept.motion = self.motion

    def _kept(self) -> _Kept:
        """What is kept of these seeds. Whatever was kept of others is dropped."""
        global _latest
        box = (self.request.cells, self.request.box_mpc)
        key = (box, self.settings, self.seeds, self.device, self.borrowed, self.cache_bytes)
        if _latest.key != key:
            _latest = _Kept(key)
        if _latest.request != self.request:
            _latest = _Kept(key, _latest.initial, self.request)
        return _latest

    def _matter(self, nodes: list[Node], ranges: Tensor, kept: _Kept) -> Iterator[Matter]:
        """Those that were kept, then new ones, which are kept while there is room."""
        known = list(kept.matter)
        yield from known
        if len(known) == len(nodes):
            return
        initial = kept.initial or initial_conditions(
            self.request, self.settings, self.seeds, self.device, self.borrowed
        )
        room = self.cache_bytes - initial.nbytes
        if room >= 0:
            kept.initial = initial
        room -= sum(matter.nbytes for matter in known)
        # Small boxes are made several nodes at a time, and kept or dropped together.
        for part in slabs(len(nodes), len(self.seeds) * self.request.cells**3, self.device):
            if part.start >= len(known):
                made = self._evolved(initial, nodes[part], ranges[part])
                room -= sum(matter.nbytes for matter in made)
                if room >= 0:
                    kept.matter += made
                yield from made

    def _evolved(
        self, initial: InitialConditions, nodes: list[Node], ranges: Tensor
    ) -> list[Matter]:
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
            made.append(Matter(smoothed[index * boxes : (index + 1) * boxes], neutral_mk, flow))
        return made
