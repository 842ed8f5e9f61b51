"""Where tasks run: on a local pool, or on every rank of an MPI job."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Self, cast

from eorml.campaign.process import Child, Order, Seat, run_here
from eorml.plumbing.errors import InputError

# How Open MPI, and MPICH with its relatives, say how many copies they started.
LAUNCHED = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

# How long a waiting rank sleeps at most. It shares a core with its child, so it polls rarely.
POLL_SECONDS = 0.008
MOST_WORKERS = 4096


@dataclass
class _Rank:
    """This MPI rank, when it is not the root."""

    seat: Seat = field(default_factory=Seat)
    child: Child = field(default_factory=Child)


_rank = _Rank()


def _on_this_rank(order: Order) -> Any:
    run = _rank.child.run if order.time_limit_s else run_here
    return run(order, _rank.seat)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _world() -> Any:
    """The MPI communicator, if a launcher started several copies of this program."""
    launched = max(int(os.environ.get(name) or 0) for name in LAUNCHED)
    # srun also starts independent copies, so its count alone says nothing of MPI.
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS") or 0)
    if max(launched, tasks) < 2 and "PMIX_RANK" not in os.environ:
        return None
    expected = launched > 1 or int(os.environ.get("PMIX_RANK") or 0) > 0
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if not expected:
            return None
        raise InputError(
            f"started under MPI, but mpi4py cannot load ({str(error).splitlines()[0]}); "
            "run `eorml doctor`"
        ) from None
    if MPI.COMM_WORLD.size > 1:
        return MPI.COMM_WORLD
    if expected:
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

    Work on GPUs takes one local worker for each GPU, and MPI ranks take their node's GPUs in turn.
    """

    def __init__(self, count: int | None = None) -> None:
        if count is not None and not 1 <= count <= MOST_WORKERS:
            raise InputError(f"workers must be from 1 to {MOST_WORKERS}, not {count}")
        self._world = _world()
        if self._world and (count or 1) > 1:
            raise InputError("under mpiexec each rank is one worker; leave out the worker count")
        self.is_root: bool = not self._world or self._world.rank == 0
        """Whether this process should hand out work, and use its results."""
        self.count: int = self._world.size if self._world else count or usable_cores()
        self.on_this_node = self.count
        self._stack: ExitStack | None = None
        # Workers go by number: the local children first, and then the other ranks.
        self._children: list[Child] = []
        self._executors: list[Executor] = []
        self._free: set[int] = set()
        self._finished: SimpleQueue[tuple[int, Future[Any], Any]] = SimpleQueue()

    @classmethod
    def of(cls, workers: int | Workers | None) -> AbstractContextManager[Workers]:
        """A context with running workers. Those that were already running are left so."""
        if not isinstance(workers, Workers):
            return cls(workers)
        return nullcontext(workers) if workers._stack else workers

    def __enter__(self) -> Self:
        if self._stack:
            raise InputError("these workers are already running; use one `with` block for them")
        with ExitStack() as stack:
            remote = stack.enter_context(self._other_ranks()) if self._world else []
            local = self.count - len(remote) if self.is_root else 0
            self._children = [Child() for _ in range(local)]
            threads = stack.enter_context(ThreadPoolExecutor(max(local, 1)))
            self._executors = [threads] * local + remote
            self._free, self._finished = set(range(len(self._executors))), SimpleQueue()
            self._stack = stack.pop_all()
        return self

    @contextmanager
    def _other_ranks(self) -> Iterator[list[Executor]]:
        from mpi4py import MPI
        from mpi4py.futures import MPICommExecutor

        nodes = self._world.allgather(node := MPI.Get_processor_name())
        self.on_this_node = nodes.count(node)
        _rank.seat = Seat(nodes[: self._world.rank].count(node), self.on_this_node)
        try:
            with MPICommExecutor(self._world, backoff=POLL_SECONDS) as ranks:
                yield [cast(Executor, ranks)] * (self.count - 1) if ranks else []
        finally:
            _rank.child.stop()

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if self._world and kind and not issubclass(kind, Exception):
            self._world.Abort(130)  # Interrupted: do not wait for the other ranks' simulations.
        for child in self._children:
            child.cancel()
        if stack := self._stack:
            self._stack = None
            stack.close()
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

    def seats(self, gpus: int) -> int:
        """How many workers take the tasks of a job that can use so many GPUs."""
        return min(self.count, gpus) if gpus and not self._world else self.count

    def has_idle(self, seats: int) -> bool:
        return min(self._free, default=seats) < seats

    @property
    def busy(self) -> int:
        return len(self._executors) - len(self._free)

    def submit(self, label: Any, function: Callable[..., Any], *arguments: Any) -> None:
        """Start a call that cannot crash on an idle worker."""
        self._start(max(self._free), label, function, *arguments)

    def submit_order(self, label: Any, order: Order, seats: int) -> None:
        """Start a task on an idle one of the first `seats` workers."""
        number = min(self._free)
        if seats == 1 and not order.time_limit_s:
            # With nothing to share out or to supervise, a child would only add its start-up.
            done: Future[Any] = Future()
            done.set_result(run_here(order, Seat()))
            self._free.remove(number)
            self._finished.put((number, done, label))
        elif number < len(self._children):
            seat = _rank.seat if self._world else Seat(number, seats)
            self._start(number, label, self._children[number].run, order, seat)
        else:
            self._start(number, label, _on_this_rank, order)

    def _start(self, number: int, label: Any, function: Callable[..., Any], *values: Any) -> None:
        self._free.remove(number)
        future = self._executors[number].submit(function, *values)
        future.add_done_callback(lambda done: self._finished.put((number, done, label)))

    def collect(self) -> tuple[Any, Any]:
        """The label and result of the next call to finish."""
        number, future, label = self._finished.get()
        self._free.add(number)
        return label, future.result()

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> dict[Any, Any]:
        """Each item's result."""
        results, waiting = {}, deque(items)
        while waiting or self.busy:
            while waiting and self._free:
                item = waiting.popleft()
                self.submit(item, function, item)
            item, result = self.collect()
            results[item] = result
        return results
