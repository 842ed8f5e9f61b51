"""Sampling one posterior with emcee, until its chains have converged."""

import math

import emcee
import numpy as np
import torch
from torch import Tensor

from eorml.inference.coordinates import Target
from eorml.plumbing import seeds
from eorml.plumbing.errors import SamplingError

WALKERS = 128
LENGTH = 50  # Autocorrelation times, below which emcee's estimate of them cannot be trusted.
BURN_IN = 5
SLOWEST = 400
"""The longest autocorrelation time, in steps, that is waited for."""


def sample(target: Target, row: int, start: Tensor, n: int) -> Tensor:
    """`n` points for one observation, two autocorrelation times apart along each walker."""

    def log_posterior(positions: np.ndarray) -> np.ndarray:
        points = torch.from_numpy(positions)[None]
        return target.log_posterior(torch.tensor([row]), points)[0].numpy()

    # Whole differences between walkers jump from one peak to another.
    moves = [(emcee.moves.DEMove(), 0.85), (emcee.moves.DEMove(gamma0=1.0), 0.15)]
    sampler = emcee.EnsembleSampler(*start.shape, log_posterior, moves=moves, vectorize=True)
    sampler.random_state = np.random.RandomState(int(torch.randint(seeds.LIMIT, ()))).get_state()
    state, needed = start.numpy(), 200
    while sampler.iteration < needed:
        steps = math.ceil(min(1.1 * needed - sampler.iteration, max(200, sampler.iteration)))
        state = sampler.run_mcmc(state, steps, skip_initial_state_check=True)
        time = sampler.get_autocorr_time(tol=0).max()
        if not time < SLOWEST:
            raise SamplingError(
                f"emcee has not converged after {sampler.iteration} steps, with an "
                f"autocorrelation time of {time:.0f}; use sampler='batched'"
            )
        gap = math.ceil(2 * time)
        needed = max(LENGTH * time, BURN_IN * time + gap * math.ceil(n / len(start)))
    return torch.from_numpy(sampler.get_chain()[::-gap].reshape(-1, start.shape[1])[:n].copy())
