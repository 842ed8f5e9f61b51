"""The halo mass function, in a region of given size and density and in the whole Universe.

Haloes follow Sheth & Tormen (2002) with the fit of Jenkins et al. (2001), and shine as in
Park et al. (2019). The mass function does not depend on the sources, so it is tabulated once for
each redshift, and a new θ costs one matrix product.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.special import binom
from torch import Tensor

from eorml.sky.fast.initial import SPHERE_OF_A_CELL
from eorml.sky.fast.settings import Settings
from eorml.sky.fast.tables import Tables

DELTA_C = 1.686
ST_NORM, ST_A, ST_P = 0.353, 0.73, 0.175
BARRIER_BETA, BARRIER_POWER = 0.34, 0.81
CRITICAL_DENSITY = 2.77441e11  # h² M☉ / Mpc³, with 21cmFAST's solar mass and Hubble unit.
LIGHTEST, HEAVIEST = 2e4, 1e16  # M☉. The turnover leaves nothing below M_turn / 50.

DENSITY_STEPS = 256
MASS_NODES = 96
UNIVERSAL_LOG_MASS = np.linspace(np.log(LIGHTEST), np.log(HEAVIEST), 1024)


@dataclass(frozen=True)
class Scales:
    """The filter radii, from the cell's upwards, and the halo masses summed inside each."""

    radii_mpc: np.ndarray
    log_region_mass: np.ndarray
    log_mass: np.ndarray
    """(radii, nodes) quadrature nodes."""
    widths: np.ndarray
    """(radii, nodes) quadrature weights in ln M."""


@lru_cache(maxsize=8)
def scales(settings: Settings, cell_mpc: float) -> Scales:
    """The radii of the excursion set."""
    smallest = max(settings.smallest_radius_mpc, SPHERE_OF_A_CELL * cell_mpc)
    count = int(math.log(settings.largest_radius_mpc / smallest, settings.radius_step) + 1)
    return scales_at(settings.tables, smallest * settings.radius_step ** np.arange(count))


def scales_at(tables: Tables, radii_mpc: np.ndarray, mass_nodes: int = MASS_NODES) -> Scales:
    density = CRITICAL_DENSITY * tables.inputs["hlittle"] ** 2 * tables.inputs["OMm"]
    log_region = np.log(4 / 3 * np.pi * radii_mpc**3 * density)
    # With ln M = ln M_R − t², nodes crowd near M_R, where a dense region's haloes all lie.
    nodes, weights = np.polynomial.legendre.leggauss(mass_nodes)
    reach = np.sqrt(log_region - np.log(LIGHTEST))[:, None]
    t = reach * (nodes + 1) / 2
    return Scales(radii_mpc, log_region, log_region[:, None] - t**2, t * reach * weights)


def densities(sigma: np.ndarray, ceiling: np.ndarray | float, steps: int) -> np.ndarray:
    """(radii, steps + 1): equal steps in δ_R, out to ten times its linear `sigma`.

    They stop sooner at `ceiling`, which is then half way between two steps.
    """
    lowest, highest = np.maximum(-10 * sigma, -1), np.minimum(np.expm1(10 * sigma), ceiling)
    step = (highest - lowest) / (steps - 1.5)
    return lowest[:, None] + step[:, None] * np.arange(steps + 1)


@dataclass(frozen=True)
class Haloes:
    """The conditional mass function at one redshift."""

    lowest: np.ndarray
    """(radii,) the δ where each radius's table starts..."""
    span: np.ndarray
    """... and how far it reaches, in equal steps."""
    conditional: Tensor
    """(radii, nodes + 1, steps + 1) mass fractions at each node, then in one halo of mass M_R."""


@lru_cache(maxsize=48)
def haloes(settings: Settings, cell_mpc: float, redshift: float, device: torch.device) -> Haloes:
    """At the radii of the excursion set."""
    tables = settings.tables
    return haloes_in(tables, scales(settings, cell_mpc), tables.growth(redshift), device)


def haloes_in(
    tables: Tables,
    grid: Scales,
    growth: float | np.ndarray,
    device: torch.device,
    steps: int = DENSITY_STEPS,
) -> Haloes:
    """At any radii, with one growth factor or one for each."""
    factor = np.reshape(growth, (-1, 1))
    region, variance = (
        tables.variance(grid.log_region_mass[:, None]),
        tables.variance(grid.log_mass),
    )
    excess = variance - region

    def barrier(sigma2: np.ndarray, series: np.ndarray | float = 1.0) -> np.ndarray:
        height = math.sqrt(ST_A) * DELTA_C / factor
        return height * (1 + BARRIER_BETA * series * (sigma2 / height**2) ** BARRIER_POWER)

    def tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device, torch.float32)

    # A region within 1% of the barrier has collapsed whole, and ζ f_coll jumps there.
    collapsed = 0.99 * factor * barrier(region)
    delta = densities((factor * np.sqrt(region))[:, 0], collapsed[:, 0], steps)
    series = sum(binom(BARRIER_POWER, n) * (-excess / variance) ** n for n in range(6))
    weight = -tables.variance(grid.log_mass, 1) * grid.widths / np.sqrt(2 * np.pi * excess**3)
    linear = tensor(delta / factor)[:, None]
    # The floor keeps subnormal numbers, which are very slow, out of later products.
    exponent = (tensor(barrier(variance))[..., None] - linear).square_()
    fractions = exponent.mul_(tensor(-0.5 / excess)[..., None]).clamp_(min=-45).exp_()
    fractions *= tensor(barrier(variance, series))[..., None] - linear
    fractions *= tensor(weight)[..., None]
    single = tensor(delta > collapsed)[:, None]
    conditional = torch.cat([fractions.mul_(1 - single), single], 1)
    return Haloes(delta[:, 0], delta[:, -1] - delta[:, 0], conditional)


def universal(tables: Tables, growth: float | np.ndarray) -> np.ndarray:
    """(..., nodes): the share of all mass that is in haloes at each `UNIVERSAL_LOG_MASS`."""
    variance = tables.variance(UNIVERSAL_LOG_MASS)
    nu = np.sqrt(ST_A / variance) * DELTA_C / np.expand_dims(growth, -1)
    multiplicity = (
        ST_NORM * np.sqrt(2 / np.pi) * (1 + nu ** (-2 * ST_P)) * nu * np.exp(-(nu**2) / 2)
    )
    slope = -tables.variance(UNIVERSAL_LOG_MASS, 1) / (2 * variance)
    return multiplicity * slope * (UNIVERSAL_LOG_MASS[1] - UNIVERSAL_LOG_MASS[0])


def yields(parameters: Tensor, log_mass: Tensor, floor: float = -math.inf) -> Tensor:
    """(..., masses): photons escaping for each baryon in a halo, N_γ f_* f_esc exp(−M_turn / M).

    `parameters` is (..., 6), in the order of `settings.SOURCES`. log₁₀ M_turn is raised to `floor`.
    """
    f_star, a_star, f_esc, a_esc, turnover, photons = parameters[..., None].unbind(-2)
    log_yield = -(turnover.clamp(min=floor) * math.log(10) - log_mass).exp()
    for log10_fraction, slope in ((f_star, a_star), (f_esc, a_esc)):
        power_law = log10_fraction * math.log(10) + slope * (log_mass - math.log(1e10))
        log_yield += power_law.clamp(max=0)
    return photons * log_yield.clamp(min=-36).exp().where(log_yield > -35, 0)
