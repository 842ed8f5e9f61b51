"""The brightness-temperature cube that every step takes and returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from eorml.cosmology import frequency_mhz, hubble_per_mpc, planck, redshifts_at
from eorml.geometry import Filter, Geometry
from eorml.observables import Observable
from eorml.plumbing import native
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.dependencies import is_quantity
from eorml.plumbing.errors import InputError

if TYPE_CHECKING:
    from astropy.cosmology import FLRW

# Wide enough for redshifts worked out in another common cosmology.
SPACING_TOLERANCE = 0.06


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Cube:
    """21-cm brightness on cubic comoving cells: a coeval box or a light cone, or a batch of them.

    Args:
        brightness_mk: (..., x, y, line of sight), an array or a tensor. It is not copied. Or
            21cmFAST's `Coeval` or `LightCone`, which needs no other argument.
        cell_mpc: the side of a cell, comoving and without h.
        redshifts: one number for a coeval box; for a light cone, one for each slice, rising.
        neutral_fraction: the truth, where a simulator knows it. No summary reads it.
        spin_temperature_k: another truth, in the same shape.
        observables: what else the simulator knows, by name: each an `Observable`, or one number
            for each sky.
        cosmology: an astropy cosmology; by default 21cmFAST's Planck 2018.
        filters: the `Telescope` and `Wedge` steps that the data have already been through.
    """

    brightness_mk: Tensor
    neutral_fraction: Tensor | None
    spin_temperature_k: Tensor | None
    observables: Mapping[str, Observable]
    geometry: Geometry

    def __init__(
        self,
        brightness_mk: Any,
        cell_mpc: float | None = None,
        redshifts: Any = None,
        *,
        neutral_fraction: Any = None,
        spin_temperature_k: Any = None,
        observables: Mapping[str, Any] | None = None,
        cosmology: FLRW | None = None,
        filters: tuple[Filter, ...] = (),
    ) -> None:
        if native.is_native(brightness_mk):
            if any(one is not None for one in (cell_mpc, redshifts, neutral_fraction, cosmology)):
                raise InputError("21cmFAST's objects know their own grid; give the object alone")
            found = native.unpacked(brightness_mk)
            brightness_mk, neutral_fraction = found.brightness_mk, found.neutral_fraction
            spin_temperature_k = found.spin_temperature_k
            cell_mpc, cosmology = found.cell_mpc, found.cosmology
            redshifts = found.redshift or redshifts_at(cosmology, found.distances_mpc)
        if cell_mpc is None or redshifts is None:
            raise InputError("a Cube of an array needs cell_mpc and redshifts; give both")
        brightness = as_tensor(_in_unit(brightness_mk, "mK"), "brightness_mk")
        if brightness.ndim < 3 or 0 in brightness.shape:
            raise InputError(
                f"brightness_mk has shape {tuple(brightness.shape)}; "
                "give an array of shape (..., x, y, line of sight)"
            )
        cell_mpc = float(_in_unit(cell_mpc, "Mpc"))
        if not 0 < cell_mpc < np.inf:
            raise InputError(f"cell_mpc must be a positive number, not {cell_mpc}")
        if not all(isinstance(step, Filter) for step in filters):
            raise InputError("filters is a tuple of Telescope and Wedge steps, such as (wedge,)")
        x, y, slices = brightness.shape[-3:]
        by_slice = _checked_redshifts(redshifts, slices, cell_mpc, cosmology)
        geometry = Geometry((x, y, slices), cell_mpc, by_slice, cosmology, tuple(filters))
        vars(self).update(
            brightness_mk=brightness,
            neutral_fraction=_truth(neutral_fraction, "neutral_fraction", brightness),
            spin_temperature_k=_truth(spin_temperature_k, "spin_temperature_k", brightness),
            observables={
                name: _observable(value, name, brightness)
                for name, value in (observables or {}).items()
            },
            geometry=geometry,
        )

    @classmethod
    def on(
        cls,
        geometry: Geometry,
        brightness_mk: Tensor,
        neutral_fraction: Tensor | None = None,
        spin_temperature_k: Tensor | None = None,
        observables: Mapping[str, Observable] | None = None,
    ) -> Cube:
        """A cube on a geometry that is already known to be right; nothing is checked."""
        cube = object.__new__(cls)
        vars(cube).update(
            brightness_mk=brightness_mk,
            neutral_fraction=neutral_fraction,
            spin_temperature_k=spin_temperature_k,
            observables=observables or {},
            geometry=geometry,
        )
        return cube

    @classmethod
    def stack(cls, cubes: Sequence[Cube]) -> Cube:
        """A batch of cubes that share a geometry."""
        return cls._joined(cubes, torch.stack)

    @classmethod
    def concatenate(cls, batches: Sequence[Cube]) -> Cube:
        """Batches that share a geometry, end to end."""
        return batches[0] if len(batches) == 1 else cls._joined(batches, torch.cat)

    @classmethod
    def _joined(cls, cubes: Sequence[Cube], join: Callable[[list[Tensor]], Tensor]) -> Cube:
        """A truth is kept only if every cube has it."""
        first = cubes[0]
        if other := next((cube for cube in cubes if cube.geometry != first.geometry), None):
            raise InputError(
                f"a batch shares one grid, redshift, cosmology and filtering, but {first} and "
                f"{other} do not; take them one at a time"
            )
        fields: list[Any] = [
            None if any(field is None for field in same) else join(list(same))
            for same in zip(*(cube._fields for cube in cubes), strict=True)
        ]
        observables = {}
        for name, example in first.observables.items():
            each = [cube.observables[name] for cube in cubes if name in cube.observables]
            if len(each) == len(cubes) and all(one.axes == example.axes for one in each):
                observables[name] = replace(example, values=join([one.values for one in each]))
        return cls.on(first.geometry, fields[0], fields[1], fields[2], observables)

    @property
    def _fields(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.brightness_mk, self.neutral_fraction, self.spin_temperature_k

    @property
    def cell_mpc(self) -> float:
        return self.geometry.cell_mpc

    @property
    def redshifts(self) -> np.ndarray:
        """The redshift of each slice; all equal in a coeval box."""
        return np.array(self.geometry.redshifts)

    @property
    def frequencies_mhz(self) -> np.ndarray:
        return frequency_mhz(self.geometry.redshifts)

    @property
    def cosmology(self) -> FLRW:
        return self.geometry.cosmology

    @property
    def filters(self) -> tuple[Filter, ...]:
        """The steps that have removed modes, in order."""
        return self.geometry.filters

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.brightness_mk.shape[:-3])

    def with_brightness(self, brightness_mk: Any, filtered_by: Filter | None = None) -> Cube:
        """The same sky after a step, which passes itself as `filtered_by` if it removes modes."""
        brightness = as_tensor(_in_unit(brightness_mk, "mK"), "brightness_mk")
        if brightness.shape != self.brightness_mk.shape:
            raise InputError(
                f"the new brightness has shape {tuple(brightness.shape)}, not "
                f"{tuple(self.brightness_mk.shape)}; build a new Cube to change the grid"
            )
        filters = self.filters if filtered_by is None else (*self.filters, filtered_by)
        geometry = replace(self.geometry, filters=filters)
        return Cube.on(
            geometry, brightness, self.neutral_fraction, self.spin_temperature_k, self.observables
        )

    def observed(self) -> Cube:
        """The cube without its truth."""
        return Cube.on(self.geometry, self.brightness_mk)

    def section(self, slices: slice) -> Cube:
        """A stretch of the line of sight."""
        if slices.step not in (None, 1):
            raise InputError("a section takes consecutive slices; leave out the step")
        return self._mapped(lambda field: field[..., slices], self.geometry.section(slices))

    def to(self, device: str | torch.device) -> Cube:
        return self._mapped(lambda values: values.to(device))

    def __getitem__(self, index: Any) -> Cube:
        """Members of a batch."""
        if not self.batch_shape or isinstance(index, tuple):
            raise InputError("an index picks from a batch; for voxels, index .brightness_mk")
        return self._mapped(lambda values: values[index])

    def _mapped(self, change: Callable[[Tensor], Tensor], section: Geometry | None = None) -> Cube:
        """With every field changed. Observables change too, unless the change is a section."""
        neutral, spin = (None if truth is None else change(truth) for truth in self._fields[1:])
        observables = {
            name: one if section else replace(one, values=change(one.values))
            for name, one in self.observables.items()
        }
        geometry = section or self.geometry
        return Cube.on(geometry, change(self.brightness_mk), neutral, spin, observables)

    def __repr__(self) -> str:
        low, high = self.geometry.redshifts[0], self.geometry.redshifts[-1]
        span = f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"
        steps = "".join(f", after {type(step).__name__}" for step in self.filters)
        shape = tuple(self.brightness_mk.shape)
        return f"Cube({shape}, cells of {self.cell_mpc:.4g} Mpc, z = {span}{steps})"


def require_cube(value: Any, what: str) -> Cube:
    """Refuse anything but a `Cube`, as the input of a step or the result of a user's code."""
    if not isinstance(value, Cube):
        raise InputError(
            f"{what} must be a Cube, not {type(value).__name__}; make one with "
            "Cube(array, cell_mpc, redshifts), or in a step with cube.with_brightness(array)"
        )
    return value


def _truth(values: Any, name: str, brightness: Tensor) -> Tensor | None:
    if values is None:
        return None
    truth = as_tensor(values, name)
    if truth.shape != brightness.shape:
        raise InputError(
            f"{name} has shape {tuple(truth.shape)}; "
            f"give it that of brightness_mk, {tuple(brightness.shape)}"
        )
    return truth


def _observable(given: Any, name: str, brightness: Tensor) -> Observable:
    values, axes = (given.values, given.axes) if isinstance(given, Observable) else (given, {})
    values = as_tensor(values, name)
    axes = {axis: tuple(map(float, grid)) for axis, grid in axes.items()}
    shape = (*brightness.shape[:-3], *map(len, axes.values()))
    if values.shape != shape:
        raise InputError(
            f"the observable '{name}' has shape {tuple(values.shape)}, not {shape}; "
            "give a history as Observable(values, {'redshift': redshifts})"
        )
    if any((np.diff(grid) <= 0).any() for grid in axes.values()):
        raise InputError(f"the axes of the observable '{name}' must rise; sort them and its values")
    return Observable(values, axes)


def _in_unit(value: Any, unit: str) -> Any:
    return value.to_value(unit) if is_quantity(value) else value


def _checked_redshifts(
    redshifts: Any, slices: int, cell_mpc: float, cosmology: FLRW | None
) -> tuple[float, ...]:
    z = as_tensor(redshifts, "redshifts").double().cpu().numpy().ravel()
    if z.size not in (1, slices):
        raise InputError(
            f"redshifts has {z.size} values but the last axis has {slices} slices; give one "
            "for each slice, or a single number for a coeval box"
        )
    if z.min() <= 0:
        raise InputError(f"redshifts must be positive, not {z.min():g}")
    if (z == z[0]).all():
        return (float(z[0]),) * slices
    if (np.diff(z) <= 0).any():
        raise InputError("redshifts must rise along the last axis; flip both it and them")
    # Spacings are averaged over an eighth of the cone, so that rounded redshifts pass.
    span = max(1, slices // 8)
    middle = (z[span:] + z[:-span]) / 2
    spacing = (z[span:] - z[:-span]) / span / hubble_per_mpc(cosmology or planck(), middle)
    if np.abs(spacing / cell_mpc - 1).max() > SPACING_TOLERANCE:
        raise InputError(
            f"these redshifts put the slices {spacing.min():.3g} to {spacing.max():.3g} Mpc apart, "
            f"but cell_mpc is {cell_mpc:g}; resample the line of sight to cubic cells, whose "
            f"redshifts are eorml.slice_redshifts({z[0]:g}, slices, {cell_mpc:g})"
        )
    return tuple(z.tolist())
