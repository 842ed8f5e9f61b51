"""From a batch of θ and seeds to a batch of skies, and on to their summaries, on one device."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from eorml.cube import Cube
from eorml.plumbing import seeds
from eorml.plumbing.arrays import as_tensor, require_finite
from eorml.plumbing.errors import EormlError, InputError, SimulationError
from eorml.protocols import Measurement, Sky, Summary

if TYPE_CHECKING:
    from eorml.forward import ForwardModel

OBSERVING_COPIES = 12  # Of a cube, at the peak of the telescope, wedge and summaries.
GPU_SHARE = 0.5  # Of the free memory that one batch may fill.
MOST_ROWS = 1024
CPU_VOXELS = 2**21  # A CPU observes this many at a time, which its cache can hold.
MACHINE_FAULT = re.compile(
    r"out of memory|alloc\w* memory|memory alloc|bad_alloc|ALLOC_FAILED|CUDA|CUBLAS|CUFFT|CUDNN",
    re.IGNORECASE,
)
MACHINE_ERRNOS = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EIO)

Piece = tuple[slice, Cube | str]
"""Consecutive rows, with their batch of skies or the cause of their failure."""


class Supervisor(Protocol):
    """Is told of each call to a simulator that can crash."""

    def cause_of_death(self, name: str) -> str | None:
        """How this call killed or hung an earlier process, if it did."""

    def watch(self, name: str, simulations: int) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Batches:
    """A forward model and a summary, applied to rows of θ whose columns are `names`."""

    model: ForwardModel
    names: tuple[str, ...]
    summary: Summary | None

    def rows_at_once(self, theta: np.ndarray, per_seed: int, sharers: int = 1) -> int:
        """The size of a batch, in whole seeds, for skies like that of this one θ.

        A CPU takes one seed at a time, so that its rounding cannot depend on how work is shared.
        A GPU takes what fits in the free memory that it shares with `sharers` - 1 other workers.
        """
        sky = self.model.sky
        if not sky.batches(self.names):
            return 1
        parameters = dict(zip(self.names, theta.tolist(), strict=True))
        device, geometry = sky.runs_on(), sky.geometry(parameters)
        if device.type == "cpu" or geometry is None:
            return per_seed
        free = GPU_SHARE * free_bytes(device) / sharers
        count = 1
        while (rows := 2 * count * per_seed) <= MOST_ROWS:
            observing = 4 * OBSERVING_COPIES * rows * geometry.voxels
            if sky.peak_bytes(parameters, rows, 2 * count) + observing > free:
                break
            count *= 2
        return count * per_seed

    def simulate(
        self, theta: np.ndarray, sky_seeds: Sequence[int], supervisor: Supervisor | None = None
    ) -> Iterator[Piece]:
        """The skies of one batch."""
        skies = self._attempt(theta, sky_seeds, supervisor)
        if isinstance(skies, Cube) or len(theta) == 1:
            yield slice(0, len(theta)), skies
            return
        # One θ spoils its whole batch, so each is tried alone.
        for row in range(len(theta)):
            one = slice(row, row + 1)
            yield one, self._attempt(theta[one], sky_seeds[one], supervisor)

    def _attempt(
        self, theta: np.ndarray, sky_seeds: Sequence[int], supervisor: Supervisor | None
    ) -> Cube | str:
        sky = self.model.sky
        watched: AbstractContextManager[None] = nullcontext()
        if supervisor:
            name = f"{theta.tolist()} on {list(sky_seeds)}"
            if cause := supervisor.cause_of_death(name):
                return cause
            watched = supervisor.watch(name, len(theta))
        try:
            with watched:
                skies = sky.batch(dict(zip(self.names, theta.T, strict=True)), sky_seeds)
            if len(skies.batch_shape) != 1:
                raise InputError("the simulator returned a batch for one θ; return one sky")
            require_finite(skies.brightness_mk, "brightness_mk")
        except (Exception, SystemExit) as error:
            if not _is_failure(error, sky):
                raise
            return f"{type(error).__name__}: {error}"
        return skies

    def measure(
        self, skies: Cube, sky_seeds: Sequence[int], noise_seeds: Sequence[int]
    ) -> tuple[Tensor, list[int], list[float]]:
        """(skies, entries) summaries, the length of each part, and the observed grid's outline."""
        assert self.summary is not None
        self.model.require_unseen(sky_seeds)
        self.summary.require_unseen(sky_seeds)
        on_cpu = skies.brightness_mk.is_cpu
        step = max(1, CPU_VOXELS // skies.geometry.voxels) if on_cpu else len(noise_seeds)
        measured: list[Measurement] = []
        for start in range(0, len(noise_seeds), step):
            rows = slice(start, start + step)
            observed = self.model.observe_each(skies[rows], noise_seeds[rows])
            measured.append(self.summary(observed.observed()))
        if len(lengths := sorted({one.values.shape[-1] for one in measured})) > 1:
            raise InputError(f"the summary's length varies, {lengths}; it needs one length")
        values = torch.cat([one.values for one in measured]).detach().float()
        require_finite(values, "the summary")
        parts = [part.values.shape[-1] for part in measured[0].parts or measured[:1]]
        return values, parts, observed.geometry.outline


def free_bytes(device: torch.device) -> int:
    """What a GPU has free, counting the memory that torch holds but does not use."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def _is_failure(error: BaseException, sky: Sky) -> bool:
    """Whether an error says that the simulator fails at this θ. Any other stops the run."""
    if isinstance(error, MemoryError) or MACHINE_FAULT.search(f"{type(error).__name__} {error}"):
        return False
    if isinstance(error, OSError) and error.errno in MACHINE_ERRNOS:
        return False
    if isinstance(error, EormlError):
        return isinstance(error, SimulationError)
    return sky.can_crash


class SummarySimulator:
    """θ in and summaries out, as sbi's trainers want. `ForwardModel.as_simulator` makes one."""

    def __init__(self, batches: Batches, seed: int) -> None:
        self._batches, self._seed = batches, seeds.check(seed)
        self._rows_done, self._copies = 0, 0

    def __call__(self, theta: Any) -> Tensor:
        """(rows, entries) in float32, on the device of θ. A failed simulation gives NaN."""
        theta, batches = as_tensor(theta, "theta"), self._batches
        if theta.ndim not in (1, 2) or theta.shape[-1] != len(batches.names) or not len(theta):
            raise InputError(
                f"theta has shape {tuple(theta.shape)}; give (rows, {len(batches.names)}), with "
                f"the columns {', '.join(batches.names)}"
            )
        table = torch.atleast_2d(theta).detach().double().cpu().numpy()
        indices = range(self._rows_done, self._rows_done + len(table))
        self._rows_done = indices.stop
        sky_seeds = [
            batches.model.sky.distinct_seed(seeds.derive(self._seed, index, "simulator sky"), 0)
            for index in indices
        ]
        noise_seeds = [seeds.derive(self._seed, index, "simulator noise") for index in indices]
        x, cause, step = None, "", batches.rows_at_once(table[0], 1)
        for start in range(0, len(table), step):
            batch = slice(start, start + step)
            for rows, skies in batches.simulate(table[batch], sky_seeds[batch]):
                if isinstance(skies, str):
                    cause = skies
                    continue
                values, *_ = batches.measure(
                    skies, sky_seeds[batch][rows], noise_seeds[batch][rows]
                )
                if x is None:
                    x = values.new_full((len(table), values.shape[1]), torch.nan)
                x[batch][rows] = values
        if x is None:
            raise SimulationError(f"every simulation of this batch failed; the last with: {cause}")
        return x.to(theta.device).view(*theta.shape[:-1], -1)

    def __reduce__(self) -> tuple[Any, ...]:
        """Each copy that a pool sends to its workers gets its own seeds, so none repeats a sky."""
        self._copies += 1
        return SummarySimulator, (
            self._batches,
            seeds.derive(self._seed, self._copies, "simulator copy"),
        )
