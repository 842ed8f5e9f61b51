"""Sampling the posteriors of many observations at once, given a likelihood.

One bank of prior draws is scored against every observation. Each then gets a proposal of its own,
refitted to its importance weights in rounds, which give samples once those are even. The largest
weights are clipped for the fit (Koblents & Míguez 2015), which closes in by a few nats a round.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from eorml.inference.coordinates import Target
from eorml.inference.peaks import find_peaks
from eorml.inference.proposal import Mixture, Proposal
from eorml.plumbing.errors import SamplingError

OVERSAMPLING = 2  # Effective draws for each sample, which leaves few samples repeated.
TRUSTED = 150  # Effective draws in a round of 1000, below which it gives no samples.
PRIOR_SHARE = 0.02  # Of each round's draws, to bound the weights wherever the proposal is thin.
PEAK_SHARE = 0.25  # Likewise, round the peaks that a search has found.
BANK = 8192
POINTS_AT_ONCE = 2**16
FRUITLESS_ROUNDS = 40


def sample(target: Target, n: int) -> tuple[Tensor, Tensor]:
    """(observations, n, parameters) and the log evidences, following torch's global generator."""
    alone = target.observations == 1
    size = BANK if alone else min(target.bank_size, BANK + 64 * target.observations)
    bank = target.coordinates.draw(size)
    table, sampler = target.table(bank), _Sampler(target, n)
    for rows in torch.arange(target.observations).split(64):
        waiting = [_Round(rows, bank.expand(len(rows), -1, -1), table(rows), 0)]
        if alone:
            sampler.peaks = find_peaks(target, bank, waiting[0].log_weights[0])
        while waiting:
            waiting.extend(sampler.after(waiting.pop()))
    return sampler.samples[:, torch.randperm(n)], sampler.log_evidence / sampler.effective


class _Round(NamedTuple):
    """Weighted points for some of the observations."""

    rows: Tensor
    points: Tensor
    log_weights: Tensor
    fruitless: int
    """How many rounds have passed since all of these observations gained samples."""
    blocks: tuple[int, int] = (0, 0)
    """The proposal's components, and the points that each gave. The other draws follow."""


class _Sampler:
    def __init__(self, target: Target, n: int) -> None:
        self.target, self.coordinates, count = target, target.coordinates, target.observations
        self.peaks: Mixture | None = None
        self.samples = torch.empty(count, n, len(self.coordinates.prior), dtype=torch.float64)
        self.missing = torch.full((count,), n)
        self.efficiency = torch.zeros(count, dtype=torch.float64)
        self.log_evidence, self.effective = torch.zeros(2, count, dtype=torch.float64)

    def after(self, last: _Round) -> Iterator[_Round]:
        """Refit, draw and keep samples; yields the observations that need more."""
        if last.fruitless == FRUITLESS_ROUNDS or not last.log_weights.amax(1).isfinite().all():
            raise SamplingError(
                "a posterior could not be sampled: its likelihood is zero nearly everywhere, or is "
                "noisy, or too narrow for its precision. A learned one is like that for data "
                "unlike the simulations; check posterior.familiarity(x)"
            )
        live = fewest = 16 * max(5, last.points.shape[-1])
        draws = int(12 * live * 1.3 ** max(0, last.fruitless - 4))
        if (efficiency := float(self.efficiency[last.rows].median())) > 0.1:
            missing = float(self.missing[last.rows].double().median())
            draws = max(draws, int(1.2 * OVERSAMPLING * missing / efficiency))
        draws = min(draws, POINTS_AT_ONCE)
        if self.efficiency[last.rows].any():
            live = max(live, min(500, last.points.shape[1] // 12))
        for part in torch.arange(len(last.rows)).split(POINTS_AT_ONCE // draws):
            rows, components = last.rows[part], min(24, 4 * live // fewest)
            blocks = components, math.ceil(draws / components)
            picks = self._elite(last, part, live)
            proposal = Proposal.fit(picks, components, *self.coordinates.bounds)
            points, log_weights = self._weighed(rows, proposal, blocks[1])
            gained = self._keep(rows, points, log_weights)
            if (more := self.missing[rows] > 0).any():
                fruitless = 0 if gained[more].all() else last.fruitless + 1
                yield _Round(rows[more], points[more], log_weights[more], fruitless, blocks)

    def _elite(self, last: _Round, part: Tensor, live: int) -> Tensor:
        """Points to fit to, drawn by weights whose `live` largest have been made equal."""
        points, log_weights = last.points[part], last.log_weights[part]
        largest = log_weights.topk(min(live, points.shape[1] // 2), sorted=False).values
        clipped = log_weights.minimum(largest.nan_to_num(neginf=math.inf).amin(1, keepdim=True))
        climbing = self.efficiency[last.rows[part]] * points.shape[1] < live / 8
        if (count := math.prod(last.blocks)) and climbing.any():
            # On a slope, selection alone would shrink each component to a halt. So its points
            # are moved towards the side where their weights are higher.
            blocks = points[:, :count].unflatten(1, last.blocks)
            shares = clipped[:, :count].unflatten(1, last.blocks).softmax(-1).nan_to_num(0)
            uphill = shares[:, :, None] @ (blocks - blocks.mean(2, keepdim=True))
            ahead = blocks + 2 * torch.rand(*blocks.shape[:-1], 1) * uphill
            low, high = self.coordinates.bounds
            moves = climbing[:, None, None, None] & (ahead > low) & (ahead < high)
            blocks.copy_(ahead.where(moves, blocks))
        return resampled(points, clipped, torch.tensor([5 * live]))

    def _keep(self, rows: Tensor, points: Tensor, log_weights: Tensor) -> Tensor:
        effective = log_weights.softmax(1).square().sum(1).reciprocal().nan_to_num(0)
        self.efficiency[rows] = effective / points.shape[1]
        if not (trusted := effective >= TRUSTED * (points.shape[1] / 1000) ** 0.5).any():
            return trusted
        rows, effective, log_weights = rows[trusted], effective[trusted], log_weights[trusted]
        counts = (effective / OVERSAMPLING).long().minimum(self.missing[rows])
        picks = resampled(points[trusted], log_weights, counts)
        self.missing[rows] -= counts
        which, place = (torch.arange(picks.shape[1]) < counts[:, None]).nonzero(as_tuple=True)
        self.samples[rows[which], self.missing[rows[which]] + place] = picks[which, place]
        self.log_evidence[rows] += effective * (
            log_weights.logsumexp(1) - math.log(points.shape[1])
        )
        self.effective[rows] += effective
        return trusted

    def _weighed(self, rows: Tensor, proposal: Proposal, each: int) -> tuple[Tensor, Tensor]:
        """Draws from the proposal, the prior and any peaks, weighted as from their mixture."""
        fitted = proposal.draw(each)
        wide = self.coordinates.draw(len(rows), math.ceil(PRIOR_SHARE * fitted.shape[1]))
        parts = [(fitted, proposal.log_prob), (wide, self.coordinates.log_prior)]
        if self.peaks is not None:
            each = math.ceil(PEAK_SHARE * fitted.shape[1] / self.peaks.means.shape[1])
            parts.append((self.peaks.draw(each), self.peaks.log_prob))
        points = torch.cat([drawn for drawn, _ in parts], 1)
        densities = [log_prob(points) for _, log_prob in parts]
        shares = torch.tensor([drawn.shape[1] / points.shape[1] for drawn, _ in parts])
        mixed = (torch.stack(densities).float() + shares.log()[:, None, None]).logsumexp(0)
        log_posterior = self.target.log_posterior(rows, points, log_prior=densities[1])
        return points, (log_posterior - mixed).where(log_posterior.isfinite(), -math.inf)


def resampled(points: Tensor, log_weights: Tensor, counts: Tensor) -> Tensor:
    """Systematic resampling, which repeats a point only if its weight is above 1 / count.

    Each row holds its own count of points, and then padding.
    """
    cumulative = log_weights.softmax(1).cumsum(1, dtype=torch.float64)
    steps = torch.arange(int(counts.max())) + torch.rand(len(points), 1, dtype=torch.float64)
    picks = torch.searchsorted(cumulative, steps / counts[:, None] * cumulative[:, -1:], right=True)
    return points[torch.arange(len(points))[:, None], picks.clamp(max=points.shape[1] - 1)]
