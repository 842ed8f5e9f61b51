"""An endless supply of fresh skies, observed afresh for every batch."""

import math
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eorml.plumbing import seeds
from eorml.plumbing.identity import describe
from eorml.reconstruction.domain import Domain
from eorml.reconstruction.examples import CleanSkies, Examples, observe
from eorml.reconstruction.skies import Plan, Skies, plan, simulate

Transform = Callable[[Tensor, Tensor, np.random.Generator], tuple[Tensor, Tensor]]
"""From a clean sky's brightness and its ionised voxels to those that training should see."""
Group = tuple[Plan, CleanSkies]

GROUPS_IN_A_BATCH = 12
VALIDATION_GROUPS = 8


class Stream:
    """Examples for the training loop. Each depends only on `seed` and its number.

    Args:
        batch_size: of the largest boxes. A batch of smaller ones holds as many voxels.
        waits: False trains on the skies that are ready, which then depends on the machine.
    """

    def __init__(
        self,
        domain: Domain,
        skies: Skies,
        *,
        seed: int,
        batch_size: int,
        device: torch.device,
        transform: Transform | None = None,
        waits: bool = True,
    ) -> None:
        self.domain, self.skies, self.transform = domain, skies, transform
        self.seed, self.batch_size, self.device, self.waits = seed, batch_size, device, waits
        self._held_out = [
            plan(domain, skies, seed, index, "network validation")
            for index in range(VALIDATION_GROUPS)
        ]
        self.validation_seeds = [seed for one in self._held_out for seed in one.seeds]
        self._validation: list[Examples] = []
        self._pool: dict[int, Group] = {}
        self._alike: dict[tuple[int, bool], list[Group]] = {}
        # Later groups have the same purpose as the first, so theirs differ from validation's too.
        self.training_seeds = self._plan(0).seeds
        self._ordered = 0
        self._coming: dict[int, Future[list[np.ndarray]]] = {}
        self._executor: Executor | None = None
        self._ahead = 0

    def describe(self) -> dict[str, Any]:
        return describe({"domain": self.domain, "skies": self.skies, "transform": self.transform})

    def seeds_so_far(self) -> list[int]:
        """Those of every training group, including any from before a resumption."""
        return [seed for index in range(self._ordered) for seed in self._plan(index).seeds]

    @contextmanager
    def workers(self, count: int) -> Iterator[None]:
        """Simulate in so many other processes, on their CPUs, while this one trains."""
        if not count:
            yield
            return
        context = multiprocessing.get_context("spawn")
        self._executor = ProcessPoolExecutor(count, context, torch.set_num_threads, (1,))
        self._ahead = 3 * count
        self._coming = {-1 - i: self._order(one) for i, one in enumerate(self._held_out)}
        try:
            yield
        finally:
            self._executor.shutdown(wait=False, cancel_futures=True)

    def batch(self, step: int) -> Examples:
        self._restock(step)
        seed = seeds.derive(self.seed, step, "training step")
        rng = seeds.generator(seed, "examples")
        # Each group is as likely to set the batch's shape.
        one, _ = list(self._pool.values())[rng.integers(len(self._pool))]
        return self._examples(self._alike[one.cells, one.light_cones], seed)

    def validation(self) -> Iterator[Examples]:
        if not self._validation:
            groups = (self._made(-1 - i, one) for i, one in enumerate(self._held_out))
            self._validation = [self._examples([group], group[0].seeds[0]) for group in groups]
        return iter(self._validation)

    def _plan(self, index: int) -> Plan:
        return plan(self.domain, self.skies, self.seed, index, "network sky")

    def _order(self, one: Plan) -> Future[list[np.ndarray]]:
        assert self._executor is not None
        return self._executor.submit(_as_arrays, one, self.domain, self.skies)

    def _made(self, index: int, one: Plan) -> Group:
        if index in self._coming:
            fields = [torch.from_numpy(array) for array in self._coming.pop(index).result()]
        else:
            fields = list(simulate(one, self.domain, self.skies, self.device.type))
        return one, CleanSkies(*(field.to(self.device) for field in fields))

    def _restock(self, step: int) -> None:
        """Bring in the groups that are due by this step, and drop the oldest."""
        at_first = max(4, len(self.skies.cells))
        due = at_first + step * self.batch_size // self.skies.examples_per_seed
        if not self._pool:
            self._ordered = max(0, due - self.skies.pool)
        if self._executor is None:
            arrived, self._ordered = list(range(self._ordered, due)), due
        else:
            while self._ordered < due or len(self._coming) < self._ahead:
                if not self.waits and len(self._coming) >= self._ahead + VALIDATION_GROUPS:
                    break
                self._coming[self._ordered] = self._order(self._plan(self._ordered))
                self._ordered += 1
            arrived = [index for index in self._coming if 0 <= index < due]
            if not self.waits:
                if not self._pool:
                    wait([self._coming[index] for index in arrived], return_when=FIRST_COMPLETED)
                arrived = [index for index in arrived if self._coming[index].done()]
        if arrived:
            self._pool |= {index: self._made(index, self._plan(index)) for index in arrived}
            self._pool = dict(sorted(self._pool.items())[-self.skies.pool :])
            self._alike = defaultdict(list)
            for group in self._pool.values():
                self._alike[group[0].cells, group[0].light_cones].append(group)

    def _examples(self, groups: list[Group], seed: int) -> Examples:
        rng, (first, example) = seeds.generator(seed, "symmetries"), groups[0]
        voxels = self.batch_size * max(self.skies.cells) ** 3
        count = max(1, voxels // math.prod(example.brightness_mk.shape[1:]))
        weights = np.array([2.0 if one.heated else 1.0 for one, _ in groups])
        chosen = rng.choice(len(groups), min(count, GROUPS_IN_A_BATCH), p=weights / weights.sum())
        with seeds.seeded(seed):
            parts = [
                self._some(groups[index], len(rows), rng)
                for index, rows in zip(
                    chosen, np.array_split(range(count), len(chosen)), strict=True
                )
            ]
            skies = CleanSkies(*(torch.cat(field) for field in zip(*parts, strict=True)))
            return observe(skies, self.domain, light_cones=first.light_cones)

    def _some(self, group: Group, count: int, rng: np.random.Generator) -> CleanSkies:
        one, skies = group
        rows = torch.randint(len(skies.ionised), (count,), device=self.device)
        skies = CleanSkies(*(field[rows] for field in skies))
        fields = symmetry([skies.brightness_mk, skies.ionised], one, rng)
        if self.transform:
            pairs = zip(fields[0].float().cpu(), fields[1].cpu(), strict=True)
            changed = [self.transform(brightness, ionised, rng) for brightness, ionised in pairs]
            fields = [torch.stack(field).to(self.device) for field in zip(*changed, strict=True)]
        return skies._replace(brightness_mk=fields[0], ionised=fields[1])


def _as_arrays(one: Plan, domain: Domain, skies: Skies) -> list[np.ndarray]:
    """Tensors would pass between processes through shared memory, which is often small."""
    return [field.numpy() for field in simulate(one, domain, skies, "cpu")]


def symmetry(fields: list[Tensor], one: Plan, rng: np.random.Generator) -> list[Tensor]:
    """Batches of clean skies shifted, mirrored and turned alike, at random: equally likely skies.

    A light cone keeps its line of sight, and a box with velocity effects keeps its axis. This comes
    before observing, as neither the wedge nor uv coverage shares these symmetries.
    """
    periodic = [1, 2] if one.light_cones else [1, 2, 3]
    isotropic = not (one.light_cones or one.velocities)
    axes = rng.permutation([1, 2, 3]).tolist() if isotropic else [*rng.permutation([1, 2]), 3]
    mirrored = [axis for axis in periodic if rng.integers(2)]
    shifts = rng.integers(one.cells, size=len(periodic)).tolist()
    return [field.permute(0, *axes).flip(mirrored).roll(shifts, periodic) for field in fields]
