"""A worker's task: make or read a run of skies, observe them, and store the results."""

import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from eorml.batches import Batches, Piece, Supervisor
from eorml.campaign import columns, store
from eorml.campaign.columns import Columns
from eorml.campaign.design import Design, Rows
from eorml.campaign.process import Seat
from eorml.cube import Cube
from eorml.forward import ForwardModel
from eorml.plumbing.errors import EormlError, InputError, SimulationError
from eorml.plumbing.identity import describe
from eorml.protocols import as_summary

BOOKKEEPING = ("parameters", "seed", "noise_seed")


@dataclass(frozen=True)
class Task:
    indices: range
    source: store.Shard | None = None
    """Where the skies are stored, if they need no simulating."""


@dataclass(frozen=True)
class Outcome:
    shard: store.Shard
    causes: list[str]
    """Of the simulations that failed."""
    seconds: float


@dataclass(frozen=True)
class Job:
    folder: Path
    design: Design
    batches: Batches
    """Without a summary, the clean skies are stored."""
    settings: dict[str, Any]
    """Everything that the results depend on, for the files to name."""

    @classmethod
    def of(
        cls,
        folder: Path,
        model: ForwardModel,
        design: Design,
        summary: Callable[[Cube], Any] | None,
    ) -> "Job":
        wrapped = None if summary is None else as_summary(summary)
        settings = sky_settings(model.sky, design)
        if wrapped:
            settings |= describe({"steps": dict(enumerate(model.steps)), "summary": wrapped})
        in_one_call = design.per_seed == 1 or model.sky.batches(design.names)
        if in_one_call and not design.one_sky and design.turns <= design.per_seed:
            model = ForwardModel(model.sky.for_one_visit(), *model.steps)
        return cls(folder.resolve(), design, Batches(model, design.names, wrapped), settings)

    def gpus(self) -> int:
        """How many of this node's GPUs the job can use; zero if it runs on the CPU."""
        device = self.batches.model.sky.runs_on()
        if device.type == "cpu":
            return 0
        return torch.cuda.device_count() if device.index is None else 1

    def __call__(self, task: Task, seat: Seat, supervisor: Supervisor | None = None) -> Outcome:
        began, sky, gpus = time.perf_counter(), self.batches.model.sky, self.gpus()
        table = store.Table(task.indices)
        rows = _stored_rows(task) if task.source else self.design.rows(task.indices, sky)
        table.put(slice(None), dict(zip(BOOKKEEPING, rows, strict=True)))
        table.put(slice(None), {"mean_neutral_fraction": np.nan, "failure": ""})
        causes = []
        with torch.cuda.device(seat.number % gpus) if gpus > 1 else nullcontext():
            sharers = math.ceil(seat.neighbours / max(gpus, 1))
            size = self.batches.rows_at_once(rows.parameters[0], self.design.per_seed, sharers)
            for at, skies in self._pieces(task, rows, size, supervisor):
                if isinstance(skies, str):
                    table.put(at, {"failure": skies})
                    causes += [skies] * (at.stop - at.start)
                else:
                    table.put(at, columns.truths(skies) | self._kept(skies, rows, at))
        shard = store.write(self.folder, table, self.settings)
        return Outcome(shard, causes, time.perf_counter() - began)

    def _pieces(
        self, task: Task, rows: Rows, size: int, supervisor: Supervisor | None
    ) -> Iterator[Piece]:
        for start in range(0, len(task.indices), size):
            batch, indices = slice(start, start + size), task.indices[start : start + size]
            if task.source:
                pieces = _stored_skies(task.source, indices, self.batches.model.sky.runs_on())
            else:
                theta, sky_seeds = rows.parameters[batch], rows.sky_seeds[batch]
                pieces = self.batches.simulate(theta, sky_seeds, supervisor)
            for at, skies in pieces:
                yield slice(start + at.start, start + at.stop), skies

    def _kept(self, skies: Cube, rows: Rows, at: slice) -> Columns:
        if self.batches.summary is None:
            return columns.of_skies(skies)
        try:
            values, parts, grid = self.batches.measure(
                skies, rows.sky_seeds[at], rows.noise_seeds[at]
            )
        except Exception as error:
            raise self._explained(error, rows, at) from None
        return {
            "summary": values.cpu().numpy(),
            "parts": columns.repeated(parts, len(values)),
            "grid": columns.repeated(grid, len(values)),
        }

    def _explained(self, error: Exception, rows: Rows, at: slice) -> EormlError:
        """Dropping the skies on which a step or summary fails would change the prior unseen."""
        theta = zip(self.design.names, rows.parameters[at.start], strict=True)
        point = ", ".join(f"{name} = {value:.6g}" for name, value in theta)
        which = "the sky" if at.stop - at.start == 1 else "the batch that starts with the sky"
        where = f"while observing {which} at {point}, seed {rows.sky_seeds[at.start]}"
        if isinstance(error, InputError):
            return InputError(f"{error} ({where})")
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return SimulationError(
            f"a step or summary raised {type(error).__name__}: {error} ({frame.filename}, line "
            f"{frame.lineno}) {where}. Mend it and run again; stored skies are kept"
        )


def sky_settings(sky: Callable[..., Cube], design: Design) -> dict[str, Any]:
    """Everything that a campaign's clean skies depend on."""
    return describe({"names": design.names, "sky": sky}) | describe(design)


def _stored_rows(task: Task) -> Rows:
    assert task.source
    stored = task.source.read(task.indices, lambda name: name in BOOKKEEPING)
    return Rows(stored["parameters"], stored["seed"].tolist(), stored["noise_seed"].tolist())


def _stored_skies(source: store.Shard, indices: range, device: torch.device) -> Iterator[Piece]:
    """In the pieces in which they were simulated, so that their summaries round alike."""
    stored = source.read(indices, lambda name: name == "failure" or columns.is_of_sky(name))
    causes = [cause.decode(errors="replace") for cause in stored["failure"]]
    if not any(causes):
        skies = Cube.stack([columns.to_sky(stored, row) for row in range(len(causes))])
        yield slice(0, len(causes)), skies.to(device)
        return
    for row, cause in enumerate(causes):
        yield slice(row, row + 1), cause or Cube.stack([columns.to_sky(stored, row)]).to(device)
