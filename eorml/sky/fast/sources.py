"""Ionising photons per baryon, ζ f_coll, at each node: one model for each template."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from eorml.sky.fast import collapse
from eorml.sky.fast.collapse import DELTA_C, DENSITY_STEPS, UNIVERSAL_LOG_MASS
from eorml.sky.fast.settings import Settings
from eorml.sky.haloes import virial_mass

FAINTEST = 1e-20  # Keeps logarithms finite.


@dataclass(frozen=True)
class Budget:
    """ζ f_coll at one redshift, for each row of a batch."""

    log_regional: Tensor
    """(radii, rows, steps + 1): its logarithm at each δ_R, up to a constant."""
    log_average: Tensor
    """(rows,): the logarithm of its mean over the Universe."""
    least_mean: float = 0.0
    """A floor on the box's mean of `exp(log_regional)`, by which the tables are divided."""


class Sources(Protocol):
    """A model's tables for the nodes of a sky. They depend on neither the seed nor θ."""

    ranges: Tensor
    """(nodes, radii, 2): the lowest δ_R of each table, and its span."""

    def __init__(
        self, settings: Settings, cell_mpc: float, redshifts: Sequence[float], device: torch.device
    ) -> None: ...

    def budgets(self, parameters: Tensor) -> Iterator[Budget]:
        """For each node in turn, from the template's (rows, sources) parameters."""


class PowerLaws(Sources):
    """Template `simple`: f_* and f_esc are power laws of halo mass (Park et al. 2019)."""

    def __init__(
        self, settings: Settings, cell_mpc: float, redshifts: Sequence[float], device: torch.device
    ) -> None:
        self._floors = [settings.log10_turnover_floor(z) for z in redshifts]
        self._haloes = [collapse.haloes(settings, cell_mpc, z, device) for z in redshifts]
        growth = np.array([settings.tables.growth(z) for z in redshifts])
        self._universal = torch.from_numpy(collapse.universal(settings.tables, growth)).to(device)
        grid = collapse.scales(settings, cell_mpc)
        inside = np.column_stack([grid.log_mass, grid.log_region_mass])
        self._log_mass = torch.from_numpy(np.append(UNIVERSAL_LOG_MASS, inside)).to(device)
        ranges = np.array([np.column_stack([one.lowest, one.span]) for one in self._haloes])
        self.ranges = torch.from_numpy(ranges).to(device, torch.float32)

    def budgets(self, parameters: Tensor) -> Iterator[Budget]:
        parameters, previous_floor = parameters.to(self.ranges.device), None
        for floor, haloes, universal in zip(
            self._floors, self._haloes, self._universal, strict=True
        ):
            if floor != previous_floor:
                escaping = collapse.yields(parameters, self._log_mass, floor)
                everywhere, inside = escaping.tensor_split([len(universal)], 1)
                inside = inside.unflatten(1, haloes.conditional.shape[:2]).movedim(1, 0)
                inside, previous_floor = inside.float().contiguous(), floor
            regional = torch.bmm(inside, haloes.conditional).clamp_(min=FAINTEST)
            average = (everywhere * universal).sum(-1).clamp_(min=1e-30)
            yield Budget(regional.log_(), average.log_().float())


class ConstantEfficiency(Sources):
    """Template `const-zeta`: every halo above a least mass has one ζ (Mesinger et al. 2011).

    A region's collapsed fraction is that of Bond et al. (1991). As in 21cmFAST, a region that is
    lighter than the least mass holds no sources.
    """

    def __init__(
        self, settings: Settings, cell_mpc: float, redshifts: Sequence[float], device: torch.device
    ) -> None:
        self._settings, self._redshifts, tables = settings, redshifts, settings.tables
        self._region = tables.variance(collapse.scales(settings, cell_mpc).log_region_mass)
        growth = np.array([tables.growth(z) for z in redshifts])
        sigmas = np.outer(growth, np.sqrt(self._region))
        delta = np.array([collapse.densities(sigma, DELTA_C, DENSITY_STEPS) for sigma in sigmas])
        ranges = np.stack([delta[..., 0], delta[..., -1] - delta[..., 0]], -1)
        self.ranges, self._gaps = (
            torch.from_numpy(values).to(device, torch.float32)
            for values in (ranges, (DELTA_C - delta) / growth[:, None, None])
        )
        per_log_mass = collapse.universal(tables, growth) / np.diff(UNIVERSAL_LOG_MASS[:2])
        # The collapsed fraction, as a function of −ln M of the lightest halo.
        self._fractions = [
            CubicSpline(-UNIVERSAL_LOG_MASS[::-1], one[::-1]).antiderivative()
            for one in per_log_mass
        ]

    def budgets(self, parameters: Tensor) -> Iterator[Budget]:
        efficiency, log10_mass, log10_kelvin = parameters.numpy().T
        tables = self._settings.tables
        for z, gaps, fraction in zip(self._redshifts, self._gaps, self._fractions, strict=True):
            log_mass = log10_mass * math.log(10)
            if not self._settings.inputs["M_MIN_in_Mass"]:
                # Below 10⁴ K the gas is neutral, which raises its molecular weight.
                weighted = 10**log10_kelvin / np.where(log10_kelvin < 4 - 4e-7, 1.22, 0.6)
                log_mass = np.log(virial_mass(tables.inputs, z, 1, 1) * weighted**1.5)
            excess = np.maximum(tables.variance(log_mass) - self._region[:, None], 0)
            average = np.maximum(efficiency * fraction(-log_mass), 1e-30)
            width = torch.from_numpy(np.sqrt(2 * excess)).to(gaps)[..., None]
            regional = (gaps[:, None] / width).clamp_(0, 7).erfc_().where(width > 0, 0)
            log_average = torch.from_numpy(np.log(average)).to(gaps)
            yield Budget(regional.clamp_(min=FAINTEST).log_(), log_average, 1e-7)
