"""Gaussian initial conditions, and second-order Lagrangian displacements (Scoccimarro 1998)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np
import torch
from torch import Tensor

from eorml import fourier
from eorml.plumbing.arrays import slabs, zeros
from eorml.sky.fast.tables import Tables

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
        boxes, cells, size = len(density), first.shape[-1], density.shape[-1]
        n = size // cells
        profiles = zeros((boxes, 3, n, cells, cells, cells), density.device)
        for x in slabs(cells, boxes * n * size**2, density.device):
            planes = torch.arange(x.start * n, x.stop * n, device=density.device) - n // 2
            block = density[:, planes].roll((n // 2, n // 2), (2, 3))
            block = block.view(boxes, -1, n, cells, n, cells, n)
            over_x, over_y = block.sum(2), block.sum(4)
            profiles[:, 0, :, x] = reduce(torch.add, over_y.unbind(-1)).movedim(2, 1)
            profiles[:, 1, :, x] = reduce(torch.add, over_x.unbind(-1)).movedim(3, 1)
            profiles[:, 2, :, x] = over_x.sum(3).movedim(4, 1)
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
        density, source = _density_and_second_order_source(potential, modes.k)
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
            potential[:, x] *= modes.amplitude[modes.planes[x]]
        return cls.from_potential(potential, cells, box_mpc, tables)


@dataclass(frozen=True)
class _Modes:
    """The particle grid's modes. The tables of |k| leave out k_x < 0, which mirrors k_x > 0."""

    k: Tensor
    planes: Tensor
    """The plane of the tables that serves each k_x."""
    multiplicity: Tensor
    amplitude: Tensor
    """Of the potential."""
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
    return _Modes(
        fourier.wavenumbers(size, box_mpc / size).to(device, torch.float32),
        whole.abs().to(device),
        fourier.multiplicity(size).to(device, torch.float32),
        *(
            torch.from_numpy(np.append(0, values)).float()[squared].to(device)
            for values in (amplitude, window, window / k**2)
        ),
    )


def _density_and_second_order_source(potential: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The trace of the tidal tensor φ_ij, and the transform of Σ_{i<j} (φ_ii φ_jj − φ_ij²)."""
    size = len(k)
    kx, ky, kz = k[:, None, None], k[:, None], k[: size // 2 + 1]
    parts = slabs(size, len(potential) * size**2, k.device)
    # The six components hold only three powers of k_x, so three transforms along x serve all.
    x0 = potential
    x1, x2 = (zeros(x0.shape, x0.device, x0.dtype) for _ in range(2))
    for y in parts:
        rows = potential[:, :, y].clone(memory_format=torch.contiguous_format)
        for power in (x0, x1, x2):
            power[:, :, y] = torch.fft.ifft(rows, dim=1, norm="forward")
            rows *= kx
    factors: list[tuple[Tensor, Tensor | int]]
    factors = [(x2, 1), (x0, ky * ky), (x0, kz * kz), (x1, ky), (x1, kz), (x0, ky * kz)]
    # Each slab's results take the place of its inputs.
    density = torch.view_as_real(x1).flatten(-2)[..., :size]
    for x in parts:
        xx, yy, zz, xy, xz, yz = (
            torch.fft.irfft2(power[:, x] * factor, (size, size), norm="forward")
            for power, factor in factors
        )
        source = xx * yy
        source.addcmul_(xx.add_(yy), zz)
        for shear in (xy, xz, yz):
            source.addcmul_(shear, shear, value=-1)
        density[:, x] = xx.add_(zz)
        x0[:, x] = torch.fft.rfft2(source, norm="forward")
    for y in parts:
        x0[:, :, y] = torch.fft.fft(x0[:, :, y], dim=1, norm="forward")
    return density, x0


def _displacement(spectrum: Tensor, table: Tensor, modes: _Modes, cells: int) -> Tensor:
    """The gradient of `spectrum` × `table`, sampled at the centres of the cells.

    Sampling aliases the modes, so summing the aliases first leaves far smaller transforms.
    """
    k, (boxes, size, _, half) = modes.k, spectrum.shape
    n = size // cells
    folded = zeros((boxes, 3, cells, cells, half), spectrum.device, spectrum.dtype)
    for start in range(0, size, cells):
        for x in slabs(cells, boxes * size**2, k.device):
            planes = slice(start + x.start, start + x.stop)
            smooth = spectrum[:, planes] * table[modes.planes[planes]]
            plain = smooth.unflatten(2, (n, cells)).sum(2)
            folded[:, 0, x] += plain * k[planes, None, None]
            folded[:, 1, x] += smooth.mul_(k[:, None]).unflatten(2, (n, cells)).sum(2)
            folded[:, 2, x] += plain
    folded[:, 2] *= k[:half]
    folded *= modes.multiplicity
    # The real part of a sum over k_z ≥ 0, with its mirror images counted in, is the whole sum.
    first, *aliases = folded.split(cells, -1)
    for alias in aliases:
        first[..., : alias.shape[-1]] += alias
    parts = [torch.fft.ifftn(part, dim=fourier.SPACE, norm="forward") for part in first.unbind(1)]
    return torch.stack([-part.imag for part in parts], 1)
