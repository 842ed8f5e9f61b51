"""Distances, frequencies and the default cosmology.

astropy's cosmologies and scipy's splines are imported late. They take half a second, and the
summary of a coeval box needs neither.
"""

from __future__ import annotations

import json
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from astropy.cosmology import FLRW

REST_FREQUENCY_MHZ = 1420.405751768
LIGHT_SPEED_KM_S = 299792.458

# 21cmFAST's default: Planck 2018, with the densities from that paper's physical ones.
HUBBLE = 0.6766
OMEGA_M = (0.02242 + 0.11933) / HUBBLE**2
OMEGA_B = 0.02242 / HUBBLE**2


@lru_cache(maxsize=16)
def planck(h: float = HUBBLE, omega_m: float = OMEGA_M, omega_b: float = OMEGA_B) -> FLRW:
    """Planck 2018 with the three values that 21cmFAST lets a user change."""
    from astropy.cosmology import Planck18

    return Planck18.clone(name="Planck18", H0=100 * h, Om0=omega_m, Ob0=omega_b, Neff=3.044)


def frequency_mhz(redshifts: ArrayLike) -> np.ndarray:
    """The observed frequency of the 21-cm line."""
    return REST_FREQUENCY_MHZ / (1 + np.asarray(redshifts))


def distance_mpc(cosmology: FLRW, redshifts: ArrayLike) -> np.ndarray:
    """The comoving distance."""
    distinct, where = np.unique(redshifts, return_inverse=True)
    return cosmology.comoving_distance(distinct).to_value("Mpc")[where]


def hubble_per_mpc(cosmology: FLRW, redshifts: ArrayLike) -> np.ndarray:
    """H(z)/c, which is also dz/dr."""
    return np.asarray(cosmology.H(redshifts).to_value("km / (s Mpc)")) / LIGHT_SPEED_KM_S


def slice_redshifts(
    lowest: float, slices: int, cell_mpc: float, cosmology: FLRW | None = None
) -> np.ndarray:
    """The redshifts of `slices` slices, `cell_mpc` apart, from redshift `lowest` upwards."""
    from scipy.interpolate import CubicSpline

    grid = (1 + lowest) * np.geomspace(1, 200, 1024) - 1
    beyond = CubicSpline(grid, 1 / hubble_per_mpc(cosmology or planck(), grid)).antiderivative()
    return CubicSpline(beyond(grid), grid, extrapolate=False)(np.arange(slices) * cell_mpc)


def redshifts_at(cosmology: FLRW | None, distances_mpc: ArrayLike) -> np.ndarray:
    """The inverse of `distance_mpc`."""
    from scipy.interpolate import CubicSpline

    grid = np.geomspace(1, 201, 256) - 1
    distances = distance_mpc(cosmology or planck(), grid)
    return CubicSpline(distances, grid, extrapolate=False)(distances_mpc)


def to_json(cosmology: FLRW) -> str:
    """An astropy cosmology as text: its class and the arguments that rebuild it."""
    values = {
        name: np.asarray(getattr(value, "value", value)).tolist()
        for name, value in cosmology.parameters.items()
        if value is not None
    }
    return json.dumps({"class": type(cosmology).__name__, "name": cosmology.name, **values})


@lru_cache(maxsize=16)
def from_json(text: str) -> FLRW:
    """The inverse of `to_json`."""
    from astropy import cosmology

    values = json.loads(text)
    return getattr(cosmology, values.pop("class"))(**values)
