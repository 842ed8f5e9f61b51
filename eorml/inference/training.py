"""Training a conditional estimator, ours or sbi's, on a table of simulations."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from eorml.inference.settings import Training
from eorml.plumbing.errors import InputError, SimulationError
from eorml.training import loop

VALIDATION_ROWS = 1024
GPU_WORK = 10**8  # Weights × rows of a step. Below this, launching a GPU's kernels takes longer.


class _Batch(NamedTuple):
    inputs: Tensor
    conditions: Tensor

    def to(self, device: torch.device) -> "_Batch":
        return _Batch(self.inputs.to(device), self.conditions.to(device))


class _Epochs:
    """Equal batches, which go through the training rows in a new order each epoch."""

    def __init__(self, table: _Batch, seeds: Tensor, held_out: Tensor, batch_size: int) -> None:
        self.table, self.held_out = table, held_out.nonzero()[:, 0]
        self.rows = (~held_out).nonzero()[:, 0]
        self.steps = max(1, round(len(self.rows) / batch_size))
        self.training_seeds = seeds[~held_out].tolist()
        self.validation_seeds = seeds[held_out].tolist()

    def batch(self, step: int) -> _Batch:
        if step % self.steps == 0:
            self.order = self.rows[torch.randperm(len(self.rows))].tensor_split(self.steps)
        return self._take(self.order[step % self.steps])

    def validation(self) -> Iterator[_Batch]:
        batches = max(1, round(len(self.held_out) / VALIDATION_ROWS))
        return map(self._take, self.held_out.tensor_split(batches))

    def _take(self, rows: Tensor) -> _Batch:
        return _Batch(*(column.index_select(0, rows) for column in self.table))


class _Learner(loop.Network):
    # At a fixed learning rate, the weights themselves jitter by much of a posterior's width.
    averaged, random, largest_gradient = True, False, 5.0

    def __init__(self, estimator: Any) -> None:
        super().__init__()
        self.estimator = estimator

    def loss(self, batch: _Batch) -> Tensor:
        return self.estimator.loss(*batch).mean()

    def optimizers(self, learning_rate: float) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(self.parameters(), learning_rate, fused=True)]

    def rate(self, step: int, steps: int) -> float:
        return 1.0


def train(
    network: nn.Module,
    inputs: Tensor,
    conditions: Tensor,
    seeds: Tensor,
    held_out: Tensor,
    settings: Training,
) -> dict[str, Any]:
    """Lower `network.loss(inputs, conditions)` in place, until the held-out loss stops falling.

    The order of the rows follows torch's global generator.
    """
    data = _Epochs(_Batch(inputs, conditions), seeds, held_out, settings.batch_size)
    work = sum(weight.numel() for weight in network.parameters()) * len(data.rows) / data.steps
    small = work < GPU_WORK and not settings.map_shape
    schedule = loop.Schedule(
        steps=settings.max_epochs * data.steps,
        validate_every=data.steps,
        patience=settings.patience,
        learning_rate=settings.learning_rate,
        device="cpu" if small and settings.device == "auto" else settings.device,
    )
    try:
        history = loop.train(_Learner(network), data, schedule, seed=0, progress=False)
        loss = history.validation[-1 - history.since_best][1]
    except SimulationError:
        loss = math.nan
    if not math.isfinite(loss):
        raise InputError("training diverged; lower learning_rate")
    converged = history.since_best >= settings.patience
    return {"epochs": len(history.validation), "validation_loss": loss, "converged": converged}
