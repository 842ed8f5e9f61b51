"""An endless supply of fresh skies from the torch engine, observed afresh for every batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.cosmology import planck, slice_redshifts
from eorml.cube import Cube
from eorml.geometry import Geometry
from eorml.instrument.telescope import Telescope
from eorml.instrument.wedge import Wedge
from eorml.plumbing import seeds
from eorml.plumbing.record import Count, Counts, Range, Record
from eorml.reconstruction.domain import Domain
from eorml.reconstruction.examples import Examples, Observations
from eorml.sky.simulator import Simulator

Transform = Callable[[Tensor, Tensor, np.random.Generator], tuple[Tensor, Tensor]]
"""From a clean sky's brightness and its ionised voxels to those that training should see."""

CELL_SIZES = 6  # Each costs the engine new tables, so there are only a few.
CONE_SHARE = 0.2
WINDOW = 96  # Batches draw from this many of the latest seeds.
VALIDATION_SEEDS = 8


class Skies(Record):
    """The skies that a network learns from."""

    cells: Counts = (64,)
    """Along each side of a training box. With a telescope, give several sizes."""
    per_seed: Count = 4
    """Redshifts and sources on each set of initial conditions."""
    examples_per_seed: Count = 128
    """A new seed joins after this many examples."""
    log10_f_star10: Range = (-1.6, -1.0)
    alpha_star: Range = (0.3, 0.7)
    alpha_esc: Range = (-0.8, 0.0)
    log10_m_turn: Range = (8.0, 9.5)
    neutral_share: Range = (0.1, 0.9)
    """Of voxels that are not wholly ionised. The photon output is set to give a draw from it."""


@dataclass(frozen=True)
class _Sky:
    brightness_mk: Tensor
    cell_mpc: float
    redshift: float
    dvdr: bool


class Stream:
    """Examples for the training loop. Each depends only on `seed` and its number."""

    def __init__(
        self,
        domain: Domain,
        skies: Skies,
        *,
        seed: int,
        steps: int,
        batch_size: int,
        transform: Transform | None = None,
    ) -> None:
        self.domain, self.skies, self.transform = domain, skies, transform
        self.seed, self.batch_size = seed, batch_size
        count = self._newest(steps * batch_size) + 1
        self.training_seeds = [seeds.derive(seed, i, "network sky") for i in range(count)]
        self.validation_seeds = [
            seeds.derive(seed, i, "network validation") for i in range(VALIDATION_SEEDS)
        ]
        self._made: dict[int, list[_Sky]] = {}
        self._validation: list[Examples] = []
        self._telescope = domain.telescope and Telescope(**domain.telescope, hours=domain.hours[0])

    def batch(self, step: int) -> Examples:
        rng = seeds.generator(seeds.derive(self.seed, step, "training step"), "examples")
        newest = self._newest(step * self.batch_size)
        oldest = max(0, newest - WINDOW)
        self._made = {index: made for index, made in self._made.items() if index >= oldest}
        sizes, picked = len(self.skies.cells), []
        alike = [i for i in range(oldest, newest + 1) if i % sizes == step % sizes]
        for index in (alike[at] for at in rng.integers(len(alike), size=self.batch_size)):
            if index not in self._made:
                self._made[index] = self._simulate(self.training_seeds[index], index)
            picked.append(self._made[index][rng.integers(self.skies.per_seed)])
        return self._examples(picked, rng)

    def validation(self) -> Iterator[Examples]:
        if not self._validation:
            rng = seeds.generator(self.seed, "validation")
            stride = 4 + (len(self.skies.cells) % 2 == 0)  # It visits every cell and box size.
            made = (
                self._simulate(seed, stride * i) for i, seed in enumerate(self.validation_seeds)
            )
            self._validation = [self._examples(skies, rng) for skies in made]
        return iter(self._validation)

    def _newest(self, examples: int) -> int:
        return max(3, len(self.skies.cells) - 1) + examples // self.skies.examples_per_seed

    def _simulate(self, seed: int, index: int) -> list[_Sky]:
        rng, skies = seeds.generator(seed, "sources"), self.skies
        cell_mpc = float(
            np.linspace(*self.domain.cell_mpc, CELL_SIZES)[-1 - index // 4 % CELL_SIZES]
        )
        cells = skies.cells[index % len(skies.cells)]
        box_mpc, dvdr = cells * cell_mpc, bool(rng.random() < 0.3)
        fixed: dict[str, Any] = {"R_BUBBLE_MAX": min(15.0, box_mpc / 3)}
        simulator = Simulator(engine="torch", cells=cells, box_mpc=box_mpc, dvdr=dvdr, fixed=fixed)
        made = []
        for _ in range(skies.per_seed):
            names = ("log10_f_star10", "alpha_star", "alpha_esc", "log10_m_turn")
            theta = {name: rng.uniform(*getattr(skies, name)) for name in names}
            theta["redshift"], share = (
                rng.uniform(*self.domain.redshift),
                rng.uniform(*skies.neutral_share),
            )
            # Most of a wide prior is wholly neutral or wholly ionised, and would teach nothing.
            photons, stride = 3.9, 0.8
            for _ in range(7):
                brightness = simulator(theta | {"POP2_ION": 10**photons}, seed=seed).brightness_mk
                photons += (
                    stride if brightness.count_nonzero() > share * brightness.numel() else -stride
                )
                stride /= 2
            made.append(_Sky(brightness.cpu(), cell_mpc, theta["redshift"], dvdr))
        return made

    def _examples(self, skies: list[_Sky], rng: np.random.Generator) -> Examples:
        cubes, clean, labels = [], [], []
        for sky in skies:
            brightness = symmetry(sky.brightness_mk, rng, isotropic=not sky.dvdr)
            ionised = brightness == 0
            if self.transform:
                brightness, ionised = self.transform(brightness, ionised, rng)
            cubes.append(self._observe(brightness, sky, rng))
            clean.append(brightness)
            labels.append(ionised)
        return Examples(Observations.of(cubes), torch.stack(clean), torch.stack(labels).float())

    def _observe(self, brightness: Tensor, sky: _Sky, rng: np.random.Generator) -> Cube:
        cells = len(brightness)
        box = Geometry((cells,) * 3, sky.cell_mpc, (sky.redshift,) * cells, planck())  # type: ignore[arg-type]
        cube = Cube.on(box, brightness)
        if self._telescope:
            # Noise scales as 1 / √hours, but a few values let the uv maps be reused.
            hours = float(rng.choice(np.linspace(*self.domain.hours, 3)))
            cube = self._telescope.replace(hours=hours)(cube, seed=int(rng.integers(seeds.LIMIT)))
        wedge = Wedge(angle_deg=rng.uniform(*self.domain.angle_deg))
        if not self.domain.light_cones or rng.random() > CONE_SHARE:
            return wedge(cube)
        # The middle of three copies, end to end, has the rolling filter's soft edge.
        redshifts = slice_redshifts(sky.redshift, 3 * cells, sky.cell_mpc)
        redshifts += sky.redshift - redshifts[3 * cells // 2]
        cone = replace(
            cube.geometry, shape=(cells, cells, 3 * cells), redshifts=tuple(redshifts.tolist())
        )
        return wedge(Cube.on(cone, cube.brightness_mk.repeat(1, 1, 3))).section(
            slice(cells, 2 * cells)
        )


def symmetry(box: Tensor, rng: np.random.Generator, *, isotropic: bool) -> Tensor:
    """A clean, periodic box shifted, mirrored and turned at random: an equally likely sky.

    Velocity gradients single out the line of sight, so only an `isotropic` box may turn into it.
    This comes before observing, as neither the wedge nor uv coverage shares these symmetries.
    """
    axes = rng.permutation(3).tolist() if isotropic else [*rng.permutation(2).tolist(), 2]
    mirrored = box.permute(axes).flip(np.flatnonzero(rng.integers(2, size=3)).tolist())
    return mirrored.roll(rng.integers(len(box), size=3).tolist(), (0, 1, 2)).contiguous()
