"""The sources in each shell, as 21cmFAST 4.1 finds them.

A shell forms stars as the whole sphere inside it does: the node's density is smoothed over that
sphere and scaled back to the shell's redshift. Neighbouring shells are then so alike that all but
the first ten are worked out in pairs, each with the mean of its two filters.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from eorml import fourier
from eorml.sky.fast import collapse, fused
from eorml.sky.fast.dawn.background import Background
from eorml.sky.fast.dawn.cellwise import cell_formula, clip
from eorml.sky.fast.dawn.matter import CACHED_NODES, Box, Moment
from eorml.sky.fast.dawn.radiation import Blend, Surroundings
from eorml.sky.fast.dawn.shells import Shells, radii_mpc, shells_at, top_hats
from eorml.sky.fast.dawn.sources import Yields
from eorml.sky.fast.fused import at_least
from eorml.sky.ranges import CELL_RADIUS

LEVELS = 256
MASS_NODES = 48
ALONE, TOGETHER = 10, 2
"""How many shells stand alone, and how many of those beyond make a group."""
WIDEST_MPC = 200.0
"""A wider sphere has the haloes of this one, as both have hardly any variance of their own."""


class Spheres(Surroundings):
    def __init__(self, box: Box, sources: Tensor, t_star: Tensor) -> None:
        self.box, self.t_star = box, t_star
        self.stars = Yields.of_stars(box.settings, sources, _groups(box).grid)

    def visit(self, node: Moment) -> None:
        """Nothing is remembered from node to node."""

    def star_formation(self, shells: Shells) -> Tensor:
        hubble = Background.of(self.box.settings).hubble(shells.redshifts)
        return self.stars.mean(shells.redshifts) * hubble / self.t_star[:, None]

    def summed(self, node: Moment, shells: Shells, blend: Blend) -> Tensor:
        weights = blend.weights
        haloes, masses, _ = _tables(self.box, node.redshift)
        histograms, entries = node.shared("spheres", lambda: _entries(node))
        stars = self.stars.regional(haloes, node.redshift)
        # 21cmFAST fixes the mean of the stellar share, not that of the star formation.
        relative = masses * stars / (stars * histograms).sum(-1, keepdim=True)
        own_weights = (weights @ _groups(self.box).members).permute(2, 0, 1)
        rows, sums = weights.shape[:2]
        # (shells, levels, rows, sums)
        terms = (
            relative.clamp_(1e-12, 1e12).mT.contiguous()[..., None]
            * own_weights.contiguous()[:, None]
        )
        if histograms.shape[1] > 1:
            apart = terms.movedim(2, 0).reshape(-1, sums)
            return embedding_bag(entries, apart, mode="sum").view(rows, -1, sums).mT
        # Rows that share a seed read the same entries, so their terms stand side by side.
        together = terms.reshape(-1, rows * sums)
        return embedding_bag(entries, together, mode="sum").T.unflatten(0, (rows, sums))


@dataclass(frozen=True)
class _Groups:
    """Neighbouring shells that are worked out as one."""

    members: Tensor
    """(shells, groups): 1 where a shell is in a group."""
    averaging: np.ndarray
    """(groups, shells): each member's share of its group's thickness."""
    grid: collapse.Scales
    windows: Tensor
    """(groups, x, y, z / 2)"""


@lru_cache(maxsize=1)
def _groups(box: Box) -> _Groups:
    radii = radii_mpc(box)
    shells = np.arange(len(radii))
    group = np.where(shells < ALONE, shells, ALONE + (shells - ALONE) // TOGETHER)
    members = np.eye(group[-1] + 1)[group]
    averaging = members.T * np.diff(radii, prepend=0)
    averaging /= averaging.sum(1, keepdims=True)
    typical = (averaging @ radii).clip(max=WIDEST_MPC)
    windows, squared_modes = top_hats(box, radii)
    # The first shell is the cell itself, unless rounding makes 21cmFAST take it to be larger.
    side = np.float32(box.side_mpc)
    if CELL_RADIUS * float(side) / box.cells <= CELL_RADIUS * float(side / np.float32(box.cells)):
        windows[0] = 1
    return _Groups(
        box.tensor(members).float(),
        averaging,
        collapse.scales_at(box.settings.tables, typical, MASS_NODES),
        box.tensor(averaging @ windows).float()[:, squared_modes],
    )


@lru_cache(maxsize=CACHED_NODES)
def _tables(box: Box, redshift: float) -> tuple[collapse.Haloes, Tensor, np.ndarray]:
    """Each shell's haloes, the 1 + δ of each level, and its growth factor over the node's."""
    tables, groups = box.settings.tables, _groups(box)
    growth = np.array(
        [tables.growth(z) for z in groups.averaging @ shells_at(box, redshift).centres]
    )
    haloes = collapse.haloes_in(tables, groups.grid, growth, box.device, LEVELS - 1)
    masses = 1 + haloes.lowest[:, None] + haloes.span[:, None] * np.linspace(0, 1, LEVELS)
    return haloes, box.tensor(masses[:, None]).float(), growth / tables.growth(redshift)


@dataclass(frozen=True)
class _Smoothed:
    levels: Tensor
    """(seeds, cells, shells), uint8: the nearest entry of each shell's table."""
    histograms: Tensor
    """(shells, seeds, levels)"""

    @property
    def nbytes(self) -> int:
        return self.levels.nbytes + self.histograms.nbytes


def _entries(node: Moment) -> tuple[Tensor, Tensor]:
    """The histograms, and each cell's places in a table of (seeds, shells, levels)."""
    smoothed = node.matter.kept(("spheres", node.redshift), lambda: _smooth(node))
    seeds, _, shells = smoothed.levels.shape
    starts = torch.arange(seeds * shells, dtype=torch.int32, device=node.density.device) * LEVELS
    entries = smoothed.levels.int().add_(starts.view(seeds, 1, shells))
    return smoothed.histograms, entries.flatten(0, 1)


def _smooth(node: Moment) -> _Smoothed:
    box, density = node.matter.box, node.density
    windows, (haloes, _, growth) = _groups(box).windows, _tables(box, node.redshift)
    levels = density.new_empty(len(density), box.cells**3, len(windows), dtype=torch.uint8)
    counts = density.new_zeros(len(windows), len(density), LEVELS)
    spectrum = torch.fft.rfftn(density, dim=fourier.SPACE, norm="forward")
    for group, window in enumerate(windows):
        field = torch.fft.irfftn(spectrum * window, density.shape[1:], fourier.SPACE, "forward")
        per_density = (LEVELS - 1) / haloes.span[group]
        slope, offset = growth[group] * per_density, 0.5 - haloes.lowest[group] * per_density
        _count(field.flatten(2), levels, group, counts[group], float(slope), float(offset))
    return _Smoothed(levels, counts / box.cells**3)


@cell_formula
def _level(density: Any, slope: Any, offset: Any) -> Tensor:
    return clip(at_least(density, -1.0) * slope + offset, 0.0, 255.0)


@fused.loop
def _count_loop(
    field: np.ndarray,
    levels: np.ndarray,
    group: int,
    counts: np.ndarray,
    slope: float,
    offset: float,
) -> None:
    seeds, planes, cells = field.shape
    plane, scale, shift = np.empty(cells, np.uint8), np.float32(slope), np.float32(offset)
    for seed in range(seeds):
        # Neighbours often share a level. Counting them apart saves each from waiting for the last.
        tallies = np.zeros((4, LEVELS), np.int32)
        for x in range(planes):
            for i in range(cells):
                plane[i] = np.int32(_level(field[seed, x, i], scale, shift))
            for i in range(cells):
                levels[seed, np.uint64(x * cells + i), group] = plane[i]
                tallies[i & 3, plane[i]] += 1
        for level in range(LEVELS):
            counts[seed, level] = (
                tallies[0, level] + tallies[1, level] + tallies[2, level] + tallies[3, level]
            )


@fused.on_cpu(_count_loop)
def _count(
    field: Tensor, levels: Tensor, group: int, counts: Tensor, slope: float, offset: float
) -> None:
    """From (seeds, x, y × z) densities, fill in a group's levels and how many cells have each."""
    level = _level(field, slope, offset).long()
    levels[..., group] = level.flatten(1)
    # A histogram for each plane keeps a GPU's threads from queueing at the same bins.
    planes = field.new_zeros(*level.shape[:2], LEVELS)
    counts.copy_(planes.scatter_add_(2, level, field.new_ones(1).expand_as(level)).sum(1))
