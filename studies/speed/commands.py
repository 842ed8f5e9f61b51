"""Whole commands, start-up included, beside scripts that do the same. About eight minutes.

python studies/speed/commands.py [files] [runs]
"""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from analysis import SHAPES
from timing import ROOT, compared, record

EORML = Path(sys.executable).with_name("eorml")
POWER_BY = {
    "tools21cm": "import tools21cm as t; print(t.power_spectrum_1d(x, kbins=10, box_dims=sides))",
    "powerbox": "import powerbox; print(powerbox.get_power(x, sides, bins=10))",
}
LOAD = """import sys, numpy
for x in map(numpy.load, sys.argv[1:]):
    sides = [1.5 * n for n in x.shape]; """
MANY = 100


def command(*words):
    return partial(subprocess.run, list(map(str, words)), check=True, capture_output=True)


def files(scratch):
    results = {"": {"`eorml --help`": compared(command(EORML, "--help"), {})}}
    for size, shape in SHAPES.items():
        np.save(cube := scratch / "cube.npy", 20 * np.random.default_rng(0).random(shape, "f4"))
        where = ("--lowest-redshift", 6) if shape[2] > shape[0] else ("--redshift", 8)
        about = (cube, "--cell-mpc", 1.5, "--unit", "mK", *where)
        peers = {
            n: command(sys.executable, "-c", LOAD + code, cube) for n, code in POWER_BY.items()
        }
        results[size] = {
            "`eorml summarize`": compared(command(EORML, "summarize", *about), peers, 5)
        }

        if (
            cube.stat().st_size < 2**22
        ):  # Start-up is then most of the time, and files can share it.
            copies = [shutil.copy(cube, scratch / f"copy-{n}.npy") for n in range(MANY)]
            peers = {
                n: command(sys.executable, "-c", LOAD + code, *copies)
                for n, code in POWER_BY.items()
            }
            ours = command(EORML, "summarize", *copies, *about[1:])
            results[size][f"`eorml summarize`, {MANY} files"] = compared(ours, peers, 5)

        def reconstruct(about=about, out=scratch / "bubbles.h5"):
            out.unlink(missing_ok=True)
            command(EORML, "reconstruct", *about, "--wedge", 75, "--apply", "--out", out)()

        if shape[2] == shape[0]:
            results[size]["`eorml reconstruct`"] = compared(reconstruct, {}, 5)
    return results


def runs(scratch):
    """The demo; and a run whose simulator costs little, at its own size and at ten times that."""

    def run(recipe, out, *settings):
        words = (word for setting in settings for word in ("--set", setting))
        path = ROOT / f"pipelines/{recipe}.toml"
        return compared(command(EORML, "run", path, "--out", scratch / out, *words), {}, 0)

    results = {"": {"the demo": run("quickstart", "demo")}}
    results[""]["the demo again, finished"] = run("quickstart", "demo")
    np.save(cube := scratch / "cube.npy", 25.0 * (np.random.default_rng(0).random((16,) * 3) > 0.3))
    about = (cube, "--cell-mpc", 4, "--redshift", 8, "--unit", "mK", "--state", "clean")
    for size in (1000, 10_000):
        settings = (f"campaign.size={size}", f"calibration.size={size * 15 // 100}")
        results[f"{size} skies"] = {
            "`eorml run`, own-code.toml": run("own-code", str(size), *settings),
            "`eorml infer`": compared(command(EORML, "infer", scratch / str(size), *about), {}),
        }
    return results


if __name__ == "__main__":
    for part in (files, runs):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with TemporaryDirectory() as folder:
                record(f"commands, {part.__name__}", part(Path(folder)))
