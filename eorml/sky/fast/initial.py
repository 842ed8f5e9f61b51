"""Gaussian initial conditions, and second-order Lagrangian displacements (Scoccimarro 1998)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np
import torch
from torch import Tensor

from eorml import fourier
from eorml.plumbing import seeds
from eorml.plumbing.arrays import slabs, zeros
from eorml.sky.fast.tables import Tables

STARTING_REDSHIFT = 300.0
SPHERE_OF_A_CELL = (3 / (4 * math.pi)) ** (
    1 / 3
)  # The radius that holds a cell's volume, in cells.


@dataclass(frozen=True)
class InitialConditions:
    """What moves the particles, and what they weigh. A cell's particles move together."""

    first: Tensor
    """(3, x, y, z): the Zel'dovich displacement at unit growth, in Mpc."""
    second: Tensor
    """(3, x, y, z): the second-order displacement, before its factor of 3 D² / 7."""
    masses: Tensor
    """(3, particles along a cell, x, y, z): a particle's mass is a product of one for each axis."""

    @classmethod
    def from_fields(
        cls, density: Tensor, first: Tensor, second: Tensor, tables: Tables
    ) -> InitialConditions:
        """From the particles' linear density at z = 0 and the cells' displacements.

        Masses differ by about 1% inside a cell. The product of their three marginal profiles
        keeps the cell's mass and its centre of mass, and lets cloud-in-cell separate by axis.
        """
        cells = first.shape[-1]
        n = len(density) // cells
        profiles = zeros((3, n, cells, cells, cells), density.device)
        for x in slabs(cells, n * len(density) ** 2, density.device):
            planes = torch.arange(x.start * n, x.stop * n, device=density.device) - n // 2
            block = density[planes].roll((n // 2, n // 2), (1, 2)).view(-1, n, cells, n, cells, n)
            over_x, over_y = block.sum(1), block.sum(3)
            profiles[0, :, x] = reduce(torch.add, over_y.unbind(-1)).movedim(1, 0)
            profiles[1, :, x] = reduce(torch.add, over_x.unbind(-1)).movedim(2, 0)
            profiles[2, :, x] = over_x.sum(2).movedim(3, 0)
        masses = profiles.mul_(tables.growth(STARTING_REDSHIFT) / n**3).add_(1 / n)
        masses[1:] /= masses[0].sum(0)
        return cls(first, second, masses)

    @classmethod
    def from_potential(
        cls, potential: Tensor, cells: int, box_mpc: float, tables: Tables
    ) -> InitialConditions:
        """From δ(k)/k² on the particle grid, in the layout of `rfftn`. It is overwritten."""
        size, device = len(potential), potential.device
        k = fourier.wavenumbers(size, box_mpc / size).to(device, torch.float32)
        _, inverse_k2, window = _radial_tables(size, cells, box_mpc, tables, device)
        first = _displacement(potential, window, k, cells)
        density, source = _density_and_second_order_source(potential, k)
        second = _displacement(source, window * inverse_k2, k, cells)
        del source
        return cls.from_fields(density, first, second, tables)

    @classmethod
    def draw(
        cls,
        cells: int,
        refinement: int,
        box_mpc: float,
        tables: Tables,
        seed: int,
        device: torch.device,
    ) -> InitialConditions:
        size = cells * refinement
        amplitude, _, _ = _radial_tables(size, cells, box_mpc, tables, device)
        source = seeds.generator(seed, "initial conditions")
        potential = fourier.white_spectrum((size,) * 3, 3, source, device)
        for x in slabs(size, size**2, device):
            potential[x] *= _planes(amplitude, x)
        return cls.from_potential(potential, cells, box_mpc, tables)


@lru_cache(maxsize=1)
def _radial_tables(
    size: int, cells: int, box_mpc: float, tables: Tables, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The potential's amplitude, 1/k² and the cell's top-hat window, for modes with k_x ≥ 0."""
    half, whole = fourier.mode_numbers(size, half=True), fourier.mode_numbers(size)
    squared = half[:, None, None].square() + whole[:, None].square() + half.square()
    k = np.sqrt(np.arange(1, int(squared.max()) + 1)) * 2 * np.pi / box_mpc
    kr = k * SPHERE_OF_A_CELL * box_mpc / cells
    amplitude = np.sqrt(tables.power(k) / (2 * box_mpc**3)) / k**2
    window = 3 * (np.sin(kr) - kr * np.cos(kr)) / kr**3
    first, second, third = (
        torch.from_numpy(np.append(0, values)).float()[squared].to(device)
        for values in (amplitude, k**-2, window)
    )
    return first, second, third


def _planes(table: Tensor, x: slice) -> Tensor:
    """Planes of a radial table, mirrored for negative k_x."""
    return table[fourier.mode_numbers(table.shape[1])[x].abs()]


def _density_and_second_order_source(potential: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The trace of the tidal tensor φ_ij, and the transform of Σ_{i<j} (φ_ii φ_jj − φ_ij²)."""
    size = len(k)
    kx, ky, kz = k[:, None, None], k[:, None], k[: size // 2 + 1]
    # The six components hold only three powers of k_x, so three transforms along x serve all.
    x0 = potential
    x1, x2 = (zeros(x0.shape, x0.device, x0.dtype) for _ in range(2))
    for y in slabs(size, size**2, k.device):
        rows = potential[:, y].clone(memory_format=torch.contiguous_format)
        for power in (x0, x1, x2):
            power[:, y] = torch.fft.ifft(rows, dim=0, norm="forward")
            rows *= kx
    factors: list[tuple[Tensor, Tensor | int]]
    factors = [(x2, 1), (x0, ky * ky), (x0, kz * kz), (x1, ky), (x1, kz), (x0, ky * kz)]
    # Each slab's results take the place of its inputs.
    density = torch.view_as_real(x1).flatten(2)[..., :size]
    for x in slabs(size, size**2, k.device):
        xx, yy, zz, xy, xz, yz = (
            torch.fft.irfft2(power[x] * factor, (size, size), norm="forward")
            for power, factor in factors
        )
        source = xx * yy
        source.addcmul_(xx.add_(yy), zz)
        for shear in (xy, xz, yz):
            source.addcmul_(shear, shear, value=-1)
        density[x] = xx.add_(zz)
        x0[x] = torch.fft.rfft2(source, norm="forward")
    for y in slabs(size, size**2, k.device):
        x0[:, y] = torch.fft.fft(x0[:, y], dim=0, norm="forward")
    return density, x0


def _displacement(spectrum: Tensor, table: Tensor, k: Tensor, cells: int) -> Tensor:
    """The gradient of `spectrum` × `table`, sampled at the centres of the cells.

    Sampling aliases the modes, so summing the aliases first leaves far smaller transforms.
    """
    size, half = len(k), len(k) // 2 + 1
    n = size // cells
    folded = zeros((3, cells, cells, half), spectrum.device, spectrum.dtype)
    for start in range(0, size, cells):
        for x in slabs(cells, size**2, k.device):
            planes = slice(start + x.start, start + x.stop)
            smooth = spectrum[planes] * _planes(table, planes)
            plain = smooth.unflatten(1, (n, cells)).sum(1)
            folded[0, x] += plain * k[planes, None, None]
            folded[1, x] += smooth.mul_(k[:, None]).unflatten(1, (n, cells)).sum(1)
            folded[2, x] += plain
    folded[2] *= k[:half]
    folded *= fourier.multiplicity(size).to(k)
    # The real part of a sum over k_z ≥ 0, with its mirror images counted in, is the whole sum.
    first, *aliases = folded.split(cells, -1)
    for alias in aliases:
        first[..., : alias.shape[-1]] += alias
    return torch.stack([-torch.fft.ifftn(part, norm="forward").imag for part in first])
