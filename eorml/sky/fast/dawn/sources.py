"""Star formation and ionising photons for a batch of θ, at any redshift."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from eorml.sky.fast import collapse
from eorml.sky.fast.dawn.cellwise import lookup
from eorml.sky.fast.settings import Settings

LOG_EXPANSIONS = np.linspace(0, math.log(100), 461)
"""The values of ln(1 + z) at which the Universe's means are tabulated."""


class Yields:
    """What the haloes give for each baryon, for rows of `settings.SOURCES`, inside some regions."""

    def __init__(self, settings: Settings, parameters: Tensor, grid: collapse.Scales) -> None:
        self._settings, self._parameters, self._grid = settings, parameters, grid
        self._lightest_turnover = float(parameters[:, 4].min())
        inside = np.column_stack([grid.log_mass, grid.log_region_mass])
        self._log_mass = torch.from_numpy(inside).to(parameters.device)
        self._without_floor = self._at_nodes(-math.inf)

        fractions, floors = _mass_functions(settings, parameters.device)
        log_mass = torch.from_numpy(collapse.UNIVERSAL_LOG_MASS).to(parameters.device)
        means = collapse.yields(parameters, log_mass) @ fractions.T
        self.log_means_without_floor = means.clamp(min=1e-100).log_()
        """(rows, redshifts): ln of the mean at `LOG_EXPANSIONS`, with M_turn as given."""
        for index in np.flatnonzero(floors > self._lightest_turnover):
            means[:, index] = (
                collapse.yields(parameters, log_mass, floors[index]) @ fractions[index]
            )
        self._log_means = means.clamp_(min=1e-100).log_()

    @classmethod
    def of_stars(cls, settings: Settings, parameters: Tensor, grid: collapse.Scales) -> "Yields":
        """Stars are counted as photons would be, if each baryon gave one and all escaped."""
        stellar = parameters.clone()
        stellar[:, 2:4], stellar[:, 5] = 0, 1
        return cls(settings, stellar, grid)

    def mean(self, redshifts: Tensor) -> Tensor:
        """(rows, redshifts): over the whole Universe. `redshifts` is one row, or one for each."""
        table = self._log_means
        position = (redshifts.log1p() / LOG_EXPANSIONS[1]).expand(len(table), -1)
        below = position.long().clamp_(max=len(LOG_EXPANSIONS) - 2)
        return table.gather(1, below).lerp_(table.gather(1, below + 1), position - below).exp_()

    def regional(self, haloes: collapse.Haloes, redshift: float) -> Tensor:
        """(radii, rows, densities): inside the regions."""
        return torch.bmm(self._inside(redshift), haloes.conditional).clamp_(min=1e-22)

    def shifted(
        self, haloes: collapse.Haloes, redshift: float, later: list[float]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`regional` and `mean` if each row had the haloes of its `later` redshift.

        The densities are still those of `haloes`. They have grown by the third result.
        """
        tables, device, inside = (
            self._settings.tables,
            self._log_mass.device,
            self._inside(redshift),
        )
        growth = np.array([tables.growth(z) for z in later])
        factors, steps, rows = growth / tables.growth(redshift), collapse.DENSITY_STEPS, []
        densities = haloes.lowest[:, None] + haloes.span[:, None] * np.linspace(0, 1, steps + 1)
        for row, factor in enumerate(factors):
            own = (
                haloes
                if factor == 1
                else collapse.haloes_in(tables, self._grid, growth[row], device)
            )
            table = torch.bmm(inside[:, row, None], own.conditional)[:, 0].clamp_(min=1e-22).log_()
            position = (factor * densities - own.lowest[:, None]) / own.span[:, None] * steps
            rows.append(
                lookup(table, 0, torch.from_numpy(position.clip(0, steps - 1e-3)).to(table))
            )
        universal, log_mass = collapse.universal(tables, growth), collapse.UNIVERSAL_LOG_MASS
        fractions, masses, grown = (
            torch.from_numpy(one).to(device) for one in (universal, log_mass, factors)
        )
        floor = self._settings.log10_turnover_floor(redshift)
        mean = (collapse.yields(self._parameters, masses, floor) * fractions).sum(1)
        return torch.stack(rows, 1).exp_(), mean, grown

    def _inside(self, redshift: float) -> Tensor:
        floor = self._settings.log10_turnover_floor(redshift)
        return self._at_nodes(floor) if floor > self._lightest_turnover else self._without_floor

    def _at_nodes(self, floor: float) -> Tensor:
        yields = collapse.yields(self._parameters, self._log_mass.flatten(), floor)
        return yields.unflatten(1, self._log_mass.shape).movedim(1, 0).float().contiguous()


@lru_cache(maxsize=4)
def _mass_functions(settings: Settings, device: torch.device) -> tuple[Tensor, np.ndarray]:
    """The mass function and the least turnover at each of `LOG_EXPANSIONS`."""
    redshifts = np.expm1(LOG_EXPANSIONS)
    growth = np.array([settings.tables.growth(z) for z in redshifts])
    fractions = collapse.universal(settings.tables, growth)
    floors = np.array([settings.log10_turnover_floor(z) for z in redshifts])
    return torch.from_numpy(np.where(fractions > 1e-120, fractions, 0)).to(device), floors
