"""The sources in each shell, as 21cmFAST 4.3 finds them.

Each node's star formation is worked out cell by cell and remembered. A shell's is that of its own
redshift, interpolated between two nodes and averaged over the shell alone.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from eorml import fourier
from eorml.plumbing.arrays import slabs
from eorml.sky.fast import collapse
from eorml.sky.fast.dawn.background import Background
from eorml.sky.fast.dawn.cellwise import At, cellwise, clip, lookup
from eorml.sky.fast.dawn.matter import CACHED_NODES, Box, Moment
from eorml.sky.fast.dawn.radiation import Blend, Surroundings
from eorml.sky.fast.dawn.shells import Shells, radii_mpc, shells_at, top_hats
from eorml.sky.fast.dawn.sources import Yields
from eorml.sky.fast.fused import exp

LEAST_RINGING = 0.01
"""The mean of a shell's negative values, over its mean, below which they are left alone."""
LAST_STEP = collapse.DENSITY_STEPS - 1e-3


@dataclass(frozen=True)
class _Emission:
    """The star formation at one node."""

    redshift: float
    mean: Tensor
    """(rows,)"""
    spectrum: Tensor
    """(rows, 2, modes): the transform of each cell's rate over that mean."""


class Annuli(Surroundings):
    def __init__(self, box: Box, sources: Tensor, t_star: Tensor) -> None:
        self.box, self.t_star = box, t_star
        self.stars = Yields.of_stars(box.settings, sources, _cell(box))
        self.past: tuple[_Emission, ...] = ()
        """From the latest node back to the first beyond the farthest shell."""

    def visit(self, node: Moment) -> None:
        z, density, haloes = (
            node.redshift,
            node.density.flatten(1),
            _haloes(self.box, node.redshift),
        )
        table = self.stars.regional(haloes, z)[0].log_()
        stars = density.new_empty(len(table), density.shape[1])
        per_density = collapse.DENSITY_STEPS / float(haloes.span[0])
        _stars(stars, density, table, float(haloes.lowest[0]), per_density)
        # 21cmFAST fixes the mean of the stellar share, not that of the star formation.
        relative = stars.div_(stars.mean(1, keepdim=True)).mul_(1 + density)
        boxes = relative.unflatten(1, node.density.shape[1:])
        spectrum = torch.fft.rfftn(boxes, dim=fourier.SPACE, norm="forward").flatten(1)
        share = self.stars.mean(torch.full_like(self.t_star[:1], z))[:, 0]
        mean = share * Background.of(self.box.settings).hubble(z) / self.t_star
        farthest = shells_at(self.box, z).centres[-1]
        needed = 1 + sum(emission.redshift < farthest for emission in self.past)
        self.past = (
            _Emission(z, mean, torch.stack([spectrum.real, spectrum.imag], 1)),
            *self.past[:needed],
        )

    def star_formation(self, shells: Shells) -> Tensor:
        return self._from_each_node().sum(1)

    def summed(self, node: Moment, shells: Shells, blend: Blend) -> Tensor:
        rates, (shares, _) = self._from_each_node(), self._shares()
        parts = (rates / rates.sum(1, keepdim=True).clamp_(min=1e-300)).float()
        weights, windows = blend.weights, _windows(self.box)
        total = weights.new_zeros(*weights.shape[:2], 2, windows.shape[1])
        for index, emission in enumerate(self.past):
            if len(used := np.flatnonzero(shares[index])):
                some = slice(used[0], used[-1] + 1)
                kernel = (weights[..., some] * parts[:, index, None, some]) @ windows[some]
                total.addcmul_(kernel[:, :, None], emission.spectrum[:, None])
        sums = self._inverse(total)
        for rows in slabs(len(sums), sums.shape[-1], sums.device):
            self._unring(sums[rows], rows, blend, parts[rows], shares)
        return sums

    def _unring(
        self, sums: Tensor, rows: slice, blend: Blend, parts: Tensor, shares: np.ndarray
    ) -> None:
        """Put back what 21cmFAST adds by raising each shell's negative values to zero.

        A thin shell rings round a bright cell. Shells thicken outwards, so they are taken one by
        one only until the ringing is too weak to matter.
        """
        ringing = blend.strength[rows].clone()
        for shell, window in enumerate(_windows(self.box)[1:], 1):
            nodes = np.flatnonzero(shares[:, shell])
            if not len(nodes) or ringing.max() < LEAST_RINGING:
                return
            mixed = sum(parts[:, n, shell, None, None] * self.past[n].spectrum[rows] for n in nodes)
            negative = self._inverse(mixed * window).clamp_(max=0)
            weights = blend.weights[rows, :, shell] * (ringing >= LEAST_RINGING)[:, None]
            sums.addcmul_(weights[..., None], negative[:, None], value=-1)
            latest = negative.mean(1) * -blend.strength[rows]
            # One quiet shell among ringing ones must not end the search.
            ringing = latest.clamp_(ringing / 10, ringing)

    def _shares(self) -> tuple[np.ndarray, Tensor]:
        return _shares(self.box, tuple(emission.redshift for emission in self.past))

    def _from_each_node(self) -> Tensor:
        """(rows, nodes, shells): what each node gives to each shell's mean star formation."""
        means = torch.stack([emission.mean for emission in self.past], 1)
        return means[..., None] * self._shares()[1]

    def _inverse(self, spectrum: Tensor) -> Tensor:
        cells = self.box.cells
        modes = torch.complex(*spectrum.unbind(-2)).unflatten(-1, (cells, cells, -1))
        return torch.fft.irfftn(modes, (cells,) * 3, fourier.SPACE, "forward").flatten(-3)


@cellwise
def _stars(
    at: At, stars: Tensor, density: Tensor, log_table: Tensor, lowest: float, per_density: float
) -> None:
    position = clip((density[at] - lowest) * per_density, 0.0, LAST_STEP)
    stars[at] = exp(lookup(log_table, 0.0, position))


@lru_cache(maxsize=4)
def _cell(box: Box) -> collapse.Scales:
    return collapse.scales_at(box.settings.tables, radii_mpc(box)[:1])


@lru_cache(maxsize=CACHED_NODES)
def _haloes(box: Box, redshift: float) -> collapse.Haloes:
    tables = box.settings.tables
    return collapse.haloes_in(tables, _cell(box), tables.growth(redshift), box.device)


@lru_cache(maxsize=1)
def _windows(box: Box) -> Tensor:
    """(shells, modes): the transform of each shell. The first is the cell itself."""
    radii = radii_mpc(box)
    spheres, squared_modes = top_hats(box, radii)
    volumes = radii[:, None] ** 3
    shells = np.diff(spheres * volumes, axis=0) / np.diff(volumes, axis=0)
    return box.tensor(np.insert(shells, 0, 1, axis=0)).float()[:, squared_modes.flatten()]


@lru_cache(maxsize=CACHED_NODES)
def _shares(box: Box, nodes: tuple[float, ...]) -> tuple[np.ndarray, Tensor]:
    """(nodes, shells): interpolates the nodes to the first one's shells. None shines too early."""
    centres = shells_at(box, nodes[0]).centres
    shares = np.stack([np.interp(centres, nodes, one) for one in np.eye(len(nodes))])
    shares *= centres < box.settings.inputs["Z_HEAT_MAX"]
    return shares, box.tensor(shares)
