"""Everything about a cube except its values."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch
from torch import Tensor

from eorml.cosmology import planck

if TYPE_CHECKING:
    from astropy.cosmology import FLRW


@runtime_checkable
class Filter(Protocol):
    """A step that removes Fourier modes, and can say which."""

    def kept_modes(self, geometry: Geometry) -> Tensor:
        """A mask that broadcasts over `rfftn` of a cube with this geometry."""


@dataclass(frozen=True)
class Geometry:
    """A hashable grid, so that masks, bins and uv maps are computed once for each."""

    shape: tuple[int, int, int]
    cell_mpc: float
    redshifts: tuple[float, ...]
    """One for each slice along the line of sight; all equal in a coeval box."""
    own_cosmology: FLRW | None = field(default=None, hash=False)
    """None stands for the default one."""
    filters: tuple[Filter, ...] = ()
    cut_from: tuple[float, ...] | None = None
    """For a section of a filtered light cone, the redshifts of the whole cone."""

    def __post_init__(self) -> None:
        if (given := self.own_cosmology) is not None and (given is planck() or given == planck()):
            object.__setattr__(self, "own_cosmology", None)

    @property
    def cosmology(self) -> FLRW:
        return self.own_cosmology or planck()

    @property
    def is_light_cone(self) -> bool:
        return self.redshifts[0] != self.redshifts[-1]

    @property
    def redshift(self) -> float:
        """The redshift half way along the line of sight."""
        slices = len(self.redshifts)
        return (self.redshifts[(slices - 1) // 2] + self.redshifts[slices // 2]) / 2

    @property
    def voxels(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]

    @property
    def volume_mpc3(self) -> float:
        return self.voxels * self.cell_mpc**3

    @property
    def outline(self) -> list[float]:
        """The shape, the cell's size, and the first and last redshifts."""
        return [*self.shape, self.cell_mpc, self.redshifts[0], self.redshifts[-1]]

    def section(self, slices: slice) -> Geometry:
        """The geometry of a stretch of the line of sight."""
        redshifts = self.redshifts[slices]
        whole = self.cut_from
        if self.filters and self.is_light_cone and redshifts != self.redshifts:
            whole = whole or self.redshifts
        shape = (*self.shape[:2], len(redshifts))
        return replace(self, shape=shape, redshifts=redshifts, cut_from=whole)

    def unfiltered(self) -> Geometry:
        """The grid alone."""
        return replace(self, filters=(), cut_from=None)

    def kept_modes(self) -> Tensor:
        """Which `rfftn` modes survive every filter. The mean is never counted as a mode."""
        kept = torch.ones(*self.shape[:2], self.shape[2] // 2 + 1, dtype=torch.bool)
        kept[0, 0, 0] = False
        for step in self.filters:
            kept &= step.kept_modes(self)
        return kept
