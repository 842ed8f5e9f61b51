"""Summaries at and around one θ: what Fisher matrices, MOPED and the IMNN are made from."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from eorml.campaign.observed import GridAndFilters
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError

WIDEST_STEP = 1.5  # In standard deviations of the data. Past it, curvature passes for information.


@runtime_checkable
class Table(Protocol):
    """An array that may be on the disk, such as a memory map or an HDF5 dataset."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, key: Any) -> Any: ...


@dataclass(frozen=True)
class Picked:
    """Some rows and columns of a table that may be on the disk, read when they are indexed."""

    table: Tensor
    rows: Tensor
    columns: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape, len(self.columns))

    def __getitem__(self, key: Any) -> Tensor:
        return self.table[self.rows[key]][..., self.columns]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)


@dataclass(frozen=True)
class Differences:
    """Simulations for one Fisher matrix. `skies()` and `pairs()` read them as tensors.

    The arrays may be memory-mapped. Their last axis may also be the three axes of maps.
    """

    fiducial: Any
    """(skies, entries) at θ."""
    plus: Any
    """(parameters, pairs, entries) at θ + step in each parameter."""
    minus: Any
    """The same at θ − step, pair by pair on the same sky and noise."""
    steps: Any
    names: tuple[str, ...] = ()
    summary: Any = None
    """What made the entries from a cube."""
    sky_seeds: Any = field(default=(), repr=False)
    observed: GridAndFilters | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, table in (
            ("fiducial", self.fiducial),
            ("plus", self.plus),
            ("minus", self.minus),
        ):
            if isinstance(table, list | tuple):
                object.__setattr__(self, name, as_tensor(table, name))
            elif not isinstance(table, Table):
                raise InputError(
                    f"{name} must be an array of summaries, not {type(table).__name__}"
                )
        steps = as_tensor(self.steps, "steps").double().cpu().flatten()
        names = tuple(self.names or (f"parameter {i}" for i in range(len(steps))))
        object.__setattr__(self, "steps", steps)
        object.__setattr__(self, "names", names)
        shapes = [tuple(one.shape) for one in (self.fiducial, self.plus, self.minus)]
        wanted = (len(steps), *shapes[1][1:2], *shapes[0][1:])
        if len(shapes[0]) < 2 or 0 in wanted or not shapes[1] == shapes[2] == wanted:
            raise InputError(
                f"fiducial, plus and minus have shapes {shapes}, with {len(steps)} steps; give "
                "(skies, entries), twice (parameters, pairs, entries), and (parameters,)"
            )
        if (steps <= 0).any():
            raise InputError("steps must be positive, with plus at θ + step and minus at θ − step")
        if len(names) != len(steps):
            raise InputError(f"{len(names)} names were given for {len(steps)} parameters")

    def skies(self, rows: Any = slice(None)) -> Tensor:
        """(skies, entries)"""
        return as_tensor(self.fiducial[rows], "fiducial").flatten(1).cpu()

    def pairs(self, rows: Any = slice(None)) -> Tensor:
        """(2, parameters, pairs, entries): plus, and then minus."""
        sides = [as_tensor(self.plus[:, rows], "plus"), as_tensor(self.minus[:, rows], "minus")]
        return torch.stack(sides).flatten(3).cpu()


def require_differences(value: Any, what: str) -> None:
    if not isinstance(value, Differences):
        raise InputError(
            f"{what} must be Differences, not {type(value).__name__}; make them with "
            "simulate_differences(...).of(), or Differences(fiducial, plus, minus, steps)"
        )


def slopes(pairs: Tensor, steps: Tensor) -> Tensor:
    """(parameters, pairs, entries) central differences."""
    return (pairs[0].double() - pairs[1].double()) / (2 * steps.to(pairs.device)[:, None, None])


def whitener(fiducial: Tensor) -> Tensor:
    """(entries, rank): a map to unit sample covariance, dropping what is constant or repeated."""
    centred = fiducial.double() - fiducial.double().mean(0)
    spread = centred.std(0).where((fiducial != fiducial[0]).any(0), torch.inf)
    triangle = torch.linalg.qr(centred / spread, mode="r").R
    _, singular, directions = torch.linalg.svd(triangle, full_matrices=False)
    kept = (
        singular > 10 * torch.finfo(fiducial.dtype).eps * max(1, len(spread) ** 0.5) * singular[0]
    )
    return (directions[kept].T / singular[kept]) * (len(fiducial) - 1) ** 0.5 / spread[:, None]
