"""The UV luminosity function of Park et al. (2019), for a batch of θ."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from eorml.sky.fast.collapse import CRITICAL_DENSITY, UNIVERSAL_LOG_MASS, universal
from eorml.sky.fast.settings import Settings
from eorml.sky.haloes import OMEGA_R
from eorml.sky.request import LEAST_LOG10_DENSITY, MAGNITUDES, UV_REDSHIFTS

HUBBLE_PER_YEAR = 1.02266e-10  # 100 km/s/Mpc
MAGNITUDE_OF_UNIT_RATE = 51.63 + 2.5 * math.log10(1.15e-28)  # For one solar mass a year.
MASS_STEP = UNIVERSAL_LOG_MASS[1] - UNIVERSAL_LOG_MASS[0]


def log10_density(settings: Settings, sources: Mapping[str, Tensor]) -> Tensor:
    """(rows, redshifts, magnitudes): log₁₀ of galaxies per magnitude and comoving Mpc³.

    A halo forms stars at the rate f_* (Ω_b / Ω_m) M H / t_*, and a share exp(−M_turn / M) of
    haloes hold a galaxy.
    """
    f_star, alpha, turnover, t_star = (
        sources[name][:, None, None] for name in ("F_STAR10", "ALPHA_STAR", "M_TURN", "t_STAR")
    )
    log_stars, log_haloes, floors = (table.to(f_star) for table in _tables(settings))
    log_stars = log_stars + t_star.log()
    # f_* M rises with M as a power law until f_* reaches 1, and then as M itself.
    power_law = (log_stars + math.log(10) * (10 * alpha - f_star)) / (1 + alpha)
    log_mass = torch.maximum(power_law, log_stars)
    slope = (1 + alpha).where(power_law > log_stars, 1)

    position = (log_mass - UNIVERSAL_LOG_MASS[0]) / MASS_STEP
    below = position.long().clamp(0, len(UNIVERSAL_LOG_MASS) - 2)
    table = log_haloes.expand(len(below), -1, -1)
    log_density = table.gather(-1, below).lerp(table.gather(-1, below + 1), position - below)
    log_density -= (turnover.maximum(floors) * math.log(10) - log_mass).exp()
    log_density += (0.4 * math.log(10) / slope).log()
    return (log_density / math.log(10)).clamp(min=LEAST_LOG10_DENSITY).float()


@lru_cache(maxsize=4)
def _tables(settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """At each redshift: ln f_* M / t_* by magnitude, ln dn / d ln M, and the turnover's floor."""
    h, omega_m, omega_b = (settings.tables.inputs[name] for name in ("hlittle", "OMm", "OMb"))
    expansion = 1 + np.array(UV_REDSHIFTS)[:, None]
    hubble = np.sqrt(omega_m * expansion**3 + OMEGA_R * expansion**4 + 1 - omega_m)
    rate = 10 ** (0.4 * (MAGNITUDE_OF_UNIT_RATE - np.array(MAGNITUDES)))
    log_stars = np.log(rate * omega_m / omega_b / (HUBBLE_PER_YEAR * h * hubble))
    growth = np.array([settings.tables.growth(redshift) for redshift in UV_REDSHIFTS])
    fractions = universal(settings.tables, growth)
    density = CRITICAL_DENSITY * h**2 * omega_m
    log_haloes = np.log(fractions.clip(1e-300) * density / MASS_STEP) - UNIVERSAL_LOG_MASS
    floors = np.array([[settings.log10_turnover_floor(redshift)] for redshift in UV_REDSHIFTS])
    return torch.from_numpy(log_stars), torch.from_numpy(log_haloes), torch.from_numpy(floors)
