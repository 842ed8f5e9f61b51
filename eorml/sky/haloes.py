"""Halo masses that both engines need."""

import math

from eorml.sky.request import Values

OMEGA_R = 8.6e-5  # 21cmFAST's, whatever the other densities.


def virial_mass(
    cosmology: Values, redshift: float, kelvin: float, molecular_weight: float
) -> float:
    """The mass in M☉ of a halo with this virial temperature (Barkana & Loeb 2001, eq. 26)."""
    omega_m, expansion = cosmology["OMm"], 1 + redshift
    matter = omega_m * expansion**3
    share = matter / (matter + 1 - omega_m + OMEGA_R * expansion**4)
    overdensity = 18 * math.pi**2 + 82 * (share - 1) - 39 * (share - 1) ** 2  # Bryan & Norman 1998
    scale = 7030.97 / cosmology["hlittle"] * math.sqrt(share / (omega_m * overdensity))
    return scale * (kelvin / (molecular_weight * expansion)) ** 1.5


def log10_turnover_floor(cosmology: Values, redshift: float, physics_version: str) -> float:
    """From 21cmFAST 4.3 on, the turnover mass is at least that at which atomic gas can cool."""
    if physics_version == "4.1":
        return -math.inf
    return math.log10(virial_mass(cosmology, redshift, 1e4, 0.59))
