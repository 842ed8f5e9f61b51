"""The cube itself on a coarser grid, for neural compressors."""

from functools import lru_cache
from typing import ClassVar

import torch
from torch import Tensor

from eorml.geometry import Geometry
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Count
from eorml.protocols import Bins
from eorml.summaries.base import Statistic, grid_of


class Maps(Statistic):
    """The mean brightness in mK in each cell of a coarser grid, flattened in C order.

    Coarse cells need not hold a whole number of voxels. After a wedge the signal lies at high k∥,
    so keep the line of sight fine. Bins: the centres `x_mpc`, `y_mpc` and `depth_mpc`.
    """

    kind: ClassVar[str] = "maps"
    shape: tuple[Count, Count, Count]
    """Of each section's map."""

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        (x, y, z), bins = _plan(geometry, self.shape, fields[0].device, fields[0].dtype)
        maps = torch.bmm(x.expand(len(fields[0]), -1, -1), fields[0].flatten(2))
        # The rounding of small matrix products depends on the batch; double precision hides it.
        return (y @ maps.double().unflatten(2, geometry.shape[1:]) @ z.T).flatten(1), bins


@lru_cache(maxsize=16)
def _plan(
    geometry: Geometry, shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype
) -> tuple[list[Tensor], Bins]:
    sizes = list(zip(geometry.shape, shape, strict=True))
    if any(coarse > fine for fine, coarse in sizes):
        raise InputError(f"shape {shape} is finer than the section's, {geometry.shape}")
    x, y, z = ((torch.arange(n) + 0.5) * geometry.cell_mpc * fine / n for fine, n in sizes)
    along_x, *others = (_shares(fine, coarse).to(device) for fine, coarse in sizes)
    return [along_x.to(dtype), *others], grid_of(x_mpc=x, y_mpc=y, depth_mpc=z)


def _shares(fine: int, coarse: int) -> Tensor:
    """(coarse, fine): the share of each coarse cell that each voxel fills."""
    edges = torch.linspace(0, fine, coarse + 1, dtype=torch.float64)
    return (edges[:, None] - torch.arange(fine)).clamp(0, 1).diff(dim=0) * coarse / fine
