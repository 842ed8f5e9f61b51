"""Where tasks run: on a local pool, or on every rank of an MPI job."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self, cast

import psutil

from eorml.campaign.process import Child
from eorml.plumbing.errors import InputError

# How Open MPI, MPICH with its relatives, and srun say how many copies they started.
LAUNCHED = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

# How long a waiting rank sleeps at most. It shares a core with its child, so it polls rarely.
POLL_SECONDS = 0.008

_ranks_child = Child()


def _on_this_rank(job: bytes, task: Any, time_limit_s: float) -> Any:
    return _ranks_child.run(job, task, time_limit_s)


@dataclass(frozen=True)
class _Worker:
    executor: Executor
    child: Child | None
    """None on another rank, which keeps its own."""


def usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _world() -> Any:
    """The MPI communicator, if a launcher started several copies of this program."""
    launched = max(int(os.environ.get(name, 0)) for name in LAUNCHED)
    if launched < 2 and "PMIX_RANK" not in os.environ:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"started under MPI, but mpi4py cannot load ({str(error).splitlines()[0]}); "
            "run `eorml doctor`"
        ) from None
    if MPI.COMM_WORLD.size > 1:
        return MPI.COMM_WORLD
    if launched > 1 or int(os.environ["PMIX_RANK"]):
        library = " ".join(MPI.Get_library_version().split()[:3])
        raise InputError(
            "the launcher started several copies, but each thinks that it is alone: it does not "
            f"belong to the MPI that mpi4py uses ({library}). "
            "Use that MPI's mpiexec; `eorml doctor` shows it"
        )
    return None


class Workers:
    """A context in which the root hands tasks to whichever worker is free.

    Under `mpiexec` every rank, the root too, is one worker, and ranks other than the root serve
    inside `__enter__` until the root leaves the block. Otherwise there are `count` local workers,
    by default one for each core. Passing one to several `simulate` calls saves their start-up.
    """

    def __init__(self, count: int | None = None) -> None:
        if count is not None and count < 1:
            raise InputError(f"workers must be 1 or more, not {count}")
        self._world = _world()
        if self._world and (count or 1) > 1:
            raise InputError("under mpiexec each rank is one worker; leave out the worker count")
        self.is_root: bool = not self._world or self._world.rank == 0
        """Whether this process should hand out work, and use its results."""
        self.count: int = self._world.size if self._world else count or usable_cores()
        self.on_this_node = self.count
        self._free: deque[_Worker] = deque()
        self._finished: SimpleQueue[tuple[_Worker, Future[Any], Any]] = SimpleQueue()
        self._children: list[Child] = []

    @classmethod
    def of(cls, workers: int | Workers | None) -> AbstractContextManager[Workers]:
        """A context with new workers, or with those that are given, which it leaves running."""
        return nullcontext(workers) if isinstance(workers, Workers) else cls(workers)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._world:
                from mpi4py import MPI
                from mpi4py.futures import MPICommExecutor

                node = MPI.Get_processor_name()
                self.on_this_node = self._world.allgather(node).count(node)
                stack.callback(_ranks_child.stop)
                if ranks := stack.enter_context(MPICommExecutor(self._world, backoff=POLL_SECONDS)):
                    self._free += [_Worker(cast(Executor, ranks), None)] * (self.count - 1)
            if self.is_root:
                self._children = [Child() for _ in range(self.count - len(self._free))]
                threads = stack.enter_context(ThreadPoolExecutor(len(self._children)))
                self._free += [_Worker(threads, child) for child in self._children]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if self._world and kind and not issubclass(kind, Exception):
            self._world.Abort(130)  # Interrupted: do not wait for the other ranks' simulations.
        for child in self._children:
            child.cancel()
        self._stack.close()
        for child in self._children:
            child.stop()

    def release(self) -> list[tuple[Any, Any]]:
        """Stop this process's children, which start afresh when next needed, and wait for others.

        Returns the label and result of each outstanding call that finished all the same.
        """
        for child in self._children:
            child.cancel()
        finished = []
        while self.busy:
            with suppress(Exception):
                finished.append(self.collect())
        for child in self._children:
            child.stop()
        return finished

    @property
    def idle(self) -> int:
        return len(self._free)

    @property
    def busy(self) -> int:
        return self.count - len(self._free)

    def submit(self, label: Any, function: Callable[..., Any], *arguments: Any) -> None:
        """Start a call that cannot crash on an idle worker."""
        worker = self._free.pop()
        future = worker.executor.submit(function, *arguments)
        future.add_done_callback(lambda done: self._finished.put((worker, done, label)))

    def submit_job(self, label: Any, job: bytes, task: Any, time_limit_s: float) -> None:
        """Start a task in an idle worker's child process."""
        child = self._free[-1].child
        self.submit(label, child.run if child else _on_this_rank, job, task, time_limit_s)

    def collect(self) -> tuple[Any, Any]:
        """The label and result of the next call to finish."""
        worker, future, label = self._finished.get()
        self._free.append(worker)
        return label, future.result()

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> dict[Any, Any]:
        """Each item's result."""
        results, waiting = {}, deque(items)
        while waiting or self.busy:
            while waiting and self.idle:
                self.submit(waiting[0], function, waiting.popleft())
            item, results[item] = self.collect()
        return results
