"""The excursion set with recombinations and X-ray ionisation (Sobacchi & Mesinger 2014).

A cell is ionised if ζ f_coll > (1 − x_e)(1 + N / (1 + δ)) at any radius, where δ, x_e and the
recombinations so far, N, are all smoothed. The largest such radius sets the cell's ionising flux.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from eorml.sky.fast.collapse import DENSITY_STEPS
from eorml.sky.fast.dawn.cellwise import At, cellwise, where
from eorml.sky.fast.dawn.flooding import Radius, flood, gamma_if_ionised, photons_at
from eorml.sky.fast.dawn.matter import Moment, bubble_haloes
from eorml.sky.fast.fused import at_least
from eorml.sky.fast.ionisation import LEVELS, STEP, Smoothed

DARK = 1e-5
"""The mean ζ f_coll below which 21cmFAST ionises nothing."""
RINGING = 1.5
"""Smoothing can carry x_e past its highest value, but not this many times as far from the mean."""


@dataclass(frozen=True)
class Budget:
    """The ionising photons of some rows at one node."""

    photons: Tensor
    """(radii, rows, steps + 1): ζ f_coll by smoothed density, in any unit."""
    mean: Tensor
    """(rows,): the mean ζ f_coll, to which each radius is rescaled."""
    gamma_per_mpc: Tensor
    """(rows,): Γ in 10⁻¹² / s, for each Mpc of a bubble's radius and unit of ζ f_coll."""
    growth: Tensor
    """(rows,): the factor on δ, which is 1 without photon conservation."""


def ionise(
    budget: Budget, node: Moment, electrons: Tensor, recombinations: Tensor
) -> tuple[Tensor, Tensor]:
    """The neutral fraction, and Γ where a cell is ionised. Fields have the shape (rows, cells)."""
    box, smoothed = node.matter.box, node.smoothed
    haloes, _ = bubble_haloes(box, node.redshift)
    photons = _rescaled(budget, smoothed)
    least, possible = _least_levels(photons, smoothed, electrons)
    gammas = box.bubble_radii[:, None] * budget.gamma_per_mpc
    numbers = torch.stack([gammas, budget.growth.expand_as(least), least], -1).float()
    radii = [
        Radius(
            box.bubbles.radii_mpc[index],
            smoothed.levels[:, index],
            photons[index],
            numbers[index],
            haloes.lowest[index],
            haloes.span[index] / LEVELS,
            possible[index],
        )
        for index in reversed(range(1, len(photons)))
        if any(possible[index])
    ]
    gamma, neutral = torch.zeros_like(electrons), torch.empty_like(electrons)
    if radii:
        flood(gamma, radii, electrons, recombinations, box.side_mpc)
    own = (smoothed.levels[:, 0].flatten(1), node.density.flatten(1))
    _finish(neutral, gamma, *own, electrons, recombinations, photons[0], numbers[0])
    return neutral, gamma


def _rescaled(budget: Budget, smoothed: Smoothed) -> Tensor:
    """The tables of ζ f_coll, with the Universe's mean over the box at every radius."""
    # Two bins of the histogram lie in each step of a table, which is read linearly.
    first, second = smoothed.histograms.movedim(1, 0).unflatten(-1, (-1, 2)).unbind(-1)
    shares = pad(first.lerp(second, 0.25), (0, 1)) + pad(first.lerp(second, 0.75), (1, 0))
    mean = budget.mean.where(budget.mean >= DARK, 0).float()
    return budget.photons * (mean / (budget.photons * shares).sum(-1))[..., None]


def _least_levels(
    photons: Tensor, smoothed: Smoothed, electrons: Tensor
) -> tuple[Tensor, list[list[bool]]]:
    """For each radius and row, the level below which no cell is ionised, and if any is above."""
    needed = 1 - electrons.mean(1, keepdim=True).lerp(electrons.amax(1, keepdim=True), RINGING)
    ever, first = (photons > needed).max(-1)
    step = (first - 1).clamp_(0, DENSITY_STEPS - 1)[..., None]
    low, high = photons.gather(-1, step), photons.gather(-1, step + 1)
    within = ((needed - low) / (high - low).clamp_(min=1e-9)).clamp_(0, 1)
    least = ((step + within) * STEP - 1)[..., 0]
    bins = smoothed.histograms.shape[-1]
    tops = torch.arange(1, bins + 1, device=least.device) * (LEVELS // bins)
    highest = ((smoothed.histograms > 0) * tops).amax(-1).T
    return least, (ever & (least < highest)).tolist()


@cellwise
def _finish(
    at: At,
    neutral: Tensor,
    gamma: Tensor,
    levels: Tensor,
    density: Tensor,
    electrons: Tensor,
    recombinations: Tensor,
    table: Tensor,
    numbers: Tensor,
) -> None:
    """Test the cell itself. If it is not ionised, its own sources still ionise a part of it."""
    photons = photons_at(table, levels[at])
    alone = gamma_if_ionised(photons, density[at], electrons[at], recombinations[at], numbers)
    rate = where(gamma[at] > 0.0, gamma[at], alone)
    neutral[at] = where(rate > 0.0, 0.0, at_least(1.0 - photons - electrons[at], 0.0))
    gamma[at] = rate
