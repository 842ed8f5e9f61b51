"""The mean Universe, in cgs units and with 21cmFAST's constants."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from eorml.sky.fast.settings import Settings

LIGHT_SPEED = 2.99792458e10
PLANCK = 6.62607015e-27
BOLTZMANN = 1.380649e-16
PROTON_MASS = 1.67262192369e-24
GRAVITY = 6.6743e-8
SOLAR_MASS = 1.989e33
YEAR = 31556925.9747
MPC = 3.08567758e24
ELECTRON_VOLT = 2.417989e14 * PLANCK
LYMAN_ALPHA_HZ = 2.46606727e15
CMB_TODAY_K = 2.7255
OMEGA_RADIATION = 8.6e-5

Redshift = TypeVar("Redshift", float, np.ndarray, Tensor)


@dataclass(frozen=True)
class Background:
    """Expansion, and the mean comoving density of the gas."""

    h: float
    omega_m: float
    omega_b: float
    helium_by_mass: float

    @classmethod
    def of(cls, settings: Settings) -> "Background":
        inputs = settings.tables.inputs
        return cls(inputs["hlittle"], inputs["OMm"], inputs["OMb"], settings.inputs["Y_He"])

    @property
    def hubble_today(self) -> float:
        return self.h * 3.2407e-18

    @property
    def baryon_density(self) -> float:
        return self.omega_b * 3 * self.hubble_today**2 / (8 * math.pi * GRAVITY)

    @property
    def atoms(self) -> float:
        """Hydrogen and helium nuclei in a comoving cm³."""
        return self.baryon_density * (1 - 0.75 * self.helium_by_mass) / PROTON_MASS

    @property
    def hydrogen_share(self) -> float:
        """The share of those nuclei that are hydrogen."""
        return (1 - self.helium_by_mass) / (1 - 0.75 * self.helium_by_mass)

    @property
    def hydrogen(self) -> float:
        return self.atoms * self.hydrogen_share

    def hubble(self, z: Redshift) -> Redshift:
        matter, radiation = self.omega_m * (1 + z) ** 3, OMEGA_RADIATION * (1 + z) ** 4
        return self.hubble_today * (matter + radiation + 1 - self.omega_m) ** 0.5

    def seconds_per_redshift(self, z: Redshift) -> Redshift:
        """|dt/dz|. Unlike H, 21cmFAST works this out without radiation."""
        expansion = (self.omega_m * (1 + z) ** 3 + 1 - self.omega_m) ** 0.5
        return 1 / (self.hubble_today * expansion * (1 + z))

    def saturated_mk(self, z: float) -> float:
        """The brightness of neutral gas at the mean density, if it is far hotter than the CMB."""
        h2 = self.h**2
        return 27 * (self.omega_b * h2 / 0.023) * math.sqrt(0.015 * (1 + z) / (self.omega_m * h2))
