"""The excursion set (Mesinger et al. 2011): a cell is ionised if ζ f_coll > 1 at any radius.

ζ f_coll depends on a cell only through the smoothed density δ_R. So the smoothed fields and their
histograms are made once for all astrophysics, and each radius's test becomes a threshold on δ_R.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.plumbing.arrays import slabs, zeros
from eorml.sky.fast import fused
from eorml.sky.fast.collapse import DENSITY_STEPS, Scales
from eorml.sky.fast.filtering import sharp_k
from eorml.sky.fast.fused import HALF, ONE, ZERO

LEVELS = 2**15  # δ_R is kept as a 15-bit level in its table: half the memory, twice the speed.
TOP = LEVELS - 1
STEP = LEVELS // DENSITY_STEPS
BIN = STEP // 2
BINS = LEVELS // BIN
BLOCK = 2048  # Cells whose levels stay in a CPU's cache while every row reads them.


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


@fused.formula
def _level(density: Any, lowest: Any, per_density: Any) -> Any:
    return fused.at_most(fused.at_least((density - lowest) * per_density, ZERO), np.float32(TOP))


@fused.loop
def _count_loop(
    field: np.ndarray, ranges: np.ndarray, radius: int, levels: np.ndarray, counts: np.ndarray
) -> None:
    cells, slices = levels.shape[-2:]
    plane = np.empty((cells, cells), np.uint16)
    flat = plane.ravel()
    for box in range(len(field)):
        lowest, per_density = ranges[box, radius, 0], np.float32(LEVELS) / ranges[box, radius, 1]
        # Neighbours often share a bin. Counting them apart saves each from waiting for the last.
        tallies = np.zeros((4, BINS), np.int64)
        for x in range(cells):
            values, kept = field[box, x].ravel(), levels[box, radius, x]
            for i in range(len(flat)):
                flat[i] = np.int32(_level(values[i], lowest, per_density)) & TOP
            for y in range(cells):
                for z in range(slices):
                    kept[y, z] = plane[y, z]
            for i in range(len(flat) // 4):
                for turn in range(4):
                    tallies[turn, flat[4 * i + turn] // BIN] += 1
            for level in flat[len(flat) // 4 * 4 :]:
                tallies[0, level // BIN] += 1
        for index in range(BINS):
            counts[box, radius, index] = (
                tallies[0, index] + tallies[1, index] + tallies[2, index] + tallies[3, index]
            )


@fused.on_cpu(_count_loop)
def _count(field: Tensor, ranges: Tensor, radius: int, levels: Tensor, counts: Tensor) -> None:
    """Fill in one radius's levels, and how many cells lie in each bin of levels."""
    lowest, span = ranges[:, radius].T[..., None, None, None]
    level = _level(field, lowest, LEVELS / span).short()
    levels[:, radius] = level[..., : levels.shape[-1]]
    # A histogram for each plane keeps a GPU's threads from queueing at the same bins.
    bins = (level // BIN).flatten(2).long()
    planes = field.new_zeros(*bins.shape[:2], BINS)
    counts[:, radius] = planes.scatter_add_(2, bins, field.new_ones(1).expand_as(bins)).sum(1)


def normalised(
    log_budget: Tensor, log_average: Tensor, histograms: Tensor, boxes: Tensor, least: float = 0.0
) -> Tensor:
    """Shift (radii, rows, steps + 1) tables of ln ζ f_coll, in place, to the Universe's mean.

    Each row takes the box that its entry of `boxes` names. A box's mean counts as at least `least`.
    """
    box_mean = log_budget.new_empty(log_budget.shape[:2])
    _average(box_mean, log_budget, histograms, boxes)
    return log_budget.add_((log_average - box_mean.clamp_(min=least).log_())[..., None])


@fused.formula
def _in_step(low: Any, high: Any, first_share: Any, second_share: Any) -> Any:
    """What the two bins of one step of the table add to the box's mean of ζ f_coll."""
    quarter = (high - low) * np.float32(0.25)
    return fused.exp(low + quarter) * first_share + fused.exp(high - quarter) * second_share


@fused.loop
def _average_loop(
    means: np.ndarray, log_budget: np.ndarray, histograms: np.ndarray, boxes: np.ndarray
) -> None:
    for radius, row in np.ndindex(means.shape):
        table, shares, total = log_budget[radius, row], histograms[boxes[row], radius], ZERO
        for i in range(DENSITY_STEPS):
            total += _in_step(table[i], table[i + 1], shares[2 * i], shares[2 * i + 1])
        means[radius, row] = total


@fused.on_cpu(_average_loop)
def _average(means: Tensor, log_budget: Tensor, histograms: Tensor, boxes: Tensor) -> None:
    """Fill in the (radii, rows) means of ζ f_coll over the box."""
    low, high, shares = log_budget[..., :-1], log_budget[..., 1:], histograms[boxes].movedim(1, 0)
    means.copy_(_in_step(low, high, shares[..., ::2], shares[..., 1::2]).sum(-1))


def neutral_fraction(log_budget: Tensor, levels: Tensor, boxes: Tensor) -> Tensor:
    """(rows, x, y, slices): zero in ionised cells, else 1 − ζ f_coll at the cell's scale."""
    neutral = log_budget.new_empty(len(boxes), *levels.shape[2:])
    _ionise(neutral.flatten(1), log_budget.contiguous(), levels.flatten(2), boxes)
    return neutral


@fused.formula
def _edge(step: Any, before: Any, after: Any) -> Any:
    """The last level before ln ζ f_coll changes sign in this step, still to be rounded down."""
    level = (step + before / (before - after)) * np.float32(STEP) - HALF
    return fused.at_most(fused.at_least(level, ZERO), np.float32(TOP))


@fused.formula
def _partly_neutral(low: Any, high: Any, into_step: Any) -> Any:
    """1 − ζ f_coll, from its logarithm at the ends of a step and the level within that step."""
    log_budget = low + (high - low) * ((into_step + HALF) * np.float32(1 / STEP))
    return fused.at_least(ONE - fused.exp(log_budget), ZERO)


@fused.loop
def _stretches(log_budget: np.ndarray, row: int, found: np.ndarray) -> int:
    """List where a row ionises, as (radius, level above which, level up to which); and count."""
    count = 0
    for radius in range(1, len(log_budget)):
        table, inside, edge = log_budget[radius, row], False, 0
        for end in range(DENSITY_STEPS + 1):
            if (table[end] > 0) == inside:
                continue
            inside = not inside
            if end:
                edge = int(_edge(np.float32(end - 1), table[end - 1], table[end]))
            if inside:
                found[count, 0], found[count, 1], found[count, 2] = radius, edge, TOP
                count += 1
            else:
                found[count - 1, 2] = edge
    return count


@fused.loop
def _ionise_loop(
    neutral: np.ndarray, log_budget: np.ndarray, levels: np.ndarray, boxes: np.ndarray
) -> None:
    radii, rows, _ = log_budget.shape
    found = np.empty((rows, radii * DENSITY_STEPS, 3), np.int16)
    counts = np.empty(rows, np.int64)
    for row in range(rows):
        counts[row] = _stretches(log_budget, row, found[row])
    ionised, ends = np.empty(BLOCK, np.int16), np.empty((2, BLOCK), np.float32)
    for start in range(0, neutral.shape[1], BLOCK):
        for row in range(rows):
            result, table = neutral[row, start : start + BLOCK], log_budget[0, row]
            ionised.fill(0)
            for stretch in range(counts[row]):
                own = levels[boxes[row], found[row, stretch, 0], start:]
                above, up_to = found[row, stretch, 1], found[row, stretch, 2]
                for i in range(len(result)):
                    ionised[i] |= (own[i] > above) & (own[i] <= up_to)
            own = levels[boxes[row], 0, start:]
            # A CPU gathers one number at a time, so that stays out of the vector loop below.
            for i in range(len(result)):
                step = np.uint16(own[i]) // STEP
                ends[0, i], ends[1, i] = table[step], table[step + 1]
            for i in range(len(result)):
                partial = _partly_neutral(ends[0, i], ends[1, i], np.float32(own[i] & (STEP - 1)))
                result[i] = ZERO if ionised[i] else partial


@fused.on_cpu(_ionise_loop)
def _ionise(neutral: Tensor, log_budget: Tensor, levels: Tensor, boxes: Tensor) -> None:
    """Fill in the (rows, cells) neutral fractions.

    Where small haloes dominate, ζ f_coll falls again as a dense region merges them away. So a
    radius may have several edges, and it ionises the cells that have passed an odd number.
    """
    finest = levels[:, 0].index_select(0, boxes)
    step = (finest // STEP).long()
    low, high = log_budget[0].gather(1, step), log_budget[0, :, 1:].gather(1, step)
    neutral.copy_(_partly_neutral(low, high, (finest % STEP).float()))
    edges = _edges(log_budget[1:]).movedim(1, 0)[..., None]
    for radii in slabs(edges.shape[1], neutral.numel() // 4, neutral.device):
        passed = levels[:, 1:][:, radii].index_select(0, boxes)[:, :, None] > edges[:, radii]
        odd = passed.view(torch.uint8).sum(2, dtype=torch.uint8).bitwise_and_(1)
        neutral.masked_fill_(odd.view(torch.bool).any(1), 0)


def _edges(log_budget: Tensor) -> Tensor:
    """(radii, rows, changes): every `_edge` in rising order, padded with the top level."""
    # One step below the table everything counts as neutral.
    values = torch.nn.functional.pad(log_budget, (1, 0), value=-1e-30)
    ionised = values > 0
    changes = (ionised[..., 1:] != ionised[..., :-1]).cumsum(-1)
    most = int(changes[..., -1].max()) if changes.numel() else 0
    order = torch.arange(1, most + 1, device=values.device)
    step = torch.searchsorted(changes, order.expand(*changes.shape[:2], -1).contiguous())
    found = step < changes.shape[-1]
    step.clamp_(max=DENSITY_STEPS)
    edges = _edge(step - 1, values.gather(-1, step), values.gather(-1, step + 1))
    return edges.where(found, TOP).short()
