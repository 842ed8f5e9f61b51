"""What eorml asks of a sky, a step and a summary.

Ours implement these classes. A user's plain callable is wrapped once, by `as_sky`, `as_step` or
`as_summary`, so that no other code needs to ask what it was given.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from eorml.cube import Cube, require_cube
from eorml.geometry import Geometry
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import describe
from eorml.prior import Prior

Bins = dict[str, Tensor]


@dataclass(frozen=True)
class Measurement:
    """A summary's values, and what each entry is. Bins can be read as attributes, such as `.k`."""

    values: Tensor
    """(..., entries), with the cube's batch axes in front."""
    bins: Bins
    """Columns of length `entries`, on the CPU. `redshift` is the middle of the entry's section."""
    summary: Any
    """What made it."""
    parts: tuple[Measurement, ...] = field(default=(), repr=False)
    """The measurements that a `Concatenate` joined."""

    def __getattr__(self, name: str) -> Tensor:
        if name not in (bins := vars(self).get("bins", {})):
            raise AttributeError(f"this measurement has no '{name}'; its bins are {list(bins)}")
        return bins[name]


class Sky(ABC):
    """A simulator of clean skies. Only `__call__` is required."""

    @abstractmethod
    def __call__(self, parameters: Mapping[str, Any] | None = None, *, seed: int) -> Cube:
        """The sky with these parameters, the same for the same seed."""

    def batch(self, parameters: Mapping[str, np.ndarray], seeds: Sequence[int]) -> Cube:
        """A sky for each row of the parameters' arrays. Rows that share a seed are consecutive."""
        rows = (
            {name: float(column[row]) for name, column in parameters.items()}
            for row in range(len(seeds))
        )
        return Cube.stack([self(row, seed=seed) for row, seed in zip(rows, seeds, strict=True)])

    def batches(self, names: tuple[str, ...]) -> bool:
        """Whether `batch` can vary these parameters, and is quicker than a call for each row."""
        return False

    @property
    def can_crash(self) -> bool:
        """Whether it may kill or hang its process, so that campaigns must supervise it."""
        return True

    def runs_on(self) -> torch.device:
        """The device that its skies are made on."""
        return torch.device("cpu")

    def geometry(self, parameters: Mapping[str, Any] | None = None) -> Geometry | None:
        """The grid of the sky with these parameters, if it is known without simulating."""
        return None

    def peak_bytes(self, parameters: Mapping[str, Any], batch: int, seeds: int = 1) -> float:
        """Roughly the memory for `batch` skies on so many seeds; zero if it is not known."""
        return 0.0

    def check(self, prior: Prior) -> None:  # noqa: B027
        """Refuse a prior that this simulator cannot follow."""

    def size(self, role: str) -> int | None:
        """How many ready-made skies it has for a campaign's role; None if it can make any."""
        return None

    def distinct_seed(self, seed: int, pool: int) -> int:
        """`seed`, or one derived from it, whose sky cannot recur in another of pools 0 to 2."""
        return seed

    def for_one_visit(self) -> Sky:
        """The same simulator, told that no seed will come again and so need not be cached."""
        return self


class Step(ABC):
    """Turns a cube into another, as a telescope does. Only `__call__` is required."""

    @abstractmethod
    def __call__(self, *values: Any, **named: Any) -> Cube:
        """Takes a cube, and `seed=` if the step is random."""

    def batch(self, cubes: Cube, seeds: Sequence[int]) -> Cube:
        """The step on a batch with one axis. Row i gets what a lone call with `seeds[i]` gives.

        This default is for a step that is not random, and whose `__call__` takes batches.
        """
        return self(cubes)

    def apply(self, cube: Cube, seed: int) -> Cube:
        """A call, with the seed if the step takes one."""
        seeded = "seed" in inspect.signature(self.__call__).parameters
        return self(cube, seed=seed) if seeded else self(cube)

    def require_unseen(self, sky_seeds: Any) -> None:  # noqa: B027
        """Refuse skies that this step was trained on."""


class Summary(ABC):
    """Turns a cube, or a batch of them, into a `Measurement`."""

    takes_batches: ClassVar[bool] = True

    @abstractmethod
    def __call__(self, cube: Cube) -> Measurement: ...

    def require_unseen(self, sky_seeds: Any) -> None:  # noqa: B027
        """Refuse skies that this summary was trained on."""


@dataclass(frozen=True, repr=False)
class _Wrapped:
    function: Callable[..., Any]

    def describe(self) -> Any:
        return describe(self.function)

    def __repr__(self) -> str:
        return repr(self.function)


class _UserSky(_Wrapped, Sky):
    def __call__(self, parameters: Mapping[str, Any] | None = None, *, seed: int) -> Cube:
        return require_cube(self.function(parameters or {}, seed=seed), "the simulator's result")


class _UserStep(_Wrapped, Step):
    def __call__(self, cube: Cube, *, seed: int | None = None) -> Cube:
        copy = cube.with_brightness(cube.brightness_mk.clone())  # The function may work in place.
        seeded = seed is not None and "seed" in inspect.signature(self.function).parameters
        result = self.function(copy, seed=seed) if seeded else self.function(copy)
        return require_cube(result, "a step's result")

    def batch(self, cubes: Cube, seeds: Sequence[int]) -> Cube:
        return Cube.stack([self(cubes[row], seed=seed) for row, seed in enumerate(seeds)])


class _UserSummary(_Wrapped, Summary):
    def __call__(self, cube: Cube) -> Measurement:
        if getattr(self.function, "takes_batches", False):
            return self.function(cube.observed())
        rows = []
        for brightness in cube.brightness_mk.reshape(-1, *cube.geometry.shape):
            result = self.function(Cube.on(cube.geometry, brightness.clone()))
            numbers = result.values if isinstance(result, Measurement) else result
            rows.append(as_tensor(numbers, "the summary").flatten().to(brightness))
        if len(lengths := sorted({len(row) for row in rows})) > 1:
            raise InputError(f"the summary's length varies, {lengths}; it needs one length")
        values = torch.stack(rows).reshape(*cube.batch_shape, -1)
        return Measurement(values, {"entry": torch.arange(values.shape[-1])}, self.function)


def as_sky(sky: Callable[..., Cube]) -> Sky:
    """Ours as it is, or a user's `sky(parameters, seed=seed)`."""
    return sky if isinstance(sky, Sky) else _UserSky(_built(sky, "simulator"))


def as_step(step: Callable[..., Cube]) -> Step:
    """Ours as it is, or a user's `step(cube)` or `step(cube, seed=seed)`."""
    return step if isinstance(step, Step) else _UserStep(_built(step, "step"))


def as_summary(summary: Callable[[Cube], Any]) -> Summary:
    """Ours as it is, or a user's function, which gets one cube at a time without its truth."""
    return summary if isinstance(summary, Summary) else _UserSummary(_built(summary, "summary"))


def _built(part: Any, what: str) -> Callable[..., Any]:
    if not callable(part) or isinstance(part, type):
        raise InputError(f"{part!r} is not a {what}; pass a built one, or a function")
    return part
