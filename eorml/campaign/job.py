"""A worker's task: make or read a run of skies, observe them, and store the results."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from eorml.campaign import store
from eorml.campaign.campaign import SKY_COLUMNS, sky_row, stored_sky
from eorml.campaign.design import Design
from eorml.campaign.process import Attempts
from eorml.cube import Cube, require_cube
from eorml.forward import ForwardModel
from eorml.plumbing.arrays import require_finite
from eorml.plumbing.errors import InputError
from eorml.protocols import as_summary
from eorml.sky.simulator import Simulator

Row = dict[str, Any]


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
    model: ForwardModel
    summary: Callable[[Cube], Any] | None
    """None stores the clean skies."""
    settings: Any = None
    """Everything that the results depend on, for the files to name."""

    def __call__(self, task: Task, attempts: Attempts) -> Outcome:
        began = time.perf_counter()
        rows: list[Row] = []
        for index, row, sky in (self._stored if task.source else self._simulated)(task, attempts):
            result: Row | str
            if isinstance(sky, str):
                result = sky
            else:
                result = attempts.make(f"result {index}", partial(self._result, sky, row))
            blank = {"mean_neutral_fraction": np.nan, "failure": ""}
            rows.append(row | blank | ({"failure": result} if isinstance(result, str) else result))
        shard = store.write(self.folder, task.indices.start, rows, self.settings)
        causes = [row["failure"] for row in rows if row["failure"]]
        return Outcome(shard, causes, time.perf_counter() - began)

    def _result(self, sky: Cube, row: Row) -> Row:
        if sky.batch_shape:
            raise InputError(f"the simulator returned a batch, {sky}; return one sky")
        require_finite(sky.brightness_mk, "brightness_mk")
        result: Row = {}
        if sky.neutral_fraction is not None:
            result["mean_neutral_fraction"] = float(sky.neutral_fraction.mean())
            if sky.geometry.is_light_cone:
                history = sky.neutral_fraction.detach().mean((0, 1)).float().cpu().numpy()
                result |= {"neutral_history": history, "redshifts": sky.redshifts}
        if self.summary is None:
            return result | sky_row(sky)
        self.model.require_unseen(int(row["seed"]))
        observed = self.model.observe(sky, seed=int(row["noise_seed"]))
        as_summary(self.summary).require_unseen(int(row["seed"]))
        measured, grid = as_summary(self.summary)(observed), observed.geometry
        values = measured.values.detach().float()
        require_finite(values, "the summary")
        return result | {
            "summary": values.cpu().numpy(),
            "parts": [part.values.numel() for part in measured.parts or [measured]],
            "grid": grid.outline,
        }

    def _simulated(self, task: Task, attempts: Attempts) -> Iterator[tuple[int, Row, Cube | str]]:
        design, sky = self.design, self.model.sky
        names, group = design.prior.names, design.per_seed
        batched = isinstance(sky, Simulator) and sky.batches(names)
        visited_once = design.one_sky is None and design.turns <= group and (batched or group == 1)
        if isinstance(sky, Simulator) and sky.engine == "torch" and visited_once:
            sky = sky.replace(cache_gb=0)

        def simulate(theta: np.ndarray, seed: int) -> Cube:
            named = dict(zip(names, theta.T.tolist(), strict=True))
            return require_cube(sky(named, seed=seed), "the simulator's result")

        parameters = design.parameters(task.indices)
        for first in task.indices[::group]:
            thetas, seed = parameters[first - task.indices.start :][:group], design.sky_seed(first)
            # A seed's batch is always whole, so its rounding cannot depend on how work was shared.
            batch = None
            if batched and group > 1:
                batch = attempts.make(f"batch {first}", partial(simulate, thetas, seed), group)
            for index, theta in enumerate(thetas, first):
                row = {"parameters": theta, "seed": seed, "noise_seed": design.noise_seed(index)}
                if isinstance(batch, Cube):
                    yield index, row, batch[index - first]
                else:
                    yield index, row, attempts.make(f"sky {index}", partial(simulate, theta, seed))

    def _stored(self, task: Task, attempts: Attempts) -> Iterator[tuple[int, Row, Cube | str]]:
        assert task.source
        rows = slice(task.indices.start - task.source.start, task.indices.stop - task.source.start)
        with task.source.open() as file:
            known = {name: file[name][rows] for name in ("parameters", "seed", "noise_seed")}
            failures = file["failure"][rows]
            skies = {name: file[name][rows] for name in SKY_COLUMNS if name in file}
        for at, index in enumerate(task.indices):
            sky = failures[at].decode(errors="replace") or stored_sky(skies, at)
            yield index, {name: column[at] for name, column in known.items()}, sky
