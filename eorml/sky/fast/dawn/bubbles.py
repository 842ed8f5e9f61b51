"""The excursion set with recombinations and X-ray ionisation (Sobacchi & Mesinger 2014).

A cell is ionised if ζ f_coll > (1 − x_e)(1 + N / (1 + δ)) at any radius, where δ, x_e and the
recombinations so far, N, are all smoothed. The largest such radius sets the cell's ionising flux.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from eorml.plumbing.arrays import slabs
from eorml.sky.fast.collapse import DENSITY_STEPS
from eorml.sky.fast.dawn.cellwise import (
    At,
    at_least,
    cellwise,
    clip,
    formula,
    lookup,
    of_row,
    real,
    skippable,
    where,
)
from eorml.sky.fast.dawn.matter import Moment, bubble_haloes
from eorml.sky.fast.filtering import sharp_k
from eorml.sky.fast.ionisation import LEVELS, STEP, Smoothed

STEPS_PER_LEVEL = 1 / STEP
DARK = 1e-5
"""The mean ζ f_coll below which 21cmFAST ionises nothing."""
RINGING = 1.5
"""Smoothing can carry x_e past its highest value, but not this many times as far from the mean."""


@dataclass(frozen=True)
class Budget:
    """The ionising photons of some rows at one node."""

    photons: Tensor
    """(radii, rows, steps + 1): ζ f_coll by smoothed density."""
    gamma_per_mpc: Tensor
    """(rows,): Γ in 10⁻¹² / s, for each Mpc of a bubble's radius and unit of ζ f_coll."""
    growth: Tensor
    """(rows,): the factor on δ, which is 1 without photon conservation."""

    @classmethod
    def matching(
        cls,
        photons: Tensor,
        mean: Tensor,
        smoothed: Smoothed,
        gamma_per_mpc: Tensor,
        growth: Tensor,
    ) -> "Budget":
        """Rescale each radius so that its mean over the box is the Universe's, `mean`."""
        first, second = smoothed.histograms.movedim(1, 0).unflatten(-1, (-1, 2)).unbind(-1)
        shares = pad(0.75 * first + 0.25 * second, (0, 1)) + pad(
            0.25 * first + 0.75 * second, (1, 0)
        )
        photons = photons.clamp(min=1e-20)
        scale = mean.where(mean >= DARK, 0).float() / (photons * shares).sum(-1)
        return cls(photons * scale[..., None], gamma_per_mpc.float(), growth.float())


def ionise(
    budget: Budget, node: Moment, electrons: Tensor, recombinations: Tensor
) -> tuple[Tensor, Tensor]:
    """The neutral fraction, and Γ where a cell is ionised. Fields have the shape (rows, cells)."""
    box, levels, density = node.matter.box, node.smoothed.levels.flatten(2), node.density.flatten(1)
    radii_mpc, (haloes, _) = box.bubbles.radii_mpc, bubble_haloes(box, node.redshift)
    least, possible = _least_levels(budget, node.smoothed, electrons)
    gammas = box.tensor(radii_mpc).float()[:, None] * budget.gamma_per_mpc
    numbers = torch.stack([least, gammas, budget.growth.expand_as(least)], -1)
    gamma, neutral = torch.zeros_like(electrons), torch.empty_like(electrons)
    for rows in slabs(*electrons.shape, electrons.device):
        used = [r for r in reversed(range(1, len(radii_mpc))) if any(possible[r][rows])]
        if not used:
            continue
        own = levels if len(levels) == 1 else levels[rows]
        both = torch.cat([electrons[rows], recombinations[rows]]).unflatten(
            1, node.density.shape[1:]
        )
        smoothings = sharp_k(both, box.side_mpc, radii_mpc[used])
        for r, fields in zip(used, smoothings, strict=True):
            lowest, per_level = float(haloes.lowest[r]), float(haloes.span[r] / LEVELS)
            tables = (budget.photons[r, rows], numbers[r, rows])
            _flood(gamma[rows], own[:, r], *fields.flatten(1).chunk(2), *tables, lowest, per_level)
            # On a GPU, waiting for the answer would cost more than it saves.
            if gamma.is_cpu and gamma[rows].amin() > 0:
                break
    tables = (budget.photons[0], numbers[0])
    _finish(neutral, gamma, levels[:, 0], electrons, recombinations, density, *tables)
    return neutral, gamma


def _least_levels(
    budget: Budget, smoothed: Smoothed, electrons: Tensor
) -> tuple[Tensor, list[list[bool]]]:
    """For each radius and row, the level below which no cell is ionised, and if any is above."""
    mean = electrons.mean(1, keepdim=True)
    needed = 1 - mean.lerp(electrons.amax(1, keepdim=True), RINGING)
    too_few = (budget.photons <= needed).cumprod(-1).sum(-1)
    least = (too_few - 1).clamp_(min=0) * STEP
    bins = smoothed.histograms.shape[-1]
    tops = torch.arange(1, bins + 1, device=least.device) * (LEVELS // bins)
    highest = ((smoothed.histograms > 0) * tops).amax(-1).T
    return least.float(), ((least < highest) & (too_few <= DENSITY_STEPS)).tolist()


@formula
def _suffices(
    photons: Tensor, density: Tensor, electrons: Tensor, recombinations: Tensor
) -> Tensor:
    mass, bound = at_least(1.0 + density, 1e-7), 1.0 - clip(electrons, 0.0, 0.999)
    return photons * mass > bound * (mass + at_least(recombinations, 0.0))


@cellwise
def _flood(
    at: At,
    gamma: Tensor,
    levels: Tensor,
    electrons: Tensor,
    recombinations: Tensor,
    table: Tensor,
    numbers: Tensor,
    lowest: float,
    per_level: float,
) -> None:
    level = real(levels[at]) + 0.5
    undecided = (level > of_row(numbers, 0)) & (gamma[at] == 0.0)
    if skippable(undecided):
        return
    photons = lookup(table, 0.0, level * STEPS_PER_LEVEL)
    density = (lowest + level * per_level) * of_row(numbers, 2)
    ionised = undecided & _suffices(photons, density, electrons[at], recombinations[at])
    gamma[at] = where(ionised, photons * of_row(numbers, 1), gamma[at])


@cellwise
def _finish(
    at: At,
    neutral: Tensor,
    gamma: Tensor,
    levels: Tensor,
    electrons: Tensor,
    recombinations: Tensor,
    density: Tensor,
    table: Tensor,
    numbers: Tensor,
) -> None:
    """Test the cell itself. If it is not ionised, its own sources still ionise a part of it."""
    photons = lookup(table, 0.0, (real(levels[at]) + 0.5) * STEPS_PER_LEVEL)
    alone = _suffices(photons, density[at] * of_row(numbers, 2), electrons[at], recombinations[at])
    rate = where(alone & (gamma[at] == 0.0), photons * of_row(numbers, 1), gamma[at])
    neutral[at] = where(rate > 0.0, 0.0, at_least(1.0 - photons - electrons[at], 0.0))
    gamma[at] = rate
