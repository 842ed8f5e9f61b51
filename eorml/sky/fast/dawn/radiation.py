"""The X-rays and Lyman-α photons that reach each cell from the shells around it.

A cell needs a sum over shells for each effect, at its own electron fraction. But the shells'
spectra differ only in how much soft light was absorbed on the way. So two sums serve for all the
effects of X-rays: one of the sources, and one weighted by how hard their light is on arrival.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from eorml.sky.fast.atomic import ELECTRON_FRACTIONS
from eorml.sky.fast.dawn.cellwise import At, cellwise, clip, logarithm, lookup, of_row
from eorml.sky.fast.dawn.gas import Light
from eorml.sky.fast.dawn.matter import Box, Moment
from eorml.sky.fast.dawn.shells import Shells

TYPICAL_FRACTION = 6
"""The entry of `ELECTRON_FRACTIONS` at which heating says how much each shell matters."""
LEAST_LOG_FRACTION = math.log(ELECTRON_FRACTIONS[0])
MOST_LOG_FRACTION = math.log(0.998)
ENTRIES, PER_E_FOLD = 256.0, 27.5
NOTICEABLE_COUPLING, NOTICEABLE_K = 0.03, 0.1
NEGLIGIBLE = 1e-15
"""Weights below this are dropped, because subnormal numbers are very slow."""


class Surroundings(Protocol):
    """The star formation in the shells round every cell, for some rows of a batch."""

    def __init__(self, box: Box, sources: Tensor, t_star: Tensor) -> None: ...

    def visit(self, node: Moment) -> None:
        """Move on to this node."""

    def star_formation(self, shells: Shells) -> Tensor:
        """(rows, shells): on average, the share of the gas that turns into stars each second."""

    def summed(self, node: Moment, shells: Shells, blend: "Blend") -> Tensor:
        """(rows, sums, cells): each shell's star formation over its mean, in the blend's sums."""


@dataclass(frozen=True)
class Blend:
    """How to sum the shells, and what the sums then do to a cell."""

    weights: Tensor
    """(rows, sums, shells), for sources relative to their shell's mean: the two sums of X-rays,
    then stellar Lyman-α, whole or as its continuum and its injected photons."""
    responses: Tensor
    """(rows, 3 × 2 × entries): each effect of each of the two sums, by ln x_e."""
    stellar: Tensor
    """(rows, 1): the coupling x_α that the sums of Lyman-α are relative to."""
    strength: Tensor
    """(rows,): 1 if the light changes the brightness noticeably, and less while it is fainter."""

    @classmethod
    def of(cls, effects: Tensor, log_softest: Tensor, couplings: Tensor) -> "Blend":
        """From each shell's mean contribution to one step.

        Args:
            effects: (rows, shells, 3, fractions), in the order and the units of `Light`.
            log_softest: (rows, shells), ln of the lowest energy that arrives.
            couplings: (rows, 1 or 2, shells), the x_α from stars.
        """
        share = _normalised(effects[:, :, 0, TYPICAL_FRACTION])
        hardness = log_softest - (share * log_softest).sum(1, keepdim=True)
        hardness /= (share * hardness**2).sum(1, keepdim=True).add_(1e-8).sqrt_()
        # A least-squares line in hardness, through each effect per share of heating.
        basis = torch.stack([torch.ones_like(hardness), hardness], 1)
        responses = torch.einsum("rks,rsef->rekf", basis, effects) @ _spread(effects.device)
        lyman = _normalised(couplings.flatten(1)).view_as(couplings)
        weights = torch.cat([share[:, None] * basis, lyman], 1)
        total = couplings.sum((1, 2))[:, None]
        heat_k = effects[:, :, 0, TYPICAL_FRACTION].sum(1)
        strength = (total[:, 0] / NOTICEABLE_COUPLING + heat_k / NOTICEABLE_K).clamp_(max=1)
        return cls(*map(_single, (weights, responses.flatten(1), total, strength)))

    def light(self, sums: Tensor, electrons: Tensor, density: Tensor) -> Light:
        """From the (rows, sums, cells) results of `weights`."""
        light = Light(*(torch.empty_like(electrons) for _ in range(3)))
        stars = sums[:, 2] if sums.shape[1] == 3 else sums[:, 2] + sums[:, 3]
        log_electrons = logarithm(electrons, ELECTRON_FRACTIONS[0])
        first, second = sums[:, 0], sums[:, 1]
        _deposit(*light, first, second, stars, log_electrons, density, self.responses, self.stellar)
        return light


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True).clamp_(min=1e-300)


def _single(values: Tensor) -> Tensor:
    return values.where(values.abs() > NEGLIGIBLE, 0).float()


@lru_cache(maxsize=4)
def _spread(device: torch.device) -> Tensor:
    """(fractions, entries): interpolates linearly in x_e, on to equal steps of ln x_e."""
    fractions = np.exp(LEAST_LOG_FRACTION + np.arange(ENTRIES) / PER_E_FOLD)
    rows = [
        np.interp(fractions, ELECTRON_FRACTIONS, one) for one in np.eye(len(ELECTRON_FRACTIONS))
    ]
    return torch.from_numpy(np.stack(rows)).to(device)


@cellwise
def _deposit(
    at: At,
    heat_k: Tensor,
    ionisation: Tensor,
    coupling: Tensor,
    sources: Tensor,
    hardness: Tensor,
    stars: Tensor,
    log_electrons: Tensor,
    density: Tensor,
    responses: Tensor,
    stellar: Tensor,
) -> None:
    log_fraction = clip(log_electrons[at], LEAST_LOG_FRACTION, MOST_LOG_FRACTION)
    entry, a, b = (log_fraction - LEAST_LOG_FRACTION) * PER_E_FOLD, sources[at], hardness[at]
    heat = a * lookup(responses, 0.0, entry) + b * lookup(responses, ENTRIES, entry)
    freed = a * lookup(responses, 2.0 * ENTRIES, entry) + b * lookup(
        responses, 3.0 * ENTRIES, entry
    )
    lyman = a * lookup(responses, 4.0 * ENTRIES, entry) + b * lookup(
        responses, 5.0 * ENTRIES, entry
    )
    heat_k[at], ionisation[at] = heat, freed
    coupling[at] = lyman * (1.0 + density[at]) + stars[at] * of_row(stellar, 0)
