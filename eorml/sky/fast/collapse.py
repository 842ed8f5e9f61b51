"""Ionising photons per baryon, ζ f_coll, in a region of given size and density.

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
    smallest = max(settings.smallest_radius_mpc, SPHERE_OF_A_CELL * cell_mpc)
    count = int(math.log(settings.largest_radius_mpc / smallest, settings.radius_step) + 1)
    radii = smallest * settings.radius_step ** np.arange(count)
    inputs = settings.tables.inputs
    density = CRITICAL_DENSITY * inputs["hlittle"] ** 2 * inputs["OMm"]
    log_region = np.log(4 / 3 * np.pi * radii**3 * density)
    # With ln M = ln M_R − t², nodes crowd near M_R, where a dense region's haloes all lie.
    nodes, weights = np.polynomial.legendre.leggauss(MASS_NODES)
    reach = np.sqrt(log_region - np.log(LIGHTEST))[:, None]
    t = reach * (nodes + 1) / 2
    return Scales(radii, log_region, log_region[:, None] - t**2, t * reach * weights)


@dataclass(frozen=True)
class Haloes:
    """The mass function at one redshift."""

    lowest: np.ndarray
    """(radii,) the δ where each radius's table starts..."""
    span: np.ndarray
    """... and how far it reaches, in `DENSITY_STEPS` equal steps."""
    conditional: Tensor
    """(radii, nodes + 1, steps + 1) mass fractions at each node, then in one halo of mass M_R."""
    universal: Tensor
    """The same over the whole Universe, at the nodes `UNIVERSAL_LOG_MASS`."""


UNIVERSAL_LOG_MASS = np.linspace(np.log(LIGHTEST), np.log(HEAVIEST), 1024)


@lru_cache(maxsize=48)
def haloes(settings: Settings, cell_mpc: float, redshift: float, device: torch.device) -> Haloes:
    tables, grid = settings.tables, scales(settings, cell_mpc)
    growth, region = tables.growth(redshift), tables.variance(grid.log_region_mass)
    # ζ f_coll jumps where a region collapses whole, so that density is put half way between two
    # steps. Tables end just past it, or at ten σ.
    spread = 10 * growth * np.sqrt(region)
    lowest = np.maximum(-spread, -1)
    highest = np.minimum(np.expm1(spread), collapse_density(region, growth))
    step = (highest - lowest) / (DENSITY_STEPS - 1.5)
    delta = lowest[:, None] + step[:, None] * np.arange(DENSITY_STEPS + 1)
    fractions = conditional(tables, grid, growth, delta, device)
    everywhere = torch.from_numpy(universal(tables, redshift)).to(device)
    return Haloes(lowest, step * DENSITY_STEPS, fractions, everywhere)


def _barrier(variance: np.ndarray, growth: float, series: np.ndarray | float = 1.0) -> np.ndarray:
    """The linear δ at z = 0 above which a mass of this variance has collapsed."""
    height = math.sqrt(ST_A) * DELTA_C / growth
    return height * (1 + BARRIER_BETA * series * (variance / height**2) ** BARRIER_POWER)


def collapse_density(variance: np.ndarray, growth: float) -> np.ndarray:
    """The δ, within 1% of the barrier, above which a region counts as one halo."""
    return 0.99 * growth * _barrier(variance, growth)


def conditional(
    tables: Tables, grid: Scales, growth: float, delta: np.ndarray, device: torch.device
) -> Tensor:
    """The mass fractions at each node of `grid`, then in one halo of the region's mass.

    `delta` has shape (radii, densities), and the result (radii, nodes + 1, densities).
    """

    def tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device, torch.float32)

    region, variance = tables.variance(grid.log_region_mass), tables.variance(grid.log_mass)
    excess = variance - region[:, None]
    series = sum(binom(BARRIER_POWER, n) * (-excess / variance) ** n for n in range(6))
    weight = -tables.variance(grid.log_mass, 1) * grid.widths / np.sqrt(2 * np.pi * excess**3)
    linear = tensor(delta / growth)[:, None]
    # The floor keeps subnormal numbers, which are very slow, out of later products.
    exponent = (tensor(_barrier(variance, growth))[..., None] - linear).square_()
    fractions = exponent.mul_(tensor(-0.5 / excess)[..., None]).clamp_(min=-45).exp_()
    fractions *= tensor(_barrier(variance, growth, series))[..., None] - linear
    fractions *= tensor(weight)[..., None]
    single = tensor(delta > collapse_density(region, growth)[:, None])[:, None]
    return torch.cat([fractions.mul_(1 - single), single], 1)


def universal(tables: Tables, redshift: float) -> np.ndarray:
    """The fraction of all mass that is in haloes at each node of `UNIVERSAL_LOG_MASS`."""
    variance = tables.variance(UNIVERSAL_LOG_MASS)
    nu = np.sqrt(ST_A / variance) * DELTA_C / tables.growth(redshift)
    multiplicity = (
        ST_NORM * np.sqrt(2 / np.pi) * (1 + nu ** (-2 * ST_P)) * nu * np.exp(-(nu**2) / 2)
    )
    slope = -tables.variance(UNIVERSAL_LOG_MASS, 1) / (2 * variance)
    return multiplicity * slope * (UNIVERSAL_LOG_MASS[1] - UNIVERSAL_LOG_MASS[0])


@dataclass(frozen=True)
class Sources:
    """Photons escaping for each baryon in a halo, N_γ f_* f_esc exp(−M_turn / M), for a batch."""

    conditional: Tensor
    """(radii, batch, nodes + 1)"""
    universal: Tensor
    """(batch, nodes)"""

    @classmethod
    def of(cls, parameters: Tensor, grid: Scales, floor: float = -math.inf) -> "Sources":
        """From (batch, 6) `settings.SOURCES`, with log₁₀ M_turn raised to `floor`."""
        inside = np.column_stack([grid.log_mass, grid.log_region_mass])
        log_mass = torch.from_numpy(np.append(inside, UNIVERSAL_LOG_MASS)).to(parameters.device)
        f_star, a_star, f_esc, a_esc, turnover, photons = parameters.T[..., None]
        log_yield = -(turnover.clamp(min=floor) * math.log(10) - log_mass).exp()
        for log10_fraction, slope in ((f_star, a_star), (f_esc, a_esc)):
            power_law = log10_fraction * math.log(10) + slope * (log_mass - math.log(1e10))
            log_yield += power_law.clamp(max=0)
        escaping = photons * log_yield.exp().where(log_yield > -35, 0)
        conditional = escaping[:, : inside.size].unflatten(1, inside.shape).movedim(1, 0)
        return cls(conditional.float().contiguous(), escaping[:, inside.size :])

    def __getitem__(self, part: slice) -> "Sources":
        return Sources(self.conditional[:, part], self.universal[part])

    def log_budget(self, table: Haloes) -> tuple[Tensor, Tensor]:
        """ln ζ f_coll at each radius and density, (radii, batch, steps + 1), and on average."""
        regional = torch.bmm(self.conditional, table.conditional)
        average = (self.universal * table.universal).sum(-1)
        return regional.clamp_(min=1e-20).log_(), average.clamp(min=1e-30).log().float()
