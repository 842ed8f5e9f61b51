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
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def rounded(value):
    return float(f"{value:.3g}")


def best(call, budget=1.0):
    """The fastest of the calls that fit in `budget` seconds."""
    times = [seconds(call)]
    while sum(times) < budget and len(times) < 50:
        times.append(seconds(call))
    return min(times)


def compared(ours, peers, budget=1.0):
    """Our time and each peer's in ms, and the fastest peer's over ours."""
    row = {"repeated_ms": rounded(1e3 * best(ours, budget))}
    if theirs := {name: rounded(1e3 * best(call, budget)) for name, call in peers.items()}:
        row |= {"peers_ms": theirs, "ratio": rounded(min(theirs.values()) / row["repeated_ms"])}
    return row


def devices():
    import torch

    return ["cpu", "cuda"][: 1 + torch.cuda.is_available()]


def on_cuda(step, cube):
    """The repeated time of a step, as a column of its row; none without a GPU."""
    if "cuda" not in devices():
        return {}
    moved = cube.to("cuda")
    step(moved)
    return {"cuda_ms": rounded(1e3 * best(lambda: step(moved)))}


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
    if not section.endswith("cuda"):  # A GPU's figures may come from another machine.
        content["machine"] = (
            f"{cpu.split(': ')[1]}, {os.cpu_count()} cores, Python {platform.python_version()}"
        )
        content["versions"] = {name: version(name) for name in libraries}
    content[section] = results
    path.write_text(json.dumps(content, indent=1) + "\n")
    print(section, json.dumps(results, indent=1), flush=True)
