"""Where each truth ranks among its posterior's samples, for one parameter or for all at once."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from eorml.plumbing.arrays import as_tensor, slabs
from eorml.plumbing.errors import InputError
from eorml.training.scaling import Scaling


def paired(theta: ArrayLike, samples: ArrayLike) -> tuple[Tensor, Tensor]:
    """Truths and samples as tensors, if their shapes agree."""
    truth, draws = as_tensor(theta, "theta").detach(), as_tensor(samples, "samples").detach()
    if truth.ndim != 2 or draws.ndim != 3 or draws.shape[::2] != truth.shape or not len(truth):
        raise InputError(
            f"theta has shape {tuple(truth.shape)} and samples {tuple(draws.shape)}; give "
            "(observations, parameters) and (observations, samples, parameters)"
        )
    return truth.to(draws.device), draws


def positions(truth: Tensor, draws: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Ranks along the second axis of `draws`, with ties broken, plus a uniform fraction.

    Right posteriors make them exactly uniform from 0 to samples + 1, however few the samples.
    """
    below, tied = (
        m.sum(1).cpu().numpy() for m in (draws < truth[:, None], draws == truth[:, None])
    )
    return below + rng.random(below.shape) * (tied + 1)


def joint_positions(
    truth: Tensor, draws: Tensor, references: Tensor, rng: np.random.Generator
) -> np.ndarray:
    """Ranks by distance from a reference point (TARP; Lemos et al. 2023)."""
    # Not the standard deviation, which one wild value of a derived quantity would set.
    spread = truth.quantile(0.95, dim=0) - truth.quantile(0.05, dim=0)
    scale = 1 / spread.where(spread > 0, 1)

    def distances(part: slice) -> Tensor:
        points = torch.cat([truth[part, None], draws[part]], 1)
        return ((points - references[part, None]) * scale).square().sum(-1)

    each = torch.cat([distances(p) for p in slabs(len(truth), draws[0].numel(), draws.device)])
    return positions(each[:, 0], each[:, 1:], rng)


def references_for(truth: Tensor, x: ArrayLike | None, rng: np.random.Generator) -> Tensor:
    """For each observation, the truth of an earlier one: that with the nearest x, if x is given.

    Being earlier keeps the ranks independent. Depending on x exposes a posterior that ignores it.
    """
    earlier = torch.from_numpy((rng.random(len(truth)) * np.arange(len(truth))).astype(int))
    if x is not None and len(truth) > 1:
        x = as_tensor(x, "x").cpu()
        if x.ndim < 2 or len(x) != len(truth):
            raise InputError(f"x has shape {tuple(x.shape)}; give a row for each of theta's")
        scaled = Scaling.fit(x.flatten(1))(x.flatten(1))
        for rows in torch.arange(len(x))[1:].split(512):
            start = max(0, int(rows[0]) - 4096)
            others = torch.arange(start, int(rows[-1]))
            apart = torch.cdist(scaled[rows], scaled[others])
            earlier[rows] = start + apart.masked_fill_(others >= rows[:, None], torch.inf).argmin(1)
    references = truth[earlier]
    references[0] = 0
    return references
