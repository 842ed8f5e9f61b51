"""Recombinations in ionised gas, with clumps below the size of a cell (Sobacchi & Mesinger 2014).

The densities follow Miralda-Escudé et al. (2000) and shield themselves as in Rahmati et al.
(2013). The gas is at 10⁴ K.
"""

from functools import lru_cache

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from eorml.sky.fast.dawn.background import Background
from eorml.sky.fast.dawn.cellwise import At, cellwise, clip, log, lookup, skippable, where
from eorml.sky.fast.fused import at_least

CASE_B = 2.59e-13  # cm³/s
REDSHIFT_STEP, REDSHIFTS = 0.2, 300.0
LEAST_LOG_RATE, LOG_RATE_STEP, LOG_RATES = -10.0, 0.2, 125.0  # Of Γ in 10⁻¹² / s.

# The density distribution's C₀ and slope, at z = 2, 3, 4, ...
CENTRES = (0.558, 0.599, 0.611, 0.769, 0.868, 0.930, 0.964, 0.983, 0.993, 0.998, 0.999, 1.0)
SLOPES = (-2.23, -2.35, -2.48, -2.49, -2.50)


def _volume_per_log_density(density: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Δ P(Δ), before it is normalised."""
    centre, slope = (
        CubicSpline(2 + np.arange(len(values)), values, bc_type="natural")(
            z.clip(2, len(values) + 1)
        )
        for values in (CENTRES, SLOPES)
    )
    width = 2 * 7.61 / (3 * (1 + z))
    return np.exp(-0.5 * ((density ** (-2 / 3) - centre) / width) ** 2) * density ** (slope + 1)


@lru_cache(maxsize=4)
def rates(background: Background, device: torch.device) -> Tensor:
    """(1, redshifts × rates): recombinations for each baryon in 10¹⁵ s."""
    z = REDSHIFT_STEP * np.arange(REDSHIFTS)[:, None]
    wide = np.linspace(-6, 14, 800)
    total = np.trapezoid(_volume_per_log_density(np.exp(wide), z.clip(min=2)), wide)[:, None]
    log_density = np.linspace(np.log(0.01), np.log(200), 100)
    density = np.exp(log_density)
    hydrogen = background.hydrogen * (1 + z) ** 3 * density
    if_ionised = 1e15 * CASE_B * hydrogen * density * _volume_per_log_density(density, z) / total

    # Shielding and the ionised share depend only on the physical density and on Γ.
    grid = np.linspace(np.log(hydrogen.min()), np.log(hydrogen.max()), 1000)
    columns = []
    for gamma in np.exp(LEAST_LOG_RATE + LOG_RATE_STEP * np.arange(LOG_RATES)):
        depth = np.exp(grid) / (26.7e3 * background.hydrogen * gamma ** (2 / 3))
        shielded = gamma * (0.98 * (1 + depth**1.64) ** -2.28 + 0.02 * (1 + depth) ** -0.84)
        electrons = np.exp(grid) * (2 - background.hydrogen_share)
        ionised = 2 / (1 + np.sqrt(1 + 4 * electrons * CASE_B / (1e-12 * shielded)))
        squared = np.interp(np.log(hydrogen), grid, ionised**2)
        columns.append(np.trapezoid(if_ionised * squared, log_density))
    return torch.from_numpy(np.column_stack(columns)).to(device, torch.float32).view(1, -1)


def table_rows(density: Tensor, redshift: float) -> Tensor:
    """Where each cell's rates start. It recombines as the mean gas did when it was as dense."""
    effective = (1 + redshift) * (1 + density).clamp_(min=0).pow_(1 / 3) - 1
    return effective.div_(REDSHIFT_STEP).round_().clamp_(0, REDSHIFTS - 1).mul_(LOG_RATES)


@cellwise
def recombine(
    at: At, recombinations: Tensor, gamma: Tensor, rows: Tensor, table: Tensor, duration: float
) -> None:
    """Add the recombinations of `duration` × 10¹⁵ s, in the cells that are ionised."""
    if skippable(gamma[at] > 0.0):
        return
    position = (log(at_least(gamma[at], 1e-30)) - LEAST_LOG_RATE) / LOG_RATE_STEP
    rate = lookup(table, rows[at], clip(position, 0.0, LOG_RATES - 1.01))
    recombinations[at] += where(position >= 0.0, rate * duration, 0.0)
