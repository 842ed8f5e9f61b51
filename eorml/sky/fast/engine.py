"""Boxes and light cones from the pieces, reusing what a seed's skies share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.cosmology import distance_mpc, hubble_per_mpc
from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.plumbing.arrays import require_finite, slabs, zeros
from eorml.sky.fast import collapse, density, ionisation
from eorml.sky.fast.initial import InitialConditions
from eorml.sky.fast.settings import Settings
from eorml.sky.request import Cone, Request

VERSION = "1"
"""Raise this whenever a seed's sky changes, so that old and new skies never share a campaign."""


@dataclass(frozen=True)
class _Node:
    """A coeval box, and its share of the sky."""

    redshift: float
    start: int
    """The first of the box's slices that the sky takes..."""
    slices: int
    """... and how many, going round the box at most once."""
    runs: list[tuple[slice, slice, Tensor]]
    """Slices of the sky, the slices (counted from `start`) that fill them, and their weights."""

    @classmethod
    def sharing(
        cls, redshift: float, shares: Tensor, box_slices: np.ndarray, cells: int
    ) -> "_Node":
        used = shares.nonzero().flatten().cpu().numpy()
        start = int(box_slices[used[0]])
        taken = (box_slices[used] - start) % cells
        breaks = [0, *(np.flatnonzero(np.diff(taken) != 1) + 1), len(used)]
        runs = []
        for low, high in pairwise(breaks):
            sky = slice(used[low], used[high - 1] + 1)
            runs.append((sky, slice(taken[low], taken[high - 1] + 1), shares[sky]))
        return cls(redshift, start, int(taken.max()) + 1, runs)

    def add(self, sky: Tensor, box: Tensor) -> None:
        for into, out_of, weights in self.runs:
            sky[..., into].addcmul_(box[..., out_of], weights)


@dataclass(frozen=True)
class _Layout:
    geometry: Geometry
    nodes: list[_Node]
    hubble_per_mpc: Tensor


@dataclass(frozen=True)
class _Matter:
    """One node of one seed, rolled so that its first slice is the first that the sky takes."""

    smoothed: ionisation.Smoothed
    neutral_mk: Tensor
    """The brightness if the gas were wholly neutral."""
    flow: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.smoothed.levels.nbytes + self.neutral_mk.nbytes * 2


@dataclass
class _Memory:
    """What is kept of the latest seed."""

    key: tuple[Any, ...] = ()
    initial: InitialConditions | None = None
    request: Request | None = None
    matter: list[_Matter] = field(default_factory=list)
    dvdr: Tensor | None = None


_latest = _Memory()


def simulate(
    request: Request,
    settings: Settings,
    parameters: Tensor,
    seed: int,
    *,
    device: torch.device,
    cache_bytes: int,
    borrowed: bool,
) -> Cube:
    """A batch of skies on one seed. Each node is made once and serves the whole batch."""
    global _latest
    key = (request.cells, request.box_mpc, settings, seed, device, borrowed, cache_bytes)
    memory = _latest = _latest if _latest.key == key else _Memory(key)
    if memory.request != request:
        memory = _latest = _Memory(key, memory.initial, request)

    layout = _layout(request, settings, device)
    sources = collapse.Sources.of(
        parameters.to(device), collapse.scales(settings, request.cell_mpc)
    )
    shape = (len(parameters), *layout.geometry.shape)
    brightness, neutral = zeros(shape, device), zeros(shape, device)
    flow = zeros(shape[1:], device) if request.dvdr and memory.dvdr is None else None
    nodes = _matter(memory, request, settings, seed, device, cache_bytes, borrowed)
    for node, matter in zip(layout.nodes, nodes, strict=True):
        table = collapse.haloes(settings, request.cell_mpc, node.redshift, device)
        for part in slabs(len(parameters), matter.neutral_mk.numel() // 4, device):
            fraction = ionisation.neutral_fraction(matter.smoothed, sources[part], table)
            node.add(neutral[part], fraction)
            node.add(brightness[part], fraction.mul_(matter.neutral_mk))
        if flow is not None and matter.flow is not None:
            node.add(flow, matter.flow)

    stretch = memory.dvdr
    if flow is not None:
        if request.slices:
            (flow,) = torch.gradient(flow, spacing=request.cell_mpc, dim=-1, edge_order=2)
        stretch = flow.div_(layout.hubble_per_mpc).clamp_(-settings.max_dvdr, settings.max_dvdr)
        stretch = stretch.add_(1).abs_()
        if len(memory.matter) == len(layout.nodes):
            memory.dvdr = stretch
    if stretch is not None:
        brightness /= stretch
    require_finite(brightness, "the simulated brightness")
    return Cube.on(layout.geometry, brightness, neutral)


def peak_bytes(request: Request, settings: Settings) -> float:
    """Roughly the working memory: six copies of the particle grid, and each node's halo table."""
    nodes = len(_layout(request, settings, torch.device("cpu")).nodes)
    return 24 * (settings.refinement * request.cells) ** 3 + 3e6 * nodes


@lru_cache(maxsize=8)
def _layout(request: Request, settings: Settings, device: torch.device) -> _Layout:
    cosmology, cells = settings.cosmology, request.cells
    if request.slices:
        cone = Cone(request.redshift, request.slices, request.cell_mpc, cosmology)
        redshifts, node_redshifts = cone.redshifts, cone.nodes(settings.node_step)[::-1]
        distances = distance_mpc(cosmology, node_redshifts)
        # A slice is interpolated, linearly in distance, between the nodes on either side.
        shares = [np.interp(cone.distances_mpc, distances, one) for one in np.eye(len(distances))]
        box_slices = cone.box_slices
    else:
        redshifts, node_redshifts = np.full(cells, request.redshift), (request.redshift,)
        shares, box_slices = [np.ones(cells)], np.arange(cells)
    nodes = [
        _Node.sharing(redshift, torch.from_numpy(share).float().to(device), box_slices, cells)
        for redshift, share in zip(node_redshifts, shares, strict=True)
        if share.any()
    ]
    shape = (cells, cells, len(redshifts))
    geometry = Geometry(shape, request.cell_mpc, tuple(redshifts.tolist()), cosmology)
    hubble = torch.from_numpy(hubble_per_mpc(cosmology, redshifts)).float().to(device)
    return _Layout(geometry, nodes, hubble)


def _matter(
    memory: _Memory,
    request: Request,
    settings: Settings,
    seed: int,
    device: torch.device,
    cache_bytes: int,
    borrowed: bool,
) -> Iterator[_Matter]:
    """Each node's matter fields: those in memory, then new ones, kept while there is room."""
    remembered = list(memory.matter)
    yield from remembered
    if not (missing := _layout(request, settings, device).nodes[len(remembered) :]):
        return
    initial = memory.initial or _initial_conditions(request, settings, seed, device, borrowed)
    room = cache_bytes - 2 * initial.first.nbytes - initial.masses.nbytes
    if room >= 0:
        memory.initial = initial
    room -= sum(matter.nbytes for matter in remembered)
    for node in missing:
        matter = _evolved(initial, node, request, settings)
        if (room := room - matter.nbytes) >= 0:
            memory.matter.append(matter)
        yield matter


def _initial_conditions(
    request: Request, settings: Settings, seed: int, device: torch.device, borrowed: bool
) -> InitialConditions:
    tables = settings.tables
    if not borrowed:
        return InitialConditions.draw(
            request.cells, settings.refinement, request.box_mpc, tables, seed, device
        )
    values = tables.inputs | {
        "HIRES_TO_LOWRES_FACTOR": settings.refinement,
        "R_BUBBLE_MAX": settings.largest_radius_mpc,
    }
    fields = import_module("eorml.sky.reference").initial_conditions(request, values, seed)
    linear, first, second = (torch.from_numpy(array).to(device) for array in fields)
    return InitialConditions.from_fields(linear, first, second, tables)


def _evolved(
    initial: InitialConditions, node: _Node, request: Request, settings: Settings
) -> _Matter:
    tables, cell_mpc, z = settings.tables, request.cell_mpc, node.redshift
    delta = density.evolve(initial, z, cell_mpc, tables).roll(-node.start, -1)
    slices = node.slices
    grid = collapse.scales(settings, cell_mpc)
    table = collapse.haloes(settings, cell_mpc, z, delta.device)
    smoothed = ionisation.smooth(delta, slices, request.box_mpc, grid, table)
    h2, omega_m, omega_b = tables.inputs["hlittle"] ** 2, tables.inputs["OMm"], tables.inputs["OMb"]
    mean_mk = 27 * (omega_b * h2 / 0.023) * math.sqrt(0.15 / (omega_m * h2) * (1 + z) / 10)
    flow = None
    if request.dvdr:
        # A box is periodic, so its gradient is exact; a light cone's is a finite difference.
        flow = density.flow(delta, z, cell_mpc, tables, gradient=not request.slices)
        flow = flow[..., :slices].contiguous()
    return _Matter(smoothed, (delta[..., :slices] + 1).clamp_(min=1e-7).mul_(mean_mk), flow)
