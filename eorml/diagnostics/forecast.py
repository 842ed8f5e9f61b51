"""Fisher forecasts from a forward model: at one θ, or as a distribution over the prior."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.campaign.stencil import Stencil, Summaries, simulate_differences
from eorml.campaign.workers import Workers
from eorml.cube import Cube
from eorml.diagnostics.fisher import Fisher, estimate, fisher
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError, unknown
from eorml.prior import Prior, rows_of

STEP_SIGMAS = 1 / 6


def forecast(
    folder: str | Path,
    model: Callable[..., Cube],
    summary: Callable[[Cube], Any],
    *,
    steps: Mapping[str, float],
    step_scales: Sequence[float] = (0.5, 2),
    workers: int | Workers | None = None,
    **settings: Any,
) -> Fisher | None:
    """The Fisher matrix at one θ; None on MPI ranks other than the first.

    Args:
        step_scales: multiples of the steps to try as well, for `by_step`.
        settings: `at`, `skies`, `pairs` and `seed`, as for `simulate_differences`.
    """
    if rows_of(settings.get("at"))[1]:
        raise InputError("a forecast is `at` one θ; for several, use fisher_distribution")
    with Workers.of(workers) as started:
        if not started.is_root:
            return None
        run = partial(simulate_differences, folder, model, summary, workers=started, **settings)
        found = fisher(run(steps=steps).of())
        for scale in sorted({1, *step_scales}):
            other = estimate(run(steps={name: scale * step for name, step in steps.items()}).of())
            found.by_step[scale] = other.log_det, other.log_det_error
    return found


@dataclass(frozen=True)
class Information:
    """One summary's information at each point of a Fisher distribution."""

    log_det: Tensor
    """ln det F; minus infinity where a direction is unconstrained."""
    log_det_error: Tensor
    log_det_with_prior: Tensor
    """ln det (F + the prior's precision), which is finite everywhere."""
    gain: Tensor
    """Half of what that exceeds the prior's by: the information in nats, were all Gaussian."""
    variances: Tensor
    """(points, parameters) marginal variances, with the prior."""
    shifts: Tensor
    """(terms, points): independent errors of `gain`, which the shared seeds correlate."""
    step_sigmas: Tensor
    """How many standard deviations the largest step moves the summary by; best below 1."""

    @property
    def unconstrained(self) -> int:
        return int(self.log_det.isinf().sum())

    @property
    def median_gain(self) -> tuple[float, float]:
        """With its error, from both the choice of points and the bank of seeds."""
        return _median(self.gain, self.shifts)

    def lead_over(self, other: "Information") -> tuple[float, float]:
        """The median of its gain less the other's. Shared points and seeds cancel in the error."""
        return _median(self.gain - other.gain, self.shifts - other.shifts)

    def variance_ratio(self, other: "Information") -> tuple[float, float]:
        """How many times smaller than the other's its variances are, with the error.

        It is the geometric mean over parameters, and the median over points. The seeds' part of
        the error is taken to be that of the ratio of determinants.
        """
        logs = (other.variances / self.variances).log()
        median, error = _median(logs.mean(1), (self.shifts - other.shifts) * 2 / logs.shape[1])
        return math.exp(median), math.exp(median) * error


def _median(values: Tensor, shifts: Tensor) -> tuple[float, float]:
    resampled = np.random.default_rng(0).choice(values.numpy(), (1000, len(values)))
    error = math.hypot(np.median(resampled, axis=1).std(), shifts.mean(1).norm())
    return float(np.median(values.numpy())), error


@dataclass(frozen=True)
class FisherDistribution:
    stencil: Stencil
    prior_sigmas: Tensor

    def of(
        self,
        *names: str,
        fixed: Sequence[str] = (),
        fields: float = 1,
        skies: int | None = None,
        pairs: int | None = None,
    ) -> Information:
        """Of the named summaries together.

        Args:
            fixed: parameters that count as known.
            fields: how many independent skies of the simulated size the survey covers.
            skies, pairs: fewer than were simulated, to show convergence.
        """
        varied = self.stencil.varied(fixed)
        sigmas, steps = self.prior_sigmas[varied], self.stencil.steps[varied]
        found = [
            estimate(self.stencil.of(*names, point=point, fixed=fixed), skies, pairs).times(fields)
            for point in range(len(self.stencil.points))
        ]
        matrices, shifts = zip(*(one.with_prior(sigmas) for one in found), strict=True)
        totals = torch.stack(matrices)
        return Information(
            torch.tensor([one.log_det for one in found]),
            torch.tensor([one.log_det_error for one in found]),
            totals.logdet(),
            totals.logdet() / 2 + sigmas.log().sum(),
            totals.inverse().diagonal(0, 1, 2),
            torch.nn.utils.rnn.pad_sequence(list(shifts)) / 2,
            ((totals.diagonal(0, 1, 2) - sigmas**-2).clamp(min=0) * steps**2 / fields)
            .amax(1)
            .sqrt(),
        )

    def ranked(
        self, combinations: Sequence[Sequence[str]] = (), **settings: Any
    ) -> dict[str, Information]:
        """Each summary alone, and these combinations, the best first. `settings` go to `of`."""
        if any(isinstance(group, str) for group in combinations):
            raise InputError(f"give each combination as a list, as in [{list(combinations)}]")
        groups = [*([name] for name in self.stencil.summaries), *combinations]
        found = {" + ".join(group): self.of(*group, **settings) for group in groups}
        return dict(sorted(found.items(), key=lambda item: -item[1].median_gain[0]))


def fisher_distribution(
    folder: str | Path,
    model: Callable[..., Cube],
    summaries: Summaries,
    prior: Prior,
    *,
    points: int,
    seed: int,
    steps: Mapping[str, float] | None = None,
    **settings: Any,
) -> FisherDistribution:
    """Fisher matrices at points drawn from the prior (Prelogović & Mesinger 2024).

    Args:
        summaries: by name; each sky serves them all.
        steps: by default a sixth of each prior's standard deviation.
        settings: `skies`, `pairs` and `workers`, as for `simulate_differences`.
    """
    if points < 1:
        raise InputError(f"points must be 1 or more, not {points}")
    at = prior.named(prior.sample(points, seed=seeds.derive(seed, 0, "fiducial parameters")))
    stencil = simulate_differences(
        folder, model, summaries, at=at, steps=steps_for(prior, steps or {}), seed=seed, **settings
    )
    return FisherDistribution(stencil, _sigmas(prior))


def steps_for(prior: Prior, given: Mapping[str, float]) -> dict[str, float]:
    """The steps that are given, and the usual ones for the other parameters."""
    for name in given.keys() - set(prior.names):
        raise unknown("parameter", name, prior.names)
    sigmas = prior.named(_sigmas(prior))
    return {name: float(f"{STEP_SIGMAS * sigma:.2g}") for name, sigma in sigmas.items()} | {**given}


def _sigmas(prior: Prior) -> Tensor:
    return prior.sample(100_000, seed=0).std(0)
