"""What our own summaries share: batches, and sections of a light cone."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import AfterValidator, model_validator
from torch import Tensor

from eorml.cosmology import frequency_mhz
from eorml.cube import Cube, require_cube
from eorml.geometry import Geometry
from eorml.plumbing.arrays import require_finite
from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Count, Edges, Record
from eorml.protocols import Bins, Measurement, Summary


def at_most(count: int) -> AfterValidator:
    """Refuses a longer list of bins or scales before any work is done on it."""

    def check(values: tuple[float, ...]) -> tuple[float, ...]:
        if len(values) > count:
            raise ValueError(f"give at most {count:,} values, not {len(values):,}")
        return values

    return AfterValidator(check)


BinEdges = Annotated[Edges, at_most(1001)]


class Statistic(Record, Summary):
    """A summary of a whole cube, or of each section of a light cone in turn."""

    kind: ClassVar[str]
    """Its name in a recipe."""

    chunks: Count | None = None
    """Cut a light cone into this many sections of equal length."""
    redshift_edges: Edges | None = None
    """Or cut it at these redshifts."""
    frequency_edges_mhz: Edges | None = None
    """Or at these frequencies. Sections always come in order of rising redshift."""

    @model_validator(mode="after")
    def _one_cut(self) -> Self:
        if sum(map(bool, (self.chunks, self.redshift_edges, self.frequency_edges_mhz))) > 1:
            raise InputError("give only one of chunks, redshift_edges and frequency_edges_mhz")
        return self

    @property
    def sections(self) -> int:
        return self.chunks or len(self.redshift_edges or self.frequency_edges_mhz or (0, 1)) - 1

    def __call__(self, cube: Cube) -> Measurement:
        return self._over_sections(cube)

    def _measure(self, geometry: Geometry, *fields: Tensor) -> tuple[Tensor, Bins]:
        """(batch, entries) values and their bins, from (batch, x, y, slices) brightness."""
        raise NotImplementedError

    def _copies(self) -> int:
        """Roughly how many times the usual memory `_measure` needs for each cube."""
        return 1

    def _over_sections(self, *cubes: Cube) -> Measurement:
        geometry = require_cube(cubes[0], "a summary's input").geometry
        fields = [cube.brightness_mk.reshape(-1, *geometry.shape) for cube in cubes]
        for brightness in fields:
            require_finite(brightness, "brightness_mk")
        values, bins = [], []
        cut = (self.chunks, self.redshift_edges, self.frequency_edges_mhz)
        for slices, section in _sections(geometry, *cut):
            results = [
                self._measure(section, *(brightness[part, ..., slices] for brightness in fields))
                for part in _parts(
                    len(fields[0]), section.voxels * self._copies(), fields[0].device
                )
            ]
            values.append(torch.cat([result[0] for result in results]))
            redshift = torch.full(values[-1].shape[1:], section.redshift, dtype=torch.float64)
            bins.append(results[0][1] | {"redshift": redshift})
        joined = torch.cat(values, -1).to(fields[0].dtype).reshape(*cubes[0].batch_shape, -1)
        columns = {name: torch.cat([section[name] for section in bins]) for name in bins[0]}
        return Measurement(joined, columns, self)


def _parts(batch: int, voxels: int, device: torch.device) -> list[slice]:
    """Runs of a batch's members that are measured together, which bounds the memory."""
    step = max(1, (2**20 if device.type == "cpu" else 2**25) // voxels)
    return [slice(start, start + step) for start in range(0, batch, step)]


@lru_cache(maxsize=32)
def _sections(
    geometry: Geometry,
    chunks: int | None,
    redshift_edges: tuple[float, ...] | None,
    frequency_edges_mhz: tuple[float, ...] | None,
) -> list[tuple[slice, Geometry]]:
    slices, z = geometry.shape[2], np.array(geometry.redshifts)
    if (chunks or 1) == 1 and not redshift_edges and not frequency_edges_mhz:
        return [(slice(None), geometry)]
    if not geometry.is_light_cone:
        raise InputError("sections need a light cone, and this is a coeval box; leave them out")
    if chunks:
        # Equal lengths give every section the same k∥; the few slices left over are not used.
        bounds = np.arange(min(chunks, slices) + 1) * (slices // chunks)
    else:
        name = "redshift_edges" if redshift_edges else "frequency_edges_mhz"
        edges = np.array(
            redshift_edges or frequency_mhz(0) / np.array(frequency_edges_mhz)[::-1] - 1
        )
        if edges[0] < 2 * z[0] - z[1] or edges[-1] > 2 * z[-1] - z[-2]:
            raise InputError(
                f"{name} reach past the light cone, which spans z = {z[0]:.3f} to {z[-1]:.3f} "
                f"({frequency_mhz(z[-1]):.2f} to {frequency_mhz(z[0]):.2f} MHz); narrow them"
            )
        bounds = z.searchsorted(edges - 1e-9)
    if np.diff(bounds).min() < 2:
        raise InputError(f"a section has under 2 of the {slices} slices; use fewer, longer ones")
    cuts = [slice(int(low), int(high)) for low, high in pairwise(bounds)]
    return [(cut, geometry.section(cut)) for cut in cuts]


def grid_of(**axes: Any) -> Bins:
    """Bins for every combination of the axes' values, the last axis varying fastest."""
    values = [torch.as_tensor(np.asarray(axis)) for axis in axes.values()]
    columns = torch.meshgrid([torch.arange(len(axis)) for axis in values], indexing="ij")
    return {name: axis[at.flatten()] for name, axis, at in zip(axes, values, columns, strict=True)}


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """A normalised statistic, taken as zero for a uniform cube such as a fully ionised one."""
    return numerator / denominator.where(denominator > 0, torch.inf)
