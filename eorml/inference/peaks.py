"""Searching one posterior for all of its peaks, so that a sampler misses no narrow one.

A narrow peak may hold much of the probability, although no draw from the prior lands near its
top. So every draw that is higher than its neighbours starts a climb of its own.
"""

import torch
from scipy.spatial import KDTree
from torch import Tensor

from eorml.inference.coordinates import Target
from eorml.inference.proposal import Mixture, cholesky

CLIMBERS, STEPS, COMPONENTS = 24, 30, 16


def find_peaks(target: Target, bank: Tensor, log_likelihood: Tensor) -> Mixture | None:
    """A component of about the right shape at each peak, from prior draws and their likelihoods."""
    size, row = bank.shape[1], torch.tensor([0])
    heights = log_likelihood + target.coordinates.log_prior(bank)
    found = KDTree(bank.numpy()).query(bank.numpy(), 2 * size + 6, eps=size / 4)
    gaps, neighbours = (torch.from_numpy(one) for one in found)
    summits = heights.where(heights >= heights[neighbours].amax(1), -torch.inf)
    starts = summits.topk(min(CLIMBERS, int(summits.isfinite().sum()))).indices
    if not len(starts):
        return None
    centres, climbers = bank[starts], torch.arange(len(starts))[:, None]
    scales = torch.eye(size) * gaps[starts, 1, None, None] ** 2 / size
    for _ in range(STEPS):
        steps = torch.randn(len(starts), 16 + 8 * size, size).double() @ cholesky(scales).mT
        steps[:, 0] = 0
        points = centres[:, None] + steps
        heights = target.log_posterior(row, points.view(1, -1, size)).view(len(starts), -1)
        heights, best = heights.topk(steps.shape[1] // 4)
        centres, steps = points[climbers[:, 0], best[:, 0]], steps[climbers, best]
        # Keeping the best steps shrinks them. They grow again while they are within the peak.
        growth = torch.where(heights[:, 0] - heights[:, -1] < size / 3, 4.0, 1.0)
        scales = 0.5 * scales + 0.5 * growth[:, None, None] * steps.mT @ steps / steps.shape[1]
    # A component that is too wide wastes a few draws, but one too narrow loses probability.
    origin, factors = torch.zeros(1, 1, size), cholesky(2 * scales)
    # Each climber's share of the probability, which those on the same peak divide among them.
    shares = heights[:, 0] - Mixture(origin, centres[None], factors[None]).log_prob(centres[None])
    cumulative = (shares[0] / 2).softmax(0).cumsum(0)
    kept = torch.searchsorted(cumulative, (torch.arange(COMPONENTS) + 0.5) / COMPONENTS)
    return Mixture(origin, centres[None, kept], factors[None, kept]) if cumulative[-1] > 0 else None
