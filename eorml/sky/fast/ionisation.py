"""The excursion set (Mesinger et al. 2011): a cell is ionised if ζ f_coll > 1 at any radius.

ζ f_coll depends on a cell only through the smoothed density δ_R. So the smoothed fields and their
histograms are made once for all astrophysics, and each radius's test becomes a threshold on δ_R.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from eorml import fourier
from eorml.plumbing.arrays import zeros
from eorml.sky.fast.collapse import DENSITY_STEPS, Haloes, Scales, Sources

SHARP_K = (9 * math.pi / 2) ** (1 / 3)  # k R of the sharp-k filter with a top hat's volume.
LEVELS = 2**15  # δ_R is kept as a 15-bit level in its table: half the memory, twice the speed.
TOP = LEVELS - 1
MOST_WAVES = 56  # Along an axis. Beyond this an FFT beats summing them.
HISTOGRAM_SHIFT = 6
HISTOGRAM_BINS = LEVELS >> HISTOGRAM_SHIFT


@dataclass(frozen=True)
class Smoothed:
    """A density field at every radius."""

    levels: Tensor
    """(radii, x, y, slices), int16"""
    histograms: Tensor
    """(radii, bins): the share of the whole box at each level."""


@lru_cache(maxsize=4)
def _waves(cells: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The longest of the orthonormal rows 1, cos x, sin x, cos 2x, ...

    Then the squared mode number of each of their 3D products, and of each `rfftn` mode.
    """
    row = torch.arange(min(cells, MOST_WAVES))
    number = (row + 1) // 2
    phase = 2 * math.pi / cells * number[:, None] * torch.arange(cells).double()
    waves = torch.where((row[:, None] % 2 == 0) & (row[:, None] > 0), phase.sin(), phase.cos())
    waves /= waves.norm(dim=1, keepdim=True)
    of_waves = number[:, None, None] ** 2 + number[:, None] ** 2 + number**2
    mode = fourier.mode_numbers(cells)
    of_modes = mode[:, None, None] ** 2 + mode[:, None] ** 2 + mode[: cells // 2 + 1] ** 2
    return waves.float().to(device), of_waves.float().to(device), of_modes.float().to(device)


def _along_each_axis(matrix: Tensor, field: Tensor) -> Tensor:
    """Apply one (out, in) matrix along the three axes of a cubic field."""
    out, size = matrix.shape
    field = (matrix @ field.reshape(size, -1)).view(out, size, size)
    return torch.bmm(matrix.expand(out, out, size), field) @ matrix.T


def _as_levels(density: Tensor, box_mpc: float, grid: Scales, table: Haloes) -> Iterator[Tensor]:
    """δ_R at each radius in turn, in units of levels of that radius's table.

    A wide sharp-k filter leaves only a few long waves. Summing just those, as three small matrix
    products, is many times cheaper than an inverse FFT of the whole grid.
    """
    cells, scales = len(density), LEVELS / table.span
    yield (density - table.lowest[0]).mul_(scales[0])
    waves, of_waves, of_modes = _waves(cells, density.device)
    amplitudes = _along_each_axis(waves, density)
    spectrum = torch.fft.rfftn(density, norm="ortho")
    for radius, lowest, scale in zip(grid.radii_mpc[1:], table.lowest[1:], scales[1:], strict=True):
        cut = SHARP_K / radius * box_mpc / (2 * math.pi)
        count = min(2 * int(cut) + 1, cells)
        few, low = count <= len(waves), (slice(count),) * 3
        squared, values = (of_waves[low], amplitudes[low]) if few else (of_modes, spectrum)
        kept = values * (math.floor(cut**2) + 1 - squared).clamp_(0, 1).mul_(scale)
        kept[0, 0, 0] -= lowest * scale * cells**1.5
        if few:
            yield _along_each_axis(waves[:count].T, kept)
        else:
            yield torch.fft.irfftn(kept, density.shape, norm="ortho")


def smooth(density: Tensor, slices: int, box_mpc: float, grid: Scales, table: Haloes) -> Smoothed:
    """Filter at every radius, keeping the first `slices` slices along the line of sight."""
    cells, radii = len(density), len(grid.radii_mpc)
    levels = zeros((radii, cells, cells, slices), density.device, torch.int16)
    histograms = density.new_empty(radii, HISTOGRAM_BINS)
    for index, field in enumerate(_as_levels(density, box_mpc, grid, table)):
        level = field.clamp_(0, TOP).short()
        levels[index] = level[..., :slices]
        level >>= HISTOGRAM_SHIFT
        histograms[index] = level.flatten().bincount(minlength=HISTOGRAM_BINS)
    return Smoothed(levels, histograms / cells**3)


def neutral_fraction(smoothed: Smoothed, sources: Sources, table: Haloes) -> Tensor:
    """(batch, x, y, slices): zero in ionised cells, else 1 − ζ f_coll at the cell's scale."""
    log_budget, log_average = sources.log_budget(table)
    # Rescale each radius so that its mean over the box is the Universe's.
    box_mean = (_at_centres(log_budget, HISTOGRAM_BINS).exp_() * smoothed.histograms).sum(-1)
    log_budget += (log_average[:, None] - box_mean.log())[..., None]

    finest = smoothed.levels[0]
    partial = (1 - _at_centres(log_budget[:, :1], LEVELS)[:, 0].exp_()).clamp_(min=0)
    level = finest.flatten().int()
    neutral = zeros((len(partial), finest.numel()), finest.device)
    for row, lookup in zip(neutral, partial, strict=True):
        torch.index_select(lookup, 0, level, out=row)

    # The margin is positive where some radius ionises the cell.
    margin = zeros((len(partial), *finest.shape), finest.device, finest.dtype)
    edges, counts = _crossings(log_budget[:, 1:])
    for levels, edge, count in zip(smoothed.levels[1:], edges, counts, strict=True):
        if not count:
            continue
        inside = levels - edge[0]
        # Where small haloes dominate, ζ f_coll falls again as a dense region merges them away.
        for turn in range(1, count):
            if turn % 2:
                inside = torch.minimum(inside, edge[turn] - levels + 1)
            else:
                inside = torch.maximum(inside, levels - edge[turn])
        torch.maximum(margin, inside, out=margin)
    return neutral.view(margin.shape).mul_(margin.clamp_(max=1).neg_().add_(1))


def _at_centres(table: Tensor, bins: int) -> Tensor:
    """Interpolate tables over density to the centres of equal bins."""
    return interpolate(table, 2 * bins + 1, mode="linear", align_corners=True)[
        ..., 1::2
    ].contiguous()


def _crossings(log_budget: Tensor) -> tuple[Tensor, list[int]]:
    """The last level before each change between neutral and ionised, as δ_R rises.

    Returns (radii, changes, batch, 1, 1, 1) levels, padded with the top one, and the most changes
    that each radius has in the batch.
    """
    # One step below the table everything counts as neutral.
    values = torch.nn.functional.pad(log_budget, (1, 0), value=-1e-30)
    ionised = values > 0
    changes = (ionised[..., 1:] != ionised[..., :-1]).cumsum(-1)
    counts = changes[..., -1].amax(0).tolist()
    order = torch.arange(1, max(counts, default=0) + 1, device=values.device)
    step = torch.searchsorted(changes, order.expand(*changes.shape[:2], -1).contiguous())
    found = step < changes.shape[-1]
    step.clamp_(max=DENSITY_STEPS)
    before, after = values.gather(-1, step), values.gather(-1, step + 1)
    position = (step - 1 + before / (before - after)) * (LEVELS / DENSITY_STEPS)
    edges = (position - 0.5).floor_().clamp_(0, TOP).where(found, TOP)
    return edges.short().permute(1, 2, 0)[..., None, None, None], counts
