"""How coeval boxes, the nodes, fill a sky. A light cone interpolates them; a box is one node."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from eorml.cosmology import distance_mpc, hubble_per_mpc
from eorml.geometry import Geometry
from eorml.sky.fast import fused
from eorml.sky.fast.settings import Settings
from eorml.sky.request import Request


@dataclass(frozen=True)
class Node:
    """A coeval box, and its share of the sky."""

    redshift: float
    start: int
    """The first of the box's slices that the sky takes..."""
    slices: int
    """... and how many, going round the box at most once."""
    runs: list[tuple[slice, slice, Tensor]]
    """Slices of the sky, the slices (counted from `start`) that fill them, and their weights."""

    @classmethod
    def sharing(cls, redshift: float, shares: Tensor, box_slices: np.ndarray, cells: int) -> "Node":
        """From its weight in each slice of the sky, and the box's slice that each one takes."""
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
        """Add this node's share of a field to the sky. The box is rolled to begin at `start`."""
        lines = sky.view(-1, sky.shape[-1])
        box_lines = box.expand(*sky.shape[:-1], -1).reshape(len(lines), -1)
        for into, out_of, weights in self.runs:
            _add(lines, into.start, box_lines, out_of.start, weights)


@fused.loop
def _add_loop(sky: np.ndarray, into: int, box: np.ndarray, start: int, weights: np.ndarray) -> None:
    for line in range(len(sky)):
        for i in range(len(weights)):
            sky[line, np.uint64(into + i)] += box[line, np.uint64(start + i)] * weights[i]


@fused.on_cpu(_add_loop)
def _add(sky: Tensor, into: int, box: Tensor, start: int, weights: Tensor) -> None:
    count = len(weights)
    sky.narrow(1, into, count).addcmul_(box.narrow(1, start, count), weights)


@dataclass(frozen=True)
class Layout:
    geometry: Geometry
    nodes: list[Node]
    """Those that the sky takes a share of, in order of rising redshift."""
    hubble_per_mpc: Tensor
    """H / c at each slice."""


@lru_cache(maxsize=8)
def layout(request: Request, settings: Settings, device: torch.device) -> Layout:
    cosmology, cells = settings.cosmology, request.cells
    if request.slices:
        cone = request.cone(cosmology)
        redshifts, node_redshifts = cone.redshifts, cone.nodes(settings.node_step)[::-1]
        distances = distance_mpc(cosmology, node_redshifts)
        # A slice is interpolated, linearly in distance, between the nodes on either side.
        shares = [np.interp(cone.distances_mpc, distances, one) for one in np.eye(len(distances))]
        box_slices = cone.box_slices
    else:
        redshifts, node_redshifts = np.full(cells, request.redshift), (request.redshift,)
        shares, box_slices = [np.ones(cells)], np.arange(cells)
    nodes = [
        Node.sharing(redshift, torch.from_numpy(share).float().to(device), box_slices, cells)
        for redshift, share in zip(node_redshifts, shares, strict=True)
        if share.any()
    ]
    shape = (cells, cells, len(redshifts))
    geometry = Geometry(shape, request.cell_mpc, tuple(redshifts.tolist()), cosmology)
    hubble = torch.from_numpy(hubble_per_mpc(cosmology, redshifts)).float().to(device)
    return Layout(geometry, nodes, hubble)
