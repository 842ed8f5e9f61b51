"""The density and velocity at a redshift: move the particles, then cloud-in-cell."""

import math
from itertools import product

import torch
from torch import Tensor

from eorml import fourier
from eorml.plumbing.arrays import slabs
from eorml.sky.fast.initial import STARTING_REDSHIFT, InitialConditions
from eorml.sky.fast.tables import Tables


def evolve(initial: InitialConditions, redshift: float, cell_mpc: float, tables: Tables) -> Tensor:
    """The density contrast δ on the cells."""
    _, particles, cells = initial.masses.shape[:3]
    device = initial.masses.device
    growth, start = tables.growth(redshift), tables.growth(STARTING_REDSHIFT)
    first, second = (growth - start) / cell_mpc, 3 / 7 * (growth**2 - start**2) / cell_mpc
    # Where each cell's first particle starts, in cells.
    lattice = torch.arange(cells, device=device) - particles // 2 / particles
    # Two more cells on each axis let a cloud's 27 targets be constant offsets from its first.
    padded = cells + 2
    mass = torch.zeros(padded**3, device=device)
    for x in slabs(cells, 4 * cells**2, device):
        position = torch.add(initial.first[:, x] * first, initial.second[:, x], alpha=second)
        position[0] += lattice[x, None, None]
        position[1] += lattice[:, None]
        position[2] += lattice
        corner = position.floor()
        wx, wy, wz = _cloud(position.sub_(corner).flatten(1), initial.masses[:, :, x].flatten(2))
        ix, iy, iz = corner.sub_(corner.div(cells).floor_(), alpha=cells).flatten(1)
        target = (ix * padded + iy).long().mul_(padded).add_(iz.long())
        for a, b in product(range(3), repeat=2):
            for c, weight in enumerate(wz * (wx[a] * wy[b])):
                mass[(a * padded + b) * padded + c :].scatter_add_(0, target, weight)
    mass = mass.view(padded, padded, padded)
    for axis in range(3):
        mass.narrow(axis, 0, 2).add_(mass.narrow(axis, cells, 2))
        mass = mass.narrow(axis, 0, cells)
    return mass - 1


def _cloud(offset: Tensor, masses: Tensor) -> Tensor:
    """(axis, 3, cells): what a row of particles gives to the three cells that it touches.

    `offset` in [0, 1) is how far past the first of those cells the first particle lies.
    """
    particles = masses.shape[1]
    weights = offset.new_zeros(3, *offset.shape)
    near, middle, far = weights
    for index, mass in enumerate(masses.unbind(1)):
        beyond = offset + (index / particles - 1)
        near.addcmul_(mass, beyond.clamp(max=0), value=-1)
        far.addcmul_(mass, beyond.clamp_(min=0))
        middle += mass
    middle.sub_(near).sub_(far)
    return weights.movedim(0, 1)


def flow(
    density: Tensor, redshift: float, cell_mpc: float, tables: Tables, *, gradient: bool
) -> Tensor:
    """The linear line-of-sight velocity over c (comoving), or its gradient along that line."""
    cells, omega_m = len(density), tables.inputs["OMm"]
    # 21cmFAST converts redshift to time without radiation.
    hubble = tables.inputs["hlittle"] / 2997.92458
    hubble *= math.sqrt(omega_m * (1 + redshift) ** 3 + 1 - omega_m)
    k = fourier.wavenumbers(cells, cell_mpc).to(density)
    kz = k[: cells // 2 + 1]
    response = kz / (k[:, None, None] ** 2 + k[:, None] ** 2 + kz**2).clamp_(min=1e-20)
    response[..., (cells + 1) // 2 :] = 0  # The Nyquist wave has no slope at the cells.
    rate = hubble * tables.growth_rate(redshift)
    spectrum = torch.fft.rfftn(density).mul_(response).mul_(-rate * kz if gradient else rate * 1j)
    return torch.fft.irfftn(spectrum, density.shape)
