"""Campaigns: scaling, overhead, kills, size, dispatch rate and `eorml plan`. About twenty minutes.

python studies/speed/campaigns.py [scaling] [overhead] [kills] [size] [dispatch] [plan]
"""

import json
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
from timing import ROOT, in_fresh_process, record, rounded, seconds

import eorml as eo

BIN = Path(sys.executable).parent
MPI = [BIN / "mpiexec", "-n", "2"]
SMOKE, STARTER = ROOT / "pipelines/smoke.toml", ROOT / "eorml/pipeline/starter.toml"


def arguments(recipe, settings):
    return [recipe, *(word for setting in settings for word in ("--set", setting))]


def start(recipe, out, settings, *others, launcher=()):
    command = [*launcher, BIN / "eorml", "run", *arguments(recipe, settings), "--out", out, *others]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def watch(process):
    """Seconds until it ends, and (time, parent's bytes, largest worker's bytes) on the way."""
    began, trace = time.perf_counter(), []
    while process.poll() is None:
        with suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            largest = max((child.memory_info().rss for child in parent.children()), default=0)
            trace.append((time.perf_counter() - began, parent.memory_info().rss, largest))
        time.sleep(0.2)
    assert process.returncode == 0
    return time.perf_counter() - began, np.array(trace)


PRIOR = eo.Prior(log10_f_esc10=(-1.6, -0.8))
SIZES = {"21cmfast": 40, "torch": 600}


def scaling(scratch):
    """Boxes of 32³, each with a new seed, on workers that have started."""
    times = {
        name: json.loads(
            subprocess.check_output(
                [*launcher, sys.executable, __file__, "timed", scratch / name, count]
            )
        )
        for name, launcher, count in (("one", [], "1"), ("pool", [], "2"), ("mpi", MPI, "1"))
    }
    # Two loops that share nothing show what the machine itself gains from its second core.
    loops = [
        partial(in_fresh_process, __file__, "direct", scratch / "one/21cmfast", start, step)
        for start, step in ((0, 1), (0, 2), (1, 2))
    ]
    alone = loops[0]()
    with ThreadPoolExecutor(2) as pair:
        halves = sum(pair.map(lambda loop: loop(), loops[1:])) / 2
    return {
        "seconds": times
        | {"plain 21cmFAST": {"one loop": rounded(alone), "two loops": rounded(halves)}},
        "speed_up": {
            engine: {
                name: rounded(times["one"][engine] / times[name][engine])
                for name in ("pool", "mpi")
            }
            for engine in SIZES
        },
        "speed_up_of_plain_21cmfast": rounded(alone / halves),
        "one_worker_over_plain_21cmfast": rounded(times["one"]["21cmfast"] / alone),
    }


def timed(folder, count):
    with eo.Workers(count) as workers:
        if workers.is_root:
            times = {}
            for engine, size in SIZES.items():
                sky = eo.Simulator(engine=engine, cells=32, box_mpc=64, redshift=8.0)
                run = partial(
                    eo.simulate, model=sky, prior=PRIOR, seed=0, workers=workers, progress=False
                )
                run(folder / f"warm-{engine}", size=workers.count)
                times[engine] = rounded(seconds(run, folder / engine, size=size))
            print(json.dumps(times))


def direct(folder, start, step):
    """The same simulations by 21cmFAST alone: no checks, supervision or storage."""
    import py21cmfast as p21

    campaign = eo.Campaign.open(folder)
    rows = list(zip(campaign.parameters[:, 0].tolist(), campaign.seeds.tolist(), strict=True))
    began = time.perf_counter()
    for f_esc, seed in rows[start::step]:
        inputs = p21.InputParameters.from_template(
            "simple", random_seed=seed, HII_DIM=32, BOX_LEN=64, F_ESC10=f_esc
        )
        p21.run_coeval(inputs=inputs, out_redshifts=[8.0], write=False)
    return time.perf_counter() - began


def overhead(scratch):
    """The time outside the simulator, within one run, so that the machine's drift cancels."""
    sky, log = eo.Simulator(cells=32, box_mpc=64, redshift=8.0), scratch / "seconds.txt"

    def clocked(parameters, seed):
        began = time.perf_counter()
        cube = sky(parameters, seed=seed)
        with log.open("a") as file:
            print(time.perf_counter() - began, file=file)
        return cube

    with eo.Workers(1) as workers:
        run = partial(
            eo.simulate, model=clocked, prior=PRIOR, seed=0, workers=workers, progress=False
        )
        run(scratch / "warm", size=1)
        total = seconds(run, scratch / "timed", size=20)
    return {"overhead": rounded(total / np.loadtxt(log)[1:].sum() - 1)}


def kills(scratch, count=50):
    """SIGKILL to the first process or to all, alternating the pool and MPI.

    One kill in five falls during start-up, and the rest soon after new files begin to appear.
    """
    settings = ["sky.engine=torch", "campaign.size=12000", "campaign.per_seed=4"]
    flags, chance, progress = ("--until", "simulate"), random.Random(0), []
    watch(start(SMOKE, scratch / "unbroken", settings, *flags))

    def stored():
        return set(scratch.glob("killed/skies/training/*.h5"))

    for kill in range(count):
        before, early = stored(), chance.random() < 0.2
        process = start(
            SMOKE, scratch / "killed", settings, *flags, launcher=MPI if kill % 2 else ()
        )
        while not early and stored() <= before and process.poll() is None:
            time.sleep(0.02)
        time.sleep(chance.uniform(0, 4 if early else 0.5))
        assert process.poll() is None, "the campaign ended before the last kill"
        first = psutil.Process(process.pid)
        everyone = [first, *first.children(recursive=True)]
        for member in everyone if chance.random() < 0.5 else [first]:
            with suppress(psutil.Error):
                member.send_signal(signal.SIGKILL)
        process.wait()
        with suppress(eo.InputError):
            progress.append(len(eo.Campaign.open(scratch / "killed", partial=True)))
    watch(start(SMOKE, scratch / "killed", settings, *flags))
    killed, unbroken = (eo.Campaign.open(scratch / name) for name in ("killed", "unbroken"))
    columns = ("indices", "parameters", "seeds", "noise_seeds", "mean_neutral_fraction")
    same = [torch.equal(getattr(killed, c), getattr(unbroken, c)) for c in columns]
    same += [
        torch.equal(a.brightness_mk, b.brightness_mk) for a, b in zip(killed, unbroken, strict=True)
    ]
    return {
        "kills": count,
        "kills_after_new_work": int((np.diff([0, *progress]) > 0).sum()),
        "done_at_last_kill": progress[-1],
        "finished_work_lost": bool((np.diff(progress) < 0).any()),
        "identical": all(same),
        "failures": len(killed.failures),
    }


def size(scratch):
    """100,000 Gaussian skies of 8³, through the command line."""
    recipe = scratch / "tiny.toml"
    recipe.write_text(
        'prior = {slope = [0, 2]}\nsky = {kind = "gaussian", cells = 8, box_mpc = 64}\n'
        'campaign = {size = 100000}\nsummary = {kind = "moments"}\ncalibration = {size = 1}\n'
    )
    out, flags = scratch / "run", ("--until", "simulate")
    took, trace = watch(start(recipe, out, [], *flags))
    quarters = [part.max(0) for part in np.array_split(trace, 4)]
    campaign = eo.Campaign.open(out)
    return {
        "simulating_s": rounded(took),
        "parent_gb_by_quarter": [rounded(q[1] / 1e9) for q in quarters],
        "worker_gb_by_quarter": [rounded(q[2] / 1e9) for q in quarters],
        "files": len(list(campaign.folder.glob("*.h5"))),
        "open_s": rounded(seconds(eo.Campaign.open, out)),
        "stream_all_s": rounded(seconds(lambda: sum(1 for _ in campaign))),
        "resume_finished_s": rounded(watch(start(recipe, out, [], *flags))[0]),
        "resume_and_add_100_s": rounded(
            watch(start(recipe, out, ["campaign.size=100100"], *flags))[0]
        ),
    }


def dispatch(scratch):
    """Empty tasks a second that the root hands to 11 other ranks, all sharing the two cores."""
    output = subprocess.check_output([MPI[0], "-n", "12", sys.executable, "-c", ROOT_SCRIPT])
    return {"tasks_per_second": rounded(float(output))}


ROOT_SCRIPT = """
import os, time
import eorml as eo

job = os.urandom(20_000)  # As large as a pickled job with a telescope.
with eo.Workers() as workers:
    if workers.is_root:
        workers.submit(None, time.sleep, 4)  # Keeps the root's own worker out of the count.
        began, done = time.perf_counter(), 0
        while time.perf_counter() - began < 3:
            while workers.idle:
                workers.submit(None, len, job)
            workers.collect()
            done += 1
        print(done / (time.perf_counter() - began))
"""


def plan(scratch):
    """Predicted over actual, for whole runs."""
    cases = {
        "smoke": (SMOKE, []),
        "starter, npe": (STARTER, ["inference={method='npe'}"]),
        "21cmFAST, 96³": (
            SMOKE,
            ["sky.cells=96", "sky.box_mpc=192", "campaign.size=16", "calibration.size=2"],
        ),
    }
    units = {"s": 1, "min": 60, "h": 3600, "MB": 1e6, "GB": 1e9, "TB": 1e12}
    results = {}
    for name, (recipe, settings) in cases.items():
        printed = subprocess.check_output(
            [BIN / "eorml", "plan", *arguments(recipe, settings)], text=True
        )
        predicted = [
            float(n) * units[unit]
            for n, unit in re.findall(r"^\w+: +([\d.]+) (\w+)", printed, re.M)
        ]
        took, trace = watch(start(recipe, scratch / name, settings))
        actual = [
            took,
            trace[:, 2].max(),
            sum(p.stat().st_size for p in (scratch / name).rglob("*")),
        ]
        results[name] = {
            key: {"predicted": rounded(p), "actual": rounded(a), "ratio": rounded(p / a)}
            for key, p, a in zip(
                ("seconds", "worker_bytes", "disk_bytes"), predicted, actual, strict=True
            )
        }
    return results


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["direct", folder, start_at, step]:
            print(direct(Path(folder), int(start_at), int(step)))
        case ["timed", folder, count]:
            timed(Path(folder), int(count))
        case names:
            for benchmark in (scaling, overhead, kills, size, dispatch, plan):
                if not names or benchmark.__name__ in names:
                    with TemporaryDirectory() as scratch:
                        record(f"campaigns, {benchmark.__name__}", benchmark(Path(scratch)))
