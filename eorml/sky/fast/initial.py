"""Gaussian initial conditions, and second-order Lagrangian displacements (Scoccimarro 1998)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from eorml import fourier
from eorml.plumbing.arrays import slabs, zeros
from eorml.sky.fast import fused
from eorml.sky.fast.tables import Tables
from eorml.sky.fast.tides import density_and_second_order_source

STARTING_REDSHIFT = 300.0
# The radius that holds a cell's volume, in cells.
SPHERE_OF_A_CELL = (3 / (4 * math.pi)) ** (1 / 3)


@dataclass(frozen=True)
class InitialConditions:
    """What moves the particles, and what they weigh. A cell's particles move together.

    A batch of seeds has one more axis in front.
    """

    first: Tensor
    """(3, x, y, z): the Zel'dovich displacement at unit growth, in Mpc."""
    second: Tensor
    """(3, x, y, z): the second-order displacement, before its factor of 3 D² / 7."""
    masses: Tensor
    """(3, particles along a cell, x, y, z): a particle's mass is a product of one for each axis."""

    @property
    def nbytes(self) -> int:
        return self.first.nbytes + self.second.nbytes + self.masses.nbytes

    def __getitem__(self, index: int | None) -> InitialConditions:
        """One seed of a batch; or with None, a batch of this one seed."""
        return InitialConditions(self.first[index], self.second[index], self.masses[index])

    @classmethod
    def from_fields(
        cls, density: Tensor, first: Tensor, second: Tensor, tables: Tables
    ) -> InitialConditions:
        """From the particles' linear density at z = 0 and the cells' displacements.

        Masses differ by about 1% inside a cell. The product of their three marginal profiles
        keeps the cell's mass and its centre of mass, and lets cloud-in-cell separate by axis.
        """
        if density.ndim == 3:
            return cls.from_fields(density[None], first[None], second[None], tables)[0]
        cells = first.shape[-1]
        n = density.shape[-1] // cells
        profiles = zeros((len(density), 3, n, cells, cells, cells), density.device)
        _marginals(profiles, density)
        masses = profiles.mul_(tables.growth(STARTING_REDSHIFT) / n**3).add_(1 / n)
        masses[:, 1:] /= masses[:, :1].sum(2, keepdim=True)
        return cls(first, second, masses)

    @classmethod
    def from_potential(
        cls, potential: Tensor, cells: int, box_mpc: float, tables: Tables
    ) -> InitialConditions:
        """From δ(k)/k² on the particle grid, in the layout of `rfftn`. It is overwritten."""
        if potential.ndim == 3:
            return cls.from_potential(potential[None], cells, box_mpc, tables)[0]
        modes = _modes(potential.shape[1], cells, box_mpc, tables, potential.device)
        first = _displacement(potential, modes.window, modes, cells)
        density, source = density_and_second_order_source(potential, modes.k)
        second = _displacement(source, modes.window_over_k2, modes, cells)
        del source
        return cls.from_fields(density, first, second, tables)

    @classmethod
    def draw(
        cls,
        cells: int,
        refinement: int,
        box_mpc: float,
        tables: Tables,
        seed: int | Sequence[int],
        device: torch.device,
    ) -> InitialConditions:
        """The realisation of one seed, or a batch with that of each."""
        if not isinstance(seed, Sequence):
            return cls.draw(cells, refinement, box_mpc, tables, [seed], device)[0]
        size = cells * refinement
        modes = _modes(size, cells, box_mpc, tables, device)
        potential = fourier.white_spectra((size,) * 3, 3, seed, "initial conditions", device)
        for x in slabs(size, len(seed) * size**2, device):
            torch.view_as_real(potential[:, x]).mul_(modes.amplitude[modes.planes[x]])
        return cls.from_potential(potential, cells, box_mpc, tables)


@dataclass(frozen=True)
class _Modes:
    """The particle grid's modes. The tables of |k| leave out k_x < 0, which mirrors k_x > 0."""

    k: Tensor
    planes: Tensor
    """The plane of the tables that serves each k_x."""
    multiplicity: Tensor
    amplitude: Tensor
    """Of the potential, once for each of its real and imaginary parts."""
    window: Tensor
    """The top hat of one cell."""
    window_over_k2: Tensor


@lru_cache(maxsize=1)
def _modes(size: int, cells: int, box_mpc: float, tables: Tables, device: torch.device) -> _Modes:
    half, whole = fourier.mode_numbers(size, half=True), fourier.mode_numbers(size)
    squared = half[:, None, None].square() + whole[:, None].square() + half.square()
    k = np.sqrt(np.arange(1, int(squared.max()) + 1)) * 2 * np.pi / box_mpc
    kr = k * SPHERE_OF_A_CELL * box_mpc / cells
    amplitude = np.sqrt(tables.power(k) / (2 * box_mpc**3)) / k**2
    window = 3 * (np.sin(kr) - kr * np.cos(kr)) / kr**3

    def on_grid(values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.insert(values, 0, 0, axis=0)).float()[squared].to(device)

    return _Modes(
        fourier.wavenumbers(size, box_mpc / size).to(device, torch.float32),
        whole.abs().to(device),
        fourier.multiplicity(size).to(device, torch.float32),
        on_grid(np.column_stack([amplitude, amplitude])),
        on_grid(window),
        on_grid(window / k**2),
    )


@fused.loop
def _marginals_loop(profiles: np.ndarray, density: np.ndarray) -> None:
    n, cells = profiles.shape[2:4]
    totals = np.empty(cells, np.float32)
    for box, x, i, y, j in np.ndindex(len(density), cells, n, cells, n):
        row = density[box, x * n + i - n // 2, y * n + j - n // 2]
        totals.fill(0)
        for k in range(n):
            along_z = profiles[box, 2, k, x, y]
            for z in range(cells):
                value = row[z * n + k - n // 2]
                along_z[z] += value
                totals[z] += value
        for z in range(cells):
            profiles[box, 0, i, x, y, z] += totals[z]
            profiles[box, 1, j, x, y, z] += totals[z]


@fused.on_cpu(_marginals_loop)
def _marginals(profiles: Tensor, density: Tensor) -> None:
    """For each axis, sum the particles around each cell's centre over the other two axes."""
    boxes, _, n, cells = profiles.shape[:4]
    block = density.roll((n // 2,) * 3, fourier.SPACE).view(boxes, cells, n, cells, n, cells, n)
    over_x, over_y = block.sum(2), block.sum(4)
    profiles[:, 0] = over_y.sum(-1).movedim(2, 1)
    profiles[:, 1] = over_x.sum(-1).movedim(3, 1)
    profiles[:, 2] = over_x.sum(3).movedim(4, 1)


def _displacement(spectrum: Tensor, table: Tensor, modes: _Modes, cells: int) -> Tensor:
    """The gradient of `spectrum` × `table`, sampled at the centres of the cells.

    Sampling aliases the modes, so summing the aliases first leaves far smaller transforms.
    """
    boxes, half = len(spectrum), spectrum.shape[-1]
    folded = zeros((boxes, 3, cells, cells, half), spectrum.device, spectrum.dtype)
    _fold(folded, spectrum, table, modes.planes, modes.k)
    folded[:, 2] *= modes.k[:half]
    folded *= modes.multiplicity
    # The real part of a sum over k_z ≥ 0, with its mirror images counted in, is the whole sum.
    first, *aliases = folded.split(cells, -1)
    for alias in aliases:
        first[..., : alias.shape[-1]] += alias
    parts = [torch.fft.ifftn(part, dim=fourier.SPACE, norm="forward") for part in first.unbind(1)]
    return torch.stack([-part.imag for part in parts], 1)


@fused.loop
def _fold_loop(
    folded: np.ndarray, spectrum: np.ndarray, table: np.ndarray, planes: np.ndarray, k: np.ndarray
) -> None:
    size, cells, half = len(k), folded.shape[2], folded.shape[4]
    smooth = np.empty(half, np.complex64)
    parts = smooth.view(np.float32)
    for box, cell, alias in np.ndindex(len(folded), cells, size // cells):
        x = alias * cells + cell
        for y in range(size):
            modes, window = spectrum[box, x, y], table[planes[x], y]
            for z in range(half):
                smooth[z] = fused.scaled(modes[z], window[z])
            for axis, factor in enumerate((k[x], k[y], fused.ONE)):
                sums = folded[box, axis, cell, y % cells].view(np.float32)
                for i in range(2 * half):
                    sums[i] += factor * parts[i]


@fused.on_cpu(_fold_loop)
def _fold(folded: Tensor, spectrum: Tensor, table: Tensor, planes: Tensor, k: Tensor) -> None:
    """Sum the aliases in x and y of `spectrum` × `table`, times each of k_x, k_y and 1."""
    size, cells = len(k), folded.shape[2]
    for start in range(0, size, cells):
        x = slice(start, start + cells)
        smooth = (spectrum[:, x] * table[planes[x]]).unflatten(2, (-1, cells))
        plain = smooth.sum(2)
        folded[:, 0] += plain * k[x, None, None]
        folded[:, 1] += smooth.mul_(k.view(-1, cells, 1)).sum(2)
        folded[:, 2] += plain
