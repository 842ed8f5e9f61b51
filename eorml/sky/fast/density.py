"""The density and velocity at a redshift: move the particles, then cloud-in-cell."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from eorml import fourier
from eorml.plumbing.arrays import slabs
from eorml.sky.fast.initial import STARTING_REDSHIFT, InitialConditions
from eorml.sky.fast.tables import Tables

MASS_UNIT = 2.0**-32  # Sums of whole numbers do not depend on the order in which a GPU adds them.


def evolve(initial: InitialConditions, redshift: float, cell_mpc: float, tables: Tables) -> Tensor:
    """The density contrast δ on the cells, for one seed or for a batch."""
    if initial.first.ndim == 4:
        return evolve(initial[None], redshift, cell_mpc, tables)[0]
    growth, start = tables.growth(redshift), tables.growth(STARTING_REDSHIFT)
    first, second = (growth - start) / cell_mpc, 3 / 7 * (growth**2 - start**2) / cell_mpc
    mass = _deposit(initial.first, initial.second, initial.masses, first, second)
    cells = initial.first.shape[-1]
    for axis in fourier.SPACE:
        mass.narrow(axis, 0, 2).add_(mass.narrow(axis, cells, 2))
        mass = mass.narrow(axis, 0, cells)
    return mass - 1


def _deposit(first: Tensor, second: Tensor, masses: Tensor, d1: float, d2: float) -> Tensor:
    """The mass in each cell after a move of `d1` × `first` + `d2` × `second` cells.

    Each axis gets two more cells, which lets a cloud's 27 targets be constant offsets from its
    first. They belong to the other side of the box.
    """
    (boxes, _, particles, cells), device = masses.shape[:4], masses.device
    # Where each cell's first particle starts, in cells.
    lattice = torch.arange(cells, device=device) - particles // 2 / particles
    padded, three = cells + 2, torch.arange(3, device=device)
    offsets = ((three[:, None, None] * padded + three[:, None]) * padded + three).view(27, 1)
    mass = torch.zeros(boxes, padded**3, dtype=torch.int64, device=device)
    for x in slabs(cells, 8 * boxes * cells**2, device):
        position = torch.add(first[:, :, x] * d1, second[:, :, x], alpha=d2)
        position[:, 0] += lattice[x, None, None]
        position[:, 1] += lattice[:, None]
        position[:, 2] += lattice
        corner = position.floor()
        wx, wy, wz = _cloud(position.sub_(corner).flatten(2), masses[:, :, :, x].flatten(3))
        weights = (wx[:, :, None] * wy[:, None] / MASS_UNIT)[:, :, :, None] * wz[:, None, None]
        ix, iy, iz = corner.long().remainder_(cells).flatten(2).unbind(1)
        targets = ((ix * padded + iy) * padded + iz)[:, None] + offsets
        mass.scatter_add_(1, targets.flatten(1), weights.flatten(1).long())
    return (mass * MASS_UNIT).view(boxes, padded, padded, padded)


def _cloud(offset: Tensor, masses: Tensor) -> tuple[Tensor, ...]:
    """For each axis, what a row of particles gives to the three cells that it touches.

    `offset` in [0, 1) is how far past the first of those cells the first particle lies.
    """
    particles = masses.shape[2]
    near, far = torch.zeros_like(offset), torch.zeros_like(offset)
    for index, mass in enumerate(masses.unbind(2)):
        beyond = offset + (index / particles - 1)
        near.addcmul_(mass, beyond.clamp(max=0), value=-1)
        far.addcmul_(mass, beyond.clamp_(min=0))
    return torch.stack([near, masses.sum(2) - near - far, far], 2).unbind(1)


def flow(
    density: Tensor, redshift: float, cell_mpc: float, tables: Tables, *, gradient: bool
) -> Tensor:
    """The linear line-of-sight velocity over c (comoving), or its gradient along that line."""
    omega_m = tables.inputs["OMm"]
    # 21cmFAST converts redshift to time without radiation.
    hubble = tables.inputs["hlittle"] / 2997.92458
    hubble *= math.sqrt(omega_m * (1 + redshift) ** 3 + 1 - omega_m)
    spectrum = torch.fft.rfftn(density, dim=fourier.SPACE)
    spectrum *= _response(density.shape[-1], cell_mpc, gradient, density.device)
    field = torch.fft.irfftn(spectrum, density.shape[-3:], fourier.SPACE)
    return field.mul_(hubble * tables.growth_rate(redshift))


@lru_cache(maxsize=2)
def _response(cells: int, cell_mpc: float, gradient: bool, device: torch.device) -> Tensor:
    """i k_z / k², times i k_z again for the gradient."""
    k = fourier.wavenumbers(cells, cell_mpc).to(device, torch.float32)
    kz = k[: cells // 2 + 1]
    response = kz / (k[:, None, None] ** 2 + k[:, None] ** 2 + kz**2).clamp_(min=1e-20)
    response[..., (cells + 1) // 2 :] = 0  # The Nyquist wave has no slope at the cells.
    return response * (-kz + 0j if gradient else 1j)
