"""How much a posterior has learned, from its samples alone."""

import math
from typing import Any

import torch
from torch import Tensor

from eorml.diagnostics.ranks import FEWEST_SAMPLES
from eorml.plumbing.arrays import as_tensor, slabs
from eorml.plumbing.errors import InputError
from eorml.prior import Prior

NEIGHBOUR = 3
MOST_SAMPLES = 4096


def information_gain(samples: Any, prior: Prior) -> Tensor:
    """KL(posterior ‖ prior) in nats, for each posterior of (..., samples, parameters).

    The entropy is that of Kozachenko & Leonenko (1987), after whitening. It understates the gain
    of a thin, curved posterior unless there are thousands of samples.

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
    parts = slabs(len(rows), rows.shape[1] ** 2 // 4, rows.device)
    return torch.cat([_gain(rows[part], prior) for part in parts]).view(samples.shape[:-2])


def _gain(samples: Tensor, prior: Prior) -> Tensor:
    # Unbounded coordinates have no edges, at which neighbours would seem too far.
    points, (n, size) = prior.to_unbounded(samples), samples.shape[1:]
    log_prior = (prior.log_prob(samples) + prior.log_jacobian(points)).mean(1)
    points = points - points.mean(1, keepdim=True)
    # The floors keep the gain finite for samples that rounding has made equal.
    factor = torch.linalg.cholesky(points.mT @ points / n + 1e-14 * torch.eye(size))
    white = torch.linalg.solve_triangular(factor, points.mT, upper=False).mT.contiguous()
    apart = torch.cdist(white, white)
    # A sample is no neighbour of itself, nor are the repeats that a chain or resampling makes.
    radius = apart.masked_fill_(apart < 1e-6, torch.inf).topk(NEIGHBOUR, largest=False).values
    ball = size / 2 * math.log(math.pi) - math.lgamma(size / 2 + 1)
    counts = torch.tensor([n, NEIGHBOUR], dtype=torch.float64).digamma()
    entropy = (
        size * radius[..., -1].nan_to_num(posinf=1e-6).log().mean(1) + ball + counts[0] - counts[1]
    )
    return -entropy - factor.diagonal(0, -2, -1).log().sum(-1) - log_prior
