"""Compression that is learned over the whole prior."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from zuko.mixtures import GMM

from eorml.campaign.campaign import Campaign
from eorml.compression.batches import Batch, Learner, Sampler, Training, on_device, some, split
from eorml.compression.compressor import Architecture, Compressor, map_shape
from eorml.cube import Cube
from eorml.plumbing import seeds
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError, unknown
from eorml.summaries.base import Statistic
from eorml.summaries.kinds import is_described_by, rebuilt
from eorml.training import loop
from eorml.training.scaling import Scaling

OBJECTIVES = ("regression", "information")


def train_compressor(
    simulations: Campaign | tuple[Any, Any],
    *,
    seed: int,
    objective: Literal["regression", "information"] = "regression",
    recurrent: bool = False,
    summary: Callable[[Cube], Any] | None = None,
    sky_seeds: ArrayLike | None = None,
    width: int = 64,
    checkpoint: str | Path | None = None,
    progress: bool = True,
    **settings: Unpack[Training],
) -> Compressor:
    """A network that compresses summaries, or maps, of θ drawn from the prior.

    Args:
        simulations: a campaign of summaries, or the arrays (θ, x). A fifth of seeds is held out.
        objective: "regression" outputs the posterior mean of each parameter, standardised.
            "information" has twice as many outputs, and maximises their mutual information with
            θ (Jeffrey et al. 2021), so that it also keeps widths and degeneracies.
        recurrent: reads the sections of a light cone in turn. The summary needs `chunks`.
        summary: what made x, unless a campaign's settings tell.
        sky_seeds: of the rows of arrays.
        settings: the fields of `Schedule`.
    """
    if objective not in OBJECTIVES:
        raise unknown("objective", objective, OBJECTIVES)
    schedule, observed = loop.Schedule(steps=3000, validate_every=100).replace(**settings), None
    if isinstance(simulations, Campaign):
        theta, x, sky_seeds = simulations.parameters, simulations.summaries, simulations.seeds
        stored, observed = simulations.settings["summary"], simulations.observed
        if not is_described_by(summary := summary or rebuilt(stored), stored):
            raise InputError(f"the campaign holds {stored}; pass that as summary=")
    else:
        theta, x = as_tensor(simulations[0], "theta").cpu(), simulations[1]
    groups = np.arange(len(x)) if sky_seeds is None else np.asarray(sky_seeds)
    distinct = np.unique(groups)
    if theta.ndim != 2 or not len(theta) == len(x) == len(groups) or len(distinct) < 10:
        raise InputError(
            "give θ, x and any sky_seeds a row for each simulation, of 10 seeds or more"
        )
    sides = split(groups, seed)

    def table(rows: np.ndarray) -> Tensor:
        return as_tensor(x[rows], "x").flatten(1)

    maps, example = map_shape(summary, x.shape[1:]), table(sides[0][:2048])
    scaling, targets = Scaling.fit(example, maps), Scaling.linear(theta[sides[0]])(theta)
    batch_size = schedule.batch_size or _Regressor.batch_size
    scaled = on_device(lambda rows: scaling(table(rows)), len(x), schedule.device)
    wanted = on_device(lambda rows: targets[rows], len(x), schedule.device)

    def read(rng: np.random.Generator, validation: bool) -> Batch:
        rows = some(rng, sides[validation], 2 * batch_size if validation else batch_size)
        return Batch(scaled(rows), wanted(rows))

    sections = None
    if recurrent:
        sections = summary.sections if isinstance(summary, Statistic) else 1
    if sections and (sections < 2 or example.shape[1] % sections):
        raise InputError("a recurrent network needs one summary, in `chunks` with equal entries")
    size = theta.shape[1]
    outputs = 2 * size if objective == "information" else size
    architecture = Architecture(
        entries=example.shape[1], outputs=outputs, width=width, map_shape=maps, sections=sections
    )
    with seeds.seeded(seeds.derive(seed, 0, "fit")):
        density = GMM(size, outputs, components=3) if outputs > size else None
        learner = _Regressor(architecture.build(), density)
    sampler = Sampler(read, seed, *(groups[side].tolist() for side in sides))
    history = loop.train(
        learner, sampler, schedule, seed=seed, checkpoint=checkpoint, progress=progress
    )
    seen = torch.as_tensor([] if sky_seeds is None else distinct).long()
    network = learner.network.cpu()
    return Compressor(network, architecture, scaling, summary, observed, seen, asdict(history))


class _Regressor(Learner):
    batch_size = 128

    def __init__(self, network: nn.Module, density: nn.Module | None) -> None:
        super().__init__(network)
        self.density = density

    def loss(self, batch: Batch) -> Tensor:
        outputs = self.network(batch.x)
        if self.density is not None:
            return -self.density(outputs).log_prob(batch.known).mean()
        # In logarithms, a well-measured parameter matters as much as a poor one.
        return (outputs - batch.known).square().mean(0).log().sum() / 2
