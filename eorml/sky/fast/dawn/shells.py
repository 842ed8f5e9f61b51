"""The shells round a cell from which its light comes, and the Lyman-α that each one gives."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.interpolate import CubicSpline
from torch import Tensor

from eorml import fourier
from eorml.cosmology import hubble_per_mpc
from eorml.sky.fast.dawn.background import LIGHT_SPEED, LYMAN_ALPHA_HZ, MPC, Background
from eorml.sky.fast.dawn.matter import CACHED_NODES, Box
from eorml.sky.fast.initial import SPHERE_OF_A_CELL
from eorml.sky.fast.settings import Settings

# The chance that a photon absorbed in Lyman-n, from n = 2, ends as Lyman-α (Pritchard &
# Furlanetto 2006).
RECYCLED = np.concatenate(
    [
        [1, 0, 0.2609, 0.3078, 0.3259, 0.3353, 0.3410, 0.3448, 0.3476, 0.3496, 0.3512],
        [0.3524, 0.3535, 0.3543, 0.3550, 0.3556, 0.3561, 0.3565, 0.3569, 0.3572, 0.3575],
    ]
)


def radii_mpc(box: Box) -> np.ndarray:
    """The outer radius of each shell."""
    smallest, count = SPHERE_OF_A_CELL * box.cell_mpc, int(box.settings.inputs["N_STEP_TS"])
    return smallest * (box.settings.inputs["R_MAX_TS"] / smallest) ** (np.arange(count) / count)


def top_hats(box: Box, radii: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Each sphere's transform by squared mode number, and that number for each mode of `rfftn`."""
    mode = fourier.mode_numbers(box.cells)
    squared = mode[:, None, None] ** 2 + mode[:, None] ** 2 + mode[: box.cells // 2 + 1] ** 2
    kr = radii[:, None] * np.sqrt(np.arange(1, int(squared.max()) + 1)) * 2 * math.pi / box.side_mpc
    return np.insert(3 * (np.sin(kr) - kr * np.cos(kr)) / kr**3, 0, 1, axis=1), squared


@dataclass(frozen=True, eq=False)
class Shells:
    """The shells that are seen from one redshift."""

    box: Box
    redshift: float
    centres: np.ndarray
    """The redshift of each shell..."""
    redshifts: Tensor
    """... and the same on the device."""
    path: Tensor
    """The redshifts of the inner edge and then the centre of each shell."""
    seconds: Tensor
    """How long light takes to cross each shell."""
    lyman_alpha: Tensor
    """(2, shells): the flux J_α of continuum and of injected photons, in 1 / (cm² s Hz sr), if the
    shell turned all its gas into stars each second, with one ionising photon for each baryon."""


@lru_cache(maxsize=CACHED_NODES)
def shells_at(box: Box, z: float) -> Shells:
    background, edges = Background.of(box.settings), _edges(box, z)
    centres = (edges[1:] + edges[:-1]) / 2
    path = np.column_stack([edges[:-1], centres]).ravel()
    seconds = np.diff(edges) * background.seconds_per_redshift(centres)
    flux = LIGHT_SPEED / (4 * math.pi) * background.atoms * (1 + z) ** 2 * (1 + centres) * seconds
    lyman_alpha = flux * _recycled((1 + centres) / (1 + z), box.settings.tables.atomic.stellar)
    return Shells(box, z, centres, *map(box.tensor, (centres, path, seconds, lyman_alpha)))


def _edges(box: Box, redshift: float) -> np.ndarray:
    """The redshifts of the cell and of each shell's outer edge."""
    radii = radii_mpc(box)
    if box.settings.physics_version != "4.1":
        distance, inverse = _distances(box.settings)
        outer = distance(redshift) + radii
        # Interpolated as coarsely as 21cmFAST does, so that the same Lyman lines reach each shell.
        grid = np.geomspace(inverse(outer[0]), inverse(outer[-1]), 100)
        return np.insert(np.interp(outer, distance(grid), grid), 0, redshift)
    background, edges = Background.of(box.settings), [redshift]
    for width in np.diff(radii, prepend=0):
        z = edges[-1]
        edges.append(z + width * MPC / (LIGHT_SPEED * (1 + z) * background.seconds_per_redshift(z)))
    return np.array(edges)


@lru_cache(maxsize=4)
def _distances(settings: Settings) -> tuple[CubicSpline, CubicSpline]:
    """The comoving distance by redshift, and its inverse."""
    grid = np.geomspace(1, 1000, 1000) - 1
    distance = CubicSpline(grid, 1 / hubble_per_mpc(settings.cosmology, grid)).antiderivative()
    return distance, CubicSpline(distance(grid), grid)


def _recycled(stretch: np.ndarray, stellar: np.ndarray) -> np.ndarray:
    """(2, shells): photons per Hz that redshift into Lyman-α, and into the lines above it."""
    lines = (4 / 3 * (1 - 1 / np.arange(2, 24) ** 2))[:, None]
    line, above = lines[:-1], lines[1:]
    share, slope = stellar[:-1].T[..., None]
    scale = share * (slope + 1) / (above ** (slope + 1) - line ** (slope + 1)) / LYMAN_ALPHA_HZ
    emitted = line * stretch
    photons = RECYCLED[:, None] * np.where(emitted < above, scale * emitted**slope, 0)
    both = np.stack([photons[0], photons[1:].sum(0)])
    # The first shell beyond the horizon of Lyman-β gets a part of the weight of the one before.
    horizon = (above / line)[0, 0]
    beyond = np.searchsorted(stretch, horizon)
    if 1 < beyond < len(stretch):
        part = (horizon - stretch[beyond - 1]) / (stretch[beyond] - stretch[beyond - 1])
        both[:, beyond] = part * both[:, beyond - 1]
    return both
