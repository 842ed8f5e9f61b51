"""How far X-rays travel, and what they do to the gas that absorbs them (Mesinger et al. 2011)."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from eorml.sky.fast.atomic import ELECTRON_FRACTIONS
from eorml.sky.fast.dawn.background import (
    BOLTZMANN,
    ELECTRON_VOLT,
    LIGHT_SPEED,
    LYMAN_ALPHA_HZ,
    SOLAR_MASS,
    YEAR,
    Background,
)
from eorml.sky.fast.dawn.matter import CACHED_NODES
from eorml.sky.fast.dawn.shells import Shells
from eorml.sky.fast.settings import Settings

HI_EV, HEI_EV, HEII_EV = 13.6, 24.59, 54.4
OPACITY_ENERGIES = 128
SPECTRUM_ENERGIES = 2048
LEAST_FILLING = 1e-4


def cross_sections(ev: np.ndarray) -> np.ndarray:
    """(3, ...): for the photoionisation of H I, He I (Verner et al. 1996) and He II, in cm²."""

    def hydrogenic(threshold_ev: float, charge: int) -> np.ndarray:
        epsilon = np.sqrt(np.maximum(ev / threshold_ev - 1, 1e-12))
        shape = np.exp(4 - 4 * np.arctan(epsilon) / epsilon) / -np.expm1(-2 * np.pi / epsilon)
        return np.where(
            ev < threshold_ev, 0, 6.3e-18 / charge**2 * (threshold_ev / ev) ** 4 * shape
        )

    x = ev / 13.61 - 0.4434
    y = np.hypot(x, 2.136)
    helium = 9.492e-16 * ((x - 1) ** 2 + 2.039**2) * y**-3.906 * (1 + np.sqrt(y / 1.469)) ** -3.188
    return np.stack(
        [hydrogenic(HI_EV, 1), np.where(ev < HEI_EV, 0, helium), hydrogenic(HEII_EV, 2)]
    )


def _log_energies(settings: Settings, count: int) -> np.ndarray:
    return np.linspace(math.log(HEI_EV) + 1e-9, math.log(settings.inputs["NU_X_MAX"]), count)


@lru_cache(maxsize=CACHED_NODES)
def _opacity(shells: Shells) -> Tensor:
    """(2, path, energies): dτ/dz of neutral and of singly ionised gas, by the energy on arrival."""
    settings, z = shells.box.settings, shells.path.cpu().numpy()
    background = Background.of(settings)
    stretch = (1 + z[:, None]) / (1 + shells.redshift)
    hi, hei, heii = cross_sections(np.exp(_log_energies(settings, OPACITY_ENERGIES)) * stretch)
    hydrogen = background.hydrogen_share
    column = LIGHT_SPEED * background.seconds_per_redshift(z) * background.atoms * (1 + z) ** 3
    areas = np.stack([hydrogen * hi + (1 - hydrogen) * hei, (1 - hydrogen) * heii])
    return shells.box.tensor(column[:, None] * areas)


@lru_cache(maxsize=4)
def _absorbed(settings: Settings, device: torch.device) -> Tensor:
    """(energies, 3, fractions): the kelvin, ionisations and Lyman-α from a photon per cm²."""
    ev = np.exp(_log_energies(settings, SPECTRUM_ENERGIES))
    x, hydrogen = ELECTRON_FRACTIONS[:, None], Background.of(settings).hydrogen_share
    abundances = (hydrogen * (1 - x), (1 - hydrogen) * (1 - x), (1 - hydrogen) * x)
    total = np.zeros((3, len(x), len(ev)))
    for threshold, abundance, area in zip(
        (HI_EV, HEI_EV, HEII_EV), abundances, cross_sections(ev), strict=True
    ):
        electron_ev = ev - threshold
        heat, ionisations, photons = (
            np.stack(
                [np.interp(electron_ev, *t[:, [0, k]].T) for t in settings.tables.atomic.deposition]
            )
            for k in (1, 2, 3)
        )
        kelvin = heat * electron_ev * ELECTRON_VOLT / (1.5 * BOLTZMANN)
        total += abundance * area * np.stack([kelvin, 1 + ionisations, photons])
    return torch.from_numpy(total).permute(2, 0, 1).to(device)


class Xrays:
    """The X-ray spectra of a batch: power laws from a threshold upwards."""

    def __init__(
        self, settings: Settings, log10_luminosity: Tensor, threshold_ev: Tensor, index: Tensor
    ) -> None:
        self.background, self.index = Background.of(settings), index[:, None]
        self.log_threshold = threshold_ev.log()[:, None]
        log_ev = torch.from_numpy(_log_energies(settings, SPECTRUM_ENERGIES)).to(index.device)
        self.lowest, self.span = math.log(HEI_EV), math.log(settings.inputs["NU_X_MAX"] / HEI_EV)
        # L_X is the luminosity from the threshold to the top of the soft band.
        band = math.log(settings.inputs["NU_X_BAND_MAX"]) - self.log_threshold
        slope = (1 - self.index).where(self.index != 1, 1e-12)
        energy = ELECTRON_VOLT * threshold_ev[:, None] * (slope * band).expm1() / slope
        photons = 10 ** log10_luminosity[:, None] * YEAR / SOLAR_MASS / energy
        spectrum = photons * (-self.index * (log_ev - self.log_threshold)).exp()
        integrand = spectrum[..., None] * _absorbed(settings, index.device).flatten(1)
        from_the_top = torch.cumulative_trapezoid(
            integrand.flip(1), dx=self.span / (SPECTRUM_ENERGIES - 1), dim=1
        )
        self.harder = torch.cat([from_the_top.flip(1), torch.zeros_like(integrand[:, :1])], 1)
        """(rows, energies, 3 × fractions): what photons above each energy do, per gram of stars."""

    def log_softest(self, shells: Shells, ionised: Tensor, electrons: Tensor) -> Tensor:
        """(rows, shells): ln of the lowest energy, in eV, that arrives with τ below 1.

        `ionised` is the mean ζ f_coll along the path, and `electrons` the mean x_e of each row.
        """
        x, opacity = electrons[:, None], _opacity(shells)
        filling = (1 - ionised / (1 - x).clamp(min=1e-7)).clamp_(min=LEAST_FILLING)
        rate = torch.lerp(opacity[0], opacity[1], x[..., None]) * filling[..., None]
        log_depth = (
            torch.cumulative_trapezoid(rate, shells.path, dim=1)[:, ::2].clamp(min=1e-30).log_()
        )
        order = torch.arange(OPACITY_ENERGIES, device=x.device)
        last = ((log_depth > 0) * order).amax(-1, keepdim=True).clamp_(max=OPACITY_ENERGIES - 2)
        thick, thin = log_depth.gather(-1, last), log_depth.gather(-1, last + 1)
        position = (last + (thick.clamp(min=0) / (thick - thin).clamp(min=1e-9)).clamp_(max=1))[
            ..., 0
        ]
        horizon = self.lowest + position * (self.span / (OPACITY_ENERGIES - 1))
        return torch.maximum(horizon, self.log_threshold)

    def effects(self, shells: Shells, log_softest: Tensor) -> Tensor:
        """(rows, shells, 3, fractions), if each shell turned all its gas into stars each second.

        The three are the heating in K/s and the ionisations per second, for each atom, and the
        Lyman-α flux at the mean density.
        """
        position = (log_softest - self.lowest) * ((SPECTRUM_ENERGIES - 1) / self.span)
        below = position.long().clamp_(max=SPECTRUM_ENERGIES - 2)
        row = torch.arange(len(below), device=below.device)[:, None]
        each = self.harder[row, below].lerp_(
            self.harder[row, below + 1], (position - below)[..., None]
        )
        redshift = shells.redshift
        grams = self.background.baryon_density * LIGHT_SPEED * shells.seconds * (1 + redshift) ** 3
        each *= (grams * ((1 + redshift) / (1 + shells.redshifts)) ** self.index)[..., None]
        each = each.unflatten(-1, (3, -1))
        atoms = self.background.atoms * (1 + redshift) ** 3
        hubble = self.background.hubble(redshift)
        each[:, :, 2] *= atoms * LIGHT_SPEED / (4 * math.pi * LYMAN_ALPHA_HZ * hubble)
        return each
