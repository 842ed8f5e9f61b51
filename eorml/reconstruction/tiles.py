"""A light cone goes through a network in overlapping tiles, each treated as a periodic box."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from eorml import fourier
from eorml.geometry import Geometry
from eorml.reconstruction.modes import tile_margin

LONGEST_TILE_MPC = 400.0  # The noise and the wedge are taken as constant within a tile.


@dataclass(frozen=True)
class Tile:
    start: int
    source: Tensor
    """The cube's slice for each of the tile's. Past its ends, a cone is mirrored."""
    geometry: Geometry
    share: Tensor
    """The weight of each slice where tiles are blended."""

    def cut(self, field: Tensor) -> Tensor:
        return field[..., self.source] if self.geometry.is_light_cone else field


def tiles(geometry: Geometry) -> list[Tile]:
    """Evenly spaced tiles of 64 or 128 slices; or for a box, the box itself."""
    slices = geometry.shape[2]
    length = 128 if 128 * geometry.cell_mpc <= LONGEST_TILE_MPC and slices > 64 else 64
    margin = tile_margin(length)
    count = math.ceil(slices / (length - 2 * margin))
    spaced = np.linspace(-margin, slices + margin - length, count).round().astype(int).tolist()
    return tiles_at(geometry, spaced if count > 1 else [(slices - length) // 2], length, margin)


def tiles_at(geometry: Geometry, starts: Sequence[int], length: int, margin: int) -> list[Tile]:
    slices = geometry.shape[2]
    if not geometry.is_light_cone:
        return [Tile(0, torch.arange(slices), geometry, torch.ones(slices))]
    position = torch.arange(length) + 0.5
    # Neighbours cross over within half a margin of where their cores meet.
    share = (torch.minimum(position, length - position) / margin - 0.5).clamp(0, 1)
    made = []
    for start in starts:
        source = fourier.reflected(torch.arange(start, start + length), slices)
        redshifts = tuple(sorted(geometry.redshifts[index] for index in source.tolist()))
        shape = (*geometry.shape[:2], length)
        made.append(Tile(start, source, replace(geometry, shape=shape, redshifts=redshifts), share))
    return made


def blended(parts: Sequence[Tile], fields: Iterable[Tensor], slices: int) -> Tensor:
    """The cube's fields from each tile's, whose last axis is the line of sight."""
    total, weights = None, torch.zeros(slices)
    for tile, field in zip(parts, fields, strict=True):
        if not tile.geometry.is_light_cone:
            return field
        if total is None:
            total = field.new_zeros(*field.shape[:-1], slices)
        inside = slice(max(0, -tile.start), slices - tile.start)
        share = tile.share[inside]
        into = slice(max(0, tile.start), max(0, tile.start) + len(share))
        total[..., into].addcmul_(field[..., inside], share.to(field))
        weights[into] += share
    assert total is not None
    return total.div_(weights.to(total))


def mirror_images(geometry: Geometry, count: int, *, keep_time: bool) -> list[tuple[int, ...]]:
    """The axes to flip, counted from the end. `keep_time` never reverses a light cone."""
    images = [(), (-3, -2, -1), (-3, -2), (-1,), (-3,), (-2, -1), (-2,), (-3, -1)]
    if keep_time and geometry.is_light_cone:
        images = [axes for axes in images if -1 not in axes]
    return images[:count]


def mirrored_mask(mask: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Weights of `rfftn` modes, for the field flipped along these axes.

    Mirroring the line of sight is, for a real field, mirroring both sky axes of its modes.
    """
    across = tuple(axis for axis in (-3, -2) if (axis in axes) != (-1 in axes))
    return fourier.mirrored(mask, across) if across else mask
