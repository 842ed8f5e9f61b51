"""Making a summary's entries fit for a likelihood, which needs each to have a density."""

import torch
from torch import Tensor

JITTER = 1e-4  # Of the scaled entries. Exact repeats would have infinite density.
PILED, GAP, SPREAD = 0.02, 0.5, 0.15


def independent(scaled: Tensor) -> Tensor:
    """Which entries do not merely repeat earlier ones, as far as so many rows can tell."""
    if len(scaled) <= 2 * scaled.shape[1]:
        return torch.ones(scaled.shape[1], dtype=torch.bool)
    centred = (scaled - scaled.mean(0)).double()
    return torch.linalg.qr(centred, mode="r").R.diagonal().abs() / centred.norm(dim=0) > JITTER / 10


def find_piles(scaled: Tensor) -> Tensor:
    """(2, entries): up to two exact values that an entry often has, such as zero; or NaN."""
    piles = torch.full((2, scaled.shape[1]), torch.nan)
    for entry, column in enumerate(scaled.T):
        values, counts = column.unique(return_counts=True)
        counts, order = counts.sort(descending=True)
        # A count repeats all of its values, and none stands out.
        least = max(5, PILED * len(column), 4 * int(counts[2:3].sum()))
        piled = values[order[:2][counts[:2] > least]]
        piles[: len(piled), entry] = piled
    return piles


def set_apart(scaled: Tensor, piles: Tensor, spread: bool = False) -> Tensor:
    """Open a gap on both sides of each pile. For training, `spread` the pile within its gap.

    The density in the middle of the gap is then proportional to the chance of the piled value.
    """
    offsets = scaled[:, None] - piles.to(scaled)
    on_pile = offsets.abs() < JITTER / 10
    moved = scaled + GAP * offsets.nan_to_num(0).sign().where(~on_pile, 0).sum(1)
    if not spread:
        return moved
    return moved + torch.where(on_pile.any(1), SPREAD, JITTER) * torch.randn_like(moved)
