"""Splitting simulations into training and validation, by their initial conditions."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError


def hold_out(sky_seeds: ArrayLike | Tensor, share: float, *, seed: int) -> Tensor:
    """Which rows to keep for validation: those of a random `share` of the distinct seeds.

    Rows of one seed share their initial conditions, so a network that trained on some of them
    would do too well on the rest. Each side gets at least one seed.

    >>> hold_out([7, 7, 8, 8, 9, 9], 1 / 3, seed=0).view(3, 2).sum(1).sort().values
    tensor([0, 0, 2])
    """
    distinct, seed_of_row = np.unique(np.asarray(sky_seeds), return_inverse=True)
    if len(distinct) < 2:
        raise InputError("every simulation has one seed, so none can be held out; use more seeds")
    count = min(max(1, round(share * len(distinct))), len(distinct) - 1)
    held = seeds.generator(seed, "split").permutation(len(distinct)) < count
    return torch.from_numpy(held[seed_of_row])
