"""Timing a few simulations as a campaign would run them, to predict a whole one."""

import resource
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from eorml.campaign.design import Points
from eorml.campaign.job import Job, Outcome, Task
from eorml.campaign.process import Child, Order, Seat, pack
from eorml.cube import Cube
from eorml.forward import ForwardModel
from eorml.plumbing.errors import SimulationError


@dataclass(frozen=True)
class Trials:
    start_s: float
    """What a worker's first sky takes beyond a later one."""
    fresh_s: float
    """For a sky with its own seed, observed and summarised."""
    shared_s: float
    """For each of `per_seed` skies that share one."""
    sky_bytes: int
    entries: int
    peak_bytes: int


def run_trials(
    model: ForwardModel,
    summary: Callable[[Cube], Any],
    at: Mapping[str, float],
    *,
    per_seed: int,
    time_limit_s: float,
    budget_s: float = 5.0,
    say: Callable[[str], None] = lambda _: None,
) -> Trials:
    """Simulate at one θ, since a corner of the prior may crash or hang.

    Each timing lasts about `budget_s`. A simulator that is far slower is run only twice, and a
    shared seed is then taken to save nothing.
    """
    child = Child()

    def run(group: int, indices: range, summarise: bool = True) -> Outcome:
        design = Points(tuple(at), (tuple(at.values()),), seed=0, per_seed=group)
        job = Job.of(Path(scratch), model, design, summary if summarise else None)
        outcome = child.run(Order(pack(job), Task(indices), time_limit_s), Seat())
        if len(outcome.causes) == len(indices):
            raise SimulationError(f"a trial at the mock's parameters failed: {outcome.causes[0]}")
        return outcome

    def seconds_each(group: int) -> float:
        seconds, count, groups = 0.0, 0, 1
        while seconds < budget_s and count < 4000:
            start = count + 2 * group
            seconds += run(group, range(start, start + groups * group)).seconds
            count += groups * group
            groups = max(1, int(count / group / seconds))
        return seconds / count

    try:
        with TemporaryDirectory() as scratch:
            say("Timing a first simulation")
            began = time.perf_counter()
            with run(1, range(1), summarise=False).shard.open() as file:
                sky_bytes = sum(column.nbytes for column in file.values() if column.ndim == 4)
            first_s = time.perf_counter() - began
            say(f"That took {first_s:.0f} s with start-up; timing more, with their summaries")
            second = run(1, range(1, 2))
            with second.shard.open() as file:
                entries = file["summary"].shape[1]
            slow = second.seconds > 4 * budget_s
            fresh_s = second.seconds if slow else seconds_each(1)
            shared_s = fresh_s if slow or per_seed == 1 else seconds_each(per_seed)
            peak_bytes = child.run(Order(pack(_peak_bytes), None, None), Seat())
    finally:
        child.stop()
    return Trials(max(0, first_s - fresh_s), fresh_s, shared_s, sky_bytes, entries, peak_bytes)


def _peak_bytes(*_: object) -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
