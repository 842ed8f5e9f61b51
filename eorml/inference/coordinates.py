"""The coordinates in which likelihoods are learned, and what the samplers ask of one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from eorml.plumbing import seeds
from eorml.prior import Prior

Table = Callable[[Tensor], Tensor]
"""A function from the numbers of observations to their (observations, bank) log likelihoods."""


class Coordinates:
    """θ, or ln θ under a log-uniform prior, shifted and scaled to the prior's spread.

    Unlike unbounded coordinates, they keep a straight degeneracy straight up to the prior's edge.
    """

    def __init__(
        self, prior: Prior, centre: Tensor | None = None, width: Tensor | None = None
    ) -> None:
        self.prior = prior
        self._logged = torch.tensor(["log_uniform" in form for form in prior.describe().values()])
        self._low, self._high = torch.tensor(list(prior.bounds.values()), dtype=torch.float64).T
        if centre is None or width is None:
            draws = self._even(prior.sample(4096, seed=0))
            low, centre, high = draws.quantile(draws.new_tensor([0.2, 0.5, 0.8]), 0)
            width = (high - low) / 2
        self.centre, self.width = centre, width
        self.bounds = self.of(self._low), self.of(self._high)

    def of(self, theta: Tensor) -> Tensor:
        return (self._even(theta.double()) - self.centre) / self.width

    def theta(self, points: Tensor) -> Tensor:
        even = points * self.width + self.centre
        return even.exp().where(self._logged, even) if self._logged.any() else even

    def log_prior(self, points: Tensor) -> Tensor:
        """The density in these coordinates: minus infinity on and past the prior's bounds."""
        theta = self.theta(points)
        inside = ((theta > self._low) & (theta < self._high)).all(-1)
        density = points.new_full(inside.shape, -math.inf)
        theta = theta[inside]
        if len(theta):
            stretch = theta[:, self._logged].log().sum(-1) + self.width.log().sum()
            density[inside] = self.prior.log_prob(theta) + stretch
        return density

    def draw(self, *shape: int) -> Tensor:
        """Points from the prior, following torch's global generator."""
        theta = self.prior.sample(math.prod(shape), seed=int(torch.randint(seeds.LIMIT, ())))
        return self.of(theta).view(*shape, -1)

    def _even(self, theta: Tensor) -> Tensor:
        return theta.log().where(self._logged, theta)


class Target(ABC):
    """The posteriors of one or more observations: the prior times a likelihood for each."""

    coordinates: Coordinates
    observations = 1
    bank_size = 2048

    @abstractmethod
    def log_likelihood(self, which: Tensor, points: Tensor) -> Tensor:
        """Of observation `which[i]` at `points[i]`, in double precision."""

    def table(self, bank: Tensor) -> Table:
        """The likelihood at points that all observations share, which some can score at once."""
        return lambda rows: self.log_likelihood(
            rows.repeat_interleave(len(bank)), bank.repeat(len(rows), 1)
        ).view(len(rows), -1)

    def log_posterior(
        self, rows: Tensor, points: Tensor, log_prior: Tensor | None = None
    ) -> Tensor:
        """Not normalised, at (rows, points, parameters). The likelihood sees only the support."""
        density = self.coordinates.log_prior(points) if log_prior is None else log_prior.clone()
        which, where = density.isfinite().nonzero(as_tuple=True)
        if len(which):
            density[which, where] += self.log_likelihood(rows[which], points[which, where])
        return density
