"""Quantities that each simulation gives beside its summary, inferred along with θ."""

from collections.abc import Mapping, Sequence
from itertools import product

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from eorml.inference.likelihoods import GaussianMixture
from eorml.inference.settings import Training
from eorml.observables import Observable
from eorml.plumbing.arrays import as_tensor, slabs
from eorml.plumbing.errors import InputError, unknown
from eorml.training.encoder import embedding

QUANTILES = 513
MOST_QUANTITIES = 64

Quantities = Mapping[str, ArrayLike | Observable] | Sequence[str]


def columns_of(
    derived: Quantities, rows: int, observables: Mapping[str, Observable]
) -> dict[str, Tensor]:
    """A column for each quantity. A history or a table gives one for each of its coordinates."""
    if not isinstance(derived, Mapping):
        if isinstance(derived, str) or not all(isinstance(name, str) for name in derived):
            raise InputError("give derived quantities by name, as a dict of arrays")
        if missing := [name for name in derived if name not in observables]:
            raise unknown("observable of this campaign", missing[0], observables)
        derived = {name: observables[name] for name in derived}
    columns = {}
    for name, given in derived.items():
        values, axes = (given.values, given.axes) if isinstance(given, Observable) else (given, {})
        values = as_tensor(values, name).double().cpu()
        if values.shape != (rows, *map(len, axes.values())):
            raise InputError(f"{name} has shape {tuple(values.shape)}; give one value for each row")
        labels = [[f"{axis}_{at:g}" for at in grid] for axis, grid in axes.items()]
        for label, column in zip(product(*labels), values.reshape(rows, -1).T, strict=True):
            columns["_".join([name, *label])] = column
    if len(columns) > MOST_QUANTITIES:
        raise InputError(
            f"derived holds {len(columns)} quantities, and the limit is {MOST_QUANTITIES}; pick "
            "some from a history, as in {'x_HI_7': history.at(redshift=7)}"
        )
    return columns


class Derived(nn.Module):
    """p(quantities | θ, x), which turns any method's samples of θ into joint samples.

    It learns the quantities' ranks among the simulations, so samples stay within their range and
    can pile up at a bound, as a neutral fraction does at 0.
    """

    quantiles: Tensor

    def __init__(self, count: int, entries: int, parameters: int, settings: Training) -> None:
        super().__init__()
        width = settings.hidden_features
        self.split = [entries, parameters]
        self.embedding = nn.Sequential(
            embedding(entries, width, settings.map_shape), nn.Linear(width, 2 * count)
        )
        self.mixture = GaussianMixture(count, 2 * count + parameters, width, 3, full=True)
        self.register_buffer("quantiles", torch.zeros(QUANTILES, count, dtype=torch.float64))

    def targets(self, values: Tensor) -> Tensor:
        """Keep the distribution of these values, and return their ranks as normal scores."""
        # With a knot for every few simulations, their noise would show as spikes in posteriors.
        # They are denser in the tails, so that a wild value stretches little but its own rank.
        knots = torch.linspace(0, torch.pi, min(QUANTILES, 8 + len(values) // 30)).double()
        places = torch.linspace(1, -1, QUANTILES, dtype=torch.float64).acos() / torch.pi
        table = values.double().sort(0).values
        for levels in ((1 - knots.cos()) / 2, places):
            table = _interpolated(table, levels[:, None].expand(-1, values.shape[1]))
        self.quantiles.copy_(table)
        table, values = table.T.contiguous(), values.double().T.contiguous()
        first, past = (torch.searchsorted(table, values, side=side) for side in ("left", "right"))
        below, above = (table.gather(1, at.clamp(0, QUANTILES - 1)) for at in (first - 1, first))
        between = first - 1 + (values - below) / (above - below)
        # Equal values sit well inside their stretch of ranks, so that no fitted tail leaks out.
        tied = first + (0.5 + 0.08 * torch.randn_like(values)) * (past - 1 - first)
        levels, margin = (
            tied.where(past > first, between).T / (QUANTILES - 1),
            0.5 / values.shape[1],
        )
        return torch.special.ndtri(levels.clamp(margin, 1 - margin)).float()

    def loss(self, scores: Tensor, condition: Tensor) -> Tensor:
        x, points = condition.split(self.split, -1)
        return self.mixture.loss(scores, torch.cat([self.embedding(x), points], -1))

    def sample(self, x: Tensor, points: Tensor) -> Tensor:
        """(observations, n, quantities), from scaled x and its (observations, n, parameters)."""
        embedded = torch.cat([self.embedding(some) for some in x.split(256)])
        rows, n = points.flatten(0, 1).to(x), points.shape[1]
        values = torch.empty(len(rows), self.quantiles.shape[1], dtype=torch.float64)
        for part in slabs(len(rows), 32, x.device):
            which = torch.arange(part.start, part.stop) // n
            scores = self.mixture.sample(torch.cat([embedded[which], rows[part]], -1))
            values[part] = _interpolated(self.quantiles, torch.special.ndtr(scores.double()))
        return values.view(len(x), n, -1)


def _interpolated(ordered: Tensor, levels: Tensor) -> Tensor:
    position = levels * (len(ordered) - 1)
    below = position.long().clamp(max=len(ordered) - 2)
    return ordered.gather(0, below).lerp(ordered.gather(0, below + 1), position - below)
