"""What the skies of a seed share at each node, kept from call to call while there is room."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from eorml.sky.fast import collapse, density, ionisation
from eorml.sky.fast.initial import InitialConditions
from eorml.sky.fast.matter import initial_conditions
from eorml.sky.fast.settings import Settings
from eorml.sky.request import Request

CACHED_NODES = 128


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Kept = TypeVar("Kept", bound=_Sized)
Shared = TypeVar("Shared")


@dataclass(frozen=True)
class Box:
    """A grid and its physics. Tables that depend on neither the seed nor θ are cached by this."""

    settings: Settings
    cells: int
    side_mpc: float
    device: torch.device

    @property
    def cell_mpc(self) -> float:
        return self.side_mpc / self.cells

    @cached_property
    def bubbles(self) -> collapse.Scales:
        """The radii of the excursion set."""
        return collapse.scales(self.settings, self.cell_mpc)

    @cached_property
    def bubble_radii(self) -> Tensor:
        return self.tensor(self.bubbles.radii_mpc)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)


@lru_cache(maxsize=CACHED_NODES)
def bubble_haloes(box: Box, redshift: float) -> tuple[collapse.Haloes, Tensor]:
    """The mass function at the radii of the excursion set, and the (1, radii, 2) ranges of δ."""
    tables = box.settings.tables
    haloes = collapse.haloes_in(tables, box.bubbles, tables.growth(redshift), box.device)
    return haloes, box.tensor(np.column_stack([haloes.lowest, haloes.span])[None]).float()


@dataclass(frozen=True)
class _Bubbles:
    smoothed: ionisation.Smoothed

    @property
    def nbytes(self) -> int:
        return self.smoothed.levels.nbytes + self.smoothed.histograms.nbytes


class Matter:
    """The matter fields of one seed, or of one seed for each row of a batch."""

    def __init__(
        self, box: Box, request: Request, seeds: tuple[int, ...], borrowed: bool, cache_bytes: int
    ) -> None:
        self.box, self._request, self._seeds, self._borrowed = box, request, seeds, borrowed
        self.boxes = len(seeds)
        self._kept: dict[Hashable, Any] = {}
        self._room = cache_bytes
        self._initial: InitialConditions | None = None

    def kept(self, key: Hashable, make: Callable[[], Kept], spare: int | None = None) -> Kept:
        """What `make` returns. It is kept if that leaves `spare` bytes.

        Densities save the most time for their size, so by default room is left for all of them.
        """
        if key in self._kept:
            return self._kept[key]
        value = make()
        if spare is None:
            spare = 8 * CACHED_NODES * self.boxes * self.box.cells**3
        if self._room - value.nbytes >= spare:
            self._kept[key] = value
            self._room -= value.nbytes
        return value

    def density(self, redshift: float) -> Tensor:
        """(seeds, x, y, z)"""

        def evolved() -> Tensor:
            box = self.box
            self._initial = self._initial or initial_conditions(
                self._request, box.settings, self._seeds, box.device, self._borrowed
            )
            return density.evolve(self._initial, redshift, box.cell_mpc, box.settings.tables)

        return self.kept(("density", redshift), evolved, spare=0)

    def flow(self, delta: Tensor, redshift: float) -> Tensor:
        """The velocity along the line of sight, over c."""
        box = self.box
        return self.kept(
            ("flow", redshift),
            lambda: density.flow(delta, redshift, box.cell_mpc, box.settings.tables),
            spare=0,
        )

    def release(self) -> None:
        """Drop the initial conditions, unless there is room for them too."""
        if self._initial and self._initial.nbytes > self._room:
            self._initial = None


_latest: dict[Hashable, Matter] = {}


def matter_of(
    box: Box, request: Request, seeds: tuple[int, ...], borrowed: bool, cache_bytes: int
) -> Matter:
    """The matter of these seeds. Whatever was kept of others is dropped."""
    key = (box, seeds, borrowed, cache_bytes)
    if key not in _latest:
        _latest.clear()
        _latest[key] = Matter(box, request, seeds, borrowed, cache_bytes if len(seeds) == 1 else 0)
    return _latest[key]


class Moment:
    """The matter at one redshift. Each field is made when the first row asks for it."""

    def __init__(self, matter: Matter, redshift: float) -> None:
        self.matter, self.redshift, self.density = matter, redshift, matter.density(redshift)
        self._shared: dict[str, Any] = {}

    def shared(self, name: str, make: Callable[[], Shared]) -> Shared:
        """What `make` returns, for as long as this node lasts."""
        if name not in self._shared:
            self._shared[name] = make()
        return self._shared[name]

    @cached_property
    def smoothed(self) -> ionisation.Smoothed:
        """The density at each radius of the excursion set."""
        box, density = self.matter.box, self.density

        def smooth() -> _Bubbles:
            ranges = bubble_haloes(box, self.redshift)[1].repeat(len(density), 1, 1)
            return _Bubbles(
                ionisation.smooth(density, box.cells, box.side_mpc, box.bubbles, ranges)
            )

        return self.matter.kept(("bubbles", self.redshift), smooth).smoothed
