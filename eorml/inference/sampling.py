"""Sampling a posterior from its likelihood, whether that is a formula or a network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from eorml.inference import chains, importance
from eorml.inference.coordinates import Coordinates, Target
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError, unknown
from eorml.prior import Prior

Sampler = Literal["auto", "batched", "emcee"]
MOST_SAMPLES, MOST_IN_ALL, MOST_FROM_EMCEE = 10**7, 10**8, 10**5
ROWS_AT_ONCE = 4096


class Draws(NamedTuple):
    samples: Tensor
    """(n, parameters), near-independent and all inside the prior."""
    log_evidence: float
    """ln ∫ L(θ) p(θ) dθ, to about ±0.05."""


def sample_posterior(
    log_likelihood: Callable[[Tensor], ArrayLike],
    prior: Prior,
    n: int,
    *,
    seed: int,
    sampler: Sampler = "auto",
) -> Draws:
    """Sample the prior times a likelihood of your own. No network is trained.

    Args:
        log_likelihood: takes a (rows, parameters) tensor of θ inside the prior, and returns a
            value for each row. Minus infinity rules a θ out. It gets some 50,000 rows in all.
        sampler: "batched" importance sampling, which is the default, or "emcee".

    >>> prior = Prior(a=(-1, 1))
    >>> found = sample_posterior(lambda theta: -50 * theta[:, 0] ** 2, prior, 4000, seed=0)
    >>> round(float(found.samples.std()), 1), round(found.log_evidence, 1)
    (0.1, -2.1)
    """
    if not callable(log_likelihood) or not isinstance(prior, Prior):
        raise InputError("give a function log_likelihood(theta) first, and then a Prior")
    require_request(sampler, n, 1)
    with seeds.seeded(seeds.derive(seed, 0, "sample")), torch.no_grad():
        samples, log_evidence = sample(_Given(log_likelihood, Coordinates(prior)), n, sampler)
    return Draws(samples[0], float(log_evidence))


def require_request(sampler: Sampler, n: int, observations: int) -> None:
    """Refuse an unknown sampler, or more samples than memory is likely to hold."""
    if sampler not in get_args(Sampler):
        raise unknown("sampler", sampler, get_args(Sampler))
    most = min(MOST_FROM_EMCEE if sampler == "emcee" else MOST_SAMPLES, MOST_IN_ALL // observations)
    if not 1 <= n <= most or n % 1:
        raise InputError(f"ask for a whole number of samples from 1 to {most}, not {n}")


def sample(target: Target, n: int, sampler: Sampler) -> tuple[Tensor, Tensor]:
    """(observations, n, parameters) samples of θ, and each observation's log evidence."""
    if sampler == "emcee":
        walkers = max(chains.WALKERS, 4 * len(target.coordinates.prior))
        starts, log_evidence = importance.sample(target, walkers)
        points = torch.stack([chains.sample(target, *start, n) for start in enumerate(starts)])
    else:
        points, log_evidence = importance.sample(target, n)
    return target.coordinates.theta(points), log_evidence


@dataclass
class _Given(Target):
    function: Callable[[Tensor], ArrayLike]
    coordinates: Coordinates

    def log_likelihood(self, which: Tensor, points: Tensor) -> Tensor:
        parts = self.coordinates.theta(points).split(ROWS_AT_ONCE)
        return torch.cat([self._checked(theta) for theta in parts])

    def _checked(self, theta: Tensor) -> Tensor:
        values = torch.as_tensor(self.function(theta.clone()), dtype=torch.float64).cpu()
        if values.shape != theta.shape[:1]:
            raise InputError(
                f"log_likelihood gave shape {tuple(values.shape)} for theta of shape "
                f"{tuple(theta.shape)}; it must return one value for each row"
            )
        if (bad := ~(values < torch.inf)).any():
            raise InputError(
                f"log_likelihood is {values[bad][0]} at θ = {theta[bad][0].tolist()}; "
                "return minus infinity to rule a θ out"
            )
        return values
