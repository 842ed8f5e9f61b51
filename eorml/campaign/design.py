"""Which parameters and seeds each simulation of a campaign gets.

Everything follows from the run's seed and a simulation's index, so campaigns can grow.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from eorml.io.library import Library
from eorml.plumbing import seeds
from eorml.prior import Prior
from eorml.protocols import Sky

Role = Literal[
    "training",
    "calibration",
    "mock",
    "fiducial",
    "derivative",
    "training fiducial",
    "training derivative",
]
POOLS = {"training": 0, "training fiducial": 2, "training derivative": 2}
SCORING_POOL = 1
BLOCK = 1024  # θ is drawn in whole blocks, so that it does not depend on the campaign's size.


class Rows(NamedTuple):
    parameters: np.ndarray
    sky_seeds: list[int]
    noise_seeds: list[int]


@dataclass(frozen=True, kw_only=True)
class Design(ABC):
    seed: int
    role: Role = "training"
    """Campaigns of one run seed share no sky or noise if their roles differ."""
    per_seed: int = 1
    one_sky: bool = False
    """Every simulation has the initial conditions of the first."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The columns of θ."""

    @property
    def proposal(self) -> Prior | None:
        """The density that θ is drawn from; None if it is not drawn."""
        return None

    @property
    def turns(self) -> int:
        """How many consecutive simulations share both their sky's seed and their noise."""
        return 1

    @abstractmethod
    def parameters(self, indices: range) -> np.ndarray: ...

    def sky_seeds(self, indices: range, sky: Sky) -> list[int]:
        numbers = [0 if self.one_sky else i // max(self.per_seed, self.turns) for i in indices]
        pool = POOLS.get(self.role, SCORING_POOL)
        chosen = {
            number: sky.distinct_seed(seeds.derive(self.seed, number, f"{self.role} sky"), pool)
            for number in set(numbers)
        }
        return [chosen[number] for number in numbers]

    def rows(self, indices: range, sky: Sky) -> Rows:
        purpose = f"{self.role} noise"
        noise_seeds = [seeds.derive(self.seed, index // self.turns, purpose) for index in indices]
        return Rows(self.parameters(indices), self.sky_seeds(indices, sky), noise_seeds)

    def require_unchanged(self, folder: Path) -> None:  # noqa: B027
        """Refuse a campaign's folder if what its rows came from has been rewritten."""

    def describe(self) -> dict[str, Any]:
        return {
            "prior": self.proposal and self.proposal.describe(),
            "seed": self.seed,
            "per_seed": self.per_seed,
            "role": self.role,
            "at": None,
            "one_sky": seeds.derive(self.seed, 0, f"{self.role} sky") if self.one_sky else None,
            "library": None,
        }


@dataclass(frozen=True)
class PriorDraws(Design):
    prior: Prior

    @property
    def names(self) -> tuple[str, ...]:
        return self.prior.names

    @property
    def proposal(self) -> Prior:
        return self.prior

    def parameters(self, indices: range) -> np.ndarray:
        first, purpose = indices.start // BLOCK, f"{self.role} parameters"
        blocks = [
            self.prior.sample(BLOCK, seed=seeds.derive(self.seed, block, purpose)).cpu().numpy()
            for block in range(first, (indices.stop - 1) // BLOCK + 1)
        ]
        return np.concatenate(blocks)[indices.start - first * BLOCK :][: len(indices)]


@dataclass(frozen=True)
class LibraryRows(PriorDraws):
    """The θ and seeds of a library's own cubes, which were drawn from `prior`."""

    library: Library

    def parameters(self, indices: range) -> np.ndarray:
        return self.library.rows(self.role, self.names, indices)

    def sky_seeds(self, indices: range, sky: Sky) -> list[int]:
        return [self.library.seed(self.role, index) for index in indices]

    def require_unchanged(self, folder: Path) -> None:
        self.library.require_unchanged(folder, self.role)


@dataclass(frozen=True)
class Points(Design):
    """Chosen values of θ. Each sky, with its noise, is simulated at all of them in turn."""

    columns: tuple[str, ...]
    table: tuple[tuple[float, ...], ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.columns

    @property
    def turns(self) -> int:
        return len(self.table)

    def parameters(self, indices: range) -> np.ndarray:
        return np.array([self.table[index % self.turns] for index in indices], dtype=float)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"at": self.table}
