"""Telling whether an observation is like any simulation."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from eorml.plumbing.arrays import slabs

NEIGHBOURS = 8
REFERENCES, TRIALS, DIRECTIONS = 4096, 8192, 64
MARGIN = 1.1


@dataclass(frozen=True)
class Familiarity:
    """Each field has the leading axes of the observations."""

    isolation: Tensor
    """The distance to the nearest simulations, over that of the most isolated simulation."""
    p_value: Tensor
    """The share of simulations that are as isolated."""

    @property
    def unfamiliar(self) -> Tensor:
        """Unlike every simulation, so that no posterior can be trusted."""
        return self.isolation > MARGIN

    @property
    def unusual(self) -> Tensor:
        """As isolated as only one simulation in a hundred, or more so."""
        return (self.p_value <= 0.01) | self.unfamiliar


@dataclass(frozen=True)
class Neighbourhood:
    """Half of the simulations as a map, and how isolated the other half are on it.

    Distances are between whitened summaries, in units of the local spacing of the map.
    """

    directions: Tensor
    widths: Tensor
    """Along each direction, and then of the logarithm of what they leave of a long summary."""
    references: Tensor
    spacings: Tensor
    trials: Tensor

    @classmethod
    def fit(cls, scaled: Tensor, in_map: Tensor) -> Neighbourhood:
        """Rows that share a sky must be on the same side of `in_map`."""
        mapped, others = (
            scaled[side.nonzero()[:, 0][torch.randperm(int(side.sum()))[:most]]]
            for side, most in ((in_map, REFERENCES), (~in_map, TRIALS))
        )
        count = max(1, min(scaled.shape[1], DIRECTIONS, len(mapped) // 4))
        directions = torch.svd_lowrank(mapped, count)[2]
        coordinates, unseen = _project(mapped, directions), _project(others, directions)
        widths = unseen.std(0, correction=0).clamp(min=1e-3)
        if count < scaled.shape[1]:
            # The rows that chose the directions leave less outside them than new rows do.
            coordinates[:, -1] += (unseen.mean(0) - coordinates.mean(0))[-1]
        references = coordinates / widths
        spacings = _nearest(references, references, NEIGHBOURS + 1)[0].mean(1)
        fitted = cls(
            directions, widths, references, spacings + 0.1 * spacings.mean() + 1e-6, widths
        )
        return cls(**vars(fitted) | {"trials": fitted._scores(others).sort().values})

    def judge(self, scaled: Tensor, impossible: Tensor) -> Familiarity:
        """`impossible` marks rows that differ in an entry on which all simulations agree."""
        scores = self._scores(scaled.flatten(0, -2) if scaled.ndim > 1 else scaled[None])
        scores = scores.view(impossible.shape).where(~impossible, torch.inf)
        beyond = len(self.trials) - torch.searchsorted(self.trials, scores)
        isolation = scores / self.trials[-1].clamp(min=1e-6)
        return Familiarity(isolation, (beyond + 1) / (len(self.trials) + 1))

    def _scores(self, scaled: Tensor) -> Tensor:
        coordinates = _project(scaled, self.directions) / self.widths
        distances, nearest = _nearest(coordinates, self.references, NEIGHBOURS)
        return distances.mean(1) / self.spacings[nearest].mean(1)


def _project(scaled: Tensor, directions: Tensor) -> Tensor:
    along = scaled @ directions
    if directions.shape[0] == directions.shape[1]:
        return along
    left = (scaled - along @ directions.T).norm(dim=1, keepdim=True)
    return torch.cat([along, (left + 1e-3).log()], 1)


def _nearest(points: Tensor, references: Tensor, count: int) -> tuple[Tensor, Tensor]:
    found = [
        torch.cdist(points[part], references).topk(min(count, len(references)), largest=False)
        for part in slabs(len(points), len(references) // 8 + 1, points.device)
    ]
    return torch.cat([one.values for one in found]), torch.cat([one.indices for one in found])
