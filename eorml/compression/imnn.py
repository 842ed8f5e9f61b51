"""Compression that keeps the Fisher information at one θ: linear, and by a neural network."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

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
from eorml.compression.batches import (
    VALIDATION_BATCHES,
    VALIDATION_SHARE,
    Batch,
    Learner,
    Sampler,
    some,
)
from eorml.compression.compressor import Architecture, Compressor, map_shape
from eorml.plumbing import seeds
from eorml.plumbing.arrays import slabs
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import describe, fingerprint
from eorml.training import loop
from eorml.training.scaling import Scaling

SKIES_PER_PAIR = 8
NUMBERS_KEPT = 2**22  # Of a batch, whose activations then take about 1 GB.
REGULARISATION = 0.1
DECAY = 3.0
BESIDE = 0.25  # The share of the covariance that is taken from the simulations at θ ± step.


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
    **settings: Any,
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
    settings = {"steps": 600, "validate_every": 50} | settings
    schedule = loop.Schedule(**settings)
    size, counts = len(data.steps), (data.fiducial.shape[0], data.plus.shape[1])
    require_enough(*counts, size)
    if adds_to is not None:
        require_differences(adds_to, "adds_to")
        seen = [torch.as_tensor(one.sky_seeds).unique().tolist() for one in (data, adds_to)]
        other_skies = all(seen) and seen[0] != seen[1]
        if other_skies or (adds_to.fiducial.shape[0], adds_to.plus.shape[1]) != counts:
            raise InputError("adds_to must hold another summary of the same simulations")
    sides = [np.split(np.arange(n), [round(n * (1 - VALIDATION_SHARE))]) for n in counts]
    maps = map_shape(data.summary, data.fiducial.shape[1:])
    example = data.skies(slice(min(len(sides[0][0]), 512)))
    scaling, batch_size = Scaling.fit(example, maps), schedule.batch_size or _Maximiser.batch_size
    given = adds_to and moped(adds_to, alone=False)

    def rows(source: Differences, skies: np.ndarray, pairs: np.ndarray) -> Tensor:
        return torch.cat([source.pairs(pairs).flatten(0, 2), source.skies(skies)])

    def read(rng: np.random.Generator, validation: bool) -> Batch:
        skies = some(rng, sides[0][validation], batch_size)
        pairs = some(rng, sides[1][validation], max(3, batch_size // SKIES_PER_PAIR))
        x = scaling(rows(data, skies, pairs))
        if maps and not validation:
            _shift(x[:, : math.prod(maps)].unflatten(1, maps), rng)
        known = given.compress(rows(adds_to, skies, pairs)) if given and adds_to else x[:, :0]
        is_pair = torch.arange(len(x)) < 2 * size * len(pairs)
        return Batch(x, torch.column_stack([is_pair, known]))

    architecture = Architecture(entries=example.shape[1], outputs=size, width=width, map_shape=maps)
    with seeds.seeded(seeds.derive(seed, 0, "fit")):
        learner = _Maximiser(architecture.build(), data)
    # Each row of the arrays has a seed of its own.
    sampler = Sampler(read, seed, *(side.tolist() for side in sides[0]))
    history = loop.train(
        learner, sampler, schedule, seed=seed, checkpoint=checkpoint, progress=progress
    )
    return _compressor(learner.network.cpu(), architecture, scaling, data, asdict(history))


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
        self.steps, self.names = data.steps, data.names or ()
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
        is_pair, size = batch.known[:, 0] > 0, len(self.steps)
        outputs = torch.cat([learned, batch.known[:, 1:]], 1).double()
        sides = outputs[is_pair].view(2, size, -1, outputs.shape[1])
        # Were it judged at θ alone, the network would learn to be still there and leap beside it.
        beside = (sides - sides.mean(2, keepdim=True)).flatten(0, 2).T.cov()
        beside = beside * sides.shape[2] / (sides.shape[2] - 1)
        covariance = outputs[~is_pair].T.cov().lerp(beside, BESIDE).view(outputs.shape[1], -1)
        covariance = covariance + (1e-9 * covariance.diagonal() + 1e-30).diag()
        each = slopes(sides, self.steps)
        each = each @ torch.linalg.cholesky(covariance).inverse().T
        mean, pairs = each.mean(1), each.shape[1]
        scatter = (each - mean[:, None]).flatten(1)
        plain, bias = mean @ mean.T, scatter @ scatter.T / (pairs * (pairs - 1))
        plain = plain + 1e-3 * bias + 1e-30 * torch.eye(size, device=plain.device)
        # To first order this is ln det (plain − bias), and it stays finite while that is not.
        information = plain.logdet() - torch.linalg.solve(plain + bias, bias).trace()
        if not self.training:
            self._require_small_steps((plain - bias).diagonal().cpu().clamp(min=0).sqrt())
            return -information
        own = covariance[:size, :size]
        return REGULARISATION * (own.trace() - own.logdet()) - information

    def _require_small_steps(self, precisions: Tensor) -> None:
        """Between distributions that do not overlap, a network can invent any slope."""
        self.spans = [*self.spans, precisions * self.steps][-VALIDATION_BATCHES:]
        spans = torch.stack(self.spans).mean(0)
        if len(self.spans) == VALIDATION_BATCHES and spans.max() > WIDEST_STEP:
            smaller = zip(self.names, (self.steps / (2 * spans).clamp(min=1)).tolist(), strict=True)
            raise InputError(
                f"a step moves the data by {spans.max():.2g} standard deviations, so the network "
                "would invent information; simulate with steps of about "
                + ", ".join(f"{name} = {step:.2g}" for name, step in smaller)
            )
