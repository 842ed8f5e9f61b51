"""The density and velocity at a redshift: move the particles, then cloud-in-cell."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml import fourier
from eorml.plumbing.arrays import slabs, zeros
from eorml.sky.fast import fused
from eorml.sky.fast.fused import HALF, ONE, ZERO
from eorml.sky.fast.initial import STARTING_REDSHIFT, InitialConditions
from eorml.sky.fast.tables import Tables

MASS_UNIT = 2.0**-32  # Sums of whole numbers do not depend on the order in which a GPU adds them.


def evolve(initial: InitialConditions, redshift: float, cell_mpc: float, tables: Tables) -> Tensor:
    """The density contrast δ on the cells, for one seed or for a batch."""
    if initial.first.ndim == 4:
        return evolve(initial[None], redshift, cell_mpc, tables)[0]
    growth, start = tables.growth(redshift), tables.growth(STARTING_REDSHIFT)
    position = initial.first * ((growth - start) / cell_mpc)
    position.add_(initial.second, alpha=3 / 7 * (growth**2 - start**2) / cell_mpc)
    (boxes, _, particles, cells), device = initial.masses.shape[:4], position.device
    position += _lattice(cells, particles, device)
    # Two more cells on each axis let a cloud's 27 targets be constant offsets from its first.
    mass = zeros((boxes, cells + 2, cells + 2, cells + 2), device)
    _deposit(mass, position.flatten(2), initial.masses.flatten(3))
    for axis in fourier.SPACE:
        mass.narrow(axis, 0, 2).add_(mass.narrow(axis, cells, 2))
        mass = mass.narrow(axis, 0, cells)
    return mass - 1


@lru_cache(maxsize=1)
def _lattice(cells: int, particles: int, device: torch.device) -> Tensor:
    """(3, x, y, z): where each cell's first particle starts, in cells."""
    line = torch.arange(cells, device=device) - particles // 2 / particles
    return torch.stack(torch.meshgrid(line, line, line, indexing="ij"))


@fused.formula
def _cloud(mass: Any, offset: Any) -> tuple[Any, Any, Any]:
    """What a particle gives to three cells in a row, `offset` cells past the first of them."""
    near, far = fused.at_least(ONE - offset, ZERO), fused.at_least(offset - ONE, ZERO)
    return mass * near, mass * (ONE - near - far), mass * far


@fused.loop
def _deposit_loop(mass: np.ndarray, position: np.ndarray, masses: np.ndarray) -> None:
    padded, particles = mass.shape[1], masses.shape[2]
    cells, plane = np.float32(padded - 2), (padded - 2) ** 2
    weights, offset = np.empty((3, 3, plane), np.float32), np.empty(plane, np.float32)
    targets = np.empty(plane, np.int64)
    for box in range(len(mass)):
        for start in range(0, position.shape[2], plane):
            weights.fill(0)
            targets.fill(0)
            for axis in range(3):
                along, shares = position[box, axis, start:], weights[axis]
                for i in range(plane):
                    corner = np.floor(along[i])
                    offset[i] = along[i] - corner
                    corner -= cells * np.floor((corner + HALF) / cells)
                    # The limits keep even a NaN position inside the array.
                    targets[i] = targets[i] * padded + min(max(np.int32(corner), 0), padded - 3)
                for particle in range(particles):
                    own = masses[box, axis, particle, start:]
                    ahead = np.float32(particle / particles)
                    for i in range(plane):
                        near, middle, far = _cloud(own[i], offset[i] + ahead)
                        shares[0, i] += near
                        shares[1, i] += middle
                        shares[2, i] += far
            _scatter(mass[box], targets, weights)


@fused.loop
def _scatter(mass: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
    """Add each cloud to the 27 cells from its target on. `weights` is (axes, 3, clouds)."""
    padded, flat = len(mass), mass.reshape(-1)
    for i, target in enumerate(targets):
        wx = weights[0, 0, i], weights[0, 1, i], weights[0, 2, i]
        wy = weights[1, 0, i], weights[1, 1, i], weights[1, 2, i]
        wz = weights[2, 0, i], weights[2, 1, i], weights[2, 2, i]
        for a in range(3):
            for b in range(3):
                for c in range(3):
                    flat[np.uint64(target + (a * padded + b) * padded + c)] += wx[a] * wy[b] * wz[c]


@fused.on_cpu(_deposit_loop)
def _deposit(mass: Tensor, position: Tensor, masses: Tensor) -> None:
    """Cloud-in-cell: fill `mass` from each cell's first particle's position, and the masses."""
    (boxes, padded), particles, device = mass.shape[:2], masses.shape[2], mass.device
    three, ahead = (
        torch.arange(3, device=device),
        torch.arange(particles, device=device) / particles,
    )
    offsets = ((three[:, None, None] * padded + three[:, None]) * padded + three).view(27, 1)
    units = torch.zeros(boxes, padded**3, dtype=torch.int64, device=device)
    for part in slabs(position.shape[2], 16 * boxes, device):
        corner = position[..., part].floor()
        offset = (position[..., part] - corner)[:, :, None] + ahead[:, None]
        shares = [share.sum(2) for share in _cloud(masses[..., part], offset)]
        wx, wy, wz = torch.stack(shares, 2).unbind(1)
        weights = (wx[:, :, None] * wy[:, None] / MASS_UNIT)[:, :, :, None] * wz[:, None, None]
        ix, iy, iz = corner.long().remainder_(padded - 2).unbind(1)
        targets = ((ix * padded + iy) * padded + iz)[:, None] + offsets
        units.scatter_add_(1, targets.flatten(1), weights.flatten(1).long())
    mass.copy_(units.view_as(mass)).mul_(MASS_UNIT)


def flow(
    density: Tensor, redshift: float, cell_mpc: float, tables: Tables, *, gradient: bool = False
) -> Tensor:
    """The linear line-of-sight velocity over c (comoving), or its gradient along that line."""
    omega_m = tables.inputs["OMm"]
    # 21cmFAST converts redshift to time without radiation.
    hubble = tables.inputs["hlittle"] / 2997.92458
    hubble *= math.sqrt(omega_m * (1 + redshift) ** 3 + 1 - omega_m)
    spectrum = torch.fft.rfftn(density, dim=fourier.SPACE)
    spectrum *= _response(density.shape[-1], cell_mpc, density.device)
    velocity = torch.fft.irfftn(spectrum, density.shape[-3:], fourier.SPACE)
    velocity *= hubble * tables.growth_rate(redshift)
    return slope(velocity, cell_mpc, periodic=True) if gradient else velocity


def slope(velocity: Tensor, cell_mpc: float, *, periodic: bool) -> Tensor:
    """The gradient along the line of sight: exact in a box, a finite difference in a light cone."""
    if not periodic:
        return torch.gradient(velocity, spacing=cell_mpc, dim=-1, edge_order=2)[0]
    k = fourier.wavenumbers(velocity.shape[-1], cell_mpc, half=True).to(velocity)
    return torch.fft.irfft(torch.fft.rfft(velocity) * (1j * k), velocity.shape[-1])


@lru_cache(maxsize=1)
def _response(cells: int, cell_mpc: float, device: torch.device) -> Tensor:
    """i k_z / k², which turns the density into the velocity."""
    k = fourier.wavenumbers(cells, cell_mpc).to(device, torch.float32)
    kz = k[: cells // 2 + 1]
    response = kz / (k[:, None, None] ** 2 + k[:, None] ** 2 + kz**2).clamp_(min=1e-20)
    response[..., (cells + 1) // 2 :] = 0  # The Nyquist wave has no slope at the cells.
    return response * 1j
