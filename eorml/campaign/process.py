"""A child process that runs jobs, so that a crash or a hang costs one simulation and no more.

The child announces each attempt before it starts. If it then dies or overruns, the parent starts
another, and has it repeat the task with that attempt marked as failed.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO, Any, TypeVar

import psutil

from eorml.plumbing.errors import EormlError, SimulationError, StorageError

T = TypeVar("T")

TASKS_PER_LIFE = 500
LEAK_BYTES = 300e6  # A child is replaced once it has grown this much since its first task.
ENVIRONMENT = {
    # One thread a worker is the fastest split, and rounds the same however many there are.
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # glibc would otherwise hand each large array back to the system, and fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}


@dataclass(frozen=True)
class Attempts:
    """The child's side: runs the risky parts of a task."""

    fatal: dict[str, str]
    """Attempts that killed an earlier child, and how."""
    announce: Callable[[tuple[str, Any]], None]

    def make(self, name: str, work: Callable[[], T], simulations: int = 1) -> T | str:
        """The result of `work`, or the cause of its failure."""
        if name in self.fatal:
            return self.fatal[name]
        self.announce(("attempt", (name, simulations)))
        try:
            return work()
        except (Exception, SystemExit) as error:
            # A full disk or memory says nothing about θ, so it stops the run.
            out_of_memory = "allocate memory" in str(error) or "out of memory" in str(error)
            if isinstance(error, MemoryError | StorageError) or out_of_memory:
                raise
            return f"{type(error).__name__}: {error}"
        finally:
            self.announce(("attempt", None))


class _Died(Exception):
    def __init__(self, attempt: str | None, cause: str, overran: bool = False) -> None:
        self.attempt, self.cause, self.overran = attempt, cause, overran


class Child:
    """The parent's side. One thread at a time calls `run`; any thread may `cancel`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._cancelled = False

    def run(self, job: bytes, task: Any, time_limit_s: float) -> Any:
        """Call the pickled `job` with `task` and an `Attempts`."""
        fatal: dict[str, str] = {}
        suspects: set[str | None] = set()
        while not self._cancelled:
            try:
                return self._exchange(job, task, fatal, time_limit_s)
            except _Died as death:
                self._stop()
                # A death may come from outside or from a leak, so it counts only if it repeats.
                if not death.overran and death.attempt not in suspects:
                    suspects.add(death.attempt)
                elif death.attempt:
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
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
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

    def _exchange(self, job: bytes, task: Any, fatal: dict[str, str], time_limit_s: float) -> Any:
        process, attempt, simulations = self._process or self._start(), None, 0
        self._log.truncate(self._log.seek(0))
        try:
            self._pipe.send((job, task, fatal))
            while True:
                if not self._pipe.poll(time_limit_s * simulations or None):
                    raise _Died(attempt, f"no result within {time_limit_s:g} s", overran=True)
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
        if self._tasks >= TASKS_PER_LIFE or held_bytes > self._first_bytes + LEAK_BYTES:
            self._stop()
        return result

    def _last_words(self, status: int) -> str:
        how = f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        hint = " (out of memory?)" if status == -signal.SIGKILL else ""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"{how}{hint}: {lines[-1]}" if lines else f"{how}{hint}"


def serve(descriptor: int) -> None:
    """The child's main loop."""

    def follow_parent() -> None:
        os.read(0, 1)  # Returns only when the parent has gone, however it went.
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    pipe, loaded = Connection(descriptor), b""
    while True:
        pickled, task, fatal = pipe.recv()
        try:
            if pickled != loaded:
                job, loaded = pickle.loads(pickled), pickled
            result = job(task, Attempts(fatal, pipe.send))
            pipe.send(("result", (result, psutil.Process().memory_info().rss)))
        except EormlError as error:
            pipe.send(("error", error))
        except Exception as error:
            pipe.send(
                ("error", SimulationError(f"a worker failed: {type(error).__name__}: {error}"))
            )
