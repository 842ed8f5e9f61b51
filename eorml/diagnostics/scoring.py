"""What `assess` asks of a posterior, answered for ours and for sbi's."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to

from eorml.campaign.campaign import Campaign
from eorml.diagnostics.information import entropy
from eorml.inference.posterior import Posterior
from eorml.inference.sampling import require_request
from eorml.inference.settings import LIKELIHOODS
from eorml.inference.simulations import Simulations, require_drawn_from, require_made_like
from eorml.inference.wild import find_wild
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError
from eorml.prior import PriorDistribution
from eorml.training.scaling import Scaling

DENSITIES = 8192  # Samples, over all posteriors, whose densities give the information gain.
ENTROPIES = 200  # Posteriors whose entropy gives it, where there is no density.


@runtime_checkable
class SbiPosterior(Protocol):
    """What sbi's `build_posterior` returns."""

    potential_fn: Any

    def sample_batched(self, sample_shape: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor: ...


class Scores(NamedTuple):
    samples: Tensor
    """(simulations, samples, names)"""
    gains: Tensor
    log_ratios: Tensor | None = None
    log_likelihoods: Tensor | None = None


def as_scorer(posterior: Posterior | SbiPosterior) -> _Ours | _Sbi:
    if isinstance(posterior, Posterior):
        return _Ours(posterior)
    if isinstance(posterior, SbiPosterior) and posterior.potential_fn.prior is not None:
        return _Sbi(posterior)
    raise InputError(
        "assess takes the result of fit_posterior, or of sbi's build_posterior with a prior; "
        "give the samples of any other posterior to sbc"
    )


class _Ours:
    def __init__(self, posterior: Posterior) -> None:
        self.posterior, self.names = posterior, posterior.names

    def require_campaign(self, campaign: Campaign) -> None:
        require_made_like(campaign, self.posterior.trained_for)
        require_drawn_from(campaign, self.posterior.prior)

    def screen(self, data: Simulations) -> Tensor:
        """Refuse simulations that it cannot be scored on, and mark the wild ones."""
        posterior = self.posterior
        if data.seeds is not None:
            posterior.require_unseen(data.seeds)
        if data.derived and set(data.derived) != set(posterior.derived):
            raise InputError(
                f"derived must hold exactly the posterior's, {list(posterior.derived)}"
            )
        if outside := int((~posterior.prior.contains(data.theta)).sum()):
            raise InputError(f"{outside} rows of theta lie outside the prior; draw them from it")
        return find_wild(posterior.coordinates.of(data.theta), data.x, posterior.settings.map_shape)

    def score(self, data: Simulations, n: int, seed: int) -> Scores:
        posterior = self.posterior
        samples, log_prob = posterior.sample_with_density(data.x, n, seed=seed, sampler="batched")
        own = samples[:, : DENSITIES // len(samples) + 1].movedim(1, 0)
        gains, ratios = (log_prob(at) - posterior.log_prior(at) for at in (own, data.theta))
        if posterior.settings.method not in LIKELIHOODS:
            return Scores(samples, gains.mean(0), ratios)
        return Scores(samples, gains.mean(0), ratios, posterior.log_likelihood(data.x, data.theta))


class _Sbi:
    def __init__(self, posterior: Any) -> None:
        self.posterior, self.prior = posterior, posterior.potential_fn.prior
        with seeds.seeded(0):
            example = self.prior.sample((1,))
        self.device = example.device
        self.named = self.prior.prior if isinstance(self.prior, PriorDistribution) else None
        numbered = tuple(f"parameter {index}" for index in range(example.shape[1]))
        self.names = self.named.names if self.named else numbered

    def require_campaign(self, campaign: Campaign) -> None:
        if self.named:
            require_drawn_from(campaign, self.named)

    def screen(self, data: Simulations) -> Tensor:
        if data.derived or data.theta.shape[1] != len(self.names):
            raise InputError(f"give this posterior's {len(self.names)} parameters, and no derived")
        return find_wild(Scaling.linear(data.theta)(data.theta), data.x)

    def score(self, data: Simulations, n: int, seed: int) -> Scores:
        from sbi.inference.posteriors import DirectPosterior

        require_request("auto", n, len(data.x))
        theta, x = (one.to(self.device, torch.float32) for one in (data.theta, data.x))
        with _seeded(seeds.derive(seed, 0, "sample")), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Capping max_sampling_batch_size")
            drawn = self.posterior.sample_batched((n,), x=x, show_progress_bars=False).detach()
            samples = drawn.movedim(0, 1).double().cpu()
            if not isinstance(self.posterior, DirectPosterior):
                return Scores(samples, self._gains(drawn[:, :ENTROPIES].movedim(0, 1)))
            at = torch.cat([theta[None], drawn[: DENSITIES // len(x) + 1]])
            leakage = {"num_rejection_samples": 1000}
            density = self.posterior.log_prob_batched(at, x, leakage_correction_params=leakage)
        ratios = (density - self.prior.log_prob(at.flatten(0, 1)).view_as(density)).double().cpu()
        return Scores(samples, ratios[1:].mean(0), ratios[0])

    def _gains(self, samples: Tensor) -> Tensor:
        bijection, rows = biject_to(self.prior.support), samples.flatten(0, 1)
        points = bijection.inv(rows)
        log_prior = self.prior.log_prob(rows) + bijection.log_abs_det_jacobian(points, rows)
        entropies = torch.stack([entropy(one) for one in points.view_as(samples).cpu()])
        return -entropies - log_prior.view(len(samples), -1).mean(1).cpu()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """sbi's slice sampler draws from NumPy's global generator, and the rest from torch's."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        with seeds.seeded(seed):
            yield
    finally:
        np.random.set_state(state)
