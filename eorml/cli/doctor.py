"""Checking an installation. Each check runs in its own process, since a bad build may crash."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

PIP = f"{shlex.quote(sys.executable)} -m pip install"
C_LIBRARIES = (
    "brew install gsl fftw"
    if sys.platform == "darwin"
    else "sudo apt-get install libgsl-dev libfftw3-dev"
)
PACKAGES = {
    "torch": "from torch import cuda; "
    "print('with', cuda.get_device_name() if cuda.is_available() else 'no CUDA device')",
    "21cmFAST": "import eorml.sky.reference",
    "sbi": "import sbi.inference",
    "tools21cm": "from eorml.instrument.layouts import preset; preset('ska-aa4')",
    "21cmSense": "import py21cmsense",
    "powerbox": "import powerbox",
    "h5py": "import h5py",
    "numba": "import numba",
}
MPI_SIZE = (
    "from mpi4py import MPI; "
    "MPI.COMM_WORLD.rank or print(MPI.COMM_WORLD.size, *MPI.Get_library_version().split()[:3])"
)


@dataclass(frozen=True)
class Finding:
    name: str
    detail: str
    mend: str | None = None
    optional: bool = False

    @property
    def blocks(self) -> bool:
        return bool(self.mend) and not self.optional

    def __str__(self) -> str:
        state = "ok" if not self.mend else "optional" if self.optional else "BROKEN"
        return f"{state:9}{self.name:11}{self.detail}" + (
            f"\n{'':20}mend: {self.mend}" if self.mend else ""
        )


def examine() -> Iterator[Finding]:
    yield Finding("Python", f"{sys.version.split()[0]} at {sys.executable}")
    with ThreadPoolExecutor(4) as pool:
        yield from pool.map(_package, PACKAGES)
    yield _mpi()


def _try(*command: str) -> tuple[bool, str]:
    """Whether a command works, and its last line."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    except subprocess.TimeoutExpired:
        return False, "no answer within two minutes"
    text = (done.stderr or f"exit status {done.returncode}") if done.returncode else done.stdout
    return not done.returncode, text.strip().rpartition("\n")[2]


def _package(name: str) -> Finding:
    works, detail = _try(sys.executable, "-c", PACKAGES[name])
    if works:
        return Finding(name, f"{metadata.version(name)} {detail}".strip())
    mend = f"{PIP} --force-reinstall --no-deps --no-cache-dir {name}"
    if not any(metadata.distributions(name=name)):
        mend = f"{PIP} {name}"
    return Finding(name, detail, f"{C_LIBRARIES} && {mend}" if name == "21cmFAST" else mend)


def _mpi() -> Finding:
    beside = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if not (launcher := shutil.which("mpiexec") or beside):
        return Finding(
            "MPI", "no mpiexec; only runs across nodes need it", f"{PIP} mpi4py mpich", True
        )
    works, detail = _try(launcher, "-n", "2", sys.executable, "-c", MPI_SIZE)
    if not works:
        return Finding("MPI", f"{launcher}: {detail}", f"{PIP} mpi4py", True)
    size, _, library = detail.partition(" ")
    if size == "2":
        return Finding("MPI", f"{library}, launched by {launcher}")
    mend = (
        f"launch with {beside}"
        if beside and beside != launcher
        else f"{PIP} --force-reinstall --no-binary mpi4py mpi4py"
    )
    return Finding("MPI", f"{launcher} does not belong to mpi4py's {library}", mend, True)
