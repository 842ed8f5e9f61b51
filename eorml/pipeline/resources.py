"""The memory and disk that a run needs, and what this machine or batch job has."""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from eorml.batches import OBSERVING_COPIES
from eorml.campaign.workers import usable_cores
from eorml.pipeline.recipe import Recipe
from eorml.plumbing.errors import InputError

PROCESS_BYTES = 350e6  # Python with torch and astropy loaded.
ROW_BYTES = 100  # Parameters, seeds and bookkeeping.
REPORT_BYTES = 1.5e6
MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_memory() -> float:
    """In bytes: this node's, or less where Slurm or a container allows less."""

    def number(name: str) -> float:
        text = os.environ.get(name, "")
        return int(text) if text.isdecimal() else 0

    cores = number("SLURM_CPUS_ON_NODE") or usable_cores()
    slurm = [number("SLURM_MEM_PER_NODE") * 2**20, number("SLURM_MEM_PER_CPU") * 2**20 * cores]
    limits = [psutil.virtual_memory().total, *slurm, *_cgroup_limits()]
    return min(limit for limit in limits if limit)  # To Slurm, zero means no limit.


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's control group and of the groups above it, in versions 1 and 2."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        group = Path(path.lstrip("/"))
        for owner in (group, *group.parents):
            file = CGROUPS / controller / owner / name
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdecimal():
                yield int(text)


def sky_bytes(recipe: Recipe) -> int:
    """Of one sky's brightness; zero for a user's simulator, whose grid is not known."""
    grid = recipe.sky.geometry(recipe.truth)
    return 4 * grid.voxels if grid else 0


def worker_bytes(recipe: Recipe) -> float:
    """A worker's peak memory, from the grid's size alone."""
    setups = recipe.setups["mock"], recipe.setups["training"]
    simulating = max(setup.sky.peak_bytes(recipe.truth, setup.per_seed) for setup in setups)
    return PROCESS_BYTES + OBSERVING_COPIES * sky_bytes(recipe) + simulating


def workers_that_fit(each_bytes: float) -> int:
    return max(0, int((usable_memory() - PROCESS_BYTES) // each_bytes))


def require_memory(recipe: Recipe, workers_here: int) -> None:
    if recipe.sky.runs_on().type == "cuda":
        workers_here = min(workers_here, torch.cuda.device_count())
    each = worker_bytes(recipe)
    if workers_here > (fit := workers_that_fit(each)):
        mend = f"use at most {fit} workers" if fit else "lower sky.cells or campaign.per_seed"
        raise InputError(
            f"each worker needs about {in_bytes(each)}, and this job may use "
            f"{in_bytes(usable_memory())} on this node; {mend}, or ask for more memory"
        )


def disk_bytes(recipe: Recipe, each_sky: float, each_summary: float = 0) -> float:
    count = sum(setup.size for setup in recipe.setups.values())
    kept = count if recipe.campaign.keep_skies else 1
    return kept * (each_sky + ROW_BYTES) + count * (each_summary + ROW_BYTES) + REPORT_BYTES


def require_disk(recipe: Recipe, out: Path, each_sky: float) -> None:
    stored = sum(path.stat().st_size for path in out.glob("skies/*/*.h5"))
    needed = disk_bytes(recipe, each_sky) - stored
    existing = next(path for path in (out.resolve(), *out.resolve().parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise InputError(
            f"the run needs {in_bytes(needed)} more disk and {existing} has {in_bytes(free)}; "
            "set campaign.keep_skies = false, lower campaign.size, or use another disk"
        )


def in_bytes(count: float) -> str:
    power = min(4, max(2, int(math.log10(max(count, 1)) // 3)))
    return f"{count / 1000**power:.3g} {'MGT'[power - 2]}B"
