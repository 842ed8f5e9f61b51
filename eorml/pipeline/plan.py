"""The time, memory and disk that a run will need."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from eorml.campaign.differences import Differences
from eorml.campaign.trial import Trials, run_trials
from eorml.compression.imnn import train_imnn
from eorml.pipeline import checks, resources
from eorml.pipeline.parts import Untrained
from eorml.pipeline.recipe import Recipe
from eorml.pipeline.resources import PROCESS_BYTES, in_bytes
from eorml.plumbing.errors import InputError
from eorml.summaries.combined import Concatenate

TRIAL_SECONDS = 5.0
TYPICAL_EPOCHS = 160
POSTERIOR_SECONDS = 0.015
FINISHING_SECONDS = 6.0  # Loading libraries, and drawing the report.


@dataclass(frozen=True)
class Plan:
    workers: int
    simulating_s: float
    training_s: float
    worker_bytes: float
    disk_bytes: float

    @property
    def total_s(self) -> float:
        return self.simulating_s + self.training_s + FINISHING_SECONDS

    def __str__(self) -> str:
        fit, allowed = resources.workers_that_fit(self.worker_bytes), resources.usable_memory()
        return (
            f"time:   {_duration(self.total_s)} with {self.workers} workers, of which "
            f"{_duration(self.simulating_s)} simulating and {_duration(self.training_s)} training\n"
            f"memory: {in_bytes(self.worker_bytes)} for each worker, and "
            f"{in_bytes(2 * PROCESS_BYTES)} besides; {fit} "
            f"workers fit in the {in_bytes(allowed)} allowed on this node\n"
            f"disk:   {in_bytes(self.disk_bytes)}"
        )


def plan(recipe: Recipe, workers: int, say: Callable[[str], None] = lambda _: None) -> Plan:
    """Predict a whole run, by timing a few of its simulations and a few epochs on this machine."""
    if recipe.sky.size("training") is not None:
        raise InputError("a library has no simulations to plan; run the recipe")
    resources.require_memory(recipe, 1)
    checks.rehearse(recipe)
    campaign, each_sky = recipe.campaign, resources.sky_bytes(recipe)
    if each_sky:
        say(
            f"From the grid alone: {in_bytes(resources.worker_bytes(recipe))} for each worker, and "
            f"at least {in_bytes(resources.disk_bytes(recipe, each_sky))} of disk"
        )
    trials = run_trials(
        recipe.model,
        Concatenate(*recipe.measured.values()),
        recipe.truth,
        per_seed=campaign.per_seed,
        time_limit_s=campaign.time_limit_s,
        budget_s=TRIAL_SECONDS,
        say=say,
    )
    say("Timing the training")
    inputs = {name: _entries(recipe, imnn) for name, imnn in recipe.imnns.items()}
    entries = trials.entries + sum(len(recipe.prior) - count for count in inputs.values())
    training_s = _training_seconds(recipe, entries)
    training_s += sum(_imnn_seconds(recipe, recipe.imnns[name], n) for name, n in inputs.items())
    if recipe.sky.runs_on().type == "cuda":
        workers = min(workers, torch.cuda.device_count())
    busy = min(workers, campaign.size // campaign.per_seed)
    grid = recipe.sky.geometry(recipe.truth)
    history = grid.shape[2] if grid and grid.is_light_cone else 0
    return Plan(
        workers,
        trials.start_s + trials.fresh_s + _simulating_seconds(recipe, trials) / busy,
        training_s,
        max(trials.peak_bytes, resources.worker_bytes(recipe)),
        resources.disk_bytes(recipe, trials.sky_bytes, 4 * (entries + history)),
    )


def _simulating_seconds(recipe: Recipe, trials: Trials) -> float:
    """For one worker to make all the campaigns."""
    fresh, shared, per_seed = trials.fresh_s, trials.shared_s, recipe.campaign.per_seed
    total = sum(
        one.size * (shared if one.per_seed > 1 else fresh) for one in recipe.setups.values()
    )
    # The skies round a point share their seeds, as those of a campaign with `per_seed` do.
    again = max(0, shared * per_seed - fresh) / (per_seed - 1) if per_seed > 1 else fresh
    stencils = [(1, imnn.settings.skies, imnn.settings.pairs) for imnn in recipe.imnns.values()]
    if "fisher" in recipe.tables:
        # Noise may call for more pairs than were asked for, so twice as many are allowed for.
        pairs = min(2 * recipe.fisher.pairs, recipe.fisher.max_pairs or math.inf)
        stencils.append((recipe.fisher.points, recipe.fisher.skies, int(pairs)))
    for points, skies, pairs in stencils:
        total += (skies + pairs) * (fresh - again)
        total += points * (skies + 2 * len(recipe.prior) * pairs) * again
    return total


def _training_seconds(recipe: Recipe, entries: int) -> float:
    from eorml.inference.fit import fit_posterior

    rows = min(recipe.campaign.size, 4096)
    theta, x = recipe.prior.sample(rows, seed=0), torch.randn(rows, entries)
    for epochs in (1, 6):  # The first fit only warms up.
        settings = recipe.inference.replace(max_epochs=epochs, mean="learned").model_dump()
        if recipe.inference.method == "classical":
            settings["fiducial"] = torch.randn(entries + 10, entries)
        began = time.perf_counter()
        history = fit_posterior(recipe.prior, theta, x, seed=0, **settings).history
    each = (time.perf_counter() - began) / history["epochs"] * recipe.campaign.size / rows
    sampling = POSTERIOR_SECONDS * recipe.calibration.size * recipe.inference.ensemble
    return each * min(TYPICAL_EPOCHS, recipe.inference.max_epochs) + sampling


def _entries(recipe: Recipe, imnn: Untrained) -> int:
    """Of what an IMNN compresses. Only a simulator whose grid is unknown is run for it."""
    grid = recipe.sky.geometry(recipe.truth)
    sky = checks.noise_on(grid) if grid else recipe.sky(recipe.truth, seed=0)
    return imnn.summary(recipe.model.observe(sky, seed=0)).values.numel()


def _imnn_seconds(recipe: Recipe, imnn: Untrained, entries: int) -> float:
    size, settings = len(recipe.prior), imnn.settings
    plus, minus = torch.randn(2, size, min(settings.pairs, 40), entries)
    skies = torch.randn(min(settings.skies, max(320, 25 * (size + 1))), entries)
    noise = Differences(skies, plus, minus, torch.ones(size), summary=imnn.summary)
    history = train_imnn(noise, seed=0, steps=10, width=settings.width, progress=False).history
    return history["seconds"] / history["step"] * settings.training_steps


def _duration(seconds: float) -> str:
    unit, length = ("s", 1) if seconds < 100 else ("min", 60) if seconds < 6000 else ("h", 3600)
    return f"{seconds / length:.{0 if seconds / length >= 10 else 1}f} {unit}"
