"""The time, memory and disk that a run will need."""

import math
import os
import resource
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import cloudpickle
import psutil
import torch

from eorml.campaign.design import Design
from eorml.campaign.differences import Differences
from eorml.campaign.job import Job, Outcome, Task
from eorml.campaign.process import Child
from eorml.compression.imnn import train_imnn
from eorml.io.library import Library
from eorml.pipeline.learned import Untrained, with_stand_ins
from eorml.pipeline.recipe import Recipe
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError, SimulationError
from eorml.protocols import as_summary
from eorml.sky.simulator import Simulator

PROCESS_BYTES = 350e6  # Python with torch and astropy loaded.
OBSERVING_COPIES = 12  # Of a cube, at the peak of the telescope, wedge and summaries.
ROW_BYTES = 100  # Parameters, seeds and bookkeeping.
PROBE_SECONDS = 5.0
TYPICAL_EPOCHS = 160
POSTERIOR_SECONDS = 0.015
FINISHING_SECONDS = 6.0  # Loading sbi, and drawing the report.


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
        return (
            f"time:   {_duration(self.total_s)} with {self.workers} workers, of which "
            f"{_duration(self.simulating_s)} simulating and {_duration(self.training_s)} training\n"
            f"memory: {_size(self.worker_bytes)} for each worker, "
            f"and {_size(2 * PROCESS_BYTES)} besides\n"
            f"disk:   {_size(self.disk_bytes)}"
        )


def _voxels(recipe: Recipe) -> int:
    """Of each sky; zero for a user's simulator, whose grid is not known until it runs."""
    geometry = recipe.model.sky.geometry(recipe.truth)
    return geometry.voxels if geometry else 0


def worker_bytes(recipe: Recipe) -> float:
    """A worker's peak memory, from the grid's size alone."""
    skies = ((recipe.sky, recipe.campaign.per_seed), (recipe.mock_sky, 1))
    peaks = [
        sky.peak_bytes(recipe.truth, batch) for sky, batch in skies if isinstance(sky, Simulator)
    ]
    return PROCESS_BYTES + 4 * _voxels(recipe) * OBSERVING_COPIES + max(peaks, default=0)


def require_memory(recipe: Recipe, workers_here: int) -> None:
    each = worker_bytes(recipe)
    allowed_mb = float(os.environ.get("SLURM_MEM_PER_NODE", 0)) or math.inf
    memory = min(psutil.virtual_memory().total, allowed_mb * 2**20) - PROCESS_BYTES
    if each * workers_here > memory:
        fit = int(memory // each)
        raise InputError(
            f"each worker needs about {_size(each)} and this node has {_size(memory)}; "
            + (
                f"use at most {fit} workers on it"
                if fit
                else "lower sky.cells or campaign.per_seed"
            )
        )


def require_disk(recipe: Recipe, folder: Path) -> None:
    fields = 2 if isinstance(recipe.sky, Simulator) else 1
    needed = _disk_bytes(recipe, 4 * _voxels(recipe) * fields, 0)
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    needed -= sum(path.stat().st_size for path in folder.glob("skies/*/*.h5"))
    if needed > (free := shutil.disk_usage(existing).free):
        raise InputError(
            f"the run needs {_size(needed)} more disk and {existing} has {_size(free)}; "
            "set campaign.keep_skies = false, lower campaign.size, or use another disk"
        )


def plan(recipe: Recipe, workers: int) -> Plan:
    """Predict a whole run, by timing a few of its simulations and a few epochs on this machine."""
    if isinstance(recipe.sky, Library):
        raise InputError("a library has no simulations to plan; run the recipe")
    require_memory(recipe, 1)
    recipe.rehearse()
    campaign = recipe.campaign
    child = Child()
    try:
        with TemporaryDirectory() as scratch:
            probe = _Probe(child, with_stand_ins(recipe), Path(scratch))
            fresh = probe.seconds_each(1)
            shared = probe.seconds_each(campaign.per_seed) if campaign.per_seed > 1 else fresh
            measured = child.run(cloudpickle.dumps(_peak_bytes), None, 60)
    finally:
        child.stop()
    work = shared * campaign.size + fresh * (_simulations(recipe) - campaign.size)
    # A derivative's skies share their seeds, as those of a campaign with `per_seed` do.
    again = max(0, shared * campaign.per_seed - fresh) / (campaign.per_seed - 1 or 1) or fresh
    around = 2 * len(recipe.prior)
    imnns = [one for one in recipe.summaries.values() if isinstance(one, Untrained)]
    stencils = [(1, one.settings.skies, one.settings.pairs) for one in imnns]
    if "fisher" in recipe.tables:
        stencils.append((recipe.fisher.points, recipe.fisher.skies, recipe.fisher.pairs))
    for points, skies, pairs in stencils:
        work += (skies + pairs) * (fresh - again) + points * (skies + around * pairs) * again
    return Plan(
        workers,
        probe.start_s + fresh + work / min(workers, campaign.size // campaign.per_seed),
        _training_seconds(recipe, probe.entries) + sum(_imnn_seconds(recipe, one) for one in imnns),
        max(measured, worker_bytes(recipe)),
        _disk_bytes(recipe, probe.sky_bytes, probe.entries),
    )


class _Probe:
    """Runs the recipe's own jobs in a worker."""

    def __init__(self, child: Child, recipe: Recipe, folder: Path) -> None:
        self.child, self.recipe, self.folder = child, recipe, folder
        began = time.perf_counter()
        with self._run(1, range(1), summarise=False).shard.open() as file:
            self.sky_bytes = sum(column.nbytes for column in file.values() if column.ndim == 4)
        self.start_s = time.perf_counter() - began
        with self._run(1, range(1, 2)).shard.open() as file:
            self.entries = file["summary"].shape[1]

    def seconds_each(self, per_seed: int) -> float:
        seconds, count, groups = 0.0, 0, 1
        while seconds < PROBE_SECONDS and count < 1000:
            start = count + 2 * per_seed
            seconds += self._run(per_seed, range(start, start + groups * per_seed)).seconds
            count += groups * per_seed
            groups = max(1, int(count / per_seed / seconds))
        return seconds / count

    def _run(self, per_seed: int, indices: range, summarise: bool = True) -> Outcome:
        recipe = self.recipe
        # At the mock's θ, since a corner of the prior may crash or hang.
        design = Design(
            recipe.prior, recipe.seed, per_seed, "training", tuple(recipe.truth.values())
        )
        job = Job(self.folder, design, recipe.model, recipe.summary if summarise else None)
        outcome = self.child.run(
            cloudpickle.dumps(job), Task(indices), recipe.campaign.time_limit_s
        )
        if len(outcome.causes) == len(indices):
            raise SimulationError(f"a trial at the mock's parameters failed: {outcome.causes[0]}")
        return outcome


def _peak_bytes(*_: object) -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _training_seconds(recipe: Recipe, entries: int) -> float:
    from eorml.inference.fit import fit_posterior

    rows = min(recipe.campaign.size, 4096)
    theta = recipe.prior.sample(rows, seed=0)
    x = seeds.normal((rows, entries), seeds.generator(0, "rehearsal"), torch.device("cpu"))
    for epochs in (1, 6):  # The first fit only warms up.
        settings = recipe.inference.replace(max_epochs=epochs, mean="learned").model_dump()
        if recipe.inference.method == "classical":
            settings["fiducial"] = torch.randn(entries + 10, entries)
        began = time.perf_counter()
        history = fit_posterior(recipe.prior, theta, x, seed=0, **settings).history
    each = (time.perf_counter() - began) / history["epochs"] * recipe.campaign.size / rows
    sampling = POSTERIOR_SECONDS * recipe.calibration.size * recipe.inference.ensemble
    return each * min(TYPICAL_EPOCHS, recipe.inference.max_epochs) + sampling


def _imnn_seconds(recipe: Recipe, imnn: Untrained) -> float:
    size, settings = len(recipe.prior), imnn.settings
    entries = as_summary(imnn.summary)(recipe.model(recipe.truth, seed=0)).values.numel()
    plus, minus = torch.randn(2, size, min(settings.pairs, 40), entries)
    skies = torch.randn(min(settings.skies, max(320, 25 * (size + 1))), entries)
    noise = Differences(skies, plus, minus, torch.ones(size), summary=imnn.summary)
    history = train_imnn(noise, seed=0, steps=10, width=settings.width, progress=False).history
    return history["seconds"] / history["step"] * settings.training_steps


def _simulations(recipe: Recipe) -> int:
    return sum(one["size"] for role, one in recipe.campaigns().items() if role != "mock")


def _disk_bytes(recipe: Recipe, sky_bytes: float, entries: int) -> float:
    count = _simulations(recipe)
    cone = isinstance(recipe.sky, Simulator) and recipe.sky.redshift_range
    slices = recipe.sky.geometry(recipe.truth).shape[2] if cone else 0
    kept = (count if recipe.campaign.keep_skies else 0) + 1
    return kept * (sky_bytes + ROW_BYTES) + count * (4 * (entries + slices) + ROW_BYTES) + 1.5e6


def _size(count: float) -> str:
    power = min(4, max(2, int(math.log10(max(count, 1)) // 3)))
    return f"{count / 1000**power:.3g} {'MGT'[power - 2]}B"


def _duration(seconds: float) -> str:
    unit, length = ("s", 1) if seconds < 100 else ("min", 60) if seconds < 6000 else ("h", 3600)
    return f"{seconds / length:.{0 if seconds / length >= 10 else 1}f} {unit}"
