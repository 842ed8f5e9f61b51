"""Filling a campaign's gaps: sizing tasks, merging their files, and stopping a hopeless run."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

import cloudpickle
from tqdm import tqdm

from eorml.campaign import store
from eorml.campaign.job import Job, Outcome, Task
from eorml.campaign.workers import Workers
from eorml.plumbing.errors import InputError, SimulationError
from eorml.plumbing.progress import progress_bar

TASK_SECONDS = 1.0  # Long enough to hide a file's cost, short enough to lose to a kill.
TASK_BYTES = 2**25
FULL_BYTES = 2**27  # Files are merged until they are this large...
MERGE_FILES = 32  # ... at most this many at a time.
EARLY = 20  # The share of failures is judged from this many simulations on.


@dataclass(frozen=True)
class Limits:
    time_limit_s: float
    max_failed_fraction: float


class Dispatch:
    """One pass over the simulations that `shards` lack."""

    def __init__(
        self,
        job: Job,
        size: int,
        shards: list[store.Shard],
        sources: list[store.Shard],
        causes: Counter[str],
        limits: Limits,
    ) -> None:
        self.job, self.size, self.sources, self.limits = job, size, sources, limits
        self.gaps = deque(store.gaps(shards, size))
        self.unassigned = sum(map(len, self.gaps))
        self.done = size - self.unassigned
        self.causes = causes
        self.small = {shard: bytes_ for shard in shards if (bytes_ := _bytes(shard)) < FULL_BYTES}
        self.merges: deque[list[store.Shard]] = deque()
        self.to_keep = set(shards)
        """If the run gives up: all but this run's tasks with failures, or that never reported."""
        self.per_task = 1

    def run(self, workers: Workers, label: str | None) -> None:
        try:
            job = cloudpickle.dumps(self.job)
        except Exception as error:
            raise InputError(
                f"the simulator, steps and summary must pickle to reach the workers: {error}"
            ) from None
        with progress_bar(label, self.size, self.done, "sky") as bar:
            try:
                self._feed(workers, job, bar)
            except Exception:
                workers.release()
                raise

    def _feed(self, workers: Workers, job: bytes, bar: tqdm) -> None:
        unmerged = 0
        while True:
            if unmerged >= MERGE_FILES or not (self.gaps or workers.busy or self.merges):
                self.merges += self._mergeable(last=not self.gaps and not workers.busy)
                unmerged = 0
            while workers.idle and self.merges:
                workers.submit("merge", store.merge, self.merges.popleft())
            while workers.idle and self.gaps:
                task = self._next_task(workers.count)
                workers.submit_job("task", job, task, self.limits.time_limit_s)
            if not workers.busy:
                return
            kind, result = workers.collect()
            if kind == "task":
                self._record(result)
                bar.update(len(result.shard))
                unmerged += 1
                if self._hopeless():
                    raise self._give_up(workers)
            else:
                self.to_keep.add(result)
                if _bytes(result) < FULL_BYTES:
                    self.small[result] = _bytes(result)

    def _next_task(self, workers: int) -> Task:
        gap = self.gaps.popleft()
        # Tasks shrink towards the end, so that all workers finish together.
        length = min(self.per_task, self.unassigned // (2 * workers))
        source, group = None, self.job.design.per_seed
        length = max(1, length // group) * group
        if self.sources:
            source = self.sources[bisect_right(self.sources, gap.start, key=lambda s: s.start) - 1]
            most = TASK_BYTES * len(source) // _bytes(source) // group
            length = min(length, source.stop - gap.start, max(1, most) * group)
        if rest := gap[length:]:
            self.gaps.appendleft(rest)
        self.unassigned -= len(gap[:length])
        return Task(gap[:length], source)

    def _record(self, outcome: Outcome) -> None:
        count, size = len(outcome.shard), _bytes(outcome.shard)
        self.done += count
        self.causes.update(outcome.causes)
        if not outcome.causes:
            self.to_keep.add(outcome.shard)
        if size < FULL_BYTES:
            self.small[outcome.shard] = size
        # Failures can be far quicker than successes, so tasks grow by steps.
        self.per_task = int(count * min(TASK_SECONDS / outcome.seconds, TASK_BYTES / size, 4)) + 1

    def _mergeable(self, *, last: bool) -> Iterator[list[store.Shard]]:
        """Runs of small, consecutive files that are worth joining now."""
        runs: list[list[store.Shard]] = []
        for shard in sorted(self.small):
            if runs and runs[-1][-1].stop == shard.start and not self._enough(runs[-1]):
                runs[-1].append(shard)
            else:
                runs.append([shard])
        for run in runs:
            if len(run) > 1 and (last or self._enough(run)):
                for shard in run:
                    del self.small[shard]
                yield run

    def _enough(self, run: list[store.Shard]) -> bool:
        return len(run) >= MERGE_FILES or sum(self.small[shard] for shard in run) >= FULL_BYTES

    def _hopeless(self) -> bool:
        judged = self.done >= min(EARLY, self.size)
        return judged and self.causes.total() > self.limits.max_failed_fraction * self.done

    def _give_up(self, workers: Workers) -> SimulationError:
        for kind, result in workers.release():
            if kind == "task":
                self._record(result)
            else:
                self.to_keep.add(result)
        # So many failures point to the set-up, not to θ: they are tried again once it is mended.
        for shard in set(store.list_shards(self.job.folder)) - self.to_keep:
            shard.path.unlink(missing_ok=True)
        ((cause, times),) = self.causes.most_common(1)
        return SimulationError(
            f"{self.causes.total()} of the first {self.done} simulations failed; {times} with: "
            f"{cause}\nMend that, narrow the prior, or raise max_failed_fraction"
        )


def _bytes(shard: store.Shard) -> int:
    return shard.path.stat().st_size
