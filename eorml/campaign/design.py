"""Which parameters and seeds each simulation of a campaign gets."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from eorml.io.library import Library
from eorml.plumbing import seeds
from eorml.prior import Prior

Role = Literal[
    "training",
    "calibration",
    "mock",
    "fiducial",
    "derivative",
    "training fiducial",
    "training derivative",
]
BLOCK = 1024  # θ is drawn in whole blocks, so that it does not depend on the campaign's size.


@dataclass(frozen=True)
class Design:
    """Everything follows from the run's seed and a simulation's index, so campaigns can grow."""

    prior: Prior
    seed: int
    per_seed: int
    role: Role
    """Campaigns of one run seed share no sky or noise seed if their roles differ."""
    at: tuple[Any, ...] | None = None
    """One θ, or several that take turns on each sky and its noise, in place of draws."""
    one_sky: int | None = None
    """One seed of initial conditions for every simulation."""
    library: Library | None = None
    """Gives θ and the seeds of its own cubes."""

    @property
    def turns(self) -> int:
        return len(self.at) if self.at and isinstance(self.at[0], tuple) else 1

    def parameters(self, indices: range) -> np.ndarray:
        if self.library:
            return self.library.rows(self.role, self.prior.names, indices)
        if self.at is not None:
            return np.reshape(self.at, (self.turns, -1))[np.array(indices) % self.turns]
        first, purpose = indices.start // BLOCK, f"{self.role} parameters"
        blocks = [
            self.prior.sample(BLOCK, seed=seeds.derive(self.seed, block, purpose)).cpu().numpy()
            for block in range(first, (indices.stop - 1) // BLOCK + 1)
        ]
        return np.concatenate(blocks)[indices.start - first * BLOCK :][: len(indices)]

    def sky_seed(self, index: int) -> int:
        if self.library:
            return self.library.seed(self.role, index)
        if self.one_sky is not None:
            return self.one_sky
        return seeds.derive(self.seed, index // max(self.per_seed, self.turns), f"{self.role} sky")

    def noise_seed(self, index: int) -> int:
        return seeds.derive(self.seed, index // self.turns, f"{self.role} noise")
