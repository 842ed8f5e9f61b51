"""Posterior predictive checks: do the fitted models give data like those observed?"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from eorml.inference.wild import find_wild
from eorml.plumbing import seeds
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError
from eorml.training.scaling import Scaling

if TYPE_CHECKING:
    from eorml.inference.posterior import Posterior

FEWEST_REPLICATES = 20
SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class PredictiveCheck:
    p_value: float
    """The share of replicates that lie as far from the rest as the observation does."""
    residuals: Tensor
    """Of each entry from the replicates' mean, in their standard deviations."""
    replicates: int

    @property
    def status(self) -> Literal["passed", "failed", "inconclusive"]:
        if self.p_value <= SIGNIFICANCE:
            return "failed"
        beyond_all = self.p_value * (self.replicates + 1) < 1.5
        return "inconclusive" if beyond_all or self.replicates < FEWEST_REPLICATES else "passed"

    @property
    def verdict(self) -> str:
        if self.status == "inconclusive":
            return (
                f"The {self.replicates} simulations near the posterior are too few to tell whether "
                f"the model fits (p = {self.p_value:.2g}); simulate more."
            )
        fits = "fits" if self.status == "passed" else "does not fit"
        return (
            f"The model {fits} the data: p = {self.p_value:.2g} against {self.replicates} "
            f"simulations from the posterior, and the worst entry is off by "
            f"{float(self.residuals.abs().max()):.3g} standard deviations."
        )


def predictive_check(observed: ArrayLike, replicated: ArrayLike) -> PredictiveCheck:
    """Compare (entries,) data with (replicates, entries) simulations at samples of their posterior.

    The distance is a shrunk Mahalanobis one, to which data and replicates contribute alike.
    Wild replicates are left out. The data are used twice, so the p-value errs towards passing.
    """
    observed, replicated = as_tensor(observed, "observed"), as_tensor(replicated, "replicated")
    if observed.ndim != 1 or replicated.shape[1:] != observed.shape or not len(replicated):
        raise InputError(
            f"observed has shape {tuple(observed.shape)} and replicated "
            f"{tuple(replicated.shape)}; give (entries,) and (replicates, entries)"
        )
    replicated = replicated.double().cpu()
    replicated = replicated[~find_wild(None, replicated)]
    pooled = torch.cat([observed[None].double().cpu(), replicated])
    scaled, (count, entries) = Scaling.fit(pooled)(pooled).double(), pooled.shape
    shrinkage = entries / (entries + count)
    left, singular, _ = torch.linalg.svd(scaled, full_matrices=False)
    variances = (1 - shrinkage) * singular**2 / count + shrinkage
    distances = ((left * singular) ** 2 / variances).sum(1)
    spread = pooled[1:].std(0, correction=0).clamp(min=1e-300)
    p_value = float((distances >= distances[0] * (1 - 1e-9)).double().mean())
    return PredictiveCheck(p_value, (pooled[0] - pooled[1:].mean(0)) / spread, count - 1)


def replicates(
    posterior: Posterior, observed: ArrayLike, theta: ArrayLike, x: ArrayLike, *, seed: int = 0
) -> Tensor:
    """Those rows of x whose θ, drawn from the prior, are also a sample of the posterior.

    They serve as `replicated` without any new simulation. They are picked by rejection, with
    weights capped at twice their typical size, which keeps more of them and widens them a little.
    """
    weights = (posterior.log_prob(theta, observed) - posterior.log_prior(theta)).softmax(0)
    ceiling = (2 * weights.square().sum()).minimum(weights.max())
    chances = torch.from_numpy(seeds.generator(seed, "replicates").random(len(weights)))
    return as_tensor(x, "x").cpu()[chances * ceiling < weights]
