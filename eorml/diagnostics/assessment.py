"""Every score of a posterior on unseen simulations, from one pass of sampling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from eorml.diagnostics.information import information_gain
from eorml.diagnostics.sbc import Calibration, sbc
from eorml.inference.settings import LIKELIHOODS
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError

if TYPE_CHECKING:
    from eorml.inference.posterior import Posterior

GAINS = 1000  # Posteriors whose information gain is averaged; its error is then below its bias.


class Mean(NamedTuple):
    value: float
    error: float

    @classmethod
    def of(cls, values: Tensor) -> Mean:
        return cls(
            float(values.mean()), float(values.std(correction=0)) / max(1, len(values) - 1) ** 0.5
        )

    def __str__(self) -> str:
        return f"{self.value:.3f} ± {self.error:.3f}"


@dataclass(frozen=True)
class Assessment:
    calibration: Calibration
    log_ratios: Tensor
    """ln posterior − ln prior at each truth. Subtract two posteriors' to compare them closely."""
    information_gain: Mean
    """What the posteriors claim to have learned, in nats."""
    log_likelihood: Mean | None
    """Of the data at the truth, for methods that have one."""
    widths: Tensor
    """The median width of each name's central 68% interval."""

    @property
    def log_posterior(self) -> Mean:
        """The mean of `log_ratios`: what they have learned. The true posterior scores best."""
        return Mean.of(self.log_ratios)


def assess(
    posterior: Posterior,
    theta: Any,
    x: Any,
    *,
    seed: int,
    sky_seeds: Any = None,
    derived: Mapping[str, Any] | None = None,
    samples: int = 250,
    **test: Any,
) -> Assessment:
    """Score a posterior on simulations from the prior that it has not seen.

    Args:
        sky_seeds: to refuse skies that training saw, or that are used twice.
        derived: the true values of the posterior's derived quantities, to calibrate those too.
        samples: from each posterior.
        test: `significance` and `tolerance`, as for `sbc`.
    """
    theta, size = as_tensor(theta, "theta").double().cpu(), len(posterior.prior)
    if theta.ndim != 2 or len(theta) != len(x):
        raise InputError(
            f"theta has shape {tuple(theta.shape)}; give a row for each of x's {len(x)}"
        )
    if sky_seeds is not None:
        posterior.require_unseen(sky_seeds)
        if len(torch.as_tensor(sky_seeds).unique()) < len(theta):
            raise InputError("calibration needs a fresh sky for each θ; use role='calibration'")
    if derived and set(derived) != set(posterior.derived):
        raise InputError(f"derived must hold exactly the posterior's, {list(posterior.derived)}")
    draws, density = posterior.sample_and_score(x, theta, samples, seed=seed, sampler="batched")
    extra = (
        [as_tensor(derived[name], name).double() for name in posterior.derived] if derived else []
    )
    truth = torch.column_stack([theta, *extra])
    names, draws = posterior.names[: truth.shape[1]], draws[..., : truth.shape[1]]
    calibration = sbc(truth, draws, x=x, names=names, seed=seed, **test)
    low, high = (draws.kthvalue(round(level * (samples + 1)), 1).values for level in (0.16, 0.84))
    has_likelihood = posterior.settings.method in LIKELIHOODS
    return Assessment(
        calibration,
        density - posterior.prior.log_prob(theta),
        Mean.of(information_gain(draws[:GAINS, :500, :size], posterior.prior)),
        Mean.of(posterior.log_likelihood(x, theta)) if has_likelihood else None,
        (high - low).median(0).values,
    )
