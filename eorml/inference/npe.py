"""Neural posterior estimation, with sbi's estimators and training loop."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from sbi.inference import NPE
from sbi.neural_nets import MDNConfig, ZukoNSFConfig
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from eorml.errors import InputError
from eorml.inference.settings import Training


def build(settings: Training, theta: Tensor, x: Tensor) -> nn.Module:
    """An untrained q(θ | x), shaped after these examples."""
    width = settings.hidden_features
    embedding = nn.Sequential(
        nn.Linear(x.shape[1], width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
    )
    shared = {"z_score_input": "none", "z_score_condition": "none", "embedding_net": embedding}
    if settings.estimator == "mixture":
        config = MDNConfig(hidden_features=width, num_components=settings.components, **shared)
    else:
        config = ZukoNSFConfig(hidden_features=width, **shared)
    return config.build(batch_input=theta, batch_condition=x)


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


class _Trainer(NPE):
    """sbi's loop, with two changes.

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
            _Batches(data, self.val_indices, 4096, shuffle=False),
        )

    def _report_convergence_at_end(self, *_: Any) -> None:  # type: ignore[override]
        """The caller reports it, in place of sbi's print."""


def train(
    settings: Training, theta: Tensor, x: Tensor, held_out: Tensor, device: torch.device
) -> tuple[nn.Module, dict[str, Any]]:
    """Train on unbounded θ and scaled x until the held-out loss stops falling."""
    trainer = _Trainer(
        density_estimator=partial(build, settings),
        device=str(device),
        tracker=_Silent(),  # type: ignore[arg-type]
        show_progress_bars=False,
    )
    trainer.held_out = held_out
    network = trainer.append_simulations(theta, x, data_device="cpu").train(
        training_batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        stop_after_epochs=settings.patience,
        max_num_epochs=settings.max_epochs,
    )
    names = {
        "epochs": "epochs_trained",
        "validation_loss": "best_validation_loss",
        "converged": "converged",
    }
    history = {ours: trainer.summary[theirs][-1] for ours, theirs in names.items()}
    if not math.isfinite(history["validation_loss"]):
        raise InputError("training diverged; lower learning_rate")
    return network.eval(), history
