"""The training loop for all of our own networks.

A batch and its random numbers depend only on the step's number, so a run that resumes from a
checkpoint ends with exactly the weights of one that never stopped.
"""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from eorml.plumbing import files, seeds
from eorml.plumbing.arrays import choose_device
from eorml.plumbing.errors import InputError, SimulationError
from eorml.plumbing.identity import describe, differences
from eorml.plumbing.progress import progress_bar
from eorml.plumbing.record import Count, Device, Positive, Record


class Schedule(Record):
    steps: Count
    """Batches to train on. The learning rate follows the share of them that is done."""
    batch_size: Count | None = None
    """By default the network's own."""
    learning_rate: Positive | None = None
    """By default the network's own."""
    validate_every: Count = 500
    """Steps between validations, each of which is followed by a checkpoint."""
    patience: Count = 20
    """Validations without a better loss before training stops early."""
    device: Device = "auto"


class Data(Protocol):
    training_seeds: list[int]
    validation_seeds: list[int]

    def batch(self, step: int) -> Any:
        """The same for the same step, with a `.to(device)`."""

    def validation(self) -> Iterable[Any]: ...


class Network(nn.Module):
    """A network that knows how it is best trained."""

    batch_size: int
    learning_rate: float

    def loss(self, batch: Any) -> Tensor:
        raise NotImplementedError

    def optimizers(self, learning_rate: float) -> list[Optimizer]:
        raise NotImplementedError

    def rate(self, step: int, steps: int) -> float:
        """The learning rate at a step, as a share of its highest."""
        raise NotImplementedError


@dataclass
class History:
    step: int = 0
    seconds: float = 0.0
    """Spent on training steps, their data included, over all resumptions."""
    validation: list[tuple[int, float]] = field(default_factory=list)
    """(step, loss)"""

    @property
    def since_best(self) -> int:
        losses = [loss for _, loss in self.validation]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0


def mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    """bfloat16 where the hardware computes in it; elsewhere it would be slower than float32."""
    if device.type == "cuda":
        gains = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        gains = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=gains)


def train(
    network: Network,
    data: Data,
    schedule: Schedule,
    *,
    seed: int,
    checkpoint: str | Path | None = None,
    progress: bool = True,
) -> History:
    """Train in place, and leave `network` with the weights that validated best."""
    if shared := set(data.training_seeds) & set(data.validation_seeds):
        raise InputError(
            f"{len(shared)} seeds of initial conditions are in both training and validation, "
            "which would flatter the score; split by seed"
        )
    device = choose_device(schedule.device)
    highest = schedule.learning_rate or network.learning_rate
    state = _State(network.to(device), network.optimizers(highest), History())
    settings = describe(
        {"schedule": schedule.model_dump(exclude={"device"}), "data": data, "seed": seed}
    )
    settings["network"] = {name: list(p.shape) for name, p in network.named_parameters()}
    if checkpoint and Path(checkpoint).exists():
        state.load(checkpoint, settings)
    history = state.history
    with progress_bar(
        "Training" if progress else None, schedule.steps, history.step, "step"
    ) as bar:
        while history.step < schedule.steps and history.since_best < schedule.patience:
            began = time.perf_counter()
            rate = highest * network.rate(history.step, schedule.steps)
            with seeds.seeded(seeds.derive(seed, history.step, "training step")):
                state.step(data.batch(history.step).to(device), rate)
            history.step += 1
            history.seconds += time.perf_counter() - began
            bar.update()
            if history.step % schedule.validate_every == 0 or history.step == schedule.steps:
                state.validate(batch.to(device) for batch in data.validation())
                bar.set_postfix(validation=f"{history.validation[-1][1]:.4f}", refresh=False)
                if checkpoint:
                    state.save(checkpoint, settings)
    network.load_state_dict(state.best)
    network.eval()
    return history


@dataclass
class _State:
    network: Network
    optimizers: list[Optimizer]
    history: History
    best: dict[str, Tensor] = field(default_factory=dict)

    def step(self, batch: Any, rate: float) -> None:
        self.network.train().zero_grad()
        loss = self.network.loss(batch)
        if not math.isfinite(loss.item()):
            raise SimulationError(
                f"the loss is {loss.item()} at step {self.history.step}; lower learning_rate"
            )
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, foreach=True)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()

    @torch.no_grad()
    def validate(self, batches: Iterator[Any]) -> None:
        losses = [self.network.eval().loss(batch).item() for batch in batches]
        self.history.validation.append((self.history.step, sum(losses) / len(losses)))
        if not self.history.since_best:
            self.best = {name: value.clone() for name, value in self.network.state_dict().items()}

    def save(self, path: str | Path, settings: Any) -> None:
        groups = {"weights": self.network.state_dict(), "best": self.best}
        for number, optimizer in enumerate(self.optimizers):
            for index, moments in optimizer.state_dict()["state"].items():
                groups[f"optimizer{number}:{index}"] = moments
        files.save_tensors(
            path, "checkpoint", {"settings": settings, "history": asdict(self.history)}, groups
        )

    def load(self, path: str | Path, settings: Any) -> None:
        description, groups = files.load_tensors(path, "checkpoint")
        if changed := list(differences(description["settings"], settings))[:8]:
            raise InputError(
                f"{path} is a checkpoint of another training run:\n" + "\n".join(changed) + "\n"
                "Restore those settings to resume, or choose another path"
            )
        self.network.load_state_dict(groups["weights"])
        self.best = groups["best"]
        for number, optimizer in enumerate(self.optimizers):
            prefix = f"optimizer{number}:"
            moments = {
                int(k.removeprefix(prefix)): v for k, v in groups.items() if k.startswith(prefix)
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        vars(self.history).update(description["history"])
        self.history.validation = [(step, loss) for step, loss in self.history.validation]
