"""The training loop for every network: U-Nets, compressors and posteriors.

A batch and its random numbers depend only on the step's number, so a run that resumes from a
checkpoint ends with exactly the weights of one that never stopped.
"""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from eorml.plumbing import files, seeds
from eorml.plumbing.arrays import choose_device
from eorml.plumbing.errors import InputError, SimulationError
from eorml.plumbing.identity import describe, differences
from eorml.plumbing.progress import progress_bar
from eorml.plumbing.record import Count, Device, Positive, Record
from eorml.training.graphs import Replayed

GPU_STEPS_PER_CHECK = 16  # Reading the loss waits for the GPU, which then idles.


class Schedule(Record):
    steps: Count
    """Batches to train on. The learning rate follows the share of them that is done."""
    seconds: Positive | None = None
    """A limit on the time. The learning rate then follows whichever will run out first."""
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
    replayable: bool = False
    """Whether a step can be a CUDA graph: see `Replayed`. Learning rates must then be tensors."""
    largest_gradient: float = 1.0
    """A gradient with a larger norm is scaled down to this."""
    averaged: bool = False
    """Whether to validate and keep the weights' running mean over the last quarter of the steps."""
    random: bool = True
    """Whether its loss draws random numbers. Seeding them would slow a tiny network's step."""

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

    def share_of(self, schedule: Schedule) -> float:
        """How much of the schedule is done."""
        return max(self.step / schedule.steps, self.seconds / (schedule.seconds or math.inf))

    def require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise SimulationError(f"the loss is {loss} at step {self.step}; lower learning_rate")


def has_bfloat16(device: torch.device) -> bool:
    """Whether this is a GPU that computes in bfloat16. Every CPU gives float32's numbers."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    """bfloat16 where `has_bfloat16`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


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
    state = _State(network.to(device).train(), network.optimizers(highest))
    settings = _settings(network, data, schedule, seed) if checkpoint else None
    if checkpoint and Path(checkpoint).exists():
        state.load(checkpoint, settings)
    history = state.history
    # Older GPUs are slow enough to stay busy without graphs.
    replayed = network.replayable and has_bfloat16(device)
    step = Replayed(state.step, device) if replayed else state.step
    check_every = GPU_STEPS_PER_CHECK if device.type == "cuda" else 1
    with progress_bar(
        "Training" if progress else None, schedule.steps, history.step, "step"
    ) as bar:
        while history.share_of(schedule) < 1 and history.since_best < schedule.patience:
            began = time.perf_counter()
            # Against the clock, the number of steps is projected from the pace so far.
            share = history.share_of(schedule)
            steps = round(history.step / share) if history.step else schedule.steps
            state.set_rate(highest * network.rate(history.step, steps))
            step_seed = seeds.derive(seed, history.step, "training step")
            with seeds.seeded(step_seed) if network.random else nullcontext():
                loss = step(data.batch(history.step).to(device))
            state.update_average()
            if history.step % check_every == 0:
                history.require_finite(loss.item())
            history.step += 1
            history.seconds += time.perf_counter() - began
            bar.update()
            if history.step % schedule.validate_every == 0 or history.share_of(schedule) >= 1:
                history.require_finite(loss.item())
                state.validate(batch.to(device) for batch in data.validation())
                bar.set_postfix(validation=f"{history.validation[-1][1]:.4f}", refresh=False)
                if checkpoint:
                    state.save(checkpoint, settings)
    network.load_state_dict(state.best)
    network.eval()
    return history


def _settings(network: Network, data: Data, schedule: Schedule, seed: int) -> dict[str, Any]:
    """What a checkpoint must share with the run that resumes from it."""
    run = {"schedule": schedule.model_dump(exclude={"device"}), "data": data, "seed": seed}
    shapes = {name: list(weight.shape) for name, weight in network.named_parameters()}
    return describe(run) | {"network": shapes}


class _State:
    def __init__(self, network: Network, optimizers: list[Optimizer]) -> None:
        self.network, self.optimizers, self.history = network, optimizers, History()
        self.weights: list[Tensor] = list(network.parameters())
        averaged = self.weights if network.averaged else []
        self.average = [weight.detach().clone() for weight in averaged]
        self.best: dict[str, Tensor] = {}

    def set_rate(self, rate: float) -> None:
        for group in (group for one in self.optimizers for group in one.param_groups):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def step(self, batch: Any) -> Tensor:
        for weight in self.weights:
            weight.grad = None
        loss = self.network.loss(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.weights, self.network.largest_gradient, foreach=True)
        for optimizer in self.optimizers:
            optimizer.step()
        return loss.detach()

    def update_average(self) -> None:
        if self.network.averaged:
            decay = self.history.step / (self.history.step + 4)
            get_ema_multi_avg_fn(decay)(self.average, self.weights, None)

    @torch.no_grad()
    def validate(self, batches: Iterator[Any]) -> None:
        self.network.eval()
        self._swap_average()
        losses = [self.network.loss(batch).item() for batch in batches]
        self.history.validation.append((self.history.step, sum(losses) / len(losses)))
        if not self.history.since_best:
            self.best = {name: value.clone() for name, value in self.network.state_dict().items()}
        self._swap_average()
        self.network.train()

    def _swap_average(self) -> None:
        for mean, weight in zip(self.average, self.weights, strict=False):
            before = weight.clone()
            weight.copy_(mean)
            mean.copy_(before)

    def save(self, path: str | Path, settings: Any) -> None:
        groups = {"weights": self.network.state_dict(), "best": self.best}
        groups["average"] = {str(index): mean for index, mean in enumerate(self.average)}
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
        for index, mean in enumerate(self.average):
            mean.copy_(groups["average"][str(index)])
        self.best = groups["best"]
        for number, optimizer in enumerate(self.optimizers):
            prefix = f"optimizer{number}:"
            moments = {
                int(k.removeprefix(prefix)): v for k, v in groups.items() if k.startswith(prefix)
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        stored = description["history"]
        validation = [(step, loss) for step, loss in stored["validation"]]
        self.history = History(stored["step"], stored["seconds"], validation)
