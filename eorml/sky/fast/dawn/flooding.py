"""Testing every cell against the smoothed gas, from the largest radius down.

A GPU smooths whole boxes. On a CPU that would take most of the time of a sky, although at any one
radius few cells are in doubt: the others are already ionised, or lack the photons even without
recombinations. So a CPU sums the waves along x for the planes that hold such a cell, along y for
the lines that do, and along z at the cells themselves.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from eorml.sky.fast import fused
from eorml.sky.fast.dawn.cellwise import cell_formula, clip, lookup, of_row, real, where
from eorml.sky.fast.filtering import SHARP_K, sharp_k
from eorml.sky.fast.fused import at_least
from eorml.sky.fast.ionisation import STEP

STEPS_PER_LEVEL = 1 / STEP
LANES = 32
"""Compiled loops take this many numbers a turn, and any that are left over one by one."""
FEW = 8
"""Up to this many cells of a line are summed one by one."""


@dataclass(frozen=True)
class Radius:
    """What is needed to test some rows at one radius."""

    mpc: float
    levels: Tensor
    """(seeds, x, y, z): the smoothed density."""
    photons: Tensor
    """(rows, steps + 1): ζ f_coll by that density."""
    numbers: Tensor
    """(rows, 3): Γ / ζ f_coll, the factor on δ, and the level up to which no cell is ionised."""
    lowest: float
    per_level: float
    """δ is `lowest` at the bottom of the first level, and rises by this with each."""
    possible: list[bool]
    """Whether each row has a cell that may be ionised."""


def flood(
    gamma: Tensor, radii: list[Radius], electrons: Tensor, recombinations: Tensor, box_mpc: float
) -> None:
    """Set Γ in the cells that `radii`, which must fall, ionise. Fields are (rows, cells)."""
    shape = radii[0].levels.shape[1:]
    if gamma.is_cpu:
        for row in range(len(gamma)):
            if own := [radius for radius in radii if radius.possible[row]]:
                gas = torch.stack([electrons[row], recombinations[row]]).view(2, *shape)
                _flood_sparsely(gamma[row].view(shape).numpy(), own, row, gas, box_mpc)
        return
    gas = torch.cat([electrons, recombinations]).unflatten(1, shape)
    smoothings = sharp_k(gas, box_mpc, [radius.mpc for radius in radii])
    for radius, smoothed in zip(radii, smoothings, strict=True):
        level = radius.levels.flatten(1)
        cell = (photons_at(radius.photons, level), _density(level, radius.lowest, radius.per_level))
        free, recombined = smoothed.flatten(1).chunk(2)
        rate = gamma_if_ionised(*cell, free, recombined, radius.numbers)
        torch.where(gamma > 0, gamma, rate, out=gamma)


@cell_formula
def photons_at(table: Any, level: Any) -> Any:
    return lookup(table, 0.0, (real(level) + 0.5) * STEPS_PER_LEVEL)


@cell_formula
def gamma_if_ionised(
    photons: Any, density: Any, electrons: Any, recombinations: Any, numbers: Any
) -> Any:
    """Γ if the photons outnumber the neutral atoms and their recombinations, and otherwise 0."""
    mass = at_least(1.0 + density * of_row(numbers, 1), 1e-7)
    needed = (1.0 - clip(electrons, 0.0, 0.999)) * (mass + at_least(recombinations, 0.0))
    return of_row(numbers, 0) * where(photons * mass > needed, photons, 0.0)


@cell_formula
def _density(level: Any, lowest: Any, per_level: Any) -> Any:
    return lowest + (real(level) + 0.5) * per_level


def _flood_sparsely(
    gamma: np.ndarray, radii: list[Radius], row: int, gas: Tensor, box_mpc: float
) -> None:
    cells, amplitudes = len(gamma), None
    cuts = [int((SHARP_K / radius.mpc * box_mpc / (2 * math.pi)) ** 2) for radius in radii]
    doubtful = np.empty((cells, cells), np.int32)
    for radius, cut in zip(radii, cuts, strict=True):
        levels, numbers = radius.levels[0].numpy(), radius.numbers[row].numpy()
        planes = _count_doubtful(doubtful, gamma, levels, np.int16(math.floor(numbers[2])))
        if not len(planes):
            continue
        if amplitudes is None:
            amplitudes = _amplitudes(gas, len(_band(cells, cuts[-1]).waves))
        band = _band(cells, cut)
        count = len(band.waves)
        kept = gas.new_empty(2, count // 2, count, 2, count)
        _keep_within(kept.numpy(), amplitudes, cut)
        halves = torch.bmm(band.along_x[:, planes], kept.flatten(2)).view(2, -1, count, 2 * count)
        lowest, per_level = np.float32(radius.lowest), np.float32(radius.per_level)
        tables = (radius.photons[row].numpy(), numbers, lowest, per_level)
        waves, transposed = band.waves.numpy(), band.transposed
        _test_planes(gamma, levels, doubtful, planes, halves.numpy(), waves, transposed, *tables)


@dataclass(frozen=True)
class _Band:
    """The waves that pass a sharp-k filter."""

    waves: Tensor
    """(count, cells): orthonormal rows cos 0, sin 0, cos x, sin x, ..., padded to fours."""
    transposed: np.ndarray
    along_x: Tensor
    """(2, cells, count / 2): the cosines, and the sines."""


@lru_cache(maxsize=64)
def _band(cells: int, most_squared: int) -> _Band:
    highest = min(math.isqrt(most_squared), cells // 2)
    periods = torch.arange(highest // 2 * 2 + 2)
    phase = periods[:, None] * torch.arange(cells).double() * (2 * math.pi / cells)
    waves = torch.stack([phase.cos(), phase.sin()], 1)
    norm = waves.norm(dim=2, keepdim=True)
    waves = (waves / norm).where((norm > 1e-6) & (periods <= highest)[:, None, None], 0).float()
    rows = waves.flatten(0, 1)
    transposed = pad(rows.T, (0, -len(rows) % LANES)).contiguous()
    return _Band(rows, transposed.numpy(), waves.permute(1, 2, 0).contiguous())


def _amplitudes(gas: Tensor, count: int) -> np.ndarray:
    """(2, count, count, count): both fields in terms of the longest waves."""
    cells = gas.shape[-1]
    waves = _band(cells, (count // 2 - 1) ** 2).waves
    along_z = gas.view(-1, cells) @ waves.T
    along_y = torch.bmm(waves.expand(2 * cells, -1, -1), along_z.view(-1, cells, count))
    along_x = torch.bmm(waves.expand(2, -1, -1), along_y.view(2, cells, -1))
    return along_x.view(2, count, count, count).numpy()


@fused.loop
def _keep_within(kept: np.ndarray, amplitudes: np.ndarray, most_squared: int) -> None:
    """Fill in (cos or sin along x, periods along x, waves along y, field, waves along z)."""
    count = kept.shape[-1]
    for x in range(count):
        for y in range(count):
            left = most_squared - (x // 2) ** 2 - (y // 2) ** 2
            passing = 2 * int(math.sqrt(left)) + 2 if left >= 0 else 0
            for field in range(2):
                for z in range(count):
                    kept[x & 1, x >> 1, y, field, z] = amplitudes[field, x, y, z] * np.float32(
                        z < passing
                    )


@fused.loop
def _count_doubtful(
    doubtful: np.ndarray, gamma: np.ndarray, levels: np.ndarray, least: np.int16
) -> np.ndarray:
    """Count them in each line. Return each x, up to half way, that has any at x or at −x."""
    cells = len(gamma)
    wanted = np.zeros(cells // 2 + 1, np.bool_)
    for x in range(cells):
        for y in range(cells):
            count = np.int32(0)
            for z in range(cells):
                count = np.int32(
                    count + np.int32((levels[x, y, z] > least) & (gamma[x, y, z] == 0))
                )
            doubtful[x, y] = count
            wanted[min(x, cells - x)] |= count > 0
    return np.flatnonzero(wanted)


@fused.formula
def _combine(
    result: np.ndarray, width: int, weights: np.ndarray, start: int, count: int, rows: np.ndarray
) -> None:
    """`result[:width] = weights[start : start + count] @ rows`, for rows that come in fours."""
    for i in range(width):
        result[i] = 0
    for four in range(count // 4):
        k = 4 * four
        at = np.uint32(start + k)
        a, b, c, d = weights[at], weights[at + 1], weights[at + 2], weights[at + 3]
        for i in range(width):
            result[i] += (
                a * rows[k, i] + b * rows[k + 1, i] + c * rows[k + 2, i] + d * rows[k + 3, i]
            )


@fused.formula
def _at_cell(line: np.ndarray, count: int, transposed: np.ndarray, z: int) -> tuple[Any, Any]:
    """Both fields at one cell of a line. The waves are zero beyond `count`."""
    first = second = fused.ZERO
    for k in range(transposed.shape[1]):
        first += line[k] * transposed[z, k]
        second += line[np.uint64(count + k)] * transposed[z, k]
    return first, second


@fused.loop
def _test_planes(
    gamma: np.ndarray,
    levels: np.ndarray,
    doubtful: np.ndarray,
    planes: np.ndarray,
    halves: np.ndarray,
    waves: np.ndarray,
    transposed: np.ndarray,
    table: np.ndarray,
    numbers: np.ndarray,
    lowest: np.float32,
    per_level: np.float32,
) -> None:
    """`halves` holds the even and the odd part in x of each of `planes`, as waves in y and z."""
    (count, cells), least = waves.shape, np.int16(np.floor(numbers[2]))
    width = 2 * count + -2 * count % LANES
    plane, line = np.zeros((count, width), np.float32), np.zeros(width + LANES, np.float32)
    electrons, recombinations, photons = [np.zeros(cells, np.float32) for _ in range(3)]
    for index, near in enumerate(planes):
        for side in range(2 if 0 < 2 * near < cells else 1):
            x, sign = (cells - near, -fused.ONE) if side else (near, fused.ONE)
            for k in range(count):
                for i in range(2 * count):
                    plane[k, i] = halves[0, index, k, i] + sign * halves[1, index, k, i]
            for y in range(cells):
                if not doubtful[x, y]:
                    continue
                _combine(line, width, transposed[y], 0, count, plane)
                if doubtful[x, y] > FEW:
                    _combine(electrons, cells, line, 0, count, waves)
                    _combine(recombinations, cells, line, count, count, waves)
                    for z in range(cells):
                        photons[z] = photons_at(table, levels[x, y, z])
                else:
                    photons[:] = 0
                    for z in range(cells):
                        if (levels[x, y, z] > least) & (gamma[x, y, z] == 0):
                            electrons[z], recombinations[z] = _at_cell(line, count, transposed, z)
                            photons[z] = photons_at(table, levels[x, y, z])
                for z in range(cells):
                    density = _density(levels[x, y, z], lowest, per_level)
                    gas = (electrons[z], recombinations[z])
                    rate = gamma_if_ionised(photons[z], density, *gas, numbers)
                    gamma[x, y, z] += rate * np.float32(gamma[x, y, z] == 0)
