"""A summary's Fisher information over the prior, and what may be said of several summaries."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.campaign.differences import WIDEST_STEP
from eorml.diagnostics.fisher import Fisher

CLEAR_LEAD = 2  # Standard errors.


def is_resolved(gain: float, hidden: float) -> bool:
    """Whether the nats that noise could hide are few, or few beside the gain."""
    return hidden <= max(0.25, 0.15 * gain)


@dataclass(frozen=True)
class Information:
    """One summary's information at each point of a Fisher distribution, in the units of θ."""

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
    hidden: Tensor
    """How many more nats the noise in the derivatives could hide, at one standard error."""
    errors_dex: dict[str, Tensor] = field(default_factory=dict)
    """The marginal standard deviation of log₁₀ θ, for each parameter with a logarithmic prior."""

    @classmethod
    def at(
        cls,
        one_field: Fisher,
        sigmas: Tensor,
        logarithmic: Mapping[str, float],
        steps: Tensor,
        fields: float,
    ) -> Information:
        """At one point. `logarithmic` has θ for each parameter whose σ is that of log₁₀ θ."""
        found = one_field.times(fields)
        per_dex = {name: theta * math.log(10) for name, theta in logarithmic.items()}
        sigmas = sigmas * steps.new_tensor([per_dex.get(name, 1) for name in found.names])
        total, shifts = found.with_prior(sigmas)
        # In units of the prior, so that parameters of very different sizes lose no precision.
        relative = total * sigmas.outer(sigmas)
        variances, gain = relative.inverse().diagonal() * sigmas**2, relative.logdet()[None] / 2
        moves = (total.diagonal() - sigmas**-2).clamp(min=0) * steps**2 / fields
        errors = dict(zip(found.names, variances.sqrt()[:, None], strict=True))
        return cls(
            log_det=torch.tensor([found.log_det]),
            log_det_error=torch.tensor([found.log_det_error]),
            log_det_with_prior=2 * (gain - sigmas.log().sum()),
            gain=gain,
            variances=variances[None],
            shifts=shifts[:, None] / 2,
            step_sigmas=moves.max().sqrt()[None],
            hidden=found.hidden_nats(sigmas)[None],
            errors_dex={name: errors[name] / size for name, size in per_dex.items()},
        )

    @classmethod
    def joined(cls, points: Sequence[Information]) -> Information:
        shifts = torch.nn.utils.rnn.pad_sequence([one.shifts[:, 0] for one in points])
        errors = {
            name: torch.cat([one.errors_dex[name] for one in points])
            for name in points[0].errors_dex
        }
        return cls(
            log_det=torch.cat([one.log_det for one in points]),
            log_det_error=torch.cat([one.log_det_error for one in points]),
            log_det_with_prior=torch.cat([one.log_det_with_prior for one in points]),
            gain=torch.cat([one.gain for one in points]),
            variances=torch.cat([one.variances for one in points]),
            shifts=shifts,
            step_sigmas=torch.cat([one.step_sigmas for one in points]),
            hidden=torch.cat([one.hidden for one in points]),
            errors_dex=errors,
        )

    def at_least(self, part: Information) -> Information:
        """Raised, wherever it is lower, to that of a part of its data. Its error stays its own."""
        gain, better = self.gain.maximum(part.gain), part.log_det > self.log_det
        return replace(
            self,
            log_det=part.log_det.where(better, self.log_det),
            log_det_error=part.log_det_error.where(better, self.log_det_error),
            log_det_with_prior=self.log_det_with_prior.maximum(part.log_det_with_prior),
            gain=gain,
            variances=self.variances.minimum(part.variances),
            step_sigmas=self.step_sigmas.maximum(part.step_sigmas),
            hidden=(self.gain + self.hidden).maximum(part.gain + part.hidden) - gain,
            errors_dex={n: one.minimum(part.errors_dex[n]) for n, one in self.errors_dex.items()},
        )

    @property
    def unconstrained(self) -> int:
        return int(self.log_det.isinf().sum())

    @property
    def median_gain(self) -> tuple[float, float]:
        """With its error, from both the choice of points and the bank of seeds."""
        return _median(self.gain, self.shifts)

    @property
    def is_lower_bound(self) -> bool:
        """Whether noise could hide so much that the gain is only a lower bound."""
        return not is_resolved(float(self.gain.quantile(0.5)), float(self.hidden.quantile(0.5)))

    def lead_over(self, other: Information) -> tuple[float, float]:
        """The median of its gain less the other's. Shared points and seeds cancel in the error."""
        return _median(self.gain - other.gain, self.shifts - other.shifts)

    def variance_ratio(self, other: Information) -> tuple[float, float]:
        """How many times smaller than the other's its variances are, with the error.

        It is the geometric mean over parameters, and the median over points. The seeds' part of
        the error is taken to be that of the ratio of determinants.
        """
        logs = (other.variances / self.variances).log()
        median, error = _median(logs.mean(1), (self.shifts - other.shifts) * 2 / logs.shape[1])
        return math.exp(median), math.exp(median) * error

    def __str__(self) -> str:
        """The median gain in nats, as far as it is known."""
        gain, error = self.median_gain
        if not self.is_lower_bound:
            return f"{gain:.2f} ± {error:.2f}"
        return f"at least {gain:.2f}" if gain >= 0.01 else "not measured"


def _median(values: Tensor, shifts: Tensor) -> tuple[float, float]:
    resampled = np.random.default_rng(0).choice(values.numpy(), (1000, len(values)))
    error = math.hypot(np.median(resampled, axis=1).std(), shifts.mean(1).norm())
    return float(np.median(values.numpy())), error


def ranking_results(ranked: Mapping[str, Information], alone: Collection[str]) -> dict[str, Any]:
    """The `verdict` on the summaries named in `alone`, and a row of JSON values for each entry."""
    singles = {name: one for name, one in ranked.items() if name in alone}
    leader = next(iter(singles.values()))
    return {
        "verdict": verdict(singles) + caveats(ranked, singles),
        "ranking": {name: _row(one, leader) for name, one in ranked.items()},
    }


def verdict(ranked: Mapping[str, Information]) -> str:
    """Which summary wins, or which cannot be told from the first."""
    (first, best), *others = ranked.items()
    if best.median_gain[0] < 0.01:
        return "At most points no summary has information that stands out from the noise."
    start = f"gains {best} nats over the prior"
    leads = {name: best.lead_over(one) for name, one in others}
    tied, undecided = [], []
    for name, (lead, error) in leads.items():
        if not ranked[name].is_lower_bound:
            tied += [name] if lead <= CLEAR_LEAD * error else []
        elif lead <= CLEAR_LEAD * error + ranked[name].hidden.quantile(0.5):
            undecided.append(name)
    if undecided:
        return f"'{first}' {start}, but {_listed(undecided + tied)} may gain as much or more."
    if tied:
        return f"'{first}' {start}, and is tied within errors with {_listed(tied)}."
    if not leads:
        return f"'{first}' {start}."
    second = min(leads, key=leads.__getitem__)
    if best.is_lower_bound or ranked[second].is_lower_bound:
        return f"'{first}' wins: it {start}."
    lead, error = leads[second]
    return f"'{first}' wins: it {start}, and {lead:.2f} ± {error:.2f} more than '{second}'."


def caveats(ranked: Mapping[str, Information], alone: Collection[str]) -> str:
    text, widest = "", max(float(ranked[name].step_sigmas.median()) for name in alone)
    if widest > WIDEST_STEP:
        text += (
            f" A step moves the data by {widest:.2g} standard deviations, which flatters curved "
            "summaries such as networks; give smaller fisher.steps, or leave them out."
        )
    if noisy := [name for name, one in ranked.items() if one.is_lower_bound]:
        text += (
            f" Noise in the derivatives leaves only a lower bound on the gain of {_listed(noisy)}; "
            "raise fisher.pairs to measure it."
        )
    return text


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _row(found: Information, leader: Information) -> dict[str, Any]:
    return {
        "median_gain": found.median_gain[0],
        "error": found.median_gain[1],
        "gain_text": str(found),
        "lower_bound": found.is_lower_bound,
        "lead_over_best_alone": found.lead_over(leader),
        "unconstrained": found.unconstrained,
        "step_sigmas": float(found.step_sigmas.median()),
        "median_errors": found.variances.median(0).values.sqrt().tolist(),
        "median_errors_dex": {name: float(one.median()) for name, one in found.errors_dex.items()},
        "log_det": [float(value) if value.isfinite() else None for value in found.log_det],
        "log_det_with_prior": found.log_det_with_prior.tolist(),
    }
