"""Simulation-based calibration (Talts et al. 2018).

If the posteriors are right, the truth's rank among each one's samples is uniform. Ranks that lean
to one side show a bias; too many at both ends show posteriors that are too narrow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import stats

from eorml import seeds
from eorml.arrays import as_tensor
from eorml.errors import InputError

FEWEST_OBSERVATIONS = 100
FEWEST_SAMPLES = 20
ONE_SIGMA, TWO_SIGMA = 0.68, 0.95

Fault = Literal["biased high", "biased low", "over-confident", "under-confident"]


@dataclass(frozen=True)
class ParameterCalibration:
    name: str
    fault: Fault | None
    """Set when the error is both significant and past the tolerance."""
    error: float
    """The largest gap between a credible level and how often it holds the truth."""
    p_value: float
    """Corrected for the number of parameters."""
    bias_sigma: float
    """How far the posterior sits above the truth, in its own standard deviations."""
    width_ratio: float
    """The posterior's width over the width that its errors call for."""
    coverage_68: float
    coverage_95: float

    def __str__(self) -> str:
        if self.fault in ("biased high", "biased low"):
            return f"{self.name} is {self.fault}, by {abs(self.bias_sigma):.2f} standard deviations"
        state = f"is {self.fault}, with {self.width_ratio:.2f} times the right width"
        return (
            f"{self.name} {state if self.fault else 'shows no fault'}: its 68% and 95% intervals "
            f"hold the truth {self.coverage_68:.0%} and {self.coverage_95:.0%} of the time"
        )


@dataclass(frozen=True)
class Calibration:
    ranks: np.ndarray
    """(observations, parameters): how many samples lie below the truth, ties broken at random."""
    quantiles: np.ndarray
    """The ranks spread over (0, 1), where right posteriors make them exactly uniform."""
    parameters: tuple[ParameterCalibration, ...]
    resolution: float
    """The smallest error that this many observations show to be significant."""
    tolerance: float

    @property
    def status(self) -> Literal["passed", "failed", "inconclusive"]:
        if any(parameter.fault for parameter in self.parameters):
            return "failed"
        return "passed" if len(self.ranks) >= FEWEST_OBSERVATIONS else "inconclusive"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def verdict(self) -> str:
        """The result in plain words."""
        count = len(self.ranks)
        if self.status == "failed":
            faults = "; ".join(str(parameter) for parameter in self.parameters if parameter.fault)
            return f"The posterior fails calibration on {count} unseen skies: {faults}."
        if self.status == "inconclusive":
            return (
                f"{count} skies are too few to tell whether the posterior is calibrated; "
                f"use {FEWEST_OBSERVATIONS} or more."
            )
        limit = max(self.resolution, self.tolerance)
        return (
            f"The posterior passes calibration on {count} unseen skies: no parameter's credible "
            f"levels are measurably wrong by more than {100 * limit:.0f} percentage points."
        )


def sbc(
    theta: Any,
    samples: Any,
    *,
    names: Sequence[str] | None = None,
    significance: float = 0.01,
    tolerance: float = 0.03,
    seed: int = 0,
) -> Calibration:
    """Test posteriors against the parameters that made their data.

    Each parameter's quantiles get two Kolmogorov-Smirnov tests, on one-sided and on central
    intervals. A posterior that merely returns the prior passes, so look at its width too.

    Args:
        theta: (observations, parameters), drawn from the prior with a fresh sky for each.
        samples: (observations, samples, parameters), near-independent along the middle axis.
        significance: at most this share of right posteriors fail, over all parameters.
        tolerance: smaller errors in a credible level never fail, however significant.
    """
    truth, draws = as_tensor(theta, "theta").detach(), as_tensor(samples, "samples").detach()
    if truth.ndim != 2 or draws.ndim != 3 or draws.shape[::2] != truth.shape or not len(truth):
        raise InputError(
            f"theta has shape {tuple(truth.shape)} and samples {tuple(draws.shape)}; give "
            "(observations, parameters) and (observations, samples, parameters)"
        )
    count, n, width = draws.shape
    if n < FEWEST_SAMPLES:
        raise InputError(f"{n} samples a posterior are too few; give {FEWEST_SAMPLES} or more")
    names = [f"parameter {index}" for index in range(width)] if names is None else list(names)
    if len(names) != width:
        raise InputError(f"{len(names)} names were given for {width} parameters")
    truth = truth.to(draws.device)[:, None]
    below, tied = (mask.sum(1).cpu().numpy() for mask in (draws < truth, draws == truth))
    position = below + seeds.generator(seed, "ranks").random(below.shape) * (tied + 1)
    quantiles, tests = position / (n + 1), 2 * width
    resolution = float(stats.kstwo.isf(significance / tests, count))
    parameters = tuple(
        _judge(name, column, tests, max(resolution, tolerance))
        for name, column in zip(names, quantiles.T, strict=True)
    )
    return Calibration(position.astype(int), quantiles, parameters, resolution, tolerance)


def _judge(name: str, quantiles: np.ndarray, tests: int, limit: float) -> ParameterCalibration:
    central = np.abs(2 * quantiles - 1)
    results = [stats.ks_1samp(values, stats.uniform.cdf) for values in (quantiles, central)]
    worst = max(results, key=lambda result: result.statistic)
    scores = stats.norm.ppf(quantiles.clip(1e-9, 1 - 1e-9))
    # Quartiles, because ranks saturate when the truth lies beyond every sample.
    low, middle, high = np.quantile(scores, [0.25, 0.5, 0.75])
    spread = max((high - low) / (2 * stats.norm.ppf(0.75)), 1e-3)
    fault: Fault | None = None
    if worst.statistic > limit:
        # A shift tips the ranks to one side of the median; a wrong width does not.
        lopsided = abs(np.mean(quantiles < 0.5) - 0.5)
        if lopsided > abs(np.mean(central < 0.5) - 0.5) / 2 + limit / 4:
            fault = "biased high" if middle < 0 else "biased low"
        else:
            fault = "over-confident" if np.mean(central) > 0.5 else "under-confident"
    return ParameterCalibration(
        name,
        fault,
        float(worst.statistic),
        min(1.0, tests * float(worst.pvalue)),
        -float(middle),
        1 / float(spread),
        float(np.mean(central < ONE_SIGMA)),
        float(np.mean(central < TWO_SIGMA)),
    )
