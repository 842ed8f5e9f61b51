"""Telling whether an observation is like any simulation."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import torch
from scipy import stats
from torch import Tensor

from eorml.inference.wild import FEWEST_ROWS, fence, leading_directions, project, trend, whitener
from eorml.plumbing.arrays import slabs

NEIGHBOURS = 8
REFERENCES, TRIALS = 4096, 8192
MARGIN = 1.1
ADVICE = "look for residual foregrounds, other units or bins, or too narrow a prior"


@dataclass(frozen=True)
class Familiarity:
    """Each field has the leading axes of the observations."""

    isolation: Tensor
    """How far it lies from the simulations, over how far the most isolated simulation does."""
    p_value: Tensor
    """The share of simulations that are as isolated."""

    @property
    def unfamiliar(self) -> Tensor:
        """Unlike every simulation, so that no posterior can be trusted."""
        return self.isolation > MARGIN

    @property
    def unusual(self) -> Tensor:
        """As isolated as only one simulation in a hundred, or more so."""
        return (self.p_value <= 0.01) | self.unfamiliar

    @property
    def verdict(self) -> str:
        """The result in plain words."""
        if (total := self.p_value.numel()) > 1:
            return (
                f"Of {total} observations, {int(self.unusual.sum())} are unusual and "
                f"{int(self.unfamiliar.sum())} are unlike every simulation."
            )
        if self.unfamiliar:
            return f"The observation is unlike every simulation; {ADVICE}."
        if self.unusual:
            return (
                f"The observation is unusual (outlier p-value {float(self.p_value):.2g}). That may "
                "be chance, but faint residual foregrounds look the same, and bias the posterior."
            )
        p_value = float(self.p_value)
        return f"The observation is typical of the simulations (outlier p-value {p_value:.2f})."

    def warn(self, trials: int) -> None:
        """Warn the caller's caller of data that are stranger than chance explains."""
        count, total = int(self.unfamiliar.sum()), self.p_value.numel()
        # Among thousands of good observations, one or two lie beyond all simulations by chance.
        if count == total or stats.binom.sf(count - 1, total, 1 / (trials + 1)) < 0.05:
            which = "the observation is" if total == 1 else f"{count} of {total} observations are"
            warnings.warn(
                f"{which} unlike every simulation, so the posterior cannot be trusted; {ADVICE}",
                stacklevel=3,
            )
        elif total == 1 and self.unusual:
            warnings.warn(
                f"the observation is more isolated than {1 - float(self.p_value):.2%} of the "
                "simulations; check its fit with predictive_check",
                stacklevel=3,
            )


@dataclass(frozen=True)
class Neighbourhood:
    """Half of the simulations as a map, and how isolated the other half are on it.

    Isolation is the larger of two scores. One is the distance to the nearest simulations, between
    whitened summaries and in units of the map's local spacing. The other is the `Misfit`.
    """

    directions: Tensor
    widths: Tensor
    """Of the coordinates that `project` gives."""
    references: Tensor
    spacings: Tensor
    trials: Tensor
    """The rising scores of the other half."""
    misfit: Misfit | None = None

    @classmethod
    def fit(cls, points: Tensor | None, scaled: Tensor, in_map: Tensor) -> Neighbourhood:
        """From θ's coordinates and x. Rows that share a sky must be on one side of `in_map`."""
        mapped, others = (
            side.nonzero()[:, 0][torch.randperm(int(side.sum()))[:most]]
            for side, most in ((in_map, REFERENCES), (~in_map, TRIALS))
        )
        directions = leading_directions(scaled[mapped], len(mapped) // 4)
        known, unseen = project(scaled[mapped], directions), project(scaled[others], directions)
        widths = unseen.std(0, correction=0).clamp(min=1e-3)
        known, unseen = known / widths, unseen / widths
        if directions.shape[1] < scaled.shape[1]:
            # The rows that chose the directions leave less outside them than new rows do.
            known[:, -1] += (unseen.mean(0) - known.mean(0))[-1]
        spacings = _nearest(known, known, NEIGHBOURS + 1)[0].mean(1)
        fitted = cls(directions, widths, known, spacings + 0.1 * spacings.mean() + 1e-6, widths)
        scores = fitted._distance(unseen)
        if points is not None and len(mapped) >= FEWEST_ROWS:
            misfit = Misfit.fit(points[mapped], known)
            misfits = misfit(unseen)
            # The misfit is the keener score, so it gets most of the false alarms.
            weight = scores.quantile(0.998) / misfits.quantile(0.991).clamp(min=1e-6)
            misfit = replace(misfit, weight=weight, furthest=_furthest(misfits))
            fitted, scores = replace(fitted, misfit=misfit), scores.maximum(weight * misfits)
        return replace(fitted, trials=scores.sort().values)

    def judge(self, scaled: Tensor, impossible: Tensor) -> Familiarity:
        """`impossible` marks rows that differ in an entry on which all simulations agree."""
        at = project(scaled.reshape(-1, scaled.shape[-1]), self.directions) / self.widths
        scores = self._distance(at).nan_to_num(torch.inf).where(~impossible.flatten(), torch.inf)
        isolation = scores / _furthest(self.trials)
        if self.misfit is not None:
            misfits = self.misfit(at).nan_to_num(torch.inf)
            scores = scores.maximum(self.misfit.weight * misfits)
            isolation = isolation.maximum((misfits / self.misfit.furthest).square())
        beyond = len(self.trials) - torch.searchsorted(self.trials, scores)
        p_value = (beyond + 1) / (len(self.trials) + 1)
        return Familiarity(isolation.view(impossible.shape), p_value.view(impossible.shape))

    def _distance(self, at: Tensor) -> Tensor:
        distances, nearest = _nearest(at, self.references, NEIGHBOURS)
        return distances.mean(1) / self.spacings[nearest].mean(1)


@dataclass(frozen=True)
class Misfit:
    """How badly even the best θ explain a summary: √(−2 ln) of its evidence, up to a constant.

    The summary at each θ is taken to be Gaussian about its `trend`. Those θ with similar means
    form a group, which has a covariance of its own. The noise is far smaller than the spread of
    the whole prior, so this sees much that the distance to other simulations does not.
    """

    means: Tensor
    """(θ, coordinates)"""
    groups: Tensor
    """Of each θ."""
    whiteners: Tensor
    """(groups, coordinates, coordinates)"""
    weight: Tensor
    """Brings it to the scale of the other score."""
    furthest: Tensor
    """The largest misfit of a simulation."""

    @classmethod
    def fit(cls, points: Tensor, values: Tensor) -> Misfit:
        means, distances = trend(points, values)
        # A simulation that the trend does not explain stands for itself.
        means = means.where((distances <= fence(distances))[:, None], values)
        residuals, count = values - means, len(values)
        white = (means @ whitener(residuals.T @ residuals / count)).float()
        # The gaps between neighbouring means count as scatter, or data would fall into them.
        gaps = means - means[_nearest(white, white, 2)[1][:, 1]]
        scatter = torch.cat([residuals, gaps / 2])
        pooled = scatter.T @ scatter / count
        pooled += values.shape[1] / count * pooled.diagonal().diag() / 4 + 1e-8
        groups = _nearest(means, means[: min(16, count // 150 + 1)], 1)[1][:, 0]
        whiteners = []
        for group in range(int(groups.max()) + 1):
            own = scatter[(groups == group).repeat(2)]
            # A small group borrows the correlations of all, and a little of their variances.
            sizes = ((own.square().sum(0) / pooled.diagonal() + 10) / (len(own) / 2 + 10)).sqrt()
            borrowed = 10 * values.shape[1]
            covariance = own.T @ own + borrowed * pooled * sizes * sizes[:, None]
            whiteners.append(whitener(covariance / (len(own) / 2 + borrowed)))
        return cls(means, groups, torch.stack(whiteners), *torch.ones(2))

    def __call__(self, values: Tensor) -> Tensor:
        log_weights = self.whiteners.diagonal(0, 1, 2).log().sum(1)
        log_weights -= log_weights[self.groups].logsumexp(0)
        evidence = torch.empty(len(self.whiteners), len(values), dtype=torch.float64)
        for group, whiten in enumerate(self.whiteners):
            means = self.means[self.groups == group] @ whiten
            for part in slabs(len(values), len(means) // 2 + 1, values.device):
                squares = torch.cdist(values[part].double() @ whiten, means).square_()
                evidence[group, part] = squares.mul_(-0.5).logsumexp(1) + log_weights[group]
        return (-2 * evidence.logsumexp(0)).clamp(min=0).sqrt().float()


def _furthest(scores: Tensor) -> Tensor:
    """The largest score, unless that is wild and would hide everything below it."""
    return scores.max().minimum(fence(scores)).clamp(min=1e-6)


def _nearest(points: Tensor, references: Tensor, count: int) -> tuple[Tensor, Tensor]:
    found = [
        torch.cdist(points[part], references).topk(min(count, len(references)), largest=False)
        for part in slabs(len(points), len(references) // 8 + 1, points.device)
    ]
    return torch.cat([one.values for one in found]), torch.cat([one.indices for one in found])
