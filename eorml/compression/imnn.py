"""Compression that keeps the Fisher information at one θ: linear, and by a neural network."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint as recomputed

from eorml.campaign.differences import (
    WIDEST_STEP,
    Differences,
    require_differences,
    slopes,
    whitener,
)
from eorml.campaign.stencil import Bank, Running
from eorml.campaign.steps import lay_out
from eorml.campaign.workers import Workers
from eorml.compression.batches import (
    VALIDATION_BATCHES,
    Batch,
    Learner,
    Sampler,
    Training,
    on_device,
    some,
    split,
)
from eorml.compression.compressor import Architecture, Compressor, map_shape
from eorml.cube import Cube
from eorml.plumbing import seeds
from eorml.plumbing.arrays import slabs
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import describe, fingerprint
from eorml.prior import Prior
from eorml.training import loop
from eorml.training.scaling import Scaling

SKIES_PER_PAIR = 8
NUMBERS_KEPT = 2**22  # Of a batch, whose activations then take about 1 GB.
REGULARISATION = 0.1
DECAY = 3.0
BESIDE = 0.25  # The share of the covariance that is taken from the simulations at θ ± step.
MOST_NARROWING = 2**12


class WideStepsError(InputError):
    """The simulations at θ ± step lie too far apart to train on."""

    def __init__(self, message: str, excess: tuple[float, ...] = ()) -> None:
        super().__init__(message)
        self.excess = excess
        """How many times too long each parameter's step is."""


def moped(data: Differences, *, alone: bool = True) -> Compressor:
    """One number for each parameter: its best linear estimate's offset from the fiducial value.

    This keeps all of a summary's Fisher information there (Heavens et al. 2000). Unless
    `alone` is false, the summary must constrain every parameter.
    """
    require_differences(data, "data")
    fiducial = data.skies()
    if len(fiducial) < fiducial.shape[1] + 5:
        raise InputError(
            f"{len(fiducial)} fiducial skies are too few for {fiducial.shape[1]} entries"
        )
    whiten, scaling = whitener(fiducial), Scaling.linear(fiducial)
    responses = slopes(data.pairs(), data.steps).mean(1) @ whiten
    if (
        torch.linalg.matrix_rank(nn.functional.normalize(responses), rtol=1e-5) < len(responses)
        and alone
    ):
        raise InputError("the summary does not constrain every direction; `fisher` names the one")
    weights = torch.linalg.pinv(responses).T @ whiten.T
    architecture = Architecture(entries=fiducial.shape[1], outputs=len(weights))
    with seeds.seeded(0):
        network = architecture.build()
    scaled = weights * fiducial.double().std(0)
    network.load_state_dict({"weight": scaled, "bias": torch.zeros(len(weights))})
    return _compressor(network, architecture, scaling, data, {})


def train_imnn(
    data: Differences,
    *,
    seed: int,
    adds_to: Differences | None = None,
    width: int = 64,
    checkpoint: str | Path | None = None,
    progress: bool = True,
    **settings: Unpack[Training],
) -> Compressor:
    """An information-maximising neural network (Charnock et al. 2018), one output a parameter.

    Args:
        data: vectors, or maps, which get a convolutional network. A fifth is held out.
        adds_to: the `Differences` of another summary of the same simulations. The network then
            learns only what that one lacks (Makinen et al. 2024), and is for use beside it.
        settings: the fields of `Schedule`. `batch_size` skies, and a pair for every eight, give
            each step's Fisher matrix; memory does not grow with it beyond holding their data.
    """
    require_differences(data, "data")
    schedule = loop.Schedule(steps=600, validate_every=50).replace(**settings)
    size, counts = len(data.steps), (data.fiducial.shape[0], data.plus.shape[1])
    require_enough(*counts, size)
    if adds_to is not None:
        require_differences(adds_to, "adds_to")
        seen = [torch.as_tensor(one.sky_seeds).unique().tolist() for one in (data, adds_to)]
        other_skies = all(seen) and seen[0] != seen[1]
        if other_skies or (adds_to.fiducial.shape[0], adds_to.plus.shape[1]) != counts:
            raise InputError("adds_to must hold another summary of the same simulations")
    sides = [split(np.arange(count), seed) for count in counts]
    maps = map_shape(data.summary, data.fiducial.shape[1:])
    example = data.skies(sides[0][0][:512])
    scaling, batch_size = Scaling.fit(example, maps), schedule.batch_size or _Maximiser.batch_size
    given, entries = adds_to and moped(adds_to, alone=False), example.shape[1]

    def joined(rows_of: Callable[[Differences], Tensor]) -> Tensor:
        """The network's input, followed by the compressed summary that it adds to."""
        known = [given.compress(rows_of(adds_to))] if given and adds_to else []
        return torch.cat([scaling(rows_of(data)), *known], -1)

    skies = on_device(lambda rows: joined(lambda one: one.skies(rows)), counts[0], schedule.device)
    pairs = on_device(
        lambda rows: joined(lambda one: one.pairs(rows)).movedim(2, 0), counts[1], schedule.device
    )

    def read(rng: np.random.Generator, validation: bool) -> Batch:
        middle = skies(some(rng, sides[0][validation], batch_size))
        beside = pairs(some(rng, sides[1][validation], max(3, batch_size // SKIES_PER_PAIR)))
        rows = torch.cat([beside.movedim(0, 2).flatten(0, 2), middle])
        if maps and not validation:
            _shift(rows[:, : math.prod(maps)].unflatten(1, maps), rng)
        return Batch(rows[:, :entries], rows[:, entries:], len(beside))

    architecture = Architecture(entries=entries, outputs=size, width=width, map_shape=maps)
    with seeds.seeded(seeds.derive(seed, 0, "fit")):
        learner = _Maximiser(architecture.build(), data)
    # Each row of the arrays has a seed of its own.
    sampler = Sampler(read, seed, *(side.tolist() for side in sides[0]))
    history = loop.train(
        learner, sampler, schedule, seed=seed, checkpoint=checkpoint, progress=progress
    )
    return _compressor(learner.network.cpu(), architecture, scaling, data, asdict(history))


def simulate_and_train_imnn(
    folder: str | Path,
    model: Callable[..., Cube],
    summary: Callable[[Cube], Any],
    prior: Prior,
    *,
    at: Mapping[str, float],
    skies: int,
    pairs: int,
    seed: int,
    steps: Mapping[str, float] | None = None,
    training: Mapping[str, Any] | None = None,
    workers: int | Workers | None = None,
    **settings: Unpack[Running],
) -> Compressor | None:
    """`simulate_differences` and `train_imnn`, again with shorter steps if they prove too long.

    The same call resumes both. It returns None on MPI ranks other than the first.

    Args:
        steps: by default as in `fisher_distribution`. Those that are given are never shortened.
        training: keywords of `train_imnn`.
    """
    require_enough(skies, pairs, len(prior))
    steps, training, progress = steps or {}, training or {}, settings.get("progress", True)
    given, narrowing = torch.tensor([name in steps for name in at]), torch.ones(len(at))
    with Workers.of(workers) as started:
        bank = Bank(Path(folder), model, summary, skies, seed, started, settings, for_training=True)
        while started.is_root:
            data = bank.simulate(lay_out(at, steps, prior, narrowing), pairs).of()
            name = fingerprint([data.steps.tolist(), skies, pairs, describe(training)])
            checkpoint = Path(folder, f"training-{name}.checkpoint.h5")
            try:
                network = train_imnn(
                    data, seed=seed, checkpoint=checkpoint, progress=progress, **training
                )
            except WideStepsError as error:
                checkpoint.unlink(missing_ok=True)
                excess = torch.tensor(error.excess).where(~given, 1)
                if excess.max() < 2 or narrowing.max() >= MOST_NARROWING:
                    raise
                narrowing = narrowing * excess.log2().round().exp2()
            else:
                checkpoint.unlink()
                return network
    return None


def require_enough(skies: int, pairs: int, parameters: int) -> None:
    if skies < (needed := 25 * (parameters + 1)) or pairs < 15:
        raise InputError(f"an IMNN needs at least {needed} skies and 15 pairs, not {skies, pairs}")


def _shift(maps: Tensor, rng: np.random.Generator) -> None:
    """Move all alike across the sky, in place. Strided layers then cannot learn single skies."""
    maps.copy_(maps.roll(rng.integers(maps.shape[-3:-1]).tolist(), (-3, -2)))


def _compressor(
    network: nn.Module,
    architecture: Architecture,
    scaling: Scaling,
    data: Differences,
    history: Any,
) -> Compressor:
    first = {"first_sky": fingerprint(describe(data.skies(slice(1)).double()))}
    seen = torch.as_tensor(data.sky_seeds).long()
    return Compressor(
        network, architecture, scaling, data.summary, data.observed, seen, history | first
    )


class _Maximiser(Learner):
    batch_size = 256
    learning_rate = 1e-2

    def __init__(self, network: nn.Module, data: Differences) -> None:
        super().__init__(network)
        self.steps, self.names = nn.Buffer(data.steps.clone(), persistent=False), data.names
        self.spans: list[Tensor] = []

    def optimizers(self, learning_rate: float) -> list[Optimizer]:
        """Decay restrains the dense layers, which are quick to fit the derivatives' noise."""
        first = [p for name, p in self.named_parameters() if "levels.0" in name]
        others = [p for name, p in self.named_parameters() if "levels.0" not in name]
        groups = [{"params": first, "weight_decay": 0}, {"params": others, "weight_decay": DECAY}]
        return [torch.optim.AdamW(groups, learning_rate, (0.9, 0.99), foreach=True)]

    def loss(self, batch: Batch) -> Tensor:
        chunks = [batch.x[part] for part in slabs(len(batch.x), batch.x.shape[1], batch.x.device)]
        if batch.x.numel() <= NUMBERS_KEPT:
            learned = torch.cat([self.network(x) for x in chunks])
        else:  # Activations are made again, a chunk at a time, for the gradient.
            learned = torch.cat([recomputed(self.network, x, use_reentrant=False) for x in chunks])
        size, outputs = len(self.steps), torch.cat([learned, batch.known], 1).double()
        first_sky = 2 * size * batch.pairs
        sides = outputs[:first_sky].view(2, size, -1, outputs.shape[1])
        # Were it judged at θ alone, the network would learn to be still there and leap beside it.
        beside = (sides - sides.mean(2, keepdim=True)).flatten(0, 2).T.cov()
        beside = beside * sides.shape[2] / (sides.shape[2] - 1)
        covariance = outputs[first_sky:].T.cov().lerp(beside, BESIDE).view(outputs.shape[1], -1)
        covariance = covariance + (1e-9 * covariance.diagonal() + 1e-30).diag()
        each = slopes(sides, self.steps)
        # The forms with _ex do not wait for a GPU; a failure shows as a loss that is not finite.
        each = each @ torch.linalg.inv_ex(torch.linalg.cholesky_ex(covariance).L).inverse.T
        mean, pairs = each.mean(1), each.shape[1]
        scatter = (each - mean[:, None]).flatten(1)
        plain, bias = mean @ mean.T, scatter @ scatter.T / (pairs * (pairs - 1))
        plain = plain + 1e-3 * bias + 1e-30 * torch.eye(size, device=plain.device)
        # To first order this is ln det (plain − bias), and it stays finite while that is not.
        information = plain.logdet() - torch.linalg.solve_ex(plain + bias, bias).result.trace()
        if not self.training:
            self._require_small_steps((plain - bias).diagonal().clamp(min=0).sqrt())
            return -information
        own = covariance[:size, :size]
        return REGULARISATION * (own.trace() - own.logdet()) - information

    def _require_small_steps(self, precisions: Tensor) -> None:
        """Between distributions that do not overlap, a network can invent any slope."""
        self.spans = [*self.spans, precisions * self.steps][-VALIDATION_BATCHES:]
        spans = torch.stack(self.spans).mean(0)
        if len(self.spans) == VALIDATION_BATCHES and spans.max() > WIDEST_STEP:
            excess = (2 * spans).clamp(min=1)
            smaller = zip(self.names, (self.steps / excess).tolist(), strict=True)
            raise WideStepsError(
                f"a step moves the data by {spans.max():.2g} standard deviations, so the network "
                "would invent information; simulate with steps of about "
                + ", ".join(f"{name} = {step:.2g}" for name, step in smaller),
                tuple(excess.tolist()),
            )
