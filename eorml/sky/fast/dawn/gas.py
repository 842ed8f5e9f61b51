"""The temperature and electron fraction of the neutral gas, and its spin temperature.

The equations are those of Mesinger et al. (2011), with the Lyman-α coupling of Hirata (2006).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from eorml.sky.fast.dawn.background import (
    BOLTZMANN,
    CMB_TODAY_K,
    LIGHT_SPEED,
    LYMAN_ALPHA_HZ,
    PLANCK,
    PROTON_MASS,
    Background,
)
from eorml.sky.fast.dawn.cellwise import (
    At,
    cell_formula,
    cellwise,
    clip,
    floor,
    log,
    logarithm,
    lookup,
    sqrt,
    where,
)
from eorml.sky.fast.fused import at_least, exp
from eorml.sky.fast.settings import Settings

EINSTEIN_A = 2.85e-15  # 1/s
LINE_K, LINE_CM = 0.0682, 21.10611405416
LYMAN_ALPHA_CM = 1215.67e-8
LYMAN_ALPHA_WIDTH_HZ = 4.98289364e7
HOTTEST_K = 5e4
"""Gas that has passed this temperature keeps it, as in 21cmFAST."""

# ln κ₁₀ in cm³/s for collisions with hydrogen atoms (Zygelman 2005), protons and electrons
# (Furlanetto & Furlanetto 2007), in equal steps of ln T from 1 K to the temperature given.
_COLLISIONS = {
    1e4: "29.612 29.623 29.592 29.447 29.117 28.538 27.742 26.814 25.875 25.055 24.401 23.895 "
    "23.508 23.202 22.959 22.753 22.575 22.420 22.283 22.155 22.032 21.915 21.800 21.684 21.566 "
    "21.447 21.328 21.207 21.084 20.963",
    2e4: "21.640 21.564 21.523 21.513 21.534 21.585 21.658 21.742 21.822 21.884 21.917 21.920 "
    "21.894 21.841 21.768 21.680 21.578 21.468 21.350 21.228 21.102 20.973 20.844 20.714 20.583 "
    "20.452 20.322 20.192 20.063 19.934",
    1e5: "22.155 21.958 21.761 21.564 21.368 21.172 20.977 20.783 20.590 20.398 20.208 20.020 "
    "19.834 19.652 19.475 19.304 19.144 18.999 18.872 18.769 18.691 18.639 18.609 18.599 18.605 "
    "18.632 18.702 18.848 19.081 19.409",
}
DECADES = math.log10(math.e)
STEPS_PER_E_FOLD, E_FOLDS = 64.0, 12.0


class Epoch(NamedTuple):
    """The factors that all cells share in one step, at the mean density."""

    cmb_k: float
    recombination: float
    """Times α_A x_e², with α_A in 10⁻¹³ cm³/s, the fall in x_e."""
    expansion: float
    """The fractional change of T_K with the mean expansion..."""
    compression: float
    """... and, times δ / (1 + δ), with the growth of structure."""
    compton: float
    helium_share: float
    cmb_heating: float
    line_depth: float
    """Times x_HI / T_S, the 21-cm optical depth."""
    lyman_depth: float
    """The Gunn-Peterson optical depth."""
    lyman_heating: float
    """Times x_α before its correction and the heat of a photon in 10⁻²⁰ erg, the rise in T_K."""
    collisions: float

    @classmethod
    def of(cls, settings: Settings, z: float, previous: float) -> Epoch:
        background, step, inputs = Background.of(settings), previous - z, settings.inputs
        cmb_k, hubble = CMB_TODAY_K * (1 + z), background.hubble(z)
        hydrogen = background.hydrogen * (1 + z) ** 3
        atoms = hydrogen / background.hydrogen_share
        e_folds = step / (1 + z)
        recoil = (PLANCK / LINE_CM) ** 2 / PROTON_MASS * background.hydrogen_share
        cmb_heating = 0.5 * cmb_k / LINE_K * EINSTEIN_A * recoil / BOLTZMANN * e_folds / hubble
        depth = 3 * PLANCK * EINSTEIN_A * LIGHT_SPEED * LINE_CM**2 / (32 * math.pi * BOLTZMANN)
        photons = 4 * math.pi * LYMAN_ALPHA_HZ / (atoms * LIGHT_SPEED * coupling_per_flux(z))
        return cls(
            cmb_k=cmb_k,
            recombination=1e-13
            * inputs["CLUMPING_FACTOR"]
            * hydrogen
            * background.seconds_per_redshift(z)
            * step,
            expansion=-2 * e_folds,
            compression=2 / 3 * settings.tables.growth_rate(z) * e_folds,
            compton=1.51e-4
            * background.hubble_today
            / (hubble * background.h)
            * cmb_k**4
            * e_folds,
            helium_share=1 - background.hydrogen_share,
            cmb_heating=cmb_heating if inputs["USE_CMB_HEATING"] else 0.0,
            line_depth=depth * hydrogen / hubble,
            lyman_depth=1.342881e-7 * hydrogen / hubble,
            lyman_heating=1e-20 * photons * e_folds / (1.5 * BOLTZMANN),
            collisions=hydrogen * LINE_K / (cmb_k * EINSTEIN_A),
        )


def coupling_per_flux(redshift: float) -> float:
    """x_α / J_α, before the correction for the shape of the line."""
    cmb_k = CMB_TODAY_K * (1 + redshift)
    return (
        8 * math.pi * LYMAN_ALPHA_CM**2 * LYMAN_ALPHA_WIDTH_HZ * LINE_K / (9 * EINSTEIN_A * cmb_k)
    )


class Light(NamedTuple):
    """What radiation does to each cell in one step. Each is (rows, cells)."""

    heat_k: Tensor
    """The rise in T_K, before it is shared with the free electrons."""
    ionisation: Tensor
    coupling: Tensor
    """x_α, before the correction for the shape of the line."""


@dataclass(frozen=True)
class Gas:
    """Fields of shape (rows, cells), which `advance` changes in place."""

    electrons: Tensor
    kinetic_k: Tensor
    spin_k: Tensor

    def copy(self) -> Gas:
        return Gas(self.electrons.clone(), self.kinetic_k.clone(), self.spin_k.clone())

    def start(self, density: Tensor, settings: Settings, redshift: float) -> None:
        """Set the gas as recombination left it, with adiabatic fluctuations (Muñoz 2023)."""
        recfast = settings.tables.atomic.recfast
        electrons, kinetic_k = CubicSpline(recfast[:, 0], recfast[:, 1:])(redshift).tolist()
        self.electrons.fill_(electrons)
        self.kinetic_k.copy_(kinetic_k * (1 + (0.58 - 0.006 * (redshift - 10)) * density))
        epoch = Epoch.of(settings, redshift, redshift)
        atoms, ions = (
            np.interp(math.log(kinetic_k), _log_temperatures(), rate)
            for rate in _collision_rates(Background.of(settings))
        )
        coupling = epoch.collisions * float(atoms + electrons * (ions - atoms)) * (1 + density)
        self.spin_k.copy_((1 + coupling) / (1 / epoch.cmb_k + coupling / kinetic_k))

    def advance(self, density: Tensor, light: Light, settings: Settings, epoch: Epoch) -> None:
        """Take one Euler step, and find the new spin temperature."""
        cmb_coupling, collisions = torch.empty_like(self.spin_k), torch.empty_like(self.spin_k)
        _cmb_coupling(cmb_coupling, self.electrons, self.spin_k, epoch)
        _evolve(self.electrons, self.kinetic_k, density, light.heat_k, light.ionisation, epoch)
        rates = _collision_tables(Background.of(settings), density.device)
        _collide(collisions, logarithm(self.kinetic_k, 1.0), self.electrons, *rates)
        _couple(
            self.spin_k,
            self.electrons,
            self.kinetic_k,
            density,
            cmb_coupling,
            collisions,
            light.coupling,
            epoch,
        )

    def add_lyman_heating(
        self,
        heat_k: Tensor,
        density: Tensor,
        continuum: Tensor,
        injected: Tensor,
        settings: Settings,
        epoch: Epoch,
    ) -> None:
        """Add to `heat_k` what stellar Lyman-α photons, given as x_α, leave as they scatter."""
        depth = (1 - self.electrons).mul_(1 + density).mul_(epoch.lyman_depth)
        kinetic, spin, depth = (logarithm(one, 0.1) for one in (self.kinetic_k, self.spin_k, depth))
        first, second = _lyman_tables(settings, density.device)
        _scatter(heat_k, kinetic, spin, depth, density, continuum, injected, first, second, epoch)


def _log_temperatures() -> np.ndarray:
    return np.arange(STEPS_PER_E_FOLD * E_FOLDS + 2) / STEPS_PER_E_FOLD


def _collision_rates(background: Background) -> tuple[np.ndarray, np.ndarray]:
    """κ₁₀ for each hydrogen nucleus, in neutral and in ionised gas."""
    log_t, rates = _log_temperatures(), []
    for hottest, text in _COLLISIONS.items():
        log_rate = -np.array(text.split(), float)
        grid = np.linspace(0, math.log(hottest), len(log_rate))
        slope = (log_rate[-1] - log_rate[-2]) / grid[1]
        rates.append(np.exp(np.interp(log_t, grid, log_rate) + slope * (log_t - grid[-1]).clip(0)))
    atoms, protons, electrons = rates
    return atoms, protons + electrons / background.hydrogen_share


@lru_cache(maxsize=4)
def _collision_tables(background: Background, device: torch.device) -> list[Tensor]:
    rates = _collision_rates(background)
    return [torch.from_numpy(rate[None]).to(device, torch.float32) for rate in rates]


@lru_cache(maxsize=2)
def _lyman_tables(settings: Settings, device: torch.device) -> list[Tensor]:
    tables = np.nan_to_num(settings.tables.atomic.lyman_heating, posinf=0, neginf=0) * 1e20
    return [torch.from_numpy(table).view(1, -1).to(device) for table in tables]


@cell_formula
def absorbed_share(depth: Tensor) -> Tensor:
    """(1 − e^−τ) / τ"""
    series = 1.0 - depth * (0.5 - depth * (1 / 6 - depth * (1 / 24)))
    return where(depth < 0.1, series, (1.0 - exp(-depth)) / at_least(depth, 0.1))


@cell_formula
def _case_a(kinetic_k: Tensor) -> Tensor:
    """α_A in 10⁻¹³ cm³/s (Abel et al. 1997)."""
    t = log(kinetic_k * (1 / 1.1604505e4))
    tail = 4.98910892e-6 + t * (5.75561414e-7 - t * (1.85676704e-8 + t * 3.07113524e-9))
    tail = 2.38086188e-3 + t * (3.21260521e-4 + t * (1.42150291e-5 - t * tail))
    return exp(1.3205724 - t * (0.72411256 + t * (2.02604473e-2 + t * tail)))


@cellwise
def _cmb_coupling(
    at: At, coupling: Tensor, electrons: Tensor, spin_k: Tensor, epoch: Epoch
) -> None:
    """The gas hides some of the CMB from itself (Venumadhav et al. 2018)."""
    coupling[at] = absorbed_share(epoch.line_depth * (1.0 - electrons[at]) / spin_k[at])


@cellwise
def _evolve(
    at: At,
    electrons: Tensor,
    kinetic_k: Tensor,
    density: Tensor,
    heat_k: Tensor,
    ionisation: Tensor,
    epoch: Epoch,
) -> None:
    x, t, mass = electrons[at], kinetic_k[at], at_least(1.0 + density[at], 1e-7)
    freed = ionisation[at] - epoch.recombination * _case_a(at_least(t, 0.1)) * x * x * mass
    adiabatic = t * (epoch.expansion + epoch.compression * density[at] / mass)
    compton = epoch.compton * x / (1.0 + x + epoch.helium_share) * (epoch.cmb_k - t)
    heat = heat_k[at] + epoch.cmb_heating * (1.0 + 2.0 / LINE_K * t)
    heated = t + adiabatic + compton + (heat - freed * t) / (1.0 + x)
    # A step that is too long can overshoot below zero. 21cmFAST then starts again from the CMB.
    kinetic_k[at] = where(t < HOTTEST_K, where(heated > 0.0, heated, epoch.cmb_k), t)
    electrons[at] = clip(x + freed, 0.0, 0.9999999)


@cellwise
def _collide(
    at: At, rate: Tensor, log_kinetic: Tensor, electrons: Tensor, atoms: Tensor, ions: Tensor
) -> None:
    position = clip(log_kinetic[at], 0.0, E_FOLDS) * STEPS_PER_E_FOLD
    neutral = lookup(atoms, 0.0, position)
    rate[at] = neutral + electrons[at] * (lookup(ions, 0.0, position) - neutral)


@cellwise
def _couple(
    at: At,
    spin_k: Tensor,
    electrons: Tensor,
    kinetic_k: Tensor,
    density: Tensor,
    cmb: Tensor,
    collision_rate: Tensor,
    lyman_alpha: Tensor,
    epoch: Epoch,
) -> None:
    """Hirata's corrections are linear in 1 / T_S, so that 1 / T_S − 1 / T_K solves a quadratic."""
    cold, mass = 1.0 / at_least(kinetic_k[at], 0.5), at_least(1.0 + density[at], 1e-7)
    depth = epoch.lyman_depth * mass * (1.0 - electrons[at])
    xi = exp(log(at_least(1e-7 * depth * cold * cold, 1e-30)) * (1 / 3))
    profile = 1.0 + xi * (2.98394 + xi * (1.53583 + xi * 3.85289))
    scattering = lyman_alpha[at] * (1.0 - 0.405535 * cold) / profile
    slope = cold * (0.336463 * cold - 0.401403)
    correction = 1.0 + cold * (0.115995 * cold - 0.0631789 + slope)
    total = cmb[at] + epoch.collisions * mass * collision_rate[at] + scattering * correction
    pull = cmb[at] * (1.0 / epoch.cmb_k - cold) / total
    root = sqrt(at_least(0.25 + scattering * slope * pull / total, 0.0))
    spin_k[at] = 1.0 / at_least(cold + pull / (0.5 + root), 1e-9)


@cell_formula
def _trilinear(table: Tensor, kinetic: Tensor, spin: Tensor, depth: Tensor) -> Tensor:
    row, column = floor(kinetic), floor(spin)
    corner = (row * 101.0 + column) * 51.0
    cool = lookup(table, corner, depth)
    cool = cool + (lookup(table, corner + 51.0, depth) - cool) * (spin - column)
    warm = lookup(table, corner + 5151.0, depth)
    warm = warm + (lookup(table, corner + 5202.0, depth) - warm) * (spin - column)
    return cool + (warm - cool) * (kinetic - row)


@cellwise
def _scatter(
    at: At,
    heat_k: Tensor,
    log_kinetic: Tensor,
    log_spin: Tensor,
    log_depth: Tensor,
    density: Tensor,
    continuum: Tensor,
    injected: Tensor,
    continuum_table: Tensor,
    injected_table: Tensor,
    epoch: Epoch,
) -> None:
    kinetic = clip((DECADES * log_kinetic[at] + 1.0) * 25.0, 0.0, 99.999)
    spin = clip((DECADES * log_spin[at] + 1.0) * 25.0, 0.0, 99.999)
    depth = clip((DECADES * log_depth[at] - 1.0) * (50 / 6), 0.0, 49.999)
    energy = continuum[at] * _trilinear(continuum_table, kinetic, spin, depth)
    energy = energy + injected[at] * _trilinear(injected_table, kinetic, spin, depth)
    heat_k[at] += epoch.lyman_heating * energy / at_least(1.0 + density[at], 1e-7)
