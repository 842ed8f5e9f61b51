"""Filling a campaign's gaps: sizing tasks, merging their files, and stopping a hopeless run."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import Field, model_validator
from tqdm import tqdm

from eorml.campaign import store
from eorml.campaign.job import Job, Outcome, Task
from eorml.campaign.process import Order, pack
from eorml.campaign.workers import Workers
from eorml.plumbing import seeds
from eorml.plumbing.errors import InputError, SimulationError
from eorml.plumbing.progress import progress_bar
from eorml.plumbing.record import Count, Positive, Record

TASK_SECONDS = 1.0  # Long enough to hide a file's cost, short enough to lose to a kill.
TASK_BYTES = 2**25
FULL_BYTES = 2**27  # Files are merged until they are this large...
MERGE_FILES = 32  # ... at most this many at a time.
EARLY = 20  # The share of failures is judged from this many simulations on.


class CampaignSettings(Record):
    size: Annotated[int, Field(ge=1, le=seeds.MAX_INDEX)]
    """The number of simulations."""
    per_seed: Count = 1
    """How many θ share each set of initial conditions, which makes all but the first cheap."""
    time_limit_s: Positive = 6 * 3600
    """A simulation that takes longer has hung, and is recorded as failed until this is raised."""
    max_failed_fraction: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The run stops if more than this share fail."""

    @model_validator(mode="after")
    def _whole_seeds(self) -> Self:
        if self.size % self.per_seed:
            nearest = (self.size // self.per_seed + 1) * self.per_seed
            raise InputError(
                f"size = {self.size} is not a multiple of per_seed = {self.per_seed}; "
                f"use size = {nearest}, or another per_seed"
            )
        return self


class Dispatch:
    """Hands a job's tasks to workers. `sources` hold the skies, if they are already made."""

    def __init__(
        self, job: Job, options: CampaignSettings, workers: Workers, sources: list[store.Shard]
    ) -> None:
        self.job, self.options, self.workers, self.sources = job, options, workers, sources
        self.seats = workers.seats(job.gpus())
        supervised = job.batches.model.sky.can_crash and not sources
        self.time_limit_s = options.time_limit_s if supervised else None

    def repeat(self, job: Job, indices: range) -> store.Shard:
        """Do one task of a job like this one, and wait for it."""
        order = Order(pack(job), Task(indices, self._source(indices.start)), self.time_limit_s)
        self.workers.submit_order(None, order, self.seats)
        return self.workers.collect()[1].shard

    def run(self, shards: list[store.Shard], causes: Counter[str], label: str | None) -> None:
        """Make the simulations that `shards` lack, whose own failures have these `causes`."""
        self.gaps = deque(store.gaps(shards, self.options.size))
        self.unassigned = sum(map(len, self.gaps))
        self.done, self.causes = self.options.size - self.unassigned, causes
        self.small: dict[store.Shard, int] = {}
        self.to_keep: set[store.Shard] = set()
        """If the run gives up: all but this run's tasks with failures, or that never reported."""
        self.per_task = 1
        for shard in shards:
            self._note(shard)
        with progress_bar(label, self.options.size, self.done, "sky") as bar:
            try:
                self._feed(pack(self.job) if self.gaps else b"", bar)
            except Exception:
                self.workers.release()
                raise

    def _feed(self, job: bytes, bar: tqdm) -> None:
        workers, unmerged = self.workers, 0
        merges: deque[list[store.Shard]] = deque()
        while True:
            if unmerged >= MERGE_FILES or not (self.gaps or workers.busy or merges):
                merges += self._mergeable(last=not self.gaps and not workers.busy)
                unmerged = 0
            while merges and workers.has_idle(workers.count):
                workers.submit(None, store.merge, merges.popleft(), self.job.settings)
            while self.gaps and workers.has_idle(self.seats):
                order = Order(job, self._next_task(), self.time_limit_s)
                workers.submit_order(None, order, self.seats)
            if not workers.busy:
                return
            before = self.done
            self._record(workers.collect()[1])
            if self.done > before:
                bar.update(self.done - before)
                unmerged += 1
                if self._hopeless():
                    raise self._give_up()

    def _source(self, index: int) -> store.Shard | None:
        position = bisect_right(self.sources, index, key=lambda shard: shard.start)
        return self.sources[position - 1] if self.sources else None

    def _next_task(self) -> Task:
        gap, group, length = self.gaps.popleft(), self.options.per_seed, self.per_task
        if self.seats > 1:  # Tasks shrink towards the end, so that all workers finish together.
            length = min(length, self.unassigned // (2 * self.seats))
        if source := self._source(gap.start):
            length = min(
                length, source.stop - gap.start, TASK_BYTES * len(source) // _bytes(source)
            )
        length = max(1, length // group) * group
        if rest := gap[length:]:
            self.gaps.appendleft(rest)
        self.unassigned -= len(gap[:length])
        return Task(gap[:length], source)

    def _note(self, shard: store.Shard, keep: bool = True) -> None:
        if keep:
            self.to_keep.add(shard)
        if (size := _bytes(shard)) < FULL_BYTES:
            self.small[shard] = size

    def _record(self, result: Outcome | store.Shard) -> None:
        """The outcome of a task, or the file that a merge made."""
        if isinstance(result, store.Shard):
            self._note(result)
            return
        self._note(result.shard, keep=not result.causes)
        self.done += len(result.shard)
        self.causes.update(result.causes)
        # Failures can be far quicker than successes, so tasks grow by steps.
        growth = min(TASK_SECONDS / result.seconds, TASK_BYTES / _bytes(result.shard), 4)
        self.per_task = int(len(result.shard) * growth) + 1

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
        judged = self.done >= min(EARLY, self.options.size)
        return judged and self.causes.total() > self.options.max_failed_fraction * self.done

    def _give_up(self) -> SimulationError:
        for _, result in self.workers.release():
            self._record(result)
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
