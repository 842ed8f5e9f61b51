"""Where in the prior simulations succeed.

A likelihood is learned only where there are simulations, and says nothing true elsewhere. So the
prior of every method is p(θ) P(success | θ), the distribution of the θ that training saw.
"""

from __future__ import annotations

import math
import warnings

import torch
from scipy import special
from torch import Tensor, nn
from torch.nn import functional

from eorml.inference.coordinates import Coordinates
from eorml.inference.settings import FEWEST_SIMULATIONS, Training
from eorml.inference.training import train
from eorml.plumbing.errors import InputError
from eorml.training.encoder import perceptron
from eorml.training.split import hold_out

MOST_ROWS = 16_384
REGIONS, EDGES = 128, 64
SURPRISE = 13.0  # In nats. Two samples of one distribution reach it once in a thousand times.
GAIN = 8.0  # On the network's output, so that it soon learns a sharp edge.
SETTINGS = Training(learning_rate=0.01, patience=50, max_epochs=150, device="cpu")


class Success(nn.Module):
    """ln P(success | θ), from a classifier on θ's `Coordinates`."""

    log_mean: Tensor
    """Of that chance over the prior."""

    def __init__(self, parameters: int, against_prior: bool = False) -> None:
        super().__init__()
        self.against_prior = against_prior
        self.logit = nn.Sequential(perceptron(parameters, 32, 32), nn.Linear(32, 1))
        self.log_odds = nn.Parameter(torch.zeros(()))
        self.register_buffer("log_mean", torch.zeros(()))

    def forward(self, points: Tensor) -> Tensor:
        rows = points.reshape(-1, points.shape[-1]).float().split(2**14)
        logits = GAIN * torch.cat([self.logit(some) for some in rows]).view(points.shape[:-1])
        # The second term makes a chance below 1% vanish, however high a likelihood strays there.
        return functional.logsigmoid(logits) - (logits + 5).clamp(max=0).square()

    def loss(self, succeeded: Tensor, points: Tensor) -> Tensor:
        logits, penalty = GAIN * self.logit(points)[:, 0], torch.zeros(())
        if self.against_prior:
            # The odds of a success against a draw from the prior are proportional to the chance.
            # That leaves its scale free, so of equally good fits take that with fewest failures.
            log_chance = functional.logsigmoid(logits)
            logits, penalty = log_chance + self.log_odds, -0.004 * succeeded * log_chance
        loss = functional.binary_cross_entropy_with_logits(logits, succeeded, reduction="none")
        return loss + penalty


def fit_success(coordinates: Coordinates, theta: Tensor, failed: Tensor) -> Success | None:
    """From the θ that succeeded, and any known to have failed; None if failures ignore θ.

    Failures that are not given show as a shortage of successes, beside draws from the prior.
    """
    good, bad = (_ungridded(coordinates, coordinates.of(rows)) for rows in (theta, failed))
    if len(good) < FEWEST_SIMULATIONS:
        return None
    draws = coordinates.draw(min(8 * len(good), 2 * MOST_ROWS))
    against_prior = _differ(_some(torch.cat([good, bad])), draws)
    others = draws[: 4 * len(good)] if against_prior else bad
    points = torch.cat([good, others]).float()
    succeeded = (torch.arange(len(points)) < len(good)).float()
    if not against_prior and not _differ(_some(good), _some(bad)):
        return None
    rows = _some(torch.arange(len(points)), 3 * MOST_ROWS)
    settings = SETTINGS.replace(batch_size=min(1024, len(rows) // 8))
    network = Success(theta.shape[1], against_prior)
    network.log_odds.data.fill_(math.log(1.5 * len(good) / len(others)))
    held_out = hold_out(rows, 0.2, seed=0)
    train(network, succeeded[rows], points[rows], rows, held_out, settings)
    with torch.no_grad():
        network.log_mean.copy_(network(coordinates.draw(2**15)).exp().mean().log())
        if against_prior:
            _require_explained(network(good) - network.log_mean, coordinates, theta)
    return network


def _require_explained(log_excess: Tensor, coordinates: Coordinates, theta: Tensor) -> None:
    """Refuse θ that crowd more than failures would make them, as draws from another prior do.

    Where simulations always fail, the rest are evenly spread. Where they sometimes fail, the rest
    are at most twice as dense as the prior, since a campaign stops if half of it fails.
    """
    low, high = log_excess.quantile(torch.tensor([0.25, 0.9])).exp().tolist()
    mismatch = coordinates.prior.mismatch(theta) or "theta is scarce in a part of the prior"
    if high > 2 and low < 0.6 * high:
        raise InputError(
            f"{mismatch}; give the prior that theta was drawn from. If most simulations failed, "
            "give the Campaign, or their θ as `failed`"
        )
    warnings.warn(
        f"{mismatch}. Simulations are taken to have failed where it is scarce, so the posterior's "
        "prior is that of the rows given",
        stacklevel=5,
    )


def _some(rows: Tensor, most: int = MOST_ROWS // 2) -> Tensor:
    return rows[torch.randperm(len(rows))[:most]]


def _ungridded(coordinates: Coordinates, points: Tensor) -> Tensor:
    """The distinct points. Those of a grid are spread over its cells, which stand for the prior."""
    points = points.unique(dim=0)
    for column in points.T:
        values, place = column.unique(return_inverse=True)
        if 1 < len(values) <= len(points) / 2:
            gaps = functional.pad(values.diff(), (1, 1), value=math.inf)
            column += gaps[:-1].minimum(gaps[1:])[place] * (torch.rand_like(column) - 0.5)
    return points[coordinates.log_prior(points).isfinite()]


def _differ(first: Tensor, second: Tensor) -> bool:
    """Whether some half-space or ball holds clearly more than its share of one sample."""
    if not len(first) or not len(second):
        return False
    points, size = torch.cat([first, second]).float(), first.shape[1]
    sparse = torch.randn(REGIONS, size) * (torch.rand(REGIONS, size) < 2.5 / size)
    directions = torch.cat([torch.eye(size), sparse, torch.randn(REGIONS // 2, size)])
    centres = _some(second, REGIONS // 2).float()
    heights = torch.cat([directions @ points.T, torch.cdist(centres, points)])
    low, high = heights.aminmax(dim=1, keepdim=True)
    bins = ((heights - low) * ((EDGES - 0.5) / (high - low + 1e-30))).long()
    counts = torch.stack(
        [
            torch.zeros(len(bins), EDGES).scatter_add_(1, part, torch.ones(part.shape))
            for part in bins.split([len(first), len(second)], 1)
        ]
    ).cumsum(-1)
    table = torch.stack([counts, counts[..., -1:] - counts]).double()  # Side, sample, region, edge.
    expected = table.sum(0, keepdim=True) * table.sum(1, keepdim=True) / len(points)
    return bool(special.rel_entr(table.numpy(), expected.numpy()).sum((0, 1)).max() > SURPRISE)
