"""One trained network as the posterior of some observations. An ensemble has several."""

import math
from typing import Any

import torch
from torch import Tensor

from eorml.inference import sampling
from eorml.inference.coordinates import Coordinates, Table, Target
from eorml.inference.importance import resampled
from eorml.inference.likelihoods import Likelihood, Quadratic
from eorml.inference.success import Success
from eorml.plumbing.arrays import slabs
from eorml.plumbing.errors import SamplingError

SELDOM = 0.05  # A direct density is cut off where simulations succeed less often than this.


class Direct:
    """A density over θ's unbounded coordinates, so that no sample lies outside the prior.

    It learns from the successes where simulations fail, but is too smooth to stop at a sharp
    edge. What it leaks past one is cut off.
    """

    def __init__(
        self, network: Any, x: Tensor, coordinates: Coordinates, success: Success | None
    ) -> None:
        self.network, self.x, self.coordinates, self.success = network, x, coordinates, success

    def sample(self, n: int, sampler: sampling.Sampler) -> tuple[Tensor, Tensor]:
        """(observations, n, parameters), and ln of the integral of each one's `log_density`."""
        if self.success is None:
            return self._draw(n), torch.zeros(len(self.x))
        theta = self._draw(2 * n + max(100, 4096 // len(self.x)))
        log_kept = self._log_kept(theta)
        log_share = log_kept.logsumexp(1) - math.log(theta.shape[1])
        if not log_share.min() > math.log(0.01):
            raise SamplingError(
                "a posterior lies where the simulations failed, as for data unlike the "
                "simulations; check posterior.familiarity(x)"
            )
        return resampled(theta, log_kept, torch.tensor([n]))[:, torch.randperm(n)], log_share

    def log_density(self, which: Tensor, theta: Tensor) -> Tensor:
        """At each row of θ, given observation `which`."""
        x, unbounded = self.x, self.coordinates.prior.to_unbounded(theta)
        inputs, density = unbounded.to(x), torch.empty(len(theta))
        for part in slabs(len(theta), max(32, x.shape[1] // 8), x.device):
            owners = which[part]
            if (owners == owners[0]).all():  # The summary is then embedded once.
                density[part] = self.network.log_prob(inputs[part, None], x[owners[:1]])[:, 0]
            else:
                density[part] = self.network.log_prob(inputs[None, part], x[owners])[0]
        return density - self.coordinates.prior.log_jacobian(unbounded) + self._log_kept(theta)

    def _draw(self, n: int) -> Tensor:
        x, prior = self.x, self.coordinates.prior
        samples = torch.empty(len(x), n, len(prior), dtype=torch.float64)
        for part in slabs(len(x), 32 * n, x.device):
            for some in slabs(n, 32, x.device):
                shape = torch.Size([some.stop - some.start])
                samples[part, some] = self.network.sample(shape, x[part]).movedim(0, 1)
        return prior.from_unbounded(samples)

    def _log_kept(self, theta: Tensor) -> Tensor:
        if self.success is None:
            return torch.zeros(())
        return (self.success(self.coordinates.of(theta)) - math.log(SELDOM)).clamp(max=0)


class Sampled(Target):
    """The prior, times the chance of success, times a likelihood or a likelihood ratio."""

    def __init__(
        self, network: Likelihood, x: Tensor, coordinates: Coordinates, success: Success | None
    ) -> None:
        self.network, self.coordinates, self.success = network, coordinates, success
        self.prepared = torch.cat([network.prepare(some) for some in x.split(256)])
        self.observations, self.bank_size = len(x), network.bank_size

    def sample(self, n: int, sampler: sampling.Sampler) -> tuple[Tensor, Tensor]:
        return sampling.sample(self, n, sampler)

    def log_density(self, which: Tensor, theta: Tensor) -> Tensor:
        log_likelihood = self.log_likelihood(which, self.coordinates.of(theta))
        return log_likelihood + self.coordinates.prior.log_prob(theta)

    def log_likelihood(self, which: Tensor, points: Tensor) -> Tensor:
        return self.network.paired(self.prepared, which, points) + self._log_success(points)

    def table(self, bank: Tensor) -> Table:
        if not isinstance(self.network, Quadratic):
            return super().table(bank)
        score, log_success = self.network.table(bank.to(self.prepared)), self._log_success(bank)
        return lambda rows: score(self.prepared[rows]).add_(log_success)

    def _log_success(self, points: Tensor) -> Tensor:
        return torch.zeros(()) if self.success is None else self.success(points)
