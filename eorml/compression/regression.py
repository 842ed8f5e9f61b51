"""Compression that is learned over the whole prior."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from zuko.mixtures import GMM

from eorml.campaign.campaign import Campaign
from eorml.compression.batches import VALIDATION_SHARE, Batch, Learner, Sampler, some
from eorml.compression.compressor import Architecture, Compressor, map_shape
from eorml.plumbing import seeds
from eorml.plumbing.arrays import as_tensor
from eorml.plumbing.errors import InputError, unknown
from eorml.plumbing.identity import describe
from eorml.summaries.kinds import rebuilt
from eorml.training import loop
from eorml.training.scaling import Scaling

OBJECTIVES = ("regression", "information")


def train_compressor(
    simulations: Campaign | tuple[Any, Any],
    *,
    seed: int,
    objective: Literal["regression", "information"] = "regression",
    recurrent: bool = False,
    summary: Any = None,
    sky_seeds: Any = None,
    width: int = 64,
    checkpoint: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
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
    settings = {"steps": 3000, "validate_every": 100} | settings
    schedule, observed = loop.Schedule(**settings), None
    if isinstance(simulations, Campaign):
        theta, x, sky_seeds = simulations.parameters, simulations.summaries, simulations.seeds
        stored, observed = simulations.settings["summary"], simulations.observed
        if describe(summary := summary or rebuilt(stored)) != stored:
            raise InputError(f"the campaign holds {stored}; pass that as summary=")
    else:
        theta, x = as_tensor(simulations[0], "theta").cpu(), simulations[1]
    groups = np.arange(len(x)) if sky_seeds is None else np.asarray(sky_seeds)
    distinct = np.unique(groups)
    if theta.ndim != 2 or not len(theta) == len(x) == len(groups) or len(distinct) < 10:
        raise InputError(
            "give θ, x and any sky_seeds a row for each simulation, of 10 seeds or more"
        )
    held = some(seeds.generator(seed, "split"), distinct, round(VALIDATION_SHARE * len(distinct)))
    sides = [np.flatnonzero(np.isin(groups, held) == side) for side in (False, True)]

    def table(rows: np.ndarray) -> Tensor:
        return as_tensor(x[rows], "x").flatten(1)

    maps, example = map_shape(summary, x.shape[1:]), table(sides[0][:2048])
    scaling, targets = Scaling.fit(example, maps), Scaling.linear(theta[sides[0]])(theta)
    batch_size = schedule.batch_size or _Regressor.batch_size

    def read(rng: np.random.Generator, validation: bool) -> Batch:
        rows = some(rng, sides[validation], batch_size * (1 + validation))
        return Batch(scaling(table(rows)), targets[rows])

    sections = getattr(summary, "sections", 1) if recurrent else None
    if sections and (sections < 2 or example.shape[1] % sections):
        raise InputError("a recurrent network needs one summary, in `chunks` with equal entries")
    size, outputs = theta.shape[1], theta.shape[1] * (1 + (objective == "information"))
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
    seen = torch.from_numpy(distinct[: 0 if sky_seeds is None else None]).long()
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
