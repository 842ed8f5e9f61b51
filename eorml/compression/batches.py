"""What the training loop needs in order to fit a compressor to tables of simulations."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from eorml.plumbing import seeds
from eorml.plumbing.arrays import choose_device
from eorml.plumbing.identity import describe
from eorml.training import loop
from eorml.training.split import hold_out

VALIDATION_SHARE = 0.2
VALIDATION_BATCHES = 8
NUMBERS_HELD = 2**27  # Half a gigabyte.


class Training(TypedDict, total=False):
    """The fields of `Schedule`, as keywords."""

    steps: int
    seconds: float | None
    batch_size: int | None
    learning_rate: float | None
    validate_every: int
    patience: int
    device: str


class Batch(NamedTuple):
    x: Tensor
    known: Tensor
    """What else the loss needs of each row."""
    pairs: int = 0
    """For an IMNN, how many pairs at θ ± step come before the skies at θ."""

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.x.to(device), self.known.to(device), self.pairs)


def on_device(
    read: Callable[[np.ndarray], Tensor], count: int, device_name: str
) -> Callable[[np.ndarray], Tensor]:
    """A reader of rows that keeps them all on the device, unless there are too many to hold."""
    device, numbers = choose_device(device_name), read(np.arange(1)).numel()
    if count * numbers > NUMBERS_HELD:
        return lambda rows: read(rows).to(device)
    parts = np.array_split(np.arange(count), min(count, count * numbers // 2**22 + 1))
    table = torch.cat([read(rows).to(device) for rows in parts])
    return lambda rows: table[torch.from_numpy(rows)]


def split(sky_seeds: np.ndarray, seed: int) -> list[np.ndarray]:
    """The rows to train on, and those to validate on."""
    held = hold_out(sky_seeds, VALIDATION_SHARE, seed=seed).numpy()
    return [np.flatnonzero(~held), np.flatnonzero(held)]


class Learner(loop.Network):
    learning_rate = 3e-3

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def optimizers(self, learning_rate: float) -> list[Optimizer]:
        return [torch.optim.AdamW(self.parameters(), learning_rate, (0.9, 0.99), foreach=True)]

    def rate(self, step: int, steps: int) -> float:
        return min((step + 1) / 20, (1 + math.cos(math.pi * step / steps)) / 2)


@dataclass
class Sampler:
    """Random batches from one side of a split."""

    read: Callable[[np.random.Generator, bool], Batch]
    """Given a generator, and whether the batch is for validation."""
    seed: int
    training_seeds: list[int]
    validation_seeds: list[int]

    def batch(self, step: int) -> Batch:
        return self.read(
            seeds.generator(seeds.derive(self.seed, step, "training step"), "rows"), False
        )

    def validation(self) -> Iterator[Batch]:
        rng = seeds.generator(self.seed, "validation")
        return (self.read(rng, True) for _ in range(VALIDATION_BATCHES))

    def describe(self) -> Any:
        return describe([np.array(self.training_seeds), *self.batch(0)])


def some(rng: np.random.Generator, rows: np.ndarray, count: int) -> np.ndarray:
    """Distinct rows, in the order in which a file holds them."""
    return np.sort(rng.choice(rows, min(count, len(rows)), replace=False))
