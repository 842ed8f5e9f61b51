"""Simulation-based calibration (Talts et al. 2018).

If the posteriors are right, the truth's rank among each one's samples is uniform. Ranks that lean
to one side show a bias; too many at both ends show posteriors that are too narrow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from eorml.diagnostics import ranks, uniformity
from eorml.diagnostics.uniformity import LEVELS, Bands, Coverage
from eorml.plumbing import seeds
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError

FEWEST_OBSERVATIONS, FEWEST_SAMPLES = 100, 20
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
        if self.fault and abs(self.width_ratio - 1) < 0.07:
            state = f"is {self.fault} in its tails"
        return (
            f"{self.name} {state if self.fault else 'shows no fault'}: its 68% and 95% intervals "
            f"hold the truth {self.coverage_68:.1%} and {self.coverage_95:.1%} of the time"
        )


@dataclass(frozen=True)
class JointCalibration:
    """The coverage of regions in all parameters at once, by TARP (Lemos et al. 2023)."""

    quantiles: np.ndarray
    """For each observation, the credible level of the smallest ball round its reference point
    that holds the truth."""
    failed: bool
    error: float
    p_value: float


@dataclass(frozen=True)
class Calibration:
    ranks: np.ndarray
    """(observations, parameters): how many samples lie below the truth, ties broken at random."""
    quantiles: np.ndarray
    """The ranks spread over (0, 1), where right posteriors make them exactly uniform."""
    parameters: tuple[ParameterCalibration, ...]
    joint: JointCalibration
    bands: Bands
    tolerance: float

    @property
    def resolution(self) -> float:
        """The smallest error in a 50% level that this many observations show to be significant."""
        return float(np.abs(self.bands.chance - LEVELS).max())

    @property
    def status(self) -> Literal["passed", "failed", "inconclusive"]:
        if self.joint.failed or any(parameter.fault for parameter in self.parameters):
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
            faults = faults or (
                "each parameter alone is right, but joint regions are off by "
                f"{100 * self.joint.error:.0f} percentage points, so it has wrong correlations or "
                "ignores some of the data"
            )
            return f"The posterior fails calibration on {count} test simulations: {faults}."
        if self.status == "inconclusive":
            return (
                f"{count} test simulations are too few to tell whether the posterior is "
                f"calibrated; use {FEWEST_OBSERVATIONS} or more."
            )
        middle, tail = self.bands.allowed[0, LEVELS.searchsorted([0.5 - 1e-9, TWO_SIGMA - 1e-9])]
        return (
            f"The posterior passes calibration on {count} test simulations. That many can detect "
            f"a 95% interval that really covers {tail:.0%} or less, and a 50% interval that covers "
            f"{middle:.0%} or less."
        )


def sbc(
    theta: ArrayLike,
    samples: ArrayLike,
    *,
    x: ArrayLike | None = None,
    references: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    significance: float = 0.01,
    tolerance: float = 0.03,
    seed: int = 0,
) -> Calibration:
    """Test posteriors against the parameters that made their data, singly and jointly.

    Args:
        theta: (observations, parameters), drawn from the prior with a fresh sky for each.
        samples: (observations, samples, parameters), near-independent along the middle axis.
        x: (observations, entries), the data. Without them, a posterior that merely returns the
            prior passes.
        references: (observations, parameters), your own reference points for the joint test.
        significance: at most this share of right posteriors fail, over all tests.
        tolerance: smaller errors in a 50% level never fail, however significant. It is two
            thirds of this at 95%.
    """
    truth, draws = ranks.paired(theta, samples)
    count, n, width = draws.shape
    names = [f"parameter {index}" for index in range(width)] if names is None else list(names)
    if len(names) != width:
        raise InputError(f"{len(names)} names were given for {width} parameters")
    require_test(n, significance, tolerance)
    rng, tests = seeds.generator(seed, "ranks"), width + 1
    position = ranks.positions(truth, draws, rng)
    if references is None:
        references = ranks.references_for(truth, x, rng)
    if (references := as_tensor(references, "references")).shape != truth.shape:
        raise InputError(f"references has shape {tuple(references.shape)}; give that of theta")
    joint = ranks.joint_positions(truth, draws, references.to(truth), rng) / (n + 1)
    bands, quantiles = uniformity.bands(count, significance / tests, tolerance), position / (n + 1)
    parameters = tuple(
        _judge(name, column, uniformity.coverage(column, bands), bands, tests)
        for name, column in zip(names, quantiles.T, strict=True)
    )
    overall = uniformity.coverage(joint, bands)
    together = JointCalibration(joint, overall.fails, *_error_and_p(overall, tests))
    return Calibration(position.astype(int), quantiles, parameters, together, bands, tolerance)


def require_test(samples: int, significance: float, tolerance: float) -> None:
    if samples < FEWEST_SAMPLES:
        raise InputError(
            f"{samples} samples a posterior are too few; give {FEWEST_SAMPLES} or more"
        )
    if not (0 < significance < 1 and 0 <= tolerance < 1):
        raise InputError("significance and tolerance are shares, such as 0.01 and 0.03")


def _error_and_p(coverage: Coverage, tests: int) -> tuple[float, float]:
    return float(np.abs(coverage.found - LEVELS).max()), min(1.0, tests * coverage.p_value)


def _judge(
    name: str, quantiles: np.ndarray, coverage: Coverage, bands: Bands, tests: int
) -> ParameterCalibration:
    central = np.abs(2 * quantiles - 1)
    scores = stats.norm.ppf(quantiles.clip(1e-9, 1 - 1e-9))
    # Quartiles, because ranks saturate when the truth lies beyond every sample.
    low, middle, high = np.quantile(scores, [0.25, 0.5, 0.75])
    spread = max((high - low) / (2 * stats.norm.ppf(0.75)), 1e-3)
    fault: Fault | None = None
    if coverage.fails:
        # Each error as a share of the largest that is allowed.
        errors = coverage.found - LEVELS
        largest = np.abs(np.where(errors < 0, *bands.allowed) - LEVELS)
        one_sided, centred = errors / largest.clip(1e-9)
        # A shift tips the ranks to one side of the median; a wrong width does not.
        half = len(LEVELS) // 2
        if abs(one_sided[half]) > abs(centred[half]) / 2 + 0.5:
            fault = "biased high" if middle < 0 else "biased low"
        else:
            fault = "over-confident" if centred[np.abs(centred).argmax()] < 0 else "under-confident"
    return ParameterCalibration(
        name,
        fault,
        *_error_and_p(coverage, tests),
        -float(middle),
        1 / float(spread),
        float(np.mean(central < ONE_SIGMA)),
        float(np.mean(central < TWO_SIGMA)),
    )
