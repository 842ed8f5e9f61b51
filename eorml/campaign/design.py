"""Which parameters and seeds each simulation of a campaign gets."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from eorml import seeds
from eorml.prior import Prior

Role = Literal["training", "calibration", "mock"]
BLOCK = 1024  # θ is drawn in whole blocks, so that it does not depend on the campaign's size.


@dataclass(frozen=True)
class Design:
    """Everything follows from the run's seed and a simulation's index, so campaigns can grow."""

    prior: Prior
    seed: int
    per_seed: int
    role: Role
    """Campaigns of one run seed share no sky or noise seed if their roles differ."""
    at: tuple[float, ...] | None = None
    """One θ for every simulation, in place of draws from the prior."""

    def parameters(self, indices: range) -> np.ndarray:
        if self.at is not None:
            return np.tile(self.at, (len(indices), 1))
        first, purpose = indices.start // BLOCK, f"{self.role} parameters"
        blocks = [
            self.prior.sample(BLOCK, seed=seeds.derive(self.seed, block, purpose)).cpu().numpy()
            for block in range(first, (indices.stop - 1) // BLOCK + 1)
        ]
        return np.concatenate(blocks)[indices.start - first * BLOCK :][: len(indices)]

    def sky_seed(self, index: int) -> int:
        return seeds.derive(self.seed, index // self.per_seed, f"{self.role} sky")

    def noise_seed(self, index: int) -> int:
        return seeds.derive(self.seed, index, f"{self.role} noise")
