"""Training any conditional estimator with sbi's loop."""

import math
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from sbi.inference import NLE
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from eorml.inference.settings import Training
from eorml.plumbing.arrays import choose_device
from eorml.plumbing.errors import InputError


class _Batches:
    """What sbi asks of a `DataLoader`, slicing whole batches where that gathers row by row."""

    def __init__(self, tensors: tuple[Tensor, ...], rows: Tensor, size: int, shuffle: bool) -> None:
        self.tensors, self.rows, self.shuffle = tensors, rows, shuffle
        self.batch_size = len(rows) // max(1, round(len(rows) / size))

    def __len__(self) -> int:
        return len(self.rows) // self.batch_size

    def __iter__(self) -> Iterator[list[Tensor]]:
        rows = self.rows[torch.randperm(len(self.rows))] if self.shuffle else self.rows
        for batch in rows.split(self.batch_size)[: len(self)]:
            yield [tensor[batch] for tensor in self.tensors]


class _Silent:
    """A tracker that records nothing; sbi's default writes ./sbi-logs."""

    log_dir = None

    def __getattr__(self, name: str) -> Any:
        return lambda *values, **named: None


class _Trainer(NLE):
    """sbi's loop for likelihoods, which assumes nothing of its two arrays, with two changes.

    It validates on whole seeds, where sbi's random rows would put one seed's skies on both sides.
    And it validates and keeps a running average of the weights, which a fixed learning rate would
    otherwise leave jittering by a sizeable part of the posterior's width.
    """

    held_out: Tensor
    _raw: Tensor | None = None

    def _train_epoch(self, train_loader: Any, *others: Any, **named: Any) -> float:
        assert self._neural_net is not None
        weights = list(self._neural_net.parameters())
        average = parameters_to_vector(weights).detach()
        if self._raw is not None:
            vector_to_parameters(self._raw, weights)
        # The average looks back over the last quarter of the steps so far.
        steps = count(self.epoch * len(train_loader))

        def update(*_: Any) -> None:
            average.lerp_(parameters_to_vector(weights).detach(), 4 / (next(steps) + 4))

        with self.optimizer.register_step_post_hook(update):
            loss = super()._train_epoch(train_loader, *others, **named)
        self._raw = parameters_to_vector(weights).detach()
        vector_to_parameters(average, weights)
        return loss

    def get_dataloaders(
        self, starting_round: int, training_batch_size: int, *_: Any, **__: Any
    ) -> Any:  # type: ignore[override]
        data = self.get_simulations(starting_round)
        self.train_indices = (~self.held_out).nonzero().flatten()
        self.val_indices = self.held_out.nonzero().flatten()
        return (
            _Batches(data, self.train_indices, training_batch_size, shuffle=True),
            _Batches(data, self.val_indices, 1024, shuffle=False),
        )

    def _report_convergence_at_end(self, *_: Any) -> None:  # type: ignore[override]
        """The caller reports it, in place of sbi's print."""


def train(
    network: nn.Module, inputs: Tensor, conditions: Tensor, held_out: Tensor, settings: Training
) -> dict[str, Any]:
    """Lower `network.loss(inputs, conditions)` in place, until the held-out loss stops falling."""
    trainer = _Trainer(
        density_estimator=lambda *_: network,  # type: ignore[arg-type]
        device=str(choose_device(settings.device)),
        tracker=_Silent(),  # type: ignore[arg-type]
        show_progress_bars=False,
    )
    trainer.held_out = held_out
    try:
        trainer.append_simulations(conditions, inputs, data_device="cpu").train(
            training_batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            stop_after_epochs=settings.patience,
            max_num_epochs=settings.max_epochs,
        )
        loss = trainer.summary["best_validation_loss"][-1]
    except ValueError as error:
        if "NaN/Inf" not in str(error):
            raise
        loss = math.nan
    if not math.isfinite(loss):
        raise InputError("training diverged; lower learning_rate")
    network.eval()
    epochs, converged = (trainer.summary[name][-1] for name in ("epochs_trained", "converged"))
    return {"epochs": epochs, "validation_loss": loss, "converged": converged}
