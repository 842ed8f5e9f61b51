"""How much a posterior has learned, from its samples alone."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import special
from torch import Tensor

from eorml.diagnostics.sbc import FEWEST_SAMPLES
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.prior import Prior

NEIGHBOUR, LOCAL, ROUNDS, CENTRES = 1, 4, 2, 512
MOST_SAMPLES = 4096


def information_gain(samples: ArrayLike, prior: Prior) -> Tensor:
    """KL(posterior ‖ prior) in nats, for each posterior of (..., samples, parameters).

    The entropy is from nearest neighbours (Kozachenko & Leonenko 1987). Distances follow the
    posterior's local shape, so that a thin, curved one does not seem wider than it is.

    >>> prior = Prior(a=(0, 8))
    >>> round(float(information_gain(prior.sample(4000, seed=0) / 8, prior)), 1)  # ln 8
    2.1
    """
    samples = as_tensor(samples, "samples").detach().cpu()
    if samples.ndim < 2 or samples.shape[-2] < FEWEST_SAMPLES:
        raise InputError(f"give (..., samples, parameters), with {FEWEST_SAMPLES} samples or more")
    if outside := int((~prior.contains(samples)).sum()):
        raise InputError(f"{outside} samples lie outside the prior; give the prior that they had")
    thinned = samples[..., :: math.ceil(samples.shape[-2] / MOST_SAMPLES), :]
    rows = thinned.reshape(-1, *thinned.shape[-2:])
    # Unbounded coordinates have no edges, at which neighbours would seem too far.
    points = prior.to_unbounded(rows)
    log_prior = (prior.log_prob(rows) + prior.log_jacobian(points)).mean(1)
    return (-torch.stack([entropy(one) for one in points]) - log_prior).view(samples.shape[:-2])


def entropy(points: Tensor) -> Tensor:
    """In nats, of the distribution that (samples, parameters) come from."""
    # The repeats that a chain or resampling makes are no neighbours of each other.
    first = np.unique(points.numpy(), axis=0, return_index=True)[1]
    points = points[np.sort(first)].double()
    n = len(points)
    if n < FEWEST_SAMPLES / 2:
        raise InputError(
            f"a posterior has only {n} distinct samples; give {FEWEST_SAMPLES} or more"
        )
    # A metric fitted to the neighbours that it measures would shrink them, so half do each job.
    order = torch.from_numpy(np.random.default_rng(0).permutation(n))
    halves = points[order[: n // 2]], points[order[n // 2 :]]
    return (_entropy(*halves) + _entropy(*halves[::-1])) / 2


def _entropy(measured: Tensor, shaping: Tensor) -> Tensor:
    centres, size = measured[:CENTRES, None], measured.shape[1]
    near = shaping[None]
    for _ in range(ROUNDS):
        whiten = _whitener(near)
        apart = ((shaping - centres) @ whiten).square().sum(-1)
        near = shaping[apart.topk(min(LOCAL * size + 2, len(shaping)), largest=False).indices]
    whiten = _whitener(near)
    apart = ((measured - centres) @ whiten).square().sum(-1)
    log_radii = apart.topk(NEIGHBOUR + 1, largest=False).values[:, -1].log() / 2
    volumes = size * log_radii - whiten.diagonal(0, 1, 2).log().sum(-1)
    ball = size / 2 * math.log(math.pi) - math.lgamma(size / 2 + 1)
    return volumes.mean() + ball + special.digamma(len(measured)) - special.digamma(NEIGHBOUR)


def _whitener(points: Tensor) -> Tensor:
    offsets = points - points.mean(1, keepdim=True)
    # The floor keeps the result finite for samples that rounding has made equal.
    covariance = offsets.mT @ offsets / points.shape[1] + 1e-14 * torch.eye(points.shape[-1])
    return torch.linalg.cholesky(covariance).inverse().mT
