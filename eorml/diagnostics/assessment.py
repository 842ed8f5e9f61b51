"""Every score of a posterior on unseen simulations, from one pass of sampling."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from eorml.campaign.campaign import Campaign
from eorml.diagnostics.sbc import Calibration, require_test, sbc
from eorml.diagnostics.scoring import SbiPosterior, as_scorer
from eorml.inference.derived import Quantities
from eorml.inference.posterior import Posterior
from eorml.inference.simulations import Simulations
from eorml.plumbing.errors import InputError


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
    log_ratios: Tensor | None
    """ln posterior − ln prior at each truth. Subtract two posteriors' to compare them closely.
    None for those of sbi's posteriors that have no normalised density."""
    information_gain: Mean
    """What the posteriors claim to have learned, in nats."""
    log_likelihood: Mean | None
    """Of the data at the truth, for methods that have one."""
    widths: Tensor
    """The median width of each name's central 68% interval."""
    left_out: tuple[int, ...]
    """The rows that were not scored, because they lie far outside the scatter of the others."""

    @property
    def log_posterior(self) -> Mean | None:
        """The mean of `log_ratios`: what they have learned. The true posterior scores best."""
        return None if self.log_ratios is None else Mean.of(self.log_ratios)


def assess(
    posterior: Posterior | SbiPosterior,
    theta: Campaign | ArrayLike,
    x: ArrayLike | None = None,
    *,
    seed: int,
    sky_seeds: ArrayLike | None = None,
    derived: Quantities | None = None,
    samples: int = 250,
    significance: float = 0.01,
    tolerance: float = 0.03,
) -> Assessment:
    """Score a posterior on simulations from the prior that it has not seen.

    Args:
        posterior: one of ours, or one that sbi's `build_posterior` returned.
        theta: (simulations, parameters); or a campaign, which brings its own x and seeds. One with
            other settings or seen seeds is refused.
        sky_seeds: to refuse skies that training saw, or that are used twice.
        derived: the true values of the posterior's derived quantities, to calibrate those too.
            Give them as for `fit_posterior`.
        samples: from each posterior.
        significance, tolerance: as for `sbc`.
    """
    scorer, given = as_scorer(posterior), Simulations.of(theta, x, sky_seeds, derived)
    require_test(samples, significance, tolerance)
    if isinstance(theta, Campaign):
        scorer.require_campaign(theta)
    if given.seeds is not None and len(given.seeds.unique()) < len(given.seeds):
        raise InputError("calibration needs a fresh sky for each θ; use role='calibration'")
    wild = scorer.screen(given)
    data = given.without(wild)
    scores = scorer.score(data, samples, seed)
    names = scorer.names[: data.theta.shape[1] + len(data.derived)]
    truth = torch.column_stack(
        [data.theta, *(data.derived[n] for n in names[data.theta.shape[1] :])]
    )
    draws = scores.samples[..., : len(names)]
    calibration = sbc(
        truth,
        draws,
        x=data.x,
        names=names,
        seed=seed,
        significance=significance,
        tolerance=tolerance,
    )
    low, high = (draws.kthvalue(round(level * (samples + 1)), 1).values for level in (0.16, 0.84))
    return Assessment(
        calibration,
        scores.log_ratios,
        Mean.of(scores.gains),
        None if scores.log_likelihoods is None else Mean.of(scores.log_likelihoods),
        (high - low).median(0).values,
        tuple(wild.nonzero()[:, 0].tolist()),
    )
