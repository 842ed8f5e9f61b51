"""The excursion set (Mesinger et al. 2011): a cell is ionised if ζ f_coll > 1 at any radius.

ζ f_coll depends on a cell only through the smoothed density δ_R. So the smoothed fields and their
histograms are made once for all astrophysics, and each radius's test becomes a threshold on δ_R.
"""

from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from eorml.plumbing.arrays import zeros
from eorml.sky.fast.collapse import DENSITY_STEPS, Haloes, Scales, Sources
from eorml.sky.fast.filtering import sharp_k

LEVELS = 2**15  # δ_R is kept as a 15-bit level in its table: half the memory, twice the speed.
TOP = LEVELS - 1
STEP = LEVELS // DENSITY_STEPS
BINS = 2 * DENSITY_STEPS


@dataclass(frozen=True)
class Smoothed:
    """Density fields at every radius."""

    levels: Tensor
    """(boxes, radii, x, y, slices), int16"""
    histograms: Tensor
    """(boxes, radii, bins): the share of the whole box at each level."""

    def __getitem__(self, boxes: slice) -> "Smoothed":
        return Smoothed(self.levels[boxes], self.histograms[boxes])


def smooth(density: Tensor, slices: int, box_mpc: float, grid: Scales, ranges: Tensor) -> Smoothed:
    """Filter at every radius, keeping the first `slices` slices along the line of sight.

    `ranges`, of shape (boxes, radii, 2), holds the lowest δ_R of each table, and its span.
    """
    (boxes, cells), radii = density.shape[:2], len(grid.radii_mpc)
    levels = zeros((boxes, radii, cells, cells, slices), density.device, torch.int16, fill=False)
    counts = density.new_empty(boxes, radii, BINS)
    # The smallest radius stands for the cell itself.
    fields = chain([density], sharp_k(density, box_mpc, grid.radii_mpc[1:]))
    for radius, field in enumerate(fields):
        _count(field, ranges, radius, levels, counts)
    return Smoothed(levels, counts / cells**3)


def _count(field: Tensor, ranges: Tensor, radius: int, levels: Tensor, counts: Tensor) -> None:
    """Fill in one radius's levels, and how many cells lie in each bin of levels."""
    lowest, span = ranges[:, radius].T[..., None, None, None]
    level = (field - lowest).mul_(LEVELS / span).clamp_(0, TOP).short()
    levels[:, radius] = level[..., : levels.shape[-1]]
    # A histogram for each plane keeps a GPU's threads from queueing at the same bins.
    bins = (level // (LEVELS // BINS)).flatten(2).long()
    planes = field.new_zeros(*bins.shape[:2], BINS)
    counts[:, radius] = planes.scatter_add_(2, bins, field.new_ones(1).expand_as(bins)).sum(1)


def neutral_fraction(smoothed: Smoothed, boxes: Tensor, sources: Sources, table: Haloes) -> Tensor:
    """(rows, x, y, slices): zero in ionised cells, else 1 − ζ f_coll at the cell's scale.

    Each row of `sources` shines in the box that its entry of `boxes` names.
    """
    log_budget, log_average = sources.log_budget(table)
    # Rescale each radius so that its mean over the box is the Universe's.
    low, high, shares = log_budget[..., :-1], log_budget[..., 1:], smoothed.histograms[boxes]
    box_mean = sum(
        (low.lerp(high, centre).exp_() * shares[..., half::2]).sum(-1)
        for half, centre in enumerate((0.25, 0.75))
    )
    log_budget += (log_average[:, None] - box_mean.log())[..., None]
    return _ionise(smoothed.levels, boxes, log_budget)


def _ionise(levels: Tensor, boxes: Tensor, log_budget: Tensor) -> Tensor:
    """The neutral fraction, from ln ζ f_coll of shape (rows, radii, steps + 1)."""
    own = levels.flatten(2)[boxes]
    step = (own[:, 0] // STEP).long()
    low, high = log_budget[:, 0].gather(1, step), log_budget[:, 0, 1:].gather(1, step)
    partial = (1 - low.lerp_(high, (own[:, 0] % STEP + 0.5) / STEP).exp_()).clamp_(min=0)
    # Where small haloes dominate, ζ f_coll falls again as a dense region merges them away.
    # So a radius ionises the cells that have passed an odd number of its edges.
    passed = own[:, 1:, None] > _edges(log_budget[:, 1:])[..., None]
    ionised = passed.view(torch.uint8).sum(2, dtype=torch.uint8).bitwise_and_(1).any(1)
    return partial.masked_fill_(ionised.bool(), 0).view(len(boxes), *levels.shape[2:])


def _edges(log_budget: Tensor) -> Tensor:
    """The last level before each change between neutral and ionised, as δ_R rises.

    Returns (rows, radii, changes) levels, padded with the top one.
    """
    # One step below the table everything counts as neutral.
    values = torch.nn.functional.pad(log_budget, (1, 0), value=-1e-30)
    ionised = values > 0
    changes = (ionised[..., 1:] != ionised[..., :-1]).cumsum(-1)
    most = int(changes[..., -1].max()) if changes.numel() else 0
    order = torch.arange(1, most + 1, device=values.device)
    step = torch.searchsorted(changes, order.expand(*changes.shape[:2], -1).contiguous())
    found = step < changes.shape[-1]
    step.clamp_(max=DENSITY_STEPS)
    before, after = values.gather(-1, step), values.gather(-1, step + 1)
    position = (step - 1 + before / (before - after)) * STEP
    return (position - 0.5).floor_().clamp_(0, TOP).where(found, TOP).short()
