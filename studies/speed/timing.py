"""What the benchmarks share: a stopwatch, peak memory in a fresh process, and the results file."""

import json
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"
)


def seconds(call, *arguments, **named):
    began = time.perf_counter()
    call(*arguments, **named)
    return time.perf_counter() - began


def rounded(value):
    return float(f"{value:.3g}")


def in_fresh_process(script, *arguments):
    """Run `script` on one thread, and return the JSON on its last line."""
    command = [sys.executable, script, *map(str, arguments)]
    output = subprocess.check_output(command, env=os.environ | ONE_THREAD, text=True)
    return json.loads(output.splitlines()[-1])


def peak_gb():
    """This process's highest resident memory. Linux only."""
    (line,) = (
        line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
    )
    return rounded(int(line.split()[1]) * 1024 / 1e9)


def record(section, results):
    """Replace one section of results.json."""
    path = HERE / "results.json"
    content = json.loads(path.read_text()) if path.exists() else {}
    cpu = next(
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    )
    libraries = (
        "eorml",
        "torch",
        "sbi",
        "21cmFAST",
        "tools21cm",
        "powerbox",
        "kymatio",
        "scikit-image",
    )
    content["machine"] = (
        f"{cpu.split(': ')[1]}, {os.cpu_count()} cores, Python {platform.python_version()}"
    )
    content["versions"] = {name: version(name) for name in libraries}
    content[section] = results
    path.write_text(json.dumps(content, indent=1) + "\n")
    print(section, json.dumps(results, indent=1), flush=True)
