"""For each observation of a batch, a mixture of Student's t distributions fitted to its points."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

FREEDOM = 8  # Tails heavier than a posterior's keep importance weights bounded.
ITERATIONS = 5


@dataclass(frozen=True)
class Proposal:
    """A mixture in coordinates that stretch the last sliver of the prior to infinity.

    Posteriors that press against a bound then have smooth tails, and the rest keep their shape.
    """

    mixture: Mixture
    low: Tensor
    high: Tensor
    sliver: Tensor
    """(observations, 1, parameters): each parameter's spread with the others held fixed."""

    @classmethod
    def fit(cls, points: Tensor, components: int, low: Tensor, high: Tensor) -> Proposal:
        precision = torch.cholesky_inverse(cholesky(covariance(points)))
        sliver = precision.diagonal(0, -2, -1).rsqrt()[:, None]
        return cls(
            Mixture.fit(_stretched(points, low, high, sliver)[0], components), low, high, sliver
        )

    def draw(self, each: int) -> Tensor:
        """(observations, components × each, parameters), one component after another."""
        free = self.mixture.draw(each)
        below, above = (softplus(gap / self.sliver) for gap in (self.low - free, free - self.high))
        return free + self.sliver * (below - above)

    def log_prob(self, points: Tensor) -> Tensor:
        free, log_stretch = _stretched(points, self.low, self.high, self.sliver)
        return self.mixture.log_prob(free) + log_stretch


def _stretched(points: Tensor, low: Tensor, high: Tensor, sliver: Tensor) -> tuple[Tensor, Tensor]:
    below, above = (
        -(-gap / sliver).float().clamp(-30, -1e-30).expm1() for gap in (points - low, high - points)
    )
    return points + sliver * (below / above).log(), (1 / below + 1 / above - 1).log().sum(-1)


@dataclass(frozen=True)
class Mixture:
    """Components of equal weight, so that a small peak is not starved of draws."""

    origin: Tensor
    """(observations, 1, parameters). Squares of offsets from it keep their precision."""
    means: Tensor
    """(observations, components, parameters), from the origin."""
    factors: Tensor
    """Cholesky factors of the scale matrices."""

    @classmethod
    def fit(cls, points: Tensor, components: int) -> Mixture:
        """A few steps of expectation-maximisation on (observations, points, parameters)."""
        origin, size = points.mean(1, keepdim=True), points.shape[-1]
        points = points - origin
        monomials, overall = _monomials(points), covariance(points)
        means = points[:, torch.randperm(points.shape[1])[:components]]
        fitted = cls(origin, means, cholesky(overall[:, None] / 8).expand(-1, components, -1, -1))
        for _ in range(ITERATIONS):
            shares = (fitted._log_scales() - fitted._distances(monomials) / 2).softmax(1)
            squares, sums, counts = (shares @ monomials).split([size**2, size, 1], -1)
            means = (sums + 1e-6 * means) / (counts + 1e-6)
            scatter = squares.unflatten(-1, (size, size)) - sums[..., None] * means[..., None, :]
            # A component with few points borrows the shape of the others.
            pooled = scatter.sum(1, keepdim=True) / points.shape[1] + 1e-9 * overall[:, None]
            borrowed = 2 * size + 4
            scales = (scatter + borrowed * pooled) / (counts[..., None] + borrowed)
            fitted = cls(origin, means, cholesky(scales))
        return fitted

    def draw(self, each: int) -> Tensor:
        """(observations, components × each, parameters)"""
        shape = (*self.means.shape[:2], each)
        chi_square = -2 * (1 - torch.rand(FREEDOM // 2, *shape, 1)).prod(0).log()
        noise = torch.randn(*shape, self.means.shape[-1]) / (chi_square / FREEDOM + 1e-9).sqrt()
        points = noise.double() @ self.factors.mT + self.means[:, :, None]
        return points.flatten(1, 2) + self.origin

    def log_prob(self, points: Tensor) -> Tensor:
        components, size = self.means.shape[1:]
        power = (FREEDOM + size) / 2
        constant = math.lgamma(power) - math.lgamma(FREEDOM / 2) - math.log(components)
        constant -= size / 2 * math.log(FREEDOM * math.pi)
        distances = self._distances(_monomials(points - self.origin)).float().clamp_(min=0)
        each = self._log_scales().float() - power * (distances / FREEDOM + 1).log()
        return each.logsumexp(1) + constant

    def _log_scales(self) -> Tensor:
        return -self.factors.diagonal(0, -2, -1).log().sum(-1, keepdim=True)

    def _distances(self, monomials: Tensor) -> Tensor:
        """(observations, components, points) squared Mahalanobis distances."""
        precision = torch.cholesky_inverse(self.factors)
        pulled = (precision * self.means[..., None, :]).sum(-1)
        constant = (pulled * self.means).sum(-1, keepdim=True)
        return torch.cat([precision.flatten(-2), -2 * pulled, constant], -1) @ monomials.mT


def covariance(points: Tensor) -> Tensor:
    offsets = points - points.mean(1, keepdim=True)
    return offsets.mT @ offsets / points.shape[1] + 1e-26 * torch.eye(points.shape[-1])


def _monomials(points: Tensor) -> Tensor:
    products = (points[..., None] * points[..., None, :]).flatten(-2)
    return torch.cat([products, points, torch.ones_like(points[..., :1])], -1)


def cholesky(scales: Tensor) -> Tensor:
    return torch.linalg.cholesky(scales + 1e-10 * scales.diagonal(0, -2, -1).diag_embed())
