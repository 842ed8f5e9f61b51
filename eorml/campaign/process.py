"""Running a job's tasks, in this process or in a child.

A child keeps a crash or a hang to one simulation. It announces each call to a simulator that can
crash. If it then dies or overruns, the parent starts another, and has it repeat the task with that
call marked as failed.
"""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple

import cloudpickle
import psutil

from eorml.plumbing.dependencies import is_users
from eorml.plumbing.errors import EormlError, InputError, SimulationError

TASKS_PER_LIFE = 500
LONGEST_WAIT_S = 2e6  # The system counts a wait in 32-bit milliseconds.
LEAK_BYTES = 300e6  # A supervised child is replaced once it has grown this much.
THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
ENVIRONMENT = {
    # One thread a worker is the fastest split, and rounds the same however many there are.
    **dict.fromkeys(THREADS, "1"),
    # glibc would otherwise hand each large array back to the system, and fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "THP_MEM_ALLOC_ENABLE": "1",
}
# The causes of failure that a parent records.
OVERRUN = re.compile(r"no result within (\S+) s")
DEATH = re.compile(r"killed by SIG(?!KILL)|exit status")


class Seat(NamedTuple):
    """A worker's place among those of its node, which decides its GPU and its share of it."""

    number: int = 0
    neighbours: int = 1
    """How many workers the node has, this one included."""


@dataclass(frozen=True)
class Order:
    """A task for a worker."""

    job: bytes
    task: Any
    time_limit_s: float | None
    """For each simulation. None says that the simulator cannot crash or hang."""


@dataclass(frozen=True)
class Watch:
    """The child's side of supervision, a `batches.Supervisor`."""

    announce: Callable[[tuple[str, Any]], None]
    fatal: dict[str, str] = field(default_factory=dict)

    def cause_of_death(self, name: str) -> str | None:
        return self.fatal.get(name)

    @contextmanager
    def watch(self, name: str, simulations: int) -> Iterator[None]:
        self.announce(("attempt", (name, simulations)))
        try:
            yield
        finally:
            self.announce(("attempt", None))


def _users_modules() -> list[ModuleType]:
    return [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and is_users(module) and module.__name__ == name
    ]


def pack(job: Any) -> bytes:
    """A job as bytes. The user's own modules go whole, as they are in this process.

    A worker that imported them from the disk would miss a global that was set here.
    """
    registered = cloudpickle.list_registry_pickle_by_value()
    own = [module for module in _users_modules() if module.__name__ not in registered]
    try:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        with suppress(Exception):  # Such a module holds an open file or a compiled library.
            return cloudpickle.dumps(job)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        return cloudpickle.dumps(job)
    except Exception as error:
        raise InputError(
            f"the simulator, steps and summary must pickle to reach the workers: {error}"
        ) from None


@lru_cache(maxsize=1)
def _unpacked(job: bytes) -> Any:
    return pickle.loads(job)


def run_here(order: Order, seat: Seat) -> Any:
    """Do a task in this process, on one thread as a child would."""
    from eorml.plumbing.arrays import one_thread  # Late, so that waiting ranks need no torch.

    job = _unpacked(order.job)
    with one_thread():
        return job(order.task, seat)


class _Died(Exception):
    def __init__(self, attempt: str | None, cause: str) -> None:
        self.attempt, self.cause = attempt, cause


class Child:
    """The parent's side. One thread at a time calls `run`; any thread may `cancel`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._cancelled = False

    def run(self, order: Order, seat: Seat) -> Any:
        fatal: dict[str, str] = {}
        suspects: set[str | None] = set()
        while not self._cancelled:
            try:
                return self._exchange(order, seat, fatal)
            except _Died as death:
                self._stop()
                overran = OVERRUN.fullmatch(death.cause)
                # A death may come from outside or from a leak, so it counts only if it repeats.
                if not overran and death.attempt not in suspects:
                    suspects.add(death.attempt)
                elif death.attempt and (overran or DEATH.match(death.cause)):
                    fatal[death.attempt] = death.cause
                else:
                    raise SimulationError(f"a worker cannot run: {death.cause}") from None
        raise SimulationError("the run was stopped")

    def cancel(self) -> None:
        """Make a `run` in another thread end at once."""
        self._cancelled = True
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        """End the process, once no `run` is going. The next one starts another."""
        self._stop()
        self._cancelled = False

    def _start(self) -> subprocess.Popen[bytes]:
        ours, theirs = socket.socketpair()
        self._log: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                # -P keeps the current folder from shadowing the modules that this process has.
                [sys.executable, "-P", "-c", f"import {__name__} as p; p.serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        self._pipe = Connection(ours.detach())
        if self._cancelled:
            self._process.kill()
        self._tasks, self._first_bytes = 0, 0
        return self._process

    def _stop(self) -> None:
        if process := self._process:
            process.kill()
            process.communicate()
            self._pipe.close()
            self._log.close()
        self._process = None

    def _exchange(self, order: Order, seat: Seat, fatal: dict[str, str]) -> Any:
        process, attempt, simulations = self._process or self._start(), None, 0
        limit_s = order.time_limit_s or 0.0
        self._log.truncate(self._log.seek(0))
        try:
            self._pipe.send((order, seat, fatal, sys.path))
            while True:
                if attempt and not self._pipe.poll(min(limit_s * simulations, LONGEST_WAIT_S)):
                    raise _Died(attempt, f"no result within {limit_s:g} s")
                kind, content = self._pipe.recv()
                if kind != "attempt":
                    break
                attempt, simulations = content or (None, 0)
        except (EOFError, ConnectionError):
            raise _Died(attempt, self._last_words(process.wait())) from None
        if kind == "error":
            raise content
        result, held_bytes = content
        self._tasks += 1
        self._first_bytes = self._first_bytes or held_bytes
        worn = self._tasks >= TASKS_PER_LIFE or held_bytes > self._first_bytes + LEAK_BYTES
        if worn and order.time_limit_s:
            self._stop()
        return result

    def _last_words(self, status: int) -> str:
        how = f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        hint = (
            " (probably for lack of memory; use fewer workers)" if status == -signal.SIGKILL else ""
        )
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"{how}{hint}: {lines[-1]}" if lines else f"{how}{hint}"


def serve(descriptor: int) -> None:
    """The child's main loop."""

    def follow_parent() -> None:
        os.read(0, 1)  # Returns only when the parent has gone, however it went.
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    pipe, started, latest_job = Connection(descriptor), time.time(), b""
    while True:
        order, seat, fatal, sys.path[:] = pipe.recv()
        if order.job != latest_job and _edited_since(started):
            sys.exit("a module was edited after it was imported")  # A new child imports it afresh.
        latest_job = order.job
        try:
            supervisor = Watch(pipe.send, fatal) if order.time_limit_s else None
            result = _unpacked(order.job)(order.task, seat, supervisor)
            pipe.send(("result", (result, psutil.Process().memory_info().rss)))
        except EormlError as error:
            pipe.send(("error", error))
        except Exception as error:
            pipe.send(
                ("error", SimulationError(f"a worker failed: {type(error).__name__}: {error}"))
            )


def _edited_since(moment: float) -> bool:
    paths = (Path(vars(module).get("__file__") or "") for module in _users_modules())
    return any(path.is_file() and moment < path.stat().st_mtime <= time.time() for path in paths)
