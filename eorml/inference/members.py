"""One trained network as a posterior. `Posterior` holds one of these, or an ensemble."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eorml.inference import chains, importance
from eorml.inference.coordinates import Coordinates
from eorml.inference.likelihoods import Likelihood
from eorml.plumbing.arrays import slabs
from eorml.prior import Prior


@dataclass(frozen=True)
class Direct:
    """A density over θ's unbounded coordinates, so that no sample needs rejecting."""

    network: Any
    prior: Prior

    def prepare(self, scaled: Tensor) -> Tensor:
        return scaled

    def sample(self, x: Tensor, n: int, sampler: str) -> tuple[Tensor, Tensor]:
        """(observations, n, parameters), and ln of the integral of each one's `log_density`."""
        samples = torch.empty(len(x), n, len(self.prior), dtype=torch.float64)
        for part in slabs(len(x), 32 * n, x.device):
            for some in slabs(n, 32, x.device):
                shape = torch.Size([some.stop - some.start])
                samples[part, some] = self.network.sample(shape, x[part]).movedim(0, 1)
        return self.prior.from_unbounded(samples), torch.zeros(len(x))

    def log_density(self, x: Tensor, which: Tensor, theta: Tensor) -> Tensor:
        """At each row of θ, given observation `which` of x."""
        unbounded = self.prior.to_unbounded(theta)
        inputs, density = unbounded.to(x), torch.empty(len(theta))
        for part in slabs(len(theta), max(32, x.shape[1] // 8), x.device):
            owners = which[part]
            if (owners == owners[0]).all():  # The summary is then embedded once.
                density[part] = self.network.log_prob(inputs[part, None], x[owners[:1]])[:, 0]
            else:
                density[part] = self.network.log_prob(inputs[None, part], x[owners])[0]
        return density - self.prior.log_jacobian(unbounded)


@dataclass(frozen=True)
class Sampled:
    """The prior times a likelihood, or a likelihood ratio, of the `used` entries."""

    network: Likelihood
    coordinates: Coordinates
    used: Tensor

    def prepare(self, scaled: Tensor) -> Tensor:
        return torch.cat([self.network.prepare(some[:, self.used]) for some in scaled.split(256)])

    def sample(self, x: Tensor, n: int, sampler: str) -> tuple[Tensor, Tensor]:
        model = (self.network, self.coordinates)
        walkers = max(chains.WALKERS, 4 * len(self.coordinates.prior))
        points, log_evidence = importance.sample(*model, x, walkers if sampler == "emcee" else n)
        if sampler == "emcee":
            pairs = zip(x, points, strict=True)
            points = torch.stack([chains.sample(*model, one, start, n) for one, start in pairs])
        return self.coordinates.theta(points), log_evidence

    def log_density(self, x: Tensor, which: Tensor, theta: Tensor) -> Tensor:
        return self.log_likelihood(x, which, theta) + self.coordinates.prior.log_prob(theta)

    def log_likelihood(self, x: Tensor, which: Tensor, theta: Tensor) -> Tensor:
        return self.network.paired(x, which, self.coordinates.of(theta))
