"""The Fisher matrix of a summary, from simulations.

F = ∂μᵀ C⁻¹ ∂μ, for a Gaussian summary whose covariance C does not depend on θ. For any other,
F⁻¹ is still the covariance of the best estimate of θ that is linear in the summary.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from eorml.campaign.differences import Differences, require_differences, slopes, whitener
from eorml.plumbing.errors import InputError

FEWEST_PAIRS = 3
SPARE_SKIES = 5
SIGNIFICANCE = 2  # Standard errors by which the information in every direction must exceed zero.
DEGENERATE = 1e-7  # An eigenvalue of the correlation matrix that rounding could explain.


@dataclass(frozen=True)
class Fisher:
    matrix: Tensor
    names: tuple[str, ...]
    noise_bias: Tensor
    """What noise in the derivatives adds to the plain estimate."""
    fluctuations: Tensor = field(repr=False)
    """(terms, parameters, parameters): independent terms of the matrix's error, by jackknife."""
    pairs: int = field(repr=False)
    """How many of those terms, the last, are from the derivatives."""
    unconstrained: str | None
    """Why the matrix has no inverse, if so. Only a Fisher distribution returns such a matrix."""
    by_simulations: dict[tuple[int, int], tuple[float, float]] = field(default_factory=dict)
    """ln det F and its error, from fewer (skies, pairs). It has converged if they agree."""
    by_step: dict[float, tuple[float, float]] = field(default_factory=dict)
    """The same for multiples of the steps, where a forecast tried them."""

    @property
    def covariance(self) -> Tensor:
        return self.matrix.inverse()

    @property
    def errors(self) -> Tensor:
        """Each parameter's marginal standard deviation."""
        return self.covariance.diagonal().sqrt()

    @property
    def log_det(self) -> float:
        """ln det F, or minus infinity if a direction is unconstrained."""
        return -math.inf if self.unconstrained else float(self.matrix.logdet())

    @property
    def log_det_error(self) -> float:
        if self.unconstrained:
            return math.inf
        return float((self.fluctuations * self.covariance).sum((1, 2)).norm())

    def times(self, fields: float) -> Fisher:
        """For a survey of so many independent skies, each like those simulated."""
        if not fields > 0:
            raise InputError(f"fields must be above 0, not {fields}")
        errors = fields * self.noise_bias, fields * self.fluctuations
        return Fisher(fields * self.matrix, self.names, *errors, self.pairs, self.unconstrained)

    def with_prior(self, sigmas: Tensor) -> tuple[Tensor, Tensor]:
        """F plus the precision of independent priors, and the terms of the error of its ln det.

        Directions that the derivatives' noise could explain count as having no information. Were
        only negative ones dropped, the noisiest summary would seem the most informative. The
        error of such a direction spans what it might hold.
        """
        values, vectors, terms, real = self._directions(sigmas)
        errors = terms.norm(dim=0).clamp(min=1e-300)
        weights = (1 / (1 + values)).where(real, (values.clamp(min=0) + errors).log1p() / errors)
        total = (vectors * (values.where(real, 0) + 1)) @ vectors.T / sigmas.outer(sigmas)
        return total, terms @ weights

    def hidden_nats(self, sigmas: Tensor) -> Tensor:
        """How much `with_prior` would gain, were each direction one error of its noise higher."""
        values, _, terms, real = self._directions(sigmas)
        highest = values.clamp(min=0) + terms[-self.pairs :].norm(dim=0)
        return (highest.log1p() - values.where(real, 0).log1p()).sum() / 2

    def _directions(self, sigmas: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """F's eigenvalues and vectors in units of the prior, their errors, and which are real."""
        values, vectors = torch.linalg.eigh(self.matrix * sigmas.outer(sigmas))
        directions = vectors * sigmas[:, None]
        terms = (directions.T @ self.fluctuations @ directions).diagonal(0, 1, 2)
        return values, vectors, terms, values > SIGNIFICANCE * terms[-self.pairs :].norm(dim=0)

    def least_precisions(self) -> Tensor:
        """1/σ of each parameter with the others known, less one error of the derivatives' noise."""
        noise = self.fluctuations[-self.pairs :].diagonal(0, 1, 2).norm(dim=0)
        return (self.matrix.diagonal() - noise).clamp(min=0).sqrt()

    def __str__(self) -> str:
        if self.unconstrained:
            return self.unconstrained
        errors = zip(self.names, self.errors.tolist(), strict=True)
        listed = ", ".join(f"σ({name}) = {error:.3g}" for name, error in errors)
        return f"ln det F = {self.log_det:.2f} ± {self.log_det_error:.2f}; {listed}"


def fisher(
    fiducial: Any,
    plus: Any = None,
    minus: Any = None,
    steps: Any = None,
    *,
    names: Sequence[str] | None = None,
    debias: bool = True,
) -> Fisher:
    """The Fisher matrix by central differences. Too few simulations, or no constraint, is an error.

    Args:
        fiducial: (skies, entries) summaries at θ; or a `Differences`, which holds all four.
        plus, minus: (parameters, pairs, entries) at θ ± step. Share seeds within a pair.
        steps: (parameters,)
        debias: removes the biases of inverting a sample covariance (Hartlap et al. 2007) and of
            noise in the derivatives, both of which favour long summaries.
    """
    data = fiducial
    if plus is None:
        require_differences(data, "an only argument")
    else:
        data = Differences(fiducial, plus, minus, steps, tuple(names or ()))
    rows = data.skies()
    rows = rows[(rows != rows.round()).sum(1) > 2]  # Counts and zeros may repeat by chance.
    if len(rows) and len({row.tobytes() for row in rows.detach().numpy()}) < 0.9 * len(rows):
        raise InputError("fiducial simulations repeat each other; give each a seed of its own")
    found = estimate(data, debias=debias)
    if found.unconstrained:
        raise InputError(found.unconstrained)
    skies, pairs, entries = (
        data.fiducial.shape[0],
        data.plus.shape[1],
        data.skies(slice(1)).shape[1],
    )
    for share in (8, 4, 2):
        # Only the skies beyond the number of entries sharpen the estimate.
        fewer = entries + (skies - entries) // share, pairs // share
        if fewer[0] >= entries + SPARE_SKIES and fewer[1] >= FEWEST_PAIRS:
            part = estimate(data, *fewer, debias=debias)
            found.by_simulations[fewer] = part.log_det, part.log_det_error
    found.by_simulations[skies, pairs] = found.log_det, found.log_det_error
    return found


def estimate(
    data: Differences, skies: int | None = None, pairs: int | None = None, *, debias: bool = True
) -> Fisher:
    """From the first simulations. A direction without information is noted, and is no error."""
    fiducial = data.skies(slice(skies))
    each = slopes(data.pairs(slice(pairs)), data.steps)
    (n, entries), m = fiducial.shape, each.shape[1]
    if n < entries + SPARE_SKIES:
        raise InputError(
            f"{n} fiducial simulations are too few for {entries} entries; give at least "
            f"{entries + SPARE_SKIES}, and better {2 * entries + 100}, or compress the summary"
        )
    if debias and m < FEWEST_PAIRS:
        raise InputError(
            f"{m} pairs of simulations are too few to measure the derivatives' noise; give "
            f"{FEWEST_PAIRS} or more"
        )
    whiten = whitener(fiducial)
    white, each, rank = (
        (fiducial - fiducial.double().mean(0)) @ whiten,
        each @ whiten,
        whiten.shape[1],
    )
    hartlap = (n - rank - 2) / (n - 1) if debias else 1.0
    mean = each.mean(1)
    scatter = each - mean[:, None]
    squares = torch.einsum("aie,bie->iab", scatter, scatter)
    bias = hartlap * squares.sum(0) / (m * max(m - 1, 1))
    matrix = hartlap * mean @ mean.T - debias * bias

    # Leaving out one sky changes the inverse covariance by rank one (Sherman & Morrison 1950).
    pulls, leverage = white @ mean.T, white.square().sum(1) * n / (n - 1) ** 2
    by_sky = (
        pulls[:, :, None] * pulls[:, None] / (n * (1 - leverage).clamp(min=1 / n))[:, None, None]
    )
    # The jackknife overstates a variance by n / (n − entries).
    by_sky = (by_sky - by_sky.mean(0)) * ((n - rank) / n) ** 0.5
    linear = torch.einsum("aie,be->iab", scatter, mean)
    by_pair = (linear + linear.mT) / max(m - 1, 1) - 2 * debias * squares / max(
        (m - 1) * (m - 2), 1
    )
    fluctuations = hartlap * torch.cat([by_sky, by_pair - by_pair.mean(0)])
    names = data.names
    return Fisher(
        matrix, names, bias, fluctuations, m, _weakness(matrix, bias, fluctuations, names, n, m)
    )


def _weakness(
    matrix: Tensor,
    bias: Tensor,
    fluctuations: Tensor,
    names: tuple[str, ...],
    skies: int,
    pairs: int,
) -> str | None:
    scale = (matrix + bias).diagonal().clamp(min=1e-300).rsqrt()
    values, vectors = torch.linalg.eigh(matrix * scale[:, None] * scale)
    for value, unit in zip(values.tolist(), vectors.T, strict=True):
        direction = unit * scale
        of_skies, of_pairs = (direction @ fluctuations @ direction).split([skies, pairs])
        noise = float(of_pairs.norm())
        if value > max(SIGNIFICANCE * noise, DEGENERATE):
            if value > SIGNIFICANCE * float(of_skies.norm()):
                continue
            return f"{skies} fiducial simulations are too few to fix the covariance; give more"
        direction = direction / direction[unit.abs().argmax()]
        terms = zip(direction.tolist(), names, unit.abs() > 0.05, strict=True)
        text = " ".join(f"{weight:+.2g} × {name}" for weight, name, shown in terms if shown)
        text = text.removeprefix("+").removeprefix("1 × ")
        if value + SIGNIFICANCE * noise < 1e-3:
            return (
                f"the data do not constrain the direction {text}; fix one of its parameters, "
                "or use another summary"
            )
        return (
            f"{pairs} pairs of simulations are too few to tell whether the data constrain the "
            f"direction {text}: its derivative is lost in noise. Give more pairs or larger steps, "
            "and share seeds within each pair"
        )
    return None
